"""Shake hands with a stored federation, so that every request on record binds its sites."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from clients.common.errors import quoted
from clients.protocol.instructions import Removal, Scope
from clients.protocol.inventory import share_in
from fugas_app.errors import MistakenRequestError
from fugas_app.federation.members import Federation
from fugas_app.federation.return_guard import NewRequestError, ReturnGuard, check_listing
from fugas_app.jobs.membership import admission_of, setup_of
from fugas_app.settings.job import Job
from fugas_app.store.inbox import InboxRequest
from fugas_app.store.manifest import Manifest

T = TypeVar("T")


def heeding_requests(federation: Federation, work: Callable[[], T]) -> T:
    """Run a job that can resume, and resume it whenever a request comes in."""
    while True:
        try:
            return work()
        except NewRequestError:
            federation.reporter.say("A request to forget has come in. Its data is left out now.")


def convene(
    federation: Federation,
    job: Job,
    out: Path,
    manifest: Manifest,
    scope: Callable[[], Scope],
    own: InboxRequest | None = None,
    dispensable: Collection[str] = (),
) -> None:
    """Lists are read on the way, and `scope` grows with them. `own` is this job's request."""
    federation.custody = ReturnGuard(out, manifest, job.confirmed, federation.reporter)
    setup, admission = setup_of(federation, job.settings, manifest), admission_of(job, manifest)
    lists, first = manifest.unread_lists(), scope()
    for client, file in own.target.sample_lists.items() if own else ():
        lists[client] = (*lists.get(client, ()), file)
    federation.convene(setup, first, admission, lists, dispensable)
    problems: dict[str, str] = {}
    for notice in manifest.inbox:
        try:
            _read_lists(federation, job, out, manifest, notice, again=notice is own)
        except MistakenRequestError as error:
            if notice is own and (notice.name == job.new_notice or not notice.unread()):
                raise
            reason = f"{error} If that request was a mistake, delete {notice.path(out)}."
            problems |= dict.fromkeys(notice.unread(), reason)
    if scope() != first:
        federation.convene(setup, scope(), admission, None, dispensable)
    for client in manifest.unread_lists().keys() & federation.members.keys():
        if federation.members[client].connected:
            federation.set_aside(client, problems.get(client, "it has not read its list"))


def _read_lists(
    federation: Federation,
    job: Job,
    out: Path,
    manifest: Manifest,
    notice: InboxRequest,
    again: bool,
) -> None:
    """All of a notice's lists are checked before any is noted."""
    found = {}
    for client, file in (notice.target.sample_lists if again else notice.unread()).items():
        member = federation.members.get(client)
        sample_list = member.greeting.listings.get(file) if member else None
        if sample_list and client in notice.digests:  # Once it has been read, it may be deleted.
            if (
                not (sample_list.problem or share_in(file))
                and sample_list.digest != notice.digests[client]
            ):
                raise MistakenRequestError(
                    f"client {quoted(client)}: {quoted(file)} is not the list that an open request "
                    "has read. For a new request, give the list another name. To honour the open "
                    "one, restore or delete the list."
                )
        elif sample_list:
            record = manifest.clients[client]
            new = tuple(set(sample_list.absent) - set(record.absent))
            unexplained = sample_list.model_copy(update={"absent": new})
            check_listing(client, unexplained, record.lost, job.confirmed)
            found[client] = sample_list
    for client, sample_list in found.items():
        record = manifest.clients[client]
        if absent := set(sample_list.absent) - set(record.absent):
            record.lost = max(record.lost - len(absent), 0)
            record.absent = sorted({*record.absent, *absent})
            federation.reporter.warn(
                f"client {quoted(client)} lacks {len(absent):,} of the listed samples, and they "
                f"are taken as deleted. Check for typing mistakes: {sample_list.doubt}"
            )
        notice.removal |= Removal(samples={client: (*sample_list.marks, *sample_list.absent)})
        notice.digests = notice.digests | {client: sample_list.digest}
        notice.unmatched = notice.unmatched | {client: len(sample_list.absent)}
        notice.twins = notice.twins | ({client: sample_list.twins} if sample_list.twins else {})
    if found:
        manifest.save(out)
        notice.save(out)
