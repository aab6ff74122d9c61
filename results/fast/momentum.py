"""The baseline with momentum alone."""

from pydantic import Field

from clients.protocol.recipe import Recipe
from strategies.retrain import Retrain, RetrainOptions


class MomentumOptions(RetrainOptions):
    """The settings of `Momentum`."""

    beta: float = Field(default=0.9, ge=0, lt=1)


class Momentum(Retrain):
    """A Retrain that is cut short, and whose server steps as FedAvgM."""

    options_type = MomentumOptions

    def round_recipe(self) -> Recipe:
        recipe = super().round_recipe()
        return recipe.changed(server="fedavgm", server_rate=1, server_momentum=self.options.beta)
