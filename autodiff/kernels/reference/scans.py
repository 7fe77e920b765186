"""Linear recurrences and sorted orders, along the last axis."""

from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.kernels.tuning import PLAINLY_SORTED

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


def _stable_order(x: np.ndarray, descending: bool) -> np.ndarray:
    """Indices that sort the last axis, with NaN as the largest value and equal values in their first order."""
    if x.size > PLAINLY_SORTED and x.dtype == np.float32 and x.shape[-1] < 2**32:
        # NumPy's vectorised sort is not stable, so sort unique keys: a value's rank in the high bits, its index below.
        bits = np.where(x != x, np.float32(np.nan), x + np.float32(0)).view(np.int32)
        ranks = bits ^ ((bits >> 31) & 0x7FFFFFFF)
        keys = (~ranks if descending else ranks).astype(np.int64) << 32 | np.arange(x.shape[-1])
        keys.sort()
        return keys & 0xFFFFFFFF
    if descending:
        return x.shape[-1] - 1 - x[..., ::-1].argsort(stable=True)[..., ::-1]
    return x.argsort(stable=True)


def best_positions(x: np.ndarray, *, count: int, largest: bool) -> np.ndarray:
    """The first `count` indices of `_stable_order`. Which of several equal values make the cut is not defined."""
    length = x.shape[-1]
    if count in (0, length):
        return _stable_order(x[..., :count], largest)
    if x.size <= PLAINLY_SORTED:
        return _stable_order(x, largest)[..., :count].copy()
    parted = np.argpartition(x, length - count if largest else count - 1)
    chosen = np.sort(parted[..., -count:] if largest else parted[..., :count])
    order = _stable_order(np.take_along_axis(x, chosen, -1), largest)
    return np.take_along_axis(chosen, order, -1)
