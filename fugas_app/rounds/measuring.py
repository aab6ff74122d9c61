"""Ask clients how a model does: its scores, the traces of earlier requests, and its landscape."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.common import EvaluateIns, FitIns, FitRes, Parameters, ndarrays_to_parameters
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load

from clients.common.errors import quoted
from clients.protocol.instructions import MEASURE, SCORES, MeasureOrder, Tally, Trace
from fugas_app.audit.probes.canaries import trusts_canaries
from fugas_app.audit.probes.tracer import alarm_among, z_of
from fugas_app.errors import RunError, absence_error
from fugas_app.federation.admission import Member
from fugas_app.federation.members import KEY_CHANGED, Call, Federation
from fugas_app.federation.transport import Failure
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest, SeedRecord
from fugas_app.store.phase import STAGES, PhaseFolder, Row, Scores, SeedFolder
from fugas_app.store.tensors import read_facts, write_arrays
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
        if federation.needs_everyone and member.profile.keep:
            raise absence_error({member.client: reason})
        problems.append(f"client {quoted(member.client)} could not be measured: {reason}")
        if member.profile.forget and not federation.needs_everyone:  # A retraining needs no audit.
            raise RunError(f"forgetting {problems[-1]}")
    # Without a retained client there is no accuracy, and nothing to reject a ruined model by.
    keeping = [member.client for member, _ in calls if member.profile.keep]
    needed = 0 if federation.needs_everyone else math.ceil(quorum * len(calls) - 1e-9)
    if len(tallies) < needed or (keeping and not tallies.keys() & keeping):
        raise RunError(f"too few clients answered: {'; '.join(problems[:5])}")
    failed = {
        problem: client for client, tally in tallies.items() for problem in tally.own_problems
    }
    problems += [f"at client {quoted(c)}, the metric {problem}" for problem, c in failed.items()]
    for problem in problems:
        federation.reporter.warn(problem)
    names = parts[0] if parts else ()
    return Scores(tallies, {name: np.concatenate([part[name] for part in parts]) for name in names})


def _calls(
    federation: Federation, parameters: Parameters, requests: Sequence[LedgerRequest]
) -> list[Call]:
    calls: list[Call] = []
    for client, member in sorted(federation.members.items()):
        # A real node whose client has left is sent no later model.
        has_left = client in federation.scope.excluded.clients
        own = {r.number: part for r in requests if (part := r.unlearned.seen_by(client))}
        if own and member.connected and (federation.transport.simulated or not has_left):
            order = MeasureOrder(earlier=own).model_dump_json()
            calls.append((member, EvaluateIns(parameters, {MEASURE: order})))
    return calls


def _usable(readings: Mapping[str, Mapping[int, Trace]], number: int) -> dict[str, Trace]:
    """By client, its reading of one request's data, if it has one."""
    found = {client: own.get(number) for client, own in readings.items()}
    return {client: trace for client, trace in found.items() if trace and not trace.problem}


def read_earlier_traces(
    federation: Federation, parameters: Parameters, requests: Sequence[LedgerRequest]
) -> list[dict[str, Any]]:
    """For each request: the tracer's and the canaries' z, who read them, and if they show."""
    calls = _calls(federation, parameters, requests)
    answers = zip(calls, federation.ask(calls), strict=True)
    read = {member.client: tally_in(federation, member, answer) for (member, _), answer in answers}
    tallies = {c: tally for c, tally in read.items() if tally and not federation.key_changed(c)}
    found: list[tuple[dict[str, Any], list[float]]] = []
    for request in requests:
        kinds = {"tracer_z": {c: tally.earlier_traces for c, tally in tallies.items()}}
        if federation.setup.canaries.count and trusts_canaries([request.method.name]):
            kinds["canary_z"] = {c: tally.earlier_canaries for c, tally in tallies.items()}
        traces = {name: _usable(own, request.number) for name, own in kinds.items()}
        scores = {name: z_of(own.values()) for name, own in traces.items()}
        readers = sorted({client for own in traces.values() for client in own})
        entry = {"request": request.number, **scores, "read-at": readers}
        found.append((entry, [abs(z) for z in scores.values() if z is not None]))
    alarm = alarm_among(sum(len(sizes) for _, sizes in found))
    return [entry | {"seen": max(sizes) > alarm if sizes else None} for entry, sizes in found]


def wanted_landscapes(
    manifest: Manifest, record: SeedRecord, folder: SeedFolder
) -> list[PhaseFolder]:
    """List the models whose loss landscape has yet to be measured.

    Only the first request of the lowest seed gets any.
    """
    side = manifest.settings.audit.landscape
    if not side or record.seed != min(manifest.settings.seeds) or record.request > 1:
        return []
    unlearned = (PhaseFolder(folder.method(m.label) / STAGES[0]) for m in manifest.methods)
    phases = (folder.original, *unlearned)
    return [p for p in phases if not (p.landscape.exists() and read_facts(p.landscape) == side)]


def survey_landscape(federation: Federation, phase: PhaseFolder, side: int) -> None:
    """Have the clients measure the loss on a square grid around a model, and store the means."""
    if not phase.done:
        return
    parameters = ndarrays_to_parameters(phase.weights())
    tallies = collect_scores(federation, parameters, MeasureOrder(landscape=side), quorum=1).tallies
    surfaces = {}
    for part in ("keep", "forget"):
        losses = {
            c: tally.landscape[part] for c, tally in tallies.items() if part in tally.landscape
        }
        counts = [sum(getattr(federation.members[c].profile, part).values()) for c in losses]
        mean = np.average(list(losses.values()), axis=0, weights=counts)
        surfaces[part] = mean.reshape(side, side)
    write_arrays(phase.landscape, surfaces, side)
