"""Padding and reversing."""

import functools

import numpy as np


@functools.lru_cache(maxsize=256)
def interior(widths: tuple[tuple[int, int], ...]) -> tuple:
    """The index that drops margins of these widths."""
    return (..., *(slice(before, -after or None) for before, after in widths))


@functools.cache
def reversing(dims: tuple[int, ...]) -> tuple:
    """The index that reverses the axes `dims`, which count from the end."""
    return (..., *(slice(None, None, -1 if dim in dims else 1) for dim in range(min(dims, default=0), 0)))


def pad(x: np.ndarray, value: np.generic, *, widths: tuple[tuple[int, int], ...]) -> np.ndarray:
    """x between margins of `value`, whose widths are (before, after) for each of the last axes."""
    shape = list(x.shape)
    for dim, (before, after) in enumerate(widths, -len(widths)):
        shape[dim] += before + after
    result = np.empty_like(x, shape=shape)
    result.fill(value)
    result[interior(widths)] = x
    return result


def flip(x: np.ndarray, *, dims: tuple[int, ...]) -> np.ndarray:
    """A copy of x with the axes `dims` reversed."""
    flipped = x[reversing(dims)]
    if x.ndim < 3 or not 1 < x.shape[-3] <= 4 or x.strides[-3] != x.itemsize:
        return flipped.astype(x.dtype)
    # NumPy's inner loop would copy one pixel of a channels-last image at a time.
    result = np.empty_like(x)
    for channel in range(x.shape[-3]):
        result[..., channel, :, :] = flipped[..., channel, :, :]
    return result
