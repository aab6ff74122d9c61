"""SimNPO (Fan et al., 2024)."""

from pydantic import PositiveFloat

from strategies.core.forget_and_retain import ForgetAndRetain, ForgetAndRetainOptions


class SimNpoOptions(ForgetAndRetainOptions):
    """The settings of `simnpo`."""

    gamma: PositiveFloat = 0.125
    beta: PositiveFloat = 4.5
    delta: float = 0


class SimNpo(ForgetAndRetain):
    """NPO on the loss per token, which needs no reference model."""

    options_type = SimNpoOptions
    objective = "clients.local.objectives.language:SimNpoLoss"
