"""Projected gradient ascent (Halimi et al., 2022)."""

import numpy as np
from pydantic import Field

from clients.protocol.instructions import REFERENCE
from strategies.core.assignment import Assignment
from strategies.core.base import UnlearningStrategy
from strategies.core.options import Options, Search
from strategies.core.updates import RoundUpdates, Vector

_CENTRE, _LOCAL = "centre", "local:"


class PgdOptions(Options):
    rate: float = Field(default=0.01, gt=0)
    epochs: int = Field(default=5, ge=1)
    clip: float = Field(default=5.0, gt=0)
    radius_scale: float = Field(default=0.04, gt=0)
    stop_accuracy: float = Field(default=0.12, ge=0, le=1)
    validation_share: float = Field(default=0.3, gt=0, lt=1)


class Pgd(UnlearningStrategy):
    """Round 1 gathers local models. In round 2, F ascends within a ball around R's mean."""

    options_type = PgdOptions
    options: PgdOptions
    search = Search("radius-scale", (0.02, 0.04, 0.06, 1))

    def rounds(self, planned: int) -> int:
        return 2

    def assignments(self) -> list[Assignment]:
        if _CENTRE not in self.memory:
            return [Assignment(self.task("keep")), Assignment(self.task("forget"))]
        ascent = self.options.model_dump(exclude={"rate", "epochs"}, by_alias=False)
        rate, epochs = self.options.rate, self.options.epochs
        task = self.task("forget", "bounded-ascent", options=ascent, rate=rate, epochs=epochs)
        centre = self.layout.minus(self.current, self.memory[_CENTRE])
        ball = {REFERENCE: centre}
        return [
            Assignment(task, self.layout.minus(self.current, update), ball, [key[len(_LOCAL) :]])
            for key, update in sorted(self.memory.items())
            if key != _CENTRE
        ]

    def step(self, updates: RoundUpdates) -> Vector:
        forgetting = updates.forgetting
        if _CENTRE in self.memory:
            self.memory = {}
            return forgetting.mean()
        self.memory = {_LOCAL + c: u for c, u in zip(forgetting.clients, forgetting, strict=True)}
        self.memory[_CENTRE] = updates.retained.weighted_mean()
        return np.zeros_like(self.memory[_CENTRE])
