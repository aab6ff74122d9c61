"""Samples from a Hugging Face data set."""

from dataclasses import replace
from typing import Any

import numpy as np

from clients.common.errors import InputError, quoted, suggestion
from clients.data.readers.images import pixels_of
from clients.data.samples import TEXT, Samples, Stream, texts
from clients.data.site import Site
from clients.protocol.run_setup import Column, DataSettings


def read_hub(name: str, data: DataSettings) -> Site:
    """Read a Hugging Face data set of images or text, by its name or from a local folder."""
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
    site = Site.of(train, None if test is None else _hub_samples(test, name, data), data.holdout)
    return replace(site, columns=(TEXT,), kinds=(Column(kind="text"),)) if train.is_text else site


def _is_labelled(split: Any, data: DataSettings) -> bool:
    column = data.label_column
    return column in split.features and bool(set(split.unique(column)) - {-1, None})


def _inputs(split: Any, name: str, data: DataSettings) -> Stream:
    if data.text_column:
        return texts([text or "" for text in split[data.text_column]])
    images = [key for key, kind in split.features.items() if type(kind).__name__ == "Image"]
    if len(images) != 1:
        raise InputError(
            f"{quoted(name)} must have one image column, and has {len(images)}. For text, set "
            "data.text-column."
        )
    shape = (len(split), data.image_size, data.image_size, 1 if data.grey else 3)
    return Stream(lambda row: pixels_of(split[row][images[0]], data), shape)


def _hub_samples(split: Any, name: str, data: DataSettings) -> Samples:
    for key, column in (("label", data.label_column), ("text", data.text_column)):
        if column and column not in split.features:
            raise InputError(
                f"{quoted(name)} has no column {quoted(column)}; set data.{key}-column. "
                + suggestion(column, split.features)
            )
    stream = _inputs(split, name, data)
    labels = np.array(list(split[data.label_column]))
    samples = Samples.of(stream, labels, known_by_name=True)
    if classes := getattr(split.features[data.label_column], "names", None):
        if labels.min() < 0:
            raise InputError(f"{quoted(name)} has samples without a label.")
        return replace(samples, labels=labels, classes=tuple(classes))
    return samples
