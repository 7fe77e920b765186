"""Packed copies of weights, kept until the weights are written.

A product with few rows spends up to a fifth of its time packing its weight. So a weight that is used again and again
gets a packed copy, on which the kernels make the same sums in the same order.

A copy can be trusted only because every write to a tensor is noted in `writes`. Memory that outside code can reach gets
none. A write is noted before it starts, so only the thread that wrote last knows it to be over, and may make the copy.
"""

import math
import weakref
from threading import get_ident
from typing import Any

from numpy import ndarray

from autodiff import kernels
from autodiff.core import Array, writes
from autodiff.core.tape import EXPOSED, WHEN, WRITER
from autodiff.kernels import Convolution, tuning


class _Weight:
    """How often an array has been used since it was last written, and its copy if it has one."""

    __slots__ = ("copy", "entry", "reference", "uses", "written")

    def __init__(self, array: ndarray) -> None:
        weights, key = _weights, id(array)
        self.reference = weakref.ref(array, lambda _: weights.pop(key, None))
        (self.entry,) = writes.entries([array])
        self.written, self.uses = self.entry[WHEN], 0
        self.copy: ndarray | None = None


_weights: dict[int, _Weight] = {}


def kept_bytes() -> int:
    """The memory that the copies take."""
    return sum(copy.nbytes for known in [*_weights.values()] if (copy := known.copy) is not None)


def _packed(weight: Array, rows: int, taps: int) -> Any:
    """What to give a kernel that multiplies so many rows by this weight: its copy, or else itself."""
    known = _weights.get(id(weight))
    if known is not None and (known.entry[WHEN] != known.written or known.entry[EXPOSED]):
        _weights.pop(id(weight), None)
        known = None
    # Fewer rows are dot products, which pack nothing, and sum in another order.
    if rows * taps <= tuning.DOT_ROWS or rows > tuning.KEPT_ROWS:
        return weight
    if known is None:
        if not weight.flags.c_contiguous:
            return weight
        known = _weights[id(weight)] = _Weight(weight)
    if known.copy is None and known.entry[WRITER] in (None, get_ident()) and not known.entry[EXPOSED]:
        known.uses = uses = known.uses + 1
        # One that gets no copy is tried again, less and less often.
        if uses >= tuning.KEPT_USES and uses.bit_count() == 1 and kept_bytes() + weight.nbytes <= tuning.KEPT_BYTES:
            known.copy = kernels.in_panels(weight)
    return weight if known.copy is None else known.copy


def _qualifies(x: Array, weight: Array) -> bool:
    """Arrays on the GPU, and those that `compile` is planning, are of other types."""
    return type(weight) is ndarray is type(x) and weight.nbytes >= tuning.KEPT_LEAST_BYTES


def packed_for_linear(x: Array, weight: Array) -> Array:
    """The weight to give `kernels.linear`."""
    return _packed(weight, x.size // x.shape[-1], 1) if _qualifies(x, weight) else weight


def packed_for_conv(x: Array, weight: Array, geometry: Convolution) -> Array:
    """The weight to give `kernels.conv`."""
    if not _qualifies(x, weight) or geometry.groups > 1:
        return weight
    return _packed(weight, len(x) * math.prod(geometry.output_size), math.prod(geometry.kernel))
