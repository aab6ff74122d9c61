"""What the receipt of an exact head says: what was done, the verdict, and its limits."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from clients.common.errors import quoted, quoted_list
from fugas_app.audit.caveats import ON_COPIES
from fugas_app.audit.exact.verdict import Sites, doubts, verdict
from fugas_app.audit.receipt_file import Outcome
from fugas_app.settings.job import Job
from fugas_app.store.inbox import InboxRequest
from fugas_app.store.manifest import Manifest
from fugas_app.store.phase import STAGES, PhaseFolder, Row


@dataclass(frozen=True)
class Change:
    """How a request changed the sums behind the head."""

    before: Sites
    after: Sites
    resent: Collection[str]
    """The sites that sent their sums afresh."""
    samples: int
    """How many training samples the request covered."""


def _doubts(manifest: Manifest, job: Job, request: InboxRequest, change: Change) -> list[str]:
    sketches = {}
    for client in (*request.removal.clients, *request.removal.samples):
        holding, stored = manifest.clients[client].holding, change.before.get(client)
        sketches[client] = {
            *(holding.sketch if holding else ()),
            *(stored.sketch if stored else ()),
        }
    # A training may have taken a class out of a site's sums while the request was open.
    concerned = change.after if request.removal.classes else change.resent
    unchecked = [client for client in concerned if manifest.clients[client].vouched]
    return list(doubts(job.settings, change.after, sketches, unchecked))


def _account(change: Change) -> Iterator[str]:
    if left := change.before.keys() - change.after.keys():
        yield f"The sums of client {quoted_list(left)} were deleted."
    if change.resent:
        yield f"Client {quoted_list(change.resent)} sent sums afresh, and the old were deleted."
    else:
        yield "No site was asked for its sums."
    samples = sum(site.facts.samples for site in change.after.values())
    yield f"The head rests on {samples:,} samples of {len(change.after):,} clients."


def _limits(manifest: Manifest, request: InboxRequest, change: Change) -> Iterator[str]:
    oldest = min(site.sent_at for site in change.after.values())
    yield (
        f"The head is that of each site's data when it last sent its sums, at {oldest} or later. "
        "It trusts the sites to have summed what they say. Exports, backups and heads that sites "
        "were sent before are out of its reach."
    )
    if manifest.settings.model != "auto":
        yield "That the pretrained model never saw this data is the operator's word."
        if request.removal.clients and manifest.superlink:
            yield "A site that has left must delete its cache of features itself, with fugas clean."
    if any(record.pool for record in manifest.clients.values()):
        yield "The clients are shares of one data set. The others' shares are taken as given."
    if request.removal.samples:
        yield "The request covers the listed clients' samples, and no copy at another client."
    if request.removal.clients:
        yield ON_COPIES
    for client, count in (+Counter(request.unmatched)).items():
        yield (
            f"At client {quoted(client)}, {count:,} listed names matched no sample, and were taken "
            "as deleted. If they were mistyped, those samples are still in its sums."
        )
    for client, count in request.twins.items():
        yield (
            f"At client {quoted(client)}, {count:,} listed rows have the same values as rows with "
            "other ids. Those rows stay."
        )
    if change.resent:
        yield "The old sums less the new show the forgotten samples. Delete backups of the old."


def outcome_of(
    manifest: Manifest,
    job: Job,
    request: InboxRequest,
    change: Change,
    phase: PhaseFolder,
    figures: tuple[Row, Row],
) -> Outcome:
    """Gather what the receipt is to say. `figures` are of the old head and of the new."""
    before = {"verdict": "not-forgotten", "reason": "This is the head from before the request."}
    rows = [
        {"stage": "original", **figures[0], **before},
        {"stage": STAGES[0], **figures[1], **verdict(_doubts(manifest, job, request, change))},
    ]
    limits = list(_limits(manifest, request, change))
    return Outcome({STAGES[0]: phase}, rows, list(_account(change)), limits, change.samples)
