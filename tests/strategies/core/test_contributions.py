"""The server optimizers against Flower's own, and each client's sum against its true share."""

import logging

import numpy as np
import pytest
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import FedAdam, FedAvg, FedAvgM
from numpy.testing import assert_allclose

from strategies import FugasUndo, Plan, Recipe, RoundError, Train, Training
from strategies.core.contributions import Contributions
from tests.strategies.scripted_clients import Bench

COUNTS = {"f": 32, "r": 96, "s": 200}
START = np.linspace(1, 2, 6)


def pushing(without=""):
    """Clients with a constant gradient each, which take their steps as torch's SGD does."""

    def train(client, task, arrays):
        weights, velocity = arrays[0], 0
        push = np.sin(ord(client) * np.arange(1, 7)) * (client != without)
        for _ in range(task.steps_on(COUNTS[client])):
            pull = task.proximal * (weights - arrays[0])
            velocity = task.momentum * velocity + push + task.weight_decay * weights + pull
            weights = weights - task.rate * velocity
        return [weights]

    return train


def trained(recipe, train, kind=Train, between=lambda weights: weights):
    sums = {}
    bench = Bench(kind(plan=Plan(recipe=recipe, sums=sums)), [START], COUNTS)
    for _ in range(8):
        bench.weights = between(bench.play(train))
    return bench, sums


@pytest.mark.parametrize(
    ("settings", "kind", "options"),
    [
        ({}, FedAvg, {}),
        ({"server": "fedavgm"}, FedAvgM, {"server_momentum": 0.9}),
        (
            {"server": "fedavgm", "server_rate": 0.5, "server_momentum": 0.7},
            FedAvgM,
            {"server_learning_rate": 0.5, "server_momentum": 0.7},
        ),
        ({"server": "fedadam"}, FedAdam, {"eta": 0.01, "tau": 1e-3}),
        ({"server": "fedadam", "server_rate": 0.1, "server_tau": 1e-9}, FedAdam, {}),
    ],
)
def test_a_server_optimizer_takes_the_steps_of_flowers_own(settings, kind, options):
    def train(client, _, arrays):
        return [np.cos(ord(client) * arrays[0])]

    theirs, weights = kind(initial_parameters=ndarrays_to_parameters([START]), **options), [START]
    for number in range(1, 9):
        replies = ((ndarrays_to_parameters(train(c, None, weights)), n) for c, n in COUNTS.items())
        results = [(None, FitRes(Status(Code.OK, ""), *reply, {})) for reply in replies]
        weights = parameters_to_ndarrays(theirs.aggregate_fit(number, results, [])[0])
    # These clients make each round magnify the rounding of the one before.
    assert_allclose(trained(Recipe(**settings), train)[0].weights[0], weights[0], atol=1e-3)


LINEAR = [
    {},
    {"weight_decay": 0.3},
    {"weight_decay": 0.3, "momentum": 0.9, "rate_decay": 0.9},
    {"weight_decay": 0.3, "proximal": 2, "clients_per_round": 2},
    {"server": "fedavgm", "clients_per_round": 2},
    {"server": "fedavgm", "weight_decay": 0.3, "clients_per_round": 2},
]


@pytest.mark.parametrize("settings", LINEAR)
@pytest.mark.parametrize("client", COUNTS)
def test_a_sum_is_just_what_the_model_would_lack_without_that_clients_gradients(settings, client):
    bench, sums = trained(Recipe(**settings), pushing())
    without = trained(Recipe(**settings), pushing(without=client))[0]
    assert_allclose(sums[client].vector, without.weights[0] - bench.weights[0], atol=1e-5)
    assert "unattributed" not in bench.metrics


@pytest.mark.parametrize("decay", [0, 0.3])
def test_under_fedadam_the_sums_add_up_and_none_is_blown_up_where_updates_cancel(decay):
    def train(client, task, arrays):
        cancelling = {"f": 3, "r": -1, "s": 0}[client] * np.eye(6)[0]
        return [pushing()(client, task, arrays)[0] * (1 - np.eye(6)[0]) + cancelling + np.eye(6)[0]]

    bench, sums = trained(Recipe(server="fedadam", server_tau=1e-9, weight_decay=decay), train)
    assert Contributions(sums, START).unattributed(bench.weights[0], tolerance=0) is None
    assert max(np.abs(sums[client].vector).max() for client in COUNTS) < 8 * 2 * 0.01


class OwnMomentum(Train):
    def step(self, updates):
        self.velocity = 0.9 * getattr(self, "velocity", 0) + super().step(updates)
        return self.velocity


@pytest.mark.parametrize(
    "how",
    [{"kind": OwnMomentum}, {"between": lambda weights: [weights[0] + 0.05]}],
    ids=["a subclass with momentum", "a wrapper that adds noise"],
)
def test_sums_that_do_not_add_up_draw_a_warning_and_are_not_taken_back(how, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("flwr"), "propagate", True)
    bench, sums = trained(Recipe(), pushing(), **how)
    assert bench.metrics["unattributed"] > 0.05
    assert caplog.text.count("their sums do not add up") == 1
    undo = FugasUndo(["f"], plan=Plan(training=Training([START], 8, sums=sums), sums=sums))
    undoing = Bench(undo, bench.weights, COUNTS)
    with pytest.raises(RoundError, match="do not add up"):
        undoing.play(pushing())
    assert sums["f"].vector.any()


@pytest.mark.parametrize("settings", [*LINEAR, {"server": "fedadam", "weight_decay": 0.3}])
def test_the_sums_still_add_up_after_a_request(settings):
    bench, sums = trained(recipe := Recipe(**settings), pushing())
    plan = Plan(recipe=recipe, training=Training([START], 8, sums=sums), sums=sums)
    undoing = Bench(undo := FugasUndo(["f"], plan=plan), bench.weights, COUNTS)
    while not undo.is_finished():
        undoing.play(pushing())
    assert (undo.undone_clients(), sums["f"].vector.any()) == (["f"], False)
    assert Contributions(sums, START).unattributed(undoing.weights[0], tolerance=0) is None
