"""Forgetting with nothing to tune: rewind what only the leaving data used, then train on."""

from collections.abc import Sequence

import numpy as np

from clients.common.errors import quoted, quoted_list
from clients.protocol.instructions import MOST_SAMPLES
from strategies.core.assignment import Assignment
from strategies.core.base import UnlearningStrategy
from strategies.core.errors import RoundError
from strategies.core.updates import Answer, RoundUpdates, Vector

ROUNDS = 13
EASING_ROUNDS = 7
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


class FugasAuto(UnlearningStrategy):
    """Round 1 rewinds each layer along the inputs of F. The rest are FedAvg on R, easing off."""

    def rounds(self, planned: int) -> int:
        return ROUNDS

    def assignments(self) -> list[Assignment]:
        return self.surveys() if self.round == 1 else [Assignment(self.task("keep"))]

    def surveys(self) -> list[Assignment]:
        return [
            Assignment(self.task("keep", survey=RETAINED_SAMPLES)),
            Assignment(self.task("forget", survey=MOST_SAMPLES)),
        ]

    def step(self, updates: RoundUpdates) -> Vector:
        if self.round == 1:
            return self.rewinding(updates.answers)
        # Shrinking steps average out the swing from round to round, which is wide on skewed data.
        ease = np.clip(ROUNDS + 1 - self.round, 1, EASING_ROUNDS) / EASING_ROUNDS
        return updates.retained.combine(ease * updates.retained.shares)

    def receipt_account(self) -> list[str]:
        places = [key.removeprefix(_SKIPPED) for key in self.memory if key.startswith(_SKIPPED)]
        names = [self.plan.layers[int(place)] if self.plan.layers else place for place in places]
        return [
            f"These layers could not be rewound, and only trained on: {quoted_list(names, 99)}."
        ] * bool(names)

    def rewinding(self, answers: Sequence[Answer]) -> Vector:
        forgetting, retained = ([a for a in answers if a.forgetting == f] for f in (True, False))
        # Those that answered stand for all retained data.
        kept = sum(profile.count("keep") for profile in self.client_profiles.values())
        scale = kept / max(sum(answer.samples for answer in retained), 1)
        training = self.plan.training
        step = [np.zeros_like(array) for array in self.current]
        for index, now in enumerate(self.current):
            shapes = [a.arrays[index].shape for a in forgetting if a.arrays[index].size]
            if not shapes and now.ndim > 1 and self.layout.flags[index]:
                self.memory[f"{_SKIPPED}{index}"] = np.zeros(0)
            if shapes:
                learnt = now - training.initial[index] if training and training.drawn else now
                leaving, staying = (_summed(s, index, shapes[0]) for s in (forgetting, retained))
                step[index][...] = rewind(learnt, FORGETTING_WEIGHT * leaving, scale * staying)
        if not any(moment.size for answer in forgetting for moment in answer.arrays):
            raise RoundError(
                "rewinding needs a trainable linear or convolutional layer, and the model has "
                "none. Choose another method"
            )
        return self.layout.vector(step)
