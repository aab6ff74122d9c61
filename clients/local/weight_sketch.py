"""Tell whether two machines hold the same weights, up to rounding.

Processors round a random draw, or a sine, differently in its last bit, which changes any hash. A
count sketch (Charikar et al., 2002) is linear, so it changes only as much as the weights do.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence

import numpy as np

_BUCKETS = 16
_CHUNK = 1 << 20
_TOLERANCE = 5e-5
"""Relative to a tensor's norm. Rounding to float32 moves it by 3e-8, and to float16 by 2e-4."""


def _tensor_sketch(name: str, array: np.ndarray) -> np.ndarray:
    """Sketch a tensor's direction and its norm, so that a small tensor counts like a large one."""
    values = array.reshape(-1)
    sums = np.zeros(_BUCKETS)
    squares = 0.0
    for start in range(0, len(values), _CHUNK):
        chunk = np.nan_to_num(values[start : start + _CHUNK]).astype(np.float64)
        chunk = np.pad(chunk, (0, -len(chunk) % _BUCKETS))
        # A hash gives the signs, since NumPy's generators may change between its versions.
        bits = hashlib.shake_128(f"{name} {array.shape} {start}".encode()).digest(len(chunk) // 8)
        signs = 2.0 * np.unpackbits(np.frombuffer(bits, np.uint8)) - 1
        sums += (signs * chunk).reshape(-1, _BUCKETS).sum(axis=0)
        squares += float(chunk @ chunk)
    if not squares:
        return sums
    norm = math.sqrt(squares)
    weights = np.frombuffer(hashlib.shake_128(name.encode()).digest(_BUCKETS), np.int8) / 256
    return sums / norm + weights * math.log(norm)


def sketch_of(arrays: Iterable[tuple[str, np.ndarray]]) -> tuple[float, ...]:
    """Reduce named arrays, in any order, to a few numbers."""
    total = sum((_tensor_sketch(name, array) for name, array in arrays), np.zeros(_BUCKETS))
    return tuple(total.round(7).tolist())


def sketches_agree(first: Sequence[float], second: Sequence[float]) -> bool:
    """Tell whether two sketches are of arrays that differ by no more than rounding."""
    return math.dist(first, second) < _TOLERANCE
