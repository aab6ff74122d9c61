"""The projections that methods share. Each works on inner products, one per pair of clients."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from strategies.core.errors import DivergedError, RoundError
from strategies.core.updates import Updates, Vector, norm

TOLERANCE = 1e-5
"""How far a constraint may be missed, relative to the length of the vector before projection."""


@dataclass(frozen=True)
class UnitProblem:
    """Inner products of the non-zero rows and a vector, all scaled to length 1.

    Updates can be as small as 1e-8, where a solver's absolute tolerance would accept anything.
    """

    vector: Vector
    """The vector as it was before scaling."""
    length: float
    gram: Vector
    cosines: Vector
    inverse_lengths: Vector

    @classmethod
    def of(cls, vector: Vector, rows: Updates, plus: Vector | None = None) -> "UnitProblem":
        """Build the problem for `vector`, plus the rows with the weights `plus`."""
        weights = np.zeros(len(rows)) if plus is None else plus
        vector, dots, gram = rows.moved(vector, weights, gram=True)
        length, lengths = norm(vector), np.sqrt(np.diag(gram))
        if not (np.isfinite(gram).all() and np.isfinite(dots).all() and np.isfinite(length)):
            raise DivergedError("the updates are too large to be projected")
        inverse = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
        cosines = dots * inverse / (length or 1)
        return cls(vector, length, gram * np.outer(inverse, inverse), cosines, inverse)

    def weights(self, unit_weights: Vector) -> Vector:
        """Turn weights of the scaled rows into weights of the real ones."""
        return unit_weights * (self.inverse_lengths * self.length)


def _dual_solutions(problem: UnitProblem) -> Iterator[Vector]:
    """argmin ½vᵀ(GGᵀ)v + (Gb)ᵀv over v ≥ 0: by OSQP, then by an exact active-set method."""
    from qpsolvers import solve_qp
    from scipy.sparse import csc_matrix

    with warnings.catch_warnings(action="ignore"):
        solution = solve_qp(
            csc_matrix(problem.gram),
            problem.cosines,
            lb=np.zeros(len(problem.cosines)),
            solver="osqp",
            eps_abs=1e-10,
            eps_rel=1e-10,
            max_iter=20_000,
            adaptive_rho_interval=25,  # Its default can follow the clock, which varies the bits.
        )
    if solution is not None:
        yield solution.clip(min=0)

    # Nearly opposed rows leave a thin wedge, on which OSQP's iterations stall.
    from scipy.optimize import nnls

    values, basis = np.linalg.eigh(problem.gram)
    kept = values > 1e-14
    roots, basis = np.sqrt(values[kept]), basis[:, kept]
    try:
        yield nnls((basis * roots).T, -(problem.cosines @ basis) / roots, maxiter=10_000)[0]
    except RuntimeError:
        return


def project_onto_cone(
    vector: Vector, rows: Updates, plus: Vector | None = None
) -> tuple[Vector, int]:
    """Find the nearest vector to b that opposes no row, and count the constraints that bind.

    b is `vector`, plus the rows with the weights `plus`. This solves min ½‖g − b‖² subject to Gg ≥
    0 through its dual, and checks the result itself.
    """
    problem = UnitProblem.of(vector, rows, plus)
    if problem.cosines.min(initial=0) >= 0:
        return problem.vector, 0
    for dual in _dual_solutions(problem):
        result, dots, _ = rows.moved(problem.vector, problem.weights(dual), gram=False)
        share = norm(result) / problem.length
        binding = dual > TOLERANCE
        if share < TOLERANCE:
            return np.zeros_like(result), int(binding.sum())
        slack = dots * problem.inverse_lengths / problem.length
        if slack.min() >= -TOLERANCE * share and np.abs(slack[binding]).max(initial=0) <= TOLERANCE:
            return result, int(binding.sum())
    if not rows.exact:
        rows.exact = True
        return project_onto_cone(vector, rows, plus)
    raise RoundError("no solver found a step that shields every retained client; none was taken")


def span_weights(vector: Vector, rows: Updates) -> Vector:
    """Find the weights with which the rows add up nearest to a vector, by least squares."""
    problem = UnitProblem.of(vector, rows)
    inverse = np.linalg.pinv(problem.gram, rcond=1e-12 if rows.exact else 1e-6, hermitian=True)
    return problem.weights(inverse @ problem.cosines)


def remove_span(vector: Vector, rows: Updates) -> Vector:
    """Return the part of a vector that is orthogonal to every row, or zero if that is rounding."""
    result = vector
    # The second pass removes what rounding left of the span, which rescaling would magnify.
    for _ in range(2):
        result = rows.combine(-span_weights(result, rows), plus=result)
    return result if norm(result) > TOLERANCE * norm(vector) else np.zeros_like(result)


def with_norm_of(model: Vector, vector: Vector) -> Vector:
    """Scale `vector` to the length of the first argument. A zero vector stays zero."""
    length = norm(vector)
    return vector * (norm(model) / length) if length else vector


def guarded_mean(rows: Updates, away: Vector) -> tuple[Vector, int]:
    """Take the weighted mean, after updates that lead back along `away` lose that component.

    Each update keeps its norm. Also returns how many updates were turned.
    """
    cosines = rows.cosines(away)[0].clip(0, 1)
    if not cosines.any():
        return rows.weighted_mean(), 0
    lengths = np.linalg.norm(rows.layer_norms(), axis=1)
    sines = np.sqrt(1 - cosines**2)
    # An update that points straight back has no direction left to keep.
    weights = np.divide(rows.shares, sines, out=np.zeros_like(sines), where=sines > 1e-3)
    along = float(weights @ (cosines * lengths)) / norm(away)
    return rows.combine(weights, plus=-along * away), int((cosines > 0).sum())
