"""Arrays and models as safetensors files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from fugas_app.store.files import read_stored, write_whole
from strategies.core.updates import Vector, Weights

# One key only: safetensors writes several in no fixed order, which would change a file's hash.
_KEY = "fugas"


def write_arrays(path: Path, arrays: Mapping[str, Vector], facts: Any = None) -> None:
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_whole(path, save(contiguous, metadata={_KEY: json.dumps(facts)}))


def read_arrays(path: Path) -> tuple[dict[str, Vector], Any]:
    def parse(path: Path) -> tuple[dict[str, Vector], Any]:
        with safe_open(path, framework="numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return arrays, json.loads(file.metadata()[_KEY])

    return read_stored(path, parse)


def read_facts(path: Path) -> Any:
    """The metadata alone."""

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

    def write(self, path: Path, weights: Weights) -> None:
        facts = {"layers": self.layers, "trainable": self.trainable, **self.facts}
        write_arrays(path, dict(zip(self.layers, weights, strict=True)), facts)


def read_model(path: Path, trainable_only: bool = False) -> Weights:
    arrays, facts = read_arrays(path)
    layers = zip(facts["layers"], facts["trainable"], strict=True)
    return [arrays[name] for name, trainable in layers if trainable or not trainable_only]
