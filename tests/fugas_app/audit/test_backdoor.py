"""Tests the backdoor's settings: its first round, its boost and its shifted labels."""

import json

import numpy as np
import pytest

from clients.common.errors import InputError
from fugas_app.audit.probes.tracer import z_of
from fugas_app.cli.check import CheckedData, read_trace
from fugas_app.store.phase import PhaseFolder, SeedFolder
from tests.support import (
    NO_CURVES,
    TINY,
    compare,
    current_model,
    forget,
    models_in,
    receipt,
    run,
    stopping_at,
)

BARE = TINY | {"methods": "retrain", "recover.rounds": 0, "audit.second-retrain": False}
BARE |= NO_CURVES
LATE = BARE | {"backdoor.plant": True, "backdoor.start": 3, "audit.max-accuracy-drop": 1}


def trained(out, **backdoor):
    """The original's weights, and what each client added to them."""
    compare(out, BARE | {f"backdoor.{key}": value for key, value in backdoor.items()})
    phase = SeedFolder(out, 0).pretraining
    return phase, {client: own.vector for client, own in phase.sums().items()}


def test_before_its_start_the_attacker_trains_as_an_honest_client(tmp_path):
    moved = [
        [row["distance"] for row in trained(tmp_path / name, **backdoor)[0].rows()]
        for name, backdoor in {"clean": {"plant": False}, "late": {"start": 3, "boost": 4}}.items()
    ]
    assert moved[0][:2] == moved[1][:2]
    assert moved[1][2] > moved[0][2]


def test_a_boost_multiplies_the_attackers_update_and_nothing_else(tmp_path):
    once, twice, fivefold = (trained(tmp_path / str(b), start=3, boost=b)[1] for b in (1, 2, 5))
    update = twice["0"] - once["0"]
    assert np.linalg.norm(update) > 0.01
    np.testing.assert_allclose(fivefold["0"] - once["0"], 4 * update, atol=1e-5)
    assert all(np.array_equal(once[client], fivefold[client]) for client in "12")
    retrains = [models_in(tmp_path / f"{b}/seed-0/methods") for b in (1, 5)]
    assert retrains[0] == retrains[1] != {}


def test_a_method_gets_the_poisoned_data_and_no_boost(tmp_path):
    """PUF's step is twice the leaver's ordinary update."""
    steps = []
    for boost in (1, 1.5):
        values = BARE | {"methods": "puf", "backdoor.start": 3, "backdoor.boost": boost}
        compare(tmp_path / str(boost), values)
        rows = PhaseFolder(SeedFolder(tmp_path / str(boost), 0).method("puf") / "unlearned").rows()
        steps.append(rows[0]["distance"])
    assert steps[1] < 1.1 * steps[0]


def test_a_resumed_training_starts_the_attack_in_the_same_round(tmp_path):
    values = BARE | {"backdoor.start": 3, "backdoor.boost": 3}
    with pytest.raises(KeyboardInterrupt):
        compare(tmp_path / "resumed", values, reporter=stopping_at("train 2/3"))
    for name in ("resumed", "whole"):
        compare(tmp_path / name, values)
    assert models_in(tmp_path / "resumed") == models_in(tmp_path / "whole")


@pytest.mark.usefixtures("blank_figures")
@pytest.mark.slow
def test_shifted_labels_are_taught_and_measured(tmp_path):
    """With a boost of three among three, the attacker's model becomes the global one."""
    attack = {"backdoor.shift": 5, "backdoor.share": 1, "backdoor.start": 3, "backdoor.boost": 3}
    rows = compare(tmp_path, BARE | attack | {"train.epochs": 20}, report=True)
    assert rows["original", "original"]["asr"] > 0.7
    assert rows["retrain", "unlearned"]["asr"] < 0.1
    assert "the class 5 places after the true one" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("command", ["compare", "train"])
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"backdoor.start": 4}, "training ends with round 3"),
        ({"backdoor.shift": 10}, "below the 10 classes"),
        ({"backdoor.shift": 1, "backdoor.target": "3"}, "both choose the label"),
    ],
)
def test_an_attack_that_cannot_work_is_refused(tmp_path, command, values, cause):
    with pytest.raises(InputError, match=cause):
        run(command, tmp_path, BARE | {"backdoor.plant": True} | values)


def test_an_attack_without_a_backdoor_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"backdoor\.plant=true"):
        run("train", tmp_path, BARE | {"backdoor.boost": 2})


def test_the_receipt_reads_the_trace_in_the_true_data_as_the_site_does(tmp_path):
    values = LATE | {"tracer.strength": 1, "tracer.block": 1, "train.epochs": 10}
    run("train", tmp_path, values | {"backdoor.shift": 1, "backdoor.share": 1})
    forget(tmp_path, clients=["0"], method="continue")
    found = read_trace(current_model(tmp_path), CheckedData(run=tmp_path, client="0"))
    assert receipt(tmp_path, 1)["audit"][-1]["tracer_z"] == pytest.approx(z_of([found]), abs=1e-3)
    assert z_of([found]) > 3


def test_retrain_replays_an_attacker_that_stays(tmp_path):
    courses = []
    for name, changes in {
        "late": {"backdoor.boost": 3},
        "clean": {"backdoor.plant": False},
    }.items():
        run("train", tmp_path / name, LATE | changes)
        forget(tmp_path / name, clients=["1"], method="retrain")
        rows = PhaseFolder(tmp_path / name / "request-1/unlearned").rows()
        courses.append([row["step_norm"] for row in rows])
    assert courses[0][:2] == courses[1][:2]
    assert courses[0][2] > 2 * courses[1][2]


def test_an_attack_that_took_over_the_model_is_not_said_to_have_failed(tmp_path):
    run("train", tmp_path, LATE | {"backdoor.boost": 12})
    forget(tmp_path, clients=["0"])
    said = json.dumps(receipt(tmp_path, 1))
    assert "MAKES NO DIFFERENCE" in said
    assert "DID NOT TAKE" not in said


def test_another_attack_is_not_offered_the_old_pretraining(tmp_path):
    compare(tmp_path, BARE)
    for changes, offered in (({"backdoor.start": 2}, False), ({"recover.rounds": 1}, True)):
        with pytest.raises(InputError, match="holds a different run") as refusal:
            compare(tmp_path, BARE | changes)
        assert ("--from" in str(refusal.value)) == offered
