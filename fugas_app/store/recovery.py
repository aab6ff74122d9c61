"""End a command's work on a federation: save, drop stale sums, and finish what a kill has left."""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from clients.common.errors import InputError
from fugas_app.store.files import DRAFT, make_private
from fugas_app.store.integrity import issue_receipts
from fugas_app.store.manifest import MANIFEST, Manifest, spare_copies
from fugas_app.store.manifest_entries import LedgerRequest
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import INITIAL, PhaseFolder
from fugas_app.store.signing import PUBLIC_KEY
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


def _follow(out: Path, saved: Manifest) -> None:
    drop_stale_sums(out, saved)  # First, since deleting works on a full disk too.
    issue_receipts(out, saved)


def commit(out: Path, manifest: Manifest) -> None:
    """Save the manifest, delete the sums that it makes stale, and issue its receipts."""
    try:
        manifest.save(out)
    except OSError:
        # If only the spare copy failed, the request counts as done, and the leaver's sum must go.
        with suppress(InputError, OSError):
            _follow(out, load_manifest(out))
        raise
    _follow(out, manifest)


def finish_interrupted(out: Path, manifest: Manifest, warn: Callable[[str], None]) -> None:
    """Finish what a killed command, a full disk or a restored backup has left half done."""
    _follow(out, manifest)
    for name in ("manifest.*", INITIAL, ".purge-*"):  # An old manifest has leavers' class counts.
        for draft in out.glob(f".{name}{DRAFT}"):
            draft.unlink()
    if manifest.superseded:
        warn(f"{out / MANIFEST} was out of date. It has been replaced by its newer spare copy.")
    spares = [out / f"manifest.{manifest.serial}.spare"] if manifest.serial else []
    if manifest.superseded or spare_copies(out) != spares:
        manifest.save(out)
    make_private(out, but=PUBLIC_KEY)
