"""The folder of one phase: its rounds, its checkpoint, and at the end its model and scores."""

import json
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clients.common.errors import InputError
from clients.protocol.base_models import Section
from clients.protocol.instructions import Tally
from fugas_app.store.files import (
    RESTORE,
    file_name,
    read_stored,
    require_hash,
    to_json,
    write_whole,
)
from fugas_app.store.sum_files import SUMS, SumFiles
from fugas_app.store.tensors import read_arrays, read_model, write_arrays
from strategies.core.updates import Vector, Weights

Row = dict[str, Any]

STAGES = ("unlearned", "recovered", "returned")
RELAPSE = "relapse"
INITIAL, FROZEN = "initial.safetensors", "frozen.safetensors"
FIRST_STATE = "strategy.safetensors"
"""In the folder of a user's own app: its strategy's attributes before all training."""
SITE_SUMS = "site-sums"
SERVER_STATE = "server-optimizer.safetensors"


class Summary(Section):
    """What a finished phase cost, and what it says of its result: the file phase.json."""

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
    """The files of its sums."""
    sha256: str | None = None
    """Of its model."""
    inputs: str | None = None
    """As `Phase.inputs`."""
    told_poison: bool = False
    """Whether the method was told which samples were poisoned."""
    replayed: bool = False
    """Whether it ran the training again, in full and by the training's own rule."""


@dataclass(frozen=True)
class Scores:
    """What clients reported about one model."""

    tallies: dict[str, Tally]
    arrays: dict[str, Vector] = field(default_factory=dict)
    """As in `Learner.scores`, joined over the forgetting clients."""


@dataclass(frozen=True)
class Checkpoint:
    """All that a phase needs to go on after its last finished round."""

    weights: Weights
    memory: dict[str, Vector]
    rows: list[Row]
    inputs: str | None = None
    summed: Sequence[str] = ()
    """The files of the sums that belong to it."""
    server_state: dict[str, Vector] = field(default_factory=dict)


class PhaseFolder:
    """Reads and writes the files of one phase."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.history = path / "history.safetensors"
        self.server_state = path / SERVER_STATE
        self.scores_file = path / "scores.safetensors"
        self.landscape = path / "landscape.safetensors"
        self.checkpoint_file = path / "checkpoint.safetensors"
        self.rounds_file, self._summary = path / "rounds.jsonl", path / "phase.json"

    @property
    def done(self) -> bool:
        """Whether the phase has run to its end."""
        return self._summary.exists()

    def summary(self) -> Summary:
        """Read phase.json, which only a finished phase has."""
        return read_stored(self._summary, lambda p: Summary.model_validate_json(p.read_bytes()))

    def weights(self) -> Weights:
        """Read the finished model, after checking its hash."""
        if expected := self.summary().sha256:
            require_hash(self.model, expected)
        return read_model(self.model)

    def made_from(self, inputs: str) -> bool:
        """Whether what it holds, if anything, is whole and can serve for these inputs."""
        try:
            if self.done:
                self.weights()
                # A purge deletes the scores of an interrupted request too.
                return self.scores_file.exists() and self.summary().inputs in (None, inputs)
            checkpoint = self.checkpoint()
        except InputError:
            return False
        return checkpoint is None or checkpoint.inputs in (None, inputs)

    def discard(self) -> None:
        """Delete the phase, beginning with the files that make it count."""
        self._summary.unlink(missing_ok=True)
        self.checkpoint_file.unlink(missing_ok=True)
        if self.path.exists():
            shutil.rmtree(self.path)

    def rows(self) -> list[Row]:
        """Read what was noted of each round."""
        if not self.rounds_file.exists():
            return []
        return read_stored(
            self.rounds_file, lambda p: list(map(json.loads, p.read_bytes().splitlines()))
        )

    def write_rows(self, rows: list[Row]) -> None:
        """Store what was noted of each round."""
        write_whole(self.rounds_file, "".join(map(to_json, rows)))

    def scores(self) -> Scores:
        """Read what the clients reported about the model."""
        arrays, tallies = read_arrays(self.scores_file)
        return Scores({client: Tally.model_validate(t) for client, t in tallies.items()}, arrays)

    def write_scores(self, scores: Scores) -> None:
        """Store what the clients reported about the model."""
        tallies = {client: tally.model_dump() for client, tally in scores.tallies.items()}
        write_arrays(self.scores_file, scores.arrays, tallies)

    def sums(self, cached: bool = True) -> SumFiles | None:
        """The clients' sums, or None if this model has no record of them."""
        if not (self.path / SUMS).is_dir():
            return None
        if self.done:  # Finishing may write them once more, as if in a further round.
            reached, summed = (summary := self.summary()).rounds + 1, summary.summed
        elif self.checkpoint_file.exists():
            reached, summed = (facts := self._checkpoint()[1])["round"], facts.get("summed", ())
        else:
            return None
        sums = SumFiles(self.path, reached, cached)
        if sums.names() != list(summed):
            raise InputError(
                f"{sums.path} lacks a file, or has one that does not belong there. Restore it from "
                "a backup, or delete that folder to go on without the record."
            )
        return sums if sums.are_usable else None

    def rounds_reached(self) -> int:
        """How many rounds have been run and stored."""
        if self.done:
            return self.summary().rounds
        return self._checkpoint()[1]["round"] if self.checkpoint_file.exists() else 0

    def _checkpoint(self) -> tuple[dict[str, Vector], Any]:
        return read_arrays(self.checkpoint_file, "Delete it, and its phase will begin anew.")

    def checkpoint(self) -> Checkpoint | None:
        """Read the checkpoint of an unfinished phase, if it has one."""
        if not self.checkpoint_file.exists():
            return None
        arrays, facts = self._checkpoint()
        weights = [arrays.pop(f"weights/{index}") for index in range(facts["arrays"])]
        memory, server = (
            {name.removeprefix(kind): a for name, a in arrays.items() if name.startswith(kind)}
            for kind in ("memory/", "server/")
        )
        if len(rows := self.rows()[: facts["round"]]) < facts["round"]:
            raise InputError(f"{self.rounds_file} is cut short. {RESTORE}")
        return Checkpoint(weights, memory, rows, facts.get("inputs"), server_state=server)

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Store a round, so that the phase can go on from it."""
        # The rows go first: one row too many is cut on resuming, but one too few would be lost.
        self.write_rows(checkpoint.rows)
        arrays = {f"weights/{index}": array for index, array in enumerate(checkpoint.weights)}
        arrays |= {f"memory/{name}": array for name, array in checkpoint.memory.items()}
        arrays |= {f"server/{name}": array for name, array in checkpoint.server_state.items()}
        facts = {"round": len(checkpoint.rows), "arrays": len(checkpoint.weights)}
        belongs = {"inputs": checkpoint.inputs, "summed": checkpoint.summed}
        write_arrays(self.checkpoint_file, arrays, facts | belongs)

    def borrow(self, other: "PhaseFolder", measured: Collection[str] = ()) -> None:
        """Take over a finished phase's rounds, so that only its scoring is left to do.

        `measured` are the keys of its rows that depended on another request.
        """
        weights, sums = other.weights(), other.sums()
        if sums:
            sums.copy_to(self.path)
        rows = [{k: v for k, v in row.items() if k not in measured} for row in other.rows()]
        memory = read_arrays(other.history)[0] if other.history.exists() else {}
        self.write_checkpoint(Checkpoint(weights, memory, rows, None, sums.names() if sums else ()))

    def finish(self, summary: Summary) -> None:
        """Mark the phase as finished, and delete its checkpoint."""
        write_whole(self._summary, to_json(summary.model_dump(), indent=1))
        self.checkpoint_file.unlink(missing_ok=True)


def staged_rows(phases: Mapping[str, PhaseFolder]) -> list[Row]:
    """The rounds of several phases in turn, each with the name of its stage."""
    return [row | {"stage": stage} for stage, phase in phases.items() for row in phase.rows()]


class SeedFolder:
    """One seed of a comparison, as one of its requests sees it."""

    def __init__(self, out: Path, seed: int, request: int = 0) -> None:
        shared = out / f"seed-{seed}"
        self.path = shared / f"request-{request}" if request else shared
        self.pretraining = PhaseFolder(shared / "original")
        self.original = PhaseFolder(self.path / "original")
        """The pretrained model, scored on this request's data."""
        self.second_retrain = self.path / "second-retrain"
        self.initial = shared / INITIAL
        self.frozen = shared / FROZEN
        self.pictures = shared / "pictures.safetensors"

    def method(self, label: str) -> Path:
        """The folder of a method's phases."""
        return self.path / "methods" / file_name(label)
