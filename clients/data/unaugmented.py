"""Read a user's training set as the test set is read, without its random transforms.

A membership attack must not be able to tell the two apart by how they were prepared.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from clients.data.readers.torch_datasets import labels_at, stream_of
from clients.data.samples import Array, DictInputs, Samples, Stream
from clients.data.seeding import seed_everything

PROBES = 32


def prepared_like(train: Samples, test: Samples) -> Samples | None:
    """Return the training samples, read with the test set's transforms.

    The result is None if the training set has random transforms that cannot be switched off.
    """
    ours, theirs = train.source, test.source
    if not (isinstance(ours, Stream) and isinstance(theirs, Stream)) or ours.dataset is None:
        return train
    if ours is theirs or not _is_random(ours):
        return train
    # First the transforms. A data set that augments by a switch also needs the test set's switches.
    for swapped in (callable, lambda value: callable(value) or isinstance(value, bool)):
        with suppress(Exception):  # The user's code was not written for this, and may refuse.
            dataset = _copy_with(ours.dataset, _attributes(theirs.dataset), swapped)
            copied = stream_of(dataset, ragged=ours.shape[1:] == (0,))
            if _same_samples(ours, copied) and _is_random(copied) == _is_random(theirs):
                return replace(train, source=copied)
    return None


def _probes(stream: Stream) -> Array:
    return np.linspace(0, stream.shape[0] - 1, PROBES).astype(int)


def _is_random(stream: Stream) -> bool:
    seed_everything(0)
    readings = [stream[_probes(stream)] for _ in range(2)]
    if isinstance(stream, DictInputs):
        readings = [
            np.concatenate([a.ravel() for item in r for a in item.values()]) for r in readings
        ]
    return not np.array_equal(readings[0], readings[1], equal_nan=True)


def _same_samples(first: Stream, second: Stream) -> bool:
    rows = _probes(first).tolist()
    return first.shape == second.shape and labels_at(first.dataset, rows) == labels_at(
        second.dataset, rows
    )


def _wrapped(value: Any) -> Iterator[Any]:
    """Yield the data sets in an attribute, such as a `Subset`'s or a `ConcatDataset`'s."""
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, Dataset):
            return
        yield item


def _attributes(dataset: Any) -> dict[str, Any]:
    """Collect the attributes of a data set and of all it wraps. The outermost that is set wins."""
    found = dict(vars(dataset))
    for inner in (inner for value in vars(dataset).values() for inner in _wrapped(value)):
        found |= {k: v for k, v in _attributes(inner).items() if found.get(k) is None}
    return found


def _copy_with(dataset: Any, theirs: dict[str, Any], swapped: Callable[[Any], bool]) -> Any:
    """Copy a data set, and take from `theirs` each attribute that `swapped` selects."""
    copied = copy.copy(dataset)
    for name, value in vars(dataset).items():
        if inner := [_copy_with(item, theirs, swapped) for item in _wrapped(value)]:
            setattr(copied, name, inner if isinstance(value, list) else inner[0])
        elif name in theirs and swapped(value):
            setattr(copied, name, theirs[name])
    return copied
