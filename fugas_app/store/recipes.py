"""The recipes that a federation was trained with: noting them, and handing them back."""

from clients.protocol.recipe import Recipe
from fugas_app.settings.keys import Settings
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import TrainingRecord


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
