"""Make what users' own code draws at random repeatable."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def seed_everything(seed: int) -> None:
    """Seed the global generators of torch, NumPy and Python. A transform may use any of them."""
    import torch

    # torch.manual_seed formats a stack trace for each kind of device that has not been started.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    random.seed(seed)


@contextmanager
def generators_restored() -> Iterator[None]:
    """Leave the global generators as they were, whatever is seeded within the block.

    Flower's mods draw their privacy noise from them, and the server knows our seeds.
    """
    import torch

    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
