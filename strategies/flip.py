"""Label flipping."""

from clients.protocol.instructions import Task
from strategies.core.base import UnlearningStrategy
from strategies.core.options import FlipOptions


class Flip(UnlearningStrategy):
    """F trains on random labels, and the server averages everyone."""

    options_type = FlipOptions
    options: FlipOptions

    def forget_task(self) -> Task:
        return self.task("forget", "random-labels", rate=self.options.rate)
