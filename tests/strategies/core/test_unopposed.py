"""The part of a leaver's sum that is taken back, and whose the rest becomes."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from strategies.core import unopposed
from strategies.core.unopposed import RIDGE, Unopposed, usual_ridge

SEEDS = st.integers(0, 2**32)
SHAPES = st.sampled_from([(3, 2, 4), (3, 40), (20, 3)])
"""With three others, the second takes the dual form."""


def part_of(own, others, **how):
    return Unopposed([own], ([other] for other in others), len(others), **how)


@given(SEEDS, SHAPES, st.integers(-6, 4))
def test_the_filter_is_a_ridge_regression_at_any_scale(seed, shape, power):
    """D is the least of λ‖A − D‖² + Σ ‖D Aₖᵀ‖²."""
    own, *others = 10.0**power * np.random.default_rng(seed).normal(size=(4, *shape))
    rows = np.vstack([other.reshape(len(own), -1) for other in others])
    width = rows.shape[1]
    root = np.sqrt(RIDGE * np.square(rows).sum() / width)
    wanted = np.vstack([root * own.reshape(-1, width).T, np.zeros((len(rows), len(own)))])
    expected = np.linalg.lstsq(np.vstack([root * np.eye(width), rows]), wanted)[0].T
    found, bias = Unopposed([own, np.ones(3)], ([a, np.ones(3)] for a in others), 3).taken
    assert_allclose(found.reshape(-1, width), expected, rtol=1e-6, atol=1e-9 * 10.0**power)
    assert_allclose(bias, RIDGE / (RIDGE + 1))  # A matrix with one input.


@given(SEEDS, SHAPES, st.sampled_from([(), (0,)]), st.sampled_from([5, 2048]))
def test_what_stays_is_shared_out_whole_and_lies_in_each_clients_own_rows(
    seed, shape, transposed, widest
):
    rng = np.random.default_rng(seed)
    own, *others = rng.normal(size=(4, *shape)) * (rng.random((4, *shape)) < 0.7)
    others[0][...] = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unopposed, "WIDEST_BLOCK", widest)
        part = part_of(own, others, transposed=transposed)
    passed = [part.passed_to([other])[0] for other in others]
    assert_allclose(part.taken[0] + sum(passed), own, atol=1e-9)
    assert not passed[0].any()


@given(SEEDS)
def test_a_transposed_layer_is_filtered_as_its_transpose_would_be(seed):
    own, *others = np.random.default_rng(seed).normal(size=(4, 30, 5))
    expected = part_of(own.T, [other.T for other in others]).taken[0].T
    assert_allclose(part_of(own, others, transposed=[0]).taken[0], expected)
    assert not np.allclose(part_of(own, others).taken[0], expected)


@pytest.mark.parametrize("others", [1, 70])
def test_what_only_the_leaver_moved_goes_back_whole(others):
    (found,) = part_of(np.ones((1, 60)), [5 * np.eye(1, 60, 59)] * others).taken
    assert_allclose(found, [[1] * 59 + [RIDGE / (RIDGE + 60)]])


def test_a_wide_layer_takes_memory_in_proportion_to_its_size():
    own, *others = np.random.default_rng(0).normal(size=(4, 2, 100_000)).astype(np.float32)
    tracemalloc.start()
    part_of(own, others).passed_to([others[0]])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * own.nbytes


@pytest.mark.parametrize(
    ("sums", "ridge"),
    [
        ([[1, 0], [0, 5]], RIDGE),
        ([[1, 1], [1, 1]], RIDGE),
        ([[0, 0], [0, 0]], RIDGE),
        ([[1, 39**-0.5], [-1, 39**-0.5]], RIDGE / 4),  # They agree half as much as they must.
        ([[1, 0], [-1, 0]], RIDGE * 1e-6),
    ],
)
def test_the_ridge_falls_only_where_the_sums_mostly_cancel(sums, ridge):
    assert usual_ridge(np.array(sums, float)) == pytest.approx(ridge)
