"""Unconstrained gradient ascent."""

from pydantic import Field

from clients.protocol.instructions import Task
from strategies.core.base import UnlearningStrategy
from strategies.core.options import Options, Search


class AscentOptions(Options):
    rate: float = Field(default=0.0004, gt=0)


class Ascent(UnlearningStrategy):
    """F ascends its cross-entropy, and the server averages everyone. It may diverge."""

    options_type = AscentOptions
    options: AscentOptions
    search = Search("rate", (0.0001, 0.0002, 0.0004, 0.0006))

    def forget_task(self) -> Task:
        return self.task("forget", "ascent", rate=self.options.rate)
