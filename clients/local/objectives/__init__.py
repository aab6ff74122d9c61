"""What a client minimises in a local task."""

from typing import Any

from clients.common.errors import InputError, quoted
from clients.common.references import is_reference, load_reference
from clients.local.batches import Batch
from clients.local.objectives.base import LocalWork, Objective
from clients.local.objectives.fedbu import WeightedErasure
from clients.local.objectives.pgd import BoundedAscent
from clients.local.objectives.preference import NegativePreference
from clients.local.objectives.simple import Ascent, RandomLabels, UnlearningCrossEntropy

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
    """Create the objective with this built-in name or ``module:Class``, from its options."""
    kind = load_reference(name) if is_reference(name) else _BUILT_IN.get(name)
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise InputError(f"{quoted(name)} is not an objective. Subclass clients.Objective.")
    return kind(**options)
