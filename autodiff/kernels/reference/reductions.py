"""Sums and extremes."""

import numpy as np

from autodiff import dtypes

_WIDER = {dtype: wide for dtype, wide in dtypes.ACCUMULATOR.items() if dtype in dtypes.INEXACT and wide != dtype}


def reduce_sum(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The sum over `axes`, which stay with length 1. Floats accumulate in double precision, integers in 64 bits."""
    wide = _WIDER.get(x.dtype)
    sums = np.add.reduce(x, axes, wide, keepdims=True)
    return sums.astype(x.dtype) if wide is not None else sums


def reduce_max(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The largest value over `axes`, which stay with length 1, or NaN if there is one."""
    return np.maximum.reduce(x, axes, keepdims=True)


def reduce_min(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The smallest value over `axes`, which stay with length 1, or NaN if there is one."""
    return np.minimum.reduce(x, axes, keepdims=True)
