"""What the pipeline works on, and what it needs of each kind of run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from clients.protocol.instructions import Removal
from fugas_app.audit.findings import Finding
from fugas_app.audit.verdict import Verdict
from fugas_app.events import Reporter
from fugas_app.settings.job import Job
from fugas_app.store.inbox import InboxRequest
from fugas_app.store.integrity import require_up_to_date
from fugas_app.store.ledger import require_ready
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder, Row
from fugas_app.store.recovery import finish_interrupted


@dataclass(frozen=True)
class Run:
    """A federation's folder, with the request that a command is to honour in it."""

    out: Path
    manifest: Manifest
    job: Job
    reporter: Reporter
    asked: InboxRequest | None
    """The job's request. With none, the job honours all that are open."""
    away: set[str] = field(default_factory=set)
    """The sites whose requests must wait, while the others' are honoured."""

    @classmethod
    def open(cls, out: Path, job: Job, reporter: Reporter, inbox_name: str | None) -> "Run":
        """Read a folder that the caller has locked, and finish what a killed command left."""
        manifest = load_manifest(out, "federation")
        (require_up_to_date if job.record_only else require_ready)(out, manifest)
        finish_interrupted(out, manifest, reporter.warn)
        if job.settings.public_weights:
            manifest.vouch_for_first_weights()
        asked = next((entry for entry in manifest.inbox if entry.name == inbox_name), None)
        return cls(out, manifest, job, reporter, asked)

    def due(self) -> list[LedgerRequest | InboxRequest]:
        """List the open requests that can be honoured now."""
        manifest, without = self.manifest, set(self.job.without)
        return [
            request
            for request in manifest.open_requests()
            if (request.removal or (isinstance(request, InboxRequest) and request.unread()))
            and not (isinstance(request, InboxRequest) and request.unread().keys() - without)
            and not (self.away and self.away & manifest.holders(request.removal))
        ]

    @property
    def removal(self) -> Removal:
        """All that the job is about. It grows as the sites read their lists of samples."""
        if self.asked:
            return removal_of(self.asked) if self.job.without else self.asked.removal
        return Removal.union(map(removal_of, self.due())) or self.manifest.requested()


def removal_of(request: LedgerRequest | InboxRequest) -> Removal:
    """Return what a request covers. Like a person, a list that is unread goes by its request."""
    if isinstance(request, InboxRequest) and (unread := request.unread()):
        return request.removal | Removal(people=dict.fromkeys(unread, (request.name,)))
    return request.removal


@dataclass
class Outcome:
    """A new model, and what was measured of it. The pipeline draws the final verdict."""

    stages: Mapping[str, PhaseFolder]
    """The last one holds the model."""
    rows: list[Row]
    """The audit of the old model and of each stage, with its `stage`."""
    samples: int
    """How many training samples the request covered."""
    account: list[str] = field(default_factory=list)
    """Sentences on what was done."""
    findings: list[Finding] = field(default_factory=list)
    blind_spots: list[Finding] = field(default_factory=list)
    """What the audit could not see. A certain verdict does not rest on the audit, and has none."""
    doubts: list[Finding] = field(default_factory=list)
    """Causes to doubt a certain verdict, beside those that the manifest shows."""
    harm: Verdict | None = None
    """Set if utility has fallen past the audit's limit."""
    is_measured: bool = True
    """Whether utility was measured before and after."""
    trace: Verdict | None = None
    """Set if a trace that was planted in the data is clearly in the model."""
    earlier: list[Row] = field(default_factory=list)
    """The readings of earlier requests' data in the new model."""
    sketches: Mapping[str, Collection[str]] | None = None
    """By client, the sketch of the data behind the new model, if it is not the manifest's."""


class Backend(Protocol):
    """One kind of run: the built-in loop, an exact head, or a user's own app."""

    def connect(self) -> None:
        """Reach the sites, and have them read the request's lists of samples."""

    def first_weights(self) -> Finding | None:
        """Say what the model began from, or return None if it was drawn from the seed."""

    def prepare(self, request: LedgerRequest) -> None:
        """Refuse an attempt that cannot be made now, and fill in what only the sites can tell."""

    def attempt(self, request: LedgerRequest) -> Outcome:
        """Make and measure the new model, from where an interrupted attempt stopped."""

    def adopt(self, request: LedgerRequest) -> None:
        """Bring the unsaved manifest in line with the model that has just been adopted."""
