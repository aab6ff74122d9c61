"""The local training loop: an optimizer's steps on an objective."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from clients.common.errors import InputError
from clients.local.model_adapter import in_mode
from clients.local.objectives import LocalWork, Objective
from clients.local.objectives.base import trainable
from clients.local.optimizers import optimizer
from clients.protocol.instructions import Task, derive_seed


@dataclass(frozen=True)
class Augmenter:
    """Applies the augmentations named in `kinds` to a batch of images."""

    kinds: Collection[str]
    generator: torch.Generator

    def __call__(self, images: Tensor) -> Tensor:
        """`images` is N×H×W×C. A crop pads each side by an eighth, with zeros."""
        if images.ndim != 4:
            raise InputError(f"only images can be augmented, not samples of {images.shape[1:]}.")
        count, height, width, _ = images.shape
        down = across = 0
        if "crop" in self.kinds:
            down, across = max(round(height / 8), 1), max(round(width / 8), 1)
        rows, columns = (
            torch.randint(2 * margin + 1, (count, 1), generator=self.generator) + torch.arange(side)
            for margin, side in ((down, height), (across, width))
        )
        if "flip" in self.kinds:
            mirrored = torch.rand(count, 1, generator=self.generator) < 0.5
            columns = torch.where(mirrored, columns.flip(1), columns)
        padded = functional.pad(images, (0, 0, across, across, down, down))
        rows = (rows + torch.arange(count)[:, None] * padded.shape[1]) * padded.shape[2]
        rows, columns = (part.to(images.device, non_blocking=True) for part in (rows, columns))
        pixels = (rows[:, :, None] + columns[:, None, :]).flatten()
        return padded.flatten(0, 2).index_select(0, pixels).view(images.shape)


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


def train(work: LocalWork, objective: Objective, task: Task) -> tuple[float, int]:
    """Train `work.model` in place. Returns the mean loss and the number of samples processed."""
    # Forgetting runs in evaluation mode. Batch statistics of the data to forget would normalise
    # away the very features to unlearn, and dropout would blur the comparison with a reference.
    with in_mode(work.model, task.part != "forget" and min(len(work.samples), task.batch_size) > 1):
        return _take_steps(work, objective, task)


def _take_steps(work: LocalWork, objective: Objective, task: Task) -> tuple[float, int]:
    model = work.model
    vars(objective)["work"] = work  # A user's `prepare` may not call ours.
    objective.prepare(work)
    steps = task.steps_on(len(work.samples))
    step = optimizer(trainable(model), task)
    # A generator of its own, so that the order of the batches is the same with and without.
    draws = torch.Generator().manual_seed(derive_seed(work.generator.initial_seed(), "augment"))
    augment = Augmenter(task.augment, draws) if task.augment else None
    device = work.samples.feed.device
    in_bfloat16 = task.precision == "bfloat16"
    total = torch.zeros((), device=device)
    processed = 0
    for batch in work.samples.batches(task.batch_size, work.generator, steps, augment):
        with bfloat16(model, device) if in_bfloat16 else nullcontext():
            loss = objective.loss(model, batch)
        loss.backward()
        objective.before_step(model)
        step()
        total += loss.detach() * len(batch.labels)
        processed += len(batch.labels)
        if objective.after_step(model):
            break
    return float(total) / max(processed, 1), processed
