"""Take back what only the leaving clients added to the model, and repair until it is whole."""

import math
from collections.abc import Iterable, Mapping
from enum import IntEnum

import numpy as np

from clients.common.errors import listing
from clients.protocol.recipe import Recipe
from strategies.core.assignment import Assignment
from strategies.core.errors import RoundError
from strategies.core.layout import Layout
from strategies.core.plan import Sum, Training
from strategies.core.updates import RoundUpdates, Updates, Vector, Weights, single_threaded
from strategies.fugas_auto import FugasAuto
from strategies.negation import negated

RIDGE = 6
"""λ, as a multiple of the mean power of the others' sums."""
WIDEST_BLOCK = 2048
PIECES = 3
"""The sum goes back in this many pieces, with a round of repair after each."""
LOSS_SLACK = 0.02
LEAST_REBUILD = 12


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


class Way(IntEnum):
    UNDO = 0
    NEGATE_UNRECORDED = 1
    NEGATE_SPREAD = 2
    REWIND = 3


_ACCOUNTS = {
    Way.NEGATE_UNRECORDED: "There was no record of what the data added, so the first layer was "
    "negated.",
    Way.NEGATE_SPREAD: "The data was spread over most of the federation, whose sums cannot all be "
    "taken back, so the first layer was negated.",
    Way.REWIND: "The weights came from elsewhere, with no record of what the data added, so each "
    "layer was rewound along the data's inputs. That can leave much of what was memorised.",
}
_WAY, _PIECE, _END, _LOSS, _UNDONE = "way", "piece", "end", "loss:", "undone:"


class FugasUndo(FugasAuto):
    """Round 1 begins the undoing. The rest are FedAvg on R, until R's loss is what it was."""

    needs_forgetting_clients = False
    records = ("norms", "sums")

    @property
    def training(self) -> Training:
        return self.plan.training or Training([], 0, drawn=False)

    def _most_repair(self, way: Way) -> int:
        if way == Way.UNDO:
            return max(math.ceil(math.sqrt(self.training.rounds)), PIECES + 1)
        return max(self.training.rounds // 2, LEAST_REBUILD)

    def rounds(self, planned: int) -> int:
        return 2 + max(map(self._most_repair, Way))

    def finished(self) -> bool:
        return _END in self.memory

    @property
    def _way(self) -> Way:
        return Way(int(self.memory[_WAY]))

    @property
    def _repair(self) -> int:
        """The number of this round of repair. With no record, round 1 finds the loss to regain."""
        return self.round - (1 if self._way == Way.UNDO else 2)

    def round_recipe(self) -> Recipe:
        recipe = self.plan.recipe
        if _WAY not in self.memory:
            return recipe.in_round(1)
        return recipe.changed(horizon=self._most_repair(self._way)).in_round(self._repair)

    def _holders(self) -> set[str]:
        request = self.scope.request
        holding = {client for client, profile in self.profiles.items() if profile.forget}
        return {*request.clients, *request.samples, *holding, *self.training.holders}

    def _choose_way(self) -> Way:
        training, holders = self.training, self._holders()
        # A client may lack a sum because it never trained, unless the start already knew it.
        unknown = holders - training.sums.keys()
        if not training.sums or (
            unknown and (unknown & training.history.keys() or not training.drawn)
        ):
            present = all(c in self.profiles and self.profiles[c].forget for c in holders)
            return (
                Way.REWIND if holders and present and not training.drawn else Way.NEGATE_UNRECORDED
            )
        kept = {client: profile.count("keep") for client, profile in self.profiles.items()}
        if not holders or 2 * sum(kept.get(client, 0) for client in holders) > sum(kept.values()):
            return Way.NEGATE_SPREAD
        return Way.UNDO

    def edit_layers(self, layers: Mapping[str, Vector]) -> Mapping[str, Vector] | None:
        if self.round == 1:
            self.memory = {_WAY: np.array(self._choose_way())}
        if self._way == Way.UNDO and self.round == 1:
            self._prepare_undoing()
            return dict(
                zip(layers, self.layout.minus(self.current, -self.memory[_PIECE]), strict=True)
            )
        if self._way in (Way.NEGATE_UNRECORDED, Way.NEGATE_SPREAD) and self.round == 2:
            return negated(layers, self.layout.flags, 1)
        return None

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
        for client in self.undone():
            if self.plan.sums is not None and client in self.plan.sums:
                self.plan.sums[client] = Sum(np.zeros_like(own), float(self.memory[_LOSS + client]))

    def assignments(self) -> list[Assignment]:
        if self._way == Way.REWIND and self.round == 2:
            return self.surveys()
        return [Assignment(self.task("keep"))]

    def step(self, updates: RoundUpdates) -> Vector:
        if updates.answers:
            return self.rewinding(updates.answers)
        retained, repair = updates.retained, self._repair
        losses = np.array([updates.losses[client] for client in retained.clients])
        if repair < 1:
            self.memory[_LOSS] = np.array(retained.shares @ losses)
            return retained.weighted_mean()
        # A client that is new has no loss to regain.
        usual = np.broadcast_to(self.memory.get(_LOSS, losses), losses.shape)
        pairs = zip(retained.clients, usual, strict=True)
        before = np.array([self.memory.get(_LOSS + client, loss) for client, loss in pairs])
        regained = retained.shares @ (losses - before) <= LOSS_SLACK
        if (regained and repair > PIECES) or repair >= self._most_repair(self._way):
            self.memory[_END] = np.array([repair, regained])
        step = retained.combine(self.credits(retained, np.zeros(0)))
        return step - self.memory[_PIECE] if self._way == Way.UNDO and repair < PIECES else step

    def credits(self, retained: Updates, step: Vector) -> Vector:
        # Half a step at the end averages out the swing between rounds.
        return retained.shares / (2 if self.finished() else 1)

    def undone(self) -> list[str]:
        return sorted(key.removeprefix(_UNDONE) for key in self.memory if key.startswith(_UNDONE))

    def account(self) -> list[str]:
        if not self.finished():
            return []
        if self._way != Way.UNDO:
            sentences = [_ACCOUNTS[self._way]]
        elif undone := self.undone():
            sentences = [
                f"What client {listing(undone)} alone added was taken back, by its record."
            ]
        else:
            sentences = ["By the record, the data added nothing to this model."]
        if self._way == Way.UNDO and not self.training.drawn:
            sentences.append("Whatever the starting weights had learnt of the data remains.")
        rounds, regained = self.memory[_END]
        outcome = "was back where it had been" if regained else "was still above what it had been"
        return [*sentences, f"After {rounds} rounds of repair, the training loss {outcome}."]
