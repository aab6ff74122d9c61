"""The task of telling classes apart."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.local.batches import Batch
from clients.local.problems.base import ProblemWithLogits


class Classification(ProblemWithLogits):
    """Cross-entropy on one class per sample."""

    def logits(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        return model(batch.inputs), batch.labels

    def losses(self, model: nn.Module, batch: Batch) -> Tensor:
        return functional.cross_entropy(model(batch.inputs), batch.labels, reduction="none")

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return functional.cross_entropy(model(batch.inputs), batch.labels)

    def margins(self, model: nn.Module, batch: Batch) -> Tensor:
        """The label's logit, less the log-sum-exp of the others."""
        logits, labels = model(batch.inputs).double(), batch.labels[:, None]
        return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).logsumexp(1)

    def misfit(self, margins: Tensor) -> Tensor:
        """1 − p, where p is the label's probability."""
        return (-margins).sigmoid()

    def canary_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(batch.inputs)


CLASSIFYING = Classification()
