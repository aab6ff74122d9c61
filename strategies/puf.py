"""PUF (Mora et al., "Federated Unlearning Made Practical")."""

from typing import Literal

from pydantic import PositiveFloat

from strategies.core.assignment import Assignment
from strategies.core.one_shot import OneShot, OneShotOptions
from strategies.core.options import Search
from strategies.core.updates import RoundUpdates, Vector


class PufOptions(OneShotOptions):
    """The settings of `puf`: the kind of unlearning round, and the negated update's scale η."""

    mode: Literal["special", "regular"] = "special"
    """Whether the forgetting clients have a round to themselves, or the others train too."""
    scale: PositiveFloat = 2
    """η in a special round."""
    regular_scale: PositiveFloat = 20
    """η in a regular round, where it multiplies the forgetting clients' share of all samples."""


class Puf(OneShot):
    """The forgetting clients train as usual, and the server applies their update backward."""

    options_type = PufOptions
    options: PufOptions
    search = Search("scale", (0.5, 1, 2, 4))

    def first_assignments(self) -> list[Assignment]:
        retained = [Assignment(self.task("keep"))] if self.options.mode == "regular" else []
        return [*retained, Assignment(self.task("forget"))]

    def first_step(self, updates: RoundUpdates) -> Vector:
        if self.options.mode == "special":
            return -self.options.scale * updates.forgetting.weighted_mean()
        weights = updates.everyone.shares
        weights[len(updates.retained) :] *= -self.options.regular_scale
        return updates.everyone.combine(weights)
