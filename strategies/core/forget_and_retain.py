"""What GradDiff, NPO and SimNPO share: a term on the data to forget, plus the retained loss."""

from typing import ClassVar

from pydantic import PositiveFloat

from clients.protocol.instructions import Task
from clients.protocol.problems import LANGUAGE
from strategies.core.base import UnlearningStrategy
from strategies.core.options import Options, Search
from strategies.core.updates import RoundUpdates, Vector


class ForgetAndRetainOptions(Options):
    """The settings that these methods share."""

    rate: PositiveFloat = 0.001
    """The forgetting clients' learning rate, with the training's own optimizer."""
    gamma: PositiveFloat = 1


class ForgetAndRetain(UnlearningStrategy):
    """The forgetting clients minimise `objective`, and the retained clients train as usual.

    The sources add the two losses, so the server adds the two mean updates. It applies their
    weight γ too, since AdamW would cancel a factor on a client's whole loss.
    """

    objective: ClassVar[str]
    options: ForgetAndRetainOptions
    search = Search("rate", (0.0001, 0.0003, 0.001, 0.003))
    tasks = (LANGUAGE,)

    def forget_task(self) -> Task:
        recipe = self.round_recipe().model_dump(include={"optimizer", "momentum", "clip"})
        terms = self.options.model_dump(exclude={"rate", "gamma"})
        return self.task("forget", self.objective, options=terms, rate=self.options.rate, **recipe)

    def step(self, updates: RoundUpdates) -> Vector:
        forgetting = self.options.gamma * updates.forgetting.weighted_mean()
        return forgetting + updates.retained.weighted_mean()
