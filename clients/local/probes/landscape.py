"""The loss on a plane through the model, along filter-normalised directions (Li et al., 2018)."""

from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clients.local.evaluator import Evaluation, SiteProbe
from clients.local.objectives.base import trainable

MOST_SAMPLES = 256


def _direction(weights: list[Tensor], generator: torch.Generator) -> list[Tensor]:
    """Random, with each filter as long as the model's. Biases and norms stay."""
    direction = []
    for weight in weights:
        drawn = torch.randn(weight.shape, generator=generator).to(weight.device)
        if weight.ndim < 2:
            direction.append(0 * drawn)
            continue
        ratio = weight.flatten(1).norm(dim=1) / drawn.flatten(1).norm(dim=1)
        direction.append(drawn * ratio.view(-1, *[1] * (weight.ndim - 1)))
    return direction


class Landscape(SiteProbe):
    @torch.no_grad()
    def measure(self, evaluation: Evaluation) -> dict[str, Any]:
        if not evaluation.order.landscape:
            return {}
        evaluator, masks = evaluation.evaluator, {}
        for part, mask in (
            ("keep", evaluation.members.keep),
            ("forget", evaluation.members.forget),
        ):
            if mask.any():
                chosen = np.random.default_rng(0).permutation(np.flatnonzero(mask))[:MOST_SAMPLES]
                masks[part] = np.isin(np.arange(len(mask)), chosen)
        parameters, labels = trainable(evaluator.model), evaluator.as_trained.labels.cpu().numpy()
        centre, generator = [p.clone() for p in parameters], torch.Generator().manual_seed(0)
        axes = [_direction(centre, generator) for _ in range(2)]
        losses: dict[str, list[float]] = {part: [] for part in masks}
        for a, b in [
            *product(np.linspace(-1, 1, evaluation.order.landscape).tolist(), repeat=2),
            (0, 0),
        ]:
            for parameter, middle, first, second in zip(parameters, centre, *axes, strict=True):
                parameter.copy_(middle + a * first + b * second)
            for part, mask in masks.items():
                outputs = evaluator.outputs(evaluator.as_trained, mask)
                losses[part].append(-float(outputs[np.arange(len(outputs)), labels[mask]].mean()))
        return {"landscape": {part: values[:-1] for part, values in losses.items()}}
