"""Sums and extremes, of any dtype and size: NumPy when small, a native kernel when large."""

from typing import Any

import numpy as np

from autodiff.dtypes import KERNEL_FLOATS
from autodiff.kernels import tuning
from autodiff.kernels.arrays import DeviceArray
from autodiff.kernels.formula import Formula
from autodiff.kernels.general import evaluate
from autodiff.kernels.planned import Planned
from autodiff.kernels.quiet import quiet
from autodiff.kernels.reference import reductions as plain
from autodiff.kernels.registry import load


def is_native(x: Any, long: bool = False) -> bool:
    """Whether an array is work for a native kernel. `long` says that NumPy would make several passes or a cast."""
    least = tuning.NATIVE_LONG_ELEMENTS if long else tuning.NATIVE_ELEMENTS
    return (x.size >= least or type(x) is Planned or isinstance(x, DeviceArray)) and x.dtype in KERNEL_FLOATS


def reduce_sum(x: Any, axes: tuple[int, ...]) -> Any:
    """The sum over `axes`, which stay with length 1. Floats accumulate in double precision, integers in 64 bits."""
    if is_native(x, long=x.itemsize == 4):
        return load("cpu.loops.reductions").reduce(x, axes=axes, kind="sum")
    return quiet().run(plain.reduce_sum, x, axes)


def reduce_max(x: Any, axes: tuple[int, ...]) -> Any:
    """The largest value over `axes`, which stay with length 1, or NaN if there is one."""
    if is_native(x):
        return load("cpu.loops.reductions").reduce(x, axes=axes, kind="max")
    return quiet().run(plain.reduce_max, x, axes)


def reduce_min(x: Any, axes: tuple[int, ...]) -> Any:
    """The smallest value over `axes`, which stay with length 1, or NaN if there is one."""
    if is_native(x):
        return load("cpu.loops.reductions").reduce(x, axes=axes, kind="min")
    return quiet().run(plain.reduce_min, x, axes)


def _place_if_extreme(x: Any, extreme: Any, place: Any) -> Any:
    return x.apply("where", np.where, ((x == extreme) | (x != x), place, np.inf))


_PLACE_IF_EXTREME = Formula(_place_if_extreme, 3)


def position_of_extreme(x: Any, axis: int, largest: bool) -> Any:
    """Where the first largest or smallest value, or the first NaN, lies along a negative `axis`, which stays."""
    length = x.shape[axis]
    # NumPy is quick along long runs of adjacent values. Places are counted in floats, which must hold them exactly.
    suits_numpy = (x.strides[axis] == x.itemsize and length >= tuning.SEARCHED_RUN) or length > 2**24
    if suits_numpy or type(x) is not np.ndarray or not is_native(x):
        return (x.argmax if largest else x.argmin)(axis, keepdims=True)
    axes, places = (x.ndim + axis,), np.arange(length, dtype=x.dtype).reshape(-1, *(1,) * (-1 - axis))
    extreme = (reduce_max if largest else reduce_min)(x, axes)
    return reduce_min(evaluate(_PLACE_IF_EXTREME, x, extreme, places), axes).astype(np.int64)
