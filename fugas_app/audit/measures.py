"""The audit's plain metrics. One that does not apply is None, never 0."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from clients.protocol.instructions import Profile, Tally
from clients.protocol.problems import LOSS, NO_CLASS, SQUARED_ERROR
from strategies.core.updates import Vector, Weights, inner, norm


@dataclass(frozen=True)
class Share:
    """A count of hits among a total, such as correct predictions among test samples."""

    hits: int
    total: int

    @property
    def value(self) -> float | None:
        """The hits as a fraction of the total, or None if the total is 0."""
        return self.hits / self.total if self.total else None

    @property
    def error(self) -> float:
        """The standard error, smoothed so that it is not 0 at the ends."""
        smoothed = (self.hits + 1) / (self.total + 2)
        return float(np.sqrt(smoothed * (1 - smoothed) / max(self.total, 1)))


def _pooled(pairs: Iterable[tuple[int, int]]) -> Share:
    listed = list(pairs)
    return Share(sum(hits for hits, _ in listed), sum(total for _, total in listed))


def accuracy(tallies: Iterable[Tally]) -> Share:
    """Pool the clients' accuracy on their retained held-out data."""
    return _pooled(pair for tally in tallies for pair in tally.keep.values())


def held_out_mean(tallies: Iterable[Tally], name: str) -> float | None:
    """Pool a figure such as the loss over the clients' retained held-out data."""
    if not (pairs := [tally.means[name] for tally in tallies if name in tally.means]):
        return None
    values, weights = np.array(pairs).T
    return float(np.average(values, weights=weights))


def utility(tallies: Iterable[Tally]) -> dict[str, float]:
    """Say how well a model serves the retained clients, by those figures that its task has."""
    listed = list(tallies)
    squared = held_out_mean(listed, SQUARED_ERROR)
    found = {
        "accuracy": accuracy(listed).value,
        "loss": held_out_mean(listed, LOSS),
        "rmse": squared and squared**0.5,
    }
    return {name: value for name, value in found.items() if value is not None}


def of_stamped(tallies: Iterable[Tally], count: str) -> Share:
    """Pool the field `count` of the tallies, as a share of the samples that carry the trigger."""
    return _pooled((getattr(tally, count), tally.stamped) for tally in tallies)


def class_accuracy(tallies: Iterable[Tally], classes: Collection[str]) -> Share:
    """Pool the accuracy on the given classes, over retained and forgotten held-out data."""
    tables = (table for tally in tallies for table in (tally.keep, tally.forget))
    return _pooled(pair for table in tables for name, pair in table.items() if name in classes)


def client_spread(tallies: Iterable[Tally]) -> dict[str, float]:
    """Measure how accuracy differs among clients: its standard deviation and its minimum."""
    values = [v for tally in tallies if (v := accuracy([tally]).value) is not None]
    return {"accuracy_std": float(np.std(values)), "worst_accuracy": min(values)} if values else {}


def class_groups(profiles: Sequence[Profile]) -> dict[str, set[str]]:
    """Group the classes: those that leave wholly (F), lose over half (C), and the rest (R)."""
    keep, forget = Counter[str](), Counter[str]()
    for profile in profiles:
        keep.update(profile.keep)
        forget.update(profile.forget)
    if {*keep, *forget} == {NO_CLASS}:
        return {}
    return {
        "f_acc": {name for name in forget if not keep[name]},
        "c_acc": {name for name in keep if forget[name] > keep[name]},
        "r_acc": {name for name in keep if forget[name] <= keep[name]},
    }


def jensen_shannon(first: Vector, second: Vector) -> float:
    """Return the mean divergence, in nats, between matching rows of log-probabilities."""
    p, q = (outputs.astype(np.float64).clip(min=-700) for outputs in (first, second))
    middle = np.logaddexp(p, q) - np.log(2)
    per_sample = (np.exp(p) * (p - middle) + np.exp(q) * (q - middle)).sum(axis=1) / 2
    return max(float(per_sample.mean()), 0.0)


def output_cosine(first: Vector, second: Vector) -> float:
    """Return the mean cosine between two models' probabilities, given as log-probabilities."""
    p, q = np.exp(first.astype(np.float64)), np.exp(second.astype(np.float64))
    lengths = np.linalg.norm(p, axis=1) * np.linalg.norm(q, axis=1)
    return float(np.mean((p * q).sum(axis=1) / lengths))


def weight_cosine(first: Weights, second: Weights) -> float | None:
    """Return the cosine between two models' flattened weights, or None if one is all zeros."""
    a, b = (np.concatenate([array.ravel() for array in weights]) for weights in (first, second))
    lengths = norm(a) * norm(b)
    return inner(a, b) / lengths if lengths else None
