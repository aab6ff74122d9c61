"""Carry a federation's clients from its manifest to a handshake, and back."""

from clients.setup import Setup
from fugas_app.federation import Federation
from fugas_app.handshake import Register
from fugas_app.jobs import Job
from fugas_app.settings import Settings
from fugas_app.store.manifest import ClientRecord, Manifest


def setup_of(federation: Federation, settings: Settings, manifest: Manifest | None) -> Setup:
    return Setup(
        seed=settings.seeds[0],
        data=settings.data,
        model=settings.model,
        device=settings.device,
        clients=federation.partitions,
        agreed=manifest.form if manifest else None,
        trigger=manifest.trigger if manifest else None,
    )


def register_of(job: Job, manifest: Manifest | None) -> Register:
    known, rules = manifest.clients if manifest else {}, job.settings.federation
    # Keys outlast a restart only with node authentication, which Flower offers only over TLS.
    by_default = job.tls or any(record.node_key for record in known.values())
    return Register(known, by_default if rules.bind_ids is None else rules.bind_ids, rules.rebind)


def enrol(federation: Federation, job: Job, manifest: Manifest) -> None:
    """Enter the connected clients in the manifest, with their keys if ids are bound."""
    bind = register_of(job, manifest).bind
    manifest.superlink = job.superlink
    for client, member in sorted(federation.members.items()):
        if member.connected and client not in federation.scope.excluded.clients:
            record = manifest.clients.setdefault(client, ClientRecord())
            if client not in federation.scope.request.clients:
                record.classes = dict(member.profile.keep)
            if bind and member.key:
                record.node_key = member.key
