"""Ask clients how a model does on their data."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.common import EvaluateIns, FitIns, FitRes, Parameters
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load

from clients.common.errors import quoted
from clients.protocol.instructions import MEASURE, SCORES, MeasureOrder, Tally, Trace
from fugas_app.errors import RunError
from fugas_app.federation.admission import Member
from fugas_app.federation.members import KEY_CHANGED, Call, Federation
from fugas_app.federation.transport import Failure
from fugas_app.store.phase import Row, Scores
from strategies.core.replies import RejectedError, report_of


def measure_calls(
    members: Iterable[Member], parameters: Parameters, order: MeasureOrder
) -> list[Call]:
    """Build the messages that ask each member with data to measure a model."""
    question = EvaluateIns(parameters, {MEASURE: order.model_dump_json()})
    return [(member, question) for member in members if member.profile.count("all")]


def with_measuring(
    fits: list[tuple[Member, FitIns]], parameters: Parameters, wanted: Iterable[Member]
) -> list[Call]:
    """Have a client that trains from the global model measure it first, which saves a message.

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


def tally_in(federation: Federation, member: Member, answer: Any) -> Tally | None:
    """Read the measurements in a client's answer, or return None if it holds none."""
    if isinstance(answer, Failure):
        return None
    try:
        tally = Tally.model_validate_json(answer.metrics[MEASURE])
    except (KeyError, ValidationError):
        return None
    if not federation.key_changed(member.client):
        return tally
    # Another key gives other noise, which reads as no trace in any model.
    void = Trace(problem=KEY_CHANGED)
    readings = ("trace", "kept_trace", "canaries", "kept_canaries", "quantised_canaries")
    return tally.model_copy(update={name: void for name in readings if getattr(tally, name)})


def canary_doses(federation: Federation, results: Iterable[tuple[Any, FitRes]]) -> Row:
    """For a round's row: each client's canary z in the model that it was sent, and its dose."""
    doses = {}
    for member, result in results if federation.setup.canaries.count else ():
        with suppress(RejectedError):  # The strategy has given its reason already.
            if dose := report_of(result).canaries:
                z = None if federation.key_changed(member.client) else dose.z
                doses[member.client] = {"z": z, "repeats": dose.repeats}
    seen = [dose["z"] for dose in doses.values() if dose["z"] is not None]
    return ({"canaries": doses} if doses else {}) | ({"least_canary_z": min(seen)} if seen else {})


def collect_scores(
    federation: Federation,
    parameters: Parameters,
    order: MeasureOrder,
    quorum: float,
    retained: bool = False,
) -> Scores:
    """Gather every client's counts for a model, and per-sample outputs on the data to forget.

    With `retained`, a client that keeps nothing is not asked.
    """
    federation.readmit()
    members = [federation.members[client] for client in sorted(federation.members)]
    calls = measure_calls([m for m in members if m.profile.keep or not retained], parameters, order)
    tallies, parts, problems = {}, [], []
    for (member, _), answer in zip(calls, federation.ask(calls), strict=True):
        if (tally := tally_in(federation, member, answer)) is not None:
            tallies[member.client] = tally
            try:
                if SCORES in answer.metrics:
                    parts.append(load(answer.metrics[SCORES]))
            except (SafetensorError, TypeError):
                raise RunError(f"client {quoted(member.client)} sent malformed scores") from None
            continue
        reason = answer.reason if isinstance(answer, Failure) else "its reply is malformed"
        problems.append(f"client {quoted(member.client)} could not be measured: {reason}")
        if member.profile.forget:
            raise RunError(f"forgetting {problems[-1]}")
    # Without a retained client there is no accuracy, and nothing to reject a ruined model by.
    keeping = [member.client for member, _ in calls if member.profile.keep]
    if len(tallies) < math.ceil(quorum * len(calls) - 1e-9) or (
        keeping and not tallies.keys() & keeping
    ):
        raise RunError(f"too few clients answered: {'; '.join(problems[:5])}")
    failed = {
        problem: client for client, tally in tallies.items() for problem in tally.own_problems
    }
    problems += [f"at client {quoted(c)}, the metric {problem}" for problem, c in failed.items()]
    for problem in problems:
        federation.reporter.warn(problem)
    names = parts[0] if parts else ()
    return Scores(tallies, {name: np.concatenate([part[name] for part in parts]) for name in names})
