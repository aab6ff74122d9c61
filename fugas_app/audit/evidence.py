"""Everything that the audit can measure of one model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from fugas_app.audit import measures
from fugas_app.audit.attacks import Attack, classifier_attack, loss_attack, rmia_attack
from fugas_app.audit.measures import Share
from fugas_app.store.phase import Scores
from strategies.core.updates import Vector


@dataclass(frozen=True, eq=False)
class Evidence:
    scores: Scores
    class_groups: Mapping[str, set[str]] = field(default_factory=dict)
    reference: Scores | None = None
    """An independent Retrain, for RMIA."""

    @property
    def outputs(self) -> Vector | None:
        """Log-probabilities on the data to forget."""
        return self.scores.arrays.get("member_outputs")

    @property
    def accuracy(self) -> Share:
        return measures.accuracy(self.scores.tallies.values())

    def stamped(self, count: str) -> Share:
        return measures.of_stamped(self.scores.tallies.values(), count)

    def classes(self, group: str) -> Share:
        return measures.class_accuracy(
            self.scores.tallies.values(), self.class_groups.get(group, ())
        )

    def divergence(self, other: "Evidence | None") -> float | None:
        if other is None or self.outputs is None or other.outputs is None:
            return None
        return measures.jensen_shannon(self.outputs, other.outputs)

    @cached_property
    def attacks(self) -> dict[str, Attack]:
        """By the prefix of their columns. An attack with too few samples is left out."""
        if not (arrays := self.scores.arrays):
            return {}
        found = {
            "mia": loss_attack(arrays),
            "rmia": self.reference and rmia_attack(arrays, self.reference.arrays),
            "classifier": classifier_attack(arrays),
        }
        return {name: attack for name, attack in found.items() if attack}


@dataclass(frozen=True)
class Baselines:
    """The models that another is judged by."""

    original: Evidence
    retrain: Evidence | None = None
    second: Evidence | None = None
