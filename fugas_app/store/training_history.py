"""The training behind a federation's current model: its recipes, and what it recorded."""

from pathlib import Path

import numpy as np

from clients.protocol.instructions import Removal
from clients.protocol.recipe import Recipe
from fugas_app.settings.keys import Settings
from fugas_app.settings.methods import Method
from fugas_app.store.ledger import rounds_trained
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import TrainingRecord
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.tensors import read_arrays
from strategies.core.plan import Training
from strategies.core.updates import Vector


def note_recipe(training: TrainingRecord, trained: int, recipe: Recipe) -> None:
    """Record that a training uses `recipe` from the round after `trained`."""
    used = {first: earlier for first, earlier in training.recipes.items() if first <= trained}
    training.recipes = used if used and used[max(used)] == recipe else used | {trained + 1: recipe}


def recipes_to_replay(manifest: Manifest, trained: int, settings: Settings) -> dict[int, Recipe]:
    """Return the training's recipes by their first round, with what `settings` change in them."""
    stored, given = dict(manifest.settings.recipe()), dict(settings.recipe())
    changes = {key: value for key, value in given.items() if value != stored[key]}
    changes.pop("horizon", None)
    noted = {first: r for training in manifest.trainings for first, r in training.recipes.items()}
    recipes: dict[int, Recipe] = {}
    for first, recipe in sorted(noted.items()):
        recipe = recipe.changed(**changes)
        if recipe.horizon is None:
            recipe = recipe.lasting(trained)
        if not recipes or (first <= trained and recipe != recipes[max(recipes)]):
            recipes[first] = recipe
    return recipes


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
    return Training(
        initial=[],
        rounds=trained,
        history=_history(out, manifest)
        if kind.starts_over or "norms" in kind.needs_records
        else {},
        drawn=settings.starts_clean,
        sums=sums or {},
        holders=manifest.holders(removal),
        recipes=recipes if len(recipes) > 1 else {},
    )
