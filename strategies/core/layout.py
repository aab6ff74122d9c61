"""Which of a model's arrays are trainable, and how a step turns into new weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strategies.core.updates import Updates, Vector, Weights


def flattened(arrays: Weights) -> Vector:
    """Join arrays into one vector."""
    return np.concatenate([array.ravel() for array in arrays])


@dataclass(frozen=True)
class Layout:
    """Converts between a model's list of arrays and one vector of its trainable parameters."""

    flags: tuple[bool | None, ...]
    """Per array: True for a trainable parameter, False for a frozen one, None for a buffer."""

    def trainable(self, weights: Weights) -> Weights:
        """Return the trainable arrays."""
        return [array for array, flag in zip(weights, self.flags, strict=True) if flag]

    def layers(self, weights: Weights) -> list[Vector]:
        """Return the trainable arrays, each flattened."""
        return [array.reshape(-1) for array in self.trainable(weights)]

    def vector(self, weights: Weights) -> Vector:
        """Join the trainable arrays into one vector."""
        return np.concatenate(self.layers(weights))

    def shaped(self, vector: Vector, like: Weights) -> Weights:
        """Split a vector into arrays with the shapes of the trainable arrays of `like`."""
        shapes = [array.shape for array in self.trainable(like)]
        parts = np.split(vector, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def with_vector(self, weights: Weights, vector: Vector) -> Weights:
        """The weights, with the trainable ones replaced by the vector's values."""
        new = iter(self.shaped(vector, weights))
        pairs = zip(weights, self.flags, strict=True)
        return [next(new).astype(array.dtype) if flag else array for array, flag in pairs]

    def minus(self, weights: Weights, step: Vector) -> Weights:
        """Return θ − g on the trainable parameters, with everything else left as it is."""
        result, offset = [], 0
        for array, flag in zip(weights, self.flags, strict=True):
            if flag:
                part = step[offset : offset + array.size].reshape(array.shape)
                offset += array.size
                with np.errstate(over="ignore", invalid="ignore"):
                    array = np.asarray(array - part, dtype=array.dtype)
            result.append(array)
        return result

    def with_buffers(
        self, weights: Weights, retained: Sequence[Weights], counts: Sequence[int]
    ) -> Weights:
        """Average float buffers over the retained clients. Integer ones take their maximum."""
        result = list(weights)
        for index, (array, flag) in enumerate(zip(weights, self.flags, strict=True)):
            if flag is not None or not retained:
                continue
            local = [client[index] for client in retained]
            if array.dtype.kind != "f":
                result[index] = np.asarray(np.max(local, axis=0), dtype=array.dtype)
                continue
            # As a mean change, so that a buffer which no client changed keeps its bits.
            start = np.where(np.isfinite(array), array, 0).reshape(-1)
            ends = [[np.where(np.isfinite(array), a, 0).reshape(-1)] for a in local]
            change = Updates([start], ends, counts=counts).weighted_mean().reshape(array.shape)
            result[index] = np.asarray(array - change, dtype=array.dtype)
        return result
