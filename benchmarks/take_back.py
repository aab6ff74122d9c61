"""Measure the server's CPU time and memory for taking a sum back, at a width and at ten times it.

Usage: python -m benchmarks.take_back
"""

import time
import tracemalloc

import numpy as np

from strategies.core.unopposed import Unopposed
from strategies.core.updates import single_threaded

OTHERS = 4
MODELS = {
    "Linear, 100,000 features": [(2, 100_000)],
    "Linear, 1,000,000 features": [(2, 1_000_000)],
    "MLP, 128 and 64 units": [(128, 784), (64, 128), (10, 64)],
    "MLP, 1,280 and 640 units": [(1280, 784), (640, 1280), (10, 640)],
}


def measure(shapes: list[tuple[int, int]]) -> tuple[float, float, float]:
    """Return the model's megabytes, the CPU seconds, and the most megabytes beyond the sums."""
    rng = np.random.default_rng(0)
    own, *others = ([rng.random(shape, np.float32) for shape in shapes] for _ in range(1 + OTHERS))
    tracemalloc.start()
    started = time.process_time()
    with single_threaded():
        part = Unopposed(own, others, OTHERS)
        for other in others:
            part.passed_to(other)
    seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return sum(array.nbytes for array in own) / 1e6, seconds, peak / 1e6


if __name__ == "__main__":
    measure([(2, 2)])  # The first call loads BLAS.
    for name, shapes in MODELS.items():
        print("| {} | {:.1f} MB | {:.2f} s | {:.0f} MB |".format(name, *measure(shapes)))
