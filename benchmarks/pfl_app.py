"""The stock app's training in pfl-research, with the data in memory as normalised tensors.

Usage, under torch.distributed.run: pfl_app.py DATA ROUNDS
"""

import sys
import time
from functools import partial
from itertools import cycle

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.pytorch import PyTorchTensorDataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import nn

CLIENTS = 10


class Cnn4(nn.Sequential):
    """The stock app's network, with the two methods that pfl asks of a model."""

    def __init__(self) -> None:
        super().__init__(
            *(nn.Conv2d(3, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(1600, 512), nn.ReLU(), nn.Linear(512, 10)),
        )

    def loss(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return the cross-entropy of one batch."""
        return nn.functional.cross_entropy(self(inputs), labels)

    def metrics(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, Weighted]:
        """Count the samples only: pfl always evaluates its first round, and the others never do."""
        return {"samples": Weighted.from_unweighted(len(labels))}


class Clock(TrainingProcessCallback):
    """Prints the time at which each round ends."""

    def after_central_iteration(
        self, aggregate_metrics: Metrics, model: PyTorchModel, *, central_iteration: int
    ) -> tuple[bool, Metrics]:
        if torch.distributed.get_rank() == 0:
            print(f"round {central_iteration + 1} ended at {time.time()}")
        return False, Metrics()


def share(images: torch.Tensor, labels: torch.Tensor, client: int) -> PyTorchTensorDataset:
    """Return one client's share of the images, shuffled."""
    order = torch.arange(client, len(labels), CLIENTS)
    order = order[torch.randperm(len(order))]
    return PyTorchTensorDataset((images[order], labels[order]))


def main(data: str, rounds: int) -> None:
    """Run FedAvg for this many rounds on the images in the file `data`."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with np.load(data) as archive:
        images, labels = (torch.from_numpy(archive[name]) for name in ("x_train", "y_train"))
    images = images.permute(0, 3, 1, 2).contiguous().div(255).sub_(0.5).div_(0.25)
    clients = FederatedDataset(
        partial(share, images, labels.long()), cycle(range(CLIENTS)).__next__
    )
    network = Cnn4()
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, rounds + 1, train_cohort_size=CLIENTS, val_cohort_size=None),
        SimulatedBackend(clients, None, postprocessors=[WeightByDatapoints()]),
        PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=0.05, local_batch_size=32),
        callbacks=[Clock()],
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
