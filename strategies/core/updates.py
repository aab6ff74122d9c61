"""Clients' updates as the rows of a matrix that is never built.

A round's replies are the largest thing the server holds. Each product below walks over them in
column blocks, so it needs little more memory than its result. Blocks are summed in a fixed order
with single-threaded BLAS, so the bits do not depend on the number of cores.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

Vector = NDArray[Any]
Weights = list[NDArray[Any]]
T = TypeVar("T")

BLOCK_VALUES = 1 << 20
SMALL_VALUES = 1 << 24
"""Up to this many values, products are taken in float64 throughout."""


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


def single_threaded() -> AbstractContextManager[Any]:
    """Limit BLAS to one thread within a `with` block, so that its sums have one order."""
    return _blas().limit(limits=1, user_api="blas")


def inner(first: Vector, second: Vector) -> float:
    """Return the inner product of two vectors, summed in float64."""
    return float(np.einsum("i,i->", first, second, dtype=np.float64))


def norm(vector: Vector) -> float:
    """Return a vector's Euclidean length, summed in float64."""
    return float(np.sqrt(inner(vector, vector)))


class Products(NamedTuple):
    """The result of `Updates.moved`: a vector, with inner products from the same pass."""

    vector: Vector
    dots: Vector
    """Its inner product with each row."""
    gram: Vector
    """The rows' inner products with each other, if they were asked for."""


class Updates:
    """Rows uₖ = θ − θₖ over the trainable parameters, so that a step is θ ← θ − g."""

    def __init__(
        self,
        start: Sequence[Vector],
        ends: Sequence[Sequence[Vector]],
        clients: Sequence[str] = (),
        counts: Sequence[float] = (),
    ) -> None:
        self._start, self._ends = start, ends
        self.clients = tuple(clients)
        self.counts = np.array(counts if len(counts) else [1] * len(ends), dtype=np.float64)
        self.layers = np.cumsum([0, *(len(layer) for layer in start)])
        """Where each layer starts in a vector, and where the last ends."""
        self.size = int(self.layers[-1])
        self.exact = len(ends) * self.size <= SMALL_VALUES
        self._squares: Vector | None = None
        self._dtype = np.result_type(np.float32, *{layer.dtype for layer in start})

    @classmethod
    def of(cls, rows: Vector, counts: Sequence[float] = ()) -> "Updates":
        """Wrap a plain matrix, each of whose rows is one update."""
        return cls([np.zeros(rows.shape[1], rows.dtype)], [[-row] for row in rows], (), counts)

    def __len__(self) -> int:
        return len(self._ends)

    def __iter__(self) -> Iterator[Vector]:
        """Each update as a vector, one at a time."""
        for end in self._ends:
            pairs = zip(self._start, end, strict=True)
            yield np.concatenate([np.subtract(a, b, dtype=self._dtype) for a, b in pairs])

    def __add__(self, other: "Updates") -> "Updates":
        ends, clients = [*self._ends, *other._ends], self.clients + other.clients
        return Updates(self._start, ends, clients, [*self.counts, *other.counts])

    @property
    def shares(self) -> Vector:
        """pₖ: each client's share of the samples."""
        return self.counts / self.counts.sum()

    def _walk(self, work: Callable[[Vector, slice, int], T]) -> Iterator[T]:
        """Apply `work` to each block of columns, with its place in a vector and its layer."""
        width = max(4096, BLOCK_VALUES // max(len(self), 1))
        spans = [
            (layer, low, min(low + width, len(start)))
            for layer, start in enumerate(self._start)
            for low in range(0, len(start), width)
        ]

        def visit(span: tuple[int, int, int]) -> T:
            layer, low, high = span
            block = np.empty((len(self), high - low), np.float64 if self.exact else self._dtype)
            if len(self):
                np.concatenate([end[layer][low:high] for end in self._ends], out=block.reshape(-1))
            offset = int(self.layers[layer])
            with np.errstate(over="ignore", invalid="ignore"):
                np.subtract(self._start[layer][low:high], block, out=block)
                return work(block, slice(offset + low, offset + high), layer)

        if len(self) * self.size <= BLOCK_VALUES:  # Starting threads would take longer.
            with single_threaded():
                yield from map(visit, spans)
            return
        threads = min(os.cpu_count() or 1, 8)
        with single_threaded(), ThreadPoolExecutor(threads) as pool:
            for first in range(0, len(spans), 16 * threads):
                yield from pool.map(visit, spans[first : first + 16 * threads])

    def combine(self, weights: Vector, plus: Vector | None = None) -> Vector:
        """Return Σ wₖuₖ, plus a vector if one is given. `weights` may have a column per layer."""
        result = np.empty(self.size, self._dtype)

        def work(block: Vector, place: slice, layer: int) -> None:
            column = weights if weights.ndim == 1 else weights[:, layer]
            total = column.astype(block.dtype) @ block
            result[place] = total if plus is None else total + plus[place]

        list(self._walk(work))
        return result

    def mean(self) -> Vector:
        """Return the plain mean of the updates, in which every client counts alike."""
        return self.combine(np.full(len(self), 1 / max(len(self), 1)))

    def weighted_mean(self) -> Vector:
        """Return FedAvg's step Σ pₖuₖ, in which each client counts by its samples."""
        return self.combine(self.shares)

    def moved(self, vector: Vector, weights: Vector, gram: bool) -> "Products":
        """Compute vector + Σ wₖuₖ and its inner products in one pass, summed in float64."""
        result = np.empty(self.size, np.result_type(self._dtype, vector))
        count = len(self) if gram else 0

        def work(block: Vector, place: slice, _: int) -> tuple[Vector, Vector]:
            result[place] = weights.astype(block.dtype) @ block + vector[place]
            return block @ result[place], block[:count] @ block[:count].T

        dots, products = np.zeros(len(self)), np.zeros((count, count))
        for dot, product in self._walk(work):
            dots += dot
            products += product
        if gram:
            self._squares = np.diag(products)
        return Products(result, dots, products)

    def layer_norms(self) -> Vector:
        """Return the norm of each update in each layer: a row per update, a column per layer."""
        squares = np.zeros((len(self), len(self._start)))
        for layer, part in self._walk(lambda b, _, layer: (layer, np.einsum("ij,ij->i", b, b))):
            squares[:, layer] += part
        return np.sqrt(squares)

    def cosines(self, *vectors: Vector) -> Vector:
        """Return a row per vector, with its cosine to each update, or 0 where either is zero."""
        known = self._squares

        def work(block: Vector, place: slice, _: int) -> Vector:
            squares = np.einsum("ij,ij->i", block, block) if known is None else np.zeros(len(self))
            return np.array([squares, *(block @ vector[place] for vector in vectors)])

        sums = np.zeros((1 + len(vectors), len(self)))
        for part in self._walk(work):
            sums += part
        self._squares = sums[0] if known is None else known
        lengths = np.outer([norm(vector) for vector in vectors], np.sqrt(self._squares))
        return np.divide(sums[1:], lengths, out=np.zeros_like(lengths), where=lengths > 0)


@dataclass(frozen=True)
class RoundUpdates:
    """A round's accepted updates, sorted by client id."""

    forgetting: Updates
    retained: Updates
    notes: dict[str, float] = field(default_factory=dict)
    """Numbers that a method wants in the round's record."""
    losses: Mapping[str, float] = field(default_factory=dict)
    """Each retained client's mean loss over its work."""
    decays: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Under weight decay: the share of each weight that it took at a client, and its rounding."""

    def decay(self, weights: Vector) -> float:
        """The share of the model that decay takes, in this mix of the retained updates."""
        pairs = zip(self.retained.clients, weights.tolist(), strict=True)
        return min(sum(w * self.decays[c][0] for c, w in pairs if c in self.decays), 1 - 1e-6)

    @property
    def everyone(self) -> Updates:
        """The retained clients' updates, followed by the forgetting clients'."""
        return self.retained + self.forgetting
