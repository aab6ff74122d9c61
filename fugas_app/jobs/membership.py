"""Carry a federation's clients from its manifest to a handshake, and back."""

from collections import Counter

from clients.common.errors import quoted_list
from clients.protocol.run_setup import Setup
from fugas_app.federation.admission import Admission
from fugas_app.federation.members import Federation
from fugas_app.settings.job import Job
from fugas_app.settings.keys import Settings
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import ClientRecord


def setup_of(federation: Federation, settings: Settings, manifest: Manifest | None) -> Setup:
    """Build the setup that clients are sent. A stored federation adds what it has agreed on."""
    if manifest is None:
        return settings.setup(settings.seeds[0], federation.partitions)
    return manifest.setup(settings, federation.partitions)


def admission_of(job: Job, manifest: Manifest | None) -> Admission:
    """Build the rules by which nodes are admitted, from the known clients and the settings."""
    known = manifest.clients if manifest else {}
    rules = job.settings.federation
    # Keys outlast a restart only with node authentication, which Flower offers only over TLS.
    by_default = job.tls or any(record.node_key for record in known.values())
    return Admission(known, by_default if rules.bind_ids is None else rules.bind_ids, rules.rebind)


def record_clients(federation: Federation, job: Job, manifest: Manifest) -> None:
    """Enter the connected clients in the manifest, with their keys if ids are bound."""
    bind = admission_of(job, manifest).bind
    open_classes = manifest.outstanding().classes
    manifest.superlink = job.superlink
    members = {
        c: m for c, m in sorted(federation.members.items()) if m.connected and m.handshake.form
    }
    if new := members.keys() - manifest.clients.keys():
        federation.reporter.say(f"New clients: {quoted_list(new)}.")
    for client, member in members.items():
        record = manifest.clients.setdefault(client, ClientRecord(pool=member.handshake.pool))
        # Until a class is unlearned, the record must go on saying who holds it.
        held = {name: count for name, count in record.classes.items() if name in open_classes}
        counts = held | dict(Counter(member.profile.keep) + Counter(member.profile.forget))
        record.former_classes = sorted({*record.former_classes, *record.classes} - counts.keys())
        record.classes = counts
        if bind and member.key:
            record.node_key = member.key
        record.seal = record.seal or member.handshake.seal
        record.holding = record.holding or member.handshake.holding
