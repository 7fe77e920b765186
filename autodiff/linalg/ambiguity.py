"""Derivatives of factors that are not unique: right where the loss does not depend on the choice, and else an error.

Rules may not branch on values, so a primitive does the checking.
"""

import math
from typing import Any

import numpy as np

from autodiff.core import Tensor, primitive
from autodiff.linalg.common import LinAlgError, adjoint, conjugate, epsilon
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.shape.joining import cat
from autodiff.ops.tensors.creation import tensor


@primitive(x=lambda g, mask, problem: _drop_negligible(g, mask, g.detach(), problem=problem), batching="broadcast")
def _drop_negligible(x: np.ndarray, mask: np.ndarray, whole: np.ndarray, *, problem: str) -> np.ndarray:
    """Matrices x with zeros at `mask`, where they must hold no more than the rounding errors of `whole`."""
    noise = math.sqrt(epsilon(x)) * np.abs(whole).max((-2, -1), keepdims=True, initial=0) + epsilon(x)
    excess = mask & (np.abs(x) > noise)
    if excess.any():
        raise LinAlgError(problem)
    return np.where(np.broadcast_to(mask, excess.shape), 0, x)


def require_zero(x: Tensor, whole: Tensor, problem: str) -> None:
    """Raise unless the matrices x are mere rounding errors of the matrices `whole`."""
    _drop_negligible(x.detach(), tensor(True), whole.detach(), problem=problem)


def divide(x: Tensor, divisor: Tensor, vanishes: Tensor, whole: Tensor, problem: str) -> Tensor:
    """x / divisor, but 0 where the divisor `vanishes`; there x must vanish too, in forward and reverse mode."""
    return _drop_negligible(x, vanishes, whole.detach(), problem=problem) / where(vanishes, 1, divisor)


def relative_resolution(values: Any) -> float:
    """The rounding of the matrix, and the error of LAPACK, which NumPy runs in double precision."""
    return 4 * epsilon(values) + 8 * values.shape[-1] * math.ulp(1)


def resolution(values: Tensor) -> Tensor:
    """The distance (..., 1, 1) below which eigenvalues or singular values (..., n) cannot be told apart."""
    sizes = abs(values.detach()).unsqueeze(-2)
    return relative_resolution(values) * (sizes.amax(-1, keepdim=True) if values.shape[-1] else sizes)


def _pull_complement(g: Tensor, out: Tensor, basis: Tensor, name: str) -> Tensor:
    out, basis = conjugate(out), conjugate(basis)
    turn = adjoint(out) @ g
    problem = f"{name}: the result depends on the vectors that complete the basis, which are arbitrary"
    require_zero(turn - adjoint(turn), g, f"{problem} and have no derivative; use the reduced factors")
    return -(out @ (adjoint(g) @ basis))


@primitive(basis=_pull_complement, batching="expand")
def _complement(basis: np.ndarray, others: np.ndarray, *, name: str) -> np.ndarray:
    """The orthonormal columns `others`, as a function of the `basis` that they are orthogonal to."""
    return others.copy()


def completed(basis: Tensor, others: Tensor, name: str) -> Tensor:
    """Orthonormal columns (..., m, k), then `others` (..., m, m - k), whose span alone has a derivative."""
    return cat([basis, _complement(basis, others.detach(), name=name)], -1) if others.shape[-1] else basis
