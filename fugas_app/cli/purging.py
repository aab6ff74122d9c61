"""Delete what a federation's folder still holds of forgotten data."""

from collections.abc import Callable
from pathlib import Path

from clients.common.errors import InputError
from fugas_app.audit.wording import still_open
from fugas_app.cli import display
from fugas_app.store.files import exclusive
from fugas_app.store.integrity import current_phase, require_up_to_date, take_over
from fugas_app.store.manifest import load_manifest
from fugas_app.store.remains import erase, remains_of
from fugas_app.store.sums import SUMS

OUT_OF_REACH = """\
Purging cannot reach:
  - files written by fugas export, backups, and snapshots or free space of this disk;
  - Flower's own state: the SuperLink's --database file, its logs, and ~/.flwr on every machine;
  - models that clients received in earlier rounds, and the forgotten data on its client;
  - the file that the weights setting names, and the model's frozen layers from it;
  - anything sent to W&B.
It keeps the receipts, the log, the rounds' totals, and the ledger with its ids, labels and marks,
which is what keeps the data out of later rounds."""


def purge_folder(out: Path, confirmed: Callable[[], bool]) -> None:
    load_manifest(out, "federation")
    with exclusive(out):
        manifest = load_manifest(out, "federation")
        if manifest.ledger and manifest.ledger[-1].status == "pending":
            raise InputError("a request is unfinished. Give that fugas forget command again first.")
        require_up_to_date(out, manifest)
        if manifest.current:
            current_phase(out, manifest).weights()  # It is the one model that will be left.
        found = remains_of(out, manifest)
        files, recorded, histories, counted = found
        for sentence in still_open(manifest):
            display.warn(sentence)
        if not any(found):
            display.say(f"Nothing in {out} is left to purge.\n{OUT_OF_REACH}")
            return
        display.say("These still carry forgotten data:")
        for file in files:
            display.say(f"  {file}")
        for file in histories:
            display.say(f"  {file} (only the forgotten clients' update norms)")
        for phase in recorded:
            loss = " (later requests will have no record)" * (phase == out / str(manifest.current))
            display.say(f"  {phase / SUMS}{loss}")
        if counted:
            display.say(f"  {out / 'manifest.json'} (only the forgotten clients' class counts)")
        display.say(OUT_OF_REACH)
        if not confirmed():
            display.say("Nothing was deleted. To delete, add --yes.")
            return
        take_over(out, manifest, display.warn)
        erase(out, manifest, found)
        display.say("Purged.")
