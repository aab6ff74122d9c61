"""Membership attacks: can the data to forget be told from unseen data of the same kind?"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from clients.protocol.problems import MIN_K
from clients.protocol.scores import Arrays, log_likelihood, people, top_outputs
from strategies.core.updates import Vector

FEWEST_SAMPLES = 20
RESAMPLES = 400
RMIA_OFFLINE_FACTOR = 0.3
Sides = tuple[Vector, Vector]
"""One value for each member, and one for each unseen sample."""


@dataclass(frozen=True)
class Attack:
    """How well one membership attack tells the data to forget from unseen data."""

    auc: float
    low: float
    high: float
    """With `low`, the 95% bootstrap interval."""
    tpr: float
    """The true-positive rate at 1% false positives."""
    curve: tuple[Vector, Vector] = field(repr=False)
    more: dict[str, float] = field(default_factory=dict)
    """The figures that only this attack has."""

    @property
    def error(self) -> float:
        """The standard error of the AUC, as its bootstrap interval implies it."""
        return (self.high - self.low) / (2 * 1.96)

    def figures(self, prefix: str) -> dict[str, float]:
        """Name its figures as columns of results.csv."""
        own = {"auc": self.auc, "auc_low": self.low, "auc_high": self.high, "tpr_at_1pct": self.tpr}
        return {f"{prefix}_{name}": value for name, value in (own | self.more).items()}


def matching_weights(member_groups: Vector, unseen_groups: Vector) -> tuple[Vector, Vector]:
    """Weigh the samples so that both sides have one mix of classes.

    Otherwise an attack would score by telling easy classes from hard ones. A group that only one
    side has gets the weight 0.
    """
    size = int(max(member_groups.max(initial=0), unseen_groups.max(initial=0))) + 1
    members, unseen = (np.bincount(g, minlength=size) for g in (member_groups, unseen_groups))
    ratio = members / np.maximum(unseen, 1)
    return (unseen > 0)[member_groups].astype(float), ratio[unseen_groups]


def by_person(values: Vector, owners: Vector, weights: Vector | None = None) -> Vector:
    """Return the weighted mean of each person who has weight. Their rows are one observation."""
    weights = np.ones(len(values)) if weights is None else weights
    sums, totals = np.bincount(owners, weights * values), np.bincount(owners, weights)
    return sums[totals > 0] / totals[totals > 0]


def _of_people(
    scores: Sides, groups: Sides, owners: Sides, weights: Sides
) -> tuple[Vector, Vector]:
    """Score each person by their rows' mean rank, where a row is ranked within its group."""
    from scipy.stats import rankdata

    values, classes = np.concatenate(scores), np.concatenate(groups)
    ranks = np.zeros(len(values))
    for rows in (classes == group for group in np.unique(classes)):
        ranks[rows] = (rankdata(values[rows]) - 0.5) / rows.sum()
    sides = zip(np.split(ranks, [len(scores[0])]), owners, weights, strict=True)
    members, unseen = (by_person(own, whose, 1.0 * (weight > 0)) for own, whose, weight in sides)
    return members, unseen


def _interval(members: Vector, unseen: Vector, weights: Vector) -> tuple[float, float]:
    rng = np.random.default_rng(0)
    order = np.argsort(unseen)
    ranks = [np.searchsorted(unseen[order], members, side) for side in ("left", "right")]
    drawn_members, drawn_unseen = (
        rng.multinomial(n, np.full(n, 1 / n), size=RESAMPLES) for n in (len(members), len(unseen))
    )
    below = np.pad(np.cumsum(drawn_unseen * weights[order], axis=1), ((0, 0), (1, 0)))
    beaten = (below[:, ranks[0]] + below[:, ranks[1]]) / 2 / below[:, -1:]
    low, high = np.quantile((beaten * drawn_members).sum(axis=1) / len(members), [0.025, 0.975])
    return float(low), float(high)


def judge_scores(
    members: Vector,
    unseen: Vector,
    groups: Sides,
    threshold: float | None = None,
    owners: Sides | None = None,
) -> Attack | None:
    """Grade scores that should be higher for members. None if there are too few to say.

    If some rows have the same of these `owners`, it is the people who are graded.
    """
    # Late, since every command reads the probes' columns, and a refusal must be quick.
    from sklearn.metrics import auc, roc_curve

    kept, weights = matching_weights(*groups)
    if min(np.count_nonzero(kept), np.count_nonzero(weights)) < FEWEST_SAMPLES:
        return None
    decisions = {}
    if threshold is not None:
        hits = np.average(members > threshold, weights=kept)
        alarms = np.average(unseen > threshold, weights=weights)
        decisions["accuracy"] = float(hits + 1 - alarms) / 2
        if hits + alarms:
            decisions["precision"] = float(hits / (hits + alarms))
    if owners and any(len(np.unique(side)) < len(side) for side in owners):
        members, unseen = _of_people((members, unseen), groups, owners, (kept, weights))
        kept, weights = np.ones(len(members)), np.ones(len(unseen))
    members, unseen, weights = members[kept > 0], unseen[weights > 0], weights[weights > 0]
    if min(len(members), len(unseen)) < FEWEST_SAMPLES:
        return None
    truth = np.r_[np.ones(len(members)), np.zeros(len(unseen))]
    fpr, tpr, _ = roc_curve(
        truth, np.r_[members, unseen], sample_weight=np.r_[np.ones(len(members)), weights]
    )
    low, high = _interval(members, unseen, weights)
    return Attack(
        float(auc(fpr, tpr)), low, high, float(tpr[fpr <= 0.01].max()), (fpr, tpr), decisions
    )


def _groups(arrays: Arrays) -> tuple[Vector, Vector]:
    return arrays["member_groups"], arrays["unseen_groups"]


def owners_of(arrays: Arrays) -> Sides:
    """Number the people among the members, and those among the unseen samples."""
    return people(arrays, "member"), people(arrays, "unseen")


def _judged(arrays: Arrays, score: Callable[[str], Vector]) -> Attack | None:
    return judge_scores(score("member"), score("unseen"), _groups(arrays), None, owners_of(arrays))


def loss_attack(arrays: Arrays) -> Attack | None:
    """Run the attack that takes a sample with a low loss for a member."""
    return _judged(arrays, lambda kind: log_likelihood(arrays, kind))


def min_k_attack(arrays: Arrays) -> Attack | None:
    """Run Min-K% (Shi et al., 2024), which goes by a text's least likely tokens."""
    if f"member_{MIN_K}" not in arrays:
        return None
    return _judged(arrays, lambda kind: -arrays[f"{kind}_{MIN_K}"])


def rmia_attack(arrays: Arrays, reference: Arrays) -> Attack | None:
    """Offline RMIA (Zarifzadeh et al., 2024), with one reference model that never saw the data.

    RMIA scores a sample by the share of a population whose likelihood ratio it beats. That share
    grows with the ratio, so ranking by the ratio gives its ROC curve without fitting a population.
    """

    def ratio(kind: str) -> Vector:
        a = RMIA_OFFLINE_FACTOR
        outside = np.exp(log_likelihood(reference, kind))
        return log_likelihood(arrays, kind) - np.log(((1 + a) * outside + 1 - a) / 2)

    return _judged(arrays, ratio)


def classifier_attack(arrays: Arrays) -> Attack | None:
    """Fit a classifier to half of the people's sorted probabilities, and grade it on the rest."""
    if "member_outputs" not in arrays:
        return None
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    rng = np.random.default_rng(0)
    features, fitted = [], []
    owners = owners_of(arrays)
    for kind, groups, whose in zip(("member", "unseen"), _groups(arrays), owners, strict=True):
        top = top_outputs(arrays, kind).astype(np.float64).clip(min=-50)
        features.append(np.hstack([np.exp(top), top]))
        firsts = groups[np.unique(whose, return_index=True)[1]]
        fitted.append(np.isin(whose, np.lexsort((rng.random(len(firsts)), firsts))[::2]))
    member_groups, unseen_groups = _groups(arrays)
    weights = matching_weights(member_groups[fitted[0]], unseen_groups[fitted[1]])
    if min(np.count_nonzero(side) for side in weights) < FEWEST_SAMPLES:
        return None
    inputs = np.vstack([side[half] for side, half in zip(features, fitted, strict=True)])
    truth = np.r_[np.ones(len(weights[0])), np.zeros(len(weights[1]))]
    scaler = StandardScaler().fit(inputs)
    with warnings.catch_warnings(action="ignore"):
        model = LogisticRegression(max_iter=300)
        model.fit(scaler.transform(inputs), truth, sample_weight=np.concatenate(weights))
    members, unseen = (
        model.decision_function(scaler.transform(side[~half]))
        for side, half in zip(features, fitted, strict=True)
    )
    graded = member_groups[~fitted[0]], unseen_groups[~fitted[1]]
    return judge_scores(members, unseen, graded, 0, (owners[0][~fitted[0]], owners[1][~fitted[1]]))
