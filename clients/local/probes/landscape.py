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
    """Draw a direction in which each filter is as long as the model's. Biases and norms get 0."""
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
    """Measures the training loss on a grid of models around the loaded one."""

    @torch.no_grad()
    def measure(self, evaluation: Evaluation) -> dict[str, Any]:
        if not evaluation.order.landscape:
            return {}
        evaluator = evaluation.evaluator
        masks = {}
        for part, mask in (
            ("keep", evaluation.members.keep),
            ("forget", evaluation.members.forget),
        ):
            if mask.any():
                chosen = np.random.default_rng(0).permutation(np.flatnonzero(mask))[:MOST_SAMPLES]
                masks[part] = np.isin(np.arange(len(mask)), chosen)
        parameters = trainable(evaluator.model)
        centre = [p.clone() for p in parameters]
        generator = torch.Generator().manual_seed(0)
        axes = [_direction(centre, generator) for _ in range(2)]
        losses: dict[str, list[float]] = {part: [] for part in masks}
        offsets = np.linspace(-1, 1, evaluation.order.landscape).tolist()
        for a, b in product(offsets, repeat=2):
            for parameter, middle, first, second in zip(parameters, centre, *axes, strict=True):
                parameter.copy_(middle + a * first + b * second)
            for part, mask in masks.items():
                losses[part].append(evaluator.mean_loss(evaluator.as_trained, mask))
        for parameter, middle in zip(parameters, centre, strict=True):
            parameter.copy_(middle)
        return {"landscape": losses}
