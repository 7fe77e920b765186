"""Sums and extremes."""

from typing import Any

import numpy as np

from autodiff import dtypes

_WIDER = {dtype: wide for dtype, wide in dtypes.ACCUMULATOR.items() if dtype in dtypes.INEXACT and wide != dtype}


def reduce_sum(x: Any, axes: tuple[int, ...]) -> Any:
    """The sum over `axes`, which stay with length 1."""
    wide = _WIDER.get(x.dtype)
    sums = np.add.reduce(x, axes, wide, keepdims=True)
    return sums.astype(x.dtype) if wide is not None else sums


def reduce_max(x: Any, axes: tuple[int, ...]) -> Any:
    """The largest value over `axes`, which stay with length 1."""
    return np.maximum.reduce(x, axes, keepdims=True)


def reduce_min(x: Any, axes: tuple[int, ...]) -> Any:
    """The smallest value over `axes`, which stay with length 1."""
    return np.minimum.reduce(x, axes, keepdims=True)
