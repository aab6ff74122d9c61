"""Turn a round's mean update into the server's step, as Flower's FedAvgM and FedAdam do.

FedAvgM is from Hsu et al. (2019), and FedAdam from Reddi et al. (2021). Both are linear in their
first moment. So one first moment per contributor tells whose each step is.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from clients.protocol.recipe import ServerSettings
from strategies.core.updates import Vector

BETA_2 = 0.99
_FIRST, _SECOND, _STEPS, _OWN = "first", "second", "steps", "first:"


@dataclass(frozen=True)
class ServerOptimizer:
    """One of the two optimizers, working on a state that the strategy keeps and checkpoints."""

    settings: ServerSettings
    state: dict[str, Vector]

    @property
    def _is_adam(self) -> bool:
        return self.settings.server == "fedadam"

    @property
    def _rate(self) -> float:
        rate = self.settings.server_rate or (0.01 if self._is_adam else 1)
        if not self._is_adam:
            return rate
        count = int(self.state[_STEPS]) + 1  # Flower's bias correction counts from 2.
        return rate * math.sqrt(1 - BETA_2**count) / (1 - self.settings.server_momentum**count)

    def _accumulate(self, key: str, update: Vector) -> Vector:
        momentum = self.settings.server_momentum
        weight = 1 - momentum if self._is_adam else 1
        self.state[key] = momentum * self.state.get(key, 0) + weight * update
        return self.state[key]

    def _scaled(self, moment: Vector) -> Vector:
        if not self._is_adam:
            return self._rate * moment
        return self._rate * moment / (np.sqrt(self.state[_SECOND]) + self.settings.server_tau)

    def step(self, update: Vector) -> Vector:
        """Take in the round's mean update, and return the vector g of θ ← θ − g."""
        if (_SECOND in self.state) != self._is_adam:  # The recipe has changed its optimizer.
            self.state.clear()
        if self._is_adam:
            self.state[_STEPS] = np.array(self.state.get(_STEPS, 0) + 1)
            self.state[_SECOND] = BETA_2 * self.state.get(_SECOND, 0) + (1 - BETA_2) * update**2
        return self._scaled(self._accumulate(_FIRST, update))

    def split_step(self, parts: Mapping[str, Vector]) -> dict[str, Vector]:
        """Given each contributor's part of the last mean update, return its part of the step."""
        steps = {n: self._scaled(self._accumulate(_OWN + n, part)) for n, part in parts.items()}
        if not self._is_adam:
            return steps
        # Where the updates nearly cancel, Adam divides each by almost nothing. Yet leaving one out
        # would change the step by about the rate at most, so no part is taken to be larger.
        steps = {name: step.clip(-self._rate, self._rate) for name, step in steps.items()}
        rest = self._scaled(self.state[_FIRST]) - sum(steps.values())
        size = np.asarray(sum(map(np.abs, steps.values())))
        gain = np.divide(rest, size, out=np.zeros_like(rest), where=size > 0)
        return {name: step + gain * np.abs(step) for name, step in steps.items()}
