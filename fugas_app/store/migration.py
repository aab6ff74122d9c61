"""Bring the content of an earlier format's manifest up to date."""

import json
from contextlib import suppress
from pathlib import Path

from fugas_app.store.files import sha256_of
from fugas_app.store.manifest import FORMAT_VERSION, Manifest
from fugas_app.store.phase import PhaseFolder
from strategies import FUGAS_PAPER


def migrate(out: Path, manifest: Manifest) -> None:
    """Fill in what the manifest's format did not store. No file is changed."""
    if manifest.format_version < 2:
        _add_recipes_and_hashes(out, manifest)
    if manifest.format_version < 4:
        _leave_fugas_paper_unclipped(manifest)
        for request in manifest.ledger:  # An unfinished Retrain begins again, from its own weights.
            request.scale = None
    manifest.format_version = FORMAT_VERSION


def _leave_fugas_paper_unclipped(manifest: Manifest) -> None:
    """The method had no `clip` then, and the default would change a stored run's method."""
    methods = [*manifest.methods, *(request.method for request in manifest.ledger)]
    stored = [method.options for method in methods if method.name == FUGAS_PAPER]
    for options in (*stored, (manifest.settings.model_extra or {}).get(FUGAS_PAPER, {})):
        options["clip"] = 0


def _add_recipes_and_hashes(out: Path, manifest: Manifest) -> None:
    for training in manifest.trainings:  # It kept the settings of the last training only.
        training.recipes = {training.rounds_before + 1: manifest.settings.recipe()}
        training.assumed = training is not manifest.trainings[-1]
    # Its only hashes are those in the receipts. A receipt that is damaged gets none of its own.
    for request in (request for request in manifest.ledger if request.closed):
        with suppress(OSError, ValueError, KeyError, TypeError):
            receipt = json.loads((out / request.receipt_file).read_bytes())
            for model in (receipt["model-before"], receipt["model-after"]):
                manifest.hashes.setdefault(f"{model['folder']}/model.safetensors", model["sha256"])
            request.receipt_sha256 = sha256_of(out / request.receipt_file)
        if request.status == "done" and not PhaseFolder(out / request.before).model.exists():
            manifest.purged = request.number
