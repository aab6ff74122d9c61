"""The features of an exact head. Each depends on one sample and the seed, and on nothing else.

A scale that the sites agree on would outlive a site that leaves. So the inputs are sent unscaled,
for the server to standardise within the sums, and the random features need no scale at all.
"""

import hashlib
import json
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.protocol.exact import FeatureSpace

Array = NDArray[Any]

HASH_WIDTH = 256
INPUTS_PER_COLUMN = 2 + 2 * HASH_WIDTH
"""A number, whether there is one, and two rows of slots, in each of which a word sets one."""
MISSING_AS = 1000.0
"""What a missing cell counts as in the random features. No number's asinh comes near it."""
_COLUMNS_PER_FEATURE = 3


def _uniform(count: int, *subject: object) -> Array:
    """Draw numbers between 0 and 1 from a hash, since NumPy's streams may change with a version."""
    content = hashlib.shake_256(json.dumps(subject).encode()).digest(2 * count)
    return (np.frombuffer(content, "<u2") + 0.5) / 2**16


def random_arrays(space: FeatureSpace) -> dict[str, Array]:
    """Draw the `projection`, and for columns the `phase`, of the random features."""
    count, seed = space.random, space.seed
    if not space.columns:
        width = prod(space.shape)
        signs = np.where(_uniform(width * count, seed, "signs") < 0.5, np.int8(-1), np.int8(1))
        return {"projection": signs.reshape(width, count)}
    # Each feature looks at a few columns, at one of four frequencies.
    frequency = 2 ** np.floor(4 * _uniform(count, seed, "frequency"))
    share = _COLUMNS_PER_FEATURE / len(space.columns)
    rows = [
        (_uniform(count, seed, "looks", name) < share)
        * (2 * _uniform(count, seed, "weight", name) - 1)
        for name in space.columns
    ]
    return {"projection": frequency * np.array(rows), "phase": 2 * np.pi * _uniform(count, seed)}


def _set_inputs(values: Array, are_categories: Array) -> tuple[Array, Array, Array, Array]:
    """Return the mask of the words, and the row, the input and the value of all that a cell sets.

    The codes 0 and 1, of "no" and "yes", count as numbers. A column then has the same inputs
    whether or not some other cell makes it a column of categories.
    """
    words = are_categories & (values > 1)
    numbers = ~words & ~np.isnan(values)
    (row, column), (word_row, word_column) = np.nonzero(numbers), np.nonzero(words)
    codes, first = values[words].astype(np.int64), word_column * INPUTS_PER_COLUMN + 2
    inputs = (
        column * INPUTS_PER_COLUMN,
        column * INPUTS_PER_COLUMN + 1,
        first + codes % HASH_WIDTH,
        first + HASH_WIDTH + codes // HASH_WIDTH % HASH_WIDTH,
    )
    amounts = np.r_[values[numbers], np.ones(len(row) + 2 * len(word_row))]
    return words, np.r_[row, row, word_row, word_row], np.concatenate(inputs), amounts


def used_inputs(values: Array, are_categories: Array) -> Array:
    """List the inputs that any of these rows of a table sets."""
    return np.unique(_set_inputs(values, are_categories)[2])


def column_features(
    values: Array, are_categories: Array, inputs: Array, arrays: Mapping[str, Array]
) -> Array:
    """Compute the features of a table's rows: the given `inputs`, then random Fourier features.

    Those take the asinh of each number, so a change of unit only shifts their random phases.
    """
    values = values.astype(np.float64)
    words, rows, set_inputs, amounts = _set_inputs(values, are_categories)
    known = np.isin(set_inputs, inputs)
    linear = np.zeros((len(values), len(inputs)))
    linear[rows[known], np.searchsorted(inputs, set_inputs[known])] = amounts[known]
    squashed = np.nan_to_num(np.where(words, values, np.arcsinh(values)), nan=MISSING_AS)
    return np.hstack([linear, np.cos(squashed @ arrays["projection"] + arrays["phase"])])


def vector_features(vectors: Array, arrays: Mapping[str, Array]) -> Array:
    """Compute the features of vectors: each at length 1, then random ReLU features of that."""
    vectors = vectors.astype(np.float64)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-300)
    return np.hstack([vectors, np.maximum(vectors @ arrays["projection"], 0)])


def scores(features: Array, head: Mapping[str, Array]) -> Array:
    """Apply a head's ridge regression: a score per class, or a regression's one prediction."""
    return features @ head["weight"].T + head["bias"]


def probabilities(features: Array, head: Mapping[str, Array]) -> Array:
    """Apply a head's ridge regression to features, and then its calibration."""
    logits = scores(features, head) @ head["calibration.weight"].T + head["calibration.bias"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)
