"""Tests how canaries are made, and that their z is what it claims to be."""

import hashlib
from itertools import product
from statistics import NormalDist

import numpy as np
import pytest

from clients.common.errors import InputError
from clients.data.planted import canaries
from clients.data.planted.canaries import canary_labels, canary_samples, canary_z, input_means
from clients.data.samples import Samples
from clients.data.site_key import SiteKey
from clients.protocol.canaries import CanarySettings, advised_count, highest_z
from clients.protocol.schema import Feature, Schema

KEY = SiteKey.simulated(0, "a")
CLASSES = tuple("abc")
TABLE = (Feature(kind="number", width=2), Feature(kind="category", width=64))
SCHEMAS = {
    "bytes": Schema(classes=CLASSES, shape=(3, 20, 24)),
    "floats": Schema(classes=CLASSES, shape=(1, 9, 9), canary_levels=((100, 8),)),
    "signal": Schema(classes=CLASSES, shape=(2, 30), canary_levels=((0, 1),)),
    "table": Schema(
        classes=CLASSES, shape=(66,), features=TABLE, canary_levels=((50, 4), *[(0, 1)] * 65)
    ),
    "text": Schema(classes=CLASSES, shape=(0,), features=(Feature(kind="text"),)),
}


def keys(count):
    return [SiteKey.simulated(seed, "a") for seed in range(count)]


@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_the_key_alone_decides_the_canaries_and_more_of_them_keep_the_first(schema):
    few, many = (canary_samples(KEY, count, schema) for count in (8, 40))
    other = canary_samples(SiteKey.simulated(0, "b"), 40, schema)
    assert (many.shape, len(many)) == (schema.shape, 40)
    assert few.contents() == many.contents()[:8]
    assert few.labels.tolist() == many.labels[:8].tolist()
    assert len({*many.contents(), *other.contents()}) == 80


def test_a_stored_run_finds_its_canaries_again():
    """Other canaries would read as no trace, in every model that has been trained so far."""
    made = [canary_samples(KEY, 4, schema) for schema in SCHEMAS.values()]
    values = [
        s.contents() if s.is_text else np.round(s.inputs().astype(float), 2).tolist() for s in made
    ]
    digest = hashlib.sha256(repr([values, made[0].labels.tolist()]).encode()).hexdigest()
    assert digest[:16] == "f0effe3b3093e0af"


def test_a_flip_leaves_an_image_as_it_is_and_a_shift_keeps_it_recognisable():
    images = canary_samples(KEY, 32, Schema(classes=CLASSES, shape=(3, 32, 32))).inputs()
    assert np.abs(images.astype(int) - images[:, :, ::-1]).max() <= 1
    plain, shifted = images[:, 2:, 2:].astype(float), images[:, :-2, :-2].astype(float)
    distances = np.square(shifted[:, None] - plain).sum(axis=(2, 3, 4))
    assert distances.argmin(axis=1).tolist() == list(range(32))


def test_canaries_lie_around_the_levels_of_ordinary_inputs():
    rows, images = (canary_samples(KEY, 2000, SCHEMAS[k]).inputs() for k in ("table", "floats"))
    assert (rows[:, 0].mean(), rows[:, 0].std()) == pytest.approx((50, 8), abs=0.6)
    assert (rows[:, 1:].mean(), rows[:, 1:].std()) == pytest.approx((0, 2), abs=0.1)
    assert (images.min(), images.max()) == (84, 116)


def test_token_ids_are_refused():
    with pytest.raises(InputError, match=r"token ids.*canaries\.count=0"):
        input_means(Samples.of(np.ones((4, 7), np.int64), [0, 1, 0, 1]))


@pytest.mark.parametrize(("count", "classes"), [(32, 10), (100, 2), (3, 77)])
def test_over_500_keys_z_is_standard_normal_however_odd_the_logits(count, classes):
    logits = np.random.default_rng(0).lognormal(0, 2, (count, classes))
    logits[:, 0] += 50
    found = np.array([canary_z(logits, key) for key in keys(500)])
    assert abs(found.mean()) < 0.14  # Three standard errors, here and below.
    assert abs(found.std() - 1) < 0.1
    assert (np.abs(found) > 2.5).sum() <= 13


def test_z_gives_the_exact_share_of_labellings_that_do_better(monkeypatch):
    logits = np.random.default_rng(1).normal(size=(6, 3))
    tails = []
    for labels in product(range(3), repeat=6):
        monkeypatch.setattr(canaries, "canary_labels", lambda *_, labels=labels: list(labels))
        tails.append(1 - NormalDist().cdf(canary_z(logits, KEY)))
    for tail, equal in zip(*np.unique(tails, return_counts=True), strict=True):
        better = np.sum(np.array(tails) < tail)
        assert better / 729 <= tail <= (better + equal) / 729


@pytest.mark.parametrize(("count", "classes"), [(32, 10), (104, 2), (2000, 10)])
def test_knowing_every_label_gives_the_highest_z_and_avoiding_them_is_a_trace_too(count, classes):
    known = np.eye(classes)[canary_labels(KEY, count, classes)]
    assert canary_z(known, KEY) == pytest.approx(highest_z(count, classes), abs=0.3)
    assert canary_z(-known, KEY) < -10


@pytest.mark.parametrize("value", [0, np.nan, np.arange(3.0)])
def test_a_model_that_gives_all_canaries_the_same_logits_has_no_z(value):
    assert canary_z(np.zeros((9, 3)) + value, KEY) is None


def test_the_dose_falls_as_z_nears_its_target_and_ends_there():
    settings = CanarySettings(count=8, repeats=4, target_z=8)
    assert [settings.dose(z) for z in (-3, 6, 6.9, 7.9, 8, 30)] == [4, 4, 3, 1, 0, 0]


def test_fewer_classes_need_more_canaries():
    assert [advised_count(classes) for classes in (2, 10, 10_000)] == [104, 32, 8]
