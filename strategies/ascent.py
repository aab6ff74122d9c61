"""Unconstrained gradient ascent."""

from pydantic import Field

from clients.protocol.instructions import Task
from strategies.core.base import UnlearningStrategy
from strategies.core.options import Options, Search


class AscentOptions(Options):
    """The settings of `ascent`: the learning rate of the forgetting clients."""

    rate: float = Field(default=0.0004, gt=0)


class Ascent(UnlearningStrategy):
    """The forgetting clients ascend their cross-entropy, and the server averages everyone.

    The loss has no bound, so the method may diverge.
    """

    options_type = AscentOptions
    options: AscentOptions
    search = Search("rate", (0.0001, 0.0002, 0.0004, 0.0006))

    def forget_task(self) -> Task:
        return self.task("forget", "ascent", rate=self.options.rate)
