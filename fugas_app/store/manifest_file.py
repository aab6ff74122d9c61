"""Open a run's manifest.json, of any released format, or the spare copy if that is newer."""

import json
from contextlib import suppress
from pathlib import Path

from clients.common.errors import InputError, quoted
from fugas_app.store.files import COMMAND_LOCK, DRAFT, JOB, LOG, RESTORE, WRITER_LOCK, read_stored
from fugas_app.store.inbox import read_inbox
from fugas_app.store.manifest import FORMAT_VERSION, MANIFEST, Kind, Manifest, spare_copies
from fugas_app.store.migration import migrate
from fugas_app.store.phase import FROZEN, SITE_SUMS

_COMMANDS = {"comparison": "fugas compare", "federation": "fugas train"}


def _parse(path: Path) -> Manifest:
    content = json.loads(path.read_text(encoding="utf-8-sig"))
    if content["format-version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {content['format-version']}, and this release reads "
            f"versions up to {FORMAT_VERSION}. Upgrade FUGAS."
        )
    manifest = Manifest.model_validate(content)
    migrate(path.parent, manifest)
    return manifest


def _latest(folder: Path) -> Manifest:
    """A manifest from a backup, or with an edited ledger, gives way to the spare."""
    spare = next(reversed(spare_copies(folder)), None)
    advice = f"Copy {spare} over it." if spare else RESTORE
    manifest = read_stored(folder / MANIFEST, _parse, advice)
    with suppress(InputError, OSError):
        differs = spare and spare.read_bytes() != (folder / MANIFEST).read_bytes()
        if spare and differs and (other := read_stored(spare, _parse)).serial >= manifest.serial:
            guarded = ("serial", "ledger", "trainings", "current", "hashes", "purges")
            if any(getattr(other, name) != getattr(manifest, name) for name in guarded):
                return other.model_copy(update={"superseded": spare})
    return manifest


def load_manifest(folder: Path, kind: Kind | None = None) -> Manifest:
    """Read a run's manifest and its inbox. If `kind` is given, refuse a run of the other kind."""
    if not ((folder / MANIFEST).is_file() or spare_copies(folder)):
        made_by = _COMMANDS[kind] if kind else " or ".join(_COMMANDS.values())
        raise InputError(f"{folder} holds no run. Give a folder that {made_by} wrote.")
    manifest = _latest(folder)
    manifest.inbox = read_inbox(folder)
    if kind not in (None, manifest.kind):
        raise InputError(
            f"{folder} holds a run of {_COMMANDS[manifest.kind]}, and this command needs one of "
            f"{_COMMANDS[kind or '']}. Choose another folder."
        )
    return manifest


def find_manifest(folder: Path, kind: Kind) -> Manifest | None:
    """Read the folder's manifest, or return None if the folder is free for a new run."""
    if (folder / MANIFEST).exists() or spare_copies(folder):
        return load_manifest(folder, kind)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a folder for --out.")
    harmless = (
        COMMAND_LOCK,
        WRITER_LOCK,
        JOB,
        LOG,
        FROZEN,
        SITE_SUMS,
        f".{MANIFEST}{DRAFT}",
        ".DS_Store",
        "lost+found",
    )
    for entry in sorted(folder.iterdir()) if folder.exists() else ():
        if entry.name not in harmless:
            raise InputError(
                f"{folder} holds other files, such as {quoted(entry.name)}. "
                "Choose a new or empty folder for --out."
            )
    return None
