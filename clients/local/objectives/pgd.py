"""The local half of PGD (Halimi et al., 2022)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from clients.local.objectives.base import LocalWork, trainable
from clients.local.objectives.simple import Ascent
from clients.local.state_dict import copy_of
from clients.protocol.instructions import REFERENCE

RANDOM_MODELS = 10


@torch.no_grad()
def distance(first: nn.Module, second: nn.Module) -> Tensor:
    """Return the Euclidean distance between two models' trainable parameters."""
    pairs = zip(trainable(first), trainable(second), strict=True)
    return torch.stack([(a - b).square().sum() for a, b in pairs]).sum().sqrt()


def ball_radius(centre: nn.Module) -> Tensor:
    """δ, where δ² is a third of the mean squared distance to freshly initialised models."""
    other = copy_of(centre)
    squares = []
    for _ in range(RANDOM_MODELS):
        for module in other.modules():
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
        squares.append(distance(centre, other).square())
    return (torch.stack(squares).mean() / 3).sqrt()


@torch.no_grad()
def project(model: nn.Module, centre: nn.Module, radius: Tensor) -> None:
    """Move the model, in place, to the nearest point of the ball around `centre`."""
    share = (radius / distance(model, centre).clamp(min=1e-30)).clamp(max=1)
    for parameter, middle in zip(trainable(model), trainable(centre), strict=True):
        parameter.copy_(middle + share * (parameter - middle))


@dataclass
class BoundedAscent(Ascent):
    """Ascend within a ball around the reference, until accuracy on a validation share is low."""

    clip: float = 5.0
    radius_scale: float = 1.0
    stop_accuracy: float = 0.12
    validation_share: float = 0.3

    def prepare(self, work: LocalWork) -> None:
        super().prepare(work)
        self._centre = work.references[REFERENCE]
        self.radius = self.radius_scale * ball_radius(self._centre)
        shuffled = work.samples.shuffled(work.generator)
        held = int(self.validation_share * len(shuffled))
        self._validation = shuffled[:held] if held else shuffled
        work.samples = shuffled[held:]

    def before_step(self, model: nn.Module) -> None:
        nn.utils.clip_grad_norm_(trainable(model), self.clip)

    @torch.no_grad()
    def after_step(self, model: nn.Module) -> bool:
        project(model, self._centre, self.radius)
        correct = sum(
            (model(batch.inputs).argmax(dim=1) == batch.labels).sum()
            for batch in self._validation.in_order(128)
        )
        return bool(correct < self.stop_accuracy * len(self._validation))


@dataclass
class AscentToDistance(Ascent):
    """Ascend within the whole ball, until the model is far enough from the client's own."""

    stop_distance: float

    def prepare(self, work: LocalWork) -> None:
        super().prepare(work)
        self._centre, self._own = work.references["centre"], work.references["own"]
        self.radius = ball_radius(self._centre)

    def after_step(self, model: nn.Module) -> bool:
        project(model, self._centre, self.radius)
        return bool(distance(model, self._own).square() > self.stop_distance)
