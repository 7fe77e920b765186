"""Linear equations whose unknown is a matrix: Sylvester's and Lyapunov's."""

from typing import Any

import numpy as np
import scipy.linalg

from autodiff import linalg
from autodiff.core import Tensor, primitive
from autodiff.errors import InputError
from autodiff.linalg.common import adjoint, identity_like
from autodiff.numpy.forms import operands
from autodiff.ops.elementwise import check_broadcast
from autodiff.scipy.linalg.common import each_matrix, public, square

__all__ = ["solve_continuous_lyapunov", "solve_discrete_lyapunov", "solve_sylvester"]


def _pull_sylvester(g: Tensor, a: Tensor, b: Tensor, out: Tensor, needs: tuple) -> tuple:
    for_q = sylvester(a.mT, b.mT, g)
    return -(for_q @ out.mT) if needs[0] else None, -(out.mT @ for_q) if needs[1] else None, for_q


@primitive(joint=_pull_sylvester, batching="broadcast")
def sylvester(a: np.ndarray, b: np.ndarray, q: np.ndarray) -> np.ndarray:
    """x with a x + x b = q."""

    def solve_one(a: np.ndarray, b: np.ndarray, q: np.ndarray) -> Any:
        return scipy.linalg.solve_sylvester(a, b, q) if np.isfinite(a).all() and np.isfinite(b).all() else np.nan

    return each_matrix(solve_one, "solve_sylvester", a, b, q)


def _checked_sylvester(a: Tensor, b: Tensor, q: Any, name: str) -> Tensor:
    a, b, q = operands([a, b, q])
    if q.shape[-2:] != (a.shape[-1], b.shape[-1]):
        raise InputError(f"{name}: expected q of shape (..., {a.shape[-1]}, {b.shape[-1]}), got {q.shape}")
    check_broadcast(name, a.shape[:-2], b.shape[:-2], q.shape[:-2])
    return sylvester(a, b, q)


@public
def solve_sylvester(a: Any, b: Any, q: Any) -> Any:
    """x (..., m, n) with a x + x b = q, for a (..., m, m) and b (..., n, n)."""
    return _checked_sylvester(square(a, "solve_sylvester"), square(b, "solve_sylvester"), q, "solve_sylvester")


@public
def solve_continuous_lyapunov(a: Any, q: Any) -> Any:
    """x (..., n, n) with a x + x aᴴ = q."""
    a = square(a, "solve_continuous_lyapunov")
    return _checked_sylvester(a, adjoint(a), q, "solve_continuous_lyapunov")


@public
def solve_discrete_lyapunov(a: Any, q: Any, method: str | None = None) -> Any:
    """x (..., n, n) with a x aᴴ - x + q = 0. On tensors, every `method` is "bilinear"."""
    name = "solve_discrete_lyapunov"
    if method is not None and method.lower() not in ("direct", "bilinear"):
        raise InputError(f"{name}: method must be 'direct' or 'bilinear', got {method!r}")
    a, q = operands([square(a, name), square(q, name)])
    # The Cayley transform of a turns this equation into the continuous one.
    inverse = linalg.inv(a + identity_like(a))
    cayley = identity_like(a) - 2 * inverse
    return _checked_sylvester(cayley, adjoint(cayley), -2 * inverse @ q @ adjoint(inverse), name)
