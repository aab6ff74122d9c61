"""Tests the settings that make a GPU repeat its results, in a process of their own."""

import subprocess
import sys

import pytest


@pytest.mark.slow
def test_gpu_kernels_are_made_repeatable_and_neither_that_nor_an_optimizer_imports_the_compiler():
    code = """
import sys, torch
from clients.local.model_setup import make_gpu_repeatable
from clients.local.optimizers import optimizer
from clients.protocol.recipe import OptimizerSettings
weight = torch.nn.Parameter(torch.ones(2))
for name in ("sgd", "adamw"):
    weight.sum().backward()
    optimizer([weight], OptimizerSettings(optimizer=name, clip=1))()
make_gpu_repeatable()
cuda = torch.backends.cuda
assert torch.are_deterministic_algorithms_enabled()
assert torch.is_deterministic_algorithms_warn_only_enabled()
assert not cuda.flash_sdp_enabled() and not cuda.mem_efficient_sdp_enabled()
assert not cuda.cudnn_sdp_enabled()
values = torch.ones(1, 1, 2, 4, requires_grad=True)
torch.nn.functional.scaled_dot_product_attention(values, values, values).sum().backward()
print([name for name in ("torch._dynamo", "torch._inductor") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
