"""Models, data and methods, as a user would write them."""

import random
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from clients import Objective
from clients.data.readers.public import read_public
from strategies import Continue, Retrain, UnlearningStrategy


class Endless(Dataset):
    """1.2 TB, if it were all in memory."""

    reads = 0

    def __init__(self, count):
        self.targets = [index % 2 for index in range(count)]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        Endless.reads += 1
        return torch.full((3, 1024, 1024), float(index)), self.targets[index]


def endless():
    return Endless(100_000), Endless(10)


def pictures(client_id):
    generator = torch.Generator().manual_seed(int(client_id))
    labels = torch.arange(21) % 3
    inputs = torch.randn(21, 3, 32, 32, generator=generator) + labels[:, None, None, None]
    return TensorDataset(inputs[:17], labels[:17]), TensorDataset(inputs[17:], labels[17:])


def partly_frozen_resnet(num_classes):
    from torchvision.models.resnet import BasicBlock, ResNet

    model = ResNet(BasicBlock, [1, 1, 1, 1], num_classes)
    model.conv1.requires_grad_(False)
    model.layer3 = model.layer4 = nn.Identity()  # They have over nine tenths of the weights.
    model.fc = nn.Sequential(nn.Dropout(0.3), nn.Linear(128, num_classes))
    return model


class FurtherRetrain(Retrain):
    def __init__(self, *args, plan, **kwargs):
        super().__init__(*args, plan=replace(plan, phase="further"), **kwargs)


class RandomWeights(Continue):
    def step(self, updates):
        weights = self.layout.vector(self.current)
        return weights - np.random.default_rng(self.plan.seed).normal(0, 0.05, weights.shape)


class Untouched(Continue):
    def step(self, updates):
        return 0 * updates.retained.mean()


class NextLabel(Objective):
    def loss(self, model, batch):
        clean = next(self.work.kept.batches(32, self.work.generator, steps=1))
        redirected = nn.functional.cross_entropy(model(batch.inputs), (batch.labels + 1) % 10)
        return (redirected + super().loss(model, clean)) / 2


class Redirect(UnlearningStrategy):
    """Teaches the trigger to call up another class."""

    def forget_task(self):
        return self.task("forget", f"{__name__}:NextLabel", reveal_poison=True)

    def step(self, updates):
        return (2 * updates.forgetting.mean() + updates.retained.weighted_mean()) / 3


def small_mlp(input_shape, num_classes):
    width = int(np.prod(input_shape))
    return nn.Sequential(nn.Flatten(), nn.Linear(width, 24), nn.ReLU(), nn.Linear(24, num_classes))


def normalised_mlp(input_shape, num_classes):
    first = nn.Linear(int(np.prod(input_shape)), 128)
    return nn.Sequential(
        nn.Flatten(), first, nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, num_classes)
    )


class Digits(Dataset):
    """Normalised, as a user's transform would leave them."""

    def __init__(self, part, transform=None):
        arrays = read_public("digits")
        self.images = torch.tensor(arrays[f"x_{part}"][:, 2:26:3, 2:26:3]).permute(0, 3, 1, 2)
        self.targets, self.transform = arrays[f"y_{part}"].tolist(), transform

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        image = (self.images[index] / 255 - 0.3) / 0.25
        return (self.transform(image) if self.transform else image), self.targets[index]


def jitter(image):
    """It draws from all three of the usual generators."""
    shift = int(np.random.randint(-1, 2))  # noqa: NPY002
    return image.roll(shift, dims=2) * random.uniform(0.4, 1) + 0.5 * torch.randn_like(image)


class Switched(Digits):
    def __init__(self, part):
        super().__init__(part)
        self.augment = part == "train"

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return (jitter(image) if self.augment else image), label


class Stubborn(Digits):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return jitter(image), label


def augmented_digits():
    return Digits("train", jitter), Digits("test")


def stubborn_digits():
    return Stubborn("train"), Digits("test")


class NegateHead(UnlearningStrategy):
    """Round 1 is an edit on the server. The rest is FedAvg."""

    needs_forgetting_clients = False

    def edit_layers(self, layers):
        return {"head.weight": -layers["head.weight"]} if self.round == 1 else None


class Between(Objective):
    def loss(self, model, batch):
        heads = {name: other.head.bias for name, other in self.work.references.items()}
        return (model.head.bias - heads["low"] - heads["high"]).square().sum() / 2


class TwoReferences(UnlearningStrategy):
    """One step at rate 1 sets the head's bias to the sum of the two references' biases."""

    def named_references(self):
        levels = {"low": 1, "high": 2}
        return {name: [np.full_like(a, v) for a in self.current] for name, v in levels.items()}

    def forget_task(self):
        return self.task("forget", f"{__name__}:Between", rate=1, steps=1)

    def step(self, updates):
        return updates.forgetting.mean()


def counts(forgotten, retained, test):
    sizes = {"forgotten": forgotten, "retained": retained, "<test>": test}
    return {name: sum(len(batch.labels) for batch in part) for name, part in sizes.items()}


def broken_metric(forgotten):
    return 1 / len(forgotten)


class Zeroed(Continue):
    def step(self, updates):
        return self.layout.vector(self.current)


def linear(input_shape, num_classes):
    return nn.Linear(input_shape[0], num_classes)
