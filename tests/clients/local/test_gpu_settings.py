"""Tests the settings that make a GPU repeat its results, in a process of their own."""

import subprocess
import sys

import pytest


@pytest.mark.slow
def test_gpu_kernels_are_repeatable_only_within_a_task_and_nothing_imports_the_compiler():
    code = """
import sys, torch
from clients.local.gpu import repeatable
from clients.local.optimizers import optimizer
from clients.protocol.recipe import OptimizerSettings
weight = torch.nn.Parameter(torch.ones(2))
for name in ("sgd", "adamw"):
    weight.sum().backward()
    optimizer([weight], OptimizerSettings(optimizer=name, clip=1))()
cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
def state():
    fused = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return torch.get_deterministic_debug_mode(), cudnn.deterministic, cudnn.allow_tf32, any(fused)
before = state()
with repeatable(torch.device("cuda"), tf32=False):
    assert state() == (1, True, False, False)
    values = torch.ones(1, 1, 2, 4, requires_grad=True)
    torch.nn.functional.scaled_dot_product_attention(values, values, values).sum().backward()
assert state() == before == (0, False, True, True)
print([name for name in ("torch._dynamo", "torch._inductor") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
