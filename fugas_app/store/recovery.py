"""End a command's work on a federation, also if an earlier command was stopped before its end."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from clients.common.errors import InputError
from fugas_app.store.files import DRAFT, make_private
from fugas_app.store.integrity import issue_receipts
from fugas_app.store.manifest import MANIFEST, Manifest, spare_copies
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import INITIAL
from fugas_app.store.signing import PUBLIC_KEY
from fugas_app.store.sum_retention import drop_stale_sums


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
