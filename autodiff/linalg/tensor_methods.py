"""Linear algebra that PyTorch has at its top level and as methods, some of it with older signatures than `linalg`."""

import math
from typing import NamedTuple

from autodiff.core import Operand, Tensor, as_operand
from autodiff.dtypes import DType
from autodiff.errors import InputError
from autodiff.linalg import common, factorizations, functions, norms, spectra
from autodiff.linalg.common import identity_like, matrices
from autodiff.linalg.determinants import _slogdet, det, slogdet
from autodiff.linalg.functions import matrix_exp, matrix_power
from autodiff.linalg.packed import geqrf, orgqr, ormqr
from autodiff.linalg.rank import pinv
from autodiff.linalg.statuses import lu_factor_ex
from autodiff.linalg.systems import inv, solve_triangular
from autodiff.ops.declare import Dims, axis, function, method, op, store
from autodiff.ops.overriding import overridable
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.reduce.statistics import vector_norm

# The decorators add those that are declared below.
__all__ = ["det", "geqrf", "inverse", "matrix_exp", "matrix_power", "orgqr", "ormqr", "pinverse", "slogdet"]


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    V: Tensor


class TriangularSolution(NamedTuple):
    solution: Tensor
    cloned_coefficient: Tensor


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
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    out: Tensor | None = None,
    dtype: DType = None,
) -> Tensor:
    """`vector_norm` of order p, where "fro" and None are 2. "nuc" is the sum of a matrix's singular values."""
    if out is not None:
        return store(out, norm(input, p, dim, keepdim, dtype=dtype), "norm")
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


@op
def qr(input: Tensor, some: bool = True) -> factorizations.QR:
    """`linalg.qr` of each matrix (..., m, n): reduced, or complete unless `some`."""
    return factorizations.qr(input, "reduced" if some else "complete")


@op
def lu(A: Tensor, pivot: bool = True, get_infos: bool = False) -> tuple[Tensor, ...]:
    """`linalg.lu_factor` of each matrix (..., m, n); with `get_infos`, `linalg.lu_factor_ex`."""
    return lu_factor_ex(A, pivot=pivot)[: 3 if get_infos else 2]


@op
def lu_solve(input: Tensor, LU_data: Operand, LU_pivots: Operand) -> Tensor:
    """`linalg.lu_solve`, with the right-hand sides (..., n, k) first."""
    return factorizations.lu_solve(LU_data, LU_pivots, input)


@function
def lu_unpack(
    LU_data: Operand, LU_pivots: Operand, unpack_data: bool = True, unpack_pivots: bool = True
) -> factorizations.PLU:
    """P, L and U from what `linalg.lu_factor` packed. Those that are not asked for have no elements."""
    packed = matrices(LU_data, "lu_unpack")
    pivots = as_operand(LU_pivots) if unpack_pivots else None
    if pivots is not None and pivots.shape != (*packed.shape[:-2], min(packed.shape[-2:])):
        raise InputError(f"lu_unpack: pivots of shape {pivots.shape} do not fit factors of shape {packed.shape}")
    permutation = packed.new_zeros(0) if pivots is None else factorizations._permutation(packed, pivots)
    triangles = factorizations._triangles(packed) if unpack_data else (packed.new_zeros(0), packed.new_zeros(0))
    return factorizations.PLU(permutation, *triangles)


@op
def triangular_solve(
    input: Tensor, A: Operand, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> TriangularSolution:
    """`linalg.solve_triangular` with the right-hand sides (..., n, k) first, for A or Aᵀ; and a copy of A."""
    a = matrices(A, "triangular_solve", square=True)
    x = solve_triangular(a.mT if transpose else a, input, upper=upper != transpose, unitriangular=unitriangular)
    return TriangularSolution(x, a.expand(*x.shape[:-2], -1, -1).clone())


@function
def chain_matmul(*matrices: Operand, out: Tensor | None = None) -> Tensor:
    """`linalg.multi_dot` of one or more matrices."""
    return functions.multi_dot(matrices) if len(matrices) != 1 else as_operand(matrices[0]).clone()


@function
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """The powers N - 1 down to 0 (or up, if `increasing`) of the elements of a vector (n,), as rows (n, N)."""
    if x.ndim != 1:
        raise InputError(f"vander: expected a vector, got shape {x.shape}")
    powers = functions.vander(x, N=N)
    return powers if increasing else powers.flip(-1)


@function
def frobenius_norm(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """The 2-norm over one axis or two."""
    return vector_norm(input, 2, dim, keepdim)


@function
def nuclear_norm(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The sum of the singular values of a matrix, or of those along two axes."""
    return norms.norm(input, "nuc", dim, keepdim)


@function
def norm_except_dim(v: Tensor, pow: float = 2, dim: int = 0) -> Tensor:
    """The norm of each slice along `dim`, with the other axes kept at length 1. For -1, that of the whole tensor."""
    if dim == -1:
        return vector_norm(v, pow)
    others = [i for i in range(v.ndim) if i != axis(dim, v.ndim, "norm_except_dim")]
    return vector_norm(v, pow, others, True) if others else abs(v)


overridable(globals())
