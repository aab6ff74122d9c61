"""Turn samples into batches on a device, with no per-image work."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from clients.common.errors import InputError
from clients.data.samples import DictInputs, Samples, Stream
from clients.protocol.instructions import batches_per_epoch

Transform = Callable[[Tensor], Tensor]
MOST_BYTES_ON_GPU = 1 << 29


@dataclass(frozen=True)
class Batch:
    """Some samples' inputs and targets, on the model's device."""

    inputs: Any
    """A tensor, or a dict of them. Either way, the model takes it as it is."""
    labels: Tensor
    """Class numbers, or the targets of a task without classes. Zeros for a language model."""


def choose_device(name: str = "auto") -> torch.device:
    """Turn the `device` setting into a torch device. "auto" takes a GPU if there is one."""
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError('device is "cuda", but torch finds no GPU. Set device to "auto" or "cpu".')
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _collated(items: Sequence[dict[str, Any]] | np.ndarray, device: torch.device) -> dict[str, Any]:
    """Stack each field, padded with zeros to the batch's longest. Text stays a list."""
    fields: dict[str, Any] = {name: [item[name] for item in items] for name in items[0]}
    for name, values in fields.items():
        if not isinstance(values[0], str):
            tensors = [torch.tensor(value) for value in values]
            joined = (
                pad_sequence(tensors, batch_first=True) if values[0].ndim else torch.stack(tensors)
            )
            fields[name] = joined.to(device)
    return fields


class BatchLoader:
    """Serves samples as tensors. A GPU gets a copy once if they are few, and else each batch."""

    def __init__(
        self,
        samples: Samples,
        device: torch.device,
        mean: Sequence[float] = (0.5,),
        std: Sequence[float] = (0.25,),
        channels_last: bool = False,
    ) -> None:
        self.device, self.channels_last = device, channels_last
        labels = samples.labels if samples.targets is None else samples.targets.copy()
        self.labels = torch.from_numpy(labels).to(device)
        self.bytes_on_gpu = 0
        rows = samples.rows
        self._source: Tensor | Stream
        if isinstance(samples.source, Stream):
            self._source = samples.source
        elif (
            device.type == "cpu"
            or not 0 < len(rows) * samples.source[:1].nbytes <= MOST_BYTES_ON_GPU
        ):
            with warnings.catch_warnings(action="ignore"):  # Read-only, and only ever read.
                self._source = torch.from_numpy(samples.source)
        else:
            self._source = torch.from_numpy(samples.inputs()).to(device)
            rows = np.arange(len(rows))
            self.bytes_on_gpu = self._source.numel() * self._source.element_size()
        self._rows = torch.from_numpy(rows).to(device if self.bytes_on_gpu else "cpu")
        self._scale = 1 / (255 * torch.tensor(std, device=device))
        self._shift = -255 * torch.tensor(mean, device=device) * self._scale

    def batch(self, indices: Tensor, augment: Transform | None = None) -> Batch:
        """Gather samples as the model takes them: bytes normalised, and images N×C×H×W."""
        rows = self._rows[indices.to(self._rows.device)]
        if isinstance(self._source, DictInputs):
            return Batch(_collated(self._source[rows.numpy()], self.device), self.labels[indices])
        if isinstance(self._source, Stream):
            inputs = torch.from_numpy(self._source[rows.numpy()]).to(self.device)
        else:
            inputs = self._source.index_select(0, rows).to(self.device)
        if augment is not None:
            inputs = augment(inputs)
        if inputs.dtype == torch.uint8:
            inputs = inputs.float().mul_(self._scale).add_(self._shift)
        if inputs.ndim == 4:
            inputs = inputs.permute(0, 3, 1, 2)
            # A user's model may call .view(), which fails on channels-last tensors.
            inputs = inputs if self.channels_last else inputs.contiguous()
        return Batch(inputs, self.labels[indices])


@dataclass(frozen=True)
class Shard:
    """A selection of one loader's samples, in a given order."""

    feed: BatchLoader
    indices: Tensor

    @classmethod
    def of(cls, loader: BatchLoader, mask: np.ndarray) -> "Shard":
        """Select the samples at which `mask` is true."""
        return cls(loader, torch.from_numpy(np.flatnonzero(mask)).to(loader.device))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, span: slice) -> "Shard":
        return Shard(self.feed, self.indices[span])

    def shuffled(self, generator: torch.Generator) -> "Shard":
        """Return the same samples in a random order."""
        order = torch.randperm(len(self), generator=generator).to(self.indices.device)
        return Shard(self.feed, self.indices[order])

    def in_order(self, size: int, augment: Transform | None = None) -> Iterator[Batch]:
        """Yield each sample once, in batches."""
        count = batches_per_epoch(len(self), size)
        for index in range(count):
            end = None if index == count - 1 else (index + 1) * size
            yield self.feed.batch(self.indices[index * size : end], augment)

    def batches(
        self,
        size: int,
        generator: torch.Generator,
        steps: int | None,
        augment: Transform | None = None,
    ) -> Iterator[Batch]:
        """Yield `steps` batches, or endless ones if None, shuffled anew for each epoch."""

        def endless() -> Iterator[Batch]:
            while len(self):
                yield from self.shuffled(generator).in_order(size, augment)

        return islice(endless(), steps)
