"""What can keep a method from taking the clients' sums back, and what it does then."""

from enum import IntEnum
from typing import NamedTuple


class Obstacle(IntEnum):
    """Why the sums cannot simply be taken back. Checkpoints store these numbers."""

    NONE = 0
    UNRECORDED = 1
    SPREAD = 2
    MISMATCH = 3
    OUTDATED = 4
    TRIED = 5


CAUSES = {
    Obstacle.UNRECORDED: "There was no record of what the data added",
    Obstacle.SPREAD: "The clients with this data also hold most of the rest, so their sums had to "
    "stay",
    Obstacle.MISMATCH: "The recorded sums did not add up to the model",
    Obstacle.OUTDATED: "An earlier release had recorded the sums without the model's weight decay "
    "or shrinking",
    Obstacle.TRIED: "An earlier attempt had not satisfied the audit",
}


class Way(NamedTuple):
    """How a request is honoured: by taking sums back, or else what stands in the way of that."""

    obstacle: int = Obstacle.NONE
    rewinds: bool = False
    """Whether to rewind along the data's inputs, in place of shrinking all that was learnt."""

    @property
    def shrinks(self) -> bool:
        """Whether all that was learnt is shrunk, and then learnt again."""
        return bool(self.obstacle) and not self.rewinds
