"""Training anew, without the data to forget."""

from typing import ClassVar

from flwr.common import Parameters, ndarrays_to_parameters
from flwr.server.client_manager import ClientManager
from pydantic import Field

from clients.protocol.recipe import Recipe
from strategies.core.fedavg import Continue
from strategies.core.options import Options
from strategies.core.plan import Training


class RetrainOptions(Options):
    """The settings of `Retrain`."""

    variant_only = True
    rounds: int | None = Field(default=None, ge=1)
    """Cuts it to a budget, into which the training's schedule is squeezed."""


class Retrain(Continue):
    """FedAvg on the retained data, from the initial weights, with the recipes as they were."""

    options_type: ClassVar[type[Options]] = RetrainOptions
    starts_over = True
    repairs_itself = True

    @property
    def training(self) -> Training:
        """The training to redo."""
        if self.plan.training is None:
            raise ValueError(f"{type(self).__name__} starts over, so it needs Plan.training")
        return self.plan.training

    def rounds(self, planned: int) -> int:
        return self.options.rounds or self.training.rounds

    def replayed_round(self) -> int:
        trained = self.training.rounds
        return 1 + (self.round - 1) * trained // (self.rounds(trained) or 1)

    def trained_recipe(self, number: int) -> Recipe:
        """The recipe that was in force in a round of the training."""
        begun = [first for first in self.training.recipes if first <= number]
        return self.training.recipes[max(begun)] if begun else self.plan.recipe

    def round_recipe(self) -> Recipe:
        return self.trained_recipe(self.replayed_round()).in_round(self.replayed_round())

    def replayed_training(self) -> bool:
        return self.rounds(0) == self.training.rounds

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return ndarrays_to_parameters(self.training.initial)
