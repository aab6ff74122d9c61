"""Delete what a federation's folder still holds of forgotten data."""

from collections.abc import Callable
from pathlib import Path

from clients.common.errors import InputError
from fugas_app.cli import display
from fugas_app.store.files import DRAFT, exclusive
from fugas_app.store.manifest import Manifest, load_manifest
from fugas_app.store.phase import INITIAL, PhaseFolder
from fugas_app.store.record import carrying_sums
from fugas_app.store.sums import SUMS, drop_sums
from fugas_app.store.tensors import read_arrays, write_arrays

OUT_OF_REACH = """\
Purging cannot reach:
  - files written by fugas export, backups, and snapshots or free space of this disk;
  - Flower's own state: the SuperLink's --database file, its logs, and ~/.flwr on every machine;
  - models that clients received in earlier rounds, and the forgotten data on its client;
  - the file that the weights setting names, and anything sent to W&B.
It keeps the receipts, per-round totals, and the ledger with its ids, labels and fingerprints,
which is what keeps the data out of later rounds."""


def carrying_files(out: Path, manifest: Manifest) -> list[Path]:
    """Models from before the last honoured request, and the outputs that the audits stored."""
    done = [request for request in manifest.ledger if request.status == "done"]
    if not done:
        return []
    last = done[-1]
    folders = [training.folder for training in manifest.trainings[: last.trainings]]
    folders += [request.folder for request in manifest.ledger[: last.number]]
    current = PhaseFolder(out / (manifest.current or "")).model
    names = ("model.safetensors", "checkpoint.safetensors", "scores.safetensors", f".*{DRAFT}")
    files = [file for folder in folders for name in names for file in (out / folder).rglob(name)]
    if manifest.settings.weights and (out / INITIAL).exists():
        files.append(out / INITIAL)  # Trained elsewhere, perhaps on this very data.
    return sorted(file for file in files if file != current)


def purge_folder(out: Path, confirmed: Callable[[], bool]) -> None:
    load_manifest(out, "federation")
    with exclusive(out):
        manifest = load_manifest(out, "federation")
        if manifest.ledger and manifest.ledger[-1].status == "pending":
            raise InputError("a request is unfinished. Give that fugas forget command again first.")
        left = set(manifest.forgotten().clients)
        files, recorded = carrying_files(out, manifest), carrying_sums(out, manifest)
        histories = [PhaseFolder(out / t.folder).history for t in manifest.trainings if t.done]
        histories = [file for file in histories if left & read_arrays(file)[0].keys()]
        counted = [c for c in sorted(left) if c in manifest.clients and manifest.clients[c].classes]
        if manifest.outstanding():
            display.warn("a request is still open, so the current model carries its data.")
        if not (files or recorded or histories or counted):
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
        for file in files:
            file.unlink()
        for file in histories:
            write_arrays(
                file, {c: rows for c, rows in read_arrays(file)[0].items() if c not in left}
            )
        for phase in recorded:
            drop_sums(phase)
        for client in counted:
            manifest.clients[client].classes, manifest.clients[client].former_classes = {}, []
        manifest.save(out)
        display.say("Purged.")
