"""`fugas verify`: check a federation's folder against its own hashes. It changes no file."""

from dataclasses import asdict
from pathlib import Path

from fugas_app import terminal
from fugas_app.audit.verification import Verification, verify
from fugas_app.errors import RunError
from fugas_app.store.files import DamageError
from fugas_app.store.manifest_file import load_manifest


def verify_folder(out: Path, as_json: bool) -> None:
    """Print what was verified in a federation's folder, and raise if anything does not hold."""
    try:
        found = verify(out, load_manifest(out, "federation"))
    except DamageError as error:
        found = Verification([str(error)])
    if as_json:
        terminal.emit({"holds": not found.problems, **asdict(found)})
    else:
        for note in found.notes:
            terminal.say(note)
    if found.problems:
        raise RunError("\n  ".join([f"{out} does not verify:", *found.problems]))
    if not as_json:
        purges = f"signed purges ({found.purges}), " if found.purges else ""
        terminal.say(
            f"All holds: model files ({found.models}), receipts ({found.receipts}), {purges}the "
            "ledger."
        )
        if found.head:
            terminal.say(f"The last receipt's SHA-256 is {found.head}. Keep it elsewhere too.")
        if found.purge_head:
            terminal.say(f"That of the last purge's receipt is {found.purge_head}.")
