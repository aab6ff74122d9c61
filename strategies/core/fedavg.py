"""Ordinary training, and the two baselines that are ordinary training without the leaving data."""

from typing import ClassVar

import numpy as np
from flwr.common import Parameters, ndarrays_to_parameters
from flwr.server.client_manager import ClientManager

from strategies.core.base import Assignment, UnlearningStrategy
from strategies.core.options import Options, RetrainOptions
from strategies.core.plan import Training
from strategies.core.updates import RoundUpdates, Vector


class Train(UnlearningStrategy):
    """FedAvg on all data. `memory` gathers the update norms that FedEraser needs later."""

    needs_forgetting_clients = False

    def assignments(self) -> list[Assignment]:
        return [Assignment(self.task("all"))]

    def step(self, updates: RoundUpdates) -> Vector:
        rows = updates.retained
        for client, norms in zip(rows.clients, rows.layer_norms(), strict=True):
            record = np.array([[self.round, *norms]], dtype=np.float32)
            self.memory[client] = np.vstack([self.memory.get(client, record[:0]), record])
        return rows.weighted_mean()


class Continue(UnlearningStrategy):
    """FedAvg on the retained data, from the original model: the control to beat."""

    needs_forgetting_clients = False


class Retrain(Continue):
    """FedAvg on the retained data, from the initial weights, for the whole schedule."""

    options_type: ClassVar[type[Options]] = RetrainOptions
    starts_over = True

    @property
    def training(self) -> Training:
        if self.plan.training is None:
            raise ValueError(f"{type(self).__name__} starts over, so it needs Plan.training")
        return self.plan.training

    def rounds(self, planned: int) -> int:
        return self.options.rounds or self.training.rounds

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return ndarrays_to_parameters(self.training.initial)
