"""Check in every round that the model has moved by just what was added to the clients' sums."""

from logging import WARNING

import numpy as np
from flwr.common import Scalar, log

from strategies.core.contributions import TOLERANCE
from strategies.core.layout import Layout
from strategies.core.updates import Vector, Weights, norm


class IdentityCheck:
    """Notices a step that is not the clients' updates, and a change made between two rounds.

    An unlearning method takes such steps on purpose. So it warns only if `warns` is set.
    """

    def __init__(self, warns: bool) -> None:
        self._warns = warns
        self._returned: Weights | None = None
        self._changed_since = 0.0

    def end_round(self, weights: Weights) -> None:
        """Note the weights that the strategy hands back."""
        self._returned = weights

    def begin_round(self, layout: Layout, weights: Weights) -> None:
        """Compare the weights that come in with those, since a wrapper may have changed them."""
        returned, self._returned, self._changed_since = self._returned, None, 0
        if returned is not None and layout.flags:
            pairs = zip(layout.layers(returned), layout.layers(weights), strict=True)
            changes = [norm(a - b) for a, b in pairs if not np.array_equal(a, b)]
            self._changed_since = float(np.linalg.norm(changes))

    def check(self, step: Vector, booked: Vector) -> dict[str, Scalar]:
        """The round's metric: what went into nobody's sum, as a share of the step, if any did."""
        gap, size = norm(step - booked) + self._changed_since, norm(step)
        if gap <= TOLERANCE * size or not size:
            return {}
        if self._warns:
            self._warns = False
            log(
                WARNING,
                "The model moved by something other than the clients' updates (%.0f%% of the "
                "step), so their sums do not add up to it. FugasUndo will have to take a costlier "
                "way. For a server optimizer, use Recipe(server=...).",
                100 * gap / size,
            )
        return {"unattributed": gap / size}
