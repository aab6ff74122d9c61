"""The record of what each contributor has added to the model.

The model is its first weights less the contributors' sums: θ = θ_init − Σ Aₖ. Today a contributor
is one client. Only this class changes a sum, so only this class has to keep that identity true.
"""

from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import NamedTuple

import numpy as np

from strategies.core.updates import Updates, Vector


class Sum(NamedTuple):
    """All that one contributor has added to the model."""

    vector: Vector
    """Σ pₖuₖ over the rounds, on the trainable weights."""
    loss: float
    """The contributor's mean training loss in the last of those rounds."""


class Contributions(MutableMapping[str, Sum]):
    """Keeps one sum per contributor, in a dict or in any mapping that stores them on disk."""

    def __init__(self, store: MutableMapping[str, Sum] | None = None) -> None:
        self.store = {} if store is None else store

    @classmethod
    def of(cls, record: Mapping[str, Sum]) -> "Contributions":
        """Wrap a user's own dict, which goes on to hold the sums."""
        if isinstance(record, Contributions):
            return record
        return cls(record if isinstance(record, MutableMapping) else dict(record))

    def add(self, updates: Updates, weights: Vector, losses: Mapping[str, float]) -> None:
        """Book a round in which each update entered the step with the given weight."""
        for client, weight, update in zip(updates.clients, weights.tolist(), updates, strict=True):
            update *= weight
            if client in self:
                update += self[client].vector
            self[client] = Sum(update, losses[client])

    def total(self, contributors: Collection[str] | None = None) -> Vector:
        """Add up the sums of these contributors, or of all. With none, it is a single zero."""
        chosen = [name for name in self if contributors is None or name in contributors]
        return sum((self[name].vector for name in chosen), np.zeros(1, np.float32))

    def take_back(self, contributors: Collection[str]) -> None:
        """Note that these contributors' sums have left the model, so that they begin anew."""
        for name in filter(self.__contains__, contributors):
            vector, loss = self[name]
            self[name] = Sum(np.zeros_like(vector), loss)

    def balance(self, wanted: Vector, counts: Mapping[str, int]) -> None:
        """Make the sums add up to `wanted`, by sharing out the difference by sample counts.

        The difference is what is in the model but in nobody's sum. Left by itself, it could be
        worked out from the model and the sums, and after a request it is the leaving client's.
        """
        rest, samples = wanted - self.total(), sum(counts.get(name, 0) for name in self)
        for name in filter(counts.get, self):
            vector, loss = self[name]
            self[name] = Sum(vector + counts[name] / samples * rest, loss)

    def __getitem__(self, contributor: str) -> Sum:
        return self.store[contributor]

    def __setitem__(self, contributor: str, value: Sum) -> None:
        self.store[contributor] = value

    def __delitem__(self, contributor: str) -> None:
        del self.store[contributor]

    def __contains__(self, contributor: object) -> bool:
        return contributor in self.store

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.store))

    def __len__(self) -> int:
        return len(self.store)
