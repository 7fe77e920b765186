"""Linear recurrences and products, along the last axis."""

from typing import Any

import numpy as np

from autodiff import dtypes

_ACCUMULATORS = {dtype: dtypes.ACCUMULATOR[dtype] for dtype in dtypes.INEXACT}


def _solve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Joining neighbouring steps halves the problem, so the work is linear and takes log n passes."""
    s = b.copy()
    if s.shape[-1] > 1:
        s[..., 1::2] = _solve(a[..., 1::2] * a[..., :-1:2], a[..., 1::2] * b[..., :-1:2] + b[..., 1::2])
        s[..., 2::2] += a[..., 2::2] * s[..., 1:-1:2]
    return s


def recurrence(a: Any, b: Any, *, reverse: bool) -> np.ndarray:
    """s[0] = b[0] and s[i] = a[i] · s[i - 1] + b[i], from the far end if `reverse`; floats accumulate in float64.

    a and b have one shape and dtype. If one is None, these are the running sums of b or the running products of a.
    """
    result, step = np.empty_like(a if b is None else b), -1 if reverse else 1
    wide = _ACCUMULATORS.get(result.dtype, result.dtype)
    if a is None:
        running = np.add.accumulate(b[..., ::step], -1, wide)
    elif b is None:
        running = np.multiply.accumulate(a[..., ::step], -1, wide)
    else:
        running = _solve(a[..., ::step].astype(wide, copy=False), b[..., ::step].astype(wide, copy=False))
    result[..., ::step] = running
    return result


def product(x: np.ndarray, gains: Any = None) -> np.ndarray:
    """The product (..., 1) of x (..., n); or, given `gains` (..., 1), those times the product of all but each element.

    Floats accumulate in float64, and nothing is divided, so zeros are no case.
    """
    wide = _ACCUMULATORS.get(x.dtype, x.dtype)
    if gains is None:
        return np.multiply.reduce(x, -1, wide, keepdims=True).astype(x.dtype)
    # The two rows of factors run in opposite directions, each one place late.
    factors = np.empty_like(x, wide, order="C", shape=(2, *x.shape))
    factors[0, ..., :1], factors[0, ..., 1:] = gains, x[..., :-1]
    factors[1, ..., :1], factors[1, ..., 1:] = 1, x[..., :0:-1]
    running = np.multiply.accumulate(factors, -1)
    return (running[0] * running[1, ..., ::-1]).astype(x.dtype)
