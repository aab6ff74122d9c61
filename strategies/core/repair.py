"""Nesterov's momentum for a repair, whose n rounds go about as far as n² plain ones."""

import math
from typing import NamedTuple

FEWEST_ROUNDS = 4
MOST_WORK = 0.15
"""A second run gets only what the first has left of this share of the training's rounds."""
_RAMP, _PLAIN_ROUNDS = 4, 2


class RepairRound(NamedTuple):
    """With the mean update u: v ← momentum · v + u, and the step is rate · (u + momentum · v)."""

    momentum: float
    rate: float
    weight: float
    """How much of u all steps hold together. It is known now, so each sum can be booked at once."""


def repair_lengths(trained: int) -> list[int]:
    """The rounds of the repair after a training of this many, and of a second if there is room."""
    first = max(math.floor(1.5 * math.sqrt(trained)), FEWEST_ROUNDS)
    second = min(math.floor(MOST_WORK * trained) - first, first)
    return [first, second] if second >= FEWEST_ROUNDS else [first]


def repair_rounds(length: int) -> list[RepairRound]:
    """The momentum rises, and then stops. Half a step at the end averages out the rounds' swing."""
    rounds, later = list[RepairRound](), 0.0
    for number in range(length, 0, -1):
        momentum = number / (number + _RAMP) if number <= length - _PLAIN_ROUNDS else 0
        rate = 0.5 if number == length else 1
        carried = rate * momentum + later  # All that is still to come of this round's v.
        rounds.insert(0, RepairRound(momentum, rate, rate + carried))
        later = momentum * carried
    return rounds
