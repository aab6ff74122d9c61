"""Run any of the strategies from a ServerApp in Flower's Message-API style."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from logging import INFO, WARNING
from typing import Any, NoReturn

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import (
    Code,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetPropertiesIns,
    GetPropertiesRes,
    Parameters,
    Status,
    log,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server.client_manager import SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from clients.common.tracebacks import cause_of
from clients.protocol.message_records import ACTION, arrays_in, packed, values_in, with_references
from clients.protocol.own_app import placeholder_arrays
from strategies.core.base import UnlearningStrategy
from strategies.core.quorum import NodeError

_OK = Status(Code.OK, "")


class _Node(ClientProxy):
    """A node of the grid, in the form of the `ClientProxy` that a strategy expects."""

    def __init__(self, node: int, grid: Grid) -> None:
        super().__init__(str(node))
        self._grid = grid

    def get_properties(
        self, ins: GetPropertiesIns, timeout: float | None, group_id: int | None
    ) -> GetPropertiesRes:
        content = packed(ins.config)
        content["arrays"] = placeholder_arrays(0)
        question = Message(content, int(self.cid), f"query.{ACTION}")
        for reply in self._grid.send_and_receive([question], timeout=timeout):
            if reply.has_error():
                reason = cause_of(reply.error.reason)
                unserved = "No query function registered" in reason
                raise ValueError("its app has not called serve_unlearning" if unserved else reason)
            return GetPropertiesRes(_OK, values_in(reply.content))
        raise ValueError("it did not answer")

    def _unused(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("the Message API sends these itself")

    get_parameters = fit = evaluate = reconnect = _unused


def _metrics(values: dict[str, Any]) -> MetricRecord:
    return MetricRecord({k: float(v) for k, v in values.items() if isinstance(v, int | float)})


class MessageStrategy(Strategy):
    """Wraps an unlearning strategy for Flower's Message API.

    For example: `MessageStrategy(Fugas(["site-0"])).start(grid, arrays, num_rounds)`.
    """

    def __init__(self, strategy: UnlearningStrategy) -> None:
        self.strategy, self._nodes = strategy, SimpleClientManager()
        self._idle = False

    def summary(self) -> None:
        log(INFO, "\t└──> %s", type(self.strategy).__name__)

    def _connected(self, grid: Grid) -> SimpleClientManager:
        deadline = time.monotonic() + self.strategy.plan.wait
        while len(list(grid.get_node_ids())) < self.strategy.plan.min_clients:
            if time.monotonic() > deadline:
                break
            time.sleep(0.2)
        self._nodes.clients = {str(node): _Node(node, grid) for node in grid.get_node_ids()}
        return self._nodes

    def _messages(
        self, kind: str, planned: Sequence[tuple[ClientProxy, FitIns | EvaluateIns]]
    ) -> list[Message]:
        count = len(self.strategy.plan.layers)
        return [
            Message(
                with_references(question.config, question.parameters, count),
                int(proxy.cid),
                f"{kind}.{ACTION}",
            )
            for proxy, question in planned
        ]

    def _sound(self, replies: Iterable[Message]) -> list[tuple[ClientProxy, Message]]:
        sound = (reply for reply in replies if not reply.has_error())
        return [(self._nodes.clients[str(reply.metadata.src_node_id)], reply) for reply in sound]

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        strategy, nodes = self.strategy, self._connected(grid)
        parameters: Parameters = ndarrays_to_parameters(arrays.to_numpy_ndarrays())
        if server_round == 1:
            strategy.plan = replace(strategy.plan, layers=tuple(arrays))
            parameters = strategy.initialize_parameters(nodes) or parameters
        self._idle = strategy.is_finished() or server_round > strategy.rounds(server_round)
        if self._idle:
            return []
        return self._messages("train", strategy.configure_fit(server_round, parameters, nodes))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._idle:
            return None, None
        replies, results = list(replies), []
        failures: list[Any] = [
            NodeError(str(reply.metadata.src_node_id), cause_of(reply.error.reason))
            for reply in replies
            if reply.has_error()
        ]
        for proxy, reply in self._sound(replies):
            weights = ndarrays_to_parameters(arrays_in(reply.content))
            count = values_in(reply.content, "numbers")["count"]
            results.append((proxy, FitRes(_OK, weights, count, values_in(reply.content))))
        parameters, metrics = self.strategy.aggregate_fit(server_round, results, failures)
        assert parameters is not None
        named = zip(self.strategy.plan.layers, parameters_to_ndarrays(parameters), strict=True)
        return ArrayRecord({name: Array(array) for name, array in named}), _metrics(metrics)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._idle:
            return []
        parameters = ndarrays_to_parameters(arrays.to_numpy_ndarrays())
        planned = self.strategy.configure_evaluate(server_round, parameters, self._nodes)
        return self._messages("evaluate", planned)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        replies, results = list(replies), []
        for reply in (reply for reply in replies if reply.has_error()):
            node = reply.metadata.src_node_id
            log(WARNING, "Node %d could not evaluate: %s", node, cause_of(reply.error.reason))
        for proxy, reply in self._sound(replies):
            numbers = values_in(reply.content, "numbers")
            results.append((proxy, EvaluateRes(_OK, numbers["loss"], numbers["count"], {})))
        _, metrics = self.strategy.aggregate_evaluate(server_round, results, [])
        return _metrics(metrics) if metrics else None
