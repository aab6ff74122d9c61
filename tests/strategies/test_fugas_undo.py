"""fugas-undo, with clients whose replies the test dictates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from strategies import FugasUndo, Plan, Recipe, RoundError, Train, Training
from strategies.core.contributions import Sum
from tests.strategies.scripted_clients import Bench

COUNTS = {"f": 10, "r": 30, "s": 10}


def undoing(sums, rounds=100, drawn=True, counts=COUNTS):
    start = [np.ones((1, 2))]
    initial = [start[0] + sum(entry.vector for entry in sums.values())]
    training = Training(initial, rounds, {}, drawn, sums=sums)
    return Bench(FugasUndo(["f"], plan=Plan(training=training)), start, counts)


SUMS = {"f": Sum(np.array([6.0, 0]), 9), "r": Sum(np.array([0, 1.0]), 1), "s": Sum(np.zeros(2), 3)}


def play_out(bench, losses):
    """Clients move the second weight by −1. Returns the weights after each round."""
    path = []
    while not bench.strategy.is_finished():
        bench.losses = losses(bench.number + 1)
        path.append(bench.play(lambda _, __, arrays: [arrays[0] - [0, 1]])[0][0].tolist())
    return path


def test_the_sum_goes_back_in_three_pieces():
    undo = undoing(SUMS | {"s": Sum(np.array([1e-6, 0]), 3)})
    path = play_out(undo, lambda _: {"r": 1, "s": 3})
    assert_allclose(path, [[3, 1], [5, 0], [7, -1], [7, -2], [7, -2.5]], atol=1e-6)


def test_a_round_of_repair_that_diverges_is_dropped_and_the_rest_are_clipped():
    undo = undoing(SUMS)
    path = play_out(undo, lambda n: {"r": 9 if n == 3 else 1, "s": 3})
    assert_allclose([point[1] for point in path], [1, 0, 0, -1, -1.5])
    assert [asked.task.clip for asked in undo.asked] == [1, 1]
    assert "diverged and was dropped" in undo.strategy.receipt_account()[1]


def test_the_repair_ends_with_the_loss():
    undo = undoing(SUMS, counts={"r": 30, "s": 10})
    path = play_out(undo, lambda n: {"r": 1.2 if n == 5 else 1.01, "s": 3.04})
    # Nobody else moved the first weight, so it goes back at once.
    assert_allclose(path, [[7, 1], [7, 0], [7, -1], [7, -2], [7, -3], [7, -3.5]])
    assert undo.strategy.memory["end"].tolist() == [5, False]


@pytest.mark.parametrize(("trained", "most"), [(3, 4), (40, 7), (160, 13)])
def test_a_repair_that_does_not_get_there_ends_too_and_notes_that(trained, most):
    undo = undoing(SUMS, trained)
    assert len(play_out(undo, lambda _: {"r": 1.5, "s": 3.5})) == 1 + most
    assert undo.strategy.memory["end"].tolist() == [most, True]
    assert "f" not in [asked.client for asked in undo.asked]


@pytest.mark.parametrize(
    "how",
    [{"sums": {}}, {"sums": {"r": SUMS["r"]}, "drawn": False}],
    ids=["no record", "imported weights may know a client that never trained here"],
)
def test_it_refuses_data_that_its_record_cannot_take_back(how):
    undo = undoing(**how)
    with pytest.raises(RoundError, match="FastRetrain"):
        undo.play(lambda _, __, arrays: arrays)
    assert not undo.asked


def test_a_client_that_never_trained_has_nothing_to_take_back():
    undo = undoing({"r": SUMS["r"]})
    assert {point[0] for point in play_out(undo, lambda _: {"r": 1, "s": 1})} == {1}
    assert "added nothing" in undo.strategy.receipt_account()[0]


def test_a_plain_dict_records_what_sampled_clients_add():
    sums = {}
    train = Bench(
        Train(plan=Plan(sums=sums, recipe=Recipe(clients_per_round=2))), [np.zeros(3)], COUNTS
    )
    for _ in range(6):
        train.play(lambda client, _, arrays: [arrays[0] - np.eye(3)["frs".index(client)]])
    assert_allclose([sums[client].vector for client in "frs"], np.diag(-train.weights[0]))
