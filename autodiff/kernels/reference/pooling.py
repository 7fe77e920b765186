"""Max and average pooling of (N, C, *spatial), window by window."""

import math
from collections.abc import Iterator

import numpy as np

from autodiff.kernels.windows import Windows


def _each_window(windows: Windows) -> Iterator[tuple[tuple, tuple]]:
    """The index of each window in the output, and of its elements in the input."""
    slices = [
        [slice(first, first + count * axis.dilation, axis.dilation) for first, count in zip(*axis.taps(), strict=True)]
        for axis in windows.axes
    ]
    for index in np.ndindex(windows.output_shape):
        yield (..., *index), (..., *(along[i] for along, i in zip(slices, index, strict=True)))


def max_pool(x: np.ndarray, *, windows: Windows) -> tuple[np.ndarray, np.ndarray]:
    """Each window's largest value and its flat spatial position: the first of equals, or the last NaN."""
    y = np.empty((*x.shape[:2], *windows.output_shape), x.dtype)
    positions, numbers = np.empty(y.shape, np.int32), np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:])
    for output, window in _each_window(windows):
        places = numbers[window].ravel()
        values = x[window].reshape(*x.shape[:2], places.size)
        last_nan = np.where(np.isnan(values), places, -1).max(-1)
        y[output], positions[output] = values.max(-1), np.where(last_nan < 0, places[values.argmax(-1)], last_nan)
    return y, positions


def max_pool_backward(g: np.ndarray, positions: np.ndarray, *, windows: Windows) -> np.ndarray:
    """`g` added up at the positions that `max_pool` gave."""
    dx = np.zeros((*g.shape[:2], math.prod(windows.input_shape)), g.dtype)
    np.add.at(dx, (*np.indices(g.shape, sparse=True)[:2], positions), g)
    return dx.reshape(*g.shape[:2], *windows.input_shape)


def avg_pool(x: np.ndarray, *, windows: Windows) -> np.ndarray:
    """Each window's sum over its divisor."""
    y = np.empty((*x.shape[:2], *windows.output_shape), x.dtype)
    for output, window in _each_window(windows):
        y[output] = x[window].sum(tuple(range(2, x.ndim)))
    return y / windows.divisors().astype(x.dtype)


def avg_pool_backward(g: np.ndarray, *, windows: Windows) -> np.ndarray:
    """The transpose of `avg_pool`."""
    dx, shares = np.zeros((*g.shape[:2], *windows.input_shape), g.dtype), g / windows.divisors()
    for output, window in _each_window(windows):
        dx[window] += np.expand_dims(shares[output], tuple(range(2, g.ndim)))
    return dx
