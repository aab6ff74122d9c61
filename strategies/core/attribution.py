"""Work out whose each step is, for a strategy of which only the input and output are known.

Each round's step s = θ − θ′ is fitted as s = D·(b·m + Σ aₖuₖ), where uₖ are the clients' updates
and m is the bracket of the round before. That covers any weighted mean and server momentum. D is 1,
or for Flower's adaptive strategies a gain per weight. What the fit leaves over is nobody's.

An update is u = cθ + g, where c is the share of each weight that decay took and g comes from the
data. Regressing u on θ fails, since g leans along θ too. But g is large in few directions of a
weight matrix, while cθ is in all. So c is fitted by generalised least squares, which discounts the
directions in which the clients' g is large. The initial weights serve as its instrument, since what
θ has learnt since is made of earlier g.
"""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from strategies.core.contributions import Contributions, Momentum
from strategies.core.layout import Layout, flattened
from strategies.core.updates import RoundUpdates, Updates, Vector, Weights, norm, single_threaded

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


_FITTED_WEIGHTS = 1 << 14
_WEIGHTS_PER_UNKNOWN = 10


class AdaptiveGain(NamedTuple):
    """How FedAdam and its kin scale their first moment."""

    gain: Vector
    """1 / (√v + τ), per weight."""
    momentum: float


class StepFit(NamedTuple):
    """The coefficients of one round's step."""

    weights: Vector
    """aₖ."""
    momentum: float
    """b."""
    by_samples: bool
    """Whether the aₖ are in proportion to the clients' samples, as in FedAvg."""


def fit_step(step: Vector, rows: Vector, shares: Vector, earlier: Vector, slack: float) -> StepFit:
    """Find the simplest rule that gives `step` from the updates in `rows`, to within `slack`."""

    def solved(columns: Vector) -> tuple[Vector, bool]:
        found = np.linalg.lstsq(columns.T, step, rcond=1e-7)[0]
        return found, norm(step - found @ columns) <= slack

    mean = shares @ rows
    if norm(step - mean) <= slack:
        return StepFit(shares, 0, True)
    (rate, momentum), is_exact = solved(np.array([mean, earlier]))
    # With few weights, a coefficient for each client would fit any step.
    if not is_exact and len(step) >= _WEIGHTS_PER_UNKNOWN * (len(rows) + 1):
        own, fits = solved(np.vstack([rows, earlier]))
        if fits:
            return StepFit(own[:-1], float(own[-1]), False)
    return StepFit(rate * shares, float(momentum), is_exact)


class Attribution:
    """Books the rounds of any strategy, and follows how well the sums account for the model."""

    def __init__(self, record: Contributions, model: Vector) -> None:
        self.record = record
        self._rule: Momentum | None = None
        self._momentum = np.zeros_like(model) + record.total_momentum()
        self._explained = record.start(model) - record.total()

    def unattributed(self, model: Vector) -> float:
        """The share of what the model has learnt that is in nobody's sum."""
        learnt = norm(self.record.start(model) - model) + 1e-3 * norm(model)
        return norm(model - self._explained) / learnt if learnt else 0.0

    def finish(self) -> None:
        """Make each sum say what its site has added so far, for a model that is final."""
        if self._rule:
            self.record.recall(list(self.record), self._rule)

    def _fit(self, before: Vector, after: Vector, updates: Updates, gain: Vector) -> StepFit:
        some = slice(None, None, -(-len(before) // _FITTED_WEIGHTS) | 1)
        scale = np.broadcast_to(gain, before.shape)[some].astype(float)
        step = before[some].astype(float) - after[some]
        rows = np.array([scale * update[some] for update in updates])
        slack = 1e-3 * norm(step) + 1e-6 * norm(before[some])
        return fit_step(step, rows, updates.shares, scale * self._momentum[some], slack)

    def add_round(
        self,
        start: Weights,
        ends: Mapping[str, Weights],
        counts: Mapping[str, float],
        result: Vector,
        stateful: bool = False,
        adaptive: AdaptiveGain | None = None,
    ) -> tuple[StepFit, float]:
        """Book a round from `start` to `result`. Returns its fit, and the clients' mean decay.

        Only a `stateful` strategy can have momentum, which takes a second vector per client.
        """
        sites, before = sorted(ends), flattened(start).astype(result.dtype, copy=False)
        flat = [[array.reshape(-1) for array in ends[site]] for site in sites]
        updates = Updates([a.reshape(-1) for a in start], flat, sites, [counts[s] for s in sites])
        gain = adaptive.gain if adaptive else np.ones(1, before.dtype)
        assert self.record.initial is not None
        first = Layout((True,) * len(start)).shaped(self.record.initial, start)
        with single_threaded():
            fit = self._fit(before, result, updates, gain)
            decays = estimated_decays(start, first, [ends[site] for site in sites])
        taken = {s: (c, ROUNDING) for s, c in zip(sites, decays.tolist(), strict=True) if c}
        booked = RoundUpdates(Updates([], []), updates, decays=taken)
        if stateful:
            cap = abs(fit.weights.sum()) / (1 - adaptive.momentum) if adaptive else None
            self._rule = rule = Momentum(fit.momentum, gain, cap)
            self._momentum = self.record.add_with_momentum(booked, fit.weights, before, rule)
            self._explained = self._explained - gain * self._momentum
        else:
            step = self.record.add(booked, fit.weights, lambda: before)
            gap = (1 - booked.decay(fit.weights)) * (self._explained - before)
            self._explained = before - step + gap
        return fit, float(updates.shares @ decays)
