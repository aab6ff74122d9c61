"""Tests that the audit reads a user's self-augmenting data set without its random transforms."""

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

from clients.data.planted.backdoor import Stamp, poison
from clients.data.readers.torch_datasets import samples_of
from clients.data.unaugmented import prepared_like
from clients.protocol.run_setup import Trigger
from tests.own_code import Digits, Stubborn, Switched, jitter
from tests.support import NO_CURVES, TINY, Recorder, compare, models_in

OWN = TINY | {"data.train-size": None, "data.test-size": None, "clients": 2, "recover.rounds": 0}
OWN |= {"methods": "retrain", "model": "tests.own_code:small_mlp"} | NO_CURVES


@pytest.mark.parametrize(
    "make",
    [
        lambda: (Digits("train", jitter), Digits("test")),
        lambda: (Subset(Digits("train", jitter), range(1200)), Subset(Digits("test"), range(50))),
        lambda: (ConcatDataset([Digits("train", jitter)]), Digits("test", lambda image: image)),
        lambda: (Switched("train"), Switched("test")),
    ],
)
def test_members_are_read_as_the_test_set_is_and_training_still_augments(make):
    train, test = map(samples_of, make())
    plain = samples_of(Digits("train"))[5:50].inputs()
    np.testing.assert_array_equal(prepared_like(train[5:50], test).inputs(), plain)
    assert not np.array_equal(train[5:50].inputs(), plain)


def test_a_switch_that_also_changes_the_data_is_not_thrown():
    class ByPart(Digits):
        def __init__(self, training):
            super().__init__("train")
            self.training = training

        def __getitem__(self, index):
            image, label = super().__getitem__(index if self.training else -1 - index)
            return (jitter(image) if self.training else image), label

    assert prepared_like(samples_of(ByPart(True)), samples_of(ByPart(False))) is None


@pytest.mark.slow
def test_the_audit_passes_retrain_and_two_runs_with_a_backdoor_have_the_same_bits(tmp_path):
    values = OWN | {"data.name": "tests.own_code:augmented_digits", "train.rounds": 6}
    for name in ("one", "two"):
        np.random.random()  # noqa: NPY002
        row = compare(tmp_path / name, values)["retrain", "unlearned"]
    assert models_in(tmp_path / "one") == models_in(tmp_path / "two")
    for attack in ("mia", "rmia", "classifier"):
        assert row[f"{attack}_auc_low"] < 0.5 < row[f"{attack}_auc_high"]


@pytest.mark.slow
def test_a_set_that_cannot_stop_augmenting_gets_no_attack_and_a_warning(tmp_path):
    values, reporter = OWN | {"data.name": "tests.own_code:stubborn_digits"}, Recorder()
    values |= {"train.rounds": 1, "audit.second-retrain": False, "audit.relapse-rounds": 0}
    row = compare(tmp_path, values, reporter=reporter)["retrain", "unlearned"]
    assert [column for column in row if "auc" in column] == []
    assert "no membership attack was run" in reporter.warnings[0]


def test_the_checker_spans_normalised_images_and_leaves_their_augmentation_random():
    trigger = Trigger(clients=(), target="7", size=2, share=1, spans_data=True)
    checker = Stamp.fitting(samples_of(Digits("train")), trigger)
    dirty = poison(samples_of(Stubborn("train"))[:3], trigger, checker, np.ones(3, bool))
    first, second = dirty.inputs(), dirty.inputs()
    corner = np.tile([[2.8, -1.2], [-1.2, 2.8]], (3, 1, 1))
    np.testing.assert_allclose(first[:, -2:, -2:, 0], corner, rtol=1e-6)
    assert not np.array_equal(first, second)
    stored = trigger.model_copy(update={"spans_data": False})
    assert Stamp.fitting(samples_of(Digits("train")), stored) == Stamp(2, 0, 1)
