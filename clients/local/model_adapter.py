"""Let every model be called as `logits = model(batch.inputs)`, whatever it takes and returns."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.common.errors import InputError, own_frames
from clients.local.memory import memory_problem

Call = tuple[tuple[Any, ...], dict[str, Any]]
CallStyle = Callable[[Any], Call]
"""Turns a batch's inputs into the positional and keyword arguments of a model's call."""


def as_it_is(inputs: Any) -> Call:
    """Pass the batch as the model's only argument."""
    return (inputs,), {}


def as_ids(inputs: Tensor) -> Call:
    """Pass whole numbers as integers, for a model that begins with an embedding."""
    return (inputs.long(),), {}


def without_channel(inputs: Tensor) -> Call:
    """Drop the channel axis that an array of N × steps × features got as grey images."""
    return (inputs[:, 0],), {}


def by_name(inputs: Mapping[str, Any]) -> Call:
    """Pass each field as a keyword argument."""
    return (), dict(inputs)


def in_order(inputs: Mapping[str, Any]) -> Call:
    """Pass each field as a positional argument."""
    return tuple(inputs.values()), {}


def first_only(inputs: Mapping[str, Any]) -> Call:
    """Pass the first field alone."""
    return (next(iter(inputs.values())),), {}


def _call_styles(inputs: Any) -> list[CallStyle]:
    if isinstance(inputs, Mapping):
        if "0" in inputs:  # The fields came from a tuple, and have no names.
            return [in_order, first_only]
        return [by_name, in_order, as_it_is, first_only]
    styles: list[CallStyle] = [as_it_is]
    if inputs.is_floating_point() and (inputs == inputs.round()).all():
        styles.append(as_ids)
    if inputs.ndim == 4 and inputs.shape[1] == 1:
        styles.append(without_channel)
    return styles


@torch.no_grad()
def find_call_style(model: nn.Module, inputs: Any) -> CallStyle:
    """Try each way to pass these inputs, and return the first that the model accepts."""
    errors = []
    training = model.training
    try:
        for style in _call_styles(inputs):
            try:
                positional, named = style(inputs)
                model.eval()(*positional, **named)
                return style
            except Exception as error:
                if memory_problem(error):
                    raise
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


def _convert_arguments(
    style: CallStyle, _: nn.Module, positional: tuple[Any, ...], named: dict[str, Any]
) -> Call:
    return style(positional[0]) if len(positional) == 1 and not named else (positional, named)


def _logits(has_classes: bool, _: nn.Module, __: Any, outputs: Any) -> Any:
    """Pick the logits out of a tuple, a dict or an object that the model returns."""
    if isinstance(outputs, Mapping):
        outputs = outputs["logits"] if "logits" in outputs else next(iter(outputs.values()))
    elif isinstance(outputs, tuple | list):
        outputs = outputs[0]
    outputs = getattr(outputs, "logits", outputs)
    if has_classes and isinstance(outputs, Tensor) and outputs.shape[1:] in ((), (1,)):
        return functional.pad(outputs.reshape(-1, 1), (1, 0))  # One logit, two classes.
    return outputs


def adapt(model: nn.Module, style: CallStyle, has_classes: bool = True) -> ExitStack:
    """Make `model(inputs)` return logits, by hooks. Closing the result removes the hooks."""
    hooks = ExitStack()
    if not isinstance(model, torch.jit.ScriptModule):
        hooks.enter_context(
            model.register_forward_pre_hook(partial(_convert_arguments, style), with_kwargs=True)
        )
        hooks.enter_context(model.register_forward_hook(partial(_logits, has_classes)))
    return hooks


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Set training or evaluation mode, for work that needs gradients.

    In evaluation mode cuDNN's recurrent layers give no gradients, so those layers stay in training
    mode, with their dropout off.
    """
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
