"""Adopt or reject a request's model, and write the receipt that says so, for any kind of run."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fugas_app.audit.receipt_text import Receipt, still_open, summary_of
from fugas_app.store.attempts import attempt_list
from fugas_app.store.export import whole_model
from fugas_app.store.files import digest_of, sha256_of, to_json, write_whole
from fugas_app.store.integrity import checked, draft_receipt_path
from fugas_app.store.manifest import FORMAT_VERSION, Manifest, library_versions
from fugas_app.store.manifest_entries import LedgerRequest, now
from fugas_app.store.phase import FROZEN, STAGES, PhaseFolder, Row
from fugas_app.store.sum_retention import note_request


@dataclass(frozen=True)
class Outcome:
    """What was done for a request, and what the audit found."""

    stages: Mapping[str, PhaseFolder]
    rows: list[Row]
    """The audit of the original and of each stage, with its `stage`, `verdict` and `reason`."""
    account: list[str]
    """Sentences on what was done."""
    limits: list[str]
    """Sentences on what the verdict does not show."""
    samples: int
    """How many training samples the request covered."""
    earlier: Sequence[Row] = ()
    """The readings of earlier requests' data in the new model."""


def ledger_digest(request: LedgerRequest) -> str:
    """Hash what a request removes. This ties a receipt to samples that it does not name."""
    return digest_of(request.removal.model_dump(mode="json"))


def _adopt(out: Path, manifest: Manifest, request: LedgerRequest, folder: str) -> None:
    note_request(manifest, request, PhaseFolder(out / request.folder / STAGES[0]).summary().undone)
    request.status, manifest.current = "done", folder
    gone = manifest.forgotten().classes
    for record in manifest.clients.values():
        record.classes = {name: n for name, n in record.classes.items() if name not in gone}
        record.former_classes = [name for name in record.former_classes if name not in gone]


def write_receipt(
    out: Path, manifest: Manifest, request: LedgerRequest, outcome: Outcome
) -> Receipt:
    """Adopt the last stage's model unless it is damaged, and write the draft receipt.

    Neither counts until the caller has saved the manifest.
    """
    rows = outcome.rows
    last = f"{request.folder}/{rows[-1]['stage']}"
    settled = manifest.settled()
    previous = next((r.receipt_sha256 for r in reversed(manifest.ledger) if r.closed), None)
    if rows[-1]["verdict"] == "damaged":
        request.status = "rejected"
    else:
        _adopt(out, manifest, request, last)
    models = {"model-before": request.before, "model-after": last}
    receipt = {
        "format-version": FORMAT_VERSION,
        "request": request.number,
        "verdict": rows[-1]["verdict"],
        "summary": summary_of(request.status, rows[-1]["verdict"]),
        "status": request.status,
        "reference": request.reference,
        "requested-at": request.requested_at,
        "finished-at": now(),
        "previous-receipt-sha256": previous,
        "earlier-purges": [
            purge.model_dump(include={"number", "last_request", "finished_at", "receipt_sha256"})
            for purge in manifest.purges
            if purge.closed
        ],
        "removal-sha256": ledger_digest(request),
        "forgotten": {
            "clients": request.removal.clients,
            "classes": request.removal.classes,
            "samples": {client: len(marks) for client, marks in request.removal.samples.items()},
            "training-samples": outcome.samples,
        },
        "also-settles": [r.number for r in manifest.settled() if r not in [*settled, request]],
        "still-open": still_open(manifest, without=request),
        "method": request.method.model_dump(),
        "account": outcome.account,
        "schedule": request.schedule,
        **{
            key: {
                "folder": name,
                "sha256": sha256_of(checked(out, manifest, PhaseFolder(out / name).model)),
            }
            for key, name in models.items()
        },
        "export-sha256": hashlib.sha256(
            whole_model(PhaseFolder(out / last).model, manifest.start_file(out, FROZEN, request))
        ).hexdigest(),
        "unshielded": [
            {"stage": stage, "round": row["round"], "client": client, "reason": reason}
            for stage, phase in outcome.stages.items()
            for row in phase.rows()
            for client, reason in row.get("missing", {}).items()
        ],
        "earlier-attempts": attempt_list(out, manifest, request),
        "audit": rows,
        "earlier-requests": outcome.earlier,
        "limits": outcome.limits,
        "versions": library_versions(),
    }
    write_whole(draft_receipt_path(out, request), to_json(receipt, indent=1))
    request.receipt_sha256 = sha256_of(draft_receipt_path(out, request))
    return receipt
