"""Samples from torch data sets and from Hugging Face, read one batch at a time."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from clients.common.errors import InputError, quoted, suggestion
from clients.common.references import load_reference
from clients.common.tracebacks import own_frames
from clients.data.images import pixels_of
from clients.data.samples import Array, Samples, Stream
from clients.data.site import Site
from clients.protocol.setup import DataSettings


def stream_of(dataset: Any) -> Stream:
    def read(row: int) -> Array:
        item = np.asarray(dataset[row][0])
        item = item.astype(np.int64 if item.dtype.kind == "i" else np.float32, copy=False)
        return item.transpose(1, 2, 0) if item.ndim == 3 else item

    return Stream(read, (len(dataset), *read(0).shape), dataset)


def samples_of(dataset: Any) -> Samples:
    """Wrap a map-style data set of (input, label) pairs. Inputs reach the model as they are."""
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__") or not len(dataset):
        raise InputError(
            f"expected a torch Dataset with a length and at least one (input, label) pair, "
            f"not {type(dataset).__name__}."
        )

    first = dataset[0]
    if not isinstance(first, tuple | list) or not hasattr(first[0], "shape"):
        raise InputError("a data set's items must be (tensor, label) pairs. Add a ToTensor step.")

    # `targets` spares a pass over the inputs, unless the data set rewrites its labels.
    labels = getattr(dataset, "targets", None)
    if labels is None or len(labels) != len(dataset) or getattr(dataset, "target_transform", None):
        labels = [np.asarray(dataset[row][1]).item() for row in range(len(dataset))]
    return Samples.of(stream_of(dataset), labels, known_by_name=True)


def takes_client(reference: str) -> bool:
    return "client_id" in inspect.signature(load_reference(reference)).parameters


def read_function(reference: str, offered: Mapping[str, Any], data: DataSettings) -> Site:
    """Call a user's function, which returns a training set or a (training, test) pair."""
    wanted = inspect.signature(load_reference(reference)).parameters
    arguments = {name: value for name, value in offered.items() if name in wanted}
    try:
        result = load_reference(reference)(**arguments)
        train, test = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        return Site.of(samples_of(train), None if test is None else samples_of(test), data.holdout)
    except Exception as error:
        raise InputError(
            f"the data from {quoted(reference)} cannot be used: {type(error).__name__}: {error}"
            + own_frames(error)
        ) from error


def read_hub(name: str, data: DataSettings) -> Site:
    """A Hugging Face image data set, by its name or from a local folder."""
    try:
        import datasets
        from huggingface_hub import constants
    except ImportError:
        raise InputError(
            'Hugging Face data needs the "hub" extra: run pip install ".[hub]" in the checkout.'
        ) from None
    # Both would tell a third party which set is in use, and read their variables only on import.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, constants.HF_HUB_DISABLE_TELEMETRY = False, True
    try:
        splits = datasets.load_dataset(name)
        train = _hub_samples(splits["train"], name, data)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot load the Hugging Face data set {quoted(name)}: {error}") from None
    # A competition's test set hides its labels behind -1.
    held_out = (splits[part] for part in ("test", "validation") if part in splits)
    test = next((split for split in held_out if _is_labelled(split, data)), None)
    return Site.of(train, None if test is None else _hub_samples(test, name, data), data.holdout)


def _is_labelled(split: Any, data: DataSettings) -> bool:
    column = data.label_column
    return column in split.features and bool(set(split.unique(column)) - {-1, None})


def _hub_samples(split: Any, name: str, data: DataSettings) -> Samples:
    images = [key for key, kind in split.features.items() if type(kind).__name__ == "Image"]
    if len(images) != 1:
        raise InputError(f"{quoted(name)} must have one image column, and has {len(images)}.")
    if data.label_column not in split.features:
        raise InputError(
            f"{quoted(name)} has no column {quoted(data.label_column)}; set data.label-column. "
            + suggestion(data.label_column, split.features)
        )
    shape = (len(split), data.image_size, data.image_size, 1 if data.grey else 3)
    stream = Stream(lambda row: pixels_of(split[row][images[0]], data), shape)
    labels = np.array(list(split[data.label_column]))
    samples = Samples.of(stream, labels, known_by_name=True)
    if classes := getattr(split.features[data.label_column], "names", None):
        if labels.min() < 0:
            raise InputError(f"{quoted(name)} has samples without a label.")
        return replace(samples, labels=labels, classes=tuple(classes))
    return samples
