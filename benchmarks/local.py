"""Benchmarks of a client's own work, in this process.

The sides take turns, since a machine's speed drifts by more than they differ.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

import fugas_app
from benchmarks.rounds import WORKERS
from benchmarks.sides import ends_of
from clients.handshake import answer_handshake
from clients.local.learner import Learner
from clients.local.state_dict import get_arrays
from clients.node import build_learner, close_data
from clients.node_config import NodeConfig
from clients.protocol.data_settings import DataSettings
from clients.protocol.instructions import FitOrder, Scope, Task
from clients.protocol.run_setup import Setup, TracerSettings
from fugas_app.store.phase import PhaseFolder

PAIRS, STEPS, CLIENTS = 25, 10, 10


def cnn4_learner(data: Path, **changes: Any) -> Learner:
    """Build one simulated client of ten, with the cnn4 model and one thread."""
    torch.set_num_threads(1)
    close_data()
    node_config = NodeConfig("0", partitions=CLIENTS, simulated=True)
    setup = Setup(seed=0, data=DataSettings(path=str(data)), model="cnn4", device="cpu", **changes)
    return build_learner(
        node_config,
        setup.model_copy(update={"agreed": answer_handshake(node_config, setup, Scope()).form}),
    )


def timer(learner: Learner, steps: int | None = STEPS, **changes: Any) -> Callable[[], float]:
    """Return a function that performs one training task, and returns its CPU seconds."""
    start = get_arrays(learner.model)
    order = FitOrder(task=Task(steps=steps, **changes), seed=0, slot=0)

    def seconds() -> float:
        started = time.process_time()
        learner.fit(start, order, Scope())
        return time.process_time() - started

    seconds()
    return seconds


def ratio(one: Callable[[], float], other: Callable[[], float], pairs: int = PAIRS) -> float:
    """Call the two timers in turn, and return the median ratio of their seconds."""
    return median(one() / other() for _ in range(pairs))


def augmentation(data: Path) -> Iterator[str]:
    """Measure what random crops and flips add to a client's work."""
    learner = cnn4_learner(data)
    cost = ratio(timer(learner, augment=("crop", "flip")), timer(learner)) - 1
    yield f"crop and flip add {cost:.1%} to a client's work in a cnn4 round (target 10%)"


def _bare_round(data: Path, gigabytes: float) -> float:
    """Seconds of a round with next to no data, so that the server's part shows."""
    settings = {"model": "cnn4", "data.path": data, "data.train-size": 20, "data.test-size": 20}
    settings |= {"train.rounds": 12, "train.measure-every": 0, "record.gigabytes": gigabytes}
    settings["record.sums"] = True
    with (
        tempfile.TemporaryDirectory() as out,
        redirect_stdout(StringIO()),
        redirect_stderr(StringIO()),
    ):
        fugas_app.train(settings=settings | {"device": "cpu"}, out=out)
        return float(np.median(np.diff(ends_of(PhaseFolder(Path(out, "training-1")).rows()))))


def evidence(data: Path) -> Iterator[str]:
    """Measure what the tracer and the record of sums add to a round.

    The tracer is the clients' work. The record is the server's, while all workers wait.
    """
    plain, traced = cnn4_learner(data), cnn4_learner(data, tracer=TracerSettings(strength=0.25))
    tracer = ratio(timer(traced), timer(plain)) - 1
    whole = timer(plain, steps=None)() * CLIENTS / WORKERS
    record = median(_bare_round(data, 10) - _bare_round(data, 0) for _ in range(3)) / whole
    yield (
        f"tracer and record add {tracer + record:.1%} to a cnn4 round: "
        f"{tracer:.1%} and {record:.1%} (target 5%)"
    )


def kernels(data: Path) -> Iterator[str]:
    """Measure a training step with bfloat16 and with `torch.compile`, against the plain one."""
    learner, compiled = cnn4_learner(data), cnn4_learner(data)
    plain, halved = timer(learner), timer(learner, precision="bfloat16")
    yield f"with bfloat16, a cnn4 step takes {ratio(halved, plain, 5):.2f}x as long"
    started = time.perf_counter()
    compiled.model.compile()
    ready = timer(compiled)
    wait = time.perf_counter() - started
    yield f"with torch.compile {ratio(ready, plain):.2f}x, after {wait:.0f} s of compiling"
