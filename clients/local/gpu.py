"""Make a GPU repeat its results, and say how much of it one worker needs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

_OVERHEAD = 3 << 30
"""A worker's CUDA context, its clients' data, and one batch's activations."""


@contextmanager
def repeatable(device: torch.device, tf32: bool = True) -> Iterator[None]:
    """Within the block, have a GPU use kernels that give the same result each time.

    Torch warns where it has none. Without `tf32`, convolutions keep all of float32's bits.
    """
    if device.type != "cuda":
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    memory: Any = torch.utils.deterministic
    before = torch.get_deterministic_debug_mode(), memory.fill_uninitialized_memory
    # use_deterministic_algorithms does the same, but imports the compiler, which takes seconds.
    torch.set_deterministic_debug_mode("warn")
    # It would cost a kernel for each new tensor, and helps only code that reads unwritten memory.
    memory.fill_uninitialized_memory = False
    try:
        with (
            torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=tf32),
            sdpa_kernel(SDPBackend.MATH),  # The fused kernels' backward pass is unordered.
        ):
            yield
    finally:
        torch.set_deterministic_debug_mode(before[0])
        memory.fill_uninitialized_memory = before[1]


def worker_bytes(model: nn.Module) -> int:
    """Estimate the GPU memory of a worker that trains this model.

    It holds the model and up to two references, and for each trained weight a gradient and
    AdamW's two moments.
    """
    sizes = ((6 if weight.requires_grad else 3) * weight.nbytes for weight in model.parameters())
    return _OVERHEAD + sum(sizes)
