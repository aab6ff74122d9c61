"""Make what users' own code draws at random repeatable."""

import random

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
