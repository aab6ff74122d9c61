"""A comparison's requests for one seed, each looked up among the clients."""

from dataclasses import dataclass

from clients.common.errors import InputError, natural_order
from clients.protocol.instructions import Removal, Scope
from clients.protocol.run_setup import Setup
from fugas_app.federation.members import Federation
from fugas_app.federation.return_guard import check_listing
from fugas_app.federation.schema import AgreedSchema
from fugas_app.settings.job import RequestSpec
from fugas_app.settings.requests import title_of
from fugas_app.store.files import digest_of
from fugas_app.store.manifest_entries import SeedRecord


@dataclass(frozen=True)
class ComparisonRequest:
    record: SeedRecord
    scope: Scope


def _removal(
    federation: Federation, setup: Setup, target: RequestSpec, earlier: Removal
) -> Removal:
    samples = {}
    if lists := {client: [which] for client, which in target.sample_lists.items()}:
        federation.convene(setup, Scope(excluded=earlier), lists=lists)
    for client, (which,) in lists.items():
        sample_list = federation.members[client].greeting.listings[which]
        check_listing(client, sample_list)
        samples[client] = sample_list.marks
    return Removal(clients=target.clients, classes=target.classes, samples=samples)


def find_cases(
    federation: Federation, setup: Setup, terms: AgreedSchema, chained: bool
) -> list[ComparisonRequest]:
    """If they are `chained`, each request follows on those before it."""
    members = federation.members.items()
    digests = {c: m.greeting.holding.digest for c, m in members if m.greeting.holding}
    cases, earlier = [], Removal()
    for number, target in enumerate(terms.requests, start=1):
        scope = Scope(request=_removal(federation, setup, target, earlier), excluded=earlier)
        federation.convene(setup, scope)
        profiles = [g.profile for g in federation.greetings(natural_order) if g.profile]
        for part, amount in (("forget", "none"), ("keep", "all")):
            if not any(getattr(profile, part) for profile in profiles):
                raise InputError(f"{title_of(target)} covers {amount} of the training samples.")
        record = SeedRecord(
            seed=setup.seed,
            profiles=profiles,
            trigger=setup.trigger,
            request=number if len(terms.requests) > 1 else 0,
            target=target,
            listed=digest_of(scope.request.samples),
            digests=digests,
        )
        cases.append(ComparisonRequest(record, scope))
        earlier |= scope.request if chained else Removal()
    return cases
