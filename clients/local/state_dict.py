"""The passage between a model and the list of arrays that travels."""

import copy
import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

_LAYERS = "_fugas_layers"


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Its state dict, without any extra state that is no tensor."""
    return {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}


def changing_layers(model: nn.Module) -> list[str]:
    """Trainable parameters and buffers. Tied ones come once."""
    first = {id(value): name for name, value in reversed(tensors_of(model).items())}
    return [
        name
        for name, value in tensors_of(model).items()
        if first[id(value)] == name and (value.requires_grad or not isinstance(value, nn.Parameter))
    ]


def send_only(model: nn.Module, layers: Sequence[str]) -> None:
    """From now on, its arrays are these. Its copies inherit that."""
    vars(model)[_LAYERS] = tuple(layers)


def travelling(model: nn.Module) -> dict[str, Tensor]:
    tensors = tensors_of(model)
    return {name: tensors[name] for name in vars(model).get(_LAYERS, tensors)}


def staying(model: nn.Module) -> dict[str, Tensor]:
    sent = set(map(id, travelling(model).values()))
    return {name: value for name, value in tensors_of(model).items() if id(value) not in sent}


def as_array(value: Tensor) -> np.ndarray:
    value = value.detach().cpu()
    return np.array((value.float() if value.dtype == torch.bfloat16 else value).numpy(), order="C")


def digest_of(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(as_array(value).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def get_arrays(model: nn.Module) -> list[np.ndarray]:
    return [as_array(value) for value in travelling(model).values()]


def load_named(model: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    state = {name: torch.as_tensor(np.require(a, requirements="W")) for name, a in arrays.items()}
    if unknown := model.load_state_dict(state, strict=False).unexpected_keys:
        raise KeyError(unknown[0])


def set_arrays(model: nn.Module, arrays: Sequence[np.ndarray]) -> None:
    load_named(model, dict(zip(travelling(model), arrays, strict=True)))


def trainable_flags(model: nn.Module) -> tuple[bool | None, ...]:
    """Per array: True for a trainable parameter, False for a frozen one, None for a buffer."""
    values = travelling(model).values()
    return tuple(v.requires_grad if isinstance(v, nn.Parameter) else None for v in values)


def copy_of(model: nn.Module) -> nn.Module:
    """Pruning and the old weight norm keep a computed weight, which `deepcopy` refuses."""
    kept = (value for module in model.modules() for value in vars(module).values())
    computed = {id(v): v.detach().clone() for v in kept if isinstance(v, Tensor) and not v.is_leaf}
    return copy.deepcopy(model, computed)
