"""The tasks with one label to a sample: classification and regression."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.common.errors import InputError
from clients.local.batches import Batch
from clients.local.problems.base import Problem, ProblemWithLogits, finite
from clients.protocol.problems import LOSS, SQUARED_ERROR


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


@dataclass(frozen=True)
class Regression(Problem):
    """The squared error over the targets' variance, so that no loss depends on their units."""

    scale: float
    """About the targets' standard deviation."""

    def _predictions(self, model: nn.Module, batch: Batch) -> Tensor:
        outputs = model(batch.inputs)
        if outputs.shape[1:] not in ((), (1,)):
            raise InputError(f"must return one number per sample, not {tuple(outputs.shape[1:])}.")
        return outputs.reshape(-1).float()

    def losses(self, model: nn.Module, batch: Batch) -> Tensor:
        return ((self._predictions(model, batch) - batch.labels) / self.scale).square()

    def measures(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        losses = finite(self.losses(model, batch))
        return {LOSS: losses, SQUARED_ERROR: losses.double() * self.scale**2}

    def canary_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """A canary's target is low or high."""
        predictions = self._predictions(model, batch)
        return torch.stack([-predictions, predictions], dim=1)
