"""The local half of FedBU (Alam et al., 2024)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from clients.local.batches import Batch
from clients.local.objectives.base import LocalWork, Objective, trainable

MOST_IMPORTANCE = 100.0


def importance(keep_gradient: Tensor, forget_gradient: Tensor) -> Tensor:
    """ω: large where a weight matters more to the kept data than to the data to forget."""
    ratio = keep_gradient.abs() / (forget_gradient.abs() + 1e-12)
    return ratio.clamp(max=MOST_IMPORTANCE)


@dataclass
class WeightedErasure(Objective):
    """α[CE(keep) − γ·CE(forget)] + β‖ω ⊙ (θ − θ_start)‖₁."""

    alpha: float = 1.0
    beta: float = 1.0
    gamma: float = 3.0

    def prepare(self, work: LocalWork) -> None:
        super().prepare(work)
        self._start = [parameter.detach().clone() for parameter in trainable(work.model)]
        self._kept = work.kept.batches(work.batch_size, work.generator, steps=None)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        parameters = trainable(model)
        forget = super().loss(model, batch)
        if len(self.work.kept):
            keep = super().loss(model, next(self._kept))
            gradients = [
                torch.autograd.grad(term, parameters, retain_graph=True, materialize_grads=True)
                for term in (keep, forget)
            ]
            weights = [importance(*pair) for pair in zip(*gradients, strict=True)]
        else:
            keep = forget.new_zeros(())
            weights = [forget.new_ones(())] * len(parameters)
        self._weights = weights
        with torch.no_grad():
            drift = zip(weights, parameters, self._start, strict=True)
            penalty = sum((weight * (now - start)).abs().sum() for weight, now, start in drift)
        return self.alpha * (keep - self.gamma * forget) + self.beta * penalty

    @torch.no_grad()
    def after_step(self, model: nn.Module) -> bool:
        # The penalty acts by its proximal step. A subgradient step would overshoot θ_start
        # wherever ω is large, and so move the very weights that it should hold.
        for weight, now, start in zip(self._weights, trainable(model), self._start, strict=True):
            pull = self.work.rate * self.beta * weight
            now -= (now - start).clamp(-pull, pull)
        return False
