"""Benchmarks of a client's own work, in this process."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch

from clients.greeting import greet
from clients.local.state import get_arrays
from clients.node import build_learner
from clients.protocol.instructions import FitOrder, Scope, Task
from clients.protocol.setup import DataSettings, Setup
from clients.seat import Seat

PAIRS = 25
STEPS = 20


def augmentation(data: Path) -> Iterator[str]:
    """The two sides take turns, since a machine's speed drifts by more than they differ."""
    torch.set_num_threads(1)
    seat = Seat("0", partitions=10)
    setup = Setup(seed=0, data=DataSettings(path=str(data)), model="cnn4", device="cpu")
    setup = setup.model_copy(update={"agreed": greet(seat, setup, Scope()).form})
    learner = build_learner(seat, setup)
    start = get_arrays(learner.model)

    def seconds(*augment: str) -> float:
        order = FitOrder(task=Task(steps=STEPS, augment=augment), seed=0, slot=0)
        return learner.fit(start, order, Scope())[2].seconds

    cost = median(seconds("crop", "flip") / seconds() for _ in range(PAIRS)) - 1
    yield f"crop and flip add {cost:.1%} to a client's work in a cnn4 round (target 10%)"
