"""NoT (Khalil et al., CVPR 2025)."""

from collections.abc import Mapping

from pydantic import NonNegativeInt, PositiveInt

from strategies.core.errors import RoundError
from strategies.core.fedavg import Continue
from strategies.core.options import Options, Search
from strategies.core.updates import Vector


class NotOptions(Options):
    """The settings of `not`: how much is negated, and how long the repair takes."""

    layers: PositiveInt = 1
    """How many layers to negate, from the first."""
    repair: NonNegativeInt | None = None
    """The rounds of FedAvg that follow. By default, as many as are planned for unlearning."""


class Not(Continue):
    """The server negates the first layer's weight, and FedAvg on the retained data repairs it."""

    options_type = NotOptions
    options: NotOptions
    search = Search("layers", (1, 2, 3, 4))

    def rounds(self, planned: int) -> int:
        return 1 + (planned if self.options.repair is None else self.options.repair)

    def edit_layers(self, layers: Mapping[str, Vector]) -> Mapping[str, Vector] | None:
        if self.round > 1:
            return None
        flagged = zip(layers.items(), self.layout.flags or [True] * len(layers), strict=True)
        weights = [(name, -array) for (name, array), flag in flagged if flag and array.ndim > 1]
        if not weights:
            raise RoundError("the model has no trainable weight matrix to negate")
        return dict(weights[: self.options.layers])
