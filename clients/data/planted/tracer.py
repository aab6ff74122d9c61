"""The tracer's noise, which stays at the site."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clients.common.errors import InputError
from clients.data.samples import Array, Samples, Stream
from clients.data.site_key import SiteKey
from clients.protocol.run_setup import TracerSettings

BYTE_SPREAD = 64
"""The standard deviation that 8-bit images are taken to have."""
SHIFT, SHIFT_WIDTH = "shift", 768
"""A text's noise is a field of its own, which the model adds to its tokens' embeddings."""
_PROBES = 256


def coarse_spread(inputs: Array) -> Array:
    """Each channel's or column's deviation, rounded so that it hardly depends on one sample."""
    exact = inputs.reshape(-1, inputs.shape[-1]).std(axis=0, dtype=np.float64)
    with np.errstate(divide="ignore"):
        return 2 ** (np.round(2 * np.log2(exact)) / 2)


@dataclass(frozen=True, eq=False)
class Pattern:
    """The form of the noise: x + σ·Bξ, where B spreads each draw of ξ over a block."""

    shape: tuple[int, ...]
    """The shape of one sample, as it is stored."""
    block: int
    sigma: Array
    """The noise's standard deviation per channel of an image, or per column of a table."""

    @classmethod
    def fitting(cls, samples: Samples, settings: TracerSettings) -> "Pattern":
        """Scale the noise to the spread of these samples, or refuse inputs that can take none."""
        if samples.is_text:
            return cls((SHIFT_WIDTH,), 1, np.array([settings.strength]))
        samples.make_repeatable()
        inputs = samples[:: 1 + len(samples) // _PROBES].inputs()
        if inputs.dtype == np.uint8:
            spread = np.full(inputs.shape[-1], BYTE_SPREAD)
        elif inputs.dtype.kind == "f":
            if not isinstance(samples.source, Stream) and inputs.ndim == 2:
                inputs = samples.inputs()  # A few rows would miss a column that is mostly 0.
            spread = coarse_spread(inputs)
        else:
            raise InputError(
                "the tracer adds noise, which whole numbers such as token ids, and inputs of "
                "several fields, cannot take. Set tracer.strength=0."
            )
        block = settings.block if inputs.ndim == 4 else 1
        return cls(inputs.shape[1:], block, settings.strength * spread)

    @property
    def _axes(self) -> Sequence[int]:
        return (1, 2) if self.block > 1 else ()

    def draws(self, key: SiteKey, subjects: Sequence[str]) -> Array:
        """Draw ξ for each subject from the site's key."""
        sides = [
            -(-n // self.block) if i + 1 in self._axes else n for i, n in enumerate(self.shape)
        ]
        return key.normals(subjects, int(np.prod(sides))).reshape(-1, *sides)

    def added(self, inputs: Array, draws: Array) -> Array:
        """Return the inputs with the noise of `draws` added."""
        noise = (self.sigma * draws).astype(np.float32)
        if inputs.dtype == object:
            return np.array([item | {SHIFT: row} for item, row in zip(inputs, noise, strict=True)])
        for axis in self._axes:
            noise = noise.take(np.arange(inputs.shape[axis]) // self.block, axis)
        noisy = inputs + noise
        return noisy.round().clip(0, 255).astype(np.uint8) if inputs.dtype == np.uint8 else noisy

    def pooled(self, gradients: Array) -> Array:
        """Turn gradients with respect to x into gradients with respect to ξ."""
        for axis in self._axes:
            starts = np.arange(0, gradients.shape[axis], self.block)
            gradients = np.add.reduceat(gradients, starts, axis)
        return self.sigma * gradients.astype(np.float64)
