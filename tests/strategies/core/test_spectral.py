"""The spectral step, against its equations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clients.protocol.recipe import Recipe
from strategies.core.spectral import GAIN, MOST_STRIDE, REACH, SpectralStep, lengthened


@pytest.mark.parametrize("shape", [(5, 9), (9, 5), (1, 4), (3, 100_000)])
@pytest.mark.parametrize("size", [1e-25, 1, 1e15])
def test_each_singular_value_grows_by_the_formula(shape, size):
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    values = 0.3 ** np.arange(min(shape))
    found = lengthened((size * left * values @ right).astype(np.float32), 10)
    assert found.dtype == np.float32
    assert_allclose(found / size, left * (10 * values / (1 + 9 * values)) @ right, atol=1e-3)


def test_words_that_no_client_moved_stay_where_they_are():
    update = np.random.default_rng(0).normal(size=(500, 8)).astype(np.float32)
    update[::2] = 0
    assert not lengthened(update, GAIN)[::2].any()
    assert not lengthened(0 * update, GAIN).any()


def test_a_matrix_that_is_large_on_both_sides_is_treated_in_parts(monkeypatch):
    monkeypatch.setattr("strategies.core.spectral._MOST_ROWS", 4)
    matrix = np.random.default_rng(0).normal(size=(8, 12))
    assert_allclose(lengthened(matrix, 5)[4:], lengthened(matrix[4:], 5))


def test_a_vector_takes_nesterovs_step():
    rule, layers = SpectralStep({}), [np.ones(2)]
    assert_allclose(rule.step(layers, np.array([1.0, 0]), 0.5, 1), [1.5, 0])
    assert_allclose(rule.step(layers, np.array([0, 1.0]), 0.5, 0.1), [0.025, 0.15])


@pytest.mark.parametrize(("sign", "expected"), [(1, MOST_STRIDE), (-1, 1)])
def test_the_step_grows_while_the_updates_agree(sign, expected):
    rule = SpectralStep({})
    for number in range(9):
        step = rule.step([np.ones(1)], np.array([float(sign) ** number]), 0, 1)
    assert_allclose(step, expected)


def test_a_step_is_capped_by_its_layers_length_but_a_layer_of_zeros_still_moves():
    update = np.diag([1.0, *[0.01] * 99]).ravel()
    for length, expected in ((10, REACH * 10), (0, np.linalg.norm(update))):
        step = SpectralStep({}).step([np.eye(100) * length / 10], update, 0, 1)
        assert np.linalg.norm(step) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("losses", "trust"),
    [([2, 1, 1.4, 0.8], 1), ([2, 0.01, 0.001, 0.1], 1), ([2, 1, 4], 0.5), ([2, 9, 40], 0.25)],
)
def test_only_a_jump_in_the_loss_costs_trust(losses, trust):
    rule = SpectralStep({})
    for loss in losses:
        rule.watch(loss)
    assert rule.trust == trust


def test_backing_off_drops_the_momentum_and_goes_halfway_to_fedavg():
    rule, update = SpectralStep({}), np.array([1.0])
    rule.step([np.ones(1)], 100 * update, 0.5, 1)
    rule.back_off()
    assert_allclose(rule.step([np.ones(1)], update, 0.5, 1), [1.25])


def test_the_step_shrinks_toward_the_end_and_longer_runs_get_more_momentum():
    recipe = Recipe(server="spectral")
    rates = [recipe.lasting(10).in_round(number).server_rate for number in range(1, 11)]
    assert_allclose(rates, [1] * 7 + [0.75, 0.5, 0.25])
    momenta = [recipe.lasting(rounds).in_round(1).server_momentum for rounds in (2, 16, 64)]
    assert_allclose(momenta, [0, 0.6, 0.8])
