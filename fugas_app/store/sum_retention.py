"""Decide which sums a federation keeps: one set for its current model, with the server's state."""

from collections.abc import Collection
from pathlib import Path

from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.sum_files import drop_sums, phases_with_sums


def note_request(manifest: Manifest, request: LedgerRequest, undone: Collection[str]) -> None:
    """Note whose sums still hold forgotten data, as a request is about to be marked as done."""
    staying = manifest.holders(request.removal) - set(request.removal.clients)
    for client, record in manifest.clients.items():
        record.sum_carries |= client in staying
        if request.started_over or client in undone or client in request.removal.clients:
            record.sum_carries = False


def stale_sums(out: Path, manifest: Manifest) -> list[Path]:
    """The phases whose sums belong neither to the current model nor to unfinished work."""
    busy = [out / training.folder for training in manifest.trainings if not training.done]
    busy += [out / request.folder for request in manifest.ledger if request.status == "pending"]
    current = out / (manifest.current or "")
    return [
        p for p in phases_with_sums(out) if p != current and p not in busy and p.parent not in busy
    ]


def drop_stale_sums(out: Path, manifest: Manifest) -> None:
    """Delete the sums, and the server optimizer's state, of every model but the current one."""
    for phase in stale_sums(out, manifest):
        drop_sums(phase)
    for file in stale_server_states(out, manifest):
        file.unlink()


def stale_server_states(out: Path, manifest: Manifest) -> list[Path]:
    """The server optimizer's moments hold every client's updates, so none outlives its model."""
    folders = [t.folder for t in manifest.trainings if t.done and t.folder != manifest.current]
    return [file for name in folders if (file := PhaseFolder(out / name).server_state).exists()]


def carrying_sums(out: Path, manifest: Manifest) -> list[Path]:
    """The phases whose sums hold forgotten data.

    One sum follows from the model and the others, so a phase's sums can only go together.
    """
    carries = any(record.sum_carries for record in manifest.clients.values())
    return phases_with_sums(out) if carries else stale_sums(out, manifest)
