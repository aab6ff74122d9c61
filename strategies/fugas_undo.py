"""Take back what only the leaving clients added to the model, and repair until it is whole."""

import math
from collections.abc import Mapping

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
from strategies.core.unopposed import RIDGE, Unopposed
from strategies.core.updates import RoundUpdates, Updates, Vector, single_threaded

PIECES = 3
"""The sum goes back in this many pieces, with a round of repair after each."""
LOSS_SLACK = 0.02
LOSS_SURGE = 1
"""A round of repair whose mean loss has risen by more than this has diverged, and is dropped."""

# The keys of `memory`.
_PIECE, _END, _LOSS, _UNDONE, _SURGE = "piece", "end", "loss:", "undone:", "surge"


class FugasUndoOptions(Options):
    """The one setting of `fugas-undo`, which few trainings need."""

    ridge: PositiveFloat | None = None
    """In place of the usual 6. Lower it if the sites' sums are far longer than their total."""


class FugasUndo(UnlearningStrategy):
    """Round 1 begins the undoing. The rest are FedAvg on R, until R's loss is what it was."""

    options_type = FugasUndoOptions
    options: FugasUndoOptions
    needs_forgetting_clients = False
    needs_records = ("sums",)
    repairs_itself = True

    @property
    def training(self) -> Training:
        """What is known of the training, which may be nothing."""
        return self.plan.training or Training([], 0, drawn=False)

    @property
    def _most_repair(self) -> int:
        return max(math.ceil(math.sqrt(self.training.rounds)), PIECES + 1)

    def rounds(self, planned: int) -> int:
        return 1 + self._most_repair

    def is_finished(self) -> bool:
        return _END in self.memory

    def round_recipe(self) -> Recipe:
        recipe = self.plan.recipe.changed(horizon=self._most_repair)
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
        model, ridge = self.layout.vector(self.current), self.options.ridge

        def shaped(vector: Vector) -> list[Vector]:
            return self.layout.shaped(vector, self.current)

        others = [client for client in record if client not in holders]
        part = Unopposed(
            shaped(np.zeros_like(model) + record.total(holders)),
            (shaped(record[client].vector) for client in others),
            len(others),
            transposed,
            ridge or RIDGE,
            bool(ridge),
        )
        # No other client needs these weights, so they return to their first values at once.
        untouched, taken = flattened(part.untouched), flattened(part.taken)
        self.memory[_PIECE] = piece = np.where(untouched, 0, taken / PIECES)
        is_known = START in record.store or record.initial is not None
        first = record.start(model) if is_known else model + taken
        if self.contributions is not None:
            self.contributions.take_back(
                holders, lambda own: flattened(part.passed_to(shaped(own)))
            )
        return np.where(untouched, first, model + piece)

    def step(self, updates: RoundUpdates) -> Vector:
        retained, repair = updates.retained, self.round - 1
        losses = np.array([updates.losses[client] for client in retained.clients])
        # A client that is new has no loss to regain.
        pairs = zip(retained.clients, losses, strict=True)
        before = np.array([self.memory.get(_LOSS + client, loss) for client, loss in pairs])
        # A user's own app records no losses, and then gets all the rounds.
        rise = retained.shares @ (losses - before) if before.any() else math.nan
        # A model that has long had no loss can be too sharp for the training's own rate.
        if rise > LOSS_SURGE:
            self.memory.setdefault(_SURGE, np.array(repair))
        if (rise <= LOSS_SLACK and repair > PIECES) or repair >= self._most_repair:
            self.memory[_END] = np.array([repair, rise > LOSS_SLACK])
        shares = self._shares(retained)
        step = retained.combine(shares)
        if repair >= PIECES:
            return step
        # What is yet to be taken back decays with the model that still holds it.
        self.memory[_PIECE] = self.memory[_PIECE] * (1 - updates.decay(shares))
        return step - self.memory[_PIECE]

    def _shares(self, retained: Updates) -> Vector:
        if self.memory.get(_SURGE) == self.round - 1:
            return np.zeros(len(retained))
        # Half a step at the end averages out the swing between rounds.
        return retained.shares / (2 if self.is_finished() else 1)

    def credit_weights(self, retained: Updates, step: Vector) -> Vector:
        return self._shares(retained)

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
            sentences.append("A round of repair diverged and was dropped. The rest were clipped.")
        rounds, fell_short = self.memory[_END]
        outcome = ", which left the training loss above what it had been" if fell_short else ""
        return [*sentences, f"The model had {rounds} rounds of repair{outcome}."]
