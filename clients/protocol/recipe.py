"""How clients train. Settings, stored runs and tasks all take their fields from here."""

import math
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from clients.protocol.base_models import Instruction

Augmentation = Literal["crop", "flip"]


class OptimizerSettings(Instruction):
    """How a client takes the steps of one task. The optimizer starts afresh with each task."""

    rate: float = 0.05
    batch_size: int = 32
    epochs: float = 1
    optimizer: Literal["sgd", "adamw"] = "sgd"
    momentum: float = Field(default=0, ge=0, lt=1)
    """Only SGD has momentum."""
    weight_decay: float = Field(default=0, ge=0)
    clip: float | None = Field(default=None, gt=0)
    """The largest norm of a step's gradient."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The type of a step's convolutions and matrix products. The weights keep their own type."""


class RoundSchedule(Instruction):
    """What changes from round to round: the learning rate, and which clients take part."""

    rate_decay: float = Field(default=1, gt=0, le=1)
    """The rate's factor per round."""
    schedule: Literal["constant", "cosine"] = "constant"
    clients_per_round: int | None = Field(default=None, ge=1)
    """How many retained clients to sample. Forgetting clients always take part in unlearning."""


class Recipe(OptimizerSettings, RoundSchedule):
    """How retained clients train over the rounds of a phase."""

    augment: tuple[Augmentation, ...] = ()
    horizon: int | None = Field(default=None, ge=1)
    """The rounds in which a cosine falls to zero."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.schedule == "cosine" and self.horizon is None:
            raise ValueError("a cosine schedule needs a horizon")
        if self.momentum and self.optimizer != "sgd":
            raise ValueError(f"momentum is for sgd, and the optimizer is {self.optimizer}")
        return self

    def changed(self, **changes: Any) -> "Recipe":
        """Return a copy with some fields replaced. The new values are not validated."""
        return self.model_copy(update=changes)

    def in_round(self, number: int) -> "Recipe":
        """Return the recipe for one round, counted from 1, with its rate from the schedule."""
        passed = max(number - 1, 0)
        rate = self.rate * self.rate_decay**passed
        if self.schedule == "cosine" and self.horizon:
            rate *= (1 + math.cos(math.pi * min(passed, self.horizon - 1) / self.horizon)) / 2
        return self.changed(rate=rate, rate_decay=1, schedule="constant", horizon=None)

    def after(self, trained: int, rounds: int) -> "Recipe":
        """Return the recipe for `rounds` more rounds that follow `trained` rounds of training.

        Decay goes on. A cosine has ended at zero, where nothing could be repaired, so the new phase
        gets a cosine of its own.
        """
        horizon = rounds if self.schedule == "cosine" else None
        return self.changed(rate=self.rate * self.rate_decay**trained, horizon=horizon)
