"""Are the model's outputs on the data to forget those of Retrain?"""

from collections.abc import Iterator

from fugas_app.audit.attacks import FEWEST_SAMPLES
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.probes.base import Check, Probe, Rank


class OutputSimilarity(Probe):
    """The probe that checks the JS divergence between a model's outputs and Retrain's."""

    def checks(self, model: Evidence, baselines: Baselines) -> Iterator[Check]:
        retrain, outputs = baselines.retrain, model.outputs
        divergence = model.divergence(retrain)
        if (
            retrain
            and divergence is not None
            and outputs is not None
            and len(outputs) >= FEWEST_SAMPLES
        ):
            floor = retrain.divergence(baselines.second) or 0
            name = "the divergence from Retrain"
            yield Check("js", name, Rank.OUTPUT_SIMILARITY, divergence, floor, max(0.05, 2 * floor))
