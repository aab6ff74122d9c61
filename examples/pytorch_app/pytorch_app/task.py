"""The model, the data, and the loops that train and test. Nothing here knows of FUGAS."""

from functools import cache

import torch
from flwr.app import ArrayRecord
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Flatten(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))


def load_model(arrays: ArrayRecord) -> Net:
    model = Net()
    model.load_state_dict(arrays.to_torch_state_dict())
    return model


@cache
def load_data(partition: int, partitions: int) -> tuple[TensorDataset, TensorDataset]:
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = interpolate(pixels.float().view(-1, 1, 8, 8) / 8 - 1, size=16)
    images, labels = images[partition::partitions], labels[partition::partitions]
    split = len(labels) * 4 // 5
    return TensorDataset(images[:split], labels[:split]), TensorDataset(
        images[split:], labels[split:]
    )


def train(model: Net, loader: DataLoader, rate: float) -> float:
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, weight_decay=0.01)
    total = 0.0
    model.train()
    for images, labels in loader:
        optimizer.zero_grad()
        loss = cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total / len(loader)


@torch.no_grad()
def test(model: Net, data: TensorDataset) -> tuple[float, float]:
    images, labels = data.tensors
    logits = model.eval()(images)
    return cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).float().mean().item()
