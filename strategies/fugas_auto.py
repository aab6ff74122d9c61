"""Forgetting with nothing to tune: rewind what only the leaving data used, then train on."""

import numpy as np

from strategies.core.assignment import Assignment
from strategies.core.base import UnlearningStrategy
from strategies.core.rewinding import input_surveys, rewinding_step, skipped_layers
from strategies.core.updates import RoundUpdates, Vector

ROUNDS = 13
EASING_ROUNDS = 7


class FugasAuto(UnlearningStrategy):
    """Round 1 rewinds each layer along the inputs that the data to forget gives it.

    The other rounds are FedAvg on the retained data, with shrinking steps at the end.
    """

    def rounds(self, planned: int) -> int:
        return ROUNDS

    def assignments(self) -> list[Assignment]:
        return input_surveys(self) if self.round == 1 else [Assignment(self.task("keep"))]

    def step(self, updates: RoundUpdates) -> Vector:
        if self.round == 1:
            return rewinding_step(self, updates.answers)
        # Shrinking steps average out the swing from round to round, which is wide on skewed data.
        ease = np.clip(ROUNDS + 1 - self.round, 1, EASING_ROUNDS) / EASING_ROUNDS
        return updates.retained.combine(ease * updates.retained.shares)

    def receipt_account(self) -> list[str]:
        return skipped_layers(self)
