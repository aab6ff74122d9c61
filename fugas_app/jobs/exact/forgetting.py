"""`fugas forget` for an exact head: drop or renew the sums concerned, and solve again."""

from pathlib import Path

from clients.common.errors import quoted
from clients.protocol.instructions import Removal, Scope, Tally
from fugas_app.audit.exact.receipt import Change, outcome_of
from fugas_app.audit.exact.verdict import Sites, holders
from fugas_app.audit.measures import utility
from fugas_app.audit.receipt_file import write_receipt
from fugas_app.audit.receipt_text import describe, still_open
from fugas_app.errors import MistakenRequestError, RunError
from fugas_app.events import Reporter
from fugas_app.federation.members import NOT_CONNECTED, Federation
from fugas_app.jobs.connect import connect_clients, restart_on_new_request
from fugas_app.jobs.exact.adoption import one_version_only, store_head
from fugas_app.jobs.exact.rounds import ExactRounds
from fugas_app.report.publishing import publish_and_close
from fugas_app.settings.job import Job
from fugas_app.settings.methods import EXACT_METHOD
from fugas_app.store.attempts import verdict_of
from fugas_app.store.inbox import InboxRequest
from fugas_app.store.integrity import current_phase, receipt_path
from fugas_app.store.ledger import on_record, require_ready
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import STAGES, Row
from fugas_app.store.recovery import commit, finish_interrupted
from fugas_app.store.site_sums import SiteSums
from fugas_app.store.tensors import read_arrays
from strategies import EXACT
from strategies.exact.head import Head
from strategies.exact.strategy import NothingLeftError


def sites_to_ask(sites: Sites, manifest: Manifest, request: Removal) -> set[str]:
    """Return the sites that must send their sums afresh, for this request to be honoured."""
    return holders(sites, request) - set(manifest.requested().clients)


def earlier_receipt(out: Path, manifest: Manifest, removal: Removal) -> Path | None:
    """Return the last receipt for this data, if all of it is forgotten, and exactly so."""
    if removal - manifest.forgotten():
        return None
    done = [request for request in manifest.ledger if request.status == "done"]
    exact = [request for request in done if verdict_of(out, request) == EXACT]
    left = removal
    for request in reversed(exact):
        if not (left := left - request.removal):
            return receipt_path(out, request)
    return None


def _connect(
    federation: Federation, job: Job, out: Path, manifest: Manifest, own: InboxRequest, sites: Sites
) -> set[str]:
    """Shake hands, and return the sites that are concerned. Every one of them must be there."""
    named = own.removal | Removal(samples=dict.fromkeys(own.target.sample_lists, ()))
    due = sites_to_ask(sites, manifest, named)
    others = manifest.clients.keys() - due
    connect_clients(
        federation, job, out, manifest, lambda: Scope(excluded=manifest.requested()), own, others
    )
    if own.unread() or not earlier_receipt(out, manifest, own.removal):
        for client in sorted(due):
            if client not in federation.members or not federation.members[client].connected:
                reason = federation.unusable.get(client, NOT_CONNECTED).rstrip(".")
                raise RunError(
                    f"client {quoted(client)} must send its sums afresh, but {reason}. If it is "
                    "gone for good, forget it first, with --client."
                )
    return due


def _covered(before: Sites, removal: Removal, after: Sites) -> int:
    """Count the training samples that left the sums. A site may have gained others meanwhile."""
    total = 0
    for client, site in before.items():
        now = after[client].facts.counts if client in after else {}
        if client in removal.clients or client in removal.samples:
            total += sum(max(n - now.get(name, 0), 0) for name, n in site.facts.counts.items())
        else:
            total += sum(site.facts.counts.get(name, 0) for name in removal.classes)
    return total


def _enter(out: Path, manifest: Manifest, own: InboxRequest, due: set[str]) -> LedgerRequest:
    """Put the request into the ledger, in the place of its own attempt if that was cut short."""
    if manifest.ledger and (last := manifest.ledger[-1]).status == "pending":
        if last.notice == own.name:
            manifest.ledger.pop()
        else:
            last.status = "abandoned"
    number = len(manifest.ledger) + 1
    request = LedgerRequest(
        number=number,
        folder=f"request-{number}",
        target=own.target,
        removal=own.removal,
        method=EXACT_METHOD,
        schedule={},
        before=str(manifest.current),
        trainings=len(manifest.trainings),
        requested_at=own.made_at,
        notice=own.name,
        reference=own.reference,
        holders=tuple(sorted({*due, *own.removal.clients})),
    )
    manifest.ledger.append(request)
    manifest.save(out)
    return request


def _utilities(*measured: dict[str, Tally]) -> list[Row]:
    """Figures compare only over the clients that answered every time."""
    common = set.intersection(*map(set, measured))
    return [dict(utility(tallies[client] for client in sorted(common))) for tallies in measured]


def _honour(
    federation: Federation | None, job: Job, out: Path, name: str | None, reporter: Reporter
) -> str:
    manifest = load_manifest(out, "federation")
    require_ready(out, manifest)
    finish_interrupted(out, manifest, reporter.warn)
    own = next(entry for entry in manifest.inbox if entry.name == name)
    sums = SiteSums.of(out, manifest)
    before, due = dict(sums.entries), set[str]()
    if federation:
        due = _connect(federation, job, out, manifest, own, before)
    if receipt_file := earlier_receipt(out, manifest, own.removal):
        if own.name == job.new_inbox_name and not own.reference:
            own.path(out).unlink()
        done = f"That is already forgotten, exactly. Receipt: {receipt_file}"
        return "\n".join([done, *still_open(manifest)])
    rounds = ExactRounds(job.settings, Scope(excluded=manifest.requested()), sums)
    try:
        solution = rounds.collect(federation, due, due) if federation else rounds.solve_alone()
    except NothingLeftError as error:
        raise MistakenRequestError(str(error)) from None
    old_tallies = {}
    if federation:
        solution.tallies = rounds.measure(federation, solution.head)
        old_tallies = rounds.measure(
            federation, Head(*read_arrays(current_phase(out, manifest).model))
        )
    change = Change(before, sums.entries, due, _covered(before, own.removal, sums.entries))
    request = _enter(out, manifest, own, due)
    phase = store_head(out, manifest, f"{request.folder}/{STAGES[0]}", solution, sums)
    old, new = _utilities(old_tallies, solution.tallies)
    new |= {"seconds": solution.seconds, "rounds": solution.rounds}
    new |= {"samples_processed": solution.samples, "bytes_sent": solution.bytes_sent}
    receipt = write_receipt(
        out, manifest, request, outcome_of(manifest, job, own, change, phase, (old, new))
    )
    for record in manifest.clients.values():
        record.sum_carries = False
    commit(out, manifest)
    return describe(receipt, out / request.receipt_file)


def forget(federation: Federation | None, job: Job, out: Path, reporter: Reporter) -> str:
    """Record the job's request, honour it with a receipt, and return the closing message.

    A request for whole clients comes with no `federation`, since it needs no node.
    """
    with on_record(out, job) as (job, name), one_version_only(out):
        if federation:
            text = restart_on_new_request(
                federation, lambda: _honour(federation, job, out, name, reporter)
            )
        else:
            text = _honour(None, job, out, name, reporter)
    publish_and_close(out, job, reporter.warn)
    return text
