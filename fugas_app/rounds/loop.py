"""The one round loop, which drives every phase of every job, and requests in a user's own app."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from flwr.common import FitIns, FitRes, Parameters, ndarrays_to_parameters
from flwr.server.client_manager import ClientManager

from clients.common.errors import quoted
from clients.protocol.run_setup import TRAINING_ROUND
from fugas_app.events import Reporter
from fugas_app.rounds.phases import TRAIN, Phase
from fugas_app.store.files import digest_of
from fugas_app.store.phase import Checkpoint, Row
from fugas_app.store.sum_files import SumFiles
from fugas_app.store.tensors import read_arrays
from strategies.core.base import UnlearningStrategy
from strategies.core.diagnostics import JSON_METRICS
from strategies.core.errors import DivergedError, RoundError
from strategies.core.quorum import ClientError
from strategies.core.replies import views
from strategies.core.updates import Vector

Fits = list[tuple[Any, FitIns]]
_BARRED = "barred"


@dataclass
class Replies:
    """What came back in a round."""

    results: list[tuple[Any, FitRes]] = field(default_factory=list)
    failures: list[ClientError] = field(default_factory=list)
    notes: Row = field(default_factory=dict)
    """For the round's row."""
    before: Row = field(default_factory=dict)
    """The metrics of the model that the round started from, if it was measured."""
    measuring: float = 0
    """The clients' seconds that went into that."""


class Sites(Protocol):
    """The clients as the loop sees them: this app's own, or those of a user's app."""

    def gather(self, number: int, parameters: Parameters) -> ClientManager:
        """Find the clients that can take part in this round."""

    def fit(
        self, strategy: UnlearningStrategy, fits: Fits, parameters: Parameters, measure: bool
    ) -> Replies:
        """Have the clients do their tasks. With `measure`, they also measure `parameters`."""

    def held_out_error(self, parameters: Parameters) -> float | None:
        """Ask the retained clients for a model's error, if they hold any data out."""


class Played(NamedTuple):
    """The last finite model of a phase, its rounds, and why it diverged if it did."""

    parameters: Parameters
    rows: list[Row]
    diverged: str | None = None


def tell_training_round(strategy: UnlearningStrategy, fits: Fits) -> None:
    """Add the round's number to the tasks of a training or of its replay, for what is planted."""
    is_training = strategy.plan.phase == TRAIN
    if trained := strategy.replayed_round() or (strategy.round if is_training else None):
        for _, fit in fits:
            fit.config[TRAINING_ROUND] = trained


def _barred_digest(strategy: UnlearningStrategy) -> Vector:
    barred = digest_of(strategy.scope.barred.model_dump(mode="json"))
    return np.frombuffer(barred.encode(), np.uint8)


def labelled_state(strategy: UnlearningStrategy) -> dict[str, Vector]:
    """The server optimizer's state, with a note of the data that it was built without."""
    state = strategy.server_state
    return state | {_BARRED: _barred_digest(strategy)} if state else {}


def _resume(strategy: UnlearningStrategy, phase: Phase) -> Played:
    state: dict[str, Vector] = {}
    if phase.checkpointed and (checkpoint := phase.folder.checkpoint()):
        start = Played(ndarrays_to_parameters(checkpoint.weights), checkpoint.rows)
        strategy.memory, state = checkpoint.memory, checkpoint.server_state
    else:
        first = strategy.initialize_parameters(None)  # type: ignore[arg-type]
        assert first is not None
        start = Played(first, [])
        if phase.resumable and phase.parent and phase.parent.server_state.exists():
            state = read_arrays(phase.parent.server_state)[0]
    # After a new request the state starts afresh, or its momentum would add that data.
    if np.array_equal(state.pop(_BARRED, ()), _barred_digest(strategy)):
        strategy.server_state = state
    return start


def _play_round(
    strategy: UnlearningStrategy, sites: Sites, number: int, parameters: Parameters, measure: bool
) -> tuple[Parameters, Row, Row]:
    started, manager = time.perf_counter(), sites.gather(number, parameters)
    # A copy, since a round that only edits the model writes into it.
    fits = strategy.configure_fit(number, replace(parameters), manager)
    replies = sites.fit(strategy, fits, parameters, measure)
    updated, metrics = strategy.aggregate_fit(number, replies.results, [*replies.failures])
    if updated is None:
        raise RoundError("the strategy returned no model")
    row: Row = {"round": number + strategy.plan.rounds_before}
    row |= {k: json.loads(str(v)) if k in JSON_METRICS else v for k, v in metrics.items()}
    share = replies.measuring / (replies.measuring + row.get("client_seconds", 0) or 1)
    elapsed = time.perf_counter() - started
    sent = [fit.parameters for _, fit in fits] + [reply.parameters for _, reply in replies.results]
    row |= {
        "ended": time.time(),
        "seconds": elapsed * (1 - share),
        "audit_seconds": elapsed * share,
        "bytes_sent": sum(len(tensor) for each in sent for tensor in each.tensors),
    }
    return updated, row | replies.notes, replies.before


def play(
    strategy: UnlearningStrategy,
    sites: Sites,
    phase: Phase,
    reporter: Reporter,
    sums: SumFiles | None = None,
    on_round: Callable[[], None] = lambda: None,
) -> Played:
    """Run a phase's rounds, from its checkpoint if it has one, and store one after each."""
    parameters, rows, diverged = _resume(strategy, phase)
    while len(rows) < phase.rounds and not strategy.is_finished():
        due = bool(rows and phase.measure_every) and len(rows) % phase.measure_every == 0
        try:
            parameters, row, before = _play_round(strategy, sites, len(rows) + 1, parameters, due)
        except DivergedError as error:
            diverged = str(error)
            break
        rows = [*rows[:-1], *(last | before for last in rows[-1:]), row]
        for client, reason in row.get("missing", {}).items():
            reporter.warn(f"round {row['round']} went on without client {quoted(client)}: {reason}")
        if strategy.wants_score():
            strategy.take_score(sites.held_out_error(parameters))
        if phase.checkpointed:
            summed, state = sums.names() if sums else (), labelled_state(strategy)
            phase.folder.write_checkpoint(
                Checkpoint(views(parameters), strategy.memory, rows, phase.inputs, summed, state)
            )
        if sums is not None:
            sums.commit(len(rows))
        most = min(strategy.rounds(phase.rounds), phase.rounds)  # It may have shortened its plan.
        reporter.advance(f"{phase.title} {len(rows)}/{max(most, len(rows))}")
        on_round()
    if left := phase.rounds - len(rows):
        reporter.advance(phase.title, left)
    return Played(parameters, rows, diverged)
