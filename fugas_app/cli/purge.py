"""Delete what a federation's folder still holds of forgotten data."""

from collections.abc import Callable
from pathlib import Path

from clients.common.errors import InputError
from fugas_app import terminal
from fugas_app.audit.receipt_text import still_open
from fugas_app.store.files import exclusive
from fugas_app.store.integrity import current_phase, finish_interrupted, require_up_to_date
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.purge import erase, purgeable_in
from fugas_app.store.sum_files import SUMS

OUT_OF_REACH = """\
Purging cannot reach:
  - files written by fugas export, backups, and snapshots or free space of this disk;
  - Flower's own state: the SuperLink's --database file, its logs, and ~/.flwr on every machine;
  - models that clients received in earlier rounds, and the forgotten data on its client;
  - the file that the weights setting names, the model's frozen layers from it, and what
    follows of those weights from the model and the clients' sums;
  - anything sent to W&B.
It keeps the receipts, the log, the rounds' totals, and the ledger with its ids, labels and marks,
which is what keeps the data out of later rounds."""


def purge_folder(out: Path, confirmed: Callable[[], bool]) -> None:
    """List what still carries forgotten data, and delete it if `confirmed()` is true."""
    load_manifest(out, "federation")
    with exclusive(out):
        manifest = load_manifest(out, "federation")
        if manifest.ledger and manifest.ledger[-1].status == "pending":
            raise InputError("a request is unfinished. Give that fugas forget command again first.")
        require_up_to_date(out, manifest)
        if manifest.current:
            current_phase(out, manifest).weights()  # It is the one model that will be left.
        found = purgeable_in(out, manifest)
        files, recorded, histories, counted = found
        for sentence in still_open(manifest):
            terminal.warn(sentence)
        if not any(found):
            terminal.say(f"Nothing in {out} is left to purge.\n{OUT_OF_REACH}")
            return
        terminal.say("These still carry forgotten data:")
        for file in files:
            terminal.say(f"  {file}")
        for file in histories:
            terminal.say(f"  {file} (only the forgotten clients' update norms)")
        for phase in recorded:
            is_current = phase == out / str(manifest.current)
            loss = " (later requests will have no record)" if is_current else ""
            terminal.say(f"  {phase / SUMS}{loss}")
        if counted:
            terminal.say(f"  {out / 'manifest.json'} (only the forgotten clients' class counts)")
        terminal.say(OUT_OF_REACH)
        if not confirmed():
            terminal.say("Nothing was deleted. To delete, add --yes.")
            return
        finish_interrupted(out, manifest, terminal.warn)
        erase(out, manifest, found)
        terminal.say("Purged.")
