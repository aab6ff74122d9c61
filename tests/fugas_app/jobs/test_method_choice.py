"""Requests that are made again, or that go on from a named method to a retraining."""

import shutil

import numpy as np
import pytest

from fugas_app.audit.probes.base import Check, Rank
from fugas_app.operations.status import status_of
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.tensors import read_model
from strategies import Continue
from tests.support import command, findings, forget, receipt, run, write_sites

pytestmark = pytest.mark.slow

TRACED = {"model": "mlp", "clients": 4, "tracer.strength": 1, "tracer.block": 1, "seeds": 100}
TRACED |= {"train.rounds": 16, "train.epochs": 2, "train.rate": 0.1, "train.measure-every": 0}
TRACED |= {"unlearn.rounds": 1, "unlearn.measure-every": 0, "recover.rounds": "auto"}
TRACED |= {"audit.samples": 0, "audit.relapse-rounds": 0, "audit.max-accuracy-drop": 0.2}
TRACED |= {"record.sums": True}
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
    ("method", "stages"),
    [
        ("retrain", {"unlearned"}),
        ("fugas-undo", {"unlearned", "relapse"}),
        ("continue", {"unlearned", "recovered", "relapse"}),
    ],
)
@pytest.mark.usefixtures("blank_figures")
def test_recovery_fits_the_method_and_the_training(tmp_path, capsys, method, stages):
    write_sites(tmp_path / "sites")
    out, sets = tmp_path / "run", [f"data.path={tmp_path / 'sites'}", "train.rounds=5"]
    sets += ["audit.max-accuracy-drop=1", "unlearn.rounds=1", "record.sums=true"]
    command(capsys, "train", "--in-process", "--out", out, *(f"--set={entry}" for entry in sets))
    request = ("forget", out, "--in-process", "--client", "north", "--method", method)
    command(capsys, *request)
    assert receipt(out, 1)["method"]["name"] == method
    assert {folder.name for folder in (out / "request-1").glob("*/")} == {"before", *stages}
    if "recovered" in stages:
        assert len((out / "request-1/recovered/rounds.jsonl").read_text().splitlines()) == 2


def test_a_request_that_failed_the_audit_can_be_made_again(out):
    forget(out, NO_RECOVERY, clients=["0"], method="continue")
    assert state_of(out, "0") == "left, but the audit still sees its data"
    assert "--client=0" in status_of(out)["next"][0]
    forget(out, clients=["0"])
    assert history(out) == [("continue", "not-forgotten"), ("fast-retrain", "retrained")]
    first, second = receipt(out, 1), receipt(out, 2)
    assert second["audit"][0]["tracer_z"] == first["audit"][0]["tracer_z"]
    assert [attempt["verdict"] for attempt in second["earlier-attempts"]] == ["not-forgotten"]
    assert state_of(out, "0") == "forgotten"
    assert not [step for step in status_of(out)["next"] if "forget" in step.split()]
    forget(out, clients=["0"], method=None)
    assert len(history(out)) == 2
    assert not status_of(out)["problems"]


def test_a_request_with_no_method_makes_a_passed_audit_certain(out):
    forget(out, clients=["0"])
    forget(out, clients=["0"], method=None)
    assert history(out) == [("fugas-undo", "forgotten"), ("fast-retrain", "retrained")]


def test_until_forgotten_retrains_after_a_model_that_was_rejected(out):
    method = "tests.own_code:RandomWeights"
    forget(out, NO_RECOVERY, clients=["0"], method=method, until_forgotten=True)
    assert history(out) == [(method, "damaged"), ("fast-retrain", "retrained")]
    assert [attempt["request"] for attempt in receipt(out, 2)["earlier-attempts"]] == [1]


def test_until_forgotten_retrains_where_the_audit_is_blind(tmp_path):
    write_sites(tmp_path / "sites")
    (tmp_path / "sites/list.txt").write_text("r1\nr2\nr3\nr4\n")
    values = {"data.path": str(tmp_path / "sites"), "clients": 4, "train.rounds": 10}
    values |= {"record.sums": True, "audit.max-accuracy-drop": 1}
    run("train", out := tmp_path / "run", values | NO_RECOVERY | {"audit.relapse-rounds": 0})
    forget(out, lists={"west": "list.txt"}, until_forgotten=True)
    assert history(out) == [("fugas-undo", "inconclusive"), ("fast-retrain", "retrained")]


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
    forget(out, NO_RECOVERY, clients=["1"], method=f"{__name__}:BringBack")
    assert findings(out, 2)["earlier-seen"]["request"] == 1
    (reading,) = receipt(out, 2)["earlier-requests"]
    assert np.isclose(reading["tracer_z"], receipt(out, 1)["audit"][0]["tracer_z"])
    assert state_of(out, "0") == "left, but the audit still sees its data"
    forget(out, clients=["0"], method=None)
    assert history(out)[-1] == ("fast-retrain", "retrained")
    assert state_of(out, "0") == "forgotten"


def test_naming_a_new_client_beside_one_that_is_still_seen_unlearns_both(out):
    forget(out, NO_RECOVERY, clients=["0"], method="continue")
    forget(out, clients=["0", "1"])
    assert history(out)[-1] == ("fast-retrain", "retrained")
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
    assert findings(out, 2)["looks"]["count"] == 2
