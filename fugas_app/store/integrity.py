"""Check a federation's files against what its manifest recorded."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clients.common.errors import InputError
from fugas_app.store.files import make_folder, read_stored, require_hash, sha256_of
from fugas_app.store.manifest import MANIFEST, Manifest
from fugas_app.store.manifest_entries import LedgerRequest, PurgeRecord
from fugas_app.store.migration import upgraded_receipt
from fugas_app.store.phase import INITIAL, PhaseFolder


def checked(out: Path, manifest: Manifest, file: Path) -> Path:
    """Return `file` after checking it against its recorded hash. If it has none, record one."""
    name = file.relative_to(out).as_posix()
    if name in manifest.hashes:
        require_hash(file, manifest.hashes[name])
    else:
        manifest.hashes[name] = read_stored(file, sha256_of)
    return file


def current_phase(out: Path, manifest: Manifest) -> PhaseFolder:
    """Return the folder of the federation's current model, after checking that model's hash."""
    if manifest.current is None:
        raise InputError(f"the training in {out} is unfinished. Give fugas train again.")
    current = PhaseFolder(out / manifest.current)
    checked(out, manifest, current.model)
    return current


def draft_receipt_path(out: Path, entry: LedgerRequest | PurgeRecord) -> Path:
    """Return the file in which a receipt waits until the saved manifest agrees with it."""
    if isinstance(entry, PurgeRecord):
        return out / f".purge-{entry.number}.json"
    return out / entry.folder / ".receipt.json"


def receipt_path(out: Path, entry: LedgerRequest | PurgeRecord) -> Path:
    """Return the file that holds a request's or a purge's receipt: the issued one, or its draft."""
    draft, issued = draft_receipt_path(out, entry), out / entry.receipt_file
    return draft if draft.exists() and not issued.exists() else issued


def issue_receipts(out: Path, manifest: Manifest) -> None:
    """Move the drafts of closed requests and purges to `receipts/`, and delete all other drafts."""
    entries: list[LedgerRequest | PurgeRecord] = [*manifest.ledger, *manifest.purges]
    for entry in entries:
        if not entry.closed:  # Format 1 wrote the receipt first, and could be killed after it.
            (out / entry.receipt_file).unlink(missing_ok=True)
        elif receipt_path(out, entry) == draft_receipt_path(out, entry):
            make_folder((out / entry.receipt_file).parent)
            draft_receipt_path(out, entry).rename(out / entry.receipt_file)
        draft_receipt_path(out, entry).unlink(missing_ok=True)


def unknown_entries(out: Path, manifest: Manifest) -> Iterator[Path]:
    """List the folders and receipts of requests, trainings and purges that the manifest lacks."""
    known = {request.folder for request in manifest.ledger}
    known |= {training.folder for training in manifest.trainings}
    known |= {Path(purge.receipt_file).stem for purge in manifest.purges}
    for path in sorted([*out.iterdir(), *out.glob("receipts/*.json")]):
        name = path.name.removesuffix(".json")
        if re.fullmatch(r"(request|training|purge)-\d+", name) and name not in known:
            yield path


def require_up_to_date(out: Path, manifest: Manifest) -> None:
    """Refuse a manifest that is older than its folder, as one restored from a backup can be."""
    if found := [str(path.relative_to(out)) for path in unknown_entries(out, manifest)]:
        raise InputError(
            f"{out / MANIFEST} is older than its folder: it does not know {', '.join(found)}. "
            "Restore a newer one. If there is none, move those out of the folder, and make each "
            "request that their receipts name again, before any training."
        )


def out_of_date(manifest: Manifest) -> str | None:
    """Return a warning if the spare copy was read in place of manifest.json, or else None."""
    if manifest.superseded is None:
        return None
    return (
        f"{manifest.superseded.with_name(MANIFEST)} is not what was last written there. Was it "
        f"restored, or edited? {manifest.superseded.name} counts in its place: copy that over it."
    )


def require_starting_weights(out: Path, manifest: Manifest) -> None:
    """Refuse a rebuild if the weights that the run began from are gone.

    Once a purge has deleted the run's copy, a rebuild reads the user's own file again.
    """
    if manifest.start_file(out, INITIAL).exists() or not manifest.settings.weights:
        return
    file = Path(manifest.settings.weights)
    if not file.is_file() or manifest.weights_sha256 not in (None, sha256_of(file)):
        raise InputError(
            f"a rebuild needs the weights that the run began from, and {file} no longer holds "
            "them. Restore that file, or use another method."
        )


def read_receipt(out: Path, entry: LedgerRequest | PurgeRecord) -> dict[str, Any]:
    """Read a request's or a purge's receipt, and refuse one whose hash is not the manifest's."""

    def parse(path: Path) -> dict[str, Any]:
        if sha256_of(path) != entry.receipt_sha256:
            raise ValueError("it is not the receipt that was issued")
        return upgraded_receipt(dict(json.loads(path.read_bytes())))

    return read_stored(receipt_path(out, entry), parse)
