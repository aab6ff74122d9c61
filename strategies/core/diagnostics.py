"""The numbers that describe a round, and whether its step adds up from the clients' sums."""

import json
from collections.abc import Sequence
from logging import WARNING

import numpy as np
from flwr.common import Scalar, log

from strategies.core.contributions import TOLERANCE
from strategies.core.layout import Layout
from strategies.core.replies import Reply
from strategies.core.updates import RoundUpdates, Vector, Weights, norm

JSON_METRICS = ("angles_before", "angles_after", "missing")
"""Flower's metrics are scalars, so these tables by client id travel as JSON."""


def effort(forgetting: Sequence[Reply], retained: Sequence[Reply]) -> dict[str, Scalar]:
    """Sum up a round's work: its samples, its clients' seconds, and their mean losses."""
    reports = [reply.report for reply in (*forgetting, *retained)]
    metrics: dict[str, Scalar] = {
        "samples": sum(report.processed for report in reports),
        "client_seconds": sum(report.seconds for report in reports),
    }
    for name, replies in (("forget_loss", forgetting), ("retain_loss", retained)):
        if replies:
            losses, counts = [r.report.loss for r in replies], [r.count for r in replies]
            metrics[name] = float(np.average(losses, weights=counts))
    return metrics


def geometry(updates: RoundUpdates, step: Vector) -> dict[str, Scalar]:
    """Measure a round's norms and angles.

    The angles, in degrees, are from each retained update to the mean forgetting update (before) and
    to the step (after).
    """
    metrics: dict[str, Scalar] = {"step_norm": norm(step), **updates.notes}
    if len(updates.forgetting):
        forget = updates.forgetting.mean()
        metrics["forget_norm"] = norm(forget)
        if len(updates.retained):
            cosines = np.nan_to_num(updates.retained.cosines(forget, step)).clip(-1, 1)
            for name, row in zip(JSON_METRICS, np.degrees(np.arccos(cosines)), strict=False):
                angles = zip(updates.retained.clients, row.round(3).tolist(), strict=True)
                metrics[name] = json.dumps(dict(angles))
    return metrics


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
