"""What the modules of `scipy.linalg` share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from autodiff import kernels
from autodiff.core import Tensor
from autodiff.linalg.common import matrices
from autodiff.numpy.forms import operand, operands
from autodiff.scipy.calls import in_place_of

public = in_place_of(scipy.linalg)


def square(a: Any, name: str) -> Tensor:
    """An argument as a tensor (..., n, n) of floats."""
    return matrices(operand(a), name, square=True)


def solved_for(solver: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Any) -> Tensor:
    """`solver(a, b)` on matrices of one dtype. SciPy takes b for a vector if it has one axis, and only then."""
    a, b = operands([a, b])
    return solver(a, b[:, None])[..., 0] if b.ndim == 1 else solver(a, b[(None,) * (a.ndim - b.ndim)])


def each_matrix(function: Callable, name: str, *arrays: np.ndarray) -> np.ndarray:
    """`function` on each set of matrices of a broadcast batch. Its result has the shape and dtype of the last one."""
    if kernels.is_on_gpu(arrays[0]):
        raise kernels.no_gpu_form(name)
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in arrays))
    result = np.empty(batch + arrays[-1].shape[-2:], arrays[-1].dtype)
    stacks = [np.broadcast_to(x, batch + x.shape[-2:]) for x in arrays]
    for index in np.ndindex(batch) if result.size else ():
        result[index] = function(*(x[index] for x in stacks))
    return result
