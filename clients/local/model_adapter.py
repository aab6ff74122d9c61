"""Let every model be called as `logits = model(batch.inputs)`, whatever it takes and returns."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.common.errors import InputError
from clients.common.tracebacks import own_frames

Call = tuple[tuple[Any, ...], dict[str, Any]]
Way = Callable[[Any], Call]


def as_it_is(inputs: Any) -> Call:
    return (inputs,), {}


def as_ids(inputs: Tensor) -> Call:
    return (inputs.long(),), {}


def without_channel(inputs: Tensor) -> Call:
    """An array of N × steps × features is read as grey images."""
    return (inputs[:, 0],), {}


def by_name(inputs: Mapping[str, Any]) -> Call:
    return (), dict(inputs)


def in_order(inputs: Mapping[str, Any]) -> Call:
    return tuple(inputs.values()), {}


def first_only(inputs: Mapping[str, Any]) -> Call:
    return (next(iter(inputs.values())),), {}


def _ways(inputs: Any) -> list[Way]:
    if isinstance(inputs, Mapping):
        return (
            [in_order, first_only] if "0" in inputs else [by_name, in_order, as_it_is, first_only]
        )
    whole = inputs.is_floating_point() and bool((inputs == inputs.round()).all())
    grey = inputs.ndim == 4 and inputs.shape[1] == 1
    return [as_it_is, *[as_ids] * whole, *[without_channel] * grey]


@torch.no_grad()
def way_for(model: nn.Module, inputs: Any) -> Way:
    """The first way to pass these inputs that the model takes."""
    errors, training = [], model.training
    try:
        for way in _ways(inputs):
            try:
                positional, named = way(inputs)
                model.eval()(*positional, **named)
                return way
            except Exception as error:
                errors.append(error)
    finally:
        model.train(training)
    # A call that the signature refused says less than one that got inside.
    telling = next((e for e in errors if not isinstance(e, TypeError)), errors[0])
    shapes = (
        {k: tuple(getattr(v, "shape", ())[1:]) for k, v in inputs.items()}
        if isinstance(inputs, Mapping)
        else tuple(inputs.shape[1:])
    )
    first_line = str(telling).partition("\n")[0]
    raise InputError(
        f"cannot take samples of the shape {shapes}: {first_line}{own_frames(telling)}"
    )


def _pass(way: Way, _: nn.Module, positional: tuple[Any, ...], named: dict[str, Any]) -> Call:
    return way(positional[0]) if len(positional) == 1 and not named else (positional, named)


def _logits(_: nn.Module, __: Any, outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        outputs = outputs["logits"] if "logits" in outputs else next(iter(outputs.values()))
    elif isinstance(outputs, tuple | list):
        outputs = outputs[0]
    outputs = getattr(outputs, "logits", outputs)
    if isinstance(outputs, Tensor) and outputs.shape[1:] in ((), (1,)):  # One logit, two classes.
        return functional.pad(outputs.reshape(-1, 1), (1, 0))
    return outputs


def adapt(model: nn.Module, way: Way) -> ExitStack:
    """By hooks, so that the model keeps its own attributes. Closing the result removes them."""
    hooks = ExitStack()
    if not isinstance(model, torch.jit.ScriptModule):
        hooks.enter_context(model.register_forward_pre_hook(partial(_pass, way), with_kwargs=True))
        hooks.enter_context(model.register_forward_hook(_logits))
    return hooks


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """For work that needs gradients. In evaluation mode, cuDNN's recurrent layers give none."""
    model.train(training)
    recurrent = {
        m: m.dropout for m in model.modules() if isinstance(m, nn.RNNBase) and not training
    }
    for layer in recurrent:
        layer.training, layer.dropout = True, 0.0
    try:
        yield
    finally:
        for layer, dropout in recurrent.items():
            layer.training, layer.dropout = False, dropout
