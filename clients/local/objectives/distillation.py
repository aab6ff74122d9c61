"""The local half of FedQUIT (Mora et al.)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.local.batches import Batch
from clients.local.objectives.base import LocalWork, Objective
from clients.local.state_dict import copy_of
from clients.protocol.instructions import REFERENCE


class QuasiCompetentTeacher(Objective):
    """KL(softmax(z) ‖ p), with the starting model's logits z, the label's set to their least."""

    def prepare(self, work: LocalWork) -> None:
        super().prepare(work)
        self._teacher = work.references.get(REFERENCE) or copy_of(work.model)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        with torch.no_grad():
            logits, labels = self.logits(self._teacher, batch)
            logits = logits.scatter(1, labels[:, None], logits.amin(dim=1, keepdim=True))
        student = self.logits(model, batch)[0].log_softmax(dim=1)
        return functional.kl_div(student, logits.softmax(dim=1), reduction="batchmean")
