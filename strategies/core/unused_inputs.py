"""Find the weights on inputs that no retained sample sets, such as a rare category or word."""

from collections.abc import Collection

import numpy as np

from strategies.core.layout import flattened
from strategies.core.updates import Vector, Weights


def on_unused_inputs(moved: Weights, transposed: Collection[int]) -> Vector:
    """Return a flat mask of those weights, from the masks of what a round of training `moved`.

    Only the first matrix and the `transposed` ones, such as embeddings, take the data itself.
    """
    first = next((place for place, array in enumerate(moved) if array.ndim > 1), None)
    unused = [np.zeros(array.shape, bool) for array in moved]
    for place, array in enumerate(moved):
        if array.ndim == 2 and (place == first or place in transposed):
            unused[place] |= ~array.any(axis=1 if place in transposed else 0, keepdims=True)
    return flattened(unused)
