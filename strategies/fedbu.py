"""FedBU (Alam et al., 2024)."""

from pydantic import Field

from clients.protocol.instructions import Task
from strategies.core.base import UnlearningStrategy
from strategies.core.options import Options, Search


class FedBuOptions(Options):
    """The settings of `fedbu`: its rate and steps, and the weights of the loss's three terms."""

    rate: float = Field(default=0.001, gt=0)
    steps: int = Field(default=6, ge=1)
    alpha: float = Field(default=1.0, ge=0)
    beta: float = Field(default=1.0, ge=0)
    gamma: float = Field(default=3.0, ge=0)
    halving_rounds: int = Field(default=10, ge=1)


class FedBu(UnlearningStrategy):
    """A forgetting client unlearns its poisoned samples while it rehearses the rest.

    The server averages everyone.
    """

    options_type = FedBuOptions
    options: FedBuOptions
    search = Search("rate", (5e-5, 0.0005, 0.001, 0.002))

    def forget_task(self) -> Task:
        options = self.options
        return self.task(
            "forget",
            "weighted-erasure",
            options=options.model_dump(include={"alpha", "beta", "gamma"}),
            rate=options.rate / 2 ** ((self.round - 1) // options.halving_rounds),
            steps=options.steps,
            reveal_poison=True,
        )
