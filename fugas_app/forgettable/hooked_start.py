"""Run a strategy's own `start`, with hooks that record each round and skip those already done."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from clients.common.errors import quoted_list
from fugas_app.forgettable.app_metrics import accuracy_in, as_metric_record, numbers_in
from fugas_app.forgettable.arrays import as_numpy, as_record
from fugas_app.forgettable.recorded_phase import RecordedPhase, RoundReplies
from fugas_app.forgettable.strategy_state import (
    Changes,
    adaptive_gain,
    attributes,
    only_scalars,
    set_attributes,
)
from fugas_app.store.phase import Row

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]
State = dict[str, Any]
"""What training has changed: in the "strategy", and in the "train" and "evaluate" configs."""
HOOKED = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")


@dataclass(frozen=True)
class StartArguments:
    """The arguments of a strategy's `start`, apart from the grid, the arrays and the rounds."""

    timeout: float
    train_config: ConfigRecord
    evaluate_config: ConfigRecord
    evaluate_fn: EvaluateFn | None = None
    more: dict[str, Any] = field(default_factory=dict)
    """Further keywords, for a strategy that overrides `start`."""

    @classmethod
    def of(
        cls, timeout: float, train: ConfigRecord | None, evaluate: ConfigRecord | None, *rest: Any
    ) -> "StartArguments":
        """Take the arguments as `start` does, for which a config may be None."""
        train, evaluate = (ConfigRecord() if c is None else c for c in (train, evaluate))
        return cls(timeout, train, evaluate, *rest)


class HookedStart:
    """One call of the strategy's `start`, whose rounds are added to `phase`.

    The rounds in `done` ask no site: they only hand the stored metrics to the strategy's loop.
    `state` is what those rounds had changed. `on_round` is told of each new round.
    """

    def __init__(
        self,
        phase: RecordedPhase,
        arguments: StartArguments,
        done: Sequence[Row],
        state: State,
        on_round: Callable[[Row, bool], None] = lambda row, has_model: None,
    ) -> None:
        self._phase, self._arguments, self._done = phase, arguments, done
        self._run, self._strategy, self._on_round = phase.run, phase.run.strategy, on_round
        self._earlier = state
        self._configs = {"train": arguments.train_config, "evaluate": arguments.evaluate_config}
        self._changes = {kind: Changes(config) for kind, config in self._configs.items()}
        self._changes["strategy"] = Changes(attributes(self._strategy))
        self._replies = RoundReplies()
        self._row: Row | None = None
        """The row of the round that is under way, from its aggregation until it is stored."""
        self._before_training: Row = {}
        self._stateful = False

    def run(self, rounds: int) -> Result:
        """Go on until the strategy has had this many rounds, and return its result."""
        arguments = self._arguments
        set_attributes(self._strategy, copy.deepcopy(self._earlier.get("strategy", {})))
        if lost := self._earlier.get("lost"):
            self._run.reporter.warn(
                f"The strategy's {quoted_list(lost)} could not be stored, and begins anew."
            )
        with self._hooks():
            result = self._strategy.start(
                grid=self._run.grid,
                initial_arrays=as_record(self._phase.arrays),
                num_rounds=rounds,
                timeout=arguments.timeout,
                train_config=arguments.train_config,
                evaluate_config=arguments.evaluate_config,
                evaluate_fn=self._evaluate_fn if arguments.evaluate_fn else None,
                **arguments.more,
            )
        self._store_round()
        return result

    def noted_state(self) -> State:
        """What the rounds so far have changed. The manifest notes the names, for a reset."""
        changes = self._changes["strategy"]
        changed, opaque = changes.of(attributes(self._strategy))
        # A restored value may equal the one that this object began with.
        restored = self._earlier.get("strategy", {}).keys() - set(opaque)
        changed |= {n: value for n, value in attributes(self._strategy).items() if n in restored}
        state = {kind: self._changes[kind].of(config)[0] for kind, config in self._configs.items()}
        lost = list(filter(changes.could_store, opaque))
        self._run.save_if_grown([*changed, *lost])
        return state | {"strategy": changed, "lost": lost}

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        # On the object itself, since an overridden `start` calls these on `self`.
        own = vars(self._strategy)
        before = {name: own[name] for name in HOOKED if name in own}
        for name in HOOKED:
            own[name] = partial(getattr(self, f"_{name}"), getattr(self._strategy, name))
        try:
            yield
        finally:
            for name in HOOKED:
                del own[name]
            own.update(before)
            self.noted_state()

    def _store_round(self) -> None:
        if self._row is not None:
            self._row = None
            self._phase.save(self.noted_state())

    def _is_done(self, number: int, kind: str, config: ConfigRecord) -> bool:
        self._configs[kind] = config
        if number == len(self._done):  # Only now, since the loop may change the config as it goes.
            config.update(self._earlier.get(kind, {}))
        return number <= len(self._done)

    def _stored(self, number: int, kind: str) -> MetricRecord | None:
        return as_metric_record(self._done[number - 1].get(kind))

    def _note(self, kind: str, metrics: MetricRecord | None) -> None:
        if self._row is not None and metrics is not None:
            self._row[kind] = dict(metrics)
            if kind != "train" and (accuracy := accuracy_in(numbers_in(metrics))) is not None:
                self._row.setdefault("accuracy", accuracy)

    def _configure_train(
        self, own: Any, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._store_round()
        if self._is_done(server_round, "train", config):
            return []
        self._run.await_round(server_round, self._phase.arrays)
        self._replies = RoundReplies()
        with self._run.choosing_sites():
            messages = list(own(server_round, arrays, config, grid))
        self._replies.expect(self._run, messages)
        self._run.save_if_grown()
        return messages

    def _is_stateful(self) -> bool:
        if not self._stateful:
            changed, opaque = self._changes["strategy"].of(attributes(self._strategy))
            self._stateful = bool(opaque) or len(only_scalars(changed)) < len(changed)
        return self._stateful

    def _aggregate_train(
        self, own: Any, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if server_round <= len(self._done):
            is_last = server_round == len(self._done)
            arrays = as_record(self._phase.arrays) if is_last else None
            return arrays, self._stored(server_round, "train")
        replies = list(replies)
        self._replies.take_in(self._run, replies)
        with self._run.aggregating(self._replies.counts.values()):
            arrays, metrics = own(server_round, replies)
        new = None if arrays is None else as_numpy(arrays)
        gain = adaptive_gain(self._strategy, self._run.summed) if self._phase.attribution else None
        self._row = self._phase.add_round(self._replies, new, self._is_stateful(), gain)
        self._row |= self._before_training
        self._replies, self._before_training = RoundReplies(), {}
        self._note("train", metrics)
        self._on_round(self._row, new is not None)
        return arrays, metrics

    def _configure_evaluate(
        self, own: Any, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._is_done(server_round, "evaluate", config):
            return []
        with self._run.choosing_sites():
            return list(own(server_round, arrays, config, grid))

    def _aggregate_evaluate(
        self, own: Any, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if server_round <= len(self._done):
            return self._stored(server_round, "evaluate")
        self._note("evaluate", metrics := own(server_round, replies))
        return metrics

    def _evaluate_fn(self, server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        assert self._arguments.evaluate_fn is not None
        if self._done and server_round <= len(self._done):
            return self._stored(server_round or 1, "server" if server_round else "server_before")
        metrics = self._arguments.evaluate_fn(server_round, arrays)
        if server_round == 0 and metrics is not None:
            self._before_training = {"server_before": dict(metrics)}
        self._note("server", metrics)
        return metrics
