"""Take a request in: find its data among the clients, and enter it in the ledger."""

from pathlib import Path
from typing import Any

from clients.common.errors import InputError, quoted
from clients.protocol.instructions import Removal, Scope
from fugas_app.audit.receipts import receipt_path
from fugas_app.errors import RunError
from fugas_app.federation.members import Federation
from fugas_app.jobs.membership import admission_of, enrol, setup_of
from fugas_app.settings.job import Job
from fugas_app.settings.keys import Settings
from fugas_app.store.ledger import check_request, method_flags, method_for
from fugas_app.store.manifest import Manifest, Request, now
from strategies import RETRAIN

_SCHEDULE = ("train", "unlearn", "recover", "audit")


def _schedule(settings: Settings) -> dict[str, Any]:
    flat = settings.flat().items()
    return {k: v for k, v in flat if k.partition(".")[0] in _SCHEDULE or k == "data.augment"}


class Intake:
    def __init__(self, federation: Federation, job: Job, out: Path, manifest: Manifest) -> None:
        self.federation, self.job, self.out, self.settings = federation, job, out, job.settings
        self.manifest = manifest
        self.method = method_for(manifest, job.target, job.method, job.settings)
        self.needs_client = self.method.strategy.needs_forgetting_clients

    def convene(self) -> Removal:
        """Shake hands, and return all that the request names, with its samples looked up."""
        manifest, federation, target = self.manifest, self.federation, self.job.target
        removal = check_request(self.out, manifest, self.settings, target, self.method)
        forgotten = manifest.forgotten()

        def convene(lists: dict[str, str]) -> Scope:
            still_open = manifest.outstanding()
            leaving = tuple(c for c in still_open.clients if c not in removal.clients)
            scope = Scope(
                request=removal - forgotten,
                excluded=forgotten | Removal(clients=leaving),
                withheld=still_open,
            )
            if scope != getattr(federation, "scope", None):
                setup = setup_of(federation, self.settings, manifest)
                gone = () if self.needs_client else removal.clients
                federation.convene(setup, scope, admission_of(self.job, manifest), lists, gone)
            return scope

        convene(target.sample_lists)
        for client in target.sample_lists:
            if client in manifest.requested().clients:
                raise InputError(f"client {quoted(client)} has left as a whole, samples and all.")
            if not federation.members[client].connected:
                raise RunError(f"client {quoted(client)} is not connected, and holds the list.")
            removal |= Removal(samples={client: federation.members[client].greeting.listed})
        convene({})
        return removal

    def check_holders(self, removal: Removal) -> None:
        """No holder of the data to forget may be passed over in silence."""
        members = self.federation.members
        away = [client for client in removal.clients if client not in members]
        away += [
            client
            for client, member in members.items()
            if not member.connected and member.profile.keep.keys() & set(removal.classes)
        ]
        if away and self.needs_client:
            # The request stands even so: from now on, no round may use this data.
            self.enter(removal)
            error = self.federation.unusable.get(away[0])
            state = f"cannot open it ({error})" if error else "is not connected"
            raise RunError(
                f"client {quoted(away[0])} holds data to forget, but {state}. If the client is "
                "gone for good, use a method that needs only the others: "
                f"{method_flags(lambda kind: not kind.needs_forgetting_clients)}."
            )
        if not any(member.profile.keep for member in members.values()):
            raise InputError("that would forget all data. Some must be retained.")
        if self.needs_client and not any(member.profile.forget for member in members.values()):
            raise InputError(
                "no client trains on that data: it is held out, or has been deleted. "
                "If the model has seen it, use one of "
                f"{method_flags(lambda kind: kind.starts_over)}."
            )

    def enter(self, removal: Removal) -> Request:
        """The ledger's entry for this request: the interrupted one, or a new one."""
        manifest = self.manifest
        assert manifest.current is not None
        number = len(manifest.ledger) + 1
        request = Request(
            number=number,
            folder=f"request-{number}",
            target=self.job.target,
            removal=removal,
            method=self.method,
            schedule=_schedule(self.settings),
            before=manifest.current,
            trainings=len(manifest.trainings),
            started_over=self.method.strategy.starts_over,
            requested_at=now(),
        )
        if manifest.ledger and (last := manifest.ledger[-1]).status == "pending":
            # A setting that the stored request does not know had its default then.
            same = _schedule(Settings()) | last.schedule == request.schedule
            same &= (last.removal, last.before) == (request.removal, request.before)
            if same and self.method.same_as(last.method):
                return last
            last.status = "abandoned"
        manifest.ledger.append(request)
        enrol(self.federation, self.job, manifest)
        manifest.save(self.out)
        return request

    def already_done(self, removal: Removal) -> str | None:
        """If there is nothing left for this request to do, the message that says so."""
        if removal - self.manifest.forgotten():
            return None
        last = next(
            r
            for r in reversed(self.manifest.ledger)
            if r.status == "done" and (r.started_over or r.removal - removal != r.removal)
        )
        # Starting over can still improve on an earlier, approximate method.
        certain = last.method.name == RETRAIN
        if (
            self.method.strategy.starts_over
            and not certain
            and not self.method.same_as(last.method)
        ):
            return None
        return (
            f"That is already forgotten, with {last.method.label}. "
            + ("" if certain else f"Only --method {RETRAIN} can improve on it. ")
            + f"Receipt: {receipt_path(self.out, last)}"
        )
