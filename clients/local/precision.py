"""Compute a training step's forward pass in bfloat16."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def _as_float32(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_float32(item) for item in value]
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


class _LstmInFloat32(TorchFunctionMode):
    """Keeps LSTMs out of autocast. Torch's CPU kernel fails in bfloat16 without AVX-512."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is not torch.lstm:
            return func(*args, **kwargs or {})
        with torch.autocast("cpu", enabled=False):
            return func(*_as_float32(args), **kwargs or {})


@contextmanager
def bfloat16(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Autocast to bfloat16 the calls of this model, and of its copies, within the block."""
    lstm_on_cpu = device.type == "cpu" and any(isinstance(m, nn.LSTM) for m in model.modules())
    with (
        torch.autocast(device.type, torch.bfloat16),
        _LstmInFloat32() if lstm_on_cpu else nullcontext(),
    ):
        yield
