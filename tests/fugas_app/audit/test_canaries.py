"""Tests canaries through whole jobs, with sites that keep their keys."""

import json
import shutil

import numpy as np
import pytest
import torch

from clients.common.errors import InputError
from clients.data.site_key import SiteKey
from clients.local import training
from clients.local.probes.canaries import Canaries
from clients.local.training import Augmenter
from fugas_app.cli import export
from fugas_app.operations.status import status_of
from fugas_app.report.wandb_logging import Track
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.tensors import read_model
from strategies.core.fedavg import Train
from tests.keyed_sites import nodes_in, write_keyed_sites
from tests.support import (
    CLASSIFIER_METHODS,
    TINY,
    Recorder,
    command,
    compare,
    current_model,
    forget,
    receipt,
    run,
    stopping_at,
)

QUICK = {"train.measure-every": 0, "unlearn.measure-every": 0, "recover.rounds": 0}
QUICK |= {"audit.relapse-rounds": 1, "audit.second-retrain": False, "federation.wait": 0.1}
QUICK |= {"record.sums": True}
TABLE = QUICK | {"canaries.count": 64, "train.rounds": 10, "train.epochs": 2, "train.rate": 0.1}
IMAGES = TINY | QUICK | {"canaries.count": 8, "train.rounds": 1, "audit.relapse-rounds": 0}
ANY_ACCURACY = {"audit.max-accuracy-drop": 1}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("canaries")
    write_keyed_sites(folder)
    said = []
    closing = run("train", folder / "run", TABLE, nodes_in(folder), Recorder(said.append))
    export.export(folder / "run", folder / "before.safetensors")
    return folder, "\n".join([*said, closing])


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "copy")


def checked(capsys, file, *flags):
    status, output, errors = command(capsys, "check", file, "--json", *flags)
    if not output:
        return status, " ".join(errors.split())
    assert status == (3 if json.loads(output)["seen"] else 0)
    return json.loads(output)


def test_a_site_proves_its_request_and_checks_it_with_its_key_alone(folder, capsys):
    forget(folder / "run", clients=("x",), grid=nodes_in(folder))
    before, after = receipt(folder / "run", 1)["audit"]
    assert (before["verdict"], after["verdict"]) == ("not-forgotten", "forgotten")
    assert before["canary_z"] > 6 > 2.5 > abs(after["relapse_canary_z"])
    assert before["canary_p"] < 1e-9 < after["canary_p"]
    export.export(folder / "run", folder / "after.safetensors")
    (folder / "x.csv").unlink()
    for name, row in (("before", before), ("after", after)):
        found = checked(capsys, folder / f"{name}.safetensors", "--key", folder / "x.key")
        assert found["canary_z"] == pytest.approx(row["canary_z"])
        assert (found["canaries"], found["seen"]) == (64, name == "before")
    assert checked(capsys, folder / "after.safetensors", "--key", folder / "y.key")["seen"]
    key = SiteKey.read(folder / "x.key").secret
    for file in [folder / "after.safetensors", *(folder / "run").rglob("*.*")]:
        assert key not in file.read_bytes()
        assert key.hex().encode() not in file.read_bytes()


def test_a_check_refuses_another_key_and_a_part_of_the_data(folder, capsys):
    (folder / "new.key").write_text("ab" * 32)
    status, error = checked(capsys, folder / "before.safetensors", "--key", folder / "new.key")
    assert (status, "no site began training" in error) == (2, True)
    flags = ("--key", folder / "x.key", "--class", "a")
    status, error = checked(capsys, folder / "before.safetensors", *flags)
    assert (status, "say nothing of a class" in error) == (2, True)


def test_the_user_is_told_and_canaries_are_counted_nowhere(trained, tmp_path):
    folder, said = trained
    assert "each client also trains on 64 made-up samples" in said
    assert "The canaries' z is" in said
    run("train", tmp_path, TABLE | {"canaries.count": 0, "train.rounds": 1}, nodes_in(folder))
    runs = (folder / "run", tmp_path)
    counted = [
        (m.scaling, {c: (r.classes, r.holding) for c, r in m.clients.items()})
        for m in map(load_manifest, runs)
    ]
    assert counted[0] == counted[1]
    tested = [
        [
            n
            for t in PhaseFolder(out / "training-1").scores().tallies.values()
            for _, n in t.keep.values()
        ]
        for out in runs
    ]
    assert tested[0] == tested[1]


def test_a_site_stops_dosing_at_its_target(trained):
    phase = PhaseFolder(trained[0] / "run/training-1")
    doses = [dose for row in phase.rows() for dose in row["canaries"].values()]
    assert {dose["repeats"] for dose in doses if dose["z"] < 6} == {4}
    assert {dose["repeats"] for dose in doses if dose["z"] >= 8} == {0}
    steps = list(Track("", {}, {"training": phase}, dict).steps())
    assert steps[0]["least_canary_z"] < 2.5 < 6 < steps[-1]["least_canary_z"]


@pytest.mark.slow
def test_status_says_during_training_who_could_prove_a_request(trained, tmp_path, capsys):
    folder = trained[0]
    with pytest.raises(KeyboardInterrupt):
        run("train", tmp_path, TABLE, nodes_in(folder), stopping_at("train 1/10"))
    early = status_of(tmp_path)
    assert [client["provable"] for client in early["clients"]] == [False] * 3
    assert all(client["canary-z"] is not None for client in early["clients"])
    assert "--set canaries.repeats=8" in " ".join(command(capsys, "status", tmp_path)[1].split())
    run("train", tmp_path, TABLE, nodes_in(folder))
    late = status_of(tmp_path)
    assert ([client["provable"] for client in late["clients"]], late["advice"]) == ([True] * 3, [])
    assert current_model(tmp_path).read_bytes() == current_model(folder / "run").read_bytes()


@pytest.mark.slow
def test_the_advice_of_status_makes_a_weak_run_provable(trained, tmp_path):
    values = TABLE | {"canaries.count": 4, "train.rounds": 8}
    run("train", tmp_path, values, nodes_in(trained[0]))
    (advice,) = status_of(tmp_path)["advice"]
    changes = dict(word.rstrip(".").split("=") for word in advice.split() if "=" in word)
    assert changes["canaries.count"] == "56"
    run("train", tmp_path, values | changes, nodes_in(trained[0]))
    assert all(client["provable"] for client in status_of(tmp_path)["clients"])
    with pytest.raises(InputError, match="can rise but not fall"):
        run("train", tmp_path, values | {"train.rounds": 20}, nodes_in(trained[0]))


def test_a_run_that_began_without_canaries_never_gets_any(tmp_path):
    values = TINY | {"train.rounds": 1}
    run("train", tmp_path / "run", values)
    assert status_of(tmp_path / "run")["advice"] == []
    with pytest.raises(InputError, match="began without canaries"):
        run("train", tmp_path / "run", values | {"train.rounds": 2, "canaries.count": 8})


def test_canaries_say_nothing_of_a_class_and_do_not_teach_it_again(folder, monkeypatch):
    labels, steps = set(), training._take_steps

    def noting(work, objective, task):
        labels.update(torch.cat([b.labels for b in work.samples.in_order(999)]).tolist())
        return steps(work, objective, task)

    monkeypatch.setattr(training, "_take_steps", noting)
    forget(folder / "run", ANY_ACCURACY, classes=("a",), method="continue", grid=nodes_in(folder))
    found = receipt(folder / "run", 1)
    assert labels == {1, 2, 3}
    assert not any("canary_z" in row for row in found["audit"])
    assert any("speak only for a whole client" in limit for limit in found["limits"])


def test_canaries_prove_nothing_of_weights_that_may_have_seen_the_data(folder, capsys):
    for client in "xyz":
        (folder / f"{client}.key").write_text(SiteKey.simulated(1, client).secret.hex())
    out, values = folder / "later", TABLE | {"weights": str(folder / "before.safetensors")}
    assert "starting weights" in run("train", out, values, nodes_in(folder))
    assert not any(client["provable"] for client in status_of(out)["clients"])
    words = ("forget", out, "--client=x", "--method=fugas-undo", "--dry-run", "--json")
    assert not json.loads(command(capsys, *words)[1])["canaries-apply"]
    forget(out, ANY_ACCURACY, clients=("x",), grid=nodes_in(folder))
    before, after = receipt(out, 1)["audit"]
    assert before["canary_z"] > 5 > 2.5 > abs(after["canary_z"])
    assert (after["verdict"], "starting weights" in after["reason"]) == ("inconclusive", True)


def test_a_changed_key_voids_the_reading(folder):
    (folder / "x.key").write_text("ab" * 32)
    forget(folder / "run", clients=("x",), grid=nodes_in(folder))
    after = receipt(folder / "run", 1)["audit"][-1]
    assert (after["verdict"], "canary_z" in after) == ("inconclusive", False)


def test_a_later_request_reads_the_canaries_of_an_earlier_one(tmp_path):
    run("train", tmp_path, IMAGES)
    for client in "01":
        forget(tmp_path, ANY_ACCURACY, clients=(client,))
    (earlier,) = receipt(tmp_path, 2)["earlier-requests"]
    assert (earlier["read-at"], earlier["seen"]) == (["0"], False)
    assert abs(earlier["canary_z"]) < 2.5


class TrainsOnAll(Train):
    """It asks the leaving client for ordinary training, as a method that negates it would."""


@pytest.mark.slow
def test_no_method_is_given_the_canaries_of_a_leaving_client(tmp_path, monkeypatch):
    given, extend = [], Canaries.extend

    def noting(self, evaluator, samples, task, scope, training_round):
        found = extend(self, evaluator, samples, task, scope, training_round)
        given.append((self.site.client, task.part, bool(training_round), found is not None))
        return found

    monkeypatch.setattr(Canaries, "extend", noting)
    methods = [*CLASSIFIER_METHODS, f"{__name__}:TrainsOnAll"]
    rows = compare(tmp_path, IMAGES | {"methods": methods, "unlearn.rounds": 2})
    leavers = [entry[1:] for entry in given if entry[0] == "0"]
    assert set(leavers) == {("all", True, True), ("all", False, False), ("forget", False, False)}
    assert leavers.count(("all", True, True)) == 1
    assert ("1", "keep", False, True) in given
    assert all("canary_z" in rows[method, "unlearned"] for method in ("retrain", "fugas", "puf"))


def test_canaries_are_augmented_as_any_sample_is(tmp_path, monkeypatch):
    augmented, augment = [], Augmenter.__call__

    def noting(self, images):
        augmented.append(len(images))
        return augment(self, images)

    monkeypatch.setattr(Augmenter, "__call__", noting)
    run("train", tmp_path, IMAGES | {"data.augment": "crop,flip"})
    assert sum(augmented) == 240 + 3 * 8 * 4


def test_the_sums_allow_for_the_decay_of_the_steps_that_canaries_add(folder, tmp_path):
    """The run's scale is the share of a weight that decay left, which a wrong count would miss."""
    values = TABLE | {"train.rounds": 1, "train.epochs": 1, "train.weight-decay": 0.1}
    run("train", tmp_path / "decayed", values, nodes_in(folder))
    counts = [sum(r.classes.values()) for r in load_manifest(tmp_path / "decayed").clients.values()]
    kept = np.average([0.99 ** np.ceil((n + 4 * 64 - 1) / 32) for n in counts], weights=counts)
    start = PhaseFolder(tmp_path / "decayed/training-1").sums()[""].vector
    first = tmp_path / "decayed/initial.safetensors"
    initial = np.concatenate([array.ravel() for array in read_model(first, True)])
    assert np.linalg.norm(start) / np.linalg.norm(initial) == pytest.approx(kept, abs=1e-4)


@pytest.mark.usefixtures("blank_figures")
def test_the_report_shows_the_canaries(tmp_path):
    values = IMAGES | {"methods": "continue", "unlearn.measure-every": 1, "seeds": "0,1"}
    compare(tmp_path, values, report=True)
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("Canary z", "The canaries by round"))
