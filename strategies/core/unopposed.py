"""Which part of a leaver's sum to take out of the model, and whose the rest becomes.

For a weight matrix with the inputs as its columns, D = A (I + G/λ)⁻¹, where G = Σ AₖᵀAₖ over the
others. Along inputs where the others also moved, they have pushed back against A already, and
taking it out again would overshoot. Where only A moved is where memorised samples live.
"""

import math
from collections.abc import Collection, Iterable

import numpy as np

from strategies.core.updates import Vector, Weights, norm

RIDGE = 16
"""λ, as a multiple of the mean power of the others' sums."""
LEAST_AGREEMENT = 0.1
"""Where ‖Σ Aₖ‖² / Σ ‖Aₖ‖² is below this, the clients have mostly undone each other's steps."""
WIDEST_BLOCK = 2048


def usual_ridge(sums: Iterable[Vector]) -> float:
    """Where the sums mostly cancel, most of each is opposed, and far less must be taken out."""
    total, power = np.zeros(1, np.float32), 0.0
    for vector in sums:
        total, power = total + vector, power + norm(vector) ** 2
    agreement = norm(total) ** 2 / power if power else 1
    return RIDGE * float(np.clip(agreement / LEAST_AGREEMENT, 1e-3, 1)) ** 2


class _Matrix:
    """The filter of one layer, which takes in the others' sums one at a time."""

    def __init__(self, own: Vector, others: int, transposed: bool, ridge: float) -> None:
        self._multiple = ridge
        self._shape, self._transposed = own.shape, transposed
        self._own = self._rows(own)
        height, width = self._own.shape
        # With few rows, their Gram matrix is the smaller one. That is the dual form.
        self._dual = others * height < min(width, WIDEST_BLOCK)
        self._blocks = 1 if self._dual else math.ceil(width / WIDEST_BLOCK)
        self._stack: list[Vector] = []
        self._grams: dict[int, Vector] = {}
        self._ridge = 0.0

    def _rows(self, array: Vector) -> Vector:
        rows = array.reshape(len(array), -1)
        return rows.T if self._transposed else rows

    def _split(self, rows: Vector) -> list[Vector]:
        return np.array_split(rows, self._blocks, axis=1)

    def _joined(self, blocks: list[Vector]) -> Vector:
        rows = np.hstack(blocks).astype(self._own.dtype)
        return (rows.T if self._transposed else rows).reshape(self._shape)

    def take_in(self, other: Vector) -> None:
        """Add one other client's sum to G."""
        rows = self._rows(other)
        power = float(np.einsum("ij,ij->", rows, rows, dtype=float))
        self._ridge += self._multiple * power / rows.shape[1]
        if self._dual:
            self._stack.append(rows.copy())  # A view would keep the whole sum in memory.
            return
        for place, block in enumerate(self._split(rows)):
            self._grams[place] = self._grams.get(place, 0) + block.T @ block

    def solve(self) -> Vector:
        """Work out D, and let go of what that took."""
        own, ridge = self._own, self._ridge
        if not ridge:
            self._taken = self._split(own)
        elif self._dual:
            rows = np.vstack(self._stack).astype(float)
            mix = np.linalg.solve(rows @ rows.T + ridge * np.eye(len(rows)), rows @ own.T)
            self._taken = [own - mix.T @ rows]
        else:
            self._taken = [
                np.linalg.solve(np.eye(block.shape[1]) + self._grams[place] / ridge, block.T).T
                for place, block in enumerate(self._split(own))
            ]
        self._taken = [block.astype(own.dtype) for block in self._taken]
        self._stack, self._grams = [], {}
        return self._joined(self._taken)

    def passed_to(self, other: Vector) -> Vector:
        """D·AₖᵀAₖ/λ. Over all the others, these add up to A − D."""
        if not self._ridge:
            return np.zeros_like(other)
        pairs = zip(self._taken, self._split(self._rows(other)), strict=True)
        return self._joined([np.linalg.multi_dot([d, a.T / self._ridge, a]) for d, a in pairs])


class Unopposed:
    """The part of the leavers' sum `own` that `count` other clients have not pushed back against.

    `transposed` holds the places of the arrays whose inputs are their rows, such as embeddings.
    A bias counts as a matrix with one input.
    """

    def __init__(
        self,
        own: Weights,
        others: Iterable[Weights],
        count: int,
        transposed: Collection[int] = (),
        ridge: float = RIDGE,
    ) -> None:
        self._matrices = {
            place: _Matrix(array, count, place in transposed, ridge)
            for place, array in enumerate(own)
            if array.ndim and array.size
        }
        self.untouched = [np.ones(array.shape, bool) for array in own]
        """Per array, the weights that none of the others ever moved."""
        for other in others:
            for place, array in enumerate(other):
                self.untouched[place] &= array == 0
                if place in self._matrices:
                    self._matrices[place].take_in(array)
        self.taken = list(own)
        """D. Untouched weights go back whole, as does any array that is not filtered."""
        for place, matrix in self._matrices.items():
            self.taken[place] = np.where(self.untouched[place], own[place], matrix.solve())

    def passed_to(self, other: Weights) -> Weights:
        """Another client's share of what stays in the model.

        What stays is made of the others' own rows, and so carries their data. Unless it is added
        to their sums, each later request leaves more of its leaver behind.
        """
        passed = [np.zeros_like(array) for array in other]
        for place, matrix in self._matrices.items():
            passed[place] = np.where(self.untouched[place], 0, matrix.passed_to(other[place]))
        return passed
