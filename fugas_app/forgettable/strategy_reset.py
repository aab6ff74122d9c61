"""Put a user's strategy back to where it began, so that no old model reaches a new one."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from flwr.serverapp.strategy import Strategy

from fugas_app.forgettable import strategy_state as state
from fugas_app.forgettable.arrays import Arrays
from fugas_app.forgettable.packing import arrays_in, checksum, packed, unpacked, with_arrays
from fugas_app.store.tensors import read_arrays, write_arrays
from strategies.core.updates import Vector

_FIRST_NORM = 0.1
"""The norm at which Flower's adaptive clipping begins, unless it is told another."""


def write_packed(path: Path, value: Any) -> None:
    """Store a value that `packed` can take."""
    write_arrays(path, packed(value))


def read_packed(path: Path) -> Any:
    """Read what `write_packed` stored."""
    return unpacked(read_arrays(path)[0])


def _is_copy(array: Vector, of: Vector) -> bool:
    if array.shape != of.shape or array.dtype.kind != "f":
        return array.shape == of.shape and np.array_equal(array, of)
    return np.array_equal(array.astype("f4"), of.astype("f4"))


def is_like(model: Arrays, array: Vector) -> bool:
    """Whether an array has the form of the model's largest, or of all in one vector."""
    largest = max(model.values(), key=np.size, default=np.zeros(0))
    shapes = largest.shape, (sum(map(np.size, model.values())),)
    return array.dtype.kind == "f" and array.shape in shapes


def first_state_of(strategy: Strategy, model: Arrays) -> tuple[dict[str, Any], list[str]]:
    """The attributes of a strategy that may have trained unseen, and which could be its state."""
    first = state.storable(strategy)
    names = [n for n, value in first.items() if any(is_like(model, a) for a in arrays_in(value))]
    for prefix, part in state.central_dp(strategy).items():
        # Nobody types more than six digits, so such a norm has adapted to the sites' updates.
        if "clip_norm_lr" in vars(part) and float(f"{part.clipping_norm:g}") != part.clipping_norm:
            first[f"{prefix}clipping_norm"] = _FIRST_NORM
        names += [f"{prefix}clipping_norm"] * ("clip_norm_lr" in vars(part))
    return first, names


def has_own_vector(strategy: Strategy, model: Arrays) -> bool:
    """Whether a strategy keeps something of the model's shape that is no copy of it."""
    largest, flowers = max(model.values(), key=np.size), state.unused_state(strategy, model)
    own = (value for name, value in state.storable(strategy).items() if name not in flowers)
    alike = (array for value in own for array in arrays_in(value) if array.shape == largest.shape)
    return any(np.linalg.norm(array - largest) > np.linalg.norm(largest) / 2 for array in alike)


def following(value: Any, first: Arrays, model: Arrays) -> Any:
    """A value that is a copy of the whole `first` model becomes one of `model`."""
    held = arrays_in(value)
    if len(held) == len(first) == len(model) and all(map(_is_copy, held, first.values())):
        return with_arrays(value, model.values())
    return value


class OldArrays:
    """Knows the arrays of a run's old models, wherever a strategy keeps a copy of one."""

    def __init__(self, models: Collection[Arrays], new: Arrays) -> None:
        pairs = (pair for arrays in (new, *models) for pair in arrays.items())
        self._known = [(n, a) for n, a in pairs if n in new and a.dtype.kind == "f" and a.any()]
        self._new = new

    def _new_for(self, array: Vector) -> Vector | None:
        found = (self._new[name] for name, old in self._known if _is_copy(array, old))
        return next((new.astype(array.dtype) for new in found), None)

    def replaced_in(self, value: Any, emptied: bool = False) -> Any:
        """Put the new arrays in place of the old. If `emptied`, others of their shape become 0."""
        shapes = {array.shape for array in self._new.values() if array.ndim}

        def replaced(array: Vector) -> Vector:
            if array.dtype.kind == "f" and (new := self._new_for(array)) is not None:
                return new
            is_shaped = array.shape in shapes or is_like(self._new, array)
            return 0 * array if emptied and array.dtype.kind == "f" and is_shaped else array

        return with_arrays(value, map(replaced, arrays_in(value)))

    def are_in(self, value: Any, or_alike: bool = False) -> bool:
        """Whether an object of any kind holds one, or with `or_alike` one that may stem from it."""
        if checksum(value) is not None:
            return checksum(self.replaced_in(value)) != checksum(value)
        for array in (array for array in state.tensors_in(value) if array.dtype.kind == "f"):
            if (new := self._new_for(array)) is not None:
                if not _is_copy(array, new):
                    return True
            # A module that holds other weights may be newly built, to evaluate or save models.
            elif or_alike and not callable(value) and is_like(self._new, array) and array.any():
                return True
        return False
