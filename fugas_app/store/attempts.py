"""What the receipts say of earlier attempts, and which forgotten data the audit still sees."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from clients.common.errors import InputError
from clients.protocol.instructions import Removal
from fugas_app.store.integrity import read_receipt
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest
from strategies import RETRAININGS

STILL_SEEN = ("masked", "not-forgotten")
"""The verdicts that say that the data, or a trace of removing it, is in the model."""


def _readable_receipt(out: Path, request: LedgerRequest) -> dict[str, Any] | None:
    with suppress(InputError):  # `fugas verify` is what reports a damaged receipt.
        return read_receipt(out, request) if request.closed else None
    return None


def verdict_of(out: Path, request: LedgerRequest) -> str | None:
    """The verdict in a request's receipt, if it has one that can be read."""
    receipt = _readable_receipt(out, request)
    return receipt["audit"][-1]["verdict"] if receipt else None


def since_retrain(manifest: Manifest) -> list[LedgerRequest]:
    """The attempts with a receipt that came after the last adopted Retrain from clean weights."""
    closed = [request for request in manifest.ledger if request.closed]
    if not manifest.settings.starts_clean:  # Retrain then keeps what the first weights knew.
        return closed
    rebuilt = [r.number for r in closed if r.status == "done" and r.method.name in RETRAININGS]
    return [request for request in closed if request.number > max(rebuilt, default=0)]


def attempts_at(manifest: Manifest, removal: Removal) -> list[LedgerRequest]:
    """The attempts since the last Retrain that covered all of this data, oldest first."""
    covering = [request for request in since_retrain(manifest) if not removal - request.removal]
    return [request for request in covering if removal.overlaps(request.unlearned)]


def still_seen(out: Path, manifest: Manifest) -> list[LedgerRequest]:
    """The honoured requests whose data the audit saw when it last looked for it."""
    seen: dict[int, LedgerRequest] = {}
    for request in since_retrain(manifest):
        if request.status != "done" or (receipt := _readable_receipt(out, request)) is None:
            continue
        # Seeing nothing is not seeing that it is gone, so an inconclusive attempt clears nothing.
        if (verdict := receipt["audit"][-1]["verdict"]) != "inconclusive":
            seen = {number: r for number, r in seen.items() if r.unlearned - request.unlearned}
        if verdict in STILL_SEEN:
            seen[request.number] = request
        for reading in receipt.get("earlier-requests", ()):
            if reading["seen"]:
                seen[reading["request"]] = manifest.ledger[reading["request"] - 1]
    return [seen[number] for number in sorted(seen)]


def methods_behind(manifest: Manifest, request: LedgerRequest) -> list[str]:
    """The names of the methods that led to a request's model: of adopted attempts, and its own."""
    earlier = [manifest.ledger[number - 1] for number in request.earlier_attempts]
    return [*(e.method.name for e in earlier if e.status == "done"), request.method.name]


def attempt_list(out: Path, manifest: Manifest, request: LedgerRequest) -> list[dict[str, Any]]:
    """For a receipt: how each earlier attempt at the same request ended."""
    entries = []
    for earlier in (manifest.ledger[number - 1] for number in request.earlier_attempts):
        receipt = _readable_receipt(out, earlier)
        last = receipt["audit"][-1] if receipt else {}
        entry = {"request": earlier.number, "method": earlier.method.label}
        entry |= {k: last.get(k) for k in ("verdict", "tracer_z", "samples_processed")}
        entries.append(entry | ({"canary_z": last["canary_z"]} if "canary_z" in last else {}))
    return entries
