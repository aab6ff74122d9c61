"""Training anew without the data to forget, in a part of the training's work."""

import math
from collections.abc import Collection
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from flwr.common import EvaluateIns, Parameters, Scalar, ndarrays_to_parameters
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy

from clients.protocol.instructions import Task
from clients.protocol.recipe import SPECTRAL, Recipe
from strategies.core.errors import DivergedError
from strategies.core.options import Options
from strategies.core.spectral import SpectralStep
from strategies.retrain import Retrain

STAGES = ((0.16, 1 / 4), (0.14, 1), (0.2, 1))
"""Each stage's share of the training's work, and its rounds' length beside the training's."""
UNSCORED_STAGES = 2
"""How many stages run if the retained sites give no held-out score."""
FEWEST_ROUNDS = 3
"""A shorter stage could not reach the goal, so its work goes to the next."""
SETTLING_ROUNDS = 8
"""After a stage of this many rounds, the model has settled, and later steps are kept short."""


class FastRetrainOptions(Options):
    """The settings of `fast-retrain`."""

    variant_only = True
    server_only: bool = False
    """Leave the clients' recipe as it was, so that only the server's step differs."""


class Stage(NamedTuple):
    """Some rounds with one recipe. Without a recipe, they replay the training from its start."""

    rounds: int
    recipe: Recipe | None


class FastRetrain(Retrain):
    """Train on the retained data from the first weights, with the spectral server step.

    Each stage goes on from the one before, until the held-out error is back. Nothing else about the
    old model is read, so it decides only how many stages run.
    """

    averages_only = False
    keeps_sums = False
    options_type = FastRetrainOptions
    options: FastRetrainOptions

    def stages(self, kept: Collection[int]) -> list[Stage]:
        """Plan the stages, for clients that keep these numbers of samples."""

        @cache
        def work(epochs: float, batch_size: int) -> float:
            task = Task(epochs=epochs, batch_size=batch_size)
            return sum(map(task.samples_on, kept)) or epochs

        recipes = [self.trained_recipe(number + 1) for number in range(self.training.rounds)]
        whole = sum(work(recipe.epochs, recipe.batch_size) for recipe in recipes)
        stages, unspent = list[Stage](), 0.0
        for share, length in STAGES if recipes else ():
            recipe = self._shortened(recipes[-1], length)
            paid = min(whole / work(recipe.epochs, recipe.batch_size), len(recipes) / length)
            unspent += share
            if (rounds := math.floor(unspent * paid + 1e-9)) >= FEWEST_ROUNDS:
                stages.append(Stage(rounds, recipe.lasting(rounds)))
                unspent = 0
        return [*stages, Stage(len(recipes), None)]

    def _shortened(self, recipe: Recipe, length: float) -> Recipe:
        """The same samples go further in more and shorter rounds, unless each restarts AdamW."""
        server_rate = recipe.server_rate if recipe.server != "fedadam" else None
        recipe = recipe.changed(server=SPECTRAL, server_rate=server_rate)
        recipe = recipe.changed(schedule="constant", rate_decay=1)
        if self.options.server_only or recipe.optimizer != "sgd":
            return recipe
        # Momentum at both ends is unstable, so a higher rate stands in for the clients' own. It is
        # halved, since the step lengthens the noise of a short round too.
        rate = recipe.rate / 2 / (1 - recipe.momentum) ** 0.75
        return recipe.changed(epochs=length * recipe.epochs, momentum=0, rate=rate)

    @cached_property
    def _plan(self) -> list[Stage]:
        return self.stages(self.memory["kept"].tolist())

    @property
    def _errors(self) -> list[float]:
        """The held-out error after each finished stage, or NaN."""
        return self.memory.get("errors", np.zeros(0)).tolist()

    @property
    def _played(self) -> int:
        """How many rounds of the present stage are over."""
        return int(self.memory.get("played", 0))

    @property
    def _stage(self) -> Stage:
        return self._plan[min(len(self._errors), len(self._plan) - 1)]

    def rounds(self, planned: int) -> int:
        if not self.memory:  # The most that any sites could need.
            shares = 1 + sum(share / length for share, length in STAGES)
            return math.ceil(shares * self.training.rounds)
        begun = len(self._errors) + (not self.is_finished())
        return sum(stage.rounds for stage in self._plan[:begun])

    def replayed_round(self) -> int:
        return self.training.rounds if self._stage.recipe else self._played + 1

    def round_recipe(self) -> Recipe:
        recipe = self._stage.recipe
        return recipe.in_round(self._played + 1) if recipe else super().round_recipe()

    def wants_score(self) -> bool:
        return self._played >= self._stage.rounds

    def take_score(self, error: float | None) -> None:
        if self._played >= SETTLING_ROUNDS:
            SpectralStep(self.server_state).refine()
        errors = [*self._errors, math.nan if error is None else error]
        self.memory |= {"errors": np.array(errors), "played": np.array(0)}

    def is_finished(self) -> bool:
        if not (errors := self._errors):
            return False
        goal, fast = self.training.goal, len(self._plan) - 1
        if len(errors) > fast:
            return True
        if goal is None or math.isnan(errors[-1]):
            return len(errors) >= min(UNSCORED_STAGES, fast)
        # Short of the goal, the model may still be the best that the remaining data allows.
        is_flat = len(errors) > 1 and errors[-1] > errors[-2] - goal.margin
        is_last = is_flat or len(errors) == fast
        return errors[-1] <= goal.error + goal.margin + (goal.allowance if is_last else 0)

    def replayed_training(self) -> bool:
        return len(self._errors) == len(self._plan)

    def receipt_account(self) -> list[str]:
        stages, rounds = len(self._errors), self.rounds(0)
        if self.replayed_training():
            cause = "No faster stage brought the utility back" if stages > 1 else "It was short"
            return [f"The training was replayed in full. {cause}."]
        way = f"The model was trained anew, in {rounds} rounds. It stopped after stage {stages}"
        if self.training.goal is None or math.isnan(self._errors[-1]):
            return [f"{way}, as it does when the retained sites give no held-out score."]
        return [f"{way}. The old model served only to say when to stop, by its held-out score."]

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> Any:
        if "kept" not in self.memory:
            members = self._roster.members(client_manager).values()
            self.memory["kept"] = np.array([member.profile.count("keep") for member in members])
        if self.wants_score():  # Flower's own server may never evaluate.
            self.take_score(None)
        if not (self._stage.recipe or self._played or self.is_finished()):
            parameters = self.initialize_parameters(client_manager)
            self.server_state.clear()
        return super().configure_fit(server_round, parameters, client_manager)

    def aggregate_fit(self, *round_: Any, **named: Any) -> tuple[Parameters | None, dict]:
        try:
            outcome = super().aggregate_fit(*round_, **named)
        except DivergedError:
            if not self._stage.recipe:
                raise
            SpectralStep(self.server_state).back_off()
            outcome = ndarrays_to_parameters(self.training.initial), {"restarted": 1}
        self.memory["played"] = np.array(self._played + 1)
        return outcome

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        asked = super().configure_evaluate(server_round, parameters, client_manager)
        return asked if self.wants_score() else []

    def aggregate_evaluate(
        self, *round_: Any, **named: Any
    ) -> tuple[float | None, dict[str, Scalar]]:
        error, metrics = super().aggregate_evaluate(*round_, **named)
        if self.wants_score():
            self.take_score(error)
        return error, metrics
