"""fugas-undo and its record, through whole jobs."""

import os
import shutil
from contextlib import suppress

import numpy as np
import pytest

from clients.common.errors import InputError
from fugas_app.cli import check, export
from fugas_app.cli.purge import purge_folder
from fugas_app.store import sum_files
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.tensors import read_model
from strategies.core.contributions import Contributions
from tests.sites import Sites
from tests.support import (
    NARROW,
    NO_CURVES,
    ROOT,
    Recorder,
    copy_of,
    current_model,
    forget,
    known_classes,
    receipt,
    run,
    stopping_at,
    write_sites,
)

TRACED = NARROW | {"clients": 4, "tracer.strength": 1, "tracer.block": 1, "seeds": 100}
TRACED |= {"train.rounds": 8, "train.epochs": 3, "train.rate": 0.1, "train.measure-every": 0}
TRACED |= {"unlearn.measure-every": 0, "recover.rounds": 0, "audit.relapse-rounds": 1}
TRACED |= {"audit.samples": 0, "record.sums": True} | NO_CURVES
ON_SITES = {"clients": 4, "train.rounds": 10, "train.rate": 0.2, "recover.rounds": 1}
ON_SITES |= {"audit.relapse-rounds": 0, "record.sums": True} | NO_CURVES


@pytest.fixture
def values(tmp_path):
    write_sites(tmp_path / "sites")
    (tmp_path / "sites/list.txt").write_text("r1\nr2\nr3\nr4\n")
    return ON_SITES | {"data.path": str(tmp_path / "sites")}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    write_sites(sites := tmp_path_factory.mktemp("sites"))
    run("train", out := tmp_path_factory.mktemp("trained"), ON_SITES | {"data.path": str(sites)})
    return out


@pytest.fixture
def out(trained, tmp_path, values):
    return copy_of(trained, tmp_path / "run", values["data.path"])


def sums_of(out):
    return PhaseFolder(out / load_manifest(out).current).sums()


def assert_the_sums_explain_the_model(out):
    first = load_manifest(out).start_file(out, "initial.safetensors")
    start, end = (
        np.concatenate([array.ravel() for array in read_model(file, trainable_only=True)])
        for file in (first, current_model(out))
    )
    record = Contributions(sums_of(out), start)
    np.testing.assert_allclose(record.start(end) - record.total(), end, atol=1e-5)
    assert sorted(out.rglob("sums/*")) == sorted(sums_of(out).files.values())


def undone(out, number=1):
    """The clients whose sums were taken back, or None if the request retrained instead."""
    request = load_manifest(out).ledger[number - 1]
    if request.method.name == "fugas-undo":
        return PhaseFolder(out / request.folder / "unlearned").summary().undone
    assert (request.method.name, request.verdict) == ("fast-retrain", "retrained")
    assert receipt(out, number)["account"][0] == request.method_reason
    return None


@pytest.mark.parametrize(
    "recipe",
    [
        {},
        {"train.momentum": 0.9, "train.rate": 0.02, "train.rate-decay": 0.95},
        {"train.optimizer": "adamw", "train.rate": 0.002, "train.schedule": "cosine"},
        {"model": "tests.own_code:normalised_mlp", "train.clients-per-round": 3},
    ],
)
def test_the_trace_goes_and_accuracy_stays(tmp_path, recipe):
    run("train", tmp_path, TRACED | recipe)
    forget(tmp_path, clients=["0"])
    assert undone(tmp_path) == ("0",)
    before, after = receipt(tmp_path, 1)["audit"]
    assert before["tracer_z"] > 10
    assert max(abs(after["tracer_z"]), abs(after["relapse_tracer_z"])) < 2
    assert after["accuracy"] > before["accuracy"] - 0.02


def test_requests_in_a_row_with_training_between_leave_no_trace_of_any(tmp_path):
    out, values = tmp_path / "run", TRACED | {"recover.rounds": 1}
    run("train", out, values)
    forget(out, clients=["0"])
    run("train", out, values | {"train.rounds": 10})
    forget(out, clients=["1"])
    export.export(out, file := tmp_path / "model.safetensors")
    traces = [
        check.read_trace(file, check.CheckedData(run=out, client=c), NARROW["model"]) for c in "012"
    ]
    assert [abs(check.z_of([trace])) > 2.5 for trace in traces] == [False, False, True]


def test_the_record_stays_one_file_per_client_that_adds_up_to_the_model(tmp_path, values):
    out, values = tmp_path / "run", values | {"train.clients-per-round": 3}
    values |= {"audit.max-accuracy-drop": 1, "unlearn.rounds": 2}
    for step in (
        lambda: run("train", out, values),
        lambda: forget(out, lists={"west": "list.txt"}),
        lambda: forget(out, clients=["north"], method="fugas"),
        lambda: run("train", out, values | {"train.rounds": 12}),
        lambda: forget(out, classes=["a"], method="fugas"),
        lambda: forget(out, clients=["east"], method="federaser"),
    ):
        step()
        assert_the_sums_explain_the_model(out)
        assert set(Contributions(sums_of(out))) == set(load_manifest(out).clients) - set(
            load_manifest(out).forgotten().clients
        )


def test_it_gives_way_if_the_holder_has_most_of_the_retained_data(tmp_path):
    sites = Sites.of_tables(tmp_path)
    del sites.sources["west"]
    sites.edit("south", lambda rows: rows[:20])
    sites.train()
    (tmp_path / "north/list.txt").write_text("00001")
    sites.forget("fugas-undo", lists={"north": "list.txt"})
    assert undone(sites.out) is None


@pytest.mark.parametrize(("decay", "files"), [(0, 2), (0.1, 3)])
def test_a_round_writes_the_sums_of_its_own_clients_only(
    tmp_path, values, monkeypatch, decay, files
):
    values |= {"train.weight-decay": decay}
    replace, written = os.replace, []
    monkeypatch.setattr(os, "replace", lambda a, b: written.append(b) or replace(a, b))
    run("train", tmp_path / "run", values | {"train.clients-per-round": 2})
    assert sum(file.parent.name == "sums" for file in written) == 10 * files
    assert_the_sums_explain_the_model(tmp_path / "run")


def test_killed_at_any_write_it_ends_with_the_same_model_and_sums(tmp_path, values, monkeypatch):
    def job(out):
        run("train", out, values | {"train.rounds": 2, "train.weight-decay": 0.01})
        forget(out, {"audit.max-accuracy-drop": 1}, lists={"west": "list.txt"})

    def state(out):
        return [file.read_bytes() for file in (current_model(out), *sums_of(out).files.values())]

    job(tmp_path / "calm")
    replace, seen = os.replace, set()

    def dying(source, target):
        """Once before each file is first written; and a round's checkpoint is a new file."""
        event = target, len(PhaseFolder(target.parent).rows()) if "checkpoint" in target.name else 0
        if event not in seen and (
            "west" in target.name or target.name.startswith(("check", "phase"))
        ):
            seen.add(event)
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", dying)
    for _ in range(100):
        with suppress(KeyboardInterrupt):
            job(tmp_path / "killed")
            break
    assert len(seen) > 20
    assert state(tmp_path / "killed") == state(tmp_path / "calm")


def test_it_needs_no_leaving_client(out, tmp_path):
    (tmp_path / "sites/north.csv").unlink()
    forget(out, {"clients": 3}, clients=["north"])
    assert known_classes(out) == "abce"
    assert receipt(out, 1)["audit"][-1]["verdict"] == "inconclusive"


def test_beyond_the_budget_there_is_no_record_until_a_rebuild(tmp_path, values):
    out, reporter = tmp_path / "run", Recorder()
    run("train", out, values | {"record.gigabytes": 1e-5}, reporter=reporter)
    assert "record.gigabytes is 1e-05" in reporter.warnings[0]
    run("train", out, values | {"train.rounds": 11})
    assert sums_of(out) is None
    forget(out, clients=["north"])
    assert (undone(out), known_classes(out)) == (None, "abce")
    forget(out, method="retrain")
    assert_the_sums_explain_the_model(out)


def test_a_record_that_lost_a_file_is_neither_used_nor_deleted_in_silence(out, values):
    files, reporter = sums_of(out).files, Recorder()
    files.pop("north").unlink()
    more = values | {"train.rounds": 11}
    with pytest.raises(InputError, match=r"sums lacks a file.*or delete that folder"):
        run("train", out, more)
    assert all(file.exists() for file in files.values())
    shutil.rmtree(files["west"].parent)
    run("train", out, more, reporter=reporter)
    assert (len(reporter.warnings), sums_of(out)) == (1, None)
    forget(out, clients=["north"])
    assert (undone(out), known_classes(out)) == (None, "abce")


@pytest.mark.parametrize("damage", [lambda b: b[:300] + bytes(len(b) - 300), lambda b: b[:300]])
def test_a_damaged_sum_is_never_used(out, damage):
    file = sums_of(out).files["north"]
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=f"is damaged.*Or delete {file.parent},"):
        forget(out, clients=["north"])
    shutil.rmtree(file.parent)
    forget(out, clients=["north"])
    assert (undone(out), known_classes(out)) == (None, "abce")


def test_a_record_that_is_deleted_in_the_middle_of_a_request_stays_gone(out):
    with pytest.raises(KeyboardInterrupt):
        forget(out, clients=["north"], reporter=stopping_at("unlearn 2/"))
    shutil.rmtree(sums_of(out).path)
    forget(out, clients=["north"])
    assert (sums_of(out), known_classes(out)) == (None, "abce")


def test_a_client_that_deleted_a_class_earlier_is_still_undone_for_it(tmp_path, values):
    files = write_sites(
        tmp_path / "sites", north="abd", east="abd", south="abc", west="abc", hub="abe"
    )
    run("train", out := tmp_path / "run", values := values | {"clients": 5})
    lines = files["east"].read_text().splitlines()
    files["east"].write_text("\n".join(line for line in lines if not line.endswith(",d")))
    run("train", out, values | {"train.rounds": 11})
    forget(out, classes=["d"])
    assert undone(out) == ("east", "north")
    assert receipt(out, 1)["audit"][-1]["verdict"] == "inconclusive"


def test_in_a_format_1_run_it_gives_way(tmp_path):
    shutil.copytree(ROOT / "tests/format_1", tmp_path, dirs_exist_ok=True)
    forget(out := tmp_path / "federation", {"data.path": str(tmp_path / "sites")}, clients=["east"])
    assert (undone(out, 3), known_classes(out)) == (None, "abc")


def test_it_does_not_take_a_client_out_of_imported_weights(trained, tmp_path, values):
    weights = {"weights": str(current_model(trained)), "train.rounds": 0}
    run("train", out := tmp_path / "run", values | weights)
    with pytest.raises(InputError, match="holds no training rounds"):
        forget(out, clients=["north"])
    assert load_manifest(out).outstanding().clients == ("north",)


@pytest.mark.parametrize(("method", "kept"), [("fugas-undo", True), ("fugas", False)])
def test_purge_deletes_the_record_if_it_still_holds_forgotten_samples(out, method, kept):
    forget(out, lists={"west": "list.txt"}, method=method)
    purge_folder(out, confirmed=lambda: True)
    assert bool(list(out.rglob("sums/*"))) == kept
    forget(out, clients=["north"])
    assert (undone(out, 2), known_classes(out)) == (("north",) if kept else None, "abce")


def test_each_sum_is_read_once_to_choose_the_method_and_once_to_run_it(
    tmp_path, values, monkeypatch
):
    run("train", out := tmp_path / "run", values | {"recover.rounds": 0})
    stored, reads, read = sorted(sums_of(out).files.values()), [], sum_files.read_arrays
    monkeypatch.setattr(sum_files, "read_arrays", lambda file: reads.append(file) or read(file))
    forget(out, clients=["north"])
    assert sorted(reads) == sorted(2 * stored)
