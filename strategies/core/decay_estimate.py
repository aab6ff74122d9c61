"""Estimate the clients' weight decay from their updates, where the server is not told of it.

An update is u = cθ + g, where c is the share of each weight that decay took and g comes from the
data. Regressing u on θ fails, since g leans along θ too. But g is large in few directions of a
weight matrix, while cθ is in all. So c is fitted by generalised least squares, which discounts the
directions in which the clients' g is large. The initial weights serve as its instrument, since what
θ has learnt since is made of earlier g.
"""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from strategies.core.updates import Vector, Weights

ROUNDING = 4e-6
"""How far float32 can move the ratio of an update to its weight, over a round's steps."""
MOST_DECAY = 0.9
_MATRICES, _ROWS, _COLUMNS = 3, 64, 128
_RIDGE, _ITERATIONS = 1e-9, 3


def _block(matrix: Vector) -> Vector:
    rows, columns = matrix.shape
    return matrix[:: -(-rows // _ROWS), :: -(-columns // _COLUMNS)].astype(np.float64)


def _untouched_ratio(weights: Vector, update: Vector) -> float | None:
    """Weights that no sample moved, such as unused embeddings, all show c exactly."""
    ratios = np.sort(update[weights != 0] / weights[weights != 0])
    many = max(32, len(ratios) // 200)
    if len(ratios) <= many:
        return None
    if np.count_nonzero(ratios == 0) > many:
        return 0.0
    widths = ratios[many:] - ratios[:-many]
    low = int(widths.argmin())
    # Among thousands of ordinary ratios, some lie close together by chance.
    usual = (ratios[3 * len(ratios) // 4] - ratios[len(ratios) // 4]) * many / len(ratios)
    return float(ratios[low + many // 2]) if widths[low] < min(ROUNDING, usual / 50) else None


def _whitened(weights: Vector, first: Vector, updates: Vector) -> tuple[Vector, float]:
    """Each client's c from one side of a matrix, and the variance of that estimate."""
    clients, rows, columns = updates.shape
    # The covariance of g needs more samples than it has rows.
    rows = min(rows, max(clients - 1, 1) * columns // 2)
    weights, first, updates = weights[:rows], first[:rows], updates[:, :rows]
    decays, variance = np.zeros(clients), np.inf
    if rows < 3:
        return decays, variance
    own, crossed = weights @ weights.T, updates @ weights.T
    squares = (updates @ updates.transpose(0, 2, 1)).sum(axis=0)
    # Decay is much the same at every client, so their differences show g to begin with.
    mean = updates.mean(axis=0)
    noise = squares - clients * mean @ mean.T if clients > 1 else squares
    for _ in range(_ITERATIONS):
        if (power := np.trace(noise) / rows) <= 0:
            break
        probe = np.linalg.solve(noise + _RIDGE * power * np.eye(rows), first)
        if not (overlap := float(np.vdot(probe, weights))):
            break
        decays = np.tensordot(updates, probe) / overlap
        variance = float(np.vdot(probe, first)) / overlap**2 / (clients * columns)
        mixed = np.tensordot(decays, crossed, 1)
        noise = squares - mixed - mixed.T + (decays @ decays) * own
    return decays, variance


def _from_matrix(start: Vector, first: Vector, ends: Sequence[Vector]) -> Vector | None:
    sides = []
    for turn in (np.asarray, np.transpose):
        weights = _block(turn(start))
        updates = weights - np.array([_block(turn(end)) for end in ends])
        if not (updates.any() and weights.any()):  # A frozen layer says nothing.
            return None
        ratios = (_untouched_ratio(weights, update) for update in updates)
        if len(exact := list(takewhile(lambda c: c is not None, ratios))) == len(ends):
            return np.array(exact)
        sides.append(_whitened(weights, _block(turn(first)), updates))
    decays, variance = min(sides, key=lambda side: side[1])
    return decays if variance < np.inf else None


def estimated_decays(start: Weights, initial: Weights, ends: Sequence[Weights]) -> Vector:
    """For each client, the share c of a weight that decay took on its way from `start`.

    The arrays are 2-D or 1-D. The answer is the median over the largest matrices that trained.
    """
    found: list[Vector] = []
    for place in sorted(range(len(start)), key=lambda place: -start[place].size):
        if start[place].ndim == 2 and len(found) < _MATRICES:
            decays = _from_matrix(start[place], initial[place], [end[place] for end in ends])
            found += [] if decays is None else [decays]
    if not found:
        return np.zeros(len(ends))
    # Of two, the larger matrix's, since a mean would spoil an exact estimate.
    return np.clip(np.median(found, axis=0) if len(found) > 2 else found[0], 0, MOST_DECAY)
