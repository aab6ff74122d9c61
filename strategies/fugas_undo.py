"""Take back what only the leaving clients added to the model, and repair until it is whole."""

import math
from collections.abc import Mapping

import numpy as np
from pydantic import PositiveFloat

from clients.common.errors import quoted_list
from clients.protocol.instructions import derive_seed
from clients.protocol.recipe import Recipe, ServerSettings
from strategies.core.assignment import Assignment
from strategies.core.base import UnlearningStrategy
from strategies.core.contributions import Contributions, moved_by
from strategies.core.errors import RoundError
from strategies.core.layout import Layout
from strategies.core.obstacles import CAUSES, Obstacle, Way
from strategies.core.options import Options
from strategies.core.plan import Training
from strategies.core.rewinding import input_surveys, rewinding_step, skipped_layers
from strategies.core.take_back import PIECES, TakeBack
from strategies.core.unopposed import RIDGE
from strategies.core.unused_inputs import on_unused_inputs
from strategies.core.updates import RoundUpdates, Updates, Vector, Weights, single_threaded

LOSS_SLACK = 0.02
LOSS_SURGE = 1
"""A round of repair whose mean loss has risen by more than this has diverged, and is dropped."""
KEPT_SHARE = 0.1
"""The share of all that was learnt which shrinking keeps."""
RELEARNING_SHARE, LEAST_RELEARNING = 0.3, 12
"""After shrinking, the most rounds as a share of the training's, unless that is fewer than 12."""
RELEARNING = ServerSettings(server="fedavgm", server_momentum=0.5)


def _redrawn(array: Vector, rng: np.random.Generator) -> Vector:
    """A weight matrix as torch draws it by default. Biases and norms stay."""
    if array.ndim < 2:
        return array
    return (rng.uniform(-1, 1, array.shape) / math.sqrt(array[0].size)).astype(array.dtype)


# The keys of `memory`.
_WAY, _PIECE, _END, _LOSS, _UNDONE = "way", "piece", "end", "loss:", "undone:"
_SURGE, _RENEWED, _MOVED = "surge", "renewed", "moved"


class FugasUndoOptions(Options):
    """The one setting of `fugas-undo`, which few trainings need."""

    ridge: PositiveFloat | None = None
    """In place of the usual 6. Lower it if the sites' sums are far longer than their total."""


class FugasUndo(UnlearningStrategy):
    """Round 1 begins the undoing. The rest are FedAvg on R, until R's loss is what it was.

    With an obstacle, round 1 finds that loss, and round 2 does what can be done instead.
    """

    options_type = FugasUndoOptions
    options: FugasUndoOptions
    needs_forgetting_clients = False
    needs_records = ("sums",)
    repairs_itself = True

    @property
    def training(self) -> Training:
        """What is known of the training, which may be nothing."""
        return self.plan.training or Training([], 0, drawn=False)

    def _most_repair(self, obstacle: int) -> int:
        if obstacle:  # One more round finds the loss to regain.
            return max(int(RELEARNING_SHARE * self.training.rounds) - 1, LEAST_RELEARNING)
        return max(math.ceil(math.sqrt(self.training.rounds)), PIECES + 1)

    def rounds(self, planned: int) -> int:
        if _WAY in self.memory and not self._way.obstacle:
            return 1 + self._most_repair(Obstacle.NONE)
        return 2 + max(map(self._most_repair, Obstacle))

    def expected_rounds(self, planned: int, kept: Mapping[str, int]) -> int:
        obstacle = self._obstacle(kept)
        return self._most_repair(obstacle) + (1 if obstacle else 0)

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
        recipe = self.plan.recipe.changed(horizon=self._most_repair(self._way.obstacle))
        if _SURGE in self.memory:
            recipe = recipe.changed(clip=min(recipe.clip or 1, 1))
        return recipe.in_round(self._repair)

    def server_settings(self) -> ServerSettings | None:
        # Momentum learns again in half the rounds. A short repair is steadier without it.
        if not self._way.shrinks or self._repair < 1 or self.is_finished():
            return None
        return RELEARNING if self.plan.recipe.server == "fedavg" else self.plan.recipe

    def _holders(self) -> set[str]:
        request = self.scope.request
        return {*request.clients, *request.samples, *self._present(), *self.training.holders}

    def _present(self) -> set[str]:
        return {client for client, profile in self.client_profiles.items() if profile.forget}

    def _record(self) -> Contributions:
        return Contributions(self.training.sums, self.initial_vector())

    def _obstacle(self, kept: Mapping[str, int]) -> Obstacle:
        """All obstacles that show without reading a sum. `kept` counts each client's samples."""
        training, holders, recorded = self.training, self._holders(), set(self.training.sums)
        # A client without a sum never trained here, but imported weights may know it.
        if not recorded or not (training.drawn or holders <= recorded):
            return Obstacle.UNRECORDED
        if training.outdated_sums:
            return Obstacle.OUTDATED
        if training.repeated:
            return Obstacle.TRIED
        spread = 2 * sum(kept.get(client, 0) for client in holders) > sum(kept.values())
        return Obstacle.SPREAD if spread else Obstacle.NONE

    def _choose_way(self) -> Way:
        holders, record = self._holders(), self._record()
        obstacle = self._obstacle(self._kept_counts())
        if obstacle not in (Obstacle.UNRECORDED, Obstacle.OUTDATED):
            model = self.layout.vector(self.current)
            if any(entry.vector.shape != model.shape for entry in record.values()):
                raise RoundError("the recorded sums do not fit the model; is Plan.trainable set?")
            obstacle = obstacle if record.unattributed(model) is None else Obstacle.MISMATCH
        # The clients' data may be far too little to learn an imported model again.
        rewinds = obstacle and not self.training.drawn and holders and holders <= self._present()
        return Way(obstacle, bool(rewinds))

    def _kept_counts(self) -> dict[str, int]:
        return {client: profile.count("keep") for client, profile in self.client_profiles.items()}

    def edit_layers(self, layers: Mapping[str, Vector]) -> Mapping[str, Vector] | None:
        if self.round == 1:
            if self.training.sums and not self.layout.flags:
                self.layout = Layout((True,) * len(self.current))
            self.memory = {_WAY: np.array(self._choose_way())}
        if self.round == 1 and not self._way.obstacle:
            with single_threaded():
                return dict(zip(layers, self._first_piece_undone(list(layers)), strict=True))
        if self.round == 2 and self._way.shrinks:
            return dict(zip(layers, self._shrunk(list(layers)), strict=True))
        return None

    def _transposed(self, names: list[str]) -> list[int]:
        """The places, among the trainable arrays, of those whose inputs are their rows."""
        trainable = [name for name, flag in zip(names, self.layout.flags, strict=True) if flag]
        return [place for place, name in enumerate(trainable) if name in self.plan.transposed]

    def _unused(self, names: list[str]) -> Vector:
        """The mask of the weights on inputs that no retained sample set in round 1."""
        if _MOVED not in self.memory:
            return np.zeros(1, bool)
        moved = self.layout.shaped(self.memory.pop(_MOVED), self.current)
        return on_unused_inputs(moved, self._transposed(names))

    def _shrunk(self, names: list[str]) -> Weights:
        """Scaling down takes from everyone alike, and the others then win their part back.

        Negating a layer, as NoT does, would only hide the data: the next request would negate it
        back.
        """
        start = self.training.initial
        if not self.training.drawn:  # Toward zero, no gradient would be left to learn from.
            rng = np.random.default_rng(derive_seed(self.plan.seed, self.plan.phase, "start"))
            start = [_redrawn(array, rng) for array in self.current]
        model, target = self.layout.vector(self.current), self.layout.vector(start)
        shrunk = self.layout.minus(self.current, (1 - KEPT_SHARE) * (model - target))
        # A tenth of a rare category's weights would still show it, and no training wears it away.
        if (unused := self._unused(names)).any():
            shrunk = self.layout.with_vector(
                shrunk, np.where(unused, target, self.layout.vector(shrunk))
            )
        if (record := self.contributions) is not None:
            record.scale(KEPT_SHARE, model, target)
            if unused.any():
                record.restart(unused, target)
            # Sums that cannot be trusted give way to equal shares of the little that is left.
            wrong = self._way.obstacle in (Obstacle.MISMATCH, Obstacle.OUTDATED)
            record.take_back(set(record) if wrong else self.scope.request.clients)
            record.balance(self.layout.vector(shrunk), self._kept_counts())
            self.memory[_RENEWED] = np.zeros(0)
        return shrunk

    def _first_piece_undone(self, names: list[str]) -> Weights:
        record, holders, layout = self._record(), self._holders(), self.layout
        self.memory |= {_LOSS + client: np.array(entry.loss) for client, entry in record.items()}
        self.memory |= {_UNDONE + client: np.zeros(0) for client in holders & set(record)}
        ridge, transposed = self.options.ridge, self._transposed(names)
        undoing = TakeBack(
            record, holders, layout, self.current, transposed, ridge or RIDGE, bool(ridge)
        )
        self.memory[_PIECE] = undoing.piece
        if self.contributions is not None:
            undoing.book(self.contributions)
        return layout.with_vector(self.current, undoing.first_model)

    @property
    def _piece(self) -> Vector:
        return self.memory[_PIECE]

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
            if self._way.shrinks and self.training.drawn:
                self.memory[_MOVED] = moved_by(updates, self.layout.vector(self.current))
            return retained.weighted_mean()
        # A client that is new has no loss to regain.
        usual = np.broadcast_to(self.memory.get(_LOSS, losses), losses.shape)
        pairs = zip(retained.clients, usual, strict=True)
        before = np.array([self.memory.get(_LOSS + client, loss) for client, loss in pairs])
        rise = retained.shares @ (losses - before)
        # A model that has long had no loss can be too sharp for the training's own rate.
        if rise > LOSS_SURGE and not obstacle:
            self.memory.setdefault(_SURGE, np.array(repair))
        if (rise <= LOSS_SLACK and repair > PIECES) or repair >= self._most_repair(obstacle):
            self.memory[_END] = np.array([repair, rise <= LOSS_SLACK])
        shares = self._shares(retained)
        step = retained.combine(shares)
        if obstacle or repair >= PIECES:
            return step
        # What is yet to be taken back decays with the model that still holds it.
        self.memory[_PIECE] = self._piece * (1 - updates.decay(shares))
        return step - self._piece

    def _shares(self, retained: Updates) -> Vector:
        if self.memory.get(_SURGE) == self._repair:
            return np.zeros(len(retained))
        # Half a step at the end averages out the swing between rounds.
        return retained.shares / (2 if self.is_finished() else 1)

    def credit_weights(self, retained: Updates, step: Vector) -> Vector:
        return self._shares(retained)

    def undone_clients(self) -> list[str]:
        return sorted(key.removeprefix(_UNDONE) for key in self.memory if key.startswith(_UNDONE))

    def renewed_sums(self) -> bool:
        return _RENEWED in self.memory

    def _detour(self) -> list[str]:
        deed = f"all that the model had learnt was shrunk to {KEPT_SHARE:.0%}"
        if self._way.rewinds:
            deed = "each layer was rewound along the data's inputs"
        sentences = [f"{CAUSES[Obstacle(self._way.obstacle)]}, so {deed}."]
        if not self.training.drawn:
            sentences.append(
                "With weights from elsewhere, that can leave much of what they had memorised."
            )
        return sentences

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
        if self.plan.recipe.server == "fedadam" and self.plan.recipe.weight_decay:
            sentences.append(
                "Under FedAdam, weights that the data moved have decayed less than others, so the "
                "model can still show which those were."
            )
        if _SURGE in self.memory:
            sentences.append("A round of repair diverged and was dropped. The rest were clipped.")
        rounds, regained = self.memory[_END]
        outcome = "was back where it had been" if regained else "was still above what it had been"
        return [*sentences, f"After {rounds} rounds of repair, the training loss {outcome}."]
