"""Negative preference optimisation (Zhang et al., 2024)."""

from pydantic import PositiveFloat

from clients.protocol.instructions import REFERENCE
from strategies.core.forget_and_retain import ForgetAndRetain, ForgetAndRetainOptions
from strategies.core.updates import Weights


class NpoOptions(ForgetAndRetainOptions):
    """The settings of `npo`."""

    beta: PositiveFloat = 0.1


class Npo(ForgetAndRetain):
    """Make the text to forget less likely than the original model finds it, with a bounded loss."""

    options_type = NpoOptions
    objective = "clients.local.objectives.language:NpoLoss"

    def named_references(self) -> dict[str, Weights]:
        return {REFERENCE: self.original}
