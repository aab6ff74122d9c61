"""Everything that the audit can measure of one model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from clients.protocol.problems import LOSS, SQUARED_ERROR
from clients.protocol.scores import folded
from fugas_app.audit import measures
from fugas_app.audit.attacks import (
    Attack,
    classifier_attack,
    loss_attack,
    min_k_attack,
    rmia_attack,
)
from fugas_app.audit.measures import Share
from fugas_app.audit.ulira import ulira
from fugas_app.store.phase import Scores
from fugas_app.store.shadows import FORGOTTEN, RETAINED, ShadowScores
from strategies.core.updates import Vector


@dataclass(frozen=True, eq=False)
class Evidence:
    """One model's stored scores, and the measures that follow from them."""

    scores: Scores
    class_groups: Mapping[str, set[str]] = field(default_factory=dict)
    reference: Scores | None = None
    """An independent Retrain, for RMIA."""
    shadows: Sequence[ShadowScores] = ()
    """What the same method gave in each shadow training."""

    @property
    def outputs(self) -> Vector | None:
        """The model's log-probabilities on the data to forget, if the clients sent any."""
        return self.scores.arrays.get("member_outputs")

    @property
    def accuracy(self) -> Share:
        """The model's accuracy on the retained clients' held-out data."""
        return measures.accuracy(self.scores.tallies.values())

    @property
    def loss(self) -> float | None:
        """The model's loss on the same data, if its task has no classes."""
        return measures.held_out_mean(self.scores.tallies.values(), LOSS)

    def loss_of(self, other: "Evidence") -> float | None:
        """Return another model's loss in this one's unit. Retrain can rescale a target."""
        own, theirs = (
            measures.held_out_mean(model.scores.tallies.values(), SQUARED_ERROR)
            for model in (self, other)
        )
        return self.loss * theirs / own if self.loss and own and theirs else other.loss

    def stamped(self, count: str) -> Share:
        """Return the field `count` of the tallies, as a share of the samples with the trigger."""
        return measures.of_stamped(self.scores.tallies.values(), count)

    def classes(self, group: str) -> Share:
        """Return the accuracy on one of the groups of `measures.class_groups`."""
        return measures.class_accuracy(
            self.scores.tallies.values(), self.class_groups.get(group, ())
        )

    def divergence(self, other: "Evidence | None") -> float | None:
        """Return the JS divergence between two models' outputs on the data to forget."""
        pair = self.outputs_beside(other) if other else None
        return measures.jensen_shannon(*pair) if pair else None

    def outputs_beside(self, other: "Evidence") -> tuple[Vector, Vector] | None:
        """Return both models' outputs on the data to forget, with columns that match."""
        ours, theirs = self.outputs, other.outputs
        if ours is None or theirs is None:
            return None
        if ours.shape == theirs.shape:
            return ours, theirs
        labels = self.scores.arrays["member_labels"]  # An earlier release stored all classes.
        return folded(ours, labels), folded(theirs, labels)

    @cached_property
    def attacks(self) -> dict[str, Attack]:
        """The membership attacks, by the prefix of their columns, if they had enough samples."""
        if not (arrays := self.scores.arrays):
            return {}
        found = {
            "mia": loss_attack(arrays),
            "rmia": self.reference and rmia_attack(arrays, self.reference.arrays),
            "classifier": classifier_attack(arrays),
            "min_k": min_k_attack(arrays),
        }
        return {name: attack for name, attack in found.items() if attack}

    @cached_property
    def ulira(self) -> dict[str, Attack]:
        """U-LiRA on the forgotten samples and on the retained, if there are enough shadows."""
        parts = (FORGOTTEN, RETAINED)
        found = {part: ulira([shadow.margins[part] for shadow in self.shadows]) for part in parts}
        return {part: attack for part, attack in found.items() if attack}


@dataclass(frozen=True)
class Baselines:
    """The models that another is judged by."""

    original: Evidence
    retrain: Evidence | None = None
    second: Evidence | None = None
    looks: int = 1
    """How many attempts at the request share the 5% risk of the verdict's bounds."""
    trusts_canaries: bool = True
    """Whether the method is one under which canaries and ordinary data go together."""
    starts_clean: bool = True
    """Whether the starting weights never saw the data. Canaries only came after them."""
