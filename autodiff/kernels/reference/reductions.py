"""Sums and extremes."""

from typing import Any

import numpy as np

_ACCUMULATORS = {"e": np.float64, "f": np.float64, "F": np.complex128}


def reduce_sum(x: Any, axes: tuple[int, ...]) -> Any:
    """The sum over `axes`, which stay with length 1."""
    wide = _ACCUMULATORS.get(x.dtype.char)
    sums = np.add.reduce(x, axes, wide, keepdims=True)
    return sums.astype(x.dtype) if wide else sums


def reduce_max(x: Any, axes: tuple[int, ...]) -> Any:
    """The largest value over `axes`, which stay with length 1."""
    return np.maximum.reduce(x, axes, keepdims=True)


def reduce_min(x: Any, axes: tuple[int, ...]) -> Any:
    """The smallest value over `axes`, which stay with length 1."""
    return np.minimum.reduce(x, axes, keepdims=True)
