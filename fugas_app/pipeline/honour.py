"""Honour a request: record it, make a new model, issue the receipt, purge, and certify.

No other code adds to the ledger, or closes an entry of it.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from clients.common.errors import InputError
from fugas_app.audit.findings import for_operator
from fugas_app.audit.receipt_text import describe, describe_purge, still_open
from fugas_app.certificate.issuing import issue_due
from fugas_app.errors import NewRequestError, RejectedError, RunError
from fugas_app.events import Reporter
from fugas_app.pipeline.choice import MethodChoice, choose_method, is_needed, is_repeat
from fugas_app.pipeline.receipt import close_request
from fugas_app.pipeline.run import Backend, Run, removal_of
from fugas_app.settings.job import Job
from fugas_app.settings.keys import Settings
from fugas_app.store.inbox import InboxRequest, read_inbox
from fugas_app.store.integrity import current_phase, receipt_path
from fugas_app.store.ledger import inbox_name_of, on_record, rounds_trained
from fugas_app.store.manifest_entries import LedgerRequest, now
from fugas_app.store.purge import erase, purgeable_in
from fugas_app.store.recovery import commit
from strategies import CERTAIN_METHODS, RETRAININGS

_SCHEDULE = ("train", "unlearn", "recover", "audit")
_INPUTS = ("removal", "before", "without")


def honour(job: Job, out: Path, reporter: Reporter, backend_for: Callable[[Run], Backend]) -> str:
    """Honour the job's request in the folder `out`, and return the closing message."""
    with on_record(out, job) as (job, inbox_name):
        while True:
            run = Run.open(out, job, reporter, inbox_name)
            try:
                request, text = _attempt(run, backend_for(run))
            except NewRequestError:
                reporter.say("A request to forget has come in. Its data is left out now.")
                continue
            is_last = not request or request.method.name in CERTAIN_METHODS
            if is_last or not (job.until_forgotten and run.removal - run.manifest.proven()):
                break
    if request and request.status == "rejected":
        raise RejectedError(text)
    return "\n".join([text, *_purge_if_due(run), *_certify(run)])


def record(job: Job, out: Path, reporter: Reporter, connect: Callable[[Run], None]) -> str:
    """Have the sites look up what the requests name, and certify those that need no attempt."""
    with on_record(out, job) as (job, inbox_name):
        run = Run.open(out, job, reporter, inbox_name)
        connect(run)
    is_busy = not run.manifest.trainings[-1].done or any(
        r.status == "pending" for r in run.manifest.ledger
    )
    return "" if is_busy else "\n".join(_certify(run))


def _attempt(run: Run, backend: Backend) -> tuple[LedgerRequest | None, str]:
    """Make one attempt, if one is needed. Returns its entry in the ledger, and what to say."""
    backend.connect()
    choice = choose_method(run)
    if not run.removal:
        raise RunError(" ".join(["no request can be honoured yet.", *still_open(run.manifest)]))
    if not is_needed(run, choice.method):
        return None, _already_done(run)
    if choice.reason:
        run.reporter.say(choice.reason)
    request, start = _entry(run, run.asked, choice), backend.first_weights()
    if request.started_over and not rounds_trained(run.out, run.manifest):
        raise InputError(
            f"{request.method.name} redoes the training, and {run.out} holds no training rounds. "
            "Name an approximate method, or train first."
        )
    if request.clean and start and start["code"] == "starting-point":
        raise InputError(f"a retraining would not remove the data. {for_operator(start)}")
    backend.prepare(request)
    request = _enter(run, request)
    outcome = backend.attempt(request)
    run.manifest.inbox = read_inbox(run.out)
    receipt = close_request(run, request, outcome, start)
    if request.status == "done":
        backend.adopt(request)
    request.scale = None
    commit(run.out, run.manifest)
    return request, describe(receipt, run.out / request.receipt_file, bool(run.manifest.app))


def _schedule(settings: Settings) -> dict[str, Any]:
    flat = settings.flat().items()
    return {k: v for k, v in flat if k.partition(".")[0] in _SCHEDULE or k == "data.augment"}


def _entry(run: Run, asked: InboxRequest | None, choice: MethodChoice) -> LedgerRequest:
    manifest, job, method = run.manifest, run.job, choice.method
    removal, number = removal_of(asked) if asked else run.removal, len(manifest.ledger) + 1
    holders, scope = manifest.holders(removal), removal - manifest.forgotten()
    if asked is run.asked and is_repeat(run):  # The manifest no longer says who held that data.
        holders, scope = {*holders, *removal.clients, *removal.samples}, removal
        holders.update(*(r.holders for r in manifest.ledger if r.removal.overlaps(removal)))
    earlier = tuple(a.number for a in manifest.attempts_at(removal)) if asked else ()
    return LedgerRequest(
        number=number,
        folder=f"request-{number}",
        target=asked.target if asked else job.target,
        removal=removal,
        method=method,
        method_reason=choice.reason,
        schedule=_schedule(job.settings),
        before=str(manifest.current),
        trainings=len(manifest.trainings),
        started_over=not manifest.settings.is_exact and method.strategy.starts_over,
        clean=method.name in RETRAININGS,
        without=tuple(sorted(job.without)) if method.name in CERTAIN_METHODS else (),
        keeps_old=job.keep_old,
        requested_at=asked.made_at if asked else now(),
        notice=asked.name if asked else None,
        reference=asked.reference if asked else job.reference,
        scope=scope,
        holders=tuple(sorted(holders)),
        earlier_attempts=earlier,
        looks=len(earlier) + 1,
    )


def _enter(run: Run, request: LedgerRequest) -> LedgerRequest:
    """Put the attempt into the ledger, unless it goes on with one that was interrupted."""
    ledger = run.manifest.ledger
    if ledger and (last := ledger[-1]).status == "pending":
        request.keeps_old |= last.keeps_old and last.removal == request.removal
        # A setting that the stored request does not know had its default then.
        same = _schedule(Settings()) | last.schedule == request.schedule
        same &= all(getattr(last, k) == getattr(request, k) for k in _INPUTS)
        if same and (request.method == last.method or request.method.same_as(last.method)):
            last.notice, last.reference = request.notice, request.reference or last.reference
            last.clean, last.keeps_old = request.clean, request.keeps_old
            last.scale = last.scale or request.scale
            run.manifest.save(run.out)
            return last
        last.status = "abandoned"
    # A rebuild settles all before it in the ledger, so those that wait go there first.
    if request.started_over or not run.asked:
        waiting = [r for r in run.due() if isinstance(r, InboxRequest) and r is not run.asked]
        _enter_covered(run, waiting, request)
    request.number, request.folder = len(ledger) + 1, f"request-{len(ledger) + 1}"
    ledger.append(request)
    run.manifest.save(run.out)
    return request


def _enter_covered(run: Run, requests: Iterable[InboxRequest], attempt: LedgerRequest) -> None:
    """Give a number to each of these requests, which another's `attempt` is to honour."""
    manifest = run.manifest
    for asked in requests:
        number = len(manifest.ledger) + 1
        entry = (
            _entry(run, asked, MethodChoice(attempt.method))
            if asked.person is None
            else LedgerRequest(
                number=number,
                folder=f"request-{number}",
                target=asked.target,
                removal=asked.removal,
                method=attempt.method,
                schedule={},
                before=str(manifest.current),
                trainings=len(manifest.trainings),
                requested_at=asked.made_at,
                notice=asked.name,
                reference=asked.reference,
            )
        )
        entry.status = "abandoned"
        manifest.ledger.append(entry)


def _certify(run: Run) -> list[str]:
    """Write the certificates that are due, also of people whom earlier work has removed."""
    manifest = run.manifest
    known = {*map(inbox_name_of, [*manifest.ledger, *manifest.open_requests()])}
    late = [asked for asked in manifest.inbox if asked.person and asked.name not in known]
    if late and not any(request.status == "pending" for request in manifest.ledger):
        _enter_covered(run, late, manifest.adopted()[-1])
        manifest.save(run.out)
    return issue_due(run.out, manifest, run.reporter.warn)


def _already_done(run: Run) -> str:
    manifest, asked, removal = run.manifest, run.asked, run.removal
    if asked and asked.name == run.job.new_inbox_name and not asked.reference:
        asked.path(run.out).unlink()
    touching = (
        r
        for r in manifest.adopted()
        if r.started_over or removal.overlaps(r.removal) or r.removal.overlaps(removal)
    )
    last = list(touching)[-1]
    text = f"That is already forgotten, with {last.method.label}."
    if removal - manifest.proven():
        text = (
            f"That is already unlearned, with {last.method.label}, though it is not shown to be "
            "gone. For a certain removal, make the request with no method."
        )
    return "\n".join([f"{text} Receipt: {receipt_path(run.out, last)}", *still_open(manifest)])


def _purge_if_due(run: Run) -> list[str]:
    """A command that was killed between its receipt and its purge is finished here too."""
    out, manifest, last = run.out, run.manifest, run.manifest.adopted()[-1]
    if not last.purges or run.job.keep_old or manifest.purge_of(last.number):
        return []
    current_phase(out, manifest).weights()  # It is the one model that will be left.
    purge = erase(out, manifest, purgeable_in(out, manifest))
    return [f"{describe_purge(purge)} Receipt: {out / purge.receipt_file}"]
