"""Reduce a symmetric matrix G to QTQᵀ with a tridiagonal T, so that each ridge is cheap to try.

That is the first step of an eigendecomposition, and spares the greater part of its work.
"""

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal, lapack, solve_banded

from strategies.core.updates import Vector

_BLOCK = 64
"""LAPACK works in blocks only if it is given room for so many columns."""


class Tridiagonal:
    """A symmetric matrix in that form. The matrix that it is made from is overwritten."""

    def __init__(self, matrix: Vector) -> None:
        packed, self._diagonal, self._beside, self._factors, _ = lapack.dsytrd(
            matrix.T, lower=True, lwork=_BLOCK * len(matrix), overwrite_a=True
        )
        self._reflectors = np.asfortranarray(packed[1:, :-1])

    def eigenvalues(self) -> Vector:
        """Return the matrix's eigenvalues."""
        return eigvalsh_tridiagonal(self._diagonal, self._beside, lapack_driver="sterf")

    def rotated(self, columns: Vector, back: bool = False) -> Vector:
        """Return Qᵀ times the columns, or with `back` Q times them."""
        if len(columns) == 1:
            return columns
        room, way = _BLOCK * (columns.shape[1] + _BLOCK + 1), "N" if back else "T"
        rest = lapack.dormqr("L", way, self._reflectors, self._factors, columns[1:], room)[0]
        return np.vstack([columns[:1], rest])

    def solve(self, ridge: float, columns: Vector) -> Vector:
        """Return (T + ridge · I)⁻¹ times the columns."""
        bands = np.r_[0, self._beside], self._diagonal + ridge, np.r_[self._beside, 0]
        return solve_banded((1, 1), np.array(bands), columns)
