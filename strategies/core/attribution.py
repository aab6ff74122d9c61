"""Work out whose each step is, for a strategy of which only the input and output are known.

Each round's step s = θ − θ′ is fitted as s = D·(b·m + Σ aₖuₖ), where uₖ are the clients' updates
and m is the bracket of the round before. That covers any weighted mean and server momentum. D is 1,
or for Flower's adaptive strategies a gain per weight. What the fit leaves over is nobody's.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from strategies.core.contributions import Contributions, Momentum
from strategies.core.decay_estimate import ROUNDING, estimated_decays
from strategies.core.layout import Layout, flattened
from strategies.core.updates import RoundUpdates, Updates, Vector, Weights, norm, single_threaded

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
        self._momentum = np.zeros_like(model) + record.total_momentum()
        self._explained = record.start(model) - record.total()

    def unattributed(self, model: Vector) -> float:
        """The share of what the model has learnt that is in nobody's sum."""
        learnt = norm(self.record.start(model) - model) + 1e-3 * norm(model)
        return norm(model - self._explained) / learnt if learnt else 0.0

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
            rule = Momentum(fit.momentum, gain, cap)
            self._momentum = self.record.add_with_momentum(booked, fit.weights, before, rule)
            self._explained = self._explained - gain * self._momentum
        else:
            step = self.record.add(booked, fit.weights, lambda: before)
            gap = (1 - booked.decay(fit.weights)) * (self._explained - before)
            self._explained = before - step + gap
        return fit, float(updates.shares @ decays)
