"""The one round loop, which drives every phase of every job."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, cast

from flwr.common import FitIns, Parameters

from clients.common.errors import quoted
from clients.protocol.instructions import MEASURE, MeasureOrder
from clients.protocol.run_setup import TRAINING_ROUND
from fugas_app.audit.probes import headline
from fugas_app.federation.admission import Member
from fugas_app.federation.members import Call, Federation
from fugas_app.federation.transport import Failure
from fugas_app.rounds.measuring import canary_doses, measure_calls, tally_in
from fugas_app.rounds.phases import TRAIN
from fugas_app.store.phase import Row
from strategies.core.base import UnlearningStrategy
from strategies.core.diagnostics import JSON_METRICS
from strategies.core.errors import RoundError
from strategies.core.quorum import ClientError


@dataclass(frozen=True)
class Round:
    """The outcome of one round: the new model, and the round's row for rounds.jsonl."""

    parameters: Parameters
    row: Row
    before: Row
    """The metrics of the model that the round started from, if it was measured."""


def _size(parameters: Parameters) -> int:
    return sum(map(len, parameters.tensors))


def _with_measuring(
    fits: list[tuple[Member, FitIns]], parameters: Parameters, wanted: Iterable[Member]
) -> list[Call]:
    """A client that trains from the global model measures it first, which saves a message.

    The other `wanted` clients get a message for that alone.
    """
    calls: list[Call] = []
    measured = set()
    for member, fit in fits:
        if member.client not in measured and fit.parameters.tensors[0] is parameters.tensors[0]:
            measured.add(member.client)
            fit = replace(fit, config={**fit.config, MEASURE: "{}"})
        calls.append((member, fit))
    others = [member for member in wanted if member.client not in measured]
    return calls + measure_calls(others, parameters, MeasureOrder())


def _training_round(strategy: UnlearningStrategy) -> int | None:
    return strategy.replayed_round() or (strategy.round if strategy.plan.phase == TRAIN else None)


def play_round(
    federation: Federation,
    strategy: UnlearningStrategy,
    number: int,
    parameters: Parameters,
    measure: bool,
    skip_leaving: bool = False,
) -> Round:
    """Run one round: configure it, ask the clients, and aggregate their replies.

    With `measure`, the clients also measure the model that the round starts from. With
    `skip_leaving`, a leaving client that the round does not train is not measured, which saves a
    message.
    """
    started = time.perf_counter()
    federation.readmit()
    # A copy, since a round that only edits the model writes into it.
    planned = strategy.configure_fit(number, replace(parameters), federation.manager())
    fits = cast(list[tuple[Member, FitIns]], planned)
    if trained := _training_round(strategy):
        for _, fit in fits:
            fit.config[TRAINING_ROUND] = trained
    sampled = strategy.round_recipe().clients_per_round is not None
    wanted = [
        member
        for member in federation.members.values()
        if (member.profile.forget or not sampled) and (member.profile.keep or not skip_leaving)
    ]
    calls = _with_measuring(fits, parameters, wanted) if measure else list(fits)
    answers = federation.ask(calls)

    results, failures = [], list[Any]()
    for (member, _), answer in zip(planned, answers, strict=False):
        if isinstance(answer, Failure):
            failures.append(ClientError(cast(Member, member).client, answer.reason))
        else:
            results.append((member, answer))
    updated, metrics = strategy.aggregate_fit(number, results, failures)
    if updated is None:
        raise RoundError("the strategy returned no model")

    row: Row = {"round": number + strategy.plan.rounds_before}
    row |= {k: json.loads(str(v)) if k in JSON_METRICS else v for k, v in metrics.items()}
    row |= canary_doses(federation, results)
    for client, reason in row.get("missing", {}).items():
        federation.reporter.warn(
            f"round {row['round']} went on without client {quoted(client)}: {reason}"
        )
    read = (tally_in(federation, call[0], a) for call, a in zip(calls, answers, strict=True))
    tallies = [tally for tally in read if tally is not None]
    measuring = sum(tally.seconds for tally in tallies)
    share = measuring / (measuring + row.get("client_seconds", 0) or 1)
    elapsed = time.perf_counter() - started
    sent = sum(_size(fit.parameters) for _, fit in fits)
    row |= {
        "ended": time.time(),
        "seconds": elapsed * (1 - share),
        "audit_seconds": elapsed * share,
        "bytes_sent": sent + sum(_size(result.parameters) for _, result in results),
    }
    return Round(updated, row, headline(tallies) if measure else {})
