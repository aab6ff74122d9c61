"""In trainings like this one, can an attacker still tell which people were in the data?"""

from collections.abc import Iterator
from statistics import fmean

from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.probes.base import MOST_LEFT, STANDARD_ERRORS, Check, Figures, Probe, Rank
from fugas_app.store.shadows import FORGOTTEN, RETAINED

LEAST_TOLERANCE = 0.05
MOST_RISE, HARMLESS_RISE = 0.2, 0.05
"""The shadows' mean error may lie above the usual one by this share, and this much more."""
_PREFIXES = {FORGOTTEN: "ulira", RETAINED: "retained_ulira"}
_FIGURES = ("auc", "auc_low", "auc_high", "tpr_at_1pct", "tpr_low", "tpr_high")


def _mean_error(model: Evidence | None) -> float | None:
    """None unless every shadow has an error. One that is not finite is stored as None."""
    errors = [shadow.error for shadow in model.shadows] if model else []
    known = [error for error in errors if error is not None]
    return fmean(known) if known and known == errors else None


class Shadows(Probe):
    """The probe that runs U-LiRA, on the data to forget and on some that stays."""

    columns = (*(f"{p}_{f}" for p in _PREFIXES.values() for f in _FIGURES), "shadow_error")

    def figures(self, model: Evidence, original: Evidence) -> Figures:
        values: Figures = {"shadow_error": _mean_error(model)}
        for part, attack in model.ulira.items():
            values |= attack.figures(_PREFIXES[part])
        return values

    def checks(self, model: Evidence, baselines: Baselines) -> Iterator[Check]:
        """The attack learns which way each sample leans, so taking out too much raises it too."""
        if attack := model.ulira.get(FORGOTTEN):
            tolerance = max(STANDARD_ERRORS * attack.error, LEAST_TOLERANCE)
            yield Check(
                "ulira", "U-LiRA's AUC", Rank.SHADOWS, attack.auc, 0.5, tolerance, attack.error
            )

    def vouches(self, model: Evidence, baselines: Baselines) -> bool:
        pairs = zip(*(self.checks(e, baselines) for e in (model, baselines.original)), strict=False)
        return any(
            then.excess > then.clearly and (now.bound(then) or 0) <= MOST_LEFT
            for now, then in pairs
        )

    def objection(self, model: Evidence, baselines: Baselines) -> str | None:
        """A ruined model leaks nothing, so ruined shadows cannot speak for one that works."""
        if baselines.original.shadows and not model.shadows:
            return (
                "its shadows have not all run, so list this method when you resume the comparison"
            )
        if not model.ulira or (usual := _mean_error(baselines.original)) is None:
            return None
        usual, error = max(usual, _mean_error(baselines.retrain) or usual), _mean_error(model)
        if error is not None and error <= usual + MOST_RISE * abs(usual) + HARMLESS_RISE:
            return None
        return "the method damaged the model in the shadows, so U-LiRA cannot speak for this one"

    def caveats(self, baselines: Baselines) -> Iterator[str]:
        original = baselines.original
        if original.shadows and not any(
            c.excess > c.clearly for c in self.checks(original, baselines)
        ):
            yield (
                "U-LiRA cannot clearly see the data even in the original model, so an AUC near 0.5 "
                "proves little. More shadows would make it stronger."
            )
