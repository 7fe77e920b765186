"""Triangular factorisations: Cholesky, QR and LU.

Rules with adjoints run on the conjugated factors, which turns the textbook formula into the engine's plain transpose.
"""

from typing import Any, NamedTuple

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import Operand, Tensor, as_operand, primitive
from autodiff.errors import InputError
from autodiff.kernels import no_gpu_form
from autodiff.linalg import lapack
from autodiff.linalg.ambiguity import completed
from autodiff.linalg.common import adjoint, conjugate, diagonal_of, identity_like, matrices, refuse
from autodiff.linalg.systems import check_system, solve_triangular
from autodiff.ops.declare import function
from autodiff.ops.elementwise import promoted
from autodiff.ops.shape.joining import cat
from autodiff.ops.tensors.creation import arange, zeros


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class PLU(NamedTuple):
    P: Tensor
    L: Tensor
    U: Tensor


class PackedLU(NamedTuple):
    LU: Tensor
    pivots: Tensor


def _mirror_lower(x: Tensor) -> Tensor:
    """The Hermitian matrix with the lower triangle of x."""
    half = x.tril() * (1 - identity_like(x) / 2)
    return half + adjoint(half)


def _pull_cholesky(g: Tensor, out: Tensor) -> Tensor:
    lower = conjugate(out)
    middle = _mirror_lower(out.mT @ g) / 2
    return solve_triangular(lower, solve_triangular(out.mT, middle, upper=True), upper=False, left=False)


@primitive(a=_pull_cholesky, batching="expand")
def _cholesky(a: np.ndarray) -> np.ndarray:
    lower = lapack.cholesky(a)
    refuse(np.isnan(lower.diagonal(0, -2, -1)).any(-1), "cholesky", "contains NaN or infinity")
    return lower


@function
def cholesky(A: Operand, *, upper: bool = False) -> Tensor:
    """Lower triangular L with A = L Lᴴ, or Lᴴ if `upper`, for positive definite A (..., n, n).

    Only that triangle of A is read, and the gradient is Hermitian.
    """
    a = matrices(A, "cholesky", square=True)
    return _cholesky(a.mT).mT if upper else _cholesky(a)


def _pull_qr(g: tuple, out: tuple) -> Tensor:
    q, r = conjugate(out[0]), conjugate(out[1])
    for_q, for_r = g[:2]
    middle: Any = (0 if for_r is None else r @ adjoint(for_r)) - (0 if for_q is None else adjoint(for_q) @ q)
    total = q @ _mirror_lower(middle) + (0 if for_q is None else for_q)
    return solve_triangular(adjoint(r), total, upper=False, left=False)


@primitive(a=_pull_qr, batching="expand")
def _qr(a: np.ndarray, *, complete: bool) -> tuple:
    """For m ≥ n: Q (..., m, n), R (..., n, n) and, if `complete`, the other columns of Q."""
    q, r = np.linalg.qr(a, "complete" if complete else "reduced")
    n = a.shape[-1]
    return np.ascontiguousarray(q[..., :n]), np.ascontiguousarray(r[..., :n, :]), q[..., n:].copy()


@function
def qr(A: Operand, mode: str = "reduced") -> QR:
    """A = Q R for A (..., m, n): orthonormal columns Q (..., m, k) and upper triangular R (..., k, n).

    k is min(m, n), or m in mode "complete"; mode "r" leaves Q empty. Derivatives need the first min(m, n) columns of
    A to be independent.
    """
    if mode not in ("reduced", "complete", "r"):
        raise InputError(f"qr: mode must be 'reduced', 'complete' or 'r', got {mode!r}")
    a = matrices(A, "qr")
    m, n = a.shape[-2:]
    q, r, others = _qr(a[..., :m] if m < n else a, complete=mode == "complete")
    if m < n:
        r = cat([r, adjoint(q) @ a[..., m:]], -1)
    elif mode == "complete":
        q, r = completed(q, others, "qr"), cat([r, zeros(*a.shape[:-2], m - n, n, dtype=a.dtype)], -2)
    return QR(zeros(0, dtype=a.dtype) if mode == "r" else q, r)


@primitive(batching="expand")
def _pivoted_rows(pivots: np.ndarray, *, rows: int) -> np.ndarray:
    """The order (..., rows) that LAPACK's swaps leave: step i swaps row i with row pivots[i], counted from 1."""
    if ((pivots < 1) | (pivots > rows)).any():
        raise InputError(f"lu_solve: pivots must lie in [1, {rows}], got {pivots.min()} to {pivots.max()}")
    order = np.tile(np.arange(rows), (*pivots.shape[:-1], 1))
    batch = np.indices(pivots.shape[:-1], sparse=True)
    for i in range(pivots.shape[-1]):
        other = (*batch, pivots[..., i] - 1)
        order[..., i], order[other] = order[other], order[..., i].copy()
    return order


def _permutation(packed: Tensor, pivots: Tensor) -> Tensor:
    rows = packed.shape[-2]
    return (_pivoted_rows(pivots, rows=rows).unsqueeze(-2) == arange(rows).unsqueeze(-1)).to(packed.dtype)


def _triangles(packed: Tensor) -> tuple[Tensor, Tensor]:
    k = min(packed.shape[-2:])
    return packed[..., :k].tril(-1) + identity_like(packed[..., :k]), packed[..., :k, :].triu()


def _pull_lu(g: tuple, out: tuple) -> Tensor:
    (m, n), k = out[0].shape[-2:], min(out[0].shape[-2:])
    lower, upper = _triangles(out[0])
    for_lower, for_upper = g[0][..., :k].tril(-1), g[0][..., :k, :].triu()
    # Beyond the leading square, L = A U⁻¹ in a tall matrix and U = L⁻¹ A in a wide one.
    left = lower[..., :k, :].mT @ for_lower[..., :k, :] - for_upper[..., k:] @ upper[..., k:].mT
    right = for_upper[..., :k] @ upper[..., :k].mT - lower[..., k:, :].mT @ for_lower[..., k:, :]

    def over_lower(x: Tensor) -> Tensor:
        return solve_triangular(lower[..., :k, :].mT, x, upper=True, unitriangular=True)

    def over_upper(x: Tensor) -> Tensor:
        return solve_triangular(upper[..., :k].mT, x, upper=False, left=False)

    middle = left.tril(-1) + right.triu()
    if m < n:
        total = over_lower(cat([over_upper(middle), for_upper[..., k:]], -1))
    else:
        total = over_upper(cat([over_lower(middle), for_lower[..., k:, :]], -2))
    return _permutation(*out) @ total


@primitive(a=_pull_lu, batching="expand")
def _lu(a: np.ndarray) -> tuple:
    from scipy.linalg import get_lapack_funcs

    getrf = get_lapack_funcs("getrf", dtype=a.dtype)
    if kernels.is_on_gpu(a):
        raise no_gpu_form("lu")
    packed, pivots = np.empty(a.shape, a.dtype), np.empty((*a.shape[:-2], min(a.shape[-2:])), np.int32)
    for index in np.ndindex(a.shape[:-2]) if a.size else ():
        packed[index], pivots[index], _ = getrf(a[index])
    return packed, pivots + 1


def _factor(A: Operand, pivot: bool, name: str) -> tuple[Tensor, Tensor]:
    if not pivot:
        raise NotImplementedError(f"{name}: pivot=False is not supported, since it is unstable")
    return _lu(matrices(A, name))


@function
def lu(A: Operand, *, pivot: bool = True) -> PLU:
    """A = P L U for A (..., m, n): a permutation (..., m, m), L (..., m, k) with a unit diagonal, and U (..., k, n)."""
    packed, pivots = _factor(A, pivot, "lu")
    return PLU(_permutation(packed, pivots), *_triangles(packed))


@primitive(batching="expand")
def _require_pivots(diagonal: np.ndarray) -> np.ndarray:
    singular = (diagonal == 0).any(-1)
    refuse(singular, "lu_factor", "is singular: U has a zero on its diagonal")
    return singular


@function
def lu_factor(A: Operand, *, pivot: bool = True) -> PackedLU:
    """L and U packed in one matrix (..., m, n), and the row swaps (..., min(m, n)) counted from 1: for `lu_solve`."""
    packed, pivots = _factor(A, pivot, "lu_factor")
    _require_pivots(diagonal_of(packed.detach()))
    return PackedLU(packed, pivots)


@function
def lu_solve(LU: Operand, pivots: Operand, B: Operand, *, left: bool = True, adjoint: bool = False) -> Tensor:
    """`solve` for matrices B, from what `lu_factor` gave for A. With `adjoint`, Aᴴ stands in for A."""
    packed, b = promoted((matrices(LU, "lu_solve", square=True), B))
    pivots = as_operand(pivots)
    check_system(packed, b, left, "lu_solve")
    if pivots.shape != packed.shape[:-1] or pivots.dtype not in dtypes.INTEGER:
        raise InputError(f"lu_solve: expected integer pivots {packed.shape[:-1]}, got {pivots.dtype} {pivots.shape}")
    permutation = _permutation(packed, pivots)
    packed, x = conjugate(packed) if adjoint else packed, b if left else b.mT
    if left != adjoint:
        x = solve_triangular(packed, permutation.mT @ x, upper=False, unitriangular=True)
        x = solve_triangular(packed, x, upper=True)
    else:
        x = solve_triangular(packed.mT, x, upper=False)
        x = permutation @ solve_triangular(packed.mT, x, upper=True, unitriangular=True)
    return x if left else x.mT
