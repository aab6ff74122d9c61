"""Read the targets of a torch data set whose task has no classes."""

from collections.abc import Callable

import numpy as np

from clients.common.errors import InputError
from clients.data.samples import Array
from clients.protocol.problems import REGRESSION

MOST_BYTES = 2 << 30
_PROBES = 8


def read_targets(read: Callable[[int], Array], count: int, task: str) -> Array:
    """Read all `count` targets into one array. Unlike the inputs, they stay in memory."""
    first = read(0)
    if first.dtype.kind not in "biuf":
        raise InputError("a target must be a number or a tensor of numbers.")
    if task == REGRESSION and first.size != 1:
        raise InputError(
            f"a regression has one number as its target, not the shape {first.shape}. For more, "
            "write a task of your own."
        )
    if count * first.nbytes > MOST_BYTES:
        raise InputError(f"the targets take more than the limit of {MOST_BYTES >> 30} GiB.")
    targets = [read(row) for row in range(count)]
    for row, target in enumerate(targets):
        if target.shape != first.shape:
            raise InputError(
                f"item {row} has a target of the shape {target.shape}, but the first has "
                f"{first.shape}. Give all targets one shape."
            )
        if not np.isfinite(target).all():
            raise InputError(f"the target of item {row} is NaN or infinite. Mend or drop it.")
    if any(not np.array_equal(read(row), targets[row]) for row in range(min(count, _PROBES))):
        raise InputError(
            "its targets change from one reading to the next, but are read only once. Take the "
            "random transforms off them."
        )
    stacked = np.stack(targets)
    if task == REGRESSION:
        return stacked.reshape(-1).astype(np.float32)
    return stacked.astype(np.float32) if stacked.dtype.kind == "f" else stacked
