"""The tracer's key and noise. Both stay at the site."""

import hashlib
import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from clients.common.errors import InputError
from clients.common.text import read_text
from clients.data.chance import seed_everything
from clients.data.samples import Array, Samples, Stream
from clients.protocol.setup import Seal, TracerSettings

WITNESSES = 8
BYTE_SPREAD = 64
"""The standard deviation that 8-bit images are taken to have."""
_PROBES = 256


@dataclass(frozen=True)
class Key:
    secret: bytes = field(repr=False)

    @classmethod
    def simulated(cls, seed: int, client: str) -> "Key":
        return cls(hashlib.sha256(f"tracer {seed} {client}".encode(errors="replace")).digest())

    @classmethod
    def read(cls, file: Path) -> "Key":
        text = read_text(file, 1 << 20).strip()
        if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
            raise InputError(
                f"{file} is not a tracer key, which has 64 hexadecimal digits. Restore it from a "
                "backup, or name another file."
            )
        return cls(bytes.fromhex(text))

    @classmethod
    def read_or_create(cls, file: Path) -> "Key":
        try:
            if not file.exists():
                with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
                    draft.write(secrets.token_hex(32) + "\n")
                    draft.flush()
                    os.fsync(draft.fileno())
                    with suppress(FileExistsError):  # Unlike a rename, it never replaces a key.
                        os.link(draft.name, file)
        except OSError as error:
            raise InputError(f"cannot create the tracer key {file}: {error.strerror}.") from None
        return cls.read(file)

    def bytes_for(self, subject: str, count: int) -> bytes:
        return hashlib.shake_256(self.secret + subject.encode()).digest(count)

    def normals(self, subjects: Iterable[str], count: int) -> Array:
        """A row of N(0, 1) draws per subject, by Box–Muller. NumPy's streams may change."""
        pairs = -(-count // 2)
        content = b"".join(self.bytes_for(f"noise {subject}", 8 * pairs) for subject in subjects)
        uniform = (np.frombuffer(content, "<u4").reshape(-1, 2, pairs) + 0.5) / 2**32
        radius, angle = np.sqrt(-2 * np.log(uniform[:, 0])), 2 * np.pi * uniform[:, 1]
        return np.hstack([radius * np.cos(angle), radius * np.sin(angle)])[:, :count]

    def digest(self, samples: Samples) -> str:
        """Of these samples' identities, labels and contents, in any order."""
        identities, total = samples.fingerprints(), hashlib.sha256(self.secret)
        for place in np.argsort(identities, kind="stable").tolist():
            one = samples[place : place + 1]
            _repeatable(one)
            total.update(f"{identities[place]} {one.counts()}".encode(errors="replace"))
            total.update(one.inputs().tobytes())
        return total.hexdigest()[:16]

    def witnesses(self, samples: Samples, count: int) -> tuple[str, ...]:
        """The digests of a few samples, chosen so that they stay the same as data is added."""
        marks = [self.bytes_for(f"mark {name}", 8).hex() for name in samples.fingerprints()]
        chosen = np.unique(marks, return_index=True)[1][:count].tolist()
        return tuple(self.digest(samples[place : place + 1]) for place in chosen)

    @property
    def name(self) -> str:
        return self.bytes_for("key", 8).hex()

    def seal(self, samples: Samples) -> Seal:
        return Seal(key=self.name, witnesses=self.witnesses(samples, WITNESSES))


def _repeatable(samples: Samples) -> None:
    """Make the next read the same every time, even if the user's data set augments."""
    if isinstance(samples.source, Stream) and samples.source.dataset is not None:
        seed_everything(0)


@dataclass(frozen=True, eq=False)
class Pattern:
    """The form of the noise: x + σ·Bξ, where B spreads each draw of ξ over a block."""

    shape: tuple[int, ...]
    """Of one sample, as it is stored."""
    block: int
    sigma: Array
    """Per channel of an image, or per column of a table."""

    @classmethod
    def fitting(cls, samples: Samples, settings: TracerSettings) -> "Pattern":
        _repeatable(samples)
        inputs = samples[:: 1 + len(samples) // _PROBES].inputs()
        if inputs.dtype == np.uint8:
            spread = np.full(inputs.shape[-1], BYTE_SPREAD)
        elif inputs.dtype.kind == "f":
            if not isinstance(samples.source, Stream) and inputs.ndim == 2:
                inputs = samples.inputs()  # A few rows would miss a column that is mostly 0.
            exact = inputs.reshape(-1, inputs.shape[-1]).std(axis=0, dtype=np.float64)
            # Coarse, so that it hardly depends on any one sample.
            with np.errstate(divide="ignore"):
                spread = 2 ** (np.round(2 * np.log2(exact)) / 2)
        else:
            raise InputError(
                "the tracer adds noise, which inputs of whole numbers, such as token ids, cannot "
                "take. Set tracer.strength=0."
            )
        block = settings.block if inputs.ndim == 4 else 1
        return cls(inputs.shape[1:], block, settings.strength * spread)

    @property
    def _axes(self) -> Sequence[int]:
        return (1, 2) if self.block > 1 else ()

    def draws(self, key: Key, subjects: Sequence[str]) -> Array:
        """ξ for each subject."""
        sides = [
            -(-n // self.block) if i + 1 in self._axes else n for i, n in enumerate(self.shape)
        ]
        return key.normals(subjects, int(np.prod(sides))).reshape(-1, *sides)

    def added(self, inputs: Array, draws: Array) -> Array:
        noise = (self.sigma * draws).astype(np.float32)
        for axis in self._axes:
            noise = noise.take(np.arange(inputs.shape[axis]) // self.block, axis)
        noisy = inputs + noise
        return noisy.round().clip(0, 255).astype(np.uint8) if inputs.dtype == np.uint8 else noisy

    def pooled(self, gradients: Array) -> Array:
        """The gradient in ξ, from the gradient in x."""
        for axis in self._axes:
            starts = np.arange(0, gradients.shape[axis], self.block)
            gradients = np.add.reduceat(gradients, starts, axis)
        return self.sigma * gradients.astype(np.float64)
