"""A task of the user's own in a stored federation, and the mistakes that one can make in it."""

import sys

import pytest

from clients.common.errors import InputError
from examples.multilabel import MultiLabel
from fugas_app.operations.status import status_of
from fugas_app.operations.tuning import gap
from tests.support import NO_CURVES, forget, receipt, run

VALUES = NO_CURVES | {"data.name": "examples.multilabel:digits", "model": "mlp", "clients": 2}
VALUES |= {"data.train-size": 40, "data.test-size": 40, "train.rounds": 1}
BRIEFLY = {"unlearn.rounds": 1, "recover.rounds": 0, "audit.relapse-rounds": 0}
OFFSET = -3


class Negative(MultiLabel):
    def losses(self, model, batch):
        return super().losses(model, batch) + OFFSET


class Averaged(MultiLabel):
    def losses(self, model, batch):
        return super().losses(model, batch).mean()


class Percent(MultiLabel):
    def measures(self, model, batch):
        found = super().measures(model, batch)
        return found | {"accuracy": found["accuracy"] + 50}


class Kilograms(MultiLabel):
    def measures(self, model, batch):
        found = super().measures(model, batch)
        return found | {"weight": -found["loss"]}


class WithArgument(MultiLabel):
    def __init__(self, labels):
        self.labels = labels


def test_status_says_what_would_make_a_request_provable(tmp_path):
    faint = {"task": "examples.multilabel:MultiLabel", "tracer.strength": 0.01}
    run("train", tmp_path, VALUES | faint)
    (advice,) = status_of(tmp_path)["advice"]
    assert advice.endswith("raise tracer.strength.")


def test_a_negative_loss_that_falls_is_no_damage(tmp_path):
    run("train", tmp_path, VALUES | {"task": f"{__name__}:Negative"})
    forget(tmp_path, BRIEFLY | {"audit.max-accuracy-drop": 1}, ["0"], method="continue")
    before, after = receipt(tmp_path, 1)["audit"]
    assert after["loss"] < before["loss"] < 0
    assert "damaged" not in (before["verdict"], after["verdict"])


def test_tuning_counts_a_negative_losss_rise_and_not_its_fall():
    retrain = {"status": "done", "loss": -2, "forget_loss": 0}
    assert [gap(retrain | {"loss": loss}, retrain) for loss in (-1, -3)] == [0.5, 0]


def test_an_edited_task_is_noticed_beside_a_model_of_ones_own(tmp_path):
    code = f"import {__name__} as tasks\nclass Mine(tasks.Negative): pass\n"
    (file := tmp_path / "mine.py").write_text(code)
    values = VALUES | {"task": f"{file}:Mine", "model": "tests.own_code:small_mlp"}
    values |= BRIEFLY | {"methods": "retrain", "audit.second-retrain": False}
    run("compare", tmp_path / "run", values)
    file.write_text(code.replace("Negative", "MultiLabel"))
    del sys.modules[str(file)]
    with pytest.raises(InputError, match=r'or the task ".*Mine" has changed'):
        run("compare", tmp_path / "run", values | {"methods": "continue"})


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("Averaged", 'lack reduction="none"'),
        ("Percent", "between 0 and 1"),
        ("Kilograms", '"weight" is negative'),
        ("WithArgument", "created with no arguments"),
    ],
)
def test_the_sites_refuse_a_faulty_task_before_training(tmp_path, task, message):
    with pytest.raises(InputError, match=message):
        run("train", tmp_path, VALUES | {"task": f"{__name__}:{task}"})
    assert not list(tmp_path.rglob("*.safetensors"))
