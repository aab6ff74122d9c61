"""Canaries as items of a user's own data set, read from a loss per sample."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from clients.common.errors import InputError
from clients.data.planted.canaries import (
    canary_images,
    canary_labels,
    canary_rows,
    canary_texts,
    canary_trace,
)
from clients.data.planted.tracer import coarse_spread
from clients.data.samples import Array
from clients.data.site_key import SiteKey
from clients.protocol.instructions import Trace

_BATCH = 64


def _like(old: Any, new: Any) -> Any:
    """Give a canary's input or label the type that a real sample's has."""
    if isinstance(old, torch.Tensor):
        return torch.tensor(new).to(old).reshape(old.shape)
    if isinstance(old, np.ndarray):
        return np.array(new, old.dtype).reshape(old.shape)
    return type(old)(new)


def _is_class(label: Any, classes: int) -> bool:
    is_array = isinstance(label, torch.Tensor | np.ndarray)
    if not (np.prod(label.shape) == 1 if is_array else isinstance(label, int | float | np.number)):
        return False
    return (label.item() if is_array else label) in range(classes)


def _label_field(items: Sequence[Any], field: str | int | None, classes: int) -> str | int:
    """The place of the label. Any third field would have to be copied from a real sample."""
    first = items[0]
    names = (
        [] if field is None else list(first if isinstance(first, Mapping) else range(len(first)))
    )
    others = [name for name in names if name != field]
    if len(others) != 1 or not all(_is_class(item[others[0]], classes) for item in items):
        raise InputError(
            "canaries need samples that hold an input and nothing else but a class number from 0 "
            f"to {classes - 1}. Check classes=, drop the other fields, or leave canaries= out."
        )
    return others[0]


def _made_up_inputs(inputs: Array, key: SiteKey, count: int) -> Array:
    """Make inputs on the coarse scale of these real ones."""
    shape = inputs.shape[1:]
    channels = 1 if len(shape) == 3 and shape[0] <= shape[2] else -1
    inputs = np.moveaxis(inputs, channels, -1) if len(shape) in (1, 3) else inputs.reshape(-1, 1)
    spread = coarse_spread(inputs)
    spread = np.where(spread > 0, spread, spread.max() or 1)
    centre = np.round(2 * inputs.reshape(-1, len(spread)).mean(axis=0) / spread) * spread / 2
    levels = list(zip(centre, spread, strict=True))
    if len(shape) != 3:
        return canary_rows(key, count, shape, levels)
    height, width, depth = inputs.shape[1:]
    images = canary_images(key, count, (depth, height, width), levels)
    return np.ascontiguousarray(np.moveaxis(images, -1, channels))


class DatasetCanaries:
    """A site's canaries, in the form of the real `items`, whose input is at `field`.

    `inputs` holds those items' inputs, and is None if they are texts.
    """

    def __init__(
        self,
        items: Sequence[Any],
        field: Any,
        inputs: Array | None,
        key: SiteKey,
        count: int,
        classes: int,
    ) -> None:
        self._first, self._key, self._classes = items[0], key, classes
        self._fields = field, _label_field(items, field, classes)
        self._inputs = (
            canary_texts(key, count) if inputs is None else _made_up_inputs(inputs, key, count)
        )
        self._labels = canary_labels(key, count, classes)

    def item(self, number: int, label: int | None = None) -> Any:
        """Return one canary, with the label that the key drew unless another is given."""
        new = self._inputs[number], self._labels[number] if label is None else label
        first = self._first
        made = {name: _like(first[name], v) for name, v in zip(self._fields, new, strict=True)}
        if isinstance(first, Mapping):
            return {name: made[name] for name in first}
        return getattr(first, "_make", type(first))([made[0], made[1]])

    def read(self, losses_of: Callable[[Sequence[Any]], Array]) -> Trace:
        """Read a model's z. A canary's loss under each label stands in for that label's logit."""
        pairs = list(np.ndindex(len(self), self._classes))
        batches = (pairs[low : low + _BATCH] for low in range(0, len(pairs), _BATCH))
        losses = np.concatenate([losses_of([self.item(*p) for p in batch]) for batch in batches])
        if not np.isfinite(losses).all():
            return Trace(problem="its audit hook gave a loss that is NaN or infinite")
        return canary_trace(-losses.reshape(len(self), -1), self._key)

    def __len__(self) -> int:
        return len(self._labels)
