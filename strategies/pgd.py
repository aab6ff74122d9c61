"""Projected gradient ascent (Halimi et al., 2022)."""

import numpy as np

from strategies.core.base import Assignment, UnlearningStrategy
from strategies.core.options import PgdOptions
from strategies.core.updates import RoundUpdates, Vector

_CENTRE, _LOCAL = "centre", "local:"


class Pgd(UnlearningStrategy):
    """Round 1 gathers local models. In round 2, F ascends within a ball around R's mean."""

    options_type = PgdOptions
    options: PgdOptions

    def rounds(self, planned: int) -> int:
        return 2

    def assignments(self) -> list[Assignment]:
        if _CENTRE not in self.memory:
            return [Assignment(self.task("keep")), Assignment(self.task("forget"))]
        ascent = self.options.model_dump(exclude={"rate", "epochs"}, by_alias=False)
        rate, epochs = self.options.rate, self.options.epochs
        task = self.task("forget", "bounded-ascent", options=ascent, rate=rate, epochs=epochs)
        centre = self.layout.minus(self.current, self.memory[_CENTRE])
        return [
            Assignment(task, self.layout.minus(self.current, update), centre, [key[len(_LOCAL) :]])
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
