"""FedOSD (Pan et al., AAAI 2025)."""

from clients.instructions import Task
from strategies.base import UnlearningStrategy
from strategies.geometry import remove_span, with_norm_of
from strategies.options import FedOsdOptions
from strategies.updates import RoundUpdates, Vector


class FedOsd(UnlearningStrategy):
    """Forget along the direction orthogonal to every retained update."""

    options_type = FedOsdOptions
    options: FedOsdOptions
    guarded_recovery = True

    def forget_task(self) -> Task:
        return self.task("forget", "unlearning-cross-entropy", rate=self.options.rate)

    def step(self, updates: RoundUpdates) -> Vector:
        forget = updates.forgetting.mean()
        return with_norm_of(forget, remove_span(forget, updates.retained))
