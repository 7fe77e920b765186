"""Packed copies of weights, kept until the weights are written.

A product with few rows spends up to a fifth of its time packing its weight. So a weight that is used again and again
gets a packed copy, on which the kernels make the same sums in the same order.
"""

import math
import weakref
from typing import Any

from numpy import dtype, ndarray

from autodiff import kernels
from autodiff.core import Array
from autodiff.kernels import Convolution, tuning
from autodiff.ops.memory import Copy


class _Weight(Copy):
    """How often an array has been used since it was last written, and its packed copy if it has one."""

    __slots__ = ("copy", "is_tried", "key", "reference", "uses")

    def __init__(self, array: ndarray, key: tuple) -> None:
        weights = _weights
        self.key, self.uses, self.reference = key, 0, weakref.ref(array, lambda _: weights.pop(key, None))
        self.copy: ndarray | None = None
        self.is_tried = False

    def release(self) -> None:
        super().release()
        _weights.pop(self.key, None)


# By the id of the array, and the precision of the products.
_weights: dict[tuple, _Weight] = {}


def kept_bytes() -> int:
    """The memory that the copies take."""
    return sum(copy.nbytes for known in [*_weights.values()] if (copy := known.copy) is not None)


def _packed(weight: Array, precision: dtype, rows: int, taps: int) -> Any:
    """What to give a kernel that multiplies so many rows by this weight: its copy, or else itself."""
    # Fewer rows are dot products, which pack nothing, and sum in another order.
    if rows * taps <= tuning.DOT_ROWS or rows > tuning.KEPT_ROWS:
        return weight
    if (known := _weights.get(key := (id(weight), precision))) is None:
        # It is listed before it follows, so that no release comes too early to remove it.
        known = _weights[key] = _Weight(weight, key)
        if not known.follow(weight):
            _weights.pop(key, None)
            return weight
    if not known.is_tried:
        known.uses = uses = known.uses + 1
        # One for which there is no room asks again, less and less often.
        if uses >= tuning.KEPT_USES and uses.bit_count() == 1 and kept_bytes() + weight.nbytes <= tuning.KEPT_BYTES:
            known.copy, known.is_tried = kernels.in_panels(weight, precision=precision), True
    return weight if known.copy is None else known.copy


def _qualifies(x: Array, weight: Array) -> bool:
    """Arrays on the GPU, and those that `compile` is planning, are of other types."""
    return type(weight) is ndarray is type(x) and weight.nbytes >= tuning.COPY_LEAST_BYTES


def packed_for_linear(x: Array, weight: Array) -> Array:
    """The weight to give `kernels.linear`."""
    return _packed(weight, x.dtype, x.size // x.shape[-1], 1) if _qualifies(x, weight) else weight


def packed_for_conv(x: Array, weight: Array, geometry: Convolution) -> Array:
    """The weight to give `kernels.conv`."""
    if not _qualifies(x, weight) or geometry.groups > 1:
        return weight
    return _packed(weight, x.dtype, len(x) * math.prod(geometry.output_size), math.prod(geometry.kernel))
