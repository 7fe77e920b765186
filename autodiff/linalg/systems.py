"""Square linear systems and inverses."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.conventions import pytorch
from autodiff.core import Operand, Primitive, Tensor, as_operand, primitive
from autodiff.errors import InputError
from autodiff.linalg import lapack
from autodiff.linalg.common import matrices, refuse
from autodiff.ops.declare import function
from autodiff.ops.elementwise import check_broadcast, promoted
from autodiff.ops.shape.view_primitives import with_rank


def _solve_shared(solver: Primitive, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    """`solver(a, b)`, with the right-hand sides that share a matrix as columns of one system: it is factored once."""
    rows = b.ndim - 2
    lengths = ((1,) * b.ndim + a.shape)[-b.ndim : -2]
    shared = [i for i in range(-b.ndim, -2) if lengths[i + 2] == 1 and b.shape[i] > 1]
    if not shared:
        return solver(a, b, **options)
    last = list(range(-len(shared), 0))
    moved = b.movedim(shared, last)
    columns = moved.shape[rows - len(shared) + 1 :]
    batch = [1 if i in shared else b.shape[i] for i in range(-b.ndim, -2)]
    x = solver(a, moved.reshape(*batch, b.shape[-2], math.prod(columns)), **options)
    kept = [x.shape[i] for i in range(-x.ndim, -1) if i not in shared]
    return x.reshape(*kept, *columns).movedim(last, shared)


def _batch_system(solver: Primitive, batched: list[bool], *system: Tensor, **options: Any) -> Tensor:
    rank = max(x.ndim - flag for x, flag in zip(system, batched, strict=True))
    a, b = (with_rank(x, rank) if flag else x for x, flag in zip(system, batched, strict=True))
    return _solve_shared(solver, a, b, **options)


def check_system(a: Tensor, b: Tensor, left: bool, name: str) -> None:
    """Raise unless A X = B (or X A = B, if not `left`) makes sense."""
    side = -2 if left else -1
    if b.ndim < 2 or b.shape[side] != a.shape[side]:
        equation = "A X = B" if left else "X A = B"
        raise InputError(f"{name}: shapes {a.shape} of A and {b.shape} of B do not fit {equation}")
    check_broadcast(name, a.shape[:-2], b.shape[:-2])


def holds_vectors(a: Tensor, b: Tensor) -> bool:
    """Whether a right-hand side is one vector, or one for each matrix."""
    return b.ndim == 1 or b.shape == a.shape[:-1]


def _pull_solve(g: Tensor, a: Tensor, out: Tensor, needs: tuple) -> tuple:
    for_b = _solve(a.mT, g)
    return -(for_b @ out.mT) if needs[0] else None, for_b


@primitive(joint=_pull_solve, batching=lambda batched, a, b: _batch_system(_solve, batched, a, b))
def _solve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return lapack.solve(a, b)


@function
def solve(A: Operand, B: Operand, *, left: bool = True) -> Tensor:
    """X with A X = B, or X A = B if not `left`. A is (..., n, n); B is (..., n, k), or vectors (n,) or (..., n)."""
    a, b = promoted((matrices(A, "solve", square=True), B))
    vectors = left and holds_vectors(a, b)
    b = b.unsqueeze(-1) if vectors else b
    check_system(a, b, left, "solve")
    x = _solve_shared(_solve, a, b) if left else _solve_shared(_solve, a.mT, b.mT).mT
    return x.squeeze(-1) if vectors else x


def _pull_substitute(g: Tensor, a: Tensor, out: Tensor, upper: bool, unit: bool, needs: tuple) -> tuple:
    for_b = _substitute(a.mT, g, upper=not upper, unit=unit)
    if not needs[0]:
        return None, for_b
    full = -(for_b @ out.mT)
    return full.triu(int(unit)) if upper else full.tril(-int(unit)), for_b


@primitive(
    joint=_pull_substitute,
    batching=lambda batched, a, b, **options: _batch_system(_substitute, batched, a, b, **options),
)
def _substitute(a: np.ndarray, b: np.ndarray, *, upper: bool, unit: bool) -> np.ndarray:
    from scipy.linalg import get_blas_funcs

    if not unit and not pytorch.divides_by_zero_pivots:
        refuse((a.diagonal(0, -2, -1) == 0).any(-1), "solve_triangular", "is singular: its diagonal has a zero")
    batch, n = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-1]
    a, x = np.broadcast_to(a, (*batch, n, n)), np.array(np.broadcast_to(b, (*batch, *b.shape[-2:])), order="C")
    if math.prod(batch) > n:
        # Many small systems: loop over the rows of all at once.
        for i in reversed(range(n)) if upper else range(n):
            row, known = slice(i, i + 1), slice(i + 1, n) if upper else slice(i)
            x[..., row, :] -= a[..., row, known] @ x[..., known, :]
            x[..., row, :] /= 1 if unit else a[..., row, row]
    elif x.size:
        trsm = get_blas_funcs("trsm", dtype=x.dtype)
        for index in np.ndindex(batch):
            # Xᵀ Aᵀ = Bᵀ, since the transposes are in BLAS's column order.
            x[index] = trsm(1, a[index].T, x[index].T, side=1, lower=upper, diag=unit, overwrite_b=True).T
    return x


@function
def solve_triangular(A: Operand, B: Operand, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """`solve` for matrices B, reading only one triangle of A; with `unitriangular`, its diagonal counts as ones."""
    a, b = promoted((matrices(A, "solve_triangular", square=True), B))
    check_system(a, b, left, "solve_triangular")
    if left:
        return _solve_shared(_substitute, a, b, upper=upper, unit=unitriangular)
    return _solve_shared(_substitute, a.mT, b.mT, upper=not upper, unit=unitriangular).mT


@primitive(a=lambda g, out: -(out.mT @ g @ out.mT), batching="expand")
def _inv(a: np.ndarray) -> np.ndarray:
    return lapack.inv(a)


@function
def inv(A: Operand) -> Tensor:
    """The inverse of each matrix (..., n, n). To apply it to something, `solve` is faster and more accurate."""
    return _inv(matrices(A, "inv", square=True))


@function
def tensorinv(A: Operand, ind: int = 2) -> Tensor:
    """The inverse for `tensordot(·, A, ind)`: A as a square matrix from its first `ind` axes to the others."""
    a = as_operand(A)
    size = math.prod(a.shape[:ind])
    if ind < 1 or size != math.prod(a.shape[ind:]):
        raise InputError(f"tensorinv: shape {a.shape} is no square matrix when cut after {ind} axes")
    return inv(a.reshape(size, size)).reshape(a.shape[ind:] + a.shape[:ind])


@function
def tensorsolve(A: Operand, B: Operand, dims: Sequence[int] | None = None) -> Tensor:
    """X with tensordot(A, X, X.ndim) = B, after the axes `dims` of A have moved to its end."""
    a, b = as_operand(A), as_operand(B)
    a = a.movedim(list(dims), list(range(-len(dims), 0))) if dims else a
    if math.prod(a.shape[: b.ndim]) != b.numel() or a.numel() != b.numel() ** 2:
        raise InputError(f"tensorsolve: shapes {a.shape} of A and {b.shape} of B are no square system")
    return solve(a.reshape(b.numel(), b.numel()), b.reshape(-1)).reshape(a.shape[b.ndim :])
