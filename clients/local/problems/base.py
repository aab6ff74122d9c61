"""The interface of a task."""

from torch import Tensor, nn

from clients.local.batches import Batch
from clients.protocol.problems import LOSS

_LARGEST = 1e30


def finite(values: Tensor) -> Tensor:
    """Replace NaN and infinity by a large number, since a diverged model must still get a score."""
    return values.nan_to_num(_LARGEST, _LARGEST, -_LARGEST)


class Problem:
    """What a model is to learn. For a task of your own, subclass it and write `losses`.

    `batch.labels` then holds the targets, as your data set gives them.
    """

    def losses(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return one loss for each sample. An untrained model's should be near 1."""
        raise NotImplementedError("a task needs the method losses(self, model, batch)")

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the scalar that training minimises on one batch."""
        return self.losses(model, batch).mean()

    def measures(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Return figures by name, each with one value per sample. "loss" must be among them."""
        return {LOSS: self.losses(model, batch)}

    def margins(self, model: nn.Module, batch: Batch) -> Tensor:
        """For the tracer: how well the model fits each sample. Higher is better."""
        return -self.losses(model, batch)

    def misfit(self, margins: Tensor) -> Tensor:
        """For the tracer: how much is left to learn of samples with these margins."""
        return (-margins).clamp(min=0)

    def canary_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """For canaries: the model's score for each label that the key could have drawn."""
        raise NotImplementedError


class ProblemWithLogits(Problem):
    """A task in which the model chooses among classes or tokens, as some objectives need."""

    def logits(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return a row of logits for each choice in the batch, and the right choices."""
        raise NotImplementedError
