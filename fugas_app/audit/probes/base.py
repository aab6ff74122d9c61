"""The interface of a probe, and the checks that it hands to the verdict."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from statistics import NormalDist

from clients.protocol.instructions import Tally
from fugas_app.audit.attacks import FEWEST_SAMPLES
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.measures import Share

Figures = dict[str, float | None]

STANDARD_ERRORS = 3
CLEARLY = 2
"""A check can show forgetting only if the original is this many tolerances off its target."""
MOST_LEFT = 0.5
"""A check shows forgetting only if at most this share of the original's excess can remain."""
_RISK = 0.05


class Rank(IntEnum):
    """The order in which the verdict considers checks, from the most direct."""

    SHADOWS = -2
    CANARIES = -1
    PLANTED = 0
    CLASSES = 1
    MEMBERSHIP = 2
    SIDE_EFFECT = 3
    OUTPUT_SIMILARITY = 4


@dataclass(frozen=True)
class Check:
    """A measured value, beside the `target` that a model which never saw the data would give."""

    key: str
    name: str
    rank: Rank
    value: float
    target: float
    tolerance: float
    error: float = 0
    """The standard error of value − target."""
    direction: int = 1
    """1 if knowing the data raises the value, −1 if it lowers it."""
    two_sided: bool = False
    relapses: bool = False
    """Whether it is asked again after the relapse probe."""
    clearly: float = CLEARLY
    """The excess beyond which the original model clearly shows the data."""

    @property
    def excess(self) -> float:
        """How far the value lies from its target toward knowing the data, in tolerances."""
        return self.direction * (self.value - self.target) / self.tolerance

    @property
    def alarmed(self) -> bool:
        """Whether the value is further from its target than the tolerance allows."""
        return self.excess > 1 or (self.two_sided and self.excess < -1)

    def bound(self, original: "Check", looks: int = 1) -> float | None:
        """Return Fieller's 95% upper bound on the share of the original's excess that is left."""
        left = (abs(self.excess) if self.two_sided else max(self.excess, 0)) * self.tolerance
        whole = original.excess * original.tolerance
        quantile = round(NormalDist().inv_cdf(1 - _RISK / looks), 3)
        slack, doubt = (quantile * check.error for check in (self, original))
        if whole <= doubt:
            return None
        firm = whole**2 - doubt**2
        return (left * whole + math.sqrt((left * doubt) ** 2 + firm * slack**2)) / firm

    def __str__(self) -> str:
        return f"{self.name} is {self.value:.2f} where {self.target:.2f} is expected"


class Probe:
    """One kind of evidence. What it plants and measures at a site is in `clients.local.probes`."""

    columns: tuple[str, ...] = ()
    """The columns that this probe adds to results.csv."""

    def by_round(self, tallies: Sequence[Tally]) -> Figures:
        """Compute the figures that need only the clients' counts, and so can be had each round."""
        return {}

    def figures(self, model: Evidence, original: Evidence) -> Figures:
        """Compute all of this probe's figures for one model, by column."""
        return self.by_round(list(model.scores.tallies.values()))

    def checks(self, model: Evidence, baselines: Baselines) -> Iterator[Check]:
        """Yield the checks on which a verdict may rest, if they have enough samples."""
        yield from ()

    def vouches(self, model: Evidence, baselines: Baselines) -> bool:
        """Whether a strong sign of the data was clear and is gone, which settles each `doubt`."""
        return False

    def doubt(self, model: Evidence, baselines: Baselines) -> str | None:
        """Give a reason why the model cannot be called forgotten, unless some probe `vouches`."""
        return None

    def objection(self, model: Evidence, baselines: Baselines) -> str | None:
        """Give a reason why the model cannot be called forgotten, whatever other probes say."""
        return None

    def caveats(self, baselines: Baselines) -> Iterator[str]:
        """Yield a sentence for each thing that keeps this probe from seeing the data."""
        yield from ()


def share_check(
    key: str,
    name: str,
    rank: Rank,
    read: Callable[[Evidence], Share],
    model: Evidence,
    baselines: Baselines,
    unaided: Share,
    least: float,
    direction: int = 1,
    relapses: bool = False,
) -> Iterator[Check]:
    """Yield a check of the share that `read` takes from a model, if it has enough samples.

    The target is Retrain's share, or `unaided` where there is no Retrain. `least` is the smallest
    tolerance.
    """
    share = read(model)
    target = read(baselines.retrain) if baselines.retrain else unaided
    if share.total < FEWEST_SAMPLES or share.value is None or target.value is None:
        return
    floor = abs((read(baselines.second).value or 0) - target.value) if baselines.second else 0
    tolerance = max(least, STANDARD_ERRORS * math.sqrt(2) * target.error, 2 * floor)
    error = math.hypot(share.error, target.error)
    yield Check(
        key, name, rank, share.value, target.value, tolerance, error, direction, relapses=relapses
    )
