"""The per-sample outputs that a client sends for the audit, kept small for any number of classes.

Up to `MOST_COLUMNS` classes, `KIND_outputs` holds every log-probability. With more, it is folded:
column 0 is the sample's own label, and the other classes share the remaining columns. `KIND_top`
then holds the highest log-probabilities, so that the attacks and the accuracy lose nothing.

A task without classes sends no outputs, but a few figures per sample, such as `KIND_loss`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.protocol.problems import LOSS

Array = NDArray[Any]
Arrays = Mapping[str, Array]

MOST_COLUMNS = 256
TOP = 10


def folded(outputs: Array, labels: Array) -> Array:
    """Add up the probabilities of wide rows, into `MOST_COLUMNS` columns that still sum to 1."""
    if outputs.shape[1] <= MOST_COLUMNS:
        return outputs
    samples, width = np.arange(len(labels)), MOST_COLUMNS - 1
    others = outputs.copy()
    others[samples, labels] = -np.inf
    shared = [np.logaddexp.reduce(others[:, column::width], axis=1) for column in range(width)]
    return np.stack([outputs[samples, labels], *shared], axis=1)


def packed(kind: str, outputs: Array, labels: Array) -> dict[str, Array]:
    """Return the arrays that stand for these log-probabilities in a client's reply."""
    arrays = {f"{kind}_outputs": outputs, f"{kind}_labels": labels}
    if outputs.shape[1] > MOST_COLUMNS:
        arrays[f"{kind}_top"] = top_outputs(arrays, kind)
        arrays[f"{kind}_predicted"] = outputs.argmax(axis=1)
        arrays[f"{kind}_outputs"] = folded(outputs, labels)
    return arrays


def top_outputs(arrays: Arrays, kind: str) -> Array:
    """Return each sample's highest log-probabilities, in descending order."""
    if f"{kind}_top" in arrays:
        return arrays[f"{kind}_top"]
    return -np.sort(-arrays[f"{kind}_outputs"], axis=1)[:, :TOP]


def log_likelihood(arrays: Arrays, kind: str) -> Array:
    """Return the log-probability of each sample's own label, or else its negative loss."""
    if f"{kind}_{LOSS}" in arrays:
        return -arrays[f"{kind}_{LOSS}"].astype(np.float64)
    outputs, labels = arrays[f"{kind}_outputs"], arrays[f"{kind}_labels"]
    columns = 0 if f"{kind}_top" in arrays else labels
    return outputs[np.arange(len(labels)), columns].astype(np.float64)


def hits(arrays: Arrays, kind: str) -> Array:
    """Return 1 for each sample whose label the model predicts, and 0 for the others."""
    predicted = arrays.get(f"{kind}_predicted")
    if predicted is None:
        predicted = arrays[f"{kind}_outputs"].argmax(axis=1)
    return (predicted == arrays[f"{kind}_labels"]).astype(float)


def people(arrays: Arrays, kind: str) -> Array:
    """Number the samples from 0, so that one person's share a number. Older runs sent none."""
    alone = np.arange(len(arrays[f"{kind}_groups"]))
    return np.unique(arrays.get(f"{kind}_people", alone), return_inverse=True)[1]
