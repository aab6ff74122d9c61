"""Hold a federation's files to what its manifest recorded."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from clients.common.errors import InputError
from fugas_app.store.files import read_stored, require_hash, sha256_of
from fugas_app.store.manifest import MANIFEST, Manifest
from fugas_app.store.manifest_entries import LedgerRequest
from fugas_app.store.phase import INITIAL, PhaseFolder


def checked(out: Path, manifest: Manifest, file: Path) -> Path:
    """A model file that has its recorded hash. One that has none yet is given it."""
    name = file.relative_to(out).as_posix()
    if name in manifest.hashes:
        require_hash(file, manifest.hashes[name])
    else:
        manifest.hashes[name] = read_stored(file, sha256_of)
    return file


def current_phase(out: Path, manifest: Manifest) -> PhaseFolder:
    if manifest.current is None:
        raise InputError(f"the training in {out} is unfinished. Give fugas train again.")
    current = PhaseFolder(out / manifest.current)
    checked(out, manifest, current.model)
    return current


def unissued(out: Path, request: LedgerRequest) -> Path:
    """Where a receipt waits until the manifest agrees with it. Only then is it true."""
    return out / request.folder / ".receipt.json"


def receipt_path(out: Path, request: LedgerRequest) -> Path:
    issued = out / request.receipt_file
    return (
        unissued(out, request)
        if unissued(out, request).exists() and not issued.exists()
        else issued
    )


def issue_receipts(out: Path, manifest: Manifest) -> None:
    for request in manifest.ledger:
        if not request.closed:  # Format 1 wrote the receipt first, and could be killed after it.
            (out / request.receipt_file).unlink(missing_ok=True)
        elif receipt_path(out, request) == unissued(out, request):
            (out / request.receipt_file).parent.mkdir(exist_ok=True)
            unissued(out, request).rename(out / request.receipt_file)
        unissued(out, request).unlink(missing_ok=True)


def strays(out: Path, manifest: Manifest) -> Iterator[Path]:
    """The traces of requests and trainings that the manifest does not know."""
    known = {request.folder for request in manifest.ledger}
    known |= {training.folder for training in manifest.trainings}
    for path in sorted([*out.iterdir(), *out.glob("receipts/*.json")]):
        name = path.name.removesuffix(".json")
        if re.fullmatch(r"(request|training)-\d+", name) and name not in known:
            yield path


def require_up_to_date(out: Path, manifest: Manifest) -> None:
    if found := [str(path.relative_to(out)) for path in strays(out, manifest)]:
        raise InputError(
            f"{out / MANIFEST} is older than its folder: it does not know {', '.join(found)}. "
            "Restore a newer one. If there is none, move those out of the folder, and make each "
            "request that their receipts name again, before any training."
        )


def out_of_date(manifest: Manifest) -> str | None:
    if manifest.superseded is None:
        return None
    return (
        f"{manifest.superseded.with_name(MANIFEST)} is not what was last written there. Was it "
        f"restored, or edited? {manifest.superseded.name} counts in its place: copy that over it."
    )


def take_over(out: Path, manifest: Manifest, warn: Callable[[str], None]) -> None:
    """Finish what a killed command, or a restored backup, has left half done."""
    if manifest.superseded:
        warn(f"{out / MANIFEST} was out of date. It has been replaced by its newer spare copy.")
        manifest.save(out)
    issue_receipts(out, manifest)


def require_starting_weights(out: Path, manifest: Manifest) -> None:
    """Once a purge has deleted the run's copy, a rebuild reads the user's own file again."""
    if (out / INITIAL).exists() or not manifest.settings.weights:
        return
    file = Path(manifest.settings.weights)
    if not file.is_file() or manifest.weights_sha256 not in (None, sha256_of(file)):
        raise InputError(
            f"a rebuild needs the weights that the run began from, and {file} no longer holds "
            "them. Restore that file, or use another method."
        )
