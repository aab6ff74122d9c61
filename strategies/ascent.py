"""Unconstrained gradient ascent."""

from clients.protocol.instructions import Task
from strategies.core.base import UnlearningStrategy
from strategies.core.options import AscentOptions


class Ascent(UnlearningStrategy):
    """F ascends its cross-entropy, and the server averages everyone. It may diverge."""

    options_type = AscentOptions
    options: AscentOptions

    def forget_task(self) -> Task:
        return self.task("forget", "ascent", rate=self.options.rate)
