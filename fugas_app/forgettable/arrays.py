"""A model of which only its `ArrayRecord` is known: which arrays have sums, and its file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.common import Parameters

from clients.common.errors import InputError, quoted
from fugas_app.store.tensors import ModelCard, file_content, read_arrays
from strategies.core.layout import flattened
from strategies.core.replies import is_finite, views
from strategies.core.updates import Vector, Weights

_STATISTIC = re.compile(r"(running|moving)_(mean|var|variance)|num_batches_tracked")
_EMBEDDING = re.compile(r"emb\w*[./]weight$|\b(wte|wpe)\b", re.IGNORECASE)

Arrays = Mapping[str, Vector]


def as_numpy(record: ArrayRecord) -> dict[str, Vector]:
    """Give read-only views of a record's arrays, which outlast any change to the record."""
    return dict(zip(record, views(Parameters([a.data for a in record.values()], "")), strict=True))


def as_record(arrays: Arrays) -> ArrayRecord:
    """Put named arrays into one of Flower's records."""
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def are_equal(first: Arrays, second: Arrays) -> bool:
    """Tell whether two models have the same values, to the precision of the first.

    Loading a model into torch, and taking it out again, changes the types of some arrays.
    """

    def same(one: Vector, other: Vector) -> bool:
        if one.shape != other.shape:
            return False
        if one.dtype.kind != "f" and other.dtype.kind == "f":
            return bool(np.allclose(one, other, rtol=0, atol=1))
        return np.array_equal(one, other.astype(one.dtype), equal_nan=True)

    return first.keys() == second.keys() and all(same(first[n], second[n]) for n in first)


def require_storable(arrays: Arrays) -> None:
    """Refuse arrays that a safetensors file cannot hold."""
    for name, array in arrays.items():
        try:
            if name in ("", "__metadata__"):
                raise ValueError("that name is reserved")
            if array.dtype.kind not in "biuf":
                raise ValueError(f"it holds {array.dtype}, and not real numbers")
            file_content({name: array.reshape(-1)[:1]})
        except Exception as error:
            raise InputError(f"the array {quoted(name)} cannot be stored: {error}.") from None


def unnamed_statistics(arrays: Arrays) -> set[str]:
    """Find BatchNorm's running means and variances by their place, as the older API has no names.

    They end a row of vectors of one length: before a count in torch, and four or more in Keras.
    """
    rows = [list(names) for _, names in groupby(arrays, lambda name: arrays[name].shape)]
    found: set[str] = set()
    for row, after in pairwise([*rows, []]):
        last, has_count = arrays[row[-1]], bool(after) and arrays[after[0]].ndim == 0
        if last.ndim == 1 and len(row) >= (2 if has_count else 4) and (last > 0).all():
            found.update(name for name in row[-2:] if name.isdecimal())
    return found


def _inputs_come_first(arrays: Arrays) -> bool:
    """Keras, JAX and most NumPy code store a weight as inputs × outputs. Its bias shows that."""
    votes = 0
    for weight, bias in pairwise(arrays.values()):
        if weight.ndim > 1 and bias.ndim == 1:
            votes += (len(bias) == weight.shape[-1]) - (len(bias) == weight.shape[0])
    return votes > 0


@dataclass(frozen=True)
class SummedArrays:
    """The arrays that have sums: those of floats, apart from a norm layer's statistics."""

    shapes: Mapping[str, tuple[int, ...]]
    dtype: np.dtype
    inputs_first: bool
    positive: frozenset[str]
    """Vectors that began as ones. One of them may be a variance that its name does not show."""

    @classmethod
    def of(cls, initial: Arrays) -> "SummedArrays":
        """Decide from the model as it was before all training."""
        floats = {
            name: array
            for name, array in initial.items()
            if array.dtype.kind == "f" and array.size and not _STATISTIC.search(name)
            if is_finite(array)  # An attention mask may hold infinity.
        }
        return cls(
            {name: array.shape for name, array in floats.items()},
            np.result_type(np.float32, *{array.dtype for array in floats.values()}),
            _inputs_come_first(floats),
            frozenset(name for name, a in floats.items() if a.ndim == 1 and (a == 1).all()),
        )

    def mismatch(self, arrays: Arrays) -> str | None:
        """Name an array that these lack, or that has another shape here."""
        wrong = (n for n, shape in self.shapes.items() if np.shape(arrays.get(n, [[]])) != shape)
        return next(wrong, None)

    def layers(self, arrays: Arrays) -> Weights:
        """The summed arrays, each as a matrix or a vector."""

        def shape(array: Vector) -> tuple[int, ...]:
            if array.ndim < 2:
                return (-1,)
            return (-1, array.shape[-1]) if self.inputs_first else (len(array), -1)

        chosen = (arrays[name].astype(self.dtype, copy=False) for name in self.shapes)
        return [array.reshape(shape(array)) for array in chosen]

    def vector(self, arrays: Arrays) -> Vector:
        """Join the summed arrays into one vector."""
        return flattened(self.layers(arrays))

    def transposed(self) -> list[int]:
        """The places, in `layers`, of the matrices whose inputs are their rows."""
        return [p for p, n in enumerate(self.shapes) if self.inputs_first or _EMBEDDING.search(n)]

    def with_vector(self, arrays: Arrays, vector: Vector) -> dict[str, Vector]:
        """The arrays, with the summed ones replaced by the vector's values."""
        changed, offset = dict(arrays), 0
        for name in self.shapes:
            old = arrays[name]
            new = vector[offset : offset + old.size].reshape(old.shape).astype(old.dtype)
            offset += old.size
            is_positive = name in self.positive and (old > 0).all()
            changed[name] = np.where(new <= 0, old, new) if is_positive else new
        return changed

    def write(self, path: Path, arrays: Arrays) -> None:
        """Write a model file, with the arrays as they are."""
        flags = tuple(True if name in self.shapes else None for name in arrays)
        ModelCard(tuple(arrays), flags, {"own-app": True}).write(path, list(arrays.values()))


def differing_array(first: Arrays, given: Arrays) -> str | None:
    """Name an array by which two models differ in their form, unless they may, as trees do."""
    summed, unshared = SummedArrays.of(first), given.keys() ^ first.keys()
    return (summed.mismatch(given) or min(unshared, default=None)) if summed.shapes else None


def read_named(path: Path) -> dict[str, Vector]:
    """Read a model file's arrays by name, in their order."""
    arrays, facts = read_arrays(path)
    return {name: arrays[name] for name in facts["layers"]}
