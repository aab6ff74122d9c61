"""The local training loop: plain SGD on an objective."""

import math

import torch

from clients.local.objectives import LocalWork, Objective
from clients.local.objectives.base import trainable
from clients.protocol.instructions import Task


def train(work: LocalWork, objective: Objective, task: Task) -> tuple[float, int]:
    """Train `work.model` in place. Returns the mean loss and the number of samples processed."""
    model = work.model
    # Forgetting runs in evaluation mode. Batch statistics of the data to forget would normalise
    # away the very features to unlearn, and dropout would blur the comparison with a reference.
    model.train(task.part != "forget" and min(len(work.samples), task.batch_size) > 1)
    objective.prepare(work)
    steps = task.steps
    if steps is None:
        steps = math.ceil(task.epochs * work.samples.batches_per_epoch(task.batch_size))
    parameters = trainable(model)
    total = torch.zeros((), device=work.samples.feed.device)
    processed = 0
    for batch in work.samples.batches(task.batch_size, work.generator, steps):
        loss = objective.loss(model, batch)
        loss.backward()
        objective.before_step(model)
        with torch.no_grad():
            # By hand, since importing torch.optim costs seconds, and a deployed client is a new
            # process for every message.
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.add_(parameter.grad, alpha=-task.rate)
                    parameter.grad = None
            total += loss * len(batch.labels)
        processed += len(batch.labels)
        if objective.after_step(model):
            break
    return float(total) / max(processed, 1), processed
