"""Shake hands with a stored federation, so that every request on record binds its sites."""

from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from clients.common.errors import quoted, quoted_list
from clients.protocol.instructions import Removal, Scope
from clients.protocol.inventory import share_in
from clients.protocol.run_setup import Setup
from fugas_app.errors import MistakenRequestError, NewRequestError
from fugas_app.federation.admission import Admission
from fugas_app.federation.members import Federation
from fugas_app.federation.return_guard import ReturnGuard, check_sample_list
from fugas_app.settings.job import Job
from fugas_app.settings.keys import Settings
from fugas_app.settings.name_checks import require_known_ids
from fugas_app.store.inbox import InboxRequest
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import ClientRecord
from fugas_app.store.people import note_sightings

T = TypeVar("T")


def setup_of(federation: Federation, settings: Settings, manifest: Manifest | None) -> Setup:
    """Build the setup that clients are sent. A stored federation adds what it has agreed on."""
    if manifest is None:
        setup = settings.setup(settings.seeds[0], federation.partitions)
        return setup.model_copy(update={"secret_keys": settings.has_own_data, "people": ()})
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
        record.id_key = member.handshake.id_key
        if record.holding is None and (holding := member.handshake.holding):
            record.holding, record.places = holding, holding.places


def restart_on_new_request(federation: Federation, work: Callable[[], T]) -> T:
    """Run a job that can resume, and resume it whenever a request comes in."""
    while True:
        try:
            return work()
        except NewRequestError:
            federation.reporter.say("A request to forget has come in. Its data is left out now.")


def connect_clients(
    federation: Federation,
    job: Job,
    out: Path,
    manifest: Manifest,
    scope: Callable[[], Scope],
    own: InboxRequest | None = None,
    dispensable: Collection[str] = (),
    agrees_anew: bool = False,
) -> None:
    """Shake hands with the federation's clients, and have them look up lists and people.

    `scope` is called again afterwards, since it grows with what the lists name. `own` is this job's
    request. The handshake does not wait for the clients in `dispensable`.
    """
    if manifest.keep_id_settings(job.settings.data):
        manifest.save(out)
    federation.return_guard = ReturnGuard(out, manifest, job.confirmed, federation.reporter)

    def setup() -> Setup:
        return setup_of(federation, job.settings, manifest).model_copy(
            update={"agrees_anew": agrees_anew}
        )

    admission = admission_of(job, manifest)
    lists: dict[str, dict[str, float | None]] = {
        c: {**files} for c, files in manifest.unread_lists().items()
    }
    first = setup(), scope()
    for client, file in own.target.sample_lists.items() if own else ():
        if own and (own.name == job.new_inbox_name or client not in own.unread()):
            lists.setdefault(client, {})[file] = None
    federation.shake_hands(*first, admission, lists, dispensable)
    require_known_ids(job, {*manifest.clients, *federation.members})
    sightings = {client: m.handshake.sightings for client, m in federation.members.items()}
    for warning in note_sightings(out, manifest, sightings):
        federation.reporter.warn(warning)
    problems: dict[str, str] = {}
    for inbox_request in manifest.inbox:
        try:
            _read_lists(federation, job, out, manifest, inbox_request, again=inbox_request is own)
        except MistakenRequestError as error:
            if inbox_request is own and (
                inbox_request.name == job.new_inbox_name or not inbox_request.unread()
            ):
                raise
            reason = f"{error} If that request was a mistake, delete {inbox_request.path(out)}."
            problems |= dict.fromkeys(inbox_request.unread(), reason)
    if (now := (setup(), scope())) != first:
        federation.shake_hands(*now, admission, None, dispensable)
    for client in manifest.unread_lists().keys() & federation.members.keys():
        if federation.members[client].connected:
            federation.set_aside(client, problems.get(client, "it has not read its list"))


def _read_lists(
    federation: Federation,
    job: Job,
    out: Path,
    manifest: Manifest,
    inbox_request: InboxRequest,
    again: bool,
) -> None:
    """Add the samples that a request's lists name to it. All are checked before any is stored."""
    found = {}
    for client, file in (
        inbox_request.target.sample_lists if again else inbox_request.unread()
    ).items():
        member = federation.members.get(client)
        sample_list = member.handshake.listings.get(file) if member else None
        if (
            sample_list and client in inbox_request.digests
        ):  # Once it has been read, it may be deleted.
            if (
                not (sample_list.problem or share_in(file))
                and sample_list.digest != inbox_request.digests[client]
            ):
                raise MistakenRequestError(
                    f"client {quoted(client)}: {quoted(file)} is not the list that an open request "
                    "has read. For a new request, give the list another name. To honour the open "
                    "one, restore or delete the list."
                )
        elif sample_list:
            check_sample_list(client, sample_list, manifest.clients[client], job.confirmed)
            found[client] = sample_list
    for client, sample_list in found.items():
        record = manifest.clients[client]
        if manifest.form.columns or "column" in sample_list.named_by:  # Else there is one way.
            federation.reporter.say(
                f"Client {quoted(client)} found {sample_list.count:,} samples, by "
                f"{sample_list.named_by}."
            )
        for caution in sample_list.cautions:
            federation.reporter.warn(f"client {quoted(client)}: {caution}")
        if absent := set(sample_list.absent) - set(record.absent):
            record.vouched = True  # For good, or the same request would be certain next time.
            record.lost = max(record.lost - len(absent), 0)
            record.absent = sorted({*record.absent, *absent})
            federation.reporter.warn(
                f"client {quoted(client)} lacks {len(absent):,} of the listed samples, and they "
                f"are taken as deleted. Check for typing mistakes: {sample_list.doubt}"
            )
        inbox_request.removal |= Removal(
            samples={client: (*sample_list.marks, *sample_list.absent)}
        )
        inbox_request.digests = inbox_request.digests | {client: sample_list.digest}
        inbox_request.unmatched = inbox_request.unmatched | {client: len(sample_list.absent)}
        inbox_request.twins = inbox_request.twins | (
            {client: sample_list.twins} if sample_list.twins else {}
        )
    if found:
        manifest.save(out)
        inbox_request.save(out)
