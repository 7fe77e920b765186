"""Factorisations, eigenvalues and singular values. A vector's sign or phase may differ from SciPy's."""

from typing import Any

from autodiff import dtypes, linalg
from autodiff.core import Tensor
from autodiff.errors import InputError
from autodiff.linalg.common import adjoint, matrices
from autodiff.numpy.algebra import mirrored
from autodiff.numpy.forms import Unsupported, only, operand, operands
from autodiff.scipy.linalg.common import public, square

__all__ = ["cho_factor", "cholesky", "eig", "eigh", "eigvals", "eigvalsh", "lu", "lu_factor", "qr", "svd", "svdvals"]


def _hermitian(a: Any, lower: bool, name: str) -> Tensor:
    return mirrored(square(a, name), "L" if lower else "U")


@public
def cholesky(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """Upper triangular U with a = Uᴴ U, or Uᴴ if `lower`, for positive definite a (..., n, n), read from that half."""
    return linalg.cholesky(_hermitian(a, lower, "cholesky"), upper=not lower)


@public
def cho_factor(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Any, bool]:
    """`(cholesky(a, lower), lower)`, for `cho_solve`."""
    return linalg.cholesky(_hermitian(a, lower, "cho_factor"), upper=not lower), lower


@public
def lu(
    a: Any, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True, p_indices: bool = False
) -> tuple:
    """P, L and U with a = P L U, for a (..., m, n); or P L and U. With `p_indices`, P is an index for L's rows."""
    p, lower, upper = linalg.lu(matrices(operand(a), "lu"))
    if permute_l:
        return p @ lower, upper
    return p.real.argmax(-1).to(dtypes.int32) if p_indices else p.real, lower, upper


@public
def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> tuple:
    """L and U packed in one matrix (..., m, n), and the row swaps (..., min(m, n)) counted from 0: for `lu_solve`."""
    packed, pivots = linalg.lu_factor(matrices(operand(a), "lu_factor"))
    return packed, pivots - 1


@public
def qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple:
    """Q (..., m, m) and R (..., m, n) with a = Q R. Mode "economic" cuts m to min(m, n), and "r" gives `(R,)`."""
    only("mode", mode, "full", "economic", "r")
    only("pivoting", pivoting, False)
    q, r = linalg.qr(matrices(operand(a), "qr"), "reduced" if mode == "economic" else "complete")
    return (r,) if mode == "r" else (q, r)


@public
def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    """U, the falling singular values and Vh of a (..., m, n); without `compute_uv`, the values alone."""
    a = matrices(operand(a), "svd")
    return tuple(linalg.svd(a, full_matrices)) if compute_uv else linalg.svdvals(a)


@public
def svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """The falling singular values (..., min(m, n)) of a (..., m, n)."""
    return linalg.svdvals(matrices(operand(a), "svdvals"))


def _ordinary(a: Any, b: Any, homogeneous_eigvals: bool, name: str) -> Tensor:
    if b is not None:
        raise Unsupported("a second matrix (pass solve(b, a) alone, or use eigh)")
    only("homogeneous_eigvals", homogeneous_eigvals, False)
    return square(a, name)


@public
def eig(
    a: Any,
    b: Any = None,
    left: bool = False,
    right: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    homogeneous_eigvals: bool = False,
) -> Any:
    """The eigenvalues (..., n) of a (..., n, n) and, if `right`, its eigenvectors as columns. Both are complex."""
    only("left", left, False)
    a = _ordinary(a, b, homogeneous_eigvals, "eig")
    return tuple(linalg.eig(a)) if right else linalg.eigvals(a)


@public
def eigvals(
    a: Any, b: Any = None, overwrite_a: bool = False, check_finite: bool = True, homogeneous_eigvals: bool = False
) -> Any:
    """The complex eigenvalues (..., n) of a (..., n, n)."""
    return linalg.eigvals(_ordinary(a, b, homogeneous_eigvals, "eigvals"))


def _spectrum(a: Any, b: Any, lower: bool, values_only: bool, type: int, by_index: Any, by_value: Any) -> Any:
    only("type", type, 1)
    if by_value is not None:
        raise Unsupported("subset_by_value")
    a = _hermitian(a, lower, "eigh")
    first, last = (0, a.shape[-1] - 1) if by_index is None else map(int, by_index)
    if by_index is not None and not 0 <= first <= last < a.shape[-1]:
        raise InputError(f"eigh: subset_by_index={by_index} is no range of the {a.shape[-1]} eigenvalues")
    if b is not None:
        # With b = L Lᴴ, the problem is an ordinary one for L⁻¹ a L⁻ᴴ.
        a, factor = operands([a, linalg.cholesky(_hermitian(b, lower, "eigh"))])
        a = linalg.solve_triangular(factor, adjoint(linalg.solve_triangular(factor, a, upper=False)), upper=False)
    if values_only:
        return linalg.eigvalsh(a)[..., first : last + 1]
    values, vectors = (part[..., first : last + 1] for part in linalg.eigh(a))
    return values, vectors if b is None else linalg.solve_triangular(adjoint(factor), vectors, upper=True)


@public
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: str | None = None,
) -> Any:
    """Rising w (..., n) and columns v with a v = w b v and vᴴ b v = I, for Hermitian a and positive definite b.

    One triangle of each is read. b is the identity by default.
    """
    return _spectrum(a, b, lower, eigvals_only, type, subset_by_index, subset_by_value)


@public
def eigvalsh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: str | None = None,
) -> Any:
    """The eigenvalues of `eigh` alone."""
    return _spectrum(a, b, lower, True, type, subset_by_index, subset_by_value)
