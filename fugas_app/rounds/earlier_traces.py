"""Read the traces of earlier requests in a new model, in case a later one has brought them back."""

from collections.abc import Mapping, Sequence
from typing import Any

from flwr.common import EvaluateIns, Parameters

from clients.protocol.instructions import MEASURE, MeasureOrder, Trace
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


def read_earlier_traces(
    federation: Federation, parameters: Parameters, requests: Sequence[LedgerRequest]
) -> list[dict[str, Any]]:
    """For each request: the tracer's z on its data, who read it, and whether that is a trace."""
    calls = _calls(federation, parameters, requests)
    found: Mapping[int, dict[str, Trace]] = {request.number: {} for request in requests}
    for (member, _), answer in zip(calls, federation.ask(calls), strict=True):
        tally = tally_in(federation, member, answer)
        if tally and not federation.key_changed(member.client):
            for number, trace in tally.earlier_traces.items():
                if number in found and not trace.problem:
                    found[number][member.client] = trace
    scores = {number: z_of(traces.values()) for number, traces in found.items()}
    alarm = alarm_among(sum(z is not None for z in scores.values()))
    return [
        {"request": number, "tracer_z": z, "read-at": list(found[number])}
        | {"seen": None if z is None else abs(z) > alarm}
        for number, z in scores.items()
    ]
