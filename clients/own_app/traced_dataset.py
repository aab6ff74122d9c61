"""Plant the tracer, and for a classifier canaries, in a user's own data set."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import Context

from clients.common.errors import InputError, quoted
from clients.data.planted.tracer import Pattern, coarse_spread
from clients.data.samples import Array
from clients.data.site_key import SiteKey
from clients.own_app.dataset_canaries import DatasetCanaries
from clients.own_app.site_id import site_id
from clients.protocol.canaries import MOST_CANARIES

_PROBES = 64


def _key_of(context: Context) -> SiteKey:
    config, site = context.node_config, site_id(context)
    if "tracer-key" in config:
        return SiteKey.read_or_create(Path(str(config["tracer-key"])).expanduser())
    return SiteKey.of_this_user(site) if "client-id" in config else SiteKey.simulated(0, site)


def _is_float(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() and value.ndim > 0
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim > 0


def _input_field(item: Any, field: str | int | None, or_text: bool) -> str | int | None:
    """The place of the input in an item. None if the item is the input itself."""
    if field is None and _is_float(item):
        return None
    fields: dict[Any, Any] = {}
    if isinstance(item, Mapping | tuple | list):
        fields = dict(item) if isinstance(item, Mapping) else dict(enumerate(item))
    # In a tuple, a float after an input of token ids would be the target.
    usual = list(fields) if isinstance(item, Mapping) else [0]
    for name in usual if field is None else [field]:
        if _is_float(fields.get(name)) or (or_text and isinstance(fields.get(name), str)):
            return name
    where = "the samples' input" if field is None else f"the field {quoted(field)}"
    raise InputError(
        f"TracedDataset adds noise to a tensor or array of floats, and {where} is none. Wrap the "
        "data set after its ToTensor transform, or name the input with field=. A text can have "
        "canaries alone, with strength=0."
    )


def _check_amounts(strength: float, block: int, canaries: int, classes: int, repeats: int) -> None:
    if not (0 <= strength <= 2 and block >= 1 and (strength or canaries)):
        raise InputError(
            "TracedDataset needs a strength above 0 and up to 2, and block >= 1. With canaries, "
            "the strength may be 0."
        )
    if canaries and not (0 < canaries <= MOST_CANARIES and classes >= 2 and repeats >= 1):
        raise InputError(
            f"TracedDataset takes up to {MOST_CANARIES:,} canaries, with repeats >= 1, and with "
            "the model's number of classes as classes=."
        )


def _as_numpy(value: Any) -> Array:
    return value.detach().cpu().double().numpy() if isinstance(value, torch.Tensor) else value


class TracedDataset(torch.utils.data.Dataset[Any]):
    """A map-style data set, with the site's secret noise added to each sample's input.

    The input is a tuple's first entry or a dict's first array of floats, unless `field` names it.
    `strength` is the noise's standard deviation as a share of the data's. In an image, squares of
    `block` pixels share one draw. A sample's noise follows from its index, so keep their order.

    For a classifier of `classes` classes, `canaries` made-up samples follow the real ones,
    `repeats` times over. `len(traced.dataset)` counts the real ones alone.
    """

    def __init__(
        self,
        dataset: Any,
        context: Context,
        strength: float = 0.25,
        *,
        block: int = 4,
        field: str | int | None = None,
        canaries: int = 0,
        classes: int = 0,
        repeats: int = 2,
    ) -> None:
        _check_amounts(strength, block, canaries, classes, repeats)
        if isinstance(dataset, torch.utils.data.IterableDataset) or not len(dataset):
            raise InputError("TracedDataset needs a map-style data set with at least one sample.")
        self.dataset, self.key = dataset, _key_of(context)
        items = [dataset[index] for index in range(0, len(dataset), 1 + len(dataset) // _PROBES)]
        self._field = _input_field(items[0], field, or_text=not strength)
        self._shape = tuple(getattr(self.input_of(items[0]), "shape", ()))
        real = self._stacked_inputs(items) if self._shape else None
        self.has_tracer, self._added = bool(strength), canaries * repeats
        self.canaries = (
            DatasetCanaries(items, self._field, real, self.key, canaries, classes)
            if canaries
            else None
        )
        if real is None:
            return
        is_image = len(self._shape) == 3
        self._channels = 1 if is_image and self._shape[0] <= self._shape[2] else -1
        inputs = np.moveaxis(real, self._channels, -1)
        sigma = strength * coarse_spread(inputs)
        self._pattern = Pattern(inputs.shape[1:], block if is_image else 1, sigma)

    def input_of(self, item: Any) -> Any:
        """Return the part of an item that gets the noise."""
        return item if self._field is None else item[self._field]

    def _stacked_inputs(self, items: Sequence[Any]) -> Array:
        inputs = [_as_numpy(self.input_of(item)) for item in items]
        if other := {each.shape for each in inputs} - {self._shape}:
            raise InputError(
                f"TracedDataset needs inputs of one shape, and found {self._shape} and "
                f"{min(other)}. Resize or pad them."
            )
        return np.stack(inputs)

    def _with_input(self, item: Any, new: Any) -> Any:
        if self._field is None:
            return new
        if isinstance(item, Mapping):
            return {**item, self._field: new}
        entries = [new if place == self._field else entry for place, entry in enumerate(item)]
        return getattr(item, "_make", type(item))(entries)  # A named tuple has `_make`.

    def clean(self, indices: Sequence[int]) -> list[Any]:
        """Read these samples of the wrapped data set, with no noise."""
        read_all = getattr(self.dataset, "__getitems__", None)
        return list(read_all(list(indices)) if read_all else (self.dataset[i] for i in indices))

    def noisy(self, items: Sequence[Any], indices: Sequence[int], sign: int = 1) -> list[Any]:
        """Add each clean item's noise to it, or with `sign=-1` subtract it."""
        if not (self.has_tracer and items):
            return list(items)
        inputs = np.moveaxis(self._stacked_inputs(items), self._channels, -1)
        draws = self._pattern.draws(self.key, [f"index {index}" for index in indices])
        added = np.moveaxis(self._pattern.added(inputs, sign * draws), -1, self._channels)
        changed = []
        for item, new in zip(items, np.ascontiguousarray(added), strict=True):
            old = self.input_of(item)
            is_tensor = isinstance(old, torch.Tensor)
            like_old = torch.from_numpy(new).to(old) if is_tensor else new.astype(old.dtype)
            changed.append(self._with_input(item, like_old))
        return changed

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        places, first = [range(len(self))[int(index)] for index in indices], len(self.dataset)
        real = [place for place in places if place < first]
        items = iter(self.noisy(self.clean(real), real) if real else ())
        return [
            self.canaries.item((place - first) % len(self.canaries))
            if self.canaries and place >= first
            else next(items)
            for place in places
        ]

    def __getitem__(self, index: int) -> Any:
        if (place := range(len(self))[int(index)]) >= len(self.dataset):
            return self.__getitems__([place])[0]
        return self.noisy([self.dataset[place]], [place])[0]

    def __len__(self) -> int:
        return len(self.dataset) + self._added
