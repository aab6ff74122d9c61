"""How clients train. Settings, stored runs and tasks all take their fields from here."""

import math
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from clients.protocol.base_models import Instruction

Augmentation = Literal["crop", "flip"]
SPECTRAL = "spectral"
"""The server step of `fast-retrain`."""
SHORTEST_TAPER, TAPERED_ROUNDS = 0.4, 64
"""That step shrinks toward zero over the last 40% of a short run, and all through a long one."""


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
    proximal: float = Field(default=0, ge=0)
    """FedProx's μ (Li et al., 2020). The loss gains μ/2 · ‖θ − θ_start‖²."""

    def decay_over(self, steps: int) -> float:
        """The share of a weight that weight decay takes in this many steps, if no loss moves it."""
        if not self.weight_decay:
            return 0
        if self.optimizer == "adamw":
            kept = np.float64(1 - self.rate * self.weight_decay) ** steps
        else:
            # One step of SGD on (velocity, weight, the weight at the start).
            velocity = np.array([self.momentum, self.weight_decay + self.proximal, -self.proximal])
            step = np.array([velocity, [0, 1, 0] - self.rate * velocity, [0, 0, 1]])
            kept = (np.linalg.matrix_power(step, steps) @ [0, 1, 1])[1]
        return 1 - float(np.clip(kept, 1e-6, 1))


class ServerSettings(Instruction):
    """How the server turns the mean of the clients' updates into its step."""

    server: Literal["fedavg", "fedavgm", "fedadam", "spectral"] = "fedavg"
    server_rate: float | None = Field(default=None, gt=0)
    """By default 0.01 for FedAdam, and else 1."""
    server_momentum: float = Field(default=0.9, ge=0, lt=1)
    """FedAvgM's momentum, or FedAdam's β₁. The spectral step's follows from its rounds."""
    server_tau: float = Field(default=1e-3, gt=0)
    """FedAdam's τ, which is added to the root of the second moment."""


class RoundSchedule(Instruction):
    """What changes from round to round: the learning rate, and which clients take part."""

    rate_decay: float = Field(default=1, gt=0, le=1)
    """The rate's factor per round."""
    schedule: Literal["constant", "cosine"] = "constant"
    clients_per_round: int | None = Field(default=None, ge=1)
    """How many retained clients to sample. Forgetting clients always take part in unlearning."""


class Recipe(OptimizerSettings, ServerSettings, RoundSchedule):
    """How retained clients train over the rounds of a phase."""

    augment: tuple[Augmentation, ...] = ()
    horizon: int | None = Field(default=None, ge=1)
    """The rounds in which a cosine, or the spectral step, falls to zero."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.schedule == "cosine" and self.horizon is None:
            raise ValueError("a cosine schedule needs a horizon")
        if self.momentum and self.optimizer != "sgd":
            raise ValueError(f"momentum is for sgd, and the optimizer is {self.optimizer}")
        if self.server_rate and self.server == "fedavg":
            raise ValueError("server-rate is not for the server fedavg")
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
        fixed = self.changed(rate=rate, rate_decay=1, schedule="constant", horizon=None)
        if self.server != SPECTRAL or not self.horizon:
            return fixed
        left = max(self.horizon - passed, 1) / self.horizon
        taper = min(max(self.horizon / TAPERED_ROUNDS, SHORTEST_TAPER), 1)
        return fixed.changed(
            server_rate=(self.server_rate or 1) * min(left / taper, 1),
            server_momentum=max(1 - 1.6 / math.sqrt(self.horizon), 0),
        )

    def lasting(self, rounds: int) -> "Recipe":
        """Return the recipe whose cosine or spectral step, if it has one, ends after `rounds`."""
        ends = self.schedule == "cosine" or self.server == SPECTRAL
        return self.changed(horizon=max(rounds, 1) if ends else None)

    def after(self, trained: int, rounds: int) -> "Recipe":
        """Return the recipe for `rounds` more rounds that follow `trained` rounds of training.

        Decay goes on. A cosine has ended at zero, where nothing could be repaired, so the new phase
        gets a cosine of its own.
        """
        return self.changed(rate=self.rate * self.rate_decay**trained).lasting(rounds)
