"""Eigenvalues and singular values, with their vectors.

Where values repeat, they have a kink like that of `sort`, and their vectors are not unique. Rules run on the
conjugated factors, which turns the textbook formula into the engine's plain transpose.
"""

from typing import Any, NamedTuple

import numpy as np

from autodiff import dtypes
from autodiff.core import Operand, Tensor, primitive
from autodiff.errors import InputError
from autodiff.grad_mode import is_grad_enabled
from autodiff.linalg.ambiguity import completed, divide, require_zero, resolution
from autodiff.linalg.common import adjoint, conjugate, diagonal_of, matrices, require_finite
from autodiff.linalg.systems import solve
from autodiff.linalg.ties import turn_null, turn_repeated
from autodiff.ops.declare import function
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.shape.joining import cat
from autodiff.ops.tensors.creation import eye


class Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


_REPEATED = (
    "{}: the vectors of a repeated value are not unique, so they have no derivative; "
    "if only the values matter, use {}, which has a first derivative there"
)
_VALUES_ONLY = {"eig": "eigvals", "eigh": "eigvalsh", "svd": "svdvals"}
_PHASE = "{}: the result depends on the phase of a complex vector, which is arbitrary and has no derivative"
_RANK = "svd: the vectors of a zero singular value are not unique, so they have no derivative"


def _tracked(a: Tensor) -> bool:
    return is_grad_enabled() and a.requires_grad


def _on_tape(a: Tensor) -> bool:
    """Whether a backward pass will want the vectors, so that one decomposition should serve both passes."""
    return _tracked(a) and a._trace is None


def _skew(x: Tensor) -> Tensor:
    return x - adjoint(x)


def _differences(values: Tensor) -> Tensor:
    return values.unsqueeze(-2) - values.unsqueeze(-1)


def _over_gaps(x: Tensor, whole: Tensor, values: Tensor, for_values: Tensor | None, name: str, strict: bool) -> Tensor:
    """x[i, j] / (values[j] - values[i]) off the diagonal, of x - xᴴ but for `eig`: how the vectors turn together.

    x is `whole`, the gradient of the vectors, in their own basis. `strict` is for vectors that `ties` has not turned,
    and where a loss may thus hide a term: any repeated value then raises.
    """
    problem, gaps = _REPEATED.format(name, _VALUES_ONLY[name]), _differences(values)
    on_diagonal = eye(values.shape[-1], dtype=dtypes.bool)
    tied = (abs(gaps.detach()) <= resolution(values)) & ~on_diagonal
    if x.dtype in dtypes.COMPLEX:
        require_zero(diagonal_of(x).imag.unsqueeze(-2), whole, _PHASE.format(name))
    if for_values is not None:
        # As in V f(w) Vᴴ, 0 / 0 may then stand for a slope of f that the gradients do not reveal.
        require_zero(where(tied, x, 0), whole, problem)
        require_zero(where(tied, _differences(for_values), 0), for_values.unsqueeze(-2), problem)
        if strict:
            require_zero(where(tied, 1.0, 0.0), values.new_zeros(1, 1), problem)
    turns = where(on_diagonal, 0, x if name == "eig" else _skew(x))
    return divide(turns, where(on_diagonal, 1, gaps), tied, whole, problem)


def _plus_diagonal(x: Tensor, diagonal: Tensor | None) -> Tensor:
    return x if diagonal is None else x + diagonal.diag_embed()


def _tied_to(g: Tensor, values: Tensor) -> Tensor:
    """g, such that higher orders bring a gradient for `values`, which may hide a term where they repeat."""
    return g + 0 * values


def _pull_eigh(g: tuple, out: tuple, values_only: bool = True) -> Tensor:
    (for_values, for_vectors), values, vectors = g, out[0], conjugate(out[1])
    if for_vectors is None:
        return (vectors * for_values.unsqueeze(-2)) @ adjoint(vectors)
    turns = _over_gaps(adjoint(vectors) @ for_vectors, for_vectors, values, for_values, "eigh", values_only)
    return vectors @ _plus_diagonal(turns / 2, for_values) @ adjoint(vectors)


def _finite_triangle(a: np.ndarray, triangle: str, name: str) -> np.ndarray:
    require_finite(np.tril(a) if triangle == "L" else np.triu(a), name)
    return a


@primitive(a=_pull_eigh, batching="expand")
def _eigh(a: np.ndarray, *, triangle: Any, values_only: bool, turned: bool = False) -> tuple:
    values, vectors = np.linalg.eigh(_finite_triangle(a, triangle, "eigh"), triangle)
    if turned:
        turn_repeated(values, vectors)
    return values, vectors


def _pull_eigvalsh(g: Tensor, a: Tensor, triangle: str) -> Tensor:
    out = _eigh(a, triangle=triangle, values_only=True)
    return _pull_eigh((_tied_to(g, out[0]), None), out)


@primitive(a=_pull_eigvalsh, batching="expand")
def _eigvalsh(a: np.ndarray, *, triangle: Any) -> np.ndarray:
    return np.linalg.eigvalsh(_finite_triangle(a, triangle, "eigvalsh"), triangle)


def _triangle(UPLO: str, name: str) -> str:
    if UPLO not in ("L", "U", "l", "u"):
        raise InputError(f"{name}: UPLO must be 'L' or 'U', got {UPLO!r}")
    return UPLO.upper()


@function
def eigh(A: Operand, UPLO: str = "L") -> Eigen:
    """Rising real eigenvalues (..., n) and orthonormal eigenvectors, as columns, of Hermitian A (..., n, n).

    Only the triangle `UPLO` is read, and the gradient is Hermitian.
    """
    a = matrices(A, "eigh", square=True)
    return Eigen(*_eigh(a, triangle=_triangle(UPLO, "eigh"), values_only=False, turned=_tracked(a)))


@function
def eigvalsh(A: Operand, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh` alone."""
    a, triangle = matrices(A, "eigvalsh", square=True), _triangle(UPLO, "eigvalsh")
    return _eigh(a, triangle=triangle, values_only=True)[0] if _on_tape(a) else _eigvalsh(a, triangle=triangle)


def _pull_eig(g: tuple, out: tuple) -> Tensor:
    (for_values, for_vectors), (values, vectors) = g, out
    if for_vectors is None:
        return solve(vectors.mT, for_values.unsqueeze(-1) * vectors.mT)
    x = vectors.mT @ for_vectors
    # The vectors keep length 1, so the part of the gradient that would stretch them drops out.
    stretch = diagonal_of(x).real
    x = x - (vectors.mT @ vectors.conj()) * stretch.unsqueeze(-2) + stretch.diag_embed()
    turns = _over_gaps(x, for_vectors, values, for_values, "eig", strict=True)
    return solve(vectors.mT, _plus_diagonal(turns, for_values) @ vectors.mT)


@primitive(a=_pull_eig, batching="expand")
def _eig(a: np.ndarray) -> tuple:
    require_finite(a, "eig")
    return tuple(part.astype(np.result_type(a, np.complex64)) for part in np.linalg.eig(a))


@function
def eig(A: Operand) -> Eigen:
    """Complex eigenvalues (..., n), in no set order, and eigenvectors of length 1, as columns, of A (..., n, n)."""
    return Eigen(*_eig(matrices(A, "eig", square=True)))


def _pull_eigvals(g: Tensor, a: Tensor) -> Tensor:
    out = _eig(a)
    return _pull_eig((_tied_to(g, out[0]), None), out)


# The rule needs the vectors in the order of the values, which a second call of LAPACK need not keep.
@primitive(a=_pull_eigvals, batching="expand")
def _eigvals(a: np.ndarray) -> np.ndarray:
    return _eig(a)[0]


@function
def eigvals(A: Operand) -> Tensor:
    """The eigenvalues of `eig` alone."""
    a = matrices(A, "eigvals", square=True)
    return _eig(a)[0] if _on_tape(a) else _eigvals(a)


def _pull_svd(g: tuple, out: tuple, values_only: bool = True) -> Tensor:
    u, values, v = conjugate(out[0]), out[1], out[2].mT
    for_u, for_values, for_v = g[0], g[1], None if g[2] is None else adjoint(g[2])
    if for_u is None and for_v is None:
        return (u * for_values.unsqueeze(-2)) @ adjoint(v)
    left: Any = 0 if for_u is None else adjoint(u) @ for_u
    right: Any = 0 if for_v is None else adjoint(v) @ for_v
    whole = cat([part.detach() for part in (for_u, for_v) if part is not None], -2)
    row, least = values.unsqueeze(-2), resolution(values)
    together = _over_gaps(left + right, whole, values, for_values, "svd", values_only)
    sums = row + row.mT
    apart = _skew(divide(_skew(left - right), sums, sums <= least, whole, _RANK))
    total = u @ _plus_diagonal(together / 2 + apart / 4, for_values) @ adjoint(v)

    def leaving(basis: Tensor, part: Tensor) -> Tensor:
        """The longer vectors also turn out of the space that they span."""
        if for_values is not None:
            require_zero(where(row <= least, for_values.unsqueeze(-2), 0), for_values.unsqueeze(-2), _RANK)
        scaled = divide(part, row, row <= least, part, _RANK)
        return scaled - basis @ (adjoint(basis) @ scaled)

    if for_u is not None and u.shape[-2] > v.shape[-2]:
        return total + leaving(u, for_u) @ adjoint(v)
    if for_v is not None and u.shape[-2] < v.shape[-2]:
        return total + u @ adjoint(leaving(v, for_v))
    return total


@primitive(a=_pull_svd, batching="expand")
def _svd(a: np.ndarray, *, full: bool, values_only: bool, turned: bool = False) -> tuple:
    """The reduced U, S and Vh and, if `full`, the other columns of U and rows of Vh."""
    require_finite(a, "svd")
    u, values, vh = np.linalg.svd(a, full)
    if turned:
        v = vh.mT.conj()
        turn_repeated(values, u, v)
        turn_null(values, u, v)
        vh = v.mT.conj()
    k = values.shape[-1]
    reduced = np.ascontiguousarray(u[..., :k]), values, np.ascontiguousarray(vh[..., :k, :])
    return *reduced, u[..., k:].copy(), vh[..., k:, :].copy()


def _pull_svdvals(g: Tensor, a: Tensor) -> Tensor:
    out = _svd(a, full=False, values_only=True)
    return _pull_svd((None, _tied_to(g, out[1]), None), out)


@primitive(a=_pull_svdvals, batching="expand")
def _svdvals(a: np.ndarray) -> np.ndarray:
    require_finite(a, "svdvals")
    return np.linalg.svdvals(a)


@function
def svd(A: Operand, full_matrices: bool = True, *, driver: str | None = None) -> SVD:
    """A = U diag(S) Vh for A (..., m, n), with k = min(m, n) falling singular values S (..., k).

    U is (..., m, m) and Vh is (..., n, n), or without `full_matrices` (..., m, k) and (..., k, n).
    `driver` names one of PyTorch's GPU routines, and has no effect.
    """
    a = matrices(A, "svd")
    u, values, vh, other_columns, other_rows = _svd(a, full=full_matrices, values_only=False, turned=_tracked(a))
    return SVD(completed(u, other_columns, "svd"), values, completed(vh.mT, other_rows.mT, "svd").mT)


@function
def svdvals(A: Operand) -> Tensor:
    """The singular values of `svd` alone."""
    a = matrices(A, "svdvals")
    return _svd(a, full=False, values_only=True)[1] if _on_tape(a) else _svdvals(a)
