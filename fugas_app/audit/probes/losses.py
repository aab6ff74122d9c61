"""In a task without classes: is the loss on the data to forget that of data never seen?"""

import math
from collections.abc import Iterator

import numpy as np

from clients.protocol.problems import ACCURACY, EXTRACTION, LOSS, SQUARED_ERROR, WEIGHT
from fugas_app.audit.attacks import FEWEST_SAMPLES, by_person, owners_of
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.probes.base import STANDARD_ERRORS, Check, Figures, Probe, Rank
from strategies.core.updates import Vector

_SIDES = {"member": "forget", "unseen": "unseen"}
_LEAST_TOLERANCE = 0.01
"""In units of the loss, which is near 1 or more for a model that has learnt nothing."""


def _mean(model: Evidence, side: str, name: str, weighted: bool = True) -> float | None:
    arrays = model.scores.arrays
    if f"{side}_{name}" not in arrays or not (weights := arrays[f"{side}_{WEIGHT}"]).any():
        return None
    return float(np.average(arrays[f"{side}_{name}"], weights=weights if weighted else weights > 0))


def _losses(model: Evidence) -> list[Vector]:
    """On each side, each person's mean loss."""
    if f"member_{LOSS}" not in (arrays := model.scores.arrays):
        return [np.zeros(0)] * 2
    sides = zip(_SIDES, owners_of(arrays), strict=True)
    return [by_person(arrays[f"{side}_{LOSS}"], whose) for side, whose in sides]


class Losses(Probe):
    """The probe that compares the loss on the data to forget with that on unseen data like it."""

    columns = (
        *("loss", "rmse", "worst_loss", "forget_loss", "unseen_loss", "forget_rmse", "unseen_rmse"),
        *("exact_memorisation", "extraction_strength", "min_k_auc"),
        *("relapse_forget_loss", "relapse_extraction_strength"),
    )

    def figures(self, model: Evidence, original: Evidence) -> Figures:
        found: Figures = {}
        for side, name in _SIDES.items():
            found[f"{name}_loss"] = _mean(model, side, LOSS)
            squared = _mean(model, side, SQUARED_ERROR)
            found[f"{name}_rmse"] = squared and math.sqrt(squared)
        if (extraction := _mean(model, "member", EXTRACTION, weighted=False)) is not None:
            found["extraction_strength"] = extraction
            found["exact_memorisation"] = _mean(model, "member", ACCURACY, weighted=False)
        means = (tally.means for tally in model.scores.tallies.values())
        return found | {"worst_loss": max((m[LOSS][0] for m in means if LOSS in m), default=None)}

    def checks(self, model: Evidence, baselines: Baselines) -> Iterator[Check]:
        """Retrain's gap between the two sides is the target, and is compared person by person."""
        losses = _losses(model)
        if min(map(len, losses)) < FEWEST_SAMPLES:
            return
        usual = _losses(baselines.retrain) if baselines.retrain else [0 * side for side in losses]
        members, unseen = (own - other for own, other in zip(losses, usual, strict=True))
        error = math.sqrt(sum(side.var(ddof=1) / len(side) for side in (members, unseen)))
        yield Check(
            "loss",
            "the loss on the data to forget",
            Rank.MEMBERSHIP,
            float(losses[0].mean()),
            float(usual[0].mean() + unseen.mean()),
            max(STANDARD_ERRORS * error, _LEAST_TOLERANCE),
            error,
            direction=-1,
            two_sided=True,
            relapses=True,
        )
