"""From the retained sums to the whole head: every array and every fact that is exported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from clients.protocol.exact import Sums, SumsFacts
from clients.protocol.problems import REGRESSION
from clients.protocol.random_features import random_arrays
from strategies.core.updates import Vector
from strategies.exact.pooling import Pooled, pool
from strategies.exact.ridge import Fit, fit_ridge


@dataclass(frozen=True, eq=False)
class Head:
    """An exact head's arrays by name, and what someone needs to know to apply them."""

    arrays: dict[str, Vector]
    facts: dict[str, Any]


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

    A ridge regression's scores leave the range from 0 to 1, and a rare class seldom gets the
    highest. But the sums give each class's mean scores and the spread around them, which is all
    that linear discriminant analysis needs (Hastie, Tibshirani and Buja, 1994). A score's variance
    is taken to be in proportion to its class's share, as a label's is.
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


def solve_head(
    sites: Mapping[str, SumsFacts],
    sums: Mapping[str, Sums],
    balanced: bool = False,
    class_order: Sequence[str] = (),
) -> Head:
    """Solve for the head of these sites. It names none of them, and knows of no other."""
    with threadpool_limits(1):  # The number of threads changes the rounding.
        pooled = pool(sites, sums, class_order)
        fit = fit_ridge(pooled)
        calibration = calibrate(pooled, fit, balanced) if pooled.by_target is None else None
    space = pooled.space
    arrays = random_arrays(space) | {"weight": fit.weight, "bias": fit.bias, "scale": fit.scale}
    facts = {
        "mode": "exact",
        "classes": pooled.classes,
        "columns": space.columns,
        "kinds": pooled.kinds,
        "shape": space.shape,
        "backbone": space.backbone,
        "seed": space.seed,
        "samples": int(pooled.counts.sum()),
        "ridge": fit.ridge,
        "balanced": balanced,
    }
    if calibration:
        arrays["calibration.weight"], arrays["calibration.bias"] = calibration
    else:
        facts |= {"task": REGRESSION, "classes": ()}
    return Head(arrays | ({"inputs": pooled.inputs} if space.columns else {}), facts)
