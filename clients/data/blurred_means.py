"""Blur what a site tells of its inputs once some of them are forgotten."""

import numpy as np

Means = tuple[tuple[float, float], ...]
"""Per column or channel, the mean and the mean square."""

_STEPS = 8


def blurred(means: Means) -> Means:
    """Round each mean and deviation to about an eighth of that deviation.

    The server has had the exact means of all samples, so exact means of the rest would give away
    the forgotten ones.
    """
    if not means:
        return ()
    mean, square = np.array(means).T
    spread = np.sqrt(np.maximum(square - mean**2, 0))
    varies = spread > 1e-6 * np.abs(mean)
    spread = 2 ** (np.round(_STEPS * np.log2(np.where(varies, spread, 1))) / _STEPS)
    centre = np.where(varies, np.round(_STEPS * mean / spread) * spread / _STEPS, mean)
    square = centre**2 + np.where(varies, spread**2, 0)
    return tuple(zip(centre.tolist(), square.tolist(), strict=True))
