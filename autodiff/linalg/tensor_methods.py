"""Linear algebra that PyTorch has at its top level and as methods, some of it with older signatures than `linalg`."""

import math
from typing import NamedTuple

from autodiff.core import Operand, Tensor
from autodiff.dtypes import DType
from autodiff.errors import InputError
from autodiff.linalg import common, factorizations, norms, spectra
from autodiff.linalg.common import identity_like, matrices
from autodiff.linalg.determinants import _slogdet, det, slogdet
from autodiff.linalg.functions import matrix_exp, matrix_power
from autodiff.linalg.rank import pinv
from autodiff.linalg.systems import inv, solve_triangular
from autodiff.ops.declare import Dims, method, op
from autodiff.ops.overriding import overridable
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.reduce.statistics import vector_norm

__all__ = ["det", "inverse", "matrix_exp", "matrix_power", "pinverse", "slogdet"]  # and those declared below


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    V: Tensor


inverse, pinverse = method(inv, "inverse"), method(pinv, "pinverse")
for _function in (det, matrix_exp, matrix_power, slogdet):
    method(_function)


@op
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """`linalg.cholesky` of each matrix (..., n, n)."""
    return factorizations.cholesky(input, upper=upper)


@op
def svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> SVD:
    """`linalg.svd` in its older form: V in place of Vh, and reduced factors unless `some` is false.

    Without `compute_uv`, U and V are zeros of the full shapes.
    """
    if not compute_uv:
        values = spectra.svdvals(input)
        u, v = (input.new_zeros(*input.shape[:-2], n, n) for n in input.shape[-2:])
        return SVD(u, values, v)
    u, values, vh = spectra.svd(input, full_matrices=not some)
    return SVD(u, values, vh.conj().mT)


@op
def norm(
    input: Tensor, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False, *, dtype: DType = None
) -> Tensor:
    """`vector_norm` of order p, where "fro" and None are 2. "nuc" is the sum of a matrix's singular values."""
    if p == "nuc":
        return norms.norm(input, p, dim, keepdim, dtype=dtype)
    if isinstance(p, str) and p != "fro":
        raise InputError(f"norm: p is a number, 'fro' or 'nuc', not {p!r}")
    return vector_norm(input, 2 if p is None or p == "fro" else p, dim, keepdim, dtype=dtype)


@op
def logdet(input: Tensor) -> Tensor:
    """log(det(input)) without overflow; NaN for a negative determinant."""
    sign, magnitude = _slogdet(matrices(input, "logdet", square=True))
    return sign.log() + magnitude if sign.is_complex() else magnitude + where(sign < 0, math.nan, 0).to(sign.dtype)


@op
def cholesky_solve(input: Tensor, input2: Operand, upper: bool = False) -> Tensor:
    """X with A X = `input` (..., n, k), given the Cholesky factor `input2` (..., n, n) of A."""
    factor = matrices(input2, "cholesky_solve", square=True)
    lower = common.adjoint(factor) if upper else factor
    return solve_triangular(common.adjoint(lower), solve_triangular(lower, input, upper=False), upper=True)


@op
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """The inverse of A, given its Cholesky factor (..., n, n)."""
    factor = matrices(input, "cholesky_inverse", square=True)
    return cholesky_solve(identity_like(factor), factor, upper)


overridable(globals())
