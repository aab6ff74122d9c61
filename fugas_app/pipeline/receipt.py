"""Draw a request's verdict, adopt or reject its model, and write the receipt that says so."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from clients.protocol.instructions import EVERY_SITE, Removal
from fugas_app.audit.doubts import EXACTLY, doubts_about, unless_doubted
from fugas_app.audit.findings import Finding, finding, for_operator
from fugas_app.audit.receipt_text import Receipt, still_open, summary_of
from fugas_app.audit.verdict import Verdict
from fugas_app.audit.verification import history_of
from fugas_app.pipeline.run import Outcome, Run
from fugas_app.store.export import whole_model
from fugas_app.store.files import sha256_of, to_json, write_whole
from fugas_app.store.integrity import checked, draft_receipt_path
from fugas_app.store.manifest import FORMAT_VERSION, Manifest, library_versions
from fugas_app.store.manifest_entries import (
    DAMAGED,
    PROVEN,
    RETRAINED,
    STILL_SEEN,
    LedgerRequest,
    now,
)
from fugas_app.store.phase import FROZEN, STAGES, PhaseFolder
from fugas_app.store.recovery import note_request
from strategies import CERTAIN_METHODS, EXACT

_RETRAINED = Verdict(RETRAINED, "The model was trained anew, and no round used this data.")


def _verdict(request: LedgerRequest, outcome: Outcome, doubts: list[Finding]) -> Verdict:
    """A certain method's verdict follows from its history, and any other's from the audit."""
    if diverged := [s for phase in outcome.stages.values() if (s := phase.summary()).diverged]:
        return Verdict(DAMAGED, f"It diverged after round {diverged[0].rounds}.")
    if request.method.name in CERTAIN_METHODS:
        certain = EXACTLY if request.method.name == EXACT else _RETRAINED
        return outcome.trace or unless_doubted(certain, doubts)
    last = outcome.rows[-1]
    return outcome.harm or Verdict(last["verdict"], last["reason"], last["rests_on"])


def _also_proven(run: Run, request: LedgerRequest, outcome: Outcome) -> Removal:
    """A retraining leaves out all that was ever requested, unless there is cause for doubt."""
    manifest = run.manifest

    def is_sound(removal: Removal) -> bool:
        sites = {EVERY_SITE, *(doubt.get("client") for doubt in outcome.doubts)}
        if outcome.doubts and (
            removal != Removal(people=removal.people) or sites & {*removal.people} or None in sites
        ):
            return False
        return not any(doubts_about(manifest, removal, request.unlearned, outcome.sketches))

    named = [other.removal for other in manifest.ledger[: request.number]]
    if not request.clean:  # An exact head has renewed only the sums that its request concerns.
        named = [removal for removal in named if not removal - request.removal]
    everything = Removal.union(named)
    return everything if is_sound(everything) else Removal.union(filter(is_sound, named))


def _common_findings(run: Run, request: LedgerRequest, outcome: Outcome) -> Iterator[Finding]:
    manifest, rounds = run.manifest, [r for phase in outcome.stages.values() for r in phase.rows()]
    if outcome.harm:
        yield finding("utility-fell", reason=outcome.harm.reason)
    if not outcome.is_measured:
        yield finding("utility-unknown")
    left = manifest.requested().clients
    if vouched := [c for c, record in manifest.clients.items() if record.vouched and c not in left]:
        yield finding("vouched", clients=vouched)
    if request.without:
        yield finding("without", clients=request.without)
    if away := {client for row in rounds for client in row.get("missing", ())}:
        yield finding("missed-rounds", clients=away)
    covered = (
        {r.notice for r in manifest.ledger}
        if request.started_over or not request.target
        else {request.notice}
    )
    for asked in (asked for asked in manifest.inbox if asked.name in covered):
        for code, counts in (("unmatched", asked.unmatched), ("twins", asked.twins)):
            for client, count in (+Counter(counts)).items():
                yield finding(code, clients=[client], count=count, notice=asked.name)
    if request.removal.clients or request.removal.samples or request.removal.people:
        yield finding("copies")
    if not (request.started_over or request.method.name == EXACT):
        yield finding("subtraction")
    for reading in outcome.earlier:
        if reading["seen"] is not False:
            code = "earlier-seen" if reading["seen"] else "earlier-unread"
            yield finding(code, request=reading["request"])


def _adopt(run: Run, request: LedgerRequest, outcome: Outcome, folder: str, is_clean: bool) -> None:
    manifest, request.harmed = run.manifest, bool(outcome.harm)
    if request.verdict in PROVEN:
        if not manifest.passes_over_unproven(request):
            request.proves = request.removal if request.clean else request.unlearned
        # Beside a model that was harmed, another poor one would look sound.
        harmed = any(earlier.harmed for earlier in manifest.ledger[manifest.purged :])
        is_sound = outcome.is_measured and not harmed
        request.purges = is_sound and not request.keeps_old
    if (
        request.clean or (request.method.name == EXACT and not request.target and is_clean)
    ) and not outcome.trace:
        request.proves |= _also_proven(run, request, outcome)
    request.sees = tuple(reading["request"] for reading in outcome.earlier if reading["seen"])
    request.sees += (request.number,) if request.verdict in STILL_SEEN else ()
    note_request(manifest, request, outcome.stages[STAGES[0]].summary().undone)
    request.status, manifest.current = "done", folder
    gone = manifest.forgotten().classes
    for record in manifest.clients.values():
        record.classes = {name: n for name, n in record.classes.items() if name not in gone}
        record.former_classes = [name for name in record.former_classes if name not in gone]


def _chain(manifest: Manifest, request: LedgerRequest) -> dict[str, Any]:
    closed = (r for r in reversed(manifest.ledger[: request.number - 1]) if r.closed)
    noted = {"number", "last_request", "finished_at", "receipt_sha256"}
    return {
        "previous-receipt-sha256": next((earlier.receipt_sha256 for earlier in closed), None),
        "earlier-purges": [p.model_dump(include=noted) for p in manifest.purges if p.closed],
        "earlier-attempts": [
            {"request": attempt.number, "method": attempt.method.label, "verdict": attempt.verdict}
            for attempt in (manifest.ledger[number - 1] for number in request.earlier_attempts)
        ],
    }


def close_request(
    run: Run, request: LedgerRequest, outcome: Outcome, start: Finding | None
) -> Receipt:
    """Adopt the new model unless it is damaged, and write the draft receipt.

    Neither counts until the caller has saved the manifest. `start` is what the model began from.
    """
    out, manifest, settled = run.out, run.manifest, {r.number for r in run.manifest.settled()}
    doubts = [*doubts_about(manifest, request.removal, request.unlearned, outcome.sketches)]
    doubts += outcome.doubts
    findings = [*outcome.findings, *_common_findings(run, request, outcome)]
    findings = [found for found in findings if found not in doubts]
    if start:
        (doubts if start["code"] == "starting-point" else findings).insert(0, start)
    if request.method.name not in CERTAIN_METHODS:
        findings = [finding("evidence-only"), *outcome.blind_spots, *findings]
    verdict = _verdict(request, outcome, doubts)
    outcome.rows[-1] |= verdict.row()
    last, request.verdict = f"{request.folder}/{outcome.rows[-1]['stage']}", verdict.word
    if verdict.word == DAMAGED:
        request.status = "rejected"
    else:
        _adopt(run, request, outcome, last, start not in doubts)
    whole = whole_model(PhaseFolder(out / last).model, manifest.start_file(out, FROZEN, request))
    receipt = {
        "format-version": FORMAT_VERSION,
        "request": request.number,
        "verdict": verdict.word,
        "summary": summary_of(verdict.word, outcome.harm.reason if outcome.harm else None),
        "status": request.status,
        "reference": request.reference,
        "requested-at": request.requested_at,
        "finished-at": now(),
        "removal-sha256": request.removal_digest,
        "forgotten": {
            "clients": request.removal.clients,
            "classes": request.removal.classes,
            "samples": {client: len(marks) for client, marks in request.removal.samples.items()},
            "people": sum(map(len, request.removal.people.values())),
            "training-samples": outcome.samples,
        },
        "also-settles": sorted({r.number for r in manifest.settled()} - settled - {request.number}),
        "still-open": still_open(manifest, without=request),
        "method": request.method.model_dump(),
        "account": [*filter(None, [request.method_reason]), *outcome.account],
        "history": history_of(out, manifest, request, outcome.stages) if request.clean else None,
        "schedule": request.schedule,
        **{
            key: {
                "folder": name,
                "sha256": sha256_of(checked(out, manifest, PhaseFolder(out / name).model)),
            }
            for key, name in {"model-before": request.before, "model-after": last}.items()
        },
        "export-sha256": hashlib.sha256(whole).hexdigest(),
        "purges-old-models": request.purges,
        "unshielded": [
            {"stage": stage, "round": row["round"], "client": client, "reason": reason}
            for stage, phase in outcome.stages.items()
            for row in phase.rows()
            for client, reason in row.get("missing", {}).items()
        ],
        "audit": outcome.rows,
        "earlier-requests": outcome.earlier,
        "findings": [*doubts, *findings],
        "limits": list(map(for_operator, [*doubts, *findings])),
        **_chain(manifest, request),
        "versions": library_versions(),
    }
    write_whole(draft_receipt_path(out, request), to_json(receipt, indent=1))
    request.receipt_sha256 = sha256_of(draft_receipt_path(out, request))
    return receipt
