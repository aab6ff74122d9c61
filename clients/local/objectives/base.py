"""The interface of a local objective."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from clients.common.errors import InputError
from clients.local.batches import Batch, Shard
from clients.local.problems.base import Problem, ProblemWithLogits
from clients.local.problems.supervised import CLASSIFYING


@dataclass
class LocalWork:
    """All that an objective may use."""

    model: nn.Module
    samples: Shard
    """What the loop trains on. `prepare` may replace it with a part of itself."""
    kept: Shard
    """In a forgetting task, the client's other samples."""
    rate: float
    batch_size: int
    generator: torch.Generator
    references: Mapping[str, nn.Module] = field(default_factory=dict)
    """The models that the strategy sent along, by name, frozen and in evaluation mode."""
    problem: Problem = CLASSIFYING


class Objective:
    """The task's own loss. Subclasses change `loss`, and may act before and after each step."""

    work: LocalWork

    @property
    def problem(self) -> Problem:
        """The run's task, which gives the losses."""
        return self.work.problem if hasattr(self, "work") else CLASSIFYING

    def logits(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits and the label of each sample, or in a language model of each token."""
        if not isinstance(self.problem, ProblemWithLogits):
            raise InputError(
                f"{type(self).__name__} needs classes or tokens, and this task has none."
            )
        return self.problem.logits(model, batch)

    def prepare(self, work: LocalWork) -> None:
        """Called once, before the first step."""
        self.work = work

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the scalar to minimise on one batch."""
        return self.problem.loss(model, batch)

    def before_step(self, model: nn.Module) -> None:
        """Called when the gradients are ready."""

    def after_step(self, model: nn.Module) -> bool:
        """Return True to stop early."""
        return False


def trainable(model: nn.Module) -> list[Tensor]:
    """List the parameters that are not frozen."""
    return [parameter for parameter in model.parameters() if parameter.requires_grad]
