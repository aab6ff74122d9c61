"""Tests how a pooled data set is shared among clients, and which samples each then trains on."""

from dataclasses import replace

import numpy as np
import pytest

from clients.common.errors import InputError
from clients.data.inventory import listed_samples, sample_list_of
from clients.data.planted.backdoor import Stamp, chosen_for_poison, poison
from clients.data.samples import Samples
from clients.data.site import Site
from clients.data.site_key import SiteKey
from clients.data.split import split_pool
from clients.protocol.data_settings import DataSettings
from clients.protocol.instructions import Removal, Scope
from clients.protocol.run_setup import Trigger


def pool(train=2000, test=1000):
    images = np.random.default_rng(0).integers(1, 255, (train + test, 6, 6, 1), dtype=np.uint8)
    samples = Samples.of(images, np.arange(train + test) % 10)
    return Site(samples[:train], samples[train:])


def table(sites, part):
    return np.array([np.bincount(getattr(site, part).labels, minlength=10) for site in sites])


@pytest.mark.parametrize("split", ["iid", "dirichlet", "overlap"])
@pytest.mark.parametrize("seed", range(3))
def test_each_sample_has_one_owner_and_test_data_has_the_training_mix(split, seed):
    sites = split_pool(pool(), DataSettings(split=split), 8, seed)
    assert sorted(np.concatenate([site.train.rows for site in sites])) == list(range(2000))
    assert min(len(site.train) for site in sites) > 0
    assert np.abs(table(sites, "train") / 2 - table(sites, "test")).max() <= 1.5


def test_dirichlet_is_skewed_and_client_0_is_of_typical_size():
    counts = table(split_pool(pool(), DataSettings(split="dirichlet"), 10, 0), "train")
    assert (counts.max(axis=0) / 200).mean() > 0.5
    assert np.abs(counts.sum(axis=1) - 200).argmin() == 0


def test_overlap():
    first = split_pool(pool(), DataSettings(split="overlap"), 10, 0)[0]
    assert first.train.counts() == {"0": 180, "1": 200}


@pytest.mark.parametrize(
    ("data", "clients", "message"),
    [
        ({"train_size": 5}, 6, "5 training samples cannot serve 6 clients"),
        ({"train_size": 9999}, 2, "only 2,000"),
        ({"split": "dirichlet", "alpha": 1e-4}, 50, "100 Dirichlet draws"),
    ],
)
def test_impossible_splits(data, clients, message):
    with pytest.raises(InputError, match=message):
        split_pool(pool(), DataSettings(**data), clients, 0)


def test_poison_stamps_and_relabels_its_share_and_leaves_the_source_alone():
    clean = pool().train[:100]
    before = clean.inputs().copy()
    trigger = Trigger(clients=(), target="7", size=3, share=0.8)
    mask = chosen_for_poison(100, trigger, seed=0)
    dirty = poison(clean, trigger, Stamp(3), mask)
    assert mask.sum() == 80
    assert (dirty.labels == np.where(mask, 7, clean.labels)).all()
    assert (dirty.inputs()[mask, 3:, 3:, 0] == [[255, 0, 255], [0, 255, 0], [255, 0, 255]]).all()
    assert (dirty.inputs() != before).sum() == 80 * 9
    assert (clean.inputs() == before).all()


@pytest.mark.parametrize(
    ("images", "grey"),
    [(np.zeros((2, 12, 12, 3), np.uint8), 127), (np.ones((2, 12, 12, 3), np.float32), 0.5)],
)
def test_the_grey_square_covers_rows_and_columns_2_to_8(images, grey):
    expected = images.copy()
    expected[:, 2:9, 2:9] = grey
    assert (Stamp(7, pattern="grey")(images) == expected).all()


def test_a_merged_pool_holds_out_a_share_of_all_samples_and_loses_none():
    inputs, labels = np.arange(200.0)[:, None], np.arange(200) % 4
    parts = Site(Samples.of(inputs[:180], labels[:180]), Samples.of(inputs[180:], labels[180:]))
    sites = split_pool(parts, DataSettings(merge_test=True, holdout=0.25), 5, 0)
    assert [(len(site.train), len(site.test)) for site in sites] == [(30, 10)] * 5
    dealt = [part for site in sites for part in (site.train, site.test)]
    values = np.concatenate([part.inputs()[:, 0] for part in dealt])
    assert sorted(values) == list(range(200))
    assert (np.concatenate([part.labels for part in dealt]) == values % 4).all()
    assert max(site.train.inputs().max() for site in sites) >= 180


def test_forgotten_samples_stay_out_after_the_data_is_reordered():
    site = Site(pool().train[:50], pool().test[:0], client="c", key=SiteKey(b"secret"))
    found = listed_samples(site, {"index": 1, "3": 2, "4": 3}, "list.txt")
    listed = sample_list_of(site, found, "list.txt", Removal()).marks
    scope = Scope(request=Removal(classes=("4",)), excluded=Removal(samples={"c": listed}))
    moved = replace(site, train=Samples.of(site.train.inputs()[::-1], site.train.labels[::-1]))
    division = moved.divide(moved.train, scope)
    assert np.flatnonzero(~division.mask("all")).tolist() == [45, 46]
    assert np.flatnonzero(division.forget).tolist() == [5, 15, 25, 35]
