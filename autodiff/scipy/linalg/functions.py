"""Functions of square matrices (..., n, n): the exponential, the logarithm, the square root and their kin."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from autodiff import dtypes, linalg
from autodiff.core import Tensor, primitive
from autodiff.errors import InputError
from autodiff.linalg.common import epsilon, require_finite
from autodiff.linalg.functions import derivative_along
from autodiff.numpy.forms import operand, operands
from autodiff.scipy.linalg.common import each_matrix, public, square
from autodiff.scipy.linalg.equations import sylvester

__all__ = ["coshm", "cosm", "det", "expm", "expm_frechet", "logm", "norm", "sinhm", "sinm", "sqrtm", "tanhm", "tanm"]


class _NotReal(linalg.LinAlgError):
    """A real matrix has a complex root or logarithm. Only a replay, whose dtypes are fixed, lets this through."""


def _principal(function: Callable, a: np.ndarray) -> np.ndarray:
    """SciPy's `function` of each matrix, in the dtype of a."""

    def of_one(matrix: np.ndarray) -> np.ndarray:
        require_finite(matrix, function.__name__)
        result = function(matrix.astype(dtypes.widened(a.dtype)))
        if a.dtype in dtypes.COMPLEX or not np.iscomplexobj(result):
            return result
        if np.abs(result.imag).max() > 100 * len(matrix) * epsilon(a) * np.abs(result).max():
            raise _NotReal(f"{function.__name__}: the result is not real; give the matrix a complex dtype")
        return result.real

    return each_matrix(of_one, function.__name__, a)


def _real_if_possible(op: Callable, a: Tensor) -> Tensor:
    try:
        return op(a)
    except _NotReal:
        return op(a.to(np.promote_types(a.dtype, np.complex64)))


@primitive(a=lambda g, out: sylvester(out.mT, out.mT, g), batching="broadcast")
def _sqrtm(a: np.ndarray) -> np.ndarray:
    return _principal(scipy.linalg.sqrtm, a)


def _pull_logm(g: Tensor, out: Tensor) -> Tensor:
    # log a = 2 log √a. The eigenvalues of the root lie far from the branch cut, so rounding moves none across it.
    root = linalg.matrix_exp(out.mT / 2)
    return sylvester(root, root, 2 * derivative_along(_logm, root, g))


@primitive(a=_pull_logm, batching="broadcast")
def _logm(a: np.ndarray) -> np.ndarray:
    return _principal(scipy.linalg.logm, a)


@public
def sqrtm(A: Any) -> Any:
    """The principal square root, which is complex for a real A with a negative eigenvalue."""
    return _real_if_possible(_sqrtm, square(A, "sqrtm"))


@public
def logm(A: Any) -> Any:
    """The principal logarithm, which is complex for a real A with a negative eigenvalue."""
    return _real_if_possible(_logm, square(A, "logm"))


@public
def expm(A: Any) -> Any:
    """I + A + A²/2! + ..."""
    return linalg.matrix_exp(square(A, "expm"))


@public
def expm_frechet(
    A: Any, E: Any, method: str | None = None, compute_expm: bool = True, check_finite: bool = True
) -> Any:
    """`expm(A)`, if `compute_expm`, and its derivative along E. On tensors, every `method` is "blockEnlarge"."""
    a, direction = operands([square(A, "expm_frechet"), square(E, "expm_frechet")])
    if a.shape != direction.shape:
        raise InputError(f"expm_frechet: A and E must have one shape, got {a.shape} and {direction.shape}")
    slope = derivative_along(linalg.matrix_exp, a, direction)
    return (linalg.matrix_exp(a), slope) if compute_expm else slope


def _even_and_odd(a: Tensor) -> tuple[Tensor, Tensor]:
    """cosh and sinh."""
    rising, falling = linalg.matrix_exp(a), linalg.matrix_exp(-a)
    return (rising + falling) / 2, (rising - falling) / 2


def _cosine_and_sine(a: Tensor) -> tuple[Tensor, Tensor]:
    if a.is_complex():
        even, odd = _even_and_odd(1j * a)
        return even, -1j * odd
    turned = linalg.matrix_exp(1j * a)
    return turned.real.clone(), turned.imag.clone()


@public
def cosm(A: Any) -> Any:
    """The matrix cosine."""
    return _cosine_and_sine(square(A, "cosm"))[0]


@public
def sinm(A: Any) -> Any:
    """The matrix sine."""
    return _cosine_and_sine(square(A, "sinm"))[1]


@public
def tanm(A: Any) -> Any:
    """The matrix tangent."""
    return linalg.solve(*_cosine_and_sine(square(A, "tanm")))


@public
def coshm(A: Any) -> Any:
    """The hyperbolic matrix cosine."""
    return _even_and_odd(square(A, "coshm"))[0]


@public
def sinhm(A: Any) -> Any:
    """The hyperbolic matrix sine."""
    return _even_and_odd(square(A, "sinhm"))[1]


@public
def tanhm(A: Any) -> Any:
    """The hyperbolic matrix tangent."""
    return linalg.solve(*_even_and_odd(square(A, "tanhm")))


@public
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """The determinants (...), in double precision."""
    a = square(a, "det")
    return linalg.det(a.to(dtypes.widened(a.dtype)))


@public
def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True) -> Any:
    """A norm of vectors or of matrices, as in `np.linalg.norm`."""
    return np.linalg.norm(operand(a), ord, axis, keepdims)
