"""A model's arrays: which are sent, getting and setting them, and their digest and sketch.

Processors round a random draw, or a sine, differently in its last bit, which changes any hash. A
count sketch (Charikar et al., 2002) is linear, so it changes only as much as the weights do.
"""

import copy
import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

_LAYERS = "_fugas_layers"


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's state dict, without any extra state that is not a tensor."""
    return {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}


def changing_layers(model: nn.Module) -> list[str]:
    """Name the trainable parameters and the buffers. Tied weights are named once."""
    first = {id(value): name for name, value in reversed(tensors_of(model).items())}
    return [
        name
        for name, value in tensors_of(model).items()
        if first[id(value)] == name and (value.requires_grad or not isinstance(value, nn.Parameter))
    ]


def send_only(model: nn.Module, layers: Sequence[str]) -> None:
    """Limit what is sent of this model, and of its later copies, to these layers."""
    vars(model)[_LAYERS] = tuple(layers)


def sent_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that are sent in messages, by name and in order."""
    tensors = tensors_of(model)
    return {name: tensors[name] for name in vars(model).get(_LAYERS, tensors)}


def unsent_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that are left out of messages, by name."""
    sent = set(map(id, sent_tensors(model).values()))
    return {name: value for name, value in tensors_of(model).items() if id(value) not in sent}


def as_array(value: Tensor) -> np.ndarray:
    """Copy a tensor to NumPy. bfloat16, which NumPy lacks, becomes float32."""
    value = value.detach().cpu()
    return np.array((value.float() if value.dtype == torch.bfloat16 else value).numpy(), order="C")


def digest_of(tensors: Mapping[str, Tensor]) -> str:
    """Return a SHA-256 of the tensors' names and values."""
    digest = hashlib.sha256()
    for name, value in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(as_array(value).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def get_arrays(model: nn.Module) -> list[np.ndarray]:
    """Copy the tensors that are sent into a list of arrays."""
    return [as_array(value) for value in sent_tensors(model).values()]


def load_named(model: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """Load arrays into the model by name. A name that the model lacks raises KeyError."""
    state = {name: torch.as_tensor(np.require(a, requirements="W")) for name, a in arrays.items()}
    if unknown := model.load_state_dict(state, strict=False).unexpected_keys:
        raise KeyError(unknown[0])


def set_arrays(model: nn.Module, arrays: Sequence[np.ndarray]) -> None:
    """Load a list of arrays, in the order of `get_arrays`, into the model."""
    load_named(model, dict(zip(sent_tensors(model), arrays, strict=True)))


def trainable_flags(model: nn.Module) -> tuple[bool | None, ...]:
    """Per array: True for a trainable parameter, False for a frozen one, None for a buffer."""
    values = sent_tensors(model).values()
    return tuple(v.requires_grad if isinstance(v, nn.Parameter) else None for v in values)


def copy_of(model: nn.Module) -> nn.Module:
    """Deep-copy a model, even with pruning or the old weight norm, which `deepcopy` refuses."""
    kept = (value for module in model.modules() for value in vars(module).values())
    computed = {id(v): v.detach().clone() for v in kept if isinstance(v, Tensor) and not v.is_leaf}
    shared = {id(part): part for part in getattr(model, "shared_with_copies", list)()}
    return copy.deepcopy(model, computed | shared)


def transposed_layers(model: nn.Module) -> tuple[str, ...]:
    """Name the weights whose inputs are their rows, where `nn.Linear` has them as its columns."""
    kinds = (nn.Embedding, nn.EmbeddingBag, nn.ConvTranspose1d, nn.ConvTranspose2d)
    weights = {
        id(module.weight)
        for module in model.modules()
        # GPT-2's Conv1D is told by its name, since transformers need not be installed.
        if isinstance(module, (*kinds, nn.ConvTranspose3d)) or type(module).__name__ == "Conv1D"
    }
    return tuple(name for name, value in tensors_of(model).items() if id(value) in weights)


_BUCKETS = 16
_CHUNK = 1 << 20
_TOLERANCE = 5e-5
"""Relative to a tensor's norm. Rounding to float32 moves it by 3e-8, and to float16 by 2e-4."""


def _tensor_sketch(name: str, array: np.ndarray) -> np.ndarray:
    """Sketch a tensor's direction and its norm, so that a small tensor counts like a large one."""
    values = array.reshape(-1)
    sums = np.zeros(_BUCKETS)
    squares = 0.0
    for start in range(0, len(values), _CHUNK):
        chunk = np.nan_to_num(values[start : start + _CHUNK]).astype(np.float64)
        chunk = np.pad(chunk, (0, -len(chunk) % _BUCKETS))
        # A hash gives the signs, since NumPy's generators may change between its versions.
        bits = hashlib.shake_128(f"{name} {array.shape} {start}".encode()).digest(len(chunk) // 8)
        signs = 2.0 * np.unpackbits(np.frombuffer(bits, np.uint8)) - 1
        sums += (signs * chunk).reshape(-1, _BUCKETS).sum(axis=0)
        squares += float(chunk @ chunk)
    if not squares:
        return sums
    norm = math.sqrt(squares)
    weights = np.frombuffer(hashlib.shake_128(name.encode()).digest(_BUCKETS), np.int8) / 256
    return sums / norm + weights * math.log(norm)


def sketch_of(arrays: Iterable[tuple[str, np.ndarray]]) -> tuple[float, ...]:
    """Reduce named arrays, in any order, to a few numbers."""
    total = sum((_tensor_sketch(name, array) for name, array in arrays), np.zeros(_BUCKETS))
    return tuple(total.round(7).tolist())


def sketches_agree(first: Sequence[float], second: Sequence[float]) -> bool:
    """Tell whether two sketches are of arrays that differ by no more than rounding."""
    return math.dist(first, second) < _TOLERANCE
