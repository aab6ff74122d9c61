"""Take back what only the leaving clients added to the model, and repair it with momentum."""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
from pydantic import PositiveFloat

from clients.common.errors import quoted_list
from clients.protocol.recipe import Recipe
from strategies.core.base import UnlearningStrategy
from strategies.core.contributions import START, Contributions, obstacle
from strategies.core.errors import RoundError
from strategies.core.layout import Layout, flattened
from strategies.core.options import Options
from strategies.core.plan import Training
from strategies.core.repair import RepairRound, repair_lengths, repair_rounds
from strategies.core.unopposed import Unopposed, usual_ridge
from strategies.core.updates import RoundUpdates, Updates, Vector, single_threaded

LOSS_SLACK = 0.02
"""The retained clients' training loss is back once it is within this of what it was."""
LOSS_SURGE = 1
"""A round of repair whose mean loss has risen by more than this has diverged, and is dropped."""

# The keys of `memory`.
_PIECE, _VELOCITY, _END, _SURGE = "piece", "velocity", "end", "surge"
_LOSS, _UNDONE = "loss:", "undone:"


class FugasUndoOptions(Options):
    """The one setting of `fugas-undo`, for experiments."""

    ridge: PositiveFloat | None = None
    """By default 16, and less if the sites' sums mostly cancel. A lower one takes less back."""


class FugasUndo(UnlearningStrategy):
    """Round 1 begins the undoing. The rest train on R, with Nesterov's momentum at the server."""

    options_type = FugasUndoOptions
    options: FugasUndoOptions
    needs_forgetting_clients = False
    needs_records = ("sums",)
    repairs_itself = True

    @property
    def training(self) -> Training:
        """What is known of the training, which may be nothing."""
        return self.plan.training or Training([], 0, drawn=False)

    @cached_property
    def _lengths(self) -> list[int]:
        return repair_lengths(self.training.rounds)

    @property
    def _pieces(self) -> int:
        """The sum goes back bit by bit over half of the repair, so that no round is a shock."""
        return self._lengths[0] // 2

    @property
    def _repair(self) -> RepairRound:
        return [each for length in self._lengths for each in repair_rounds(length)][self.round - 2]

    def rounds(self, planned: int) -> int:
        return 1 + sum(self._lengths)

    def is_finished(self) -> bool:
        return _END in self.memory

    def round_recipe(self) -> Recipe:
        recipe = self.plan.recipe.changed(horizon=sum(self._lengths))
        if _SURGE in self.memory:
            recipe = recipe.changed(clip=min(recipe.clip or 1, 1))
        return recipe.in_round(self.round - 1)

    def edit_layers(self, layers: Mapping[str, Vector]) -> Mapping[str, Vector] | None:
        if self.round > 1:
            return None
        self.layout = self.layout if self.layout.flags else Layout((True,) * len(layers))
        request, profiles = self.scope.request, self.client_profiles
        holders = {*request.clients, *request.samples, *self.training.holders}
        holders |= {client for client, profile in profiles.items() if profile.forget}
        record = Contributions(self.training.sums, self.initial_vector())
        kept = {client: profile.count("keep") for client, profile in profiles.items()}
        model = self.layout.vector(self.current)
        if cause := obstacle(record, model, holders, kept, self.training.drawn):
            raise RoundError(f"FugasUndo cannot be used, since {cause}. Use FastRetrain")
        self.memory = {_LOSS + client: np.array(entry.loss) for client, entry in record.items()}
        self.memory |= {_UNDONE + client: np.zeros(0) for client in holders & set(record)}
        trainable = [name for name, flag in zip(layers, self.layout.flags, strict=True) if flag]
        transposed = [place for place, name in enumerate(trainable) if name in self.plan.transposed]
        with single_threaded():
            model = self._take_back(record, holders, transposed)
        return dict(zip(layers, self.layout.with_vector(self.current, model), strict=True))

    def _take_back(self, record: Contributions, holders: set[str], transposed: list[int]) -> Vector:
        """Return the trainable weights after the first piece, and book all the pieces."""
        model = self.layout.vector(self.current)

        def shaped(vector: Vector) -> list[Vector]:
            return self.layout.shaped(vector, self.current)

        others = [client for client in record if client not in holders]
        part = Unopposed(
            shaped(np.zeros_like(model) + record.total(holders)),
            (shaped(record[client].vector) for client in others),
            len(others),
            transposed,
            self.options.ridge or usual_ridge(entry.vector for entry in record.values()),
        )
        # No other client needs these weights, so they return to their first values at once.
        untouched, taken = flattened(part.untouched), flattened(part.taken)
        self.memory[_PIECE] = piece = np.where(untouched, 0, taken / self._pieces)
        is_known = START in record.store or record.initial is not None
        first = record.start(model) if is_known else model + taken
        if self.contributions is not None:
            self.contributions.take_back(
                holders, lambda own: flattened(part.passed_to(shaped(own)))
            )
        return np.where(untouched, first, model + piece)

    def _rise(self, updates: RoundUpdates) -> float:
        """How far R's training loss lies above what it was. NaN in an app, which records none."""
        retained = updates.retained
        losses = np.array([updates.losses[client] for client in retained.clients])
        # A client that is new has no loss to regain.
        pairs = zip(retained.clients, losses, strict=True)
        before = np.array([self.memory.get(_LOSS + client, loss) for client, loss in pairs])
        return float(retained.shares @ (losses - before)) if before.any() else math.nan

    def step(self, updates: RoundUpdates) -> Vector:
        number, rise, (momentum, rate, _) = self.round - 1, self._rise(updates), self._repair
        # A model that has long had no loss can be too sharp for the training's own rate.
        if rise > LOSS_SURGE:
            self.memory.setdefault(_SURGE, np.array(number))
        is_short = rise > LOSS_SLACK
        if number == sum(self._lengths) or (number == self._lengths[0] and not is_short):
            self.memory[_END] = np.array([number, is_short])
        shares = self._shares(updates.retained)
        mean = updates.retained.combine(shares)
        # The sums already count the steps that are yet to come, so those decay with the sums.
        kept = max(1 - updates.decay(self.credit_weights(updates.retained, mean)), 0)
        self.memory[_VELOCITY] = momentum * kept * self.memory.get(_VELOCITY, 0) + mean
        step = rate * (mean + momentum * self.memory[_VELOCITY])
        if number >= self._pieces:
            return step
        self.memory[_PIECE] = kept * self.memory[_PIECE]
        return step - self.memory[_PIECE]

    def _shares(self, retained: Updates) -> Vector:
        return retained.shares * (self.memory.get(_SURGE) != self.round - 1)

    def credit_weights(self, retained: Updates, step: Vector) -> Vector:
        return self._repair.weight * self._shares(retained)

    def undone_clients(self) -> list[str]:
        return sorted(key.removeprefix(_UNDONE) for key in self.memory if key.startswith(_UNDONE))

    def receipt_account(self) -> list[str]:
        if not self.is_finished():
            return []
        sentences = ["By the record, the data added nothing to this model."]
        if undone := self.undone_clients():
            sentences = [
                f"What client {quoted_list(undone)} alone added was taken back, by its record."
            ]
        if self.plan.recipe.server == "fedadam" and self.plan.recipe.weight_decay:
            sentences.append(
                "Under FedAdam, weights that the data moved have decayed less than others, so the "
                "model can still show which those were."
            )
        if _SURGE in self.memory:
            sentences.append(
                "One round of repair had so high a loss that it was dropped. The rest were clipped."
            )
        rounds, fell_short = self.memory[_END]
        outcome = ", which left the training loss above what it had been" if fell_short else ""
        return [*sentences, f"The model had {rounds} rounds of repair{outcome}."]
