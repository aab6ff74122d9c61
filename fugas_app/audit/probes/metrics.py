"""A user's own metrics. They are reported, and no verdict rests on them."""

from collections.abc import Sequence

import numpy as np

from clients.protocol.instructions import Tally
from fugas_app.audit.probes.base import Figures, Probe

PREFIX = "metric_"


class OwnMetrics(Probe):
    """The probe that averages the metrics of `audit.metrics` over the clients."""

    def by_round(self, tallies: Sequence[Tally]) -> Figures:
        figures: Figures = {}
        if any(tally.own_problems for tally in tallies):
            return {}  # A mean over the clients where it happened to work would mislead.
        for name in sorted({name for tally in tallies for name in tally.own}):
            values, weights = np.array([t.own[name] for t in tallies if name in t.own]).T
            figures[PREFIX + name] = float(np.average(values, weights=weights))
        return figures
