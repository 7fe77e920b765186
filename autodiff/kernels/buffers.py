"""Arrays' memory: its layouts, allocating it from the pool, and who shares it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from autodiff.kernels import tuning
from autodiff.kernels.memory.pool import Pool

ALIGNMENT = 64

pool = Pool()


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None, itemsize: int = 1) -> tuple[int, ...]:
    """Strides without gaps, with the axes laid out from slowest to fastest in `order` (default: C order)."""
    strides, faster = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        itemsize *= faster or 1
        strides[axis], faster = itemsize, shape[axis]
    return tuple(strides)


def physical_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """The axes from slowest to fastest. Those of length 1 and broadcast ones keep their place."""
    slower = None
    for axis, stride in enumerate(strides):
        if stride and shape[axis] > 1:
            if stride < 0 or (slower is not None and stride > slower):
                break
            slower = stride
    else:
        return tuple(range(len(shape)))
    moving = [axis for axis, stride in enumerate(strides) if stride and shape[axis] > 1]
    order = list(range(len(shape)))
    for place, axis in enumerate(sorted(moving, key=lambda axis: -abs(strides[axis]))):
        order[moving[place]] = axis
    return tuple(order)


def extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """Where an array's memory starts and ends, counted from its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + itemsize


def channels_last(ndim: int) -> tuple[int, ...]:
    """The physical order of (N, C, *spatial) images."""
    return (0, *range(2, ndim), 1)


def allocator(shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]) -> Callable[[], np.ndarray]:
    """What makes uninitialised arrays with these strides in bytes, which leave no gaps."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes >= tuning.POOLED_BYTES:
        return lambda: ndarray(shape, dtype, pool.take(nbytes), 0, strides)
    if nbytes and strides == dense_strides(shape, None, dtype.itemsize):
        return functools.partial(np.empty, shape, dtype)
    return functools.partial(ndarray, shape, dtype, None, 0, strides)  # type: ignore[arg-type]


def empty(shape: tuple[int, ...], dtype: np.dtype, order: Sequence[int] | None = None) -> np.ndarray:
    """An uninitialised array, with its axes laid out in `order` (default: C order)."""
    nbytes = int(math.prod(shape)) * dtype.itemsize
    memory = pool.take(nbytes) if nbytes >= tuning.POOLED_BYTES else None
    strides = None if order is None and nbytes else dense_strides(shape, order, dtype.itemsize)
    return ndarray(shape, dtype, memory, 0, strides)


def repeated_zero(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that take no memory. As an operand, unlike an option, their shape can change without a new plan."""
    return ndarray(shape, dtype, bytes(dtype.itemsize), 0, (0,) * len(shape))


def may_overlap(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays may have an element in common. Those that merely interleave do not."""
    return np.may_share_memory(first, second, tuning.OVERLAP_WORK)  # type: ignore[arg-type]


def owner(array: Any) -> Any:
    """The array that stands for the memory of `array` and of all its aliases."""
    base = array.base
    if base is None:
        return array
    memory = base if type(base) is ndarray or type(base) is type(array) else array
    # NumPy's sliding windows refer to their source through a stand-in object.
    source = getattr(memory.base, "base", None)
    return owner(source) if type(source) is ndarray else memory
