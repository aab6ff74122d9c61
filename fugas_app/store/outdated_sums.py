"""Tell whether sums that format 2 recorded are too far off to be taken back.

That format added up whole updates, and never scaled a sum when weight decay or shrinking scaled
the model. Its sums still add up to the model, so the identity does not show the fault.
"""

import math
from collections.abc import Iterable, Mapping

from clients.protocol.instructions import Task
from clients.protocol.recipe import OptimizerSettings, Recipe
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.sum_files import SumFiles

MOST_DECAY = 0.05
"""The sums are still used if decay took no more than this share of a weight in all training."""


def _total_decay(recipes: Mapping[int, Recipe], rounds: int, samples: int) -> float:
    def kept(number: int) -> float:
        recipe = recipes[max(first for first in recipes if first <= number)].in_round(number)
        task = Task(**recipe.model_dump(include=set(OptimizerSettings.model_fields)))
        return 1 - task.decay_over(task.steps_on(samples))

    return 1 - math.prod(map(kept, range(min(recipes), rounds + 1)))


def are_outdated(
    sums: SumFiles | None,
    recipes: Mapping[int, Recipe],
    rounds: int,
    samples: int,
    unlearning: Iterable[PhaseFolder],
) -> bool:
    """`samples` is the largest client's count, and `unlearning` the requests' first phases."""
    if sums is None or not sums.from_format_2:
        return False
    # Today's shrinking renews the sums, so any in this model's past was format 2's.
    shrunk = any("was shrunk" in " ".join(phase.summary().account) for phase in unlearning)
    return shrunk or _total_decay(recipes, rounds, samples) > MOST_DECAY
