"""The canaries' settings, and the rules about their number and dose that both sides know."""

import math
from statistics import NormalDist

from pydantic import Field

from clients.protocol.base_models import Section

MOST_CANARIES = 2000
SMALLEST_P = 1e-300
_EASING = 2
"""Over this last stretch of z below the target, a site lowers its dose step by step."""


class CanarySettings(Section):
    """The `canaries.*` settings: the made-up samples that each site adds to its training."""

    count: int = Field(default=0, ge=0, le=MOST_CANARIES)
    """How many each site makes. 0 is off."""
    repeats: int = Field(default=4, ge=1, le=100)
    """The most times per epoch that a site trains on each."""
    target_z: float = Field(default=8, gt=0)
    """From this z on, a site leaves its canaries out of a round."""

    def dose(self, z: float) -> int:
        """How often per epoch a site trains on each canary, if the global model has this z."""
        shortfall = min(max(self.target_z - z, 0) / _EASING, 1)
        return math.ceil(self.repeats * shortfall)


def highest_z(count: int, classes: int) -> float:
    """The z of a model that knows the label of every one of `count` canaries."""
    return -NormalDist().inv_cdf(max(float(classes) ** -count / 2, SMALLEST_P))


def advised_count(classes: int) -> int:
    """The fewest canaries, in eights, that leave room above the default target: z can near 12."""
    return next(count for count in range(8, MOST_CANARIES, 8) if highest_z(count, classes) >= 11.5)
