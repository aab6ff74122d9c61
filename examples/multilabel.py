"""A task of your own in one file: three yes-or-no questions about each of scikit-learn's digits.

fugas compare --set task=examples.multilabel:MultiLabel --set data.name=examples.multilabel:digits \
    --set model=mlp --set clients=3 --set train.rate=0.3 --set tracer.strength=1 \
    --set recover.rounds=0 --methods retrain,fugas-undo --out runs/multilabel
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from clients import Batch, Problem


class MultiLabel(Problem):
    """One logit for each label, of which any number can be true."""

    def losses(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = model(batch.inputs)
        each = functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="none")
        return each.mean(dim=1)

    def measures(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Optional. "accuracy" gets its usual column, and any other name a column of its own."""
        right = (model(batch.inputs) > 0) == batch.labels.bool()
        found = {"accuracy": right.all(dim=1).float(), "hamming": 1 - right.float().mean(dim=1)}
        return super().measures(model, batch) | found


def digits() -> TensorDataset:
    """Is the digit even, is it over 4, and does it have a closed loop?"""
    pixels, numbers = map(torch.tensor, load_digits(return_X_y=True))
    answers = [numbers % 2 == 0, numbers > 4, torch.isin(numbers, torch.tensor([0, 6, 8, 9]))]
    return TensorDataset(pixels.float(), torch.stack(answers, dim=1).float())
