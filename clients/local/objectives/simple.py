"""Forgetting objectives of a few lines each."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.local.batches import Batch
from clients.local.objectives.base import LocalWork, Objective
from clients.local.state_dict import copy_of
from clients.protocol.instructions import REFERENCE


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


class QuasiCompetentTeacher(Objective):
    """FedQUIT's KL(softmax(z) ‖ p), for the first model's logits z with the label's made least."""

    def prepare(self, work: LocalWork) -> None:
        super().prepare(work)
        self._teacher = work.references.get(REFERENCE) or copy_of(work.model)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        with torch.no_grad():
            logits, labels = self.logits(self._teacher, batch)
            logits = logits.scatter(1, labels[:, None], logits.amin(dim=1, keepdim=True))
        student = self.logits(model, batch)[0].log_softmax(dim=1)
        return functional.kl_div(student, logits.softmax(dim=1), reduction="batchmean")
