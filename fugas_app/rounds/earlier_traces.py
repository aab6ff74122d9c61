"""Read the traces of earlier requests in a new model, in case a later one has brought them back."""

from collections.abc import Mapping, Sequence
from typing import Any

from flwr.common import EvaluateIns, Parameters

from clients.protocol.instructions import MEASURE, MeasureOrder, Trace
from fugas_app.audit.probes.canaries import trusts_canaries
from fugas_app.audit.probes.tracer import alarm_among, z_of
from fugas_app.federation.members import Call, Federation
from fugas_app.rounds.measuring import tally_in
from fugas_app.store.manifest_entries import LedgerRequest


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
