"""Rank, and what depends on it: the pseudoinverse and least squares."""

from typing import NamedTuple

import numpy as np

from autodiff import dtypes
from autodiff.core import Operand, Tensor, as_operand, primitive
from autodiff.errors import InputError
from autodiff.linalg.common import adjoint, conjugate, epsilon, matrices
from autodiff.linalg.spectra import eigh, eigvalsh, svd, svdvals
from autodiff.linalg.systems import check_system, holds_vectors
from autodiff.ops.declare import function
from autodiff.ops.elementwise import promoted
from autodiff.ops.pointwise.conditional import maximum, where
from autodiff.ops.tensors.creation import zeros

# One number, or one for each matrix.
Tolerance = Operand | None


class LeastSquares(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _significant(values: Tensor, a: Tensor, atol: Tolerance, rtol: Tolerance) -> Tensor:
    """Which singular values or eigenvalues (..., k) of a exceed max(atol, rtol * the largest) in magnitude."""
    sizes = abs(values)
    if not sizes.shape[-1]:
        return sizes > 0
    atol = 0.0 if atol is None else atol
    if rtol is None:
        rtol = where(as_operand(atol) > 0, 0.0, epsilon(a) * max(a.shape[-2:]))
    return sizes > maximum(sizes.amax(-1) * rtol, atol).unsqueeze(-1)


@function
def matrix_rank(A: Operand, *, atol: Tolerance = None, rtol: Tolerance = None, hermitian: bool = False) -> Tensor:
    """How many singular values of each matrix (..., m, n) exceed max(atol, rtol * the largest).

    Without a positive `atol`, `rtol` defaults to max(m, n) times the dtype's precision.
    """
    a = matrices(A, "matrix_rank", square=hermitian).detach()
    return _significant(eigvalsh(a) if hermitian else svdvals(a), a, atol, rtol).sum(-1)


def _pull_pinv(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
    a, p = conjugate(a), conjugate(out)
    gh, ph = adjoint(g), adjoint(p)
    if a.shape[-2] < a.shape[-1]:
        return _pull_pinv(g.mT, conjugate(a).mT, out.mT).mT
    # Grouped so that no product is (m, m).
    columns, rows = gh @ (p @ ph), ph @ (p @ gh)
    return columns - a @ (p @ columns) + rows - rows @ (p @ a) - ph @ (g @ ph)


@primitive(a=_pull_pinv, batching="expand")
def _pseudoinverse(a: np.ndarray, value: np.ndarray) -> np.ndarray:
    """`value`, as the pseudoinverse of a. Unlike those of singular vectors, its derivative survives repeated values."""
    return value.copy()


def _pinv_and_rank(a: Tensor, atol: Tolerance, rtol: Tolerance, hermitian: bool) -> tuple[Tensor, Tensor]:
    if hermitian:
        values, u = eigh(a.detach())
        vh = adjoint(u)
    else:
        u, values, vh = svd(a.detach(), full_matrices=False)
    kept = _significant(values, a, atol, rtol)
    return _pseudoinverse(a, adjoint((u * where(kept, 1 / values, 0).unsqueeze(-2)) @ vh)), kept.sum(-1)


@function
def pinv(
    A: Operand, rcond: Tolerance = None, hermitian: bool = False, *, atol: Tolerance = None, rtol: Tolerance = None
) -> Tensor:
    """The pseudoinverse (..., n, m) of A (..., m, n), with tolerances as in `matrix_rank`; `rcond` is `rtol`.

    Derivatives hold the rank fixed, and take the singular values that are cut off for zeros.
    """
    return _pinv_and_rank(matrices(A, "pinv", square=hermitian), atol, rcond if rtol is None else rtol, hermitian)[0]


@function
def lstsq(A: Operand, B: Operand, rcond: float | None = None, *, driver: str | None = None) -> LeastSquares:
    """The smallest X that minimises ‖A X - B‖, for A (..., m, n) and B (..., m, k) or (..., m), by the SVD.

    `driver` picks which other results are not empty: the rank ("gelsy", the default), the squared residuals of a tall
    A of full rank ("gels"), or both and the singular values ("gelsd", "gelss").
    """
    if driver not in (None, "gels", "gelsy", "gelsd", "gelss"):
        raise InputError(f"lstsq: driver must be 'gels', 'gelsy', 'gelsd' or 'gelss', got {driver!r}")
    a, b = promoted((matrices(A, "lstsq"), B))
    vectors = holds_vectors(a, b)
    b = b.unsqueeze(-1) if vectors else b
    check_system(a, b, True, "lstsq")
    inverse, rank = _pinv_and_rank(a, None, None if rcond is None or rcond < 0 else rcond, False)
    x, (m, n) = inverse @ b, a.shape[-2:]
    nothing = zeros(0, dtype=np.finfo(a.dtype).dtype)
    has_residuals = driver not in (None, "gelsy") and m > n and (driver == "gels" or bool((rank == n).all()))
    return LeastSquares(
        x.squeeze(-1) if vectors else x,
        abs(a @ x - b).square().sum(-2) if has_residuals else nothing,
        zeros(0, dtype=dtypes.int64) if driver == "gels" else rank,
        svdvals(a) if driver in ("gelsd", "gelss") else nothing.clone(),
    )
