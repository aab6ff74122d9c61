"""Check a federation's files against what its manifest recorded."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from clients.common.errors import InputError
from fugas_app.store.files import read_stored, require_hash, sha256_of
from fugas_app.store.manifest import MANIFEST, Manifest
from fugas_app.store.manifest_entries import LedgerRequest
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


def draft_receipt_path(out: Path, request: LedgerRequest) -> Path:
    """Return the file in which a receipt waits until the saved manifest agrees with it."""
    return out / request.folder / ".receipt.json"


def receipt_path(out: Path, request: LedgerRequest) -> Path:
    """Return the file that holds a request's receipt: the issued one, or else its draft."""
    draft, issued = draft_receipt_path(out, request), out / request.receipt_file
    return draft if draft.exists() and not issued.exists() else issued


def issue_receipts(out: Path, manifest: Manifest) -> None:
    """Move the draft receipts of closed requests to `receipts/`, and delete all other drafts."""
    for request in manifest.ledger:
        if not request.closed:  # Format 1 wrote the receipt first, and could be killed after it.
            (out / request.receipt_file).unlink(missing_ok=True)
        elif receipt_path(out, request) == draft_receipt_path(out, request):
            (out / request.receipt_file).parent.mkdir(exist_ok=True)
            draft_receipt_path(out, request).rename(out / request.receipt_file)
        draft_receipt_path(out, request).unlink(missing_ok=True)


def unknown_entries(out: Path, manifest: Manifest) -> Iterator[Path]:
    """List the folders and receipts of requests and trainings that the manifest does not know."""
    known = {request.folder for request in manifest.ledger}
    known |= {training.folder for training in manifest.trainings}
    for path in sorted([*out.iterdir(), *out.glob("receipts/*.json")]):
        name = path.name.removesuffix(".json")
        if re.fullmatch(r"(request|training)-\d+", name) and name not in known:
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


def finish_interrupted(out: Path, manifest: Manifest, warn: Callable[[str], None]) -> None:
    """Finish what a killed command, or a restored backup, has left half done."""
    if manifest.superseded:
        warn(f"{out / MANIFEST} was out of date. It has been replaced by its newer spare copy.")
        manifest.save(out)
    issue_receipts(out, manifest)


def require_starting_weights(out: Path, manifest: Manifest) -> None:
    """Refuse a rebuild if the weights that the run began from are gone.

    Once a purge has deleted the run's copy, a rebuild reads the user's own file again.
    """
    if (out / INITIAL).exists() or not manifest.settings.weights:
        return
    file = Path(manifest.settings.weights)
    if not file.is_file() or manifest.weights_sha256 not in (None, sha256_of(file)):
        raise InputError(
            f"a rebuild needs the weights that the run began from, and {file} no longer holds "
            "them. Restore that file, or use another method."
        )


def read_receipt(out: Path, request: LedgerRequest) -> dict[str, Any]:
    """Read a request's receipt, and refuse one whose hash is not the one in the ledger."""

    def parse(path: Path) -> dict[str, Any]:
        if sha256_of(path) != request.receipt_sha256:
            raise ValueError("it is not the receipt that was issued")
        return dict(json.loads(path.read_bytes()))

    return read_stored(receipt_path(out, request), parse)
