"""Turning the vectors of repeated values, which are arbitrary, into a general position.

The gradient of V f(w) Vᴴ shows the slope of f only along each vector. Where f is 0 at a repeated value, a loss that
lines up with the vectors, as one entry does with those of a diagonal matrix, would hide a term that the rule cannot
find. No loss lines up with vectors in general position, so the rule sees that it has to raise.
"""

import numpy as np

from autodiff import dtypes
from autodiff.linalg.ambiguity import relative_resolution


def _noise(rows: int, columns: int, dtype: np.dtype, seed: int = 0) -> np.ndarray:
    real, imaginary = np.random.default_rng(seed).standard_normal((2, rows, columns))
    return (real + 1j * imaginary if dtype in dtypes.COMPLEX else real).astype(dtype)


def _least(values: np.ndarray) -> np.ndarray:
    return relative_resolution(values) * np.abs(values).max(-1, keepdims=True, initial=0)


def turn_repeated(values: np.ndarray, *factors: np.ndarray) -> None:
    """Rotate in place, and alike in all `factors`, the columns that belong to equal `values` (..., k)."""
    tied = np.abs(values[..., None] - values[..., None, :]) <= _least(values)[..., None]
    turned = np.zeros(values.shape, bool)
    for *matrix, position in np.argwhere(tied.sum(-1) > 1):
        group = np.flatnonzero(tied[*matrix, position] & ~turned[*matrix])
        if len(group) > 1:
            turned[*matrix, group] = True
            rotation = np.linalg.qr(_noise(len(group), len(group), factors[0].dtype)).Q
            for factor in factors:
                factor[*matrix][:, group] = factor[*matrix][:, group] @ rotation


def turn_null(values: np.ndarray, *factors: np.ndarray) -> None:
    """Choose anew, in each of `factors`, the columns from the first singular value that is 0 onwards."""
    ranks = (values > _least(values)).sum(-1)
    for matrix in map(tuple, np.argwhere(ranks < values.shape[-1])):
        rank = ranks[matrix]
        for seed, factor in enumerate(factors):
            columns = factor[matrix]
            others = _noise(len(columns), columns.shape[1] - rank, columns.dtype, seed)
            columns[:, rank:] = np.linalg.qr(np.hstack([columns[:, :rank], others])).Q[:, rank:]
