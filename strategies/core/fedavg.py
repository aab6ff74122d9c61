"""Ordinary training: on all data, on the retained data alone, and as a guarded recovery."""

import numpy as np

from clients.protocol.recipe import ServerSettings
from strategies.core.assignment import Assignment
from strategies.core.base import UnlearningStrategy
from strategies.core.geometry import guarded_mean
from strategies.core.updates import RoundUpdates, Updates, Vector


class OrdinaryTraining(UnlearningStrategy):
    """Training by the recipe, with its server optimizer."""

    needs_forgetting_clients = False
    averages_only = True

    def server_settings(self) -> ServerSettings | None:
        recipe = self.round_recipe()
        return None if recipe.server == "fedavg" else recipe


class Train(OrdinaryTraining):
    """FedAvg on all data. `memory` gathers the norms of each update, as `Training.history`."""

    def assignments(self) -> list[Assignment]:
        return [Assignment(self.task("all"))]

    def step(self, updates: RoundUpdates) -> Vector:
        rows = updates.retained
        for client, norms in zip(rows.clients, rows.layer_norms(), strict=True):
            record = np.array([[self.round, *norms]], dtype=np.float32)
            self.memory[client] = np.vstack([self.memory.get(client, record[:0]), record])
        return rows.weighted_mean()

    def credit_weights(self, retained: Updates, step: Vector) -> Vector:
        return retained.shares


class Continue(OrdinaryTraining):
    """FedAvg on the retained data, from the original model: the control to beat."""


class GuardedRecovery(Continue):
    """FedAvg, with updates that lead back to `original` turned aside (Pan et al., 2025)."""

    averages_only = False

    def server_settings(self) -> None:
        """Momentum would carry the model back past the guard."""
        return None

    def step(self, updates: RoundUpdates) -> Vector:
        away = self.layout.vector(self.current) - self.layout.vector(self.original)
        step, updates.notes["guarded"] = guarded_mean(updates.retained, away)
        return step
