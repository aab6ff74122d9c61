"""Measure a model whose task has no classes. It sends figures for each sample, and no outputs."""

from typing import Any

import numpy as np
import torch

from clients.data.samples import Array
from clients.data.seeding import seed_everything
from clients.data.site import Division
from clients.local.batches import BatchLoader, Shard
from clients.local.evaluator import EVALUATION_BATCH, Evaluator
from clients.local.problems.base import finite
from clients.protocol.instructions import Scope
from clients.protocol.problems import ACCURACY, BUILT_IN_MEASURES, LOSS, NO_CLASS, WEIGHT


class LossEvaluator(Evaluator):
    """An evaluator that goes by `Problem.measures`."""

    @torch.no_grad()
    def measures(self, loader: BatchLoader, mask: Array) -> dict[str, Array]:
        """Return the loaded model's figures for the samples at which `mask` is true, by name."""
        self.model.eval()
        seed_everything(self._seed)
        # With no sample chosen, one still tells the figures' names.
        batches = Shard.of(loader, mask).in_order(EVALUATION_BATCH)
        found = [self.problem.measures(self.model, batch) for batch in batches]
        found = found or [self.problem.measures(self.model, self.first_batch())]
        joined = {name: torch.cat([one[name] for one in found]).double() for name in found[0]}
        joined.setdefault(WEIGHT, torch.ones_like(joined[LOSS]))
        return {name: finite(values).cpu().numpy()[: mask.sum()] for name, values in joined.items()}

    def mean_loss(self, loader: BatchLoader, mask: Array) -> float:
        found = self.measures(loader, mask)
        return float(found[LOSS] @ found[WEIGHT] / max(found[WEIGHT].sum(), 1))

    def _on_held_out(self, held_out: Division) -> tuple[dict[str, Any], Array]:
        no_predictions = np.zeros(0)
        if not held_out.keep.any():
            return {}, no_predictions
        found = self.measures(self.test, held_out.keep)
        weights = found.pop(WEIGHT)
        if not (total := float(weights.sum())):
            return {}, no_predictions
        means = {name: (float(values @ weights) / total, total) for name, values in found.items()}
        fields: dict[str, Any] = {
            "means": {name: pair for name, pair in means.items() if name in BUILT_IN_MEASURES},
            "own": {name: pair for name, pair in means.items() if name not in BUILT_IN_MEASURES},
        }
        if ACCURACY in means:
            fields["keep"] = {NO_CLASS: (round(means[ACCURACY][0] * total), round(total))}
        return fields, no_predictions

    def _sample_scores(self, kind: str, loader: BatchLoader, mask: Array) -> dict[str, Array]:
        found = self.measures(loader, mask)
        return {f"{kind}_{name}": found[name] for name in BUILT_IN_MEASURES if name in found}

    def scores(self, scope: Scope, most: int) -> dict[str, Array]:
        """Leave out the samples that have no weight, such as a text with nothing to predict.

        Their loss of 0 would pass for that of a sample which the model knows by heart.
        """
        found = super().scores(scope, most)
        return {
            name: values[found[f"{name.partition('_')[0]}_{WEIGHT}"] > 0]
            for name, values in found.items()
        }
