"""What the modules of `linalg` share: argument checks, LAPACK's failures, and small matrix helpers."""

from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.core import Operand, Tensor, as_operand
from autodiff.errors import DtypeError, InputError
from autodiff.ops.tensors.conversion import as_inexact
from autodiff.ops.tensors.creation import eye


class LinAlgError(RuntimeError, np.linalg.LinAlgError):
    """A matrix is singular or not positive definite, or a derivative of its factors does not exist."""


def matrices(value: Operand, name: str, *, square: bool = False) -> Tensor:
    """An argument as a tensor (..., m, n) in a dtype that LAPACK has. Integers become floats."""
    a = as_operand(value)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise InputError(f"{name}: expected matrices of shape (..., {'n' if square else 'm'}, n), got {a.shape}")
    if a.dtype in dtypes.NARROW_FLOATS:
        raise DtypeError(f"{name}: {a.dtype} is too coarse; convert with .float()")
    return as_inexact(a)


def epsilon(x: Any) -> float:
    """The relative spacing of numbers in the dtype of x."""
    return float(dtypes.float_info(x.dtype).eps)


def conjugate(x: Tensor) -> Tensor:
    """The complex conjugate, with no copy of a real tensor."""
    return x.conj() if x.dtype in dtypes.COMPLEX else x


def adjoint(x: Tensor) -> Tensor:
    """The conjugate transpose of each matrix."""
    return conjugate(x).mT


def identity_like(x: Tensor) -> Tensor:
    """One (m, n) matrix with ones on its diagonal, for x of shape (..., m, n)."""
    return eye(*x.shape[-2:], dtype=x.dtype, device=x.device)


def diagonal_of(x: Tensor) -> Tensor:
    """The diagonal of each matrix."""
    return x.diagonal(0, -2, -1)


def failure(name: str, problem: str, index: tuple) -> LinAlgError:
    """The error for the matrix at `index` of a batch."""
    which = f"matrix {list(map(int, index))} of the batch" if index else "the matrix"
    return LinAlgError(f"{name}: {which} {problem}")


def refuse(bad: Any, name: str, problem: str) -> None:
    """Raise if any matrix of a batch is flagged in `bad`."""
    if bad.any():
        raise failure(name, problem, tuple(np.argwhere(bad)[0]))


def require_finite(a: np.ndarray, name: str) -> None:
    """Raise for NaN and infinity, on which LAPACK's iterations fail, hang or return plausible numbers."""
    refuse(~np.isfinite(a).all((-2, -1)), name, "contains NaN or infinity")
