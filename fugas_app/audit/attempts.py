"""What the receipts say of earlier attempts, and which forgotten data the audit still sees."""

from contextlib import suppress
from pathlib import Path

from clients.common.errors import InputError
from clients.protocol.instructions import Removal
from fugas_app.audit.receipt_text import Receipt
from fugas_app.store.integrity import read_receipt
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest
from strategies import RETRAIN

STILL_SEEN = ("masked", "not-forgotten")
"""The verdicts that say that the data, or a trace of removing it, is in the model."""


def _readable_receipt(out: Path, request: LedgerRequest) -> Receipt | None:
    with suppress(InputError):  # `fugas verify` is what reports a damaged receipt.
        return read_receipt(out, request) if request.closed else None
    return None


def verdict_of(out: Path, request: LedgerRequest) -> str | None:
    """The verdict in a request's receipt, if it has one that can be read."""
    receipt = _readable_receipt(out, request)
    return receipt["audit"][-1]["verdict"] if receipt else None


def since_retrain(manifest: Manifest) -> list[LedgerRequest]:
    """The attempts with a receipt that came after the last adopted Retrain."""
    closed = [request for request in manifest.ledger if request.closed]
    rebuilt = [r.number for r in closed if r.status == "done" and r.method.name == RETRAIN]
    return [request for request in closed if request.number > max(rebuilt, default=0)]


def attempts_at(manifest: Manifest, removal: Removal) -> list[LedgerRequest]:
    """The attempts since the last Retrain that covered all of this data, oldest first."""
    return [r for r in since_retrain(manifest) if removal and not removal - r.removal]


def still_seen(out: Path, manifest: Manifest) -> list[LedgerRequest]:
    """The honoured requests whose data the audit saw when it last looked for it."""
    seen: dict[int, LedgerRequest] = {}
    for request in since_retrain(manifest):
        if request.status != "done" or (receipt := _readable_receipt(out, request)) is None:
            continue
        seen = {number: r for number, r in seen.items() if r.removal - request.removal}
        if receipt["audit"][-1]["verdict"] in STILL_SEEN:
            seen[request.number] = request
        for reading in receipt.get("earlier-requests", ()):
            if reading["seen"]:
                seen[reading["request"]] = manifest.ledger[reading["request"] - 1]
    return [seen[number] for number in sorted(seen)]


def attempt_list(out: Path, manifest: Manifest, request: LedgerRequest) -> list[Receipt]:
    """For a receipt: how each earlier attempt at the same request ended."""
    entries = []
    for earlier in (manifest.ledger[number - 1] for number in request.earlier_attempts):
        receipt = _readable_receipt(out, earlier)
        last = receipt["audit"][-1] if receipt else {}
        entry = {"request": earlier.number, "method": earlier.method.label}
        entries.append(
            entry | {k: last.get(k) for k in ("verdict", "tracer_z", "samples_processed")}
        )
    return entries
