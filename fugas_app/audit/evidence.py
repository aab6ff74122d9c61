"""Everything that the audit can measure of one model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from clients.common.errors import listing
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

    def caveats(self) -> Iterator[str]:
        """What kept a probe from looking."""
        if unlike := [client for client, tally in self.scores.tallies.items() if tally.unlike]:
            yield (
                f"The training set of client {listing(unlike)} augments in a way that cannot be "
                "turned off, so no membership attack was run on it. Use data.augment, or keep the "
                "transform in an attribute that the test set has too."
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

    def metrics(self) -> dict[str, float]:
        tallies, arrays = self.scores.tallies.values(), self.scores.arrays
        values: dict[str, float | None] = {
            **measures.headline(tallies),
            **measures.client_spread(tallies),
        }
        if self.class_groups.get("f_acc") or self.class_groups.get("c_acc"):
            values |= {group: self.classes(group).value for group in self.class_groups}
        if self.outputs is not None:
            hits = self.outputs.argmax(axis=1) == arrays["member_labels"]
            values["forget_accuracy"] = float(hits.mean())
        for name, attack in self.attacks.items():
            figures = {"auc": attack.auc, "auc_low": attack.low, "auc_high": attack.high}
            figures |= {"tpr_at_1pct": attack.tpr, **attack.decisions}
            values |= {f"{name}_{figure}": value for figure, value in figures.items()}
        return {name: value for name, value in values.items() if value is not None}
