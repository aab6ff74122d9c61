"""Standardise the features within their sums, choose the ridge, and solve for the weights."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh

from clients.protocol.random_features import INPUTS_PER_COLUMN
from strategies.core.updates import Vector
from strategies.exact.pooling import Pooled

RIDGES = 10 ** np.arange(-4, 3.01, 0.125)
"""The ridges that are tried, as multiples of the features' mean sum of squares."""
RANDOM_SHARES = (0, 1 / 16, 1 / 4, 1, 4)
"""For columns: the random features' total variance is tried at these multiples of the inputs'."""
CAUTION = 1.4
"""Plain GCV now and then picks far too small a ridge. Kim and Gu (2004) count each degree of
freedom this many times."""


@dataclass(frozen=True, eq=False)
class Fit:
    """A ridge regression of a target, or of one-hot labels, on centred and scaled features."""

    weight: Vector
    """Outputs × features, for features as the sites compute them."""
    bias: Vector
    scale: Vector
    """What each feature is multiplied by before the penalty. 0 leaves it out."""
    ridge: float
    freedom: float
    """The effective number of weights per class, with the bias."""
    error: float
    """The estimate of the squared error on unseen samples."""


@dataclass(frozen=True, eq=False)
class Centred:
    """The sums of the features less their means, with missing numbers at their columns' means."""

    gram: Vector
    cross: Vector
    """Σ yφ for each output y, which is a regression's target or whether a sample has a class."""
    output_means: Vector
    output_variance: float
    """Summed over the outputs."""
    mean: Vector
    """Of the features as the sites compute them."""
    fill: Vector
    """The mean of each column that has numbers."""
    numbers: Vector
    """The places of those numbers among the features. Whether a row has one is the next feature."""
    varies: Vector
    """Whether a feature's spread is more than rounding could make it."""


def centred(pooled: Pooled) -> Centred:
    """Centre the features. Since that is linear in them, it can be done to their sums."""
    gram, by_class, samples = pooled.gram.copy(), pooled.by_class.copy(), pooled.counts.sum()
    total, squares = by_class.sum(axis=0), gram.diagonal().copy()
    cross, outputs, mean_square = by_class, pooled.counts, 1.0
    if (by_target := pooled.by_target) is not None:
        cross, outputs = by_target[None, :-2].copy(), by_target[-2:-1]
        mean_square = by_target[-1] / samples
    is_number = (pooled.inputs % INPUTS_PER_COLUMN == 0) & bool(pooled.space.columns)
    numbers = np.flatnonzero(is_number)
    fill = total[numbers] / total[numbers + 1]
    gram[numbers] -= fill[:, None] * gram[numbers + 1]
    gram[:, numbers] -= fill * gram[:, numbers + 1]
    by_class[:, numbers] -= fill * by_class[:, numbers + 1]
    if cross is not by_class:
        cross[:, numbers] -= fill * cross[:, numbers + 1]
    mean = by_class.sum(axis=0) / samples
    gram -= np.outer(samples * mean, mean)
    cross -= np.outer(outputs, mean)
    # A sum's rounding grows with its terms.
    varies = gram.diagonal() > 2.0**-44 * max(samples / 100_000, 1) * squares
    means = outputs / samples
    variance = float(max(mean_square - means @ means, 0))
    return Centred(gram, cross, means, variance, total / samples, fill, numbers, varies)


def _scales(pooled: Pooled, sums: Centred) -> list[Vector]:
    """Give numbers the variance 1. The random features get one factor, of which some are tried."""
    variance, inputs = sums.gram.diagonal() / pooled.counts.sum(), len(pooled.inputs)
    scale = sums.varies.astype(np.float64)
    numbers = sums.numbers[sums.varies[sums.numbers]]
    scale[numbers] = variance[numbers] ** -0.5
    linear, random = (part.sum() for part in np.split(variance * scale**2, [inputs]))
    if not (linear and random):
        return [scale]
    shares = RANDOM_SHARES if pooled.space.columns else (1,)
    return [np.r_[scale[:inputs], scale[inputs:] * (s * linear / random) ** 0.5] for s in shares]


def _best_fit(pooled: Pooled, sums: Centred, scale: Vector) -> Fit:
    """Choose the ridge by generalised cross-validation (Golub, Heath and Wahba, 1979)."""
    samples, used = pooled.counts.sum(), np.flatnonzero(scale)
    means, weight = sums.output_means, np.zeros(sums.cross.shape)
    if not len(used):
        return Fit(weight, means, scale, ridge=1.0, freedom=1.0, error=sums.output_variance)
    gram = sums.gram[np.ix_(used, used)]
    gram *= scale[used]
    gram *= scale[used, None]
    values, vectors = eigh(gram.T, overwrite_a=True)  # In LAPACK's order, it needs no copy.
    values = np.maximum(values, 0)
    targets = (sums.cross[:, used] * scale[used]) @ vectors
    power = (targets**2).sum(axis=0)

    def estimate(ridge: float) -> tuple[float, float]:
        explained = (power * (values + 2 * ridge) / (values + ridge) ** 2).sum() / samples
        freedom = 1 + (values / (values + ridge)).sum()
        spare = 1 - CAUTION * freedom / samples
        residual = max(sums.output_variance - explained, 0)
        return float(freedom), float(residual / spare**2 if spare > 0 else np.inf)

    # Of equals, the largest ridge.
    ridge = float(min(RIDGES[::-1] * values.mean(), key=lambda ridge: estimate(ridge)[1]))
    weight[:, used] = (targets / (values + ridge)) @ vectors.T * scale[used]
    weight[:, sums.numbers + 1] -= weight[:, sums.numbers] * sums.fill
    return Fit(weight, means - weight @ sums.mean, scale, ridge, *estimate(ridge))


def fit_ridge(pooled: Pooled) -> Fit:
    """Solve for the head whose estimated error on unseen samples is least."""
    sums = centred(pooled)
    fits = (_best_fit(pooled, sums, scale) for scale in _scales(pooled, sums))
    return min(fits, key=lambda fit: fit.error)
