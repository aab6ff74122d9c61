"""Tests the rewind of `fugas-auto` against least squares, and the rounds that follow it."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from strategies import FugasAuto, Plan, RoundError, Training
from strategies.core.rewinding import rewind
from tests.strategies.scripted_clients import Bench

NOTHING = np.zeros(0, np.float32)
START, INITIAL = [np.full((1, 3), 5.0), np.ones(1)], [np.ones((1, 3)), np.zeros(1)]
# The first input is the leaving client's alone, the second is shared, and the third is unused.
POWER = {"f": [1, 1, 0], "r": [0, 1, 0], "s": [0, 1, 0]}


def survey(client, task, arrays):
    assert task.survey
    return [np.diag(POWER[client]).astype(np.float32)[None, None], NOTHING]


def bench(**plan):
    return Bench(FugasAuto(["f"], plan=Plan(**plan)), START, {"f": 10, "r": 10, "s": 20})


def moment(inputs):
    return (inputs.T @ inputs)[None, None]


@given(st.integers(0, 2**32), st.integers(-6, 4))
def test_the_rewind_is_the_least_squares_one_at_any_scale(seed, power):
    rng = np.random.default_rng(seed)
    learnt = rng.normal(size=(3, 6))
    leaving, staying = (10.0**power * rng.normal(size=(count, 6)) for count in (4, 200))
    wanted = np.vstack([leaving @ learnt.T, np.zeros((200, 3))])
    expected = np.linalg.lstsq(np.vstack([leaving, staying]), wanted)[0].T
    found = rewind(learnt, moment(leaving), moment(staying))
    assert np.linalg.norm(found - expected) <= 3e-3 * np.linalg.norm(expected)


@given(st.integers(0, 2**32))
def test_a_rewind_brings_a_layer_nearer_to_its_start_even_on_lopsided_inputs(seed):
    rng = np.random.default_rng(seed)
    learnt, scales = rng.normal(size=(3, 6)), np.logspace(-2, 0, 6)
    leaving, staying = (scales * rng.normal(size=(count, 6)) for count in (2, 5))
    left = learnt - rewind(learnt, moment(leaving), moment(staying))
    assert np.linalg.norm(left) < np.linalg.norm(learnt)


def test_each_group_and_block_is_rewound_by_its_own_moments():
    shares = np.array([[0.1, 0.2], [0.3, 0.4]])[..., None, None] * np.eye(2)
    found = rewind(np.ones((4, 3, 1)), shares, np.eye(2) - shares)
    expected = [[0.1, 0.1, 0.2]] * 2 + [[0.3, 0.3, 0.4]] * 2
    assert_allclose(found[..., 0], expected, rtol=2e-3)


@pytest.mark.parametrize("sampled", [None, 1])
def test_each_input_goes_back_by_the_leaving_clients_share_of_it(sampled):
    weight, bias = bench(training=Training(INITIAL, 9), clients_per_round=sampled).play(survey)
    # Of the shared input, 4 × 10 parts in 4 × 10 + 30 go back from 5 to 1.
    assert_allclose(weight, [[1, 5 - 4 * 4 / 7, 5]], atol=0.01)
    assert bias == 1


@pytest.mark.parametrize("training", [None, Training(START, 9, drawn=False)])
def test_without_clean_initial_weights_it_goes_back_to_zero(training):
    assert_allclose(bench(training=training).play(survey)[0], [[0, 5 * 3 / 7, 5]], atol=0.01)


def test_later_rounds_leave_the_client_out_and_ease_off():
    auto = bench()
    auto.play(survey)
    biases = [auto.play(lambda _, __, arrays: [a - 7 for a in arrays])[1][0] for _ in range(12)]
    assert_allclose(-np.diff([1, *biases]), [7] * 6 + [6, 5, 4, 3, 2, 1])
    assert [asked.client for asked in auto.asked] == ["r", "s"]
    assert auto.strategy.rounds(planned=500) == 13


@pytest.mark.parametrize(
    "bad",
    [
        np.ones((1, 1, 2, 2)),
        np.ones((2, 1, 3, 3)),
        -np.ones((1, 1, 3, 3)),
        np.ones((1, 3)),
        np.full((1, 1, 3, 3), np.nan),
    ],
)
def test_unusable_moments_are_rejected_by_name(bad):
    auto = bench()
    auto.play(lambda c, *rest: [bad.astype("f4"), NOTHING] if c == "r" else survey(c, *rest))
    assert list(json.loads(auto.metrics["missing"])) == ["r"]
    assert_allclose(auto.weights[0], [[0, 5 * 3 / 7, 5]], atol=0.01)


def test_a_model_without_a_layer_to_rewind_is_refused():
    with pytest.raises(RoundError, match="Choose another method"):
        bench().play(lambda *_: [NOTHING, NOTHING])
