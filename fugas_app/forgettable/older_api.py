"""Show a strategy of `flwr.server.strategy`, and its clients, in the forms of the Message API.

Only Flower's own loop may ask a client to fit, since it is the one that knows secure aggregation.
So a training or a request runs on a thread of its own, which takes turns with that loop.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import Code, Parameters
from flwr.compat.common import recorddict_compat as compat
from flwr.server import ClientManager
from flwr.server import strategy as older
from flwr.server.client_proxy import ClientProxy
from flwr.server.criterion import Criterion
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from clients.protocol.instructions import derive_seed
from fugas_app.forgettable.app_metrics import numbers_in
from fugas_app.forgettable.arrays import Arrays
from fugas_app.forgettable.site_grid import waited_for
from fugas_app.forgettable.strategy_state import changed_for_now

_OPTIMIZED_MEANS = {
    kind.aggregate_fit for kind in (older.FedAvgM, older.FedAdam, older.FedYogi, older.FedAdagrad)
}


class Ready(NamedTuple):
    """The thread's word that it has a round of this number to begin, from these arrays."""

    number: int
    arrays: Arrays


def node_of(proxy: ClientProxy) -> int:
    """A client's node id. Under `start_server` it has none, so one is made of its `cid`."""
    return int(proxy.cid) if proxy.cid.isdecimal() else derive_seed(proxy.cid)


def as_parameters(arrays: ArrayRecord) -> Parameters:
    """Give a record's arrays, in their order, as the older API has them."""
    return compat.arrayrecord_to_parameters(arrays, keep_input=True)


class SiteManager(Criterion):
    """The app's own client manager, without the clients that `grid` hides."""

    def __init__(self, manager: ClientManager, grid: Grid) -> None:
        self._manager, self._grid = manager, grid
        self._shown: dict[str, ClientProxy] = {}
        self._criterion: Criterion | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def all(self) -> dict[str, ClientProxy]:
        """The clients that may take part."""
        nodes = set(self._grid.get_node_ids())
        return {cid: c for cid, c in dict(self._manager.all()).items() if node_of(c) in nodes}

    def num_available(self) -> int:
        """Count them."""
        return len(self.all())

    __len__ = num_available

    def wait_for(self, num_clients: int, timeout: float = 86400) -> bool:
        """Wait until there are this many, for as long as Flower would."""
        return waited_for(lambda: len(self) >= num_clients, timeout)

    def select(self, client: ClientProxy) -> bool:
        return client.cid in self._shown and (not self._criterion or self._criterion.select(client))

    def sample(
        self, num_clients: int, min_num_clients: int | None = None, criterion: Any = None
    ) -> list[ClientProxy]:
        """Let the app's manager draw among them."""
        self.wait_for(num_clients if min_num_clients is None else min_num_clients)
        self._shown, self._criterion = self.all(), criterion
        return self._manager.sample(num_clients, min_num_clients, self)


class ProxyGrid:
    """A grid over a client manager. `pause` gives Flower's loop a value, and waits for one."""

    def __init__(self, manager: ClientManager, pause: Callable[[Any], Any]) -> None:
        self.manager, self.pause = manager, pause
        self.results: dict[int, Any] = {}
        self.failures: list[Any] = []
        """Both as Flower gave them in the last round."""

    def _proxies(self) -> dict[int, ClientProxy]:
        return {node_of(proxy): proxy for proxy in list(self.manager.all().values())}

    def get_node_ids(self) -> list[int]:
        """List the connected clients."""
        return list(self._proxies())

    def _answer(self, message: Message, proxy: ClientProxy, timeout: float | None) -> RecordDict:
        if message.metadata.message_type == "evaluate":
            asked = compat.recorddict_to_evaluateins(message.content, keep_input=True)
            if (found := proxy.evaluate(asked, timeout, 0)).status.code != Code.OK:
                raise ValueError(found.status.message)
            numbers: dict[str, Any] = {"loss": float(found.loss), **numbers_in(found.metrics)}
            return RecordDict({"m": MetricRecord(numbers | {"num-examples": found.num_examples})})
        order = compat.recorddict_to_getpropertiesins(message.content)
        return compat.getpropertiesres_to_recorddict(proxy.get_properties(order, timeout, 0))

    def _fit(self, messages: list[Message], proxies: dict[int, ClientProxy]) -> list[Message]:
        asked, replies = {m.metadata.dst_node_id: m for m in messages}, []
        fits = {n: compat.recorddict_to_fitins(m.content, True) for n, m in asked.items()}
        results, self.failures = self.pause([(proxies[node], fits[node]) for node in fits])
        self.results = {node_of(proxy): (proxy, result) for proxy, result in results}
        for node, (_, result) in self.results.items():
            numbers = {**numbers_in(result.metrics), "num-examples": result.num_examples}
            arrays = compat.parameters_to_arrayrecord(result.parameters, keep_input=True)
            content = RecordDict({"a": arrays, "m": MetricRecord(dict(numbers))})
            replies.append(Message(content, reply_to=asked.pop(node)))
        # Flower's failures do not say whose they are.
        causes = (f[1].status.message if isinstance(f, tuple) else str(f) for f in self.failures)
        cause = next(causes, "the round was halted")
        return [*replies, *(Message(Error(0, cause), reply_to=m) for m in asked.values())]

    def send_and_receive(self, messages: list[Message], timeout: float | None) -> list[Message]:
        """Have Flower's loop send messages to train, and send any others through the proxies."""
        proxies = self._proxies()
        messages = [message for message in messages if message.metadata.dst_node_id in proxies]
        if messages and messages[0].metadata.message_type == "train":
            return self._fit(messages, proxies)

        def reply_to(message: Message) -> Message:
            try:
                content = self._answer(message, proxies[message.metadata.dst_node_id], timeout)
            except Exception as error:
                return Message(Error(0, str(error)), reply_to=message)
            return Message(content, reply_to=message)

        with ThreadPoolExecutor() as pool:
            return list(pool.map(reply_to, messages))


class OlderStrategy(Strategy):
    """Calls `configure_fit` and `aggregate_fit`. Its slots are no part of the strategy's state."""

    __slots__ = ("choosing_sites", "metrics", "proxies", "shown")
    choosing_sites: Callable[[], AbstractContextManager[None]]
    shown: Any
    """The `SiteManager` that the strategy was last given."""

    def __init__(self, strategy: older.Strategy, proxies: ProxyGrid) -> None:
        self.strategy, self.proxies, self.shown = strategy, proxies, None
        self.metrics: dict[str, Any] = {}

    def start(self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int, **_: Any) -> Result:  # type: ignore[override]
        """Run the rounds of fitting. Flower's loop does the evaluating."""
        arrays = initial_arrays
        for number in range(1, num_rounds + 1):
            replies = grid.send_and_receive(
                self.configure_train(number, arrays, ConfigRecord(), grid)
            )
            arrays = self.aggregate_train(number, replies)[0] or arrays
        return Result(arrays)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.shown = SiteManager(self.proxies.manager, grid)
        self.proxies.results, self.proxies.failures = {}, []
        fits = self.strategy.configure_fit(server_round, as_parameters(arrays), self.shown)
        return [Message(compat.fitins_to_recorddict(f, True), node_of(c), "train") for c, f in fits]

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.shown = SiteManager(self.proxies.manager, grid)
        asked = self.strategy.configure_evaluate(server_round, as_parameters(arrays), self.shown)
        pack = compat.evaluateins_to_recorddict
        return [Message(pack(question, True), node_of(c), "evaluate") for c, question in asked]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message], rule: Any = None
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        results = [self.proxies.results[r.metadata.src_node_id] for r in replies if r.has_content()]
        if not (results or self.proxies.failures):
            return None, None
        aggregate = rule or self.strategy.aggregate_fit
        parameters, self.metrics = aggregate(server_round, results, self.proxies.failures)
        arrays = parameters and compat.parameters_to_arrayrecord(parameters, keep_input=True)
        return arrays or None, MetricRecord(dict(numbers_in(self.metrics)))

    def plain_mean(self, server_round: int, replies: Iterable[Message]) -> Any:
        """Aggregate as the strategy does, but without the step of Flower's server optimizers."""
        strategy: Any = self.strategy
        is_optimizer = type(strategy).aggregate_fit in _OPTIMIZED_MEANS
        rule = older.FedAvg.aggregate_fit.__get__(strategy) if is_optimizer else None
        with changed_for_now(
            self, {"strategy.server_opt": False} if hasattr(strategy, "server_opt") else {}
        ):
            return self.aggregate_train(server_round, replies, rule)

    def evaluate(self, server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        """Call the strategy's own `evaluate`, as an `evaluate_fn`."""
        found = self.strategy.evaluate(server_round, as_parameters(arrays))
        return MetricRecord({"loss": float(found[0]), **numbers_in(found[1])}) if found else None

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        """Never called, since a request reads each site's metrics."""

    def summary(self) -> None:
        """Flower's loop says all that there is."""
