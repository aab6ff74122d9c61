"""Turn a ridge regression's scores into probabilities, with nothing but the sums.

The scores themselves are no probabilities: they leave the range from 0 to 1, and a rare class
seldom gets the highest. But the sums give each class's mean scores and the spread around them,
which is all that linear discriminant analysis needs (Hastie, Tibshirani and Buja, 1994).
"""

import numpy as np

from strategies.core.updates import Vector
from strategies.exact.pooling import Pooled
from strategies.exact.ridge import Fit


def _left_out_moments(pooled: Pooled, fit: Fit) -> tuple[Vector, Vector]:
    """Return each class's mean of the centred scores, and each score's variance within a class.

    Both are as if each sample had been left out of the fit, and all had the same leverage.
    """
    samples, classes = pooled.counts.sum(), len(pooled.counts)
    shares, leverage = pooled.counts / samples, (fit.freedom - 1) / samples
    means = pooled.by_class @ fit.weight.T / pooled.counts[:, None]
    squares = (fit.weight @ pooled.gram * fit.weight).sum(axis=1) / samples
    variances = np.maximum(squares - shares @ means**2, 1e-12) * samples / max(samples - classes, 1)
    means = means - shares @ means - leverage * (np.eye(classes) - shares)
    return means / (1 - leverage), variances / (1 - leverage) ** 2


def _rivals(spreads: Vector, unexplained: float) -> float:
    """Estimate over how many other classes a sample's error is spread.

    With two classes it is one. With more, Gaussian scores would spread it over all, and be far too
    sure of themselves: a doubtful sample has few rivals. The rule is fitted to texts and digits.
    """
    classes = spreads.sum() ** 2 / (spreads @ spreads)
    return float(1 + min(unexplained, 1) * np.sqrt(max(classes - 2, 0)))


def calibrate(pooled: Pooled, fit: Fit, balanced: bool) -> tuple[Vector, Vector]:
    """Return the weight and the bias of the linear layer that turns scores into logits.

    A score's variance is taken to be in proportion to its class's share, as a label's is.
    """
    samples = pooled.counts.sum()
    shares = pooled.counts / samples
    means, variances = _left_out_moments(pooled, fit)
    within, between = (variances / shares).sum(), (shares @ means**2 / shares).sum()
    weight = np.zeros_like(means)
    if means.trace() > 0:  # Otherwise the scores say nothing of unseen samples.
        beyond_chance = max(1 - 2 * within / (samples * between), 0)
        rivals = _rivals(variances / shares, fit.error / (1 - shares @ shares))
        weight = beyond_chance * rivals / within * means / shares
    bias = -(weight * (means / 2 + shares)).sum(axis=1)
    return weight, bias if balanced else bias + np.log(shares)
