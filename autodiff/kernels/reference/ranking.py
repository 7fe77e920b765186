"""Finding elements by their rank. NaN counts as the largest value, unless a docstring says otherwise."""

import numpy as np

from autodiff.kernels.tuning import NATIVE_ELEMENTS, PLAINLY_SORTED


def position_of_extreme(x: np.ndarray, *, axis: int, largest: bool) -> np.ndarray:
    """Where the first largest or smallest value, or the first NaN, lies along a negative `axis`, which stays."""
    return (x.argmax if largest else x.argmin)(axis, keepdims=True)


def positions_of_records(x: np.ndarray, *, largest: bool) -> np.ndarray:
    """For each element, where the largest or smallest value so far, or else a NaN, last stood along the last axis."""
    records = (x == (np.maximum if largest else np.minimum).accumulate(x, -1)) | (x != x)
    places = np.ones_like(x, np.int64, shape=x.shape[-1:]).cumsum(0) - 1
    return np.maximum.accumulate(np.where(records, places, 0), -1)


def _stable_order(x: np.ndarray, descending: bool) -> np.ndarray:
    """Indices that sort the last axis, with NaN as the largest value and equal values in their first order."""
    if x.size > PLAINLY_SORTED and x.dtype == np.float32 and x.shape[-1] < 2**32:
        # NumPy's vectorised sort is not stable, so sort unique keys: a value's rank in the high bits, its index below.
        bits = np.where(x != x, np.float32(np.nan), x + np.float32(0)).view(np.int32)
        ranks = bits ^ ((bits >> 31) & 0x7FFFFFFF)
        keys = (~ranks if descending else ranks).astype(np.int64) << 32 | np.arange(x.shape[-1])
        keys.sort()
        return keys & 0xFFFFFFFF
    if x.size > PLAINLY_SORTED and x.dtype == np.int64 and 0 <= x.min() <= x.max() < 2**15:
        x = x.astype(np.int16)  # such as the numbers of classes or experts, which NumPy then sorts by radix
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


def _comes_before(probe: np.ndarray, values: np.ndarray, right: bool) -> np.ndarray:
    return (probe <= values) | (values != values) if right else ~(probe >= values) & (probe == probe)


def insertion_points(rows: np.ndarray, values: np.ndarray, *, right: bool) -> np.ndarray:
    """Where values (..., M) would go in sorted rows (..., N): before their equals, or after them if `right`."""
    if rows.ndim == 1:
        return np.searchsorted(rows, values, "right" if right else "left")
    if values.size * rows.shape[-1] < NATIVE_ELEMENTS:
        return _comes_before(rows[..., None, :], values[..., None], right).sum(-1)
    # A binary search in every row at once.
    length, passed = rows.shape[-1], np.zeros_like(values, np.int64, order="C")
    for bit in reversed(range(length.bit_length())):
        further = passed + (1 << bit)
        probe = np.take_along_axis(rows, np.minimum(further, length) - 1, -1)
        passed = np.where(_comes_before(probe, values, right) & (further <= length), further, passed)
    return passed
