"""Tests for classes of matrices. Each takes (..., m, n) and gives one bool for each matrix.

An identity holds if no entry is off by more than `rtol` times the size of its terms, so scaling a matrix does not
hide a difference. `rtol` defaults to the square root of the dtype's precision.
"""

import math
from collections.abc import Callable

from autodiff import dtypes
from autodiff.core import Operand, Tensor
from autodiff.linalg.common import adjoint, diagonal_of, epsilon, identity_like, matrices
from autodiff.linalg.spectra import eigvalsh, svd
from autodiff.ops.casting import in_float32
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.tensors.creation import full

__all__ = [
    "is_hermitian", "is_idempotent", "is_nilpotent", "is_normal", "is_orthogonal", "is_positive_definite",
    "is_symmetric", "is_unitary",
]  # fmt: skip


def _largest(a: Tensor) -> Tensor:
    return abs(a).amax((-2, -1), keepdim=True)


def _scaled(a: Tensor) -> Tensor:
    return a / where(_largest(a) > 0, _largest(a), 1)


def _agree(first: Tensor, second: Tensor, rtol: float) -> Tensor:
    return (abs(first - second) <= rtol * _largest(second)).all((-2, -1))


@in_float32
def _decide(A: Operand, rtol: float | None, name: str, test: Callable[[Tensor, float], Tensor]) -> Tensor:
    """`test` of square, finite matrices; others belong to no class, and empty ones to all."""
    a = matrices(A, name).detach()
    square = a.shape[-1] == a.shape[-2]
    if not square or not a.numel():
        return full(a.shape[:-2], square, dtype=dtypes.bool)
    finite = _largest(a) < math.inf
    return finite[..., 0, 0] & test(where(finite, a, 0), math.sqrt(epsilon(a)) if rtol is None else rtol)


def is_symmetric(A: Operand, *, rtol: float | None = None) -> Tensor:
    """Whether A = Aᵀ."""
    return _decide(A, rtol, "is_symmetric", lambda a, rtol: _agree(a.mT, a, rtol))


def is_hermitian(A: Operand, *, rtol: float | None = None) -> Tensor:
    """Whether A = Aᴴ."""
    return _decide(A, rtol, "is_hermitian", lambda a, rtol: _agree(adjoint(a), a, rtol))


def is_orthogonal(A: Operand, *, rtol: float | None = None) -> Tensor:
    """Whether A is square and Aᵀ A = I."""
    return _decide(A, rtol, "is_orthogonal", lambda a, rtol: _agree(a.mT @ a, identity_like(a), rtol))


def is_unitary(A: Operand, *, rtol: float | None = None) -> Tensor:
    """Whether A is square and Aᴴ A = I."""
    return _decide(A, rtol, "is_unitary", lambda a, rtol: _agree(adjoint(a) @ a, identity_like(a), rtol))


def _commutes_with_adjoint(a: Tensor, rtol: float) -> Tensor:
    a = _scaled(a)
    return _agree(a @ adjoint(a), adjoint(a) @ a, rtol)


def is_normal(A: Operand, *, rtol: float | None = None) -> Tensor:
    """Whether A Aᴴ = Aᴴ A."""
    return _decide(A, rtol, "is_normal", _commutes_with_adjoint)


def is_idempotent(A: Operand, *, rtol: float | None = None) -> Tensor:
    """Whether A² = A."""
    return _decide(A, rtol, "is_idempotent", lambda a, rtol: _agree(a @ a, a, rtol))


def _is_definite(a: Tensor, rtol: float) -> Tensor:
    # With a unit diagonal, rounding errors have a known size, however the rows differ in scale.
    diagonal = diagonal_of(a).real
    roots = where(diagonal > 0, diagonal, 1).sqrt()
    balanced = a / roots.unsqueeze(-1) / roots.unsqueeze(-2)
    bounded = _largest(balanced) < 2
    least = eigvalsh(where(bounded, balanced, 0))[..., 0]
    return _agree(adjoint(a), a, rtol) & (least > a.shape[-1] * epsilon(a))


def is_positive_definite(A: Operand, *, rtol: float | None = None) -> Tensor:
    """Whether A is Hermitian and xᴴ A x > 0 for all x ≠ 0, by more than rounding errors."""
    return _decide(A, rtol, "is_positive_definite", _is_definite)


def _deflates_to_zero(a: Tensor, rtol: float) -> Tensor:
    # Powers of any contraction look like zero, and eigenvalues of a nilpotent matrix are too sensitive to compute.
    # So remove the null space, n times over: A = X Y has the nonzero eigenvalues of Y X.
    a = _scaled(a)
    for _ in range(a.shape[-1]):
        u, values, vh = svd(a)
        kept = values > rtol
        a = where(kept.unsqueeze(-1), vh, 0) @ (u * where(kept, values, 0).unsqueeze(-2))
    return (a == 0).all((-2, -1))


def is_nilpotent(A: Operand, *, rtol: float | None = None) -> Tensor:
    """Whether some power of A is zero. It takes n singular value decompositions."""
    return _decide(A, rtol, "is_nilpotent", _deflates_to_zero)
