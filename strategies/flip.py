"""Label flipping."""

from pydantic import Field

from clients.protocol.instructions import Task
from clients.protocol.problems import CLASSIFICATION, LANGUAGE
from strategies.core.base import UnlearningStrategy
from strategies.core.options import Options, Search


class FlipOptions(Options):
    """The settings of `flip`: the learning rate of the forgetting clients."""

    rate: float = Field(default=0.15, gt=0)


class Flip(UnlearningStrategy):
    """The forgetting clients train on random labels, and the server averages everyone."""

    options_type = FlipOptions
    options: FlipOptions
    tasks = (CLASSIFICATION, LANGUAGE)
    search = Search("rate", (0.006, 0.02, 0.05, 0.15))

    def forget_task(self) -> Task:
        return self.task("forget", "random-labels", rate=self.options.rate)
