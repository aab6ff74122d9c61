"""From the retained sums to the whole head: every array and every fact that is exported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from threadpoolctl import threadpool_limits

from clients.protocol.exact import Sums, SumsFacts
from clients.protocol.problems import REGRESSION
from clients.protocol.random_features import random_arrays
from strategies.core.updates import Vector
from strategies.exact.calibration import calibrate
from strategies.exact.pooling import pool
from strategies.exact.ridge import fit_ridge


@dataclass(frozen=True, eq=False)
class Head:
    """An exact head's arrays by name, and what someone needs to know to apply them."""

    arrays: dict[str, Vector]
    facts: dict[str, Any]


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
