"""Take back what only the leaving clients added to the model, and repair until it is whole."""

import math
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from clients.common.errors import quoted_list
from clients.protocol.instructions import derive_seed
from clients.protocol.recipe import Recipe
from strategies.core.assignment import Assignment
from strategies.core.base import UnlearningStrategy
from strategies.core.errors import RoundError
from strategies.core.layout import Layout
from strategies.core.plan import Training
from strategies.core.rewinding import input_surveys, rewinding_step, skipped_layers
from strategies.core.updates import RoundUpdates, Updates, Vector, Weights, single_threaded

RIDGE = 6
"""λ, as a multiple of the mean power of the others' sums."""
WIDEST_BLOCK = 2048
PIECES = 3
"""The sum goes back in this many pieces, with a round of repair after each."""
LOSS_SLACK = 0.02
LEAST_REBUILD = 12
KEPT_SHARE = 0.1
"""Of all that was learnt, where no sum can be taken back."""


def unopposed(own: Weights, others: Iterable[Weights]) -> Weights:
    """D = A (I + G/λ)⁻¹ for each weight matrix, with G = Σ AₖᵀAₖ over the others.

    Along inputs where the others also moved, they have pushed back against A already, and taking
    it out again would overshoot. Where only A moved is where memorised samples live.
    """

    def blocks(array: Vector) -> list[Vector]:
        if array.ndim < 2 or not array.size:
            return []
        rows = array.reshape(len(array), -1)
        return np.array_split(rows, math.ceil(rows.shape[1] / WIDEST_BLOCK), axis=1)

    grams = [[np.zeros((b.shape[1],) * 2, b.dtype) for b in blocks(array)] for array in own]
    for other in others:
        for layer, array in zip(grams, other, strict=True):
            for gram, block in zip(layer, blocks(array), strict=True):
                gram += block.T @ block
    result = []
    for array, layer in zip(own, grams, strict=True):
        if power := sum(float(np.trace(gram)) for gram in layer):
            ridge = RIDGE * power / array[0].size
            parts = [
                np.linalg.solve(np.eye(len(gram)) + gram / ridge, block.T).T
                for gram, block in zip(layer, blocks(array), strict=True)
            ]
            array = np.hstack(parts).reshape(array.shape).astype(array.dtype)
        result.append(array)
    return result


def _redrawn(array: Vector, rng: np.random.Generator) -> Vector:
    """A weight matrix as torch draws it by default. Biases and norms stay."""
    if array.ndim < 2:
        return array
    return (rng.uniform(-1, 1, array.shape) / math.sqrt(array[0].size)).astype(array.dtype)


class Obstacle(IntEnum):
    """Why the sums cannot simply be taken back."""

    NONE = 0
    UNRECORDED = 1
    SPREAD = 2


class Way(NamedTuple):
    obstacle: int = Obstacle.NONE
    rewinds: int = False
    """Whether to rewind along the data's inputs, in place of shrinking all that was learnt."""


_WAY, _PIECE, _END, _LOSS, _UNDONE = "way", "piece", "end", "loss:", "undone:"


class FugasUndo(UnlearningStrategy):
    """Round 1 begins the undoing. The rest are FedAvg on R, until R's loss is what it was.

    With an obstacle, round 1 finds that loss, and round 2 does what can be done instead.
    """

    needs_forgetting_clients = False
    needs_records = ("sums",)

    @property
    def training(self) -> Training:
        return self.plan.training or Training([], 0, drawn=False)

    def _most_repair(self, obstacle: int) -> int:
        if obstacle:
            return max(self.training.rounds, LEAST_REBUILD)
        return max(math.ceil(math.sqrt(self.training.rounds)), PIECES + 1)

    def rounds(self, planned: int) -> int:
        request, recorded = self.scope.request, self.training.sums and self.training.drawn
        if recorded and request.clients and not (request.classes or request.samples):
            return 1 + self._most_repair(Obstacle.NONE)
        return 2 + max(map(self._most_repair, Obstacle))

    def is_finished(self) -> bool:
        return _END in self.memory

    @property
    def _way(self) -> Way:
        return Way(*self.memory[_WAY].tolist()) if _WAY in self.memory else Way()

    @property
    def _repair(self) -> int:
        """The number of this round of repair."""
        return self.round - (2 if self._way.obstacle else 1)

    def round_recipe(self) -> Recipe:
        horizon = self._most_repair(self._way.obstacle)
        return self.plan.recipe.changed(horizon=horizon).in_round(self._repair)

    def _holders(self) -> set[str]:
        request = self.scope.request
        return {*request.clients, *request.samples, *self._present(), *self.training.holders}

    def _present(self) -> set[str]:
        return {client for client, profile in self.client_profiles.items() if profile.forget}

    def _choose_way(self) -> Way:
        training, holders = self.training, self._holders()
        kept = {client: profile.count("keep") for client, profile in self.client_profiles.items()}
        # A client without a sum never trained here, but imported weights may know it.
        if not training.sums or not (training.drawn or holders <= training.sums.keys()):
            obstacle = Obstacle.UNRECORDED
        elif 2 * sum(kept.get(c, 0) for c in holders) > sum(kept.values()):
            obstacle = Obstacle.SPREAD
        else:
            return Way()
        # The clients' data may be far too little to learn an imported model again.
        return Way(obstacle, bool(not training.drawn and holders and holders <= self._present()))

    def edit_layers(self, layers: Mapping[str, Vector]) -> Mapping[str, Vector] | None:
        if self.round == 1:
            self.memory = {_WAY: np.array(self._choose_way())}
        way = self._way
        if self.round == 1 and not way.obstacle:
            self._prepare_undoing()
            moved = self.layout.minus(self.current, -self.memory[_PIECE])
            return dict(zip(layers, moved, strict=True))
        if self.round == 2 and way.obstacle and not way.rewinds:
            return dict(zip(layers, self._shrunk(), strict=True))
        return None

    def _shrunk(self) -> Weights:
        """Scaling down takes from everyone alike, and the others then win their part back.

        Negating a layer, as NoT does, would only hide the data: the next request would negate it
        back.
        """
        start = self.training.initial
        if not self.training.drawn:  # Toward zero, no gradient would be left to learn from.
            rng = np.random.default_rng(derive_seed(self.plan.seed, self.plan.phase, "start"))
            start = [_redrawn(array, rng) for array in self.current]
        learnt = self.layout.vector(self.current) - self.layout.vector(start)
        return self.layout.minus(self.current, (1 - KEPT_SHARE) * learnt)

    def _prepare_undoing(self) -> None:
        sums, holders = self.training.sums, self._holders()
        self.layout = self.layout if self.layout.flags else Layout((True,) * len(self.current))
        own = np.zeros_like(self.layout.vector(self.current))

        def read(client: str) -> Vector:
            vector, loss = sums[client]
            if vector.shape != own.shape:
                raise RoundError("the recorded sums do not fit the model; is Plan.trainable set?")
            self.memory[_LOSS + client] = np.array(loss)
            return vector

        for client in sorted(holders & sums.keys()):
            own += read(client)
            self.memory[_UNDONE + client] = np.zeros(0)
        others = (self.layout.shaped(read(c), self.current) for c in sums if c not in holders)
        with single_threaded():
            taken = unopposed(self.layout.shaped(own, self.current), others)
        self.memory[_PIECE] = np.concatenate([array.ravel() for array in taken]) / PIECES
        if self.contributions is not None:
            self.contributions.take_back(self.undone_clients())

    def assignments(self) -> list[Assignment]:
        if self.round == 2 and self._way.rewinds:
            return input_surveys(self)
        return [Assignment(self.task("keep"))]

    def step(self, updates: RoundUpdates) -> Vector:
        if updates.answers:
            return rewinding_step(self, updates.answers)
        retained, repair, obstacle = updates.retained, self._repair, self._way.obstacle
        losses = np.array([updates.losses[client] for client in retained.clients])
        if repair < 1:
            self.memory[_LOSS] = np.array(retained.shares @ losses)
            return retained.weighted_mean()
        # A client that is new has no loss to regain.
        usual = np.broadcast_to(self.memory.get(_LOSS, losses), losses.shape)
        pairs = zip(retained.clients, usual, strict=True)
        before = np.array([self.memory.get(_LOSS + client, loss) for client, loss in pairs])
        regained = retained.shares @ (losses - before) <= LOSS_SLACK
        if (regained and repair > PIECES) or repair >= self._most_repair(obstacle):
            self.memory[_END] = np.array([repair, regained])
        step = retained.combine(self._shares(retained))
        return step - self.memory[_PIECE] if not obstacle and repair < PIECES else step

    def _shares(self, retained: Updates) -> Vector:
        # Half a step at the end averages out the swing between rounds.
        return retained.shares / (2 if self.is_finished() else 1)

    def credit_weights(self, retained: Updates, step: Vector) -> Vector:
        return self._shares(retained)

    def undone_clients(self) -> list[str]:
        return sorted(key.removeprefix(_UNDONE) for key in self.memory if key.startswith(_UNDONE))

    def _detour(self) -> list[str]:
        cause = "There was no record of what the data added"
        if self._way.obstacle == Obstacle.SPREAD:
            cause = "The data was spread over most clients, whose sums cannot all be taken back"
        deed = f"all that the model had learnt was shrunk to {KEPT_SHARE:.0%}"
        if self._way.rewinds:
            deed = "each layer was rewound along the data's inputs"
        caution = "With weights from elsewhere, that can leave much of what they had memorised."
        return [f"{cause}, so {deed}.", *([] if self.training.drawn else [caution])]

    def receipt_account(self) -> list[str]:
        if not self.is_finished():
            return []
        if self._way.obstacle:
            sentences = [*self._detour(), *skipped_layers(self)]
        elif undone := self.undone_clients():
            sentences = [
                f"What client {quoted_list(undone)} alone added was taken back, by its record."
            ]
        else:
            sentences = ["By the record, the data added nothing to this model."]
        if not (self._way.obstacle or self.training.drawn):
            sentences.append("Whatever the starting weights had learnt of the data remains.")
        rounds, regained = self.memory[_END]
        outcome = "was back where it had been" if regained else "was still above what it had been"
        return [*sentences, f"After {rounds} rounds of repair, the training loss {outcome}."]
