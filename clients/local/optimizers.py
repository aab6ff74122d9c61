"""Torch's optimizers in their functional form.

Their classes import a compiler, which costs seconds, and a deployed client is a new process for
every message.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from clients.protocol.recipe import OptimizerSettings

State = dict[Tensor, Any]


def _sgd(
    parameters: list[Tensor], gradients: list[Any], state: State, settings: OptimizerSettings
) -> None:
    velocities = [state.get(parameter) for parameter in parameters]
    sgd(
        parameters,
        gradients,
        velocities,
        has_sparse_grad=any(gradient.is_sparse for gradient in gradients),
        lr=settings.rate,
        momentum=settings.momentum,
        weight_decay=settings.weight_decay,
        dampening=0,
        nesterov=False,
        maximize=False,
    )
    state.update(zip(parameters, velocities, strict=True))


def _adamw(
    parameters: list[Tensor], gradients: list[Any], state: State, settings: OptimizerSettings
) -> None:
    for parameter in parameters:
        if parameter not in state:
            zeros = (torch.zeros_like(parameter) for _ in range(2))
            state[parameter] = (*zeros, torch.zeros(()))
    means, squares, steps = ([state[p][place] for p in parameters] for place in range(3))
    adamw(
        parameters,
        gradients,
        means,
        squares,
        [],
        steps,
        lr=settings.rate,
        weight_decay=settings.weight_decay,
        beta1=0.9,
        beta2=0.999,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )


def optimizer(parameters: list[Tensor], settings: OptimizerSettings) -> Callable[[], None]:
    """Return a function that takes one step along the parameters' gradients, and clears them."""
    update = {"sgd": _sgd, "adamw": _adamw}[settings.optimizer]
    state: State = {}
    starts = {p: p.detach().clone() for p in parameters} if settings.proximal else {}

    @torch.no_grad()
    def step() -> None:
        reached = [parameter for parameter in parameters if parameter.grad is not None]
        if settings.proximal:
            for parameter in reached:
                pull = settings.proximal * (parameter - starts[parameter])
                parameter.grad = pull + cast(Tensor, parameter.grad)
        if settings.clip is not None:
            torch.nn.utils.clip_grad_norm_(reached, settings.clip)
        update(reached, [parameter.grad for parameter in reached], state, settings)
        for parameter in reached:
            parameter.grad = None

    return step
