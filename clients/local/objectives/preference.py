"""FUGAS's bounded forgetting loss."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.common.errors import InputError
from clients.local.batches import Batch
from clients.local.objectives.base import LocalWork, Objective
from clients.local.problems.base import ProblemWithLogits
from clients.local.state_dict import copy_of
from clients.protocol.instructions import REFERENCE


def preference_loss(
    output: Tensor, negative: Tensor, positive: Tensor | None, tau: float
) -> Tensor:
    """Per sample, softplus(⟨y, y_ref − y₊⟩ / τ). Its gradient in y is at most ‖y_ref − y₊‖ / τ."""
    direction = negative if positive is None else negative - positive
    return functional.softplus((output * direction).sum(dim=1) / tau)


def augment(inputs: Tensor) -> Tensor:
    """Mirror an image and shift it by up to four pixels. Other inputs get a little noise."""
    if not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
        raise InputError("positive=augmented needs inputs of real numbers.")
    if inputs.ndim != 4:
        return inputs + 0.1 * inputs.std(dim=0, correction=0) * torch.randn_like(inputs)
    top, left = torch.randint(9, (2,)).tolist()
    padded = functional.pad(inputs.flip(3), (4, 4, 4, 4))
    return padded[:, :, top : top + inputs.shape[2], left : left + inputs.shape[3]].contiguous()


@dataclass
class NegativePreference(Objective):
    """Move the model's output away from a reference's output on the same sample."""

    tau: float = 1.0
    output: str = "probabilities"
    negative: str = "model"
    positive: str = "none"

    def prepare(self, work: LocalWork) -> None:
        super().prepare(work)
        self._reference = work.references.get(REFERENCE) or copy_of(work.model)

    def _output(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        logits, labels = self.logits(model, batch)
        return logits if self.output == "logits" else logits.softmax(dim=1), labels

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if not isinstance(self.problem, ProblemWithLogits):
            # Against the label, ⟨y, y_ref⟩ is its likelihood, which any loss stands for.
            likelihood = (-self.problem.losses(model, batch)).exp()
            return functional.softplus(likelihood / self.tau).mean()
        output, labels = self._output(model, batch)
        with torch.no_grad():
            if self.negative == "label":
                negative = torch.zeros_like(output).scatter_(1, labels[:, None], 1.0)
            else:
                negative, _ = self._output(self._reference, batch)
            positive = None
            if self.positive == "uniform":
                positive = torch.full_like(output, 1 / output.shape[1])
            elif self.positive == "augmented":
                altered = replace(batch, inputs=augment(batch.inputs))
                positive, _ = self._output(self._reference, altered)
        return preference_loss(output, negative, positive, self.tau).mean()
