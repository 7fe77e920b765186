"""Sizes of matrices: norms, condition numbers and the spectral radius."""

import math
from collections.abc import Sequence

import numpy as np

from autodiff.core import Operand, Tensor, as_operand, primitive
from autodiff.dtypes import DType
from autodiff.errors import InputError
from autodiff.linalg.common import identity_like, matrices
from autodiff.linalg.spectra import eigvals, svdvals
from autodiff.linalg.systems import inv
from autodiff.ops.declare import Dims, axes, function
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.reduce.statistics import vector_norm


@function(accumulates=True)
def matrix_norm(
    A: Operand, ord: float | str = "fro", dim: Sequence[int] = (-2, -1), keepdim: bool = False, *, dtype: DType = None
) -> Tensor:
    """A norm of the matrices whose rows and columns are the two axes `dim`.

    ord: "fro" (Frobenius), "nuc" (the sum of the singular values), 2 (the largest of them), 1 or inf (the largest
    sum of magnitudes in a column or a row); -2, -1 and -inf take the smallest in place of the largest.
    """
    a = matrices(A if dtype is None else as_operand(A).to(dtype), "matrix_norm")
    if not isinstance(dim, Sequence) or len(dim) != 2:
        raise InputError(f"matrix_norm: dim must name two axes, got {dim}")
    reduced = axes(dim, a.ndim, "matrix_norm")
    if ord == "fro":
        return vector_norm(a, 2, reduced, keepdim)
    if ord not in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise InputError(f"matrix_norm: ord must be 'fro', 'nuc', ±1, ±2 or ±inf, got {ord!r}")
    moved = a.movedim(tuple(dim), (-2, -1))
    sizes = svdvals(moved) if ord in ("nuc", 2, -2) else abs(moved).sum(-2 if ord in (1, -1) else -1)
    if isinstance(ord, str) or (ord > 0 and not sizes.shape[-1]):
        result = sizes.sum(-1)
    else:
        result = sizes.amax(-1) if ord > 0 else sizes.amin(-1)
    result = where(result == 0, 0, result)  # like abs, it has slope 0 at 0
    return result.reshape([1 if i in reduced else n for i, n in enumerate(a.shape)]) if keepdim else result


@function
def norm(
    input: Tensor, ord: float | str | None = None, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None
) -> Tensor:
    """`vector_norm` over one axis, or `matrix_norm` over two. With neither `ord` nor `dim`: the 2-norm of it all."""
    count = len(axes(dim, input.ndim, "norm"))
    if ord is None or (count == 1 and not isinstance(ord, str)):
        return vector_norm(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype)
    if count != 2:
        raise InputError(f"norm: ord={ord!r} does not apply to {count} axes (shape {input.shape}, dim {dim})")
    return matrix_norm(input, ord, (0, 1) if dim is None else dim, keepdim, dtype=dtype)


@primitive(batching="expand")
def _is_singular(a: np.ndarray) -> np.ndarray:
    return np.linalg.slogdet(a).sign == 0


@function
def cond(A: Operand, p: float | str | None = None) -> Tensor:
    """The condition number ‖A‖ ‖A⁻¹‖ of each matrix in the `matrix_norm` p (default 2); inf if A is singular."""
    by_svd = p in (None, 2, -2)
    a = matrices(A, "cond", square=not by_svd)
    if not min(a.shape[-2:]):
        return matrix_norm(a)
    if by_svd:
        values = svdvals(a)
        largest, smallest = values[..., 0], values[..., -1]
        return smallest / largest if p == -2 else where(smallest == 0, math.inf, largest / smallest)
    singular = _is_singular(a.detach())
    inverse = inv(where(singular[..., None, None], identity_like(a), a))
    return where(singular, math.inf, matrix_norm(a, p) * matrix_norm(inverse, p))


@function
def spectral_radius(A: Operand) -> Tensor:
    """The largest magnitude (...) of an eigenvalue of each matrix (..., n, n)."""
    return abs(eigvals(matrices(A, "spectral_radius", square=True))).amax(-1)
