"""Tests that neither `Forgettable` nor `serve_unlearning` weakens the privacy that an app had."""

import random

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Error, Message
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod
from flwr.serverapp import strategy as flower
from torch.utils.data import TensorDataset

from clients import UnlearningClient, serve_unlearning, site_mod
from clients.common.errors import InputError
from fugas_app import Forgettable
from strategies import Fugas, MessageStrategy, Plan, RoundError, Train
from tests.own_apps import WatchedGrid, client_app, initial, last_receipt, record, values

CENTRAL_DP = [
    lambda inner: flower.DifferentialPrivacyServerSideFixedClipping(inner, 1, 1, 4),
    lambda inner: flower.DifferentialPrivacyClientSideFixedClipping(inner, 1, 1, 4),
    lambda inner: flower.DifferentialPrivacyServerSideAdaptiveClipping(inner, 0.1, 4),
]


def local_dp():
    return LocalDpMod(clipping_norm=5, sensitivity=0.001, epsilon=1, delta=0.1)


@pytest.mark.parametrize(
    "mods",
    [
        {"mods": [site_mod, secaggplus_mod]},
        {"mods": [secaggplus_mod, site_mod]},
        {"train_mods": [secaggplus_mod]},
    ],
)
def test_secure_aggregation_is_refused_before_an_update_leaves(mods, tmp_path):
    grid = WatchedGrid(client_app(**mods))
    with pytest.raises(InputError, match="secure aggregation"):
        Forgettable(flower.FedAvg(), tmp_path).start(grid, initial())
    assert all(reply.has_error() for reply in grid.replies)


@pytest.mark.parametrize("wrap", CENTRAL_DP)
def test_central_dp_is_refused_inside_and_outside(wrap, tmp_path):
    grid = WatchedGrid()
    with pytest.raises(InputError, match="central differential privacy"):
        Forgettable(wrap(flower.FedAvg()), tmp_path)
    with pytest.raises(InputError, match="central differential privacy"):
        wrap(Forgettable(flower.FedAvg(), tmp_path)).start(grid, initial())
    assert not grid.trained


@pytest.mark.parametrize("place", ["handler", "before", "after"])
def test_local_dp_adds_its_noise_in_training_and_in_repair(place, tmp_path):
    mods = {"before": [local_dp(), site_mod], "after": [site_mod, local_dp()]}.get(
        place, [site_mod]
    )
    app = client_app(mods=mods, train_mods=[local_dp()] * (place == "handler"), evaluates=False)
    arrays = record(
        values(initial()) | {"norm.num_batches_tracked": np.zeros(1), "idle": np.zeros(99)}
    )
    grid, strategy = WatchedGrid(app), flower.FedAvg(fraction_evaluate=0)
    Forgettable(strategy, tmp_path).start(grid, arrays, 6)
    Forgettable(strategy, tmp_path).forget(grid, 0)
    assert last_receipt(tmp_path)["method"]["name"] == "fugas-undo"
    idle = [values(r.content["arrays"])["idle"] for r in grid.replies if "arrays" in r.content]
    assert len({noise.tobytes() for noise in idle}) == len(idle) == 6 * 4 + 4 * 3


def served(mods=(), train_mods=(), meddle=None, sites=4):
    def client(context):
        site = context.node_config["partition-id"]
        inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(site))
        return UnlearningClient(
            f"s{site}", torch.nn.Linear(3, 2), TensorDataset(inputs, torch.arange(8) % 2)
        )

    app = ClientApp(mods=list(mods))
    serve_unlearning(app, client)
    app.train(mods=list(train_mods))(lambda message, context: message)  # After ours, on purpose.
    grid, answer = WatchedGrid(app, range(sites)), None
    grid.meddle, grid.all_replies, answer = meddle, [], grid.answer
    grid.answer = lambda message: grid.all_replies.append(answer(message)) or grid.all_replies[-1]
    return grid


def unlearn(grid, strategy=None):
    arrays = ArrayRecord([np.eye(2, 3, dtype="f4"), np.zeros(2, "f4")])
    strategy = strategy or MessageStrategy(Fugas(["s0"]))
    return np.concatenate(
        [a.ravel() for a in strategy.start(grid, arrays, 1).arrays.to_numpy_ndarrays()]
    )


@pytest.mark.parametrize("where", ["mods", "train_mods"])
def test_serve_unlearning_sends_no_update_past_secure_aggregation(where):
    with pytest.raises(RoundError, match="secure aggregation"):
        unlearn(grid := served(**{where: [secaggplus_mod]}))
    assert all(reply.has_error() for reply in grid.all_replies)


@pytest.mark.parametrize("where", ["mods", "train_mods"])
def test_serve_unlearning_passes_local_dp_whose_noise_the_servers_seed_does_not_fix(where):
    assert np.array_equal(unlearn(served()), unlearn(served()))
    grid = served(**{where: [local_dp()]})
    first, second = unlearn(grid), unlearn(grid)
    assert 0 < np.abs(first - second).max() < 0.1
    told = " ".join(str(dict(r.content["values"])) for r in grid.all_replies if r.has_content())
    assert '"keep":{"all":8}' in told
    assert told.count('"loss":0.0,') == told.count('"loss":') > 0


def test_a_task_leaves_the_global_generators_as_they_were():
    def draws():
        return random.random(), np.random.random(), torch.rand(1).item()  # noqa: NPY002

    grid = served()
    unlearn(grid)
    first = draws()
    unlearn(grid)
    assert all(a != b for a, b in zip(first, draws(), strict=True))


@pytest.mark.parametrize("make", [lambda: Train(plan=Plan(sums={})), lambda: Fugas(["s0"])])
def test_our_strategies_refuse_central_dp_unless_they_only_average(make):
    with pytest.raises(RoundError, match="central differential privacy"):
        unlearn(grid := served(), CENTRAL_DP[0](MessageStrategy(make())))
    assert not grid.all_replies
    assert np.isfinite(unlearn(served(), CENTRAL_DP[0](MessageStrategy(Train())))).all()


def test_the_adapter_tells_a_clients_error_and_outlasts_a_silent_node():
    def fail(site, message):
        if site == 0 and message.metadata.message_type == "train.fugas":
            return Message(Error(0, "the disk is full"), reply_to=message)

    with pytest.raises(RoundError, match='client "s0": the disk is full'):
        unlearn(served(meddle=fail))
    grid = served(sites=5)
    silent, answer = grid.get_node_ids()[4], grid.answer
    grid.answer = lambda m: None if m.metadata.dst_node_id == silent else answer(m)
    assert np.array_equal(unlearn(grid), unlearn(served()))
