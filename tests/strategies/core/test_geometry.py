"""Tests the projections by their properties, and against independent solutions."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import nnls

from strategies import DivergedError, RoundError, Updates, project_onto_cone, remove_span
from strategies.core import geometry
from strategies.core import updates as updates_module
from strategies.core.geometry import guarded_mean


@st.composite
def problems(draw):
    """A vector and up to six rows, some of them zero, duplicate or opposed, at any scale."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    size = draw(st.sampled_from([2, 3, 8, 40]))
    rows = [rng.normal(size=size)]
    for kind in draw(
        st.lists(st.sampled_from(["new", "new", "zero", "same", "opposed"]), max_size=5)
    ):
        earlier = rows[rng.integers(len(rows))]
        choices = {
            "new": rng.normal(size=size),
            "zero": 0 * earlier,
            "same": earlier,
            "opposed": -earlier,
        }
        rows.append(choices[kind])
    scales = st.integers(-8, 4).map(lambda power: 10.0**power)
    return draw(scales) * rng.normal(size=size), np.array([draw(scales) * row for row in rows])


def unit(rows):
    lengths = np.linalg.norm(rows, axis=1)
    return rows[lengths > 0] / lengths[lengths > 0, None]


def primal_by_enumeration(vector, rows):
    """The projection lies on one face of the cone, so try every face."""
    rows, feasible = unit(rows), []
    for count in range(len(rows) + 1):
        for face in map(list, combinations(range(len(rows)), count)):
            point = vector - np.linalg.pinv(rows[face], rcond=1e-10) @ (rows[face] @ vector)
            if (rows @ point).min() >= -1e-10 * np.linalg.norm(vector):
                feasible.append(point)
    return min(feasible, key=lambda point: np.linalg.norm(point - vector))


@settings(max_examples=300)
@given(problems())
def test_projection_meets_the_kkt_conditions(problem):
    vector, rows = problem
    length = np.linalg.norm(vector)
    step = project_onto_cone(vector, Updates.of(rows))[0] / length
    multipliers, residual = nnls(unit(rows).T, step - vector / length)
    slack = unit(rows) @ step
    assert slack.min() >= -1e-5 * np.linalg.norm(step)
    assert residual <= 2e-5
    assert abs(multipliers @ slack) <= 2e-5


@settings(max_examples=200)
@given(problems())
def test_projection_equals_an_independent_solution_of_the_primal(problem):
    vector, rows = problem
    step, _ = project_onto_cone(vector, Updates.of(rows))
    error = np.linalg.norm(step - primal_by_enumeration(vector, rows))
    assert error <= 2e-5 * np.linalg.norm(vector)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e4])
def test_projection_by_hand_in_float32(scale):
    rows = Updates.of(scale * np.array([[0, 1, 0], [1, 0, 0]], np.float32))
    step, binding = project_onto_cone(scale * np.array([1, -2, 3], np.float32), rows)
    np.testing.assert_allclose(step / scale, [1, 0, 3], atol=1e-6)
    assert binding == 1


@pytest.mark.parametrize("gap", [1e-2, 1e-3, 1e-4])
def test_nearly_opposed_rows_leave_their_thin_wedge(gap):
    rows = Updates.of(np.array([[1, gap, 0], [-1, gap, 0]]))
    step, _ = project_onto_cone(np.array([0.5, -1, 1]), rows)
    np.testing.assert_allclose(step, [0, 0, 1], atol=1e-4)


def test_a_wrong_solution_is_never_applied(monkeypatch):
    monkeypatch.setattr(geometry, "_dual_solutions", lambda problem: iter([np.array([0.1])]))
    with pytest.raises(RoundError, match="no solver"):
        project_onto_cone(np.array([1.0, -1.0]), Updates.of(np.array([[0.0, 1.0]])))


def test_osqp_solves_an_ordinary_problem_without_the_fallback(monkeypatch):
    monkeypatch.setattr("scipy.optimize.nnls", None)
    rng = np.random.default_rng(0)
    _, binding = project_onto_cone(rng.normal(size=500), Updates.of(rng.normal(size=(30, 500))))
    assert binding > 5


def test_overflow_is_divergence():
    with pytest.raises(DivergedError):
        project_onto_cone(np.array([1e200, 1]), Updates.of(np.array([[-1e200, 1]])))


def test_large_problems_in_float32_blocks_agree_with_float64(monkeypatch):
    rng = np.random.default_rng(1)
    rows, vector = rng.normal(size=(12, 30_000)).astype("f4"), rng.normal(size=30_000).astype("f4")
    rows[3], vector = -rows[2], vector - rows[:5].sum(axis=0)
    exact, _ = project_onto_cone(vector, Updates.of(rows))
    monkeypatch.setattr(updates_module, "SMALL_VALUES", 0)
    monkeypatch.setattr(updates_module, "BLOCK_VALUES", 0)
    np.testing.assert_allclose(project_onto_cone(vector, Updates.of(rows))[0], exact, atol=1e-4)


@given(problems())
def test_removing_the_span_equals_least_squares(problem):
    vector, rows = problem
    expected = vector - np.linalg.pinv(unit(rows), rcond=1e-10) @ (unit(rows) @ vector)
    error = np.linalg.norm(remove_span(vector, Updates.of(rows)) - expected)
    assert error <= 2e-5 * np.linalg.norm(vector)


def test_guarded_mean_turns_only_updates_that_lead_back():
    rows = Updates.of(np.array([[3.0, 4.0], [-3.0, 4.0], [2.0, 0.0]]), counts=[2, 1, 1])
    step, turned = guarded_mean(rows, away=np.array([7.0, 0.0]))
    np.testing.assert_allclose(step, 0.5 * np.array([0, 5]) + 0.25 * np.array([-3, 4]), atol=1e-12)
    assert turned == 2
