"""Matrix products."""

import math
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.core.elementwise import check_broadcast, promoted
from autodiff.core.primitive import primitive
from autodiff.core.tensor import Tensor
from autodiff.kernels import tuning
from autodiff.kernels.general import FLOATS
from autodiff.ops.arithmetic import bind_operator
from autodiff.ops.declare import op
from autodiff.ops.views import _reshape, swap_last

__all__ = ["matmul"]


@primitive(
    a=lambda g, b: _matmul(g, swap_last(b)),
    b=lambda g, a: _matmul(swap_last(a), g),
    structure="bilinear",
    batching="broadcast",
    on_arrays=True,
)
def _matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    large = max(a.size * b.shape[-1], b.size * a.shape[-2]) >= tuning.NATIVE_PRODUCTS
    return kernels.matmul(a, b) if large and a.dtype in FLOATS else np.matmul(a, b)


@op
def matmul(input: Tensor, other: Any) -> Tensor:
    """(..., m, k) @ (..., k, n), with the leading axes broadcast. A vector counts as one row, or one column."""
    a, b = (input, other) if isinstance(other, Tensor) and input.dtype is other.dtype else promoted((input, other))
    left, right = a.shape, b.shape
    if not left or not right or left[-1] != right[-min(len(right), 2)]:
        raise ValueError(f"matmul: shapes {left} and {right} cannot be multiplied")
    if len(left) == 2 == len(right):
        return _matmul(a, b)
    if len(right) <= 2:
        # One tall product, whose gradient for b needs no sum over the stack.
        rows = _reshape(a, shape=(math.prod(left[:-1]), left[-1]))
        product = _matmul(rows, b if len(right) == 2 else _reshape(b, shape=(*right, 1)))
        return _reshape(product, shape=(*left[:-1], *right[1:]))
    check_broadcast("matmul", left[:-2], right[:-2])
    return _matmul(a, b) if len(left) > 1 else _matmul(_reshape(a, shape=(1, *left)), b).squeeze(-2)


bind_operator("matmul", matmul)
