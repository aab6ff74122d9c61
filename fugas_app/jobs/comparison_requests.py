"""A comparison's requests for one seed, each looked up among the clients."""

from dataclasses import dataclass

from clients.common.errors import InputError, natural_order, quoted
from clients.protocol.instructions import Removal, Scope
from clients.protocol.run_setup import Setup
from fugas_app.federation.members import Federation
from fugas_app.federation.return_guard import check_sample_list
from fugas_app.federation.schema import AgreedSchema
from fugas_app.settings.job import RequestSpec
from fugas_app.settings.requests import title_of
from fugas_app.store.files import digest_of
from fugas_app.store.manifest_entries import SeedRecord


@dataclass(frozen=True)
class ComparisonRequest:
    """One request of one seed: its entry in the manifest, and the data that it covers."""

    record: SeedRecord
    scope: Scope


def _removal(
    federation: Federation, setup: Setup, target: RequestSpec, earlier: Removal
) -> Removal:
    samples = {}
    if lists := {client: {which: None} for client, which in target.sample_lists.items()}:
        federation.shake_hands(setup, Scope(excluded=earlier), lists=lists)
    for client, (which,) in lists.items():
        sample_list = federation.members[client].handshake.listings[which]
        check_sample_list(client, sample_list)
        for caution in sample_list.cautions:
            federation.reporter.warn(f"client {quoted(client)}: {caution}")
        samples[client] = sample_list.marks
    return Removal(clients=target.clients, classes=target.classes, samples=samples)


def find_cases(
    federation: Federation, setup: Setup, agreed: AgreedSchema, chained: bool
) -> list[ComparisonRequest]:
    """Look up each request's data among the clients.

    If they are `chained`, each request also leaves out the data of the requests before it.
    """
    members = federation.members.items()
    digests = {c: m.handshake.holding.digest for c, m in members if m.handshake.holding}
    cases, earlier = [], Removal()
    for number, target in enumerate(agreed.requests, start=1):
        scope = Scope(request=_removal(federation, setup, target, earlier), excluded=earlier)
        federation.shake_hands(setup, scope)
        profiles = [g.profile for g in federation.handshakes(natural_order) if g.profile]
        for part, amount in (("forget", "none"), ("keep", "all")):
            if not any(getattr(profile, part) for profile in profiles):
                raise InputError(f"{title_of(target)} covers {amount} of the training samples.")
        record = SeedRecord(
            seed=setup.seed,
            profiles=profiles,
            trigger=setup.trigger,
            request=number if len(agreed.requests) > 1 else 0,
            target=target,
            listed=digest_of(scope.request.samples),
            digests=digests,
        )
        cases.append(ComparisonRequest(record, scope))
        if chained:
            earlier |= scope.request
    return cases
