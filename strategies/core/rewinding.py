"""Rewind each layer along the inputs that the data to forget gives it."""

from collections.abc import Sequence

import numpy as np

from clients.common.errors import quoted, quoted_list
from clients.protocol.instructions import MOST_SAMPLES
from strategies.core.assignment import Assignment
from strategies.core.base import UnlearningStrategy
from strategies.core.errors import RoundError
from strategies.core.updates import Answer, Vector

RETAINED_SAMPLES = 512
"""Per retained client. The data to forget is read whole, since each of its samples counts."""
FORGETTING_WEIGHT = 4
"""A sample to forget counts as this many retained ones. Later rounds make up for rewinding too
far, but hardly for rewinding too little."""
RIDGES = np.logspace(-3, 3, 13)
"""As multiples of the mean power of a layer's inputs."""
_SKIPPED = "skipped:"


def rewind(learnt: Vector, forgetting: Vector, retained: Vector) -> Vector:
    """The part of what a layer has learnt that serves the data to forget: Δ·S_F·(S_F + S_R + λ)⁻¹.

    That is the D with the least ‖D·X_R‖² + ‖(Δ − D)·X_F‖² + λ‖D‖², for inputs X with S = XXᵀ.
    """
    groups, blocks, side, _ = forgetting.shape
    rows = learnt.reshape(groups, len(learnt) // groups, -1)
    width = rows.shape[2]
    padded = np.pad(rows, ((0, 0), (0, 0), (0, blocks * side - width)))
    columns = padded.reshape(groups, -1, blocks, side).transpose(0, 2, 3, 1)
    total, target = forgetting + retained, forgetting @ columns
    power = total.diagonal(axis1=2, axis2=3).mean() or 1
    for ridge in RIDGES:
        solved = np.linalg.solve(total + ridge * power * np.eye(side), target)
        # Too small a ridge piles up weight on inputs that hardly occur. The outputs hide it, but
        # the next rounds of SGD blow up. So a rewind may not lead further from the start.
        if np.linalg.norm(columns - solved) <= np.linalg.norm(columns):
            break
    return solved.transpose(0, 3, 1, 2).reshape(padded.shape)[..., :width].reshape(learnt.shape)


def _summed(answers: Sequence[Answer], index: int, shape: tuple[int, ...]) -> Vector:
    total = np.zeros(shape)
    for answer in answers:
        if (moment := answer.arrays[index]).size:
            if moment.shape != shape:
                raise RoundError(
                    f"client {quoted(answer.client)} groups array {index} unlike the others"
                )
            total += float(answer.samples) * moment
    return total


def input_surveys(strategy: UnlearningStrategy) -> list[Assignment]:
    """The tasks that ask clients for their layers' input moments, on both parts of their data."""
    return [
        Assignment(strategy.task("keep", survey=RETAINED_SAMPLES)),
        Assignment(strategy.task("forget", survey=MOST_SAMPLES)),
    ]


def rewinding_step(strategy: UnlearningStrategy, answers: Sequence[Answer]) -> Vector:
    """The step that rewinds every layer for which the clients have sent input moments."""
    forgetting, retained = ([a for a in answers if a.forgetting == f] for f in (True, False))
    # Those that answered stand for all retained data.
    kept = sum(profile.count("keep") for profile in strategy.client_profiles.values())
    scale = kept / max(sum(answer.samples for answer in retained), 1)
    training = strategy.plan.training
    step = [np.zeros_like(array) for array in strategy.current]
    for index, now in enumerate(strategy.current):
        shapes = [a.arrays[index].shape for a in forgetting if a.arrays[index].size]
        if not shapes and now.ndim > 1 and strategy.layout.flags[index]:
            strategy.memory[f"{_SKIPPED}{index}"] = np.zeros(0)
        if shapes:
            learnt = now - training.initial[index] if training and training.drawn else now
            leaving, staying = (_summed(s, index, shapes[0]) for s in (forgetting, retained))
            step[index][...] = rewind(learnt, FORGETTING_WEIGHT * leaving, scale * staying)
    if not any(moment.size for answer in forgetting for moment in answer.arrays):
        raise RoundError(
            "rewinding needs a trainable linear or convolutional layer, and the model has "
            "none. Choose another method"
        )
    return strategy.layout.vector(step)


def skipped_layers(strategy: UnlearningStrategy) -> list[str]:
    """For the receipt: a sentence that names the layers which could not be rewound, if any."""
    places = [key.removeprefix(_SKIPPED) for key in strategy.memory if key.startswith(_SKIPPED)]
    if not places:
        return []
    layers = strategy.plan.layers
    names = [layers[int(place)] if layers else place for place in places]
    return [f"These layers could not be rewound, and only trained on: {quoted_list(names, 99)}."]
