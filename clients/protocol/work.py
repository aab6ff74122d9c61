"""The kinds of work that a client can be asked for. Each knows what its reply must look like."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray

_WIDEST_BLOCK = 128


class Work:
    """A kind of work. The client's reply has one array for each of the model's arrays."""

    gives_weights: ClassVar[bool] = False

    def fault(self, theirs: NDArray[Any], ours: NDArray[Any]) -> str | None:
        """Say why the client's array `theirs` cannot answer the model's `ours`, or return None."""
        raise NotImplementedError


class LocalTraining(Work):
    """Train, and reply with the new weights."""

    gives_weights = True

    def fault(self, theirs: NDArray[Any], ours: NDArray[Any]) -> str | None:
        if (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype):
            return None
        return f"is {theirs.dtype} {theirs.shape}, not {ours.dtype} {ours.shape}"


@dataclass(frozen=True)
class Survey(Work):
    """Reply with each layer's input moments: groups × blocks × side × side, or an empty array."""

    most_samples: int

    def fault(self, theirs: NDArray[Any], ours: NDArray[Any]) -> str | None:
        fits = theirs.dtype == "float32" and (not theirs.size or _is_moment(theirs, ours))
        return None if fits else "is not that layer's input moments"


def moment_blocks(width: int) -> tuple[int, int]:
    """Return the number and side of the diagonal blocks that stand for a width × width moment."""
    blocks = math.ceil(width / _WIDEST_BLOCK)
    return blocks, math.ceil(width / blocks)


def _is_moment(moment: NDArray[Any], weight: NDArray[Any]) -> bool:
    if weight.ndim < 2 or moment.ndim != 4 or len(weight) % len(moment):
        return False
    blocks, side = moment_blocks(weight[0].size)
    return moment.shape[1:] == (blocks, side, side) and not (moment.diagonal(0, 2, 3) < 0).any()
