"""In trainings like this one, can an attacker still tell which people were in the data?"""

from collections.abc import Iterator
from statistics import fmean

from fugas_app.audit.attacks import FEWEST_SAMPLES
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.probes.base import STANDARD_ERRORS, Check, Figures, Probe, Rank
from fugas_app.store.shadows import FORGOTTEN, RETAINED

LEAST_TOLERANCE = 0.05
_PREFIXES = {FORGOTTEN: "ulira", RETAINED: "retained_ulira"}
_FIGURES = ("auc", "auc_low", "auc_high", "tpr_at_1pct", "tpr_low", "tpr_high")


class Shadows(Probe):
    """The probe that runs U-LiRA, on the data to forget and on some that stays."""

    columns = (*(f"{p}_{f}" for p in _PREFIXES.values() for f in _FIGURES), "shadow_error")

    def figures(self, model: Evidence, original: Evidence) -> Figures:
        errors = [shadow.error for shadow in model.shadows if shadow.error is not None]
        values: Figures = {"shadow_error": fmean(errors) if errors else None}
        for part, attack in model.ulira.items():
            values |= attack.figures(_PREFIXES[part])
        return values

    def checks(self, model: Evidence, baselines: Baselines) -> Iterator[Check]:
        """The attack learns which way each sample leans, so taking out too much raises it too."""
        if attack := model.ulira.get(FORGOTTEN):
            people = set(model.shadows[0].margins[FORGOTTEN].people.tolist())
            if len(people) * len(model.shadows) >= 2 * FEWEST_SAMPLES:
                tolerance = max(STANDARD_ERRORS * attack.error, LEAST_TOLERANCE)
                yield Check(
                    "ulira", "U-LiRA's AUC", Rank.SHADOWS, attack.auc, 0.5, tolerance, attack.error
                )
