"""FedEraser (Liu et al., IWQoS 2021), from recorded norms alone."""

from functools import cached_property

import numpy as np
from pydantic import Field

from strategies.core.assignment import Assignment
from strategies.core.options import Options, Search
from strategies.core.updates import RoundUpdates, Vector
from strategies.retrain import Retrain


class FedEraserOptions(Options):
    """The settings of `federaser`: the interval between replayed rounds, and their epochs."""

    interval: int = Field(default=1, ge=1)
    calibration: float = Field(default=0.5, gt=0, le=1)


class FedEraser(Retrain):
    """Rebuild the model with new directions from brief training, and the recorded step lengths."""

    averages_only = False
    options_type = FedEraserOptions
    options: FedEraserOptions
    repairs_itself = False
    needs_records = ("norms",)
    search = Search("interval", (1, 2, 4, 8))

    def rounds(self, planned: int) -> int:
        return len(self._replayed)

    @cached_property
    def _replayed(self) -> list[int]:
        """Every Δt-th training round, unless only clients that have left took part in it."""
        left = (self.scope.request | self.scope.excluded).clients
        history = self.training.history.items()
        recorded = {int(r) for client, rows in history if client not in left for r in rows[:, 0]}
        every = range(1, self.training.rounds + 1, self.options.interval)
        return [number for number in every if number in recorded or not history]

    def replayed_training(self) -> bool:
        return False

    def replayed_round(self) -> int:
        return self._replayed[self.round - 1]

    def _record(self) -> dict[str, Vector]:
        """By client, the layer norms of its update in the training round that is being replayed."""
        replayed, history = self.replayed_round(), self.training.history.items()
        return {client: row[1:] for client, rows in history for row in rows[rows[:, 0] == replayed]}

    def assignments(self) -> list[Assignment]:
        # The source reuses the first recorded updates whole. Training afresh stands in for them.
        share = 1 if self.round == 1 else self.options.calibration
        task = self.task("keep", epochs=share * self.round_recipe().epochs)
        return [Assignment(task, clients=list(self._record()))]

    def step(self, updates: RoundUpdates) -> Vector:
        rows, record = updates.retained, self._record()
        recorded, fresh = np.array([record[c] for c in rows.clients]), rows.layer_norms()
        scales = np.divide(recorded, fresh, out=np.zeros_like(fresh), where=fresh > 0)
        return rows.combine(rows.shares[:, None] * scales)
