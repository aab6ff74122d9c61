"""FedBU (Alam et al., 2024)."""

from clients.protocol.instructions import Task
from strategies.core.base import UnlearningStrategy
from strategies.core.options import FedBuOptions


class FedBu(UnlearningStrategy):
    """F unlearns its poisoned samples while it rehearses the rest. The server averages everyone."""

    options_type = FedBuOptions
    options: FedBuOptions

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
