"""What a client minimises in a local task."""

from typing import Any

from clients.errors import InputError, quoted
from clients.feed import Batch
from clients.objectives.base import LocalWork, Objective
from clients.objectives.fedbu import WeightedErasure
from clients.objectives.pgd import BoundedAscent
from clients.objectives.preference import NegativePreference
from clients.objectives.simple import Ascent, RandomLabels, UnlearningCrossEntropy
from clients.references import is_reference, load_reference

__all__ = ["Batch", "LocalWork", "Objective", "build_objective"]

_BUILT_IN: dict[str, type[Objective]] = {
    "cross-entropy": Objective,
    "ascent": Ascent,
    "random-labels": RandomLabels,
    "unlearning-cross-entropy": UnlearningCrossEntropy,
    "negative-preference": NegativePreference,
    "bounded-ascent": BoundedAscent,
    "weighted-erasure": WeightedErasure,
}


def build_objective(name: str, options: dict[str, Any]) -> Objective:
    kind = load_reference(name) if is_reference(name) else _BUILT_IN.get(name)
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise InputError(f"{quoted(name)} is not an objective. Subclass clients.Objective.")
    return kind(**options)
