"""The numbers that describe a round."""

import json
from collections.abc import Sequence

import numpy as np
from flwr.common import Scalar

from strategies.core.replies import Reply
from strategies.core.updates import RoundUpdates, Vector, norm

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
