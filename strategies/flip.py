"""Label flipping."""

from clients.instructions import Task
from strategies.base import UnlearningStrategy
from strategies.options import FlipOptions


class Flip(UnlearningStrategy):
    """F trains on random labels, and the server averages everyone."""

    options_type = FlipOptions
    options: FlipOptions

    def forget_task(self) -> Task:
        return self.task("forget", "random-labels", rate=self.options.rate)
