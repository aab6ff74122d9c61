"""Random crops and flips, drawn per sample and applied to a whole batch on its device."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from clients.common.errors import InputError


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
