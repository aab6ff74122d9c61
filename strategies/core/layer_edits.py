"""A method's own edit of named layers, made on the server."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from clients.common.errors import quoted, suggestion
from strategies.core.errors import DivergedError, RoundError
from strategies.core.replies import all_finite
from strategies.core.updates import Vector, Weights

Layers = Mapping[str, Vector]


def edited(
    weights: Weights, names: Sequence[str], edit: Callable[[Layers], Layers | None]
) -> Weights | None:
    """Apply a method's `edit` to the named layers, and check the result.

    Returns None if the method makes no edit in this round.
    """
    layers = dict(zip(names or map(str, range(len(weights))), weights, strict=True))
    if (changes := edit(dict(layers))) is None:
        return None
    for name, array in changes.items():
        if name not in layers:
            raise RoundError(
                f"the method edits {quoted(name)}, which the model lacks. "
                f"{suggestion(name, layers)}"
            )
        if np.shape(array) != layers[name].shape:
            raise RoundError(
                f"the method gives {quoted(name)} the shape {np.shape(array)}, "
                f"not {layers[name].shape}"
            )
        layers[name] = np.asarray(array, dtype=layers[name].dtype)
    if not all_finite(result := list(layers.values()), weights):
        raise DivergedError("the edited weights hold NaN or infinity")
    return result
