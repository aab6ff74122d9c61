"""An exact head's stored results, and checking the head by solving for it once more."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from clients.common.errors import InputError, quoted
from fugas_app.settings.keys import Settings
from fugas_app.store.files import require_hash
from fugas_app.store.integrity import current_phase
from fugas_app.store.manifest import Manifest
from fugas_app.store.phase import STAGES, PhaseFolder, SeedFolder
from fugas_app.store.site_sums import SiteSums, outdated_files
from fugas_app.store.tensors import ModelCard, read_arrays
from strategies import EXACT
from strategies.exact.head import Head, solve_head

VERDICT = "verdict.json"


def head_phases(folder: SeedFolder) -> dict[str, PhaseFolder]:
    """Return the folders of the head from before the request and after it, by stage."""
    return {stage: PhaseFolder(folder.method(EXACT) / stage) for stage in ("original", STAGES[0])}


_READING = {"missing", "not_missing", "date_format", "decimal"}
_NEAR = 1e-6


def card_of(head: Head, settings: Settings) -> ModelCard:
    """Describe a head's file. Besides the head's own facts it holds settings, and no history."""
    table = settings.data.model_dump(mode="json", include=_READING, exclude_defaults=True)
    facts = head.facts | {"model": settings.model, "table": table}
    return ModelCard(tuple(head.arrays), (False,) * len(head.arrays), facts)


def _are_near(ours: Any, theirs: Any) -> bool:
    if np.shape(ours) != np.shape(theirs):
        return False
    return bool(np.linalg.norm(ours - theirs) <= _NEAR * np.linalg.norm(ours))


def check_sums(out: Path, manifest: Manifest) -> SiteSums:
    """Refuse sums that are damaged, or that a request which counts as honoured has covered."""
    sums, forgotten = SiteSums.of(out, manifest), manifest.forgotten()
    for client, entry in sums.entries.items():
        require_hash(sums.folder / entry.file, entry.sha256)
        if client in forgotten.clients or {*entry.facts.classes_read} & {*forgotten.classes}:
            raise InputError(f"the sums of client {quoted(client)} hold forgotten data.")
    if outdated := outdated_files(out, manifest):
        raise InputError(
            f"{outdated[0]} is outdated, and may hold forgotten data. Give fugas purge {out}."
        )
    return sums


def recompute(out: Path, manifest: Manifest, sums: SiteSums) -> str:
    """Solve for the head again, and refuse a stored one that differs. Returns what was found."""
    settings = manifest.settings
    head = solve_head(sums.facts(), sums, settings.exact.balanced, settings.data.classes)
    model = current_phase(out, manifest).model
    arrays, stored = read_arrays(model)
    card = card_of(head, settings)
    facts = json.loads(
        json.dumps({"layers": card.layers, "trainable": card.trainable, **card.facts})
    )
    found = f"Solved anew from the sums of {len(sums):,} clients, the head"
    if arrays.keys() == head.arrays.keys() and facts | {"ridge": 0} == stored | {"ridge": 0}:
        pairs = [(head.arrays[name], arrays[name]) for name in arrays]
        pairs.append((facts["ridge"], stored["ridge"]))
        if all(np.array_equal(*pair) for pair in pairs):
            return f"{found} has the same bits."
        if all(_are_near(*pair) for pair in pairs):
            return f"{found} is the same up to rounding, as on another processor or NumPy."
    raise InputError(f"{model} is not the head that the retained sums give.")
