"""FedEraser (Liu et al., IWQoS 2021), from recorded norms alone."""

from functools import cached_property

import numpy as np

from strategies.core.base import Assignment
from strategies.core.fedavg import Retrain
from strategies.core.options import FedEraserOptions
from strategies.core.updates import RoundUpdates, Vector


class FedEraser(Retrain):
    """Rebuild the model with new directions from brief training, and the recorded step lengths."""

    options_type = FedEraserOptions
    options: FedEraserOptions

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

    def _record(self) -> dict[str, Vector]:
        """By client, the layer norms of its update in the training round that is being replayed."""
        replayed, history = self._replayed[self.round - 1], self.training.history.items()
        return {client: row[1:] for client, rows in history for row in rows[rows[:, 0] == replayed]}

    def assignments(self) -> list[Assignment]:
        # The source reuses the first recorded updates whole. Training afresh stands in for them.
        share = 1 if self.round == 1 else self.options.calibration
        task = self.task("keep", epochs=share * self.plan.epochs)
        return [Assignment(task, clients=list(self._record()))]

    def step(self, updates: RoundUpdates) -> Vector:
        rows, record = updates.retained, self._record()
        recorded, fresh = np.array([record[c] for c in rows.clients]), rows.layer_norms()
        scales = np.divide(recorded, fresh, out=np.zeros_like(fresh), where=fresh > 0)
        return rows.combine(rows.shares[:, None] * scales)
