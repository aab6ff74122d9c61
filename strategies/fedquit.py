"""FedQUIT (Mora et al.)."""

from pydantic import PositiveFloat, PositiveInt

from clients.protocol.problems import CLASSIFICATION, LANGUAGE
from strategies.core.assignment import Assignment
from strategies.core.one_shot import OneShot, OneShotOptions
from strategies.core.options import Search
from strategies.core.updates import RoundUpdates, Vector

_LOSS = "clients.local.objectives.simple:QuasiCompetentTeacher"


class FedQuitOptions(OneShotOptions):
    """The settings of `fedquit`: how the forgetting clients learn from the teacher."""

    rate: PositiveFloat = 3e-4
    """The learning rate of Adam."""
    epochs: PositiveInt = 1


class FedQuit(OneShot):
    """The forgetting clients learn from a teacher that has lost the true label.

    The mean of their models becomes the global one.
    """

    options_type = FedQuitOptions
    options: FedQuitOptions
    tasks = (CLASSIFICATION, LANGUAGE)
    search = Search("rate", (1e-5, 3e-5, 1e-4, 3e-4))

    def first_assignments(self) -> list[Assignment]:
        adam = self.options.model_dump(include={"rate", "epochs"}) | {"optimizer": "adamw"}
        return [Assignment(self.task("forget", _LOSS, **adam))]

    def first_step(self, updates: RoundUpdates) -> Vector:
        return updates.forgetting.weighted_mean()
