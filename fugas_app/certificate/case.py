"""Gather what is on record about one request, and about what has happened to its data since."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from clients.common.errors import InputError, quoted, quoted_list
from clients.protocol.instructions import Removal
from fugas_app.audit.receipt_text import Receipt
from fugas_app.store.inbox import InboxRequest, Person
from fugas_app.store.integrity import read_receipt
from fugas_app.store.ledger import inbox_name_of
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import CERTAIN, PROVEN, RETRAINED, STILL_SEEN, LedgerRequest
from strategies import EXACT

NOTHING_FOUND = "nothing-found"


class Statement(NamedTuple):
    """A few sentences of a certificate, and a code for programs that says which they are."""

    code: str
    text: str


def written_out(time: str) -> str:
    """Write a stored time as in "3 May 2027 at 14:05 UTC"."""
    moment = datetime.fromisoformat(time).astimezone(UTC)
    return f"{moment.day} {moment:%B %Y at %H:%M} UTC"


@dataclass(frozen=True)
class Case:
    """One request, as its certificate sees it."""

    out: Path
    manifest: Manifest
    asked: LedgerRequest | InboxRequest
    """The request that the certificate is for. One in the inbox has had no attempt of its own."""
    attempt: LedgerRequest | None
    """The attempt to describe: the request's own, or another's that covered the same data."""

    @property
    def removal(self) -> Removal:
        """The data that the request names."""
        return self.asked.removal

    @cached_property
    def as_made(self) -> InboxRequest | None:
        """The request's file in the inbox, if it has one."""
        name = inbox_name_of(self.asked)
        return next((request for request in self.manifest.inbox if request.name == name), None)

    @property
    def person(self) -> Person | None:
        """The person whom the request names, if it is for one."""
        return self.as_made.person if self.as_made else None

    @property
    def made_at(self) -> str:
        """When the request was recorded. An attempt that it took over may have begun before."""
        asked = self.as_made or self.asked
        return asked.made_at if isinstance(asked, InboxRequest) else asked.requested_at

    @cached_property
    def _certainly_gone(self) -> Removal:
        """What a shared attempt has removed for certain, whatever doubts it had about the rest."""
        attempt = self.attempt
        is_shared = attempt and attempt is not self.asked and attempt.is_certain
        return attempt.proves if attempt and is_shared else Removal()

    @cached_property
    def is_person_removed(self) -> bool:
        """Whether the attempt removed its person as such, and not with their whole site."""
        people = Removal(people=self._certainly_gone.people)
        return bool(self.person and self.removal) and not self.removal - people

    @cached_property
    def receipt(self) -> Receipt | None:
        """The attempt's receipt, if it ran to its end."""
        closed = self.attempt and self.attempt.closed
        return read_receipt(self.out, self.attempt) if self.attempt and closed else None

    @property
    def verdict(self) -> str | None:
        """The verdict on this data in the attempt's model."""
        if self.attempt and self.removal and not self.removal - self._certainly_gone:
            return RETRAINED if self.attempt.clean else EXACT
        return self.receipt["audit"][-1]["verdict"] if self.receipt else None

    @property
    def adopted(self) -> bool:
        """Whether the attempt's model was put into use."""
        return bool(self.attempt and self.attempt.status == "done")

    @cached_property
    def honoured_by(self) -> LedgerRequest | None:
        """The attempt by which the model in use came to have unlearned all of this data."""
        if self.adopted:
            return self.attempt
        if isinstance(self.asked, InboxRequest) and self.asked.unread():
            return None
        found = [r for r in self.manifest.ledger if self._is_forgotten_after(r)]
        later = [r for r in found if r.number > (self.attempt.number if self.attempt else 0)]
        return next(iter(later or found[-1:]), None)

    def _is_forgotten_after(self, other: LedgerRequest) -> bool:
        if other.status != "done":
            return False
        then = self.manifest.model_copy(update={"ledger": self.manifest.ledger[: other.number]})
        touches = other.started_over or self.removal.overlaps(other.removal)
        return touches and not self.removal - then.forgotten()

    @cached_property
    def seen_elsewhere(self) -> bool:
        """Whether another reading than the attempt's verdict saw this data, and still stands."""
        number = self.attempt.number if self.attempt else 0
        for other in self.manifest.still_seen():
            is_own_verdict = other.number == number and self.verdict in STILL_SEEN
            is_outdated = other.number < number and self.verdict in PROVEN
            if self.removal.overlaps(other.unlearned) and not (is_own_verdict or is_outdated):
                return True
        return False

    @property
    def outcome(self) -> str:
        """The verdict, or "failed", "unfinished", "covered", "seen-again" or "nothing-found"."""
        if self.verdict is None:
            is_running = self.attempt and self.attempt.status == "pending"
            return "covered" if self.honoured_by and not is_running else "unfinished"
        if not self.adopted:
            return "failed"
        if self.verdict in PROVEN and self.seen_elsewhere:
            return "seen-again"
        if (person := self.person) and not person.rows:
            is_absent = person.problem or (person.is_checked and self.is_person_removed)
            return NOTHING_FOUND if is_absent else self.verdict
        return self.verdict


def _certain_for(manifest: Manifest, removal: Removal, after: int = 0) -> LedgerRequest | None:
    """The first attempt, for whichever request, that removed all of this data for certain."""
    certain = (r for r in manifest.adopted() if r.is_certain and r.number > after)
    return next((r for r in certain if removal and not removal - r.proves), None)


def _attempt_for(manifest: Manifest, request: LedgerRequest) -> LedgerRequest:
    """A request's last attempt gives way to later work that made the removal certain."""
    if not request.closed:
        covering = (r for r in manifest.adopted() if not request.removal - r.removal)
        shared = next(covering, request) if request.target.person else request
        return _certain_for(manifest, request.removal) or shared
    later = (other.notice for other in manifest.ledger[request.number :])
    if request.verdict in CERTAIN or request.notice in later:
        return request
    return _certain_for(manifest, request.removal, after=request.number) or request


def case_of(out: Path, manifest: Manifest, request: LedgerRequest) -> Case:
    """Gather the case of an entry in the ledger."""
    return Case(out, manifest, request, _attempt_for(manifest, request))


def find_case(out: Path, manifest: Manifest, name: str) -> Case:
    """Look a request up by its number, or by its id if it has had no attempt yet."""
    for request in reversed(manifest.ledger):
        if name in (str(request.number), request.notice):
            return case_of(out, manifest, request)
    entered = {request.notice for request in manifest.ledger}
    waiting = {request.name: request for request in manifest.inbox if request.name not in entered}
    if name in waiting:
        asked = waiting[name]
        done = (r for r in reversed(manifest.ledger) if r.status == "done" and r.target)
        same = next((r for r in done if r.removal == asked.removal), None)
        shared = _certain_for(manifest, asked.removal) or same
        return Case(out, manifest, asked, None if asked.unread() else shared)
    known = [*(str(request.number) for request in manifest.ledger), *waiting]
    if not known:
        raise InputError(f"{out} has had no request yet.")
    raise InputError(
        f"{out} has no request {quoted(name)}. Its requests are {quoted_list(known)}, as fugas "
        "status lists them."
    )
