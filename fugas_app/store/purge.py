"""What a federation's folder still holds of forgotten data, and how it goes."""

from pathlib import Path
from typing import NamedTuple

from clients.protocol.inventory import Inventory
from fugas_app.store.files import DRAFT
from fugas_app.store.manifest import Manifest
from fugas_app.store.phase import INITIAL, PhaseFolder
from fugas_app.store.site_sums import outdated_files
from fugas_app.store.sum_files import drop_sums
from fugas_app.store.sum_retention import carrying_sums, stale_server_states
from fugas_app.store.tensors import read_arrays, write_arrays


class Purgeable(NamedTuple):
    """The parts of a federation's folder that a purge would delete or rewrite."""

    files: list[Path]
    recorded: list[Path]
    """Phases whose sums must go."""
    histories: list[Path]
    """Files of update norms that still have rows of forgotten clients."""
    counted: list[str]
    """Clients whose class counts are still in the manifest."""


def _last_honoured(manifest: Manifest) -> int:
    return max((r.number for r in manifest.ledger if r.status == "done"), default=0)


def _last_adopted(out: Path, manifest: Manifest) -> list[Path]:
    """The model that the last honoured request adopted has unlearned all that is forgotten."""
    folders = [request.folder for request in manifest.ledger if request.status == "done"][-1:]
    return [out / name for name in manifest.hashes if name.partition("/")[0] in folders]


def folders_up_to(manifest: Manifest, number: int) -> list[str]:
    """List the folders of the request `number`, and of all requests and trainings before it."""
    earlier = manifest.ledger[:number]
    trainings = manifest.trainings[: earlier[-1].trainings] if earlier else []
    return [entry.folder for entry in trainings] + [entry.folder for entry in earlier]


def purgeable_in(out: Path, manifest: Manifest) -> Purgeable:
    """Find what the federation's folder still holds of forgotten data. It changes no file."""
    if manifest.settings.is_exact:  # Each command deletes them, unless it is killed.
        return Purgeable(outdated_files(out, manifest), [], [], [])
    folders = folders_up_to(manifest, _last_honoured(manifest))
    names = ("model.safetensors", "checkpoint.safetensors", "scores.safetensors", f".*{DRAFT}")
    files = {file for folder in folders for name in names for file in (out / folder).rglob(name)}
    if folders and not manifest.settings.starts_clean and (out / INITIAL).exists():
        files.add(out / INITIAL)  # Trained elsewhere, perhaps on this very data.
    files.update(stale_server_states(out, manifest))
    left = manifest.forgotten().clients
    histories = [PhaseFolder(out / t.folder).history for t in manifest.trainings if t.done]
    clean = {PhaseFolder(out / (manifest.current or "")).model, *_last_adopted(out, manifest)}
    return Purgeable(
        files=sorted(files - clean),
        recorded=carrying_sums(out, manifest),
        histories=[file for file in histories if set(left) & read_arrays(file)[0].keys()],
        counted=[client for client in left if manifest.clients[client].classes],
    )


def erase(out: Path, manifest: Manifest, found: Purgeable) -> None:
    """Delete what `purgeable_in` found, and note the purge in the manifest."""
    left = manifest.forgotten().clients
    for client in found.counted:
        record = manifest.clients[client]
        record.classes, record.former_classes, record.trace = {}, [], None
        record.holding = record.holding and Inventory(sketch=record.holding.sketch)
    # First, so that a purge which is cut short does not look like lost files.
    manifest.purged = _last_honoured(manifest)
    manifest.save(out)
    for file in found.files:
        file.unlink()
    for file in found.histories:
        write_arrays(file, {c: rows for c, rows in read_arrays(file)[0].items() if c not in left})
    for phase in found.recorded:
        drop_sums(phase)
