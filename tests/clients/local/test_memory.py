"""Tests that a lack of memory is recognised in every form, and never blamed on the model."""

import pytest
import torch
from torch import nn

from clients.common.errors import InputError
from clients.local.memory import memory_problem
from fugas_app.errors import RunError
from tests import user_models
from tests.support import run
from tests.user_model_runs import settings_for


@pytest.mark.parametrize(
    "error",
    [
        torch.cuda.OutOfMemoryError("Tried to allocate 2 GiB"),
        RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be reported later"),
        RuntimeError("CUDA driver error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("Unable to find a valid cuDNN algorithm to run convolution"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
    ],
)
def test_each_form_of_a_full_gpu_is_recognised_also_as_a_cause(error):
    wrapped = ValueError("the layer failed")
    wrapped.__cause__ = error
    assert memory_problem(error).startswith("the GPU")
    assert memory_problem(wrapped) == memory_problem(error)


def test_a_full_machine_is_told_from_a_full_gpu_and_from_other_errors():
    with pytest.raises(RuntimeError) as refused:
        torch.empty(1 << 60, dtype=torch.uint8)
    for error in (refused.value, MemoryError()):
        assert memory_problem(error).startswith("the machine ran out of memory")
    assert memory_problem(RuntimeError("mat1 and mat2 shapes cannot be multiplied")) is None
    assert memory_problem(InputError('the label "CUDA out of memory" is unknown')) is None


@pytest.mark.parametrize("moment", ["moving", "first call", "training mode", "backward"])
def test_a_full_gpu_is_never_blamed_on_the_model(tmp_path, monkeypatch, moment):
    def fail_at(now):
        if now == moment:
            raise RuntimeError("CUDA error: out of memory")

    class Hungry(nn.Linear):
        def to(self, *args, **kwargs):
            fail_at("moving")
            return super().to(*args, **kwargs)

        def forward(self, inputs):
            fail_at("training mode" if self.training else "first call")
            if torch.is_grad_enabled():
                fail_at("backward")
            return super().forward(inputs)

    monkeypatch.setattr(user_models, "plain", lambda num_classes: Hungry(8, num_classes))
    with pytest.raises((InputError, RunError), match="GPU ran out of memory") as refusal:
        run("train", tmp_path, settings_for())
    assert "the model" not in str(refusal.value)
