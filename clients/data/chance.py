"""Make what users' own code draws at random repeatable."""

import random

import numpy as np


def seed_everything(seed: int) -> None:
    """Seed the global generators of torch, NumPy and Python. A transform may use any of them."""
    import torch

    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    random.seed(seed)
