import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from strategies import FugasUndo, Plan, Train, Training, fugas_undo
from strategies.core.contributions import Sum
from strategies.fugas_undo import unopposed
from tests.strategies.scripted_clients import Bench

COUNTS = {"f": 10, "r": 30, "s": 10}


@given(st.integers(0, 2**32), st.integers(-6, 4))
def test_the_filter_is_a_ridge_regression_at_any_scale(seed, power):
    """D is the least of λ‖A − D‖² + Σ ‖D Aₖᵀ‖²."""
    own, *others = 10.0**power * np.random.default_rng(seed).normal(size=(4, 3, 2, 4))
    rows = np.vstack([other.reshape(3, 8) for other in others])
    root = np.sqrt(6 * np.square(rows).sum() / 8)
    wanted = np.vstack([root * own.reshape(3, 8).T, np.zeros((9, 3))])
    expected = np.linalg.lstsq(np.vstack([root * np.eye(8), rows]), wanted)[0].T
    found, bias = unopposed([own, np.ones(3)], ([other, np.ones(3)] for other in others))
    assert_allclose(found.reshape(3, 8), expected, rtol=1e-6, atol=1e-9 * 10.0**power)
    assert_allclose(bias, 1)


@pytest.mark.parametrize("widest", [2048, 7])
def test_what_only_the_leaver_moved_goes_back_whole(monkeypatch, widest):
    monkeypatch.setattr(fugas_undo, "WIDEST_BLOCK", widest)
    (found,) = unopposed([np.ones((1, 60))], [[5 * np.eye(1, 60, 59)]])
    assert_allclose(found, [[1] * 59 + [1 / 11]])


def undoing(sums, rounds=100, drawn=True, counts=COUNTS):
    start = [np.ones((1, 2))]
    training = Training(start, rounds, {}, drawn, sums=sums)
    return Bench(FugasUndo(["f"], plan=Plan(training=training)), start, counts)


SUMS = {"f": Sum(np.array([6.0, 0]), 9), "r": Sum(np.array([0, 1.0]), 1), "s": Sum(np.zeros(2), 3)}


def play_out(bench, losses):
    """Clients move the second weight by −1. Returns the weights after each round."""
    path = []
    while not bench.strategy.is_finished():
        bench.losses = losses(bench.number + 1)
        path.append(bench.play(lambda _, __, arrays: [arrays[0] - [0, 1]])[0][0].tolist())
    return path


def test_the_sum_goes_back_in_three_pieces_and_the_repair_ends_with_the_loss():
    undo = undoing(SUMS, counts={"r": 30, "s": 10})
    path = play_out(undo, lambda n: {"r": 1.2 if n == 5 else 1.01, "s": 3.04})
    assert_allclose(path, [[3, 1], [5, 0], [7, -1], [7, -2], [7, -3], [7, -3.5]])
    assert "5 rounds of repair, the training loss was back" in undo.strategy.receipt_account()[-1]


@pytest.mark.parametrize(("trained", "most"), [(3, 4), (40, 7), (160, 13)])
def test_a_repair_that_does_not_get_there_ends_too_and_says_so(trained, most):
    undo = undoing(SUMS, trained)
    assert len(play_out(undo, lambda _: {"r": 5, "s": 5})) == 1 + most
    assert "still above" in undo.strategy.receipt_account()[-1]
    assert "f" not in [asked.client for asked in undo.asked]


def test_without_a_record_it_shrinks_and_regains_the_loss_that_it_found():
    undo = undoing({})
    path = play_out(undo, lambda n: dict.fromkeys("rs", 1 if n in (1, 8) else 2))
    assert_allclose(path[:3], [[1, 0], [1, 0.9], [1, -0.1]])
    assert (len(path), undo.strategy.undone_clients()) == (8, [])
    assert "no record" in undo.strategy.receipt_account()[0]


def test_imported_weights_may_know_a_client_that_never_trained_here():
    undo = undoing({"r": SUMS["r"]}, drawn=False, counts={"r": 30, "s": 10})
    play_out(undo, lambda _: {"r": 1, "s": 1})
    assert "no record" in undo.strategy.receipt_account()[0]


def test_a_client_that_never_trained_has_nothing_to_take_back():
    undo = undoing({"r": SUMS["r"]})
    assert {point[0] for point in play_out(undo, lambda _: {"r": 1, "s": 1})} == {1}
    assert "added nothing" in undo.strategy.receipt_account()[0]


def test_a_plain_dict_records_what_sampled_clients_add():
    sums = {}
    train = Bench(Train(plan=Plan(sums=sums, clients_per_round=2)), [np.zeros(3)], COUNTS)
    for _ in range(6):
        train.play(lambda client, _, arrays: [arrays[0] - np.eye(3)["frs".index(client)]])
    assert_allclose([sums[client].vector for client in "frs"], np.diag(-train.weights[0]))
