"""What a strategy knows about its phase, apart from the method's own settings."""

from collections.abc import Collection, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from clients.protocol.instructions import Removal
from clients.protocol.recipe import Recipe
from strategies.core.contributions import Sum
from strategies.core.updates import Vector, Weights

Recorded = Literal["norms", "sums"]
"""What training can record for a method. They are `Training.history` and `Training.sums`."""


class Goal(NamedTuple):
    """The held-out error that a retraining must get back to."""

    error: float
    margin: float = 0.005
    """Errors that differ by less than this count as equal."""
    allowance: float = 0
    """How much more error the loss of the forgotten data, and chance, can explain."""


@dataclass(frozen=True)
class Training:
    """What is left of the original training, for the methods that start over or undo."""

    initial: Weights
    rounds: int
    history: Mapping[str, Vector] = field(default_factory=dict)
    """`Train.memory`: per client, rows of (round, the norm of its update in each layer)."""
    drawn: bool = True
    """Whether `initial` was drawn at random, or is public. Other weights may hold the data."""
    recipes: Mapping[int, Recipe] = field(default_factory=dict)
    """If the recipe changed on the way: each one, by the first round that used it."""
    sums: Mapping[str, Sum] = field(default_factory=dict)
    """The record that `Plan.sums` kept in the phase that made the model."""
    holders: Collection[str] = ()
    """Clients known to have held data to forget, even if they are away or have deleted it."""
    goal: Goal | None = None
    """From the retained clients' held-out score at the end of the training."""

    def bytes_of(self, records: Collection[Recorded]) -> int:
        """The size of these records, which a comparison reports as a method's storage."""
        total = sum(rows.nbytes for rows in self.history.values()) if "norms" in records else 0
        if "sums" in records and self.sums:
            total += len(self.sums) * next(iter(self.sums.values())).vector.nbytes
        return total


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The circumstances of a phase: how clients train, what is barred, and what is recorded."""

    recipe: Recipe = field(default_factory=Recipe)
    """How retained clients train."""
    seed: int = 0
    phase: str = "unlearn"
    rounds_before: int = 0
    """Rounds of this phase that were run earlier. Numbering goes on from there."""
    excluded: Removal = field(default_factory=Removal)
    """What earlier requests removed. It takes part in no round."""
    quorum: float = 0.5
    """The share of the asked retained clients that must answer."""
    min_clients: int = 1
    """Under Flower's own server: how many clients to wait for, for at most `wait` seconds."""
    wait: int = 120
    trainable: tuple[bool | None, ...] = ()
    """The model's layout, as in `FitReport`. By default it is learnt from the clients."""
    layers: tuple[str, ...] = ()
    """The names of the model's arrays, as in its state dict. By default "0", "1" and so on."""
    transposed: tuple[str, ...] = ()
    """The names of the arrays whose inputs are their rows, as in `nn.Embedding`."""
    training: Training | None = None
    sums: MutableMapping[str, Sum] | None = None
    """If given, each round adds to it what each retained client added to the model."""
