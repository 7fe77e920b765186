"""The functions of `linalg` that PyTorch also has at its top level and as methods, some with older signatures."""

from typing import NamedTuple

from autodiff.core.tensor import Tensor
from autodiff.dtypes import DType
from autodiff.linalg import factorizations, norms, spectra
from autodiff.linalg.determinants import det, logdet, slogdet
from autodiff.linalg.functions import matrix_exp, matrix_power
from autodiff.linalg.rank import pinv
from autodiff.linalg.systems import cholesky_inverse, cholesky_solve, inv
from autodiff.ops.declare import Dims, method, op
from autodiff.ops.reduce.statistics import vector_norm

__all__ = [
    "cholesky", "cholesky_inverse", "cholesky_solve", "det", "inverse", "logdet", "matrix_exp", "matrix_power", "norm",
    "pinverse", "slogdet", "svd",
]  # fmt: skip


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    V: Tensor


inverse, pinverse = method(inv, "inverse"), method(pinv, "pinverse")
for _function in (cholesky_inverse, cholesky_solve, det, logdet, matrix_exp, matrix_power, slogdet):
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
        raise ValueError(f"norm: p is a number, 'fro' or 'nuc', not {p!r}")
    return vector_norm(input, 2 if p is None or p == "fro" else p, dim, keepdim, dtype=dtype)
