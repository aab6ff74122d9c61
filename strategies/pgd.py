"""Projected gradient ascent (Halimi et al., 2022)."""

from typing import Literal

import numpy as np
from pydantic import Field

from clients.protocol.instructions import REFERENCE
from clients.protocol.problems import CLASSIFICATION
from strategies.core.assignment import Assignment
from strategies.core.base import UnlearningStrategy
from strategies.core.options import Options, Search
from strategies.core.updates import RoundUpdates, Vector, Weights

_CENTRE, _LOCAL = "centre", "local:"
_AUTHORS = "clients.local.objectives.pgd:AscentToDistance"


class PgdOptions(Options):
    """The settings of `pgd`: the ascent, the ball that bounds it, and when it stops."""

    rate: float = Field(default=0.01, gt=0)
    epochs: int = Field(default=5, ge=1)
    clip: float = Field(default=5.0, gt=0)
    radius_scale: float = Field(default=0.04, gt=0)
    """The ball's radius, as a share of the source's δ."""
    stop_accuracy: float = Field(default=0.12, ge=0, le=1)
    validation_share: float = Field(default=0.3, gt=0, lt=1)
    procedure: Literal["validation", "authors"] = "validation"
    """With "authors", `stop_distance` ends the ascent, and the three settings above are unused."""
    stop_distance: float = Field(default=2.2, gt=0)
    """The squared distance from the leaving client's local model at which the ascent stops."""


class Pgd(UnlearningStrategy):
    """Round 1 gathers the clients' local models.

    In round 2, each forgetting client ascends its loss within a ball around the retained clients'
    mean.
    """

    options_type = PgdOptions
    options: PgdOptions
    tasks = (CLASSIFICATION,)
    search = Search("radius-scale", (0.02, 0.04, 0.06, 1))

    def rounds(self, planned: int) -> int:
        return 2

    def assignments(self) -> list[Assignment]:
        if _CENTRE not in self.memory:
            return [Assignment(self.task("keep")), Assignment(self.task("forget"))]
        centre = self.layout.minus(self.current, self.memory[_CENTRE])
        return [
            self._ascent(key.removeprefix(_LOCAL), self.layout.minus(self.current, update), centre)
            for key, update in sorted(self.memory.items())
            if key != _CENTRE
        ]

    def _ascent(self, client: str, own: Weights, centre: Weights) -> Assignment:
        options = self.options
        usual = options.model_dump(include={"rate", "epochs"})
        if options.procedure == "authors":
            stop = {"stop_distance": options.stop_distance}
            task = self.task(
                "forget", _AUTHORS, options=stop, momentum=0.9, clip=options.clip, **usual
            )
            return Assignment(task, centre, {"centre": centre, "own": own}, [client])
        ascent = {"clip", "radius_scale", "stop_accuracy", "validation_share"}
        limits = options.model_dump(include=ascent, by_alias=False)
        task = self.task("forget", "bounded-ascent", options=limits, **usual)
        return Assignment(task, own, {REFERENCE: centre}, [client])

    def step(self, updates: RoundUpdates) -> Vector:
        forgetting = updates.forgetting
        if _CENTRE in self.memory:
            self.memory = {}
            return forgetting.mean()
        self.memory = {_LOCAL + c: u for c, u in zip(forgetting.clients, forgetting, strict=True)}
        self.memory[_CENTRE] = updates.retained.weighted_mean()
        return np.zeros_like(self.memory[_CENTRE])
