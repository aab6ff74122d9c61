"""What a federation's folder can tell a method about the training behind its current model."""

from pathlib import Path

import numpy as np

from clients.protocol.instructions import Removal
from fugas_app.settings.keys import Settings
from fugas_app.settings.methods import Method
from fugas_app.store.ledger import rounds_trained
from fugas_app.store.manifest import Manifest
from fugas_app.store.outdated_sums import are_outdated
from fugas_app.store.phase import STAGES, PhaseFolder
from fugas_app.store.recipes import recipes_to_replay
from fugas_app.store.tensors import read_arrays
from strategies.core.plan import Training
from strategies.core.updates import Vector


def _history(out: Path, manifest: Manifest) -> dict[str, Vector]:
    parts: dict[str, list[Vector]] = {}
    for training in (training for training in manifest.trainings if training.done):
        norms, _ = read_arrays(PhaseFolder(out / training.folder).history)
        for client, rows in norms.items():
            parts.setdefault(client, []).append(rows)
    return {client: np.vstack(rows) for client, rows in parts.items()}


def training_behind(
    out: Path, manifest: Manifest, settings: Settings, method: Method, removal: Removal
) -> Training:
    """Gather what the method may know of the training, apart from the initial weights."""
    trained, kind = rounds_trained(out, manifest), method.strategy
    recipes = recipes_to_replay(manifest, trained, settings)
    current = PhaseFolder(out / (manifest.current or manifest.trainings[-1].folder))
    sums = current.sums() if "sums" in kind.needs_records else None
    done = [request for request in manifest.ledger if request.status == "done"]
    rebuilt = max((request.number for request in done if request.started_over), default=0)
    unlearning = [PhaseFolder(out / r.folder / STAGES[0]) for r in done if r.number > rebuilt]
    largest = max((sum(record.classes.values()) for record in manifest.clients.values()), default=0)
    as_trained = recipes_to_replay(manifest, trained, manifest.settings)
    return Training(
        initial=[],
        rounds=trained,
        history=_history(out, manifest)
        if kind.starts_over or "norms" in kind.needs_records
        else {},
        drawn=settings.starts_clean,
        sums=sums or {},
        outdated_sums=are_outdated(sums, as_trained, trained, largest, unlearning),
        repeated=removal.overlaps(manifest.forgotten()),
        holders=manifest.holders(removal),
        recipes=recipes if len(recipes) > 1 else {},
    )
