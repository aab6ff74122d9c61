"""Which method a request gets when none is named, and requests that are made again."""

import shutil

import numpy as np
import pytest

from fugas_app.audit.probes.base import Check, Rank
from fugas_app.operations.status import status_of
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.tensors import read_model
from strategies import Continue, FugasUndo
from tests.support import command, forget, receipt, run, write_sites

pytestmark = pytest.mark.slow

TRACED = {"model": "mlp", "clients": 4, "tracer.strength": 1, "tracer.block": 1, "seeds": 100}
TRACED |= {"train.rounds": 16, "train.epochs": 2, "train.rate": 0.1, "train.measure-every": 0}
TRACED |= {"unlearn.rounds": 1, "unlearn.measure-every": 0, "recover.rounds": "auto"}
TRACED |= {"audit.samples": 0, "audit.relapse-rounds": 0, "audit.max-accuracy-drop": 0.2}
NO_RECOVERY = {"recover.rounds": 0}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run("train", out := tmp_path_factory.mktemp("traced"), TRACED)
    return out


@pytest.fixture
def out(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def history(out):
    return [(entry["method"], entry["verdict"]) for entry in status_of(out)["requests"]]


def state_of(out, client):
    return next(entry["state"] for entry in status_of(out)["clients"] if entry["id"] == client)


@pytest.mark.parametrize(
    ("rounds", "named", "method", "stages"),
    [
        (5, (), "retrain", {"unlearned"}),
        (12, (), "fugas-undo", {"unlearned", "relapse"}),
        (5, ("--method", "continue"), "continue", {"unlearned", "recovered", "relapse"}),
    ],
)
@pytest.mark.usefixtures("blank_figures")
def test_a_short_training_is_redone_and_recovery_fits_it(
    tmp_path, capsys, rounds, named, method, stages
):
    write_sites(tmp_path / "sites")
    out, sets = tmp_path / "run", [f"data.path={tmp_path / 'sites'}", f"train.rounds={rounds}"]
    sets += ["audit.max-accuracy-drop=1", "unlearn.rounds=1"]
    command(capsys, "train", "--in-process", "--out", out, *(f"--set={entry}" for entry in sets))
    request = ("forget", out, "--in-process", "--client", "north", *named)
    assert f"Method: {method}." in command(capsys, *request, "--dry-run")[1]
    said = command(capsys, *request)[1]
    assert receipt(out, 1)["method"]["name"] == method
    assert ("certain and costs no more" in said) == (method == "retrain")
    assert {folder.name for folder in (out / "request-1").glob("*/")} == {"before", *stages}
    if "recovered" in stages:
        assert len((out / "request-1/recovered/rounds.jsonl").read_text().splitlines()) == 2


def test_a_request_that_failed_the_audit_can_be_made_again(out):
    forget(out, NO_RECOVERY, clients=["0"], method="continue")
    assert state_of(out, "0") == "left, but the audit still sees its data"
    assert "--client=0" in status_of(out)["next"][0]
    assert "An earlier attempt had not satisfied" in forget(out, clients=["0"], method=None)
    assert history(out) == [("continue", "not-forgotten"), ("fugas-undo", "forgotten")]
    first, second = receipt(out, 1), receipt(out, 2)
    assert second["audit"][0]["tracer_z"] == first["audit"][0]["tracer_z"]
    assert [attempt["verdict"] for attempt in second["earlier-attempts"]] == ["not-forgotten"]
    assert state_of(out, "0") == "forgotten"
    assert not [step for step in status_of(out)["next"] if "forget" in step.split()]
    assert "already forgotten" in forget(out, clients=["0"], method=None)
    assert not status_of(out)["problems"]


def test_until_forgotten_stops_at_the_first_way_that_the_audit_accepts(out):
    forget(out, clients=["0"], method=None, until_forgotten=True)
    assert history(out) == [("fugas-undo", "forgotten")]
    assert any("allows for 3" in sentence for sentence in receipt(out, 1)["limits"])


def test_until_forgotten_ends_with_retrain_if_nothing_else_helps(out, monkeypatch):
    monkeypatch.setattr("strategies.fugas_undo.KEPT_SHARE", 0.999)
    forget(out, NO_RECOVERY, clients=["0"], method="continue", until_forgotten=True)
    methods, verdicts = zip(*history(out), strict=True)
    assert methods == ("continue", "fugas-undo", "retrain")
    assert verdicts == ("not-forgotten", "not-forgotten", "forgotten")
    assert [attempt["request"] for attempt in receipt(out, 3)["earlier-attempts"]] == [1, 2]


def test_until_forgotten_retrains_where_the_audit_is_blind(tmp_path):
    write_sites(tmp_path / "sites")
    (tmp_path / "sites/list.txt").write_text("r1\nr2\nr3\nr4\n")
    values = {"data.path": str(tmp_path / "sites"), "clients": 4, "train.rounds": 10}
    values["train.rate"] = 0.2  # Until it converges, a retraining depends on its first weights.
    run("train", out := tmp_path / "run", values | NO_RECOVERY | {"audit.relapse-rounds": 0})
    forget(out, lists={"west": "list.txt"}, method=None, until_forgotten=True)
    assert history(out) == [("fugas-undo", "inconclusive"), ("retrain", "inconclusive")]
    assert "could not vouch" in receipt(out, 2)["account"][0]


def test_more_looks_ask_for_more_evidence():
    before, after = (Check("", "", Rank.PLANTED, z, 0, 2.5, 1, two_sided=True) for z in (7, 1.5))
    assert after.bound(before) < 0.5 < after.bound(before, looks=3)


class BringBack(Continue):
    """A method that returns to the weights in `stored`."""

    stored = None

    def edit_layers(self, layers):
        return dict(zip(layers, self.stored, strict=True))


def test_a_request_that_brings_back_an_earlier_leavers_data_says_so(out, monkeypatch):
    forget(out, clients=["0"])
    monkeypatch.setattr(BringBack, "stored", read_model(out / "training-1/model.safetensors"))
    said = forget(out, NO_RECOVERY, clients=["1"], method=f"{__name__}:BringBack")
    assert "The data of request 1 shows in this model" in said
    (reading,) = receipt(out, 2)["earlier-requests"]
    assert np.isclose(reading["tracer_z"], receipt(out, 1)["audit"][0]["tracer_z"])
    assert state_of(out, "0") == "left, but the audit still sees its data"
    forget(out, clients=["0"], method=None)
    assert load_manifest(out).ledger[-1].method.strategy is FugasUndo
    assert state_of(out, "0") == "forgotten"


def test_naming_a_new_client_beside_one_that_is_still_seen_unlearns_both(out):
    forget(out, NO_RECOVERY, clients=["0"], method="continue")
    forget(out, clients=["0", "1"])
    assert "An earlier attempt" in receipt(out, 2)["account"][0]
    assert load_manifest(out).ledger[-1].unlearned.clients == ("0", "1")
    assert receipt(out, 2)["forgotten"]["training-samples"] == 600


def test_an_attempt_that_measures_nothing_clears_nothing(out):
    lenient = NO_RECOVERY | {"audit.max-accuracy-drop": 1}
    forget(out, lenient, clients=["0"], method="continue")
    forget(out, lenient, method="federaser@interval=16")
    assert history(out)[-1][1] == "inconclusive"
    assert state_of(out, "0") == "left, but the audit still sees its data"
    forget(out, {"train.epochs": 0.1} | lenient, method="retrain", until_forgotten=True)
    assert state_of(out, "0") == "forgotten"


def test_a_repeated_share_of_samples_means_the_same_samples(out):
    for _ in range(2):
        forget(out, NO_RECOVERY, lists={"0": "60%"}, method="continue")
    first, second = load_manifest(out).ledger
    assert (second.removal, second.earlier_attempts) == (first.removal, (1,))


def test_retrain_from_weights_that_know_the_data_is_not_called_forgotten(trained, tmp_path):
    weights = {"weights": str(trained / "training-1/model.safetensors"), "train.rounds": 1}
    run("train", tmp_path, TRACED | weights)
    forget(tmp_path, clients=["0"], method="retrain")
    assert state_of(tmp_path, "0") == "left, but the audit still sees its data"
