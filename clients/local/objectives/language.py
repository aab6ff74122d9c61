"""The forgetting terms of GradDiff, NPO and SimNPO.

L is a text's summed negative log-likelihood, and n its number of tokens.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.local.batches import Batch
from clients.local.objectives.base import Objective
from clients.local.problems.language import summed_losses
from clients.protocol.instructions import REFERENCE


class GradDiffLoss(Objective):
    """−L/n, over all the batch's tokens."""

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return -super().loss(model, batch)


@dataclass
class NpoLoss(Objective):
    """−(2/β) log σ(β(L − L_original))."""

    beta: float

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        with torch.no_grad():
            original, _ = summed_losses(self.work.references[REFERENCE], batch)
        sums, _ = summed_losses(model, batch)
        terms = functional.logsigmoid(self.beta * (sums - original))
        return -2 / self.beta * terms.mean()


@dataclass
class SimNpoLoss(Objective):
    """−(2/β) log σ(β(L/n − δ))."""

    beta: float
    delta: float

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        terms = functional.logsigmoid(self.beta * (self.problem.losses(model, batch) - self.delta))
        return -2 / self.beta * terms.mean()
