"""What a strategy knows about its phase, apart from the method's own settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from clients.protocol.instructions import Removal
from strategies.core.updates import Vector, Weights


@dataclass(frozen=True)
class Training:
    """What is left of the original training, for the methods that start over or rewind."""

    initial: Weights
    rounds: int
    history: Mapping[str, Vector] = field(default_factory=dict)
    """`Train.memory`: per client, rows of (round, the norm of its update in each layer)."""
    drawn: bool = True
    """Whether `initial` was drawn at random. Weights from elsewhere may hold the data to forget."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    rate: float = 0.05
    """With `batch_size` and `epochs`: how retained clients train."""
    batch_size: int = 32
    epochs: float = 1
    seed: int = 0
    phase: str = "unlearn"
    rounds_before: int = 0
    """Rounds of this phase that were run earlier. Numbering goes on from there."""
    excluded: Removal = field(default_factory=Removal)
    """What earlier requests removed. It takes part in no round."""
    clients_per_round: int | None = None
    """How many retained clients to sample. Forgetting clients always take part in unlearning."""
    quorum: float = 0.5
    """The share of the asked retained clients that must answer."""
    min_clients: int = 1
    """Under Flower's own server: how many clients to wait for, for at most `wait` seconds."""
    wait: int = 120
    trainable: tuple[bool | None, ...] = ()
    """The model's layout, as in `FitReport`. By default it is learnt from the clients."""
    training: Training | None = None
