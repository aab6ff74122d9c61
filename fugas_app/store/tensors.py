"""Arrays and models as safetensors files."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from fugas_app.store.files import RESTORE, read_stored, write_whole
from strategies.core.updates import Vector, Weights

# One key only: safetensors writes several in no fixed order, which would change a file's hash.
_KEY = "fugas"
_CHECKSUM = ""
"""The one name that no layer and no client can have."""


def _escaped(name: str) -> str:
    """Safetensors keeps one name for itself, and a client, whose id names an array, may have it."""
    return f"\0{name}" if name.lstrip("\0") == "__metadata__" else name


def _unescaped(name: str) -> str:
    return name.removeprefix("\0") if name.lstrip("\0") == "__metadata__" else name


def _checksum(arrays: Mapping[str, Vector], facts: str) -> int:
    parts = (arrays[name].reshape(-1).view(np.uint8).data for name in sorted(arrays))
    return reduce(lambda crc, part: zlib.crc32(part, crc), parts, zlib.crc32(facts.encode()))


def file_content(arrays: Mapping[str, Vector], facts: Any = None, plain: bool = False) -> bytes:
    """Encode arrays and JSON metadata as safetensors.

    Unless it is to be `plain`, the file gets a CRC-32, which reading checks.
    """
    stored = {_escaped(name): np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps(facts)
    if not plain:
        stored[_CHECKSUM] = np.array(_checksum(stored, text))
    return save(stored, metadata={_KEY: text})


def write_arrays(
    path: Path, arrays: Mapping[str, Vector], facts: Any = None, plain: bool = False
) -> None:
    """Write arrays and their JSON metadata to a safetensors file, whole or not at all."""
    write_whole(path, file_content(arrays, facts, plain))


def read_arrays(path: Path, advice: str = RESTORE) -> tuple[dict[str, Vector], Any]:
    """Read a file's arrays and metadata. A damaged file raises an error that ends in `advice`."""

    def parse(path: Path) -> tuple[dict[str, Vector], Any]:
        with safe_open(path, framework="numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            text = file.metadata()[_KEY]
        if _CHECKSUM in arrays and arrays.pop(_CHECKSUM) != _checksum(arrays, text):
            raise ValueError("its checksum is wrong")
        return {_unescaped(name): array for name, array in arrays.items()}, json.loads(text)

    return read_stored(path, parse, advice)


def read_facts(path: Path) -> Any:
    """Read a file's JSON metadata without loading its arrays."""

    def parse(path: Path) -> Any:
        with safe_open(path, framework="numpy") as file:
            return json.loads(file.metadata()[_KEY])

    return read_stored(path, parse)


@dataclass(frozen=True)
class ModelCard:
    """What a model file says about itself, so that it can be used without the run."""

    layers: tuple[str, ...]
    trainable: tuple[bool | None, ...]
    facts: Mapping[str, Any]
    transposed: tuple[str, ...] = ()
    """The layers whose inputs are their rows. It follows from the model, and is not stored."""

    def write(self, path: Path, weights: Weights) -> None:
        """Write a model file that holds these weights under their layers' names."""
        facts = {"layers": self.layers, "trainable": self.trainable, **self.facts}
        write_arrays(path, dict(zip(self.layers, weights, strict=True)), facts, plain=True)


def read_model(path: Path, trainable_only: bool = False) -> Weights:
    """Read a model file's arrays in the order of its layers."""
    arrays, facts = read_arrays(path)
    layers = zip(facts["layers"], facts["trainable"], strict=True)
    return [arrays[name] for name, trainable in layers if trainable or not trainable_only]
