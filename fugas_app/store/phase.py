"""The folder of one phase: its rounds, its checkpoint, and at the end its model and scores."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clients.protocol.instructions import Tally
from clients.protocol.section import Section
from fugas_app.store.files import file_name, read_stored, to_json, write_whole
from fugas_app.store.sums import SUMS, SumFolder
from fugas_app.store.tensors import read_arrays, read_model, write_arrays
from strategies.core.updates import Vector, Weights

Row = dict[str, Any]

STAGES = ("unlearned", "recovered", "returned")
RELAPSE = "relapse"
INITIAL = "initial.safetensors"


class Summary(Section):
    rounds: int
    seconds: float
    """Without the time that measuring took."""
    audit_seconds: float
    samples: int
    bytes_sent: int
    bytes_stored: int = 0
    diverged: str | None = None
    """If set, why. The stored model is then the last finite one, from round `rounds`."""
    account: tuple[str, ...] = ()
    """The method's own sentences on the way that it took."""
    undone: tuple[str, ...] = ()
    """The clients whose sums it took back."""
    summed: tuple[str, ...] = ()
    """The clients that have a sum."""


@dataclass(frozen=True)
class Scores:
    """What clients reported about one model."""

    tallies: dict[str, Tally]
    arrays: dict[str, Vector] = field(default_factory=dict)
    """As in `Learner.scores`, joined over the forgetting clients."""


@dataclass(frozen=True)
class Checkpoint:
    weights: Weights
    memory: dict[str, Vector]
    rows: list[Row]


class PhaseFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.history = path / "history.safetensors"
        self.scores_file = path / "scores.safetensors"
        self.checkpoint_file = path / "checkpoint.safetensors"
        self._rounds, self._summary = path / "rounds.jsonl", path / "phase.json"

    @property
    def done(self) -> bool:
        return self._summary.exists()

    def summary(self) -> Summary:
        return read_stored(self._summary, lambda p: Summary.model_validate_json(p.read_bytes()))

    def weights(self) -> Weights:
        return read_model(self.model)

    def rows(self) -> list[Row]:
        if not self._rounds.exists():
            return []
        return read_stored(
            self._rounds, lambda p: list(map(json.loads, p.read_bytes().splitlines()))
        )

    def write_rows(self, rows: list[Row]) -> None:
        write_whole(self._rounds, "".join(map(to_json, rows)))

    def scores(self) -> Scores:
        arrays, tallies = read_arrays(self.scores_file)
        return Scores({client: Tally.model_validate(t) for client, t in tallies.items()}, arrays)

    def write_scores(self, scores: Scores) -> None:
        tallies = {client: tally.model_dump() for client, tally in scores.tallies.items()}
        write_arrays(self.scores_file, scores.arrays, tallies)

    def sums(self, without: Collection[str] = ()) -> SumFolder | None:
        """None if this model has no record, or a file of it is missing."""
        if not (self.path / SUMS).is_dir():
            return None
        if not self.done:
            return SumFolder(self.path, self.rounds_reached(), without)
        # Finishing may write them once more, as if in a further round.
        sums = SumFolder(self.path, (summary := self.summary()).rounds + 1, without)
        return sums if {*sums, *without} >= set(summary.summed) else None

    def rounds_reached(self) -> int:
        if self.done:
            return self.summary().rounds
        return read_arrays(self.checkpoint_file)[1]["round"] if self.checkpoint_file.exists() else 0

    def checkpoint(self) -> Checkpoint | None:
        if not self.checkpoint_file.exists():
            return None
        arrays, facts = read_arrays(self.checkpoint_file)
        weights = [arrays.pop(f"weights/{index}") for index in range(facts["arrays"])]
        memory = {name.removeprefix("memory/"): array for name, array in arrays.items()}
        return Checkpoint(weights, memory, self.rows()[: facts["round"]])

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        # The rows go first: one row too many is cut on resuming, but one too few would be lost.
        self.write_rows(checkpoint.rows)
        arrays = {f"weights/{index}": array for index, array in enumerate(checkpoint.weights)}
        arrays |= {f"memory/{name}": array for name, array in checkpoint.memory.items()}
        facts = {"round": len(checkpoint.rows), "arrays": len(checkpoint.weights)}
        write_arrays(self.checkpoint_file, arrays, facts)

    def finish(self, summary: Summary) -> None:
        write_whole(self._summary, to_json(summary.model_dump(), indent=1))
        self.checkpoint_file.unlink(missing_ok=True)


def staged_rows(phases: Mapping[str, PhaseFolder]) -> list[Row]:
    """The rounds of several phases in turn, each with the name of its stage."""
    return [row | {"stage": stage} for stage, phase in phases.items() for row in phase.rows()]


class SeedFolder:
    """One seed of a comparison."""

    def __init__(self, out: Path, seed: int) -> None:
        self.path = out / f"seed-{seed}"
        self.original = PhaseFolder(self.path / "original")
        self.second_retrain = self.path / "second-retrain"
        self.initial = self.path / INITIAL
        self.pictures = self.path / "pictures.safetensors"

    def method(self, label: str) -> Path:
        return self.path / "methods" / file_name(label)
