"""What a federation's folder still holds of forgotten data, and how it goes."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from clients.protocol.inventory import Inventory
from fugas_app.store.files import DRAFT, write_whole
from fugas_app.store.integrity import draft_receipt_path
from fugas_app.store.manifest import FORMAT_VERSION, Manifest
from fugas_app.store.manifest_entries import PurgeRecord, now
from fugas_app.store.phase import FIRST_STATE, FROZEN, INITIAL, SERVER_STATE, SITE_SUMS, PhaseFolder
from fugas_app.store.recovery import carrying_sums, commit, stale_server_states
from fugas_app.store.signing import signed, signing_key
from fugas_app.store.site_sums import SITES, outdated_files
from fugas_app.store.sum_files import SUMS, drop_sums
from fugas_app.store.tensors import read_arrays, write_arrays

PURGE = "fugas purge"
"""The `kind` of a purge's receipt."""
KINDS = {
    "models": "earlier models",
    "starting-weights": "the run's copy of its starting weights",
    "scores": "the audits' outputs",
    "sums": "clients' sums",
    "optimizer-states": "the server optimizer's earlier states",
    "drafts": "half-written files",
    "update-norms": "the forgotten clients' update norms",
    "class-counts": "the forgotten clients' class counts",
}
"""What a purge can delete, by the keys of its receipt."""
OUT_OF_REACH = (
    "files written by fugas export, backups, and snapshots or free space of this disk",
    "Flower's own state: the SuperLink's --database file (see fugas clean), its logs, and ~/.flwr "
    "on every machine",
    "models that clients received in earlier rounds, and the forgotten data on its client",
    "the file that the weights setting names, the model's frozen layers from it, and what follows "
    "of those weights from the model and the clients' sums",
    "anything sent to W&B",
)
KEPT = (
    "It keeps the current model, the model that the last request adopted, the receipts, the log, "
    "the rounds' totals, and the ledger with its ids, labels, marks and sketches, which is what "
    "keeps the data out of later rounds."
)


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
    return max((request.number for request in manifest.adopted()), default=0)


def _last_adopted(out: Path, manifest: Manifest) -> list[Path]:
    """The model that the last honoured request adopted has unlearned all that is forgotten."""
    folders = [request.folder for request in manifest.adopted()][-1:]
    return [out / name for name in manifest.hashes if name.partition("/")[0] in folders]


def folders_up_to(manifest: Manifest, number: int) -> list[str]:
    """List the folders of the request `number`, and of all requests and trainings before it."""
    earlier = manifest.ledger[:number]
    trainings = manifest.trainings[: earlier[-1].trainings] if earlier else []
    return [entry.folder for entry in trainings] + [entry.folder for entry in earlier]


def _later_scores(out: Path, manifest: Manifest) -> Iterator[Path]:
    """An attempt that came after the last honoured one may have scored forgotten data again."""
    gone = manifest.forgotten()
    for attempt in manifest.ledger[_last_honoured(manifest) :]:
        if attempt.removal.overlaps(gone) or gone.overlaps(attempt.removal):
            yield from (out / attempt.folder).rglob("scores.safetensors")


def foreign_files(out: Path, manifest: Manifest) -> list[Path]:
    """List the files of arrays that no command put into the folder. A purge leaves them alone."""
    folders = [entry.folder for entry in manifest.trainings] + [r.folder for r in manifest.ledger]
    own = {*folders, INITIAL, FROZEN, SITE_SUMS, FIRST_STATE}
    return sorted(f for f in out.rglob("*.safetensors") if f.relative_to(out).parts[0] not in own)


def purgeable_in(out: Path, manifest: Manifest) -> Purgeable:
    """Find what the federation's folder still holds of forgotten data. It changes no file."""
    if manifest.settings.is_exact:  # Each command deletes them, unless it is killed.
        return Purgeable(outdated_files(out, manifest, also_kept=True), [], [], [])
    folders = folders_up_to(manifest, _last_honoured(manifest))
    names = ("model.safetensors", "checkpoint.safetensors", "scores.safetensors", f".*{DRAFT}")
    files = {file for folder in folders for name in names for file in (out / folder).rglob(name)}
    if folders and not manifest.settings.starts_clean and (out / INITIAL).exists():
        files.add(out / INITIAL)  # Trained elsewhere, perhaps on this very data.
    for name in (INITIAL, FROZEN):  # Earlier ones have the shape and scale of the forgotten data.
        starts = {out / folder / name for folder in ("", *folders)} - {
            manifest.start_file(out, name)
        }
        files.update(filter(Path.exists, starts))
    files.update(stale_server_states(out, manifest), _later_scores(out, manifest))
    left = manifest.forgotten().clients
    histories = [PhaseFolder(out / t.folder).history for t in manifest.trainings if t.done]
    clean = {PhaseFolder(out / (manifest.current or "")).model, *_last_adopted(out, manifest)}
    return Purgeable(
        files=sorted(files - clean),
        recorded=carrying_sums(out, manifest),
        histories=[file for file in histories if set(left) & read_arrays(file)[0].keys()],
        counted=[client for client in left if manifest.clients[client].classes],
    )


def _kind_of(file: Path) -> str:
    if file.name.endswith(DRAFT):
        return "drafts"
    if file.parent.name == SITE_SUMS or file.name == SITES:
        return "sums"
    kinds = {"scores.safetensors": "scores", SERVER_STATE: "optimizer-states"}
    return (kinds | dict.fromkeys((INITIAL, FROZEN), "starting-weights")).get(file.name, "models")


def _enter(out: Path, manifest: Manifest, found: Purgeable) -> PurgeRecord:
    """Note what is about to go. A purge that was cut short goes on under its own number."""
    if (purge := manifest.unfinished_purge()) is None:
        manifest.purges.append(purge := PurgeRecord(number=len(manifest.purges) + 1))
    purge.last_request = manifest.purged = _last_honoured(manifest)
    places = [(_kind_of(file), file) for file in found.files]
    places += [("sums", phase / SUMS) for phase in found.recorded]
    places += [("update-norms", file) for file in found.histories]
    named = [(kind, path.relative_to(out).as_posix()) for kind, path in places]
    for kind, name in [*named, *(("class-counts", client) for client in found.counted)]:
        purge.deleted[kind] = sorted({*purge.deleted.get(kind, ()), name})
    return purge


def _close(out: Path, manifest: Manifest, purge: PurgeRecord) -> None:
    """Write the signed receipt, which vouches for the chain of all receipts before it."""
    key, closed = signing_key(out), [request for request in manifest.ledger if request.closed]
    purge.finished_at = now()
    receipt = {
        "kind": PURGE,
        "format-version": FORMAT_VERSION,
        **purge.model_dump(exclude={"receipt_sha256"}),
        "out-of-reach": OUT_OF_REACH,
        "kept": KEPT,
        "last-receipt-sha256": closed[-1].receipt_sha256 if closed else None,
        "previous-purge-sha256": manifest.purges[-2].receipt_sha256 if purge.number > 1 else None,
    }
    write_whole(draft_receipt_path(out, purge), content := signed(receipt, key))
    purge.receipt_sha256 = hashlib.sha256(content).hexdigest()
    commit(out, manifest)


def erase(out: Path, manifest: Manifest, found: Purgeable) -> PurgeRecord:
    """Delete what `purgeable_in` found, and put the purge on record with a signed receipt."""
    signing_key(out)  # Nothing is deleted that could not be signed for.
    left = manifest.forgotten().clients
    for client in found.counted:
        record = manifest.clients[client]
        record.classes, record.former_classes, record.trace = {}, [], None
        record.holding = record.holding and Inventory(sketch=record.holding.sketch)
    # First, so that a purge which is cut short does not look like lost files.
    purge = _enter(out, manifest, found)
    manifest.save(out)
    for file in found.files:
        file.unlink(missing_ok=True)  # Finishing an interrupted command may have deleted it.
    for file in found.histories:
        write_arrays(file, {c: rows for c, rows in read_arrays(file)[0].items() if c not in left})
    for phase in found.recorded:
        drop_sums(phase)
    _close(out, manifest, purge)
    return purge
