"""GDFA: Geometry-Driven Federated Unlearning with Directional Task Vector Alignment (CVPR 2026)."""

from collections.abc import Iterable

import numpy as np
from pydantic import Field

from clients.protocol.instructions import derive_seed
from strategies.core.assignment import Assignment
from strategies.core.base import UnlearningStrategy
from strategies.core.options import Options, Search
from strategies.core.updates import RoundUpdates, Vector

_DIRECTION = "direction"


def merge_aligned(task_vectors: Iterable[Vector]) -> Vector:
    """Average, per coordinate, the values that have the more frequent sign. A tie gives 0."""
    ups = downs = up_sum = down_sum = np.zeros(1, dtype=np.float32)
    for vector in task_vectors:
        ups, up_sum = ups + (vector > 0), up_sum + vector.clip(min=0)
        downs, down_sum = downs + (vector < 0), down_sum + vector.clip(max=0)
    return (up_sum * (ups > downs) + down_sum * (downs > ups)) / np.maximum(ups, downs).clip(min=1)


class GdfaOptions(Options):
    """The settings of `gdfa`: the perturbed copies, and the scale of their merged task vector."""

    scale: float = Field(default=1.5, gt=0)
    copies: int = Field(default=4, ge=2, multiple_of=2)
    rho: float = Field(default=0.5, ge=0)
    epochs: int = Field(default=1, ge=1)


class Gdfa(UnlearningStrategy):
    """Round 1 finds a direction along which to perturb copies of the model.

    Round 2 tunes each copy on the data to forget, and subtracts the change on which the copies
    agree.
    """

    options_type = GdfaOptions
    options: GdfaOptions
    search = Search("scale", (0.3, 1, 1.5, 3))

    def rounds(self, planned: int) -> int:
        return 2

    def _offset(self, copy: int) -> Vector:
        """ρ·z·d, where in each layer z is +1 for half of the copies and −1 for the rest."""
        sizes = [len(layer) for layer in self.layout.layers(self.current)]
        rng = np.random.default_rng(derive_seed(self.plan.seed, self.plan.phase, "gdfa"))
        halves = np.resize(np.array([1, -1], np.float32), self.options.copies)
        signs = np.array([rng.permutation(halves)[copy] for _ in sizes])
        return self.options.rho * np.repeat(signs, sizes) * self.memory[_DIRECTION]

    def assignments(self) -> list[Assignment]:
        if _DIRECTION not in self.memory:
            return [Assignment(self.task("keep")), Assignment(self.task("forget"))]
        task = self.task("forget", epochs=self.options.epochs * self.round_recipe().epochs)
        return [
            Assignment(task, start=self.layout.minus(self.current, -self._offset(copy)))
            for copy in range(self.options.copies)
        ]

    def step(self, updates: RoundUpdates) -> Vector:
        if _DIRECTION not in self.memory:
            self.memory[_DIRECTION] = updates.everyone.weighted_mean()
            return np.zeros_like(self.memory[_DIRECTION])
        per_copy = len(updates.forgetting) // self.options.copies
        # τ = tuned − copy = (θ − u) − (θ + offset)
        merged = merge_aligned(
            -update - self._offset(index // per_copy)
            for index, update in enumerate(updates.forgetting)
        )
        self.memory = {}
        return self.options.scale * merged
