"""Take a request in: find its data among the clients, and enter it in the ledger."""

from pathlib import Path
from typing import Any

from clients.common.errors import InputError, quoted
from clients.protocol.instructions import Removal, Scope
from fugas_app.errors import MistakenRequestError, RunError
from fugas_app.federation.members import NOT_CONNECTED, Federation
from fugas_app.jobs.connect import connect_clients
from fugas_app.jobs.membership import record_clients
from fugas_app.jobs.method_choice import MOST_ATTEMPTS, choose_method, is_repeat
from fugas_app.settings.job import Job, RequestSpec
from fugas_app.settings.keys import Settings
from fugas_app.store.attempts import attempts_at, verdict_of
from fugas_app.store.inbox import InboxRequest
from fugas_app.store.integrity import receipt_path
from fugas_app.store.ledger import method_flags, method_for
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest, now
from fugas_app.store.phase import STAGES, PhaseFolder
from strategies import RETRAIN, RETRAININGS

_SCHEDULE = ("train", "unlearn", "recover", "audit")


def _schedule(settings: Settings) -> dict[str, Any]:
    flat = settings.flat().items()
    return {k: v for k, v in flat if k.partition(".")[0] in _SCHEDULE or k == "data.augment"}


class RequestIntake:
    """The steps of a request that come before any unlearning."""

    def __init__(
        self,
        federation: Federation,
        job: Job,
        out: Path,
        manifest: Manifest,
        inbox_request: InboxRequest | None,
    ) -> None:
        """Without an `inbox_request`, the job is a rebuild that leaves out all requested data."""
        self.federation, self.job, self.out, self.settings = federation, job, out, job.settings
        self.manifest, self.inbox_request = manifest, inbox_request
        self.method = method_for(manifest, job.target, job.method, job.settings)
        self.reason: str | None = None

    @property
    def needs_client(self) -> bool:
        """Whether the method needs the clients that hold the data to forget."""
        return self.method.strategy.needs_forgetting_clients

    def _removal(self) -> Removal:
        return self.inbox_request.removal if self.inbox_request else self.manifest.requested()

    def is_repeat(self) -> bool:
        """Whether the data has been unlearned before, and that did not satisfy the audit."""
        return is_repeat(self.out, self.manifest, self.job, self._removal())

    def _scope(self) -> Scope:
        forgotten, still_open = self.manifest.forgotten(), self.manifest.outstanding()
        request = self._removal() - forgotten
        if self.is_repeat():  # The audit has to look at that data once more.
            request, forgotten = self._removal(), forgotten - self._removal()
        leaving = tuple(c for c in still_open.clients if c not in request.clients)
        return Scope(
            request=request, excluded=forgotten | Removal(clients=leaving), withheld=still_open
        )

    def connect(self) -> Removal:
        """Shake hands, and return all that the request names, with its samples looked up."""
        federation, inbox_request = self.federation, self.inbox_request
        gone = () if self.needs_client else self._removal().clients
        connect_clients(
            federation, self.job, self.out, self.manifest, self._scope, inbox_request, gone
        )
        if inbox_request and inbox_request.unread():
            client = next(iter(inbox_request.unread()))
            reason = federation.unusable.get(client, NOT_CONNECTED).rstrip(".")
            raise RunError(f"client {quoted(client)} has not read its list: {reason}.")
        if not self._removal():
            raise RunError("no site has read its list of samples to forget yet.")
        self.method, self.reason = choose_method(self.out, self.manifest, self.job, self._removal())
        return self._removal()

    def check_holders(self, removal: Removal) -> None:
        """Refuse the request if its method needs a client that holds the data and is away."""
        members = self.federation.members
        away = [client for client in removal.clients if client not in members]
        away += [
            client
            for client, member in members.items()
            if not member.connected and member.profile.keep.keys() & set(removal.classes)
        ]
        if away and self.needs_client:
            self.enter(removal)
            error = self.federation.unusable.get(away[0])
            state = f"cannot open it ({error})" if error else "is not connected"
            raise RunError(
                f"client {quoted(away[0])} holds data to forget, but {state}. If the client is "
                "gone for good, use a method that needs only the others: "
                f"{method_flags(lambda kind: not kind.needs_forgetting_clients)}."
            )
        if not any(member.profile.keep or not member.connected for member in members.values()):
            raise MistakenRequestError("that would forget all data. Some must be retained.")
        if self.needs_client and not any(member.profile.forget for member in members.values()):
            raise InputError(
                "no client trains on that data: it is held out, or has been deleted. "
                "If the model has seen it, use one of "
                f"{method_flags(lambda kind: not kind.needs_forgetting_clients)}."
            )

    def _entry(
        self, target: RequestSpec, removal: Removal, inbox_request: InboxRequest | None
    ) -> LedgerRequest:
        manifest, number = self.manifest, len(self.manifest.ledger) + 1
        assert manifest.current is not None
        earlier = attempts_at(manifest, removal) if target else []
        scope = self.federation.scope.request if target is self.job.target else None
        holders = manifest.holders(removal)
        if scope and self.is_repeat():  # The manifest no longer says who held forgotten data.
            holders |= {*scope.clients, *scope.samples}
            holders.update(*(r.holders for r in manifest.ledger if r.removal.overlaps(scope)))
        return LedgerRequest(
            number=number,
            folder=f"request-{number}",
            target=target,
            removal=removal,
            method=self.method,
            schedule=_schedule(self.settings),
            before=manifest.current,
            trainings=len(manifest.trainings),
            started_over=self.method.strategy.starts_over,
            requested_at=inbox_request.made_at if inbox_request else now(),
            notice=inbox_request.name if inbox_request else None,
            reference=inbox_request.reference if inbox_request else self.job.reference,
            method_reason=self.reason,
            scope=scope,
            holders=tuple(sorted(holders)),
            earlier_attempts=tuple(attempt.number for attempt in earlier),
            looks=max(len(earlier) + 1, MOST_ATTEMPTS if self.job.until_forgotten else 1),
        )

    def enter(self, removal: Removal) -> LedgerRequest:
        """Return the ledger's entry for this request: the interrupted one, or a new one."""
        manifest, target = self.manifest, self.job.target
        request = self._entry(target, removal, self.inbox_request)
        if manifest.ledger and (last := manifest.ledger[-1]).status == "pending":
            # A setting that the stored request does not know had its default then.
            same = _schedule(Settings()) | last.schedule == request.schedule
            same &= (last.removal, last.before) == (request.removal, request.before)
            if same and self.method.same_as(last.method):
                last.notice = request.notice
                last.reference = request.reference or last.reference
                return last
            last.status = "abandoned"
        for other in manifest.open_requests() if request.started_over else ():
            # A rebuild settles all before it in the ledger, so those that wait go there first.
            if (
                isinstance(other, InboxRequest)
                and other is not self.inbox_request
                and not other.unread()
            ):
                manifest.ledger.append(self._entry(other.target, other.removal, other))
                manifest.ledger[-1].status = "abandoned"
        manifest.ledger.append(request := self._entry(target, removal, self.inbox_request))
        record_clients(self.federation, self.job, manifest)
        manifest.save(self.out)
        return request

    def already_done(self, removal: Removal) -> str | None:
        """Return a message that says so if this request has nothing left to do, or else None."""
        if removal - self.manifest.forgotten() or self.is_repeat():
            return None
        last = next(
            r
            for r in reversed(self.manifest.ledger)
            if r.status == "done" and (r.started_over or r.removal.overlaps(removal))
        )
        # Starting over can improve on an approximate method, and on a rebuild that went badly.
        certain = last.method.name in RETRAININGS
        phases = (PhaseFolder(self.out / last.folder / stage) for stage in STAGES)
        gaps = any(row.get("missing") for phase in phases for row in phase.rows())
        repeats = self.method.same_as(last.method) or (
            certain and self.method.name not in RETRAININGS
        )
        if self.method.strategy.starts_over and (gaps or not repeats):
            return None
        vouched = verdict_of(self.out, last) == "forgotten"
        vouched |= certain and self.manifest.settings.starts_clean
        deed = f"forgotten, with {last.method.label}"
        if not vouched:
            deed = f"unlearned, with {last.method.label}, though the audit could not vouch for it"
        return (
            f"That is already {deed}. "
            + ("" if certain else f"Only --method {RETRAIN} can improve on it. ")
            + f"Receipt: {receipt_path(self.out, last)}"
        )
