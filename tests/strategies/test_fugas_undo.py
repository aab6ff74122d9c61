"""fugas-undo, with clients whose replies the test dictates."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from strategies import FugasUndo, Plan, Recipe, RoundError, Train, Training
from strategies.core.contributions import Sum
from strategies.core.repair import repair_lengths, repair_rounds
from strategies.core.unopposed import RIDGE
from tests.strategies.scripted_clients import Bench

COUNTS = {"f": 10, "r": 30, "s": 10}


def undoing(sums, rounds=100, drawn=True, counts=COUNTS, shape=(1, 2), **options):
    start = [np.ones(shape)]
    initial = [start[0] + sum(entry.vector for entry in sums.values())]
    training = Training(initial, rounds, {}, drawn, sums=sums)
    return Bench(FugasUndo(["f"], plan=Plan(training=training), **options), start, counts)


SUMS = {"f": Sum(np.array([6.0, 0]), 9), "r": Sum(np.array([0, 1.0]), 1), "s": Sum(np.zeros(2), 3)}


def play_out(bench, losses):
    """Clients move the second weight by −1. Returns the weights after each round."""
    path = []
    while not bench.strategy.is_finished():
        bench.losses = losses(bench.number + 1)
        path.append(bench.play(lambda _, __, arrays: [arrays[0] - [0, 1]])[0][0].tolist())
    return path


def nesterov(updates):
    """Where PyTorch's own optimizer goes from 1, with the repair's momenta and rates."""
    weight, path = torch.ones(1, dtype=torch.float64), []
    optimizer = torch.optim.SGD([weight], 1, momentum=0.5, nesterov=True)
    for (momentum, rate, _), update in zip(repair_rounds(len(updates)), updates, strict=True):
        optimizer.param_groups[0].update(momentum=momentum, lr=rate)
        weight.grad = torch.full_like(weight, update)
        optimizer.step()
        path.append(float(weight))
    return path


def test_the_sum_goes_back_in_pieces_over_the_first_half_of_a_repair_with_momentum():
    undo = undoing(SUMS | {"s": Sum(np.array([1e-6, 0]), 3)}, rounds=16)
    taken_back, repaired = np.array(play_out(undo, lambda _: {"r": 1, "s": 3})).T
    assert_allclose(taken_back, [3, 5, 7, 7, 7, 7, 7], atol=1e-6)
    assert_allclose(repaired, [1, *nesterov([1] * 6)])


@pytest.mark.parametrize("length", [4, 9, 15])
def test_each_rounds_weight_is_how_far_its_update_moves_the_model_in_the_end(length):
    moved = [1 - nesterov(update)[-1] for update in np.eye(length).tolist()]
    assert_allclose([each.weight for each in repair_rounds(length)], moved)


def test_from_100_rounds_on_the_repair_takes_at_most_15_percent_of_them():
    assert all(sum(repair_lengths(rounds)) <= 0.15 * rounds for rounds in range(100, 3000))


def test_a_round_of_repair_that_diverges_is_dropped_and_the_rest_are_clipped():
    undo = undoing(SUMS, rounds=16)
    path = play_out(undo, lambda n: {"r": 9 if n == 3 else 1, "s": 3})
    assert_allclose([point[1] for point in path], [1, *nesterov([1, 0, 1, 1, 1, 1])])
    assert [asked.task.clip for asked in undo.asked] == [1, 1]
    assert len(undo.strategy.receipt_account()) == 3


def test_the_repair_ends_after_its_first_run_if_the_loss_is_back():
    undo = undoing(SUMS, rounds=400, counts={"r": 30, "s": 10})
    path = play_out(undo, lambda n: {"r": 1.2 if n == 5 else 1.01, "s": 3.04})
    assert {point[0] for point in path} == {7}  # Nobody else moved it, so it goes back at once.
    assert undo.strategy.memory["end"].tolist() == [30, False]


@pytest.mark.parametrize(("trained", "most"), [(3, 4), (40, 9), (100, 15), (160, 24), (400, 60)])
def test_a_repair_that_does_not_get_there_ends_too_and_notes_that(trained, most):
    undo = undoing(SUMS, trained)
    assert len(play_out(undo, lambda _: {"r": 1.5, "s": 3.5})) == 1 + most
    assert undo.strategy.memory["end"].tolist() == [most, True]
    assert "f" not in [asked.client for asked in undo.asked]


@pytest.mark.parametrize("shape", [(1, 2), (2,)], ids=["a matrix", "a bias"])
def test_naming_the_usual_ridge_changes_nothing(shape):
    sums = {
        c: Sum(np.array(v), 1) for c, v in zip("frs", ([6.0, 1], [1.0, 2], [2.0, 1]), strict=True)
    }

    def path(**options):
        undo = undoing(sums, shape=shape, **options)
        return undo.play(lambda _, __, arrays: arrays)[0].tolist()

    assert path() == path(ridge=RIDGE) != path(ridge=1)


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
