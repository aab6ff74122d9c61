"""FedOSD (Pan et al., AAAI 2025)."""

from pydantic import Field

from clients.protocol.instructions import Task
from clients.protocol.problems import CLASSIFICATION, LANGUAGE
from strategies.core.base import UnlearningStrategy
from strategies.core.geometry import remove_span, with_norm_of
from strategies.core.options import Options, Search
from strategies.core.updates import RoundUpdates, Vector


class FedOsdOptions(Options):
    """The settings of `fedosd`: the learning rate of the forgetting clients."""

    rate: float = Field(default=0.001, gt=0)


class FedOsd(UnlearningStrategy):
    """Forget along the direction orthogonal to every retained update."""

    options_type = FedOsdOptions
    options: FedOsdOptions
    tasks = (CLASSIFICATION, LANGUAGE)
    search = Search("rate", (0.0006, 0.001, 0.002, 0.005))
    guarded_recovery = True

    def forget_task(self) -> Task:
        return self.task("forget", "unlearning-cross-entropy", rate=self.options.rate)

    def step(self, updates: RoundUpdates) -> Vector:
        forget = updates.forgetting.mean()
        return with_norm_of(forget, remove_span(forget, updates.retained))
