"""Methods that act once, and count on ordinary training to mend the damage."""

from typing import ClassVar

from pydantic import NonNegativeInt

from strategies.core.assignment import Assignment
from strategies.core.base import UnlearningStrategy
from strategies.core.options import Options
from strategies.core.updates import RoundUpdates, Vector


class OneShotOptions(Options):
    """The setting that all one-shot methods share."""

    repair: NonNegativeInt = 0
    """Rounds of FedAvg on the retained data that follow within the method, ahead of recovery."""


class OneShot(UnlearningStrategy):
    """A method whose first round is its own, and whose others are FedAvg on the retained data."""

    options_type: ClassVar[type[Options]] = OneShotOptions

    def first_assignments(self) -> list[Assignment]:
        """Return the tasks of round 1."""
        raise NotImplementedError

    def first_step(self, updates: RoundUpdates) -> Vector:
        """Return the step g of round 1, which the server subtracts from the weights."""
        raise NotImplementedError

    def rounds(self, planned: int) -> int:
        return 1 + self.options.repair

    def assignments(self) -> list[Assignment]:
        return self.first_assignments() if self.round == 1 else super().assignments()

    def step(self, updates: RoundUpdates) -> Vector:
        return self.first_step(updates) if self.round == 1 else super().step(updates)
