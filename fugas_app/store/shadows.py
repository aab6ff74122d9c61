"""The files of shadow trainings: each one's pretraining, and the margins of each model in it."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fugas_app.store.phase import PhaseFolder
from fugas_app.store.tensors import read_arrays, write_arrays
from strategies.core.contributions import Sum
from strategies.core.plan import Goal
from strategies.core.updates import Vector, Weights

FORGOTTEN, RETAINED = "forgotten", "retained"
"""The two sets of samples of which each shadow holds a random half."""
_ADVICE = "Delete it, and give the same command again."


class Margins(NamedTuple):
    """How well one shadow's model fits some samples. Every shadow has the same samples."""

    values: Vector
    held: Vector
    """Whether this shadow's training had the sample."""
    people: Vector
    """A number that the rows of one person share."""


class ShadowScores(NamedTuple):
    """What one model of one shadow gives."""

    margins: Mapping[str, Margins]
    error: float | None
    """On the retained clients' held-out data."""


class Pretraining(NamedTuple):
    """A shadow's trained model, with all that a method may read of its training."""

    weights: Weights
    history: Mapping[str, Vector]
    sums: Mapping[str, Sum]
    goal: Goal | None


def scores_file(phase: PhaseFolder, shadow: int) -> Path:
    """The file lies in the folder of the model that it stands for, and is deleted with it."""
    return phase.path / "shadows" / f"{shadow}.safetensors"


def write_scores(file: Path, scores: ShadowScores) -> None:
    """Store one model's margins in one shadow."""
    arrays = {
        f"{part}/{name}": array
        for part, margins in scores.margins.items()
        for name, array in margins._asdict().items()
    }
    write_arrays(file, arrays, {"error": scores.error})


def _read_scores(file: Path) -> ShadowScores:
    arrays, facts = read_arrays(file, _ADVICE)
    margins = {
        part: Margins(*(arrays[f"{part}/{name}"] for name in Margins._fields))
        for part in (FORGOTTEN, RETAINED)
    }
    return ShadowScores(margins, facts["error"])


def read_scores(phase: PhaseFolder, shadows: int) -> list[ShadowScores]:
    """Read a model's margins in this many shadows, or in none: fewer would be an easier test."""
    files = [scores_file(phase, shadow) for shadow in range(shadows)]
    return list(map(_read_scores, files)) if all(map(Path.exists, files)) else []


def write_pretraining(file: Path, trained: Pretraining) -> None:
    """Store a shadow's pretraining, so that methods which are added later share it."""
    arrays = {f"weights/{place}": array for place, array in enumerate(trained.weights)}
    arrays |= {f"history/{client}": rows for client, rows in trained.history.items()}
    arrays |= {f"sums/{name}": entry.vector for name, entry in trained.sums.items()}
    losses = {name: entry.loss for name, entry in trained.sums.items()}
    facts = {"arrays": len(trained.weights), "clients": [*trained.history]}
    write_arrays(file, arrays, facts | {"losses": losses, "goal": trained.goal})


def read_pretraining(file: Path) -> Pretraining:
    """Read a shadow's pretraining."""
    arrays, facts = read_arrays(file, _ADVICE)
    return Pretraining(
        [arrays[f"weights/{place}"] for place in range(facts["arrays"])],
        {client: arrays[f"history/{client}"] for client in facts["clients"]},
        {name: Sum(arrays[f"sums/{name}"], loss) for name, loss in facts["losses"].items()},
        facts["goal"] and Goal(*facts["goal"]),
    )
