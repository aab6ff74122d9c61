"""Tests what all strategies share: rejecting bad updates, the quorum, buffers and sampling."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from flwr.common import ndarrays_to_parameters
from flwr.server.strategy import DifferentialPrivacyServerSideFixedClipping
from numpy.testing import assert_allclose
from torch.utils.data import TensorDataset

from clients import UnlearningClient
from clients.protocol.instructions import FIT, FitOrder
from strategies import Continue, DivergedError, Fugas, Plan, Recipe, RoundError, Task, Train
from tests.strategies.scripted_clients import Bench

COUNTS = {"f": 10, "r": 30, "s": 10, "t": 10}


def descend(client, task, arrays):
    return [arrays[0] - {"f": 1, "r": 2, "s": 100, "t": 6}[client]]


def sending(*arrays):
    return lambda result: replace(result, parameters=ndarrays_to_parameters(list(arrays)))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (sending(np.array([1, np.nan])), "NaN"),
        (sending(np.ones(3)), r"(3,)"),
        (sending(np.ones(2, np.float32)), "float32"),
        (sending(np.ones(2), np.ones(2)), "2 arrays"),
        (lambda result: replace(result, num_examples=10**9), "1,000,000,000 samples"),
        (lambda result: replace(result, num_examples=-10), "-10 samples"),
        (lambda result: replace(result, metrics={}), "no report"),
    ],
)
def test_a_bad_update_is_rejected_by_name_and_leaves_no_trace(spoil, reason):
    bench = Bench(Continue(["f"]), [np.zeros(2)], COUNTS)
    weights = bench.play(descend, lambda client, result: spoil(result) if client == "s" else result)
    assert_allclose(weights[0], -3)
    assert reason in json.loads(bench.metrics["missing"])["s"]


def test_a_round_needs_its_quorum():
    bench = Bench(Continue(["f"]), [np.zeros(2)], COUNTS)
    with pytest.raises(RoundError, match=r'1 of 3 clients answered, and 2 must \(client "s"'):
        bench.play(lambda client, *rest: descend(client, *rest) if client == "r" else None)


def test_a_forgetting_client_is_never_skipped():
    bench = Bench(Fugas(["f"]), [np.zeros(2)], COUNTS)
    with pytest.raises(RoundError, match=r'forgetting client failed \(client "f"'):
        bench.play(lambda client, *rest: None if client == "f" else descend(client, *rest))
    with pytest.raises(DivergedError):
        bench.play(lambda client, _, arrays: [arrays[0] + (np.inf if client == "f" else 1)])
    with pytest.raises(RoundError, match='"nobody" is to forget, but is not connected'):
        Bench(Fugas(["nobody"]), [np.zeros(2)], COUNTS).play(descend)


def test_buffers_come_from_retained_clients_and_frozen_layers_stay():
    weights = [np.zeros(2), np.full(2, 0.1), np.zeros(2, np.float32), np.array(4)]
    bench = Bench(
        Fugas(["f"]), weights, {"f": 10, "r": 30, "s": 10}, flags=(True, False, None, None)
    )
    change = {"f": 1000, "r": 4, "s": 8}
    trained = bench.play(lambda client, _, arrays: [np.asarray(a + change[client]) for a in arrays])
    assert_allclose(trained[0], 1005)
    assert trained[1].tolist() == [0.1, 0.1]
    assert (trained[2].tolist(), trained[2].dtype) == ([5, 5], np.float32)
    assert (trained[3].tolist(), trained[3].dtype, trained[3].shape) == (12, np.int64, ())


def test_sampling_is_seeded_varies_by_round_and_always_includes_the_forgetting_client():
    def draws():
        counts = {"f": 1} | {f"c{i}": 1 for i in range(30)}
        bench = Bench(
            Fugas(["f"], plan=Plan(recipe=Recipe(clients_per_round=4))), [np.zeros(2)], counts
        )
        for _ in range(5):
            bench.play(lambda client, _, arrays: [arrays[0] - 1])
            yield frozenset(asked.client for asked in bench.asked)

    rounds = list(draws())
    assert rounds == list(draws())
    assert len(set(rounds)) == 5
    assert all(len(clients) == 5 and "f" in clients for clients in rounds)


def test_central_dp_is_refused_unless_the_strategy_only_averages():
    def asked_within_dp(strategy):
        bench = Bench(strategy, [np.zeros(2)], COUNTS)
        wrapper = DifferentialPrivacyServerSideFixedClipping(strategy, 1, 1, len(COUNTS))
        return wrapper.configure_fit(1, ndarrays_to_parameters(bench.weights), bench.manager)

    assert len(asked_within_dp(Train())) == len(COUNTS)
    for strategy in (Train(plan=Plan(sums={})), Fugas(["f"])):
        with pytest.raises(RoundError, match="central differential privacy"):
            asked_within_dp(strategy)


def test_the_servers_seed_does_not_fix_what_a_client_draws_after_a_task():
    data = TensorDataset(torch.randn(8, 3), torch.arange(8) % 2)
    client = UnlearningClient("r", torch.nn.Linear(3, 2), data)
    config = {FIT: FitOrder(task=Task(), seed=1, slot=0).model_dump_json()}

    def draws():
        client.fit(client.get_parameters({}), config)
        return random.random(), np.random.random(), torch.rand(1).item()  # noqa: NPY002

    assert all(a != b for a, b in zip(draws(), draws(), strict=True))
