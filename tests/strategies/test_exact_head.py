"""The exact head against scikit-learn on the pooled samples, and against known probabilities."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.preprocessing import StandardScaler

from clients.data.samples import Samples
from clients.data.site import Site
from clients.exact.features import SiteFeatures
from clients.exact.retained import Retained
from clients.exact.summing import site_sums
from clients.protocol.exact import ExactOrder
from clients.protocol.random_features import column_features, probabilities, vector_features
from fugas_app.settings.keys import Settings
from strategies.exact.head import solve_head


def sums_of(x, y, random):
    samples = Samples.of(x.astype(np.float32), y)
    order = ExactOrder(model="auto", features=random)
    features = SiteFeatures(Site(samples, samples[:0]), Settings().setup(0, 1), order, Path())
    return site_sums(Retained(samples, samples[:0], (), ()), features)


def head_of(x, y, random=0, sites=3, **how):
    sums = {str(site): sums_of(x[site::sites], y[site::sites], random) for site in range(sites)}
    return solve_head({client: own.facts for client, own in sums.items()}, sums, **how)


def features_of(head, x):
    x = x.astype(np.float32)
    if x.ndim > 2:
        return vector_features(x.reshape(len(x), -1), head.arrays)
    return column_features(x, np.zeros(x.shape[1], bool), head.arrays["inputs"], head.arrays)


def scores(head, x):
    return features_of(head, x) @ head.arrays["weight"].T + head.arrays["bias"]


def chances(head, x):
    return probabilities(features_of(head, x), head.arrays)


def gaussians(count, shares, seed, width=4, apart=2.0):
    """Returns samples, labels, and the true probabilities."""
    rng, centres = np.random.default_rng(seed), apart * np.eye(len(shares), width)
    y = rng.choice(len(shares), count, p=shares)
    x = centres[y] + rng.normal(size=(count, width))
    return x, y, softmax(x @ centres.T + np.log(shares), axis=1)


def test_a_table_with_gaps_gives_scikit_learns_ridge_on_the_pooled_rows():
    x, y, _ = gaussians(300, [0.5, 0.3, 0.2], 0)
    x = (x * [1, 1e3, 1e-3, 5] + [0, 1e4, 0, 2000]).astype(np.float32).astype(np.float64)
    x[np.random.default_rng(1).random(x.shape) < 0.1] = np.nan
    head = head_of(x, y)
    filled = StandardScaler().fit_transform(SimpleImputer().fit_transform(x))
    pooled = np.c_[filled, np.isnan(x)]
    ridge = Ridge(head.facts["ridge"]).fit(pooled, np.eye(3)[y])
    assert scores(head, x) == pytest.approx(ridge.predict(pooled), abs=1e-8)


def test_vectors_give_scikit_learns_ridge_with_about_the_best_penalty():
    x, y, _ = gaussians(400, [0.4, 0.3, 0.3], 2, width=12)
    head = head_of(x := x.reshape(-1, 3, 4, 1), y, random=100)
    pooled, ridge = features_of(head, x) * head.arrays["scale"], head.facts["ridge"]
    theirs = Ridge(ridge).fit(pooled, np.eye(3)[y])
    assert scores(head, x) == pytest.approx(theirs.predict(pooled), abs=1e-8)
    best = RidgeCV(np.logspace(-4, 4, 65)).fit(pooled, np.eye(3)[y])
    assert RidgeCV([ridge]).fit(pooled, np.eye(3)[y]).best_score_ > 1.02 * best.best_score_


@pytest.mark.parametrize("unit", [1, 1000])
def test_random_features_learn_what_no_line_can_in_any_unit(unit):
    x = np.exp(np.random.default_rng(3).uniform(1, 4, (1500, 2)))
    y = (np.log(x[:, 0]) > 2.5) ^ (np.log(x[:, 1]) > 2.5)
    heads = [head_of(unit * x[:1000], y[:1000], random) for random in (0, 64)]
    hits = [np.mean(chances(head, unit * x[1000:]).argmax(axis=1) == y[1000:]) for head in heads]
    assert hits[0] < 0.7 < 0.9 < hits[1]


def test_probabilities_are_near_the_true_ones_for_a_rare_class():
    x, y, _ = gaussians(4000, [0.95, 0.05], 4)
    new, labels, true = gaussians(4000, [0.95, 0.05], 5)
    head, rare = head_of(x, y), labels == 1
    assert np.abs(chances(head, new) - true).mean() < 0.01
    rivals = scores(head, new), chances(head, new), chances(head_of(x, y, balanced=True), new)
    ridge, calibrated, balanced = (np.mean(own[rare].argmax(axis=1) == 1) for own in rivals)
    assert ridge + 0.2 < calibrated < balanced - 0.15


@pytest.mark.parametrize("count", [6, 40, 300])
def test_labels_that_are_noise_give_no_confidence(count):
    rng = np.random.default_rng(count)
    head = head_of(rng.normal(size=(count, 30)), np.arange(count) % 2, random=64)
    assert np.abs(chances(head, rng.normal(size=(500, 30))) - 0.5).mean() < 0.15


def test_degenerate_sums_still_give_a_head():
    x = np.ones((9, 2))
    assert chances(head_of(x, np.arange(9) // 6, 8), x[:1])[0] == pytest.approx([2 / 3, 1 / 3])
    assert chances(head_of(x * np.nan, np.zeros(9, int)), x[:1]).tolist() == [[1]]
    apart = np.c_[np.arange(40) % 2, np.zeros(40)]
    assert chances(head_of(apart, np.arange(40) % 2), apart[:2]).diagonal().min() > 0.99


def test_a_sites_memory_hardly_grows_with_its_samples():
    def peak(count):
        samples = Samples.of(np.ones((count, 8), np.float32), np.arange(count) % 2)
        site, order = Site(samples, samples[:0]), ExactOrder(model="auto")
        features = SiteFeatures(site, Settings().setup(0, 1), order, Path())
        tracemalloc.start()
        site_sums(Retained(samples, samples[:0], (), ()), features)
        with_all = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return with_all

    assert peak(6000) - peak(1500) < 100 * 4500  # A sample's features alone take 2,176 bytes.
