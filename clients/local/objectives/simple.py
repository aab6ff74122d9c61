"""Forgetting objectives that are one line each."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.local.batches import Batch
from clients.local.objectives.base import Objective


class Ascent(Objective):
    """The negative loss, which is gradient ascent. It has no lower bound."""

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return -super().loss(model, batch)


class RandomLabels(Objective):
    """Cross-entropy against labels drawn uniformly, anew for each batch."""

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits, labels = self.logits(model, batch)
        return functional.cross_entropy(logits, torch.randint_like(labels, logits.shape[1]))


class UnlearningCrossEntropy(Objective):
    """FedOSD's −log(1 − p_label / 2), which lies between 0 and log 2."""

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits, labels = self.logits(model, batch)
        probability = logits.softmax(dim=1).gather(1, labels[:, None])
        return -torch.log1p(-probability / 2).mean()
