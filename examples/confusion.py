"""A method of your own: make the model unsure of the data to forget, and shield the others."""

import torch

from clients import Batch, Objective
from strategies import Options, RoundUpdates, Task, UnlearningStrategy, Vector, project_onto_cone


class Unsure(Objective):
    """Runs on the client: cross-entropy against the uniform distribution."""

    def loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        return -model(batch.inputs).log_softmax(dim=1).mean()


class ConfusionOptions(Options):
    rate: float = 0.01


class Confusion(UnlearningStrategy):
    """Runs on the server."""

    options_type = ConfusionOptions
    guarded_recovery = True

    def forget_task(self) -> Task:
        return self.task("forget", f"{__name__}:Unsure", rate=self.options.rate)

    def step(self, updates: RoundUpdates) -> Vector:
        wanted = updates.forgetting.mean() + updates.retained.weighted_mean()
        return project_onto_cone(wanted, updates.retained)[0]
