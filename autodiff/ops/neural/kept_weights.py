"""Packed copies of weights, kept until the weights are written.

A product with few rows spends up to a fifth of its time packing its weight. So a weight that is used again and again
gets a packed copy, on which the kernels make the same sums in the same order. A product with very few rows packs
nothing, but waits for its weight: if it rounds that to 16 bits, it gets a copy that is rounded already.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from numpy import dtype, ndarray

from autodiff import kernels
from autodiff.core import Array
from autodiff.kernels import Convolution, tuning
from autodiff.kernels.draft import gains_from_panels
from autodiff.kernels.portable import lookahead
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


# By the id of the array, the precision of the products, and the function that makes the copy.
_weights: dict[tuple, _Weight] = {}
# What compiled programs keep besides, by id.
_others: weakref.WeakValueDictionary[int, ndarray] = weakref.WeakValueDictionary()


def kept_bytes() -> int:
    """The memory that the copies take."""
    copies = [*(known.copy for known in [*_weights.values()]), *(reference() for reference in _others.valuerefs())]
    return sum(copy.nbytes for copy in copies if copy is not None)


def room() -> int:
    """How many more bytes may be kept."""
    return tuning.KEPT_BYTES - kept_bytes()


def count(arrays: Iterable[ndarray]) -> None:
    """Count these among the copies, for as long as they live."""
    _others.update({id(array): array for array in arrays})


def _in_panels(weight: Array, precision: dtype) -> Array | None:
    return kernels.in_panels(weight, precision=precision)


def _listed(weight: Array, key: tuple) -> _Weight | None:
    """A new entry, or None if the weight could change unnoticed."""
    # It is listed before it follows, so that no release comes too early to remove it.
    known = _weights[key] = _Weight(weight, key)
    if known.follow(weight):
        return known
    _weights.pop(key, None)
    return None


def packed_now(weight: ndarray, precision: dtype) -> ndarray | None:
    """The weight's packed copy, which is made at once if there is room. It lasts no longer than this very array."""
    if (known := _weights.get(key := (id(weight), precision, _in_panels)) or _listed(weight, key)) is None:
        return None
    if not known.is_tried and weight.size * precision.itemsize <= room():
        known.copy, known.is_tried = _in_panels(weight, precision), True
    return known.copy


def _kept(weight: Array, precision: dtype, make: Callable) -> Any:
    """`make(weight, precision)` if the weight has been used often enough, or else itself."""
    if (known := _weights.get(key := (id(weight), precision, make)) or _listed(weight, key)) is None:
        return weight
    if not known.is_tried:
        known.uses = uses = known.uses + 1
        # One for which there is no room asks again, less and less often.
        is_due = uses >= tuning.KEPT_USES and uses.bit_count() == 1
        if is_due and weight.size * precision.itemsize <= room():
            known.copy, known.is_tried = make(weight, precision), True
    return weight if known.copy is None else known.copy


def _qualifies(x: Array, weight: Array) -> bool:
    """Arrays on the GPU, and those that `compile` is planning, are of other types."""
    return type(weight) is ndarray is type(x) and weight.nbytes >= tuning.COPY_LEAST_BYTES


def packed_for_linear(x: Array, weight: Array) -> Array:
    """The weight to give `kernels.linear`."""
    if not (type(weight) is ndarray is type(x) and weight.nbytes >= tuning.COPY_LEAST_BYTES):  # `_qualifies`, inline
        return weight
    if (rows := x.size // x.shape[-1]) > tuning.DOT_ROWS:
        return _kept(weight, x.dtype, _in_panels) if gains_from_panels(rows, 1) else weight
    if weight.itemsize > x.itemsize and weight.flags.c_contiguous:
        weight = _kept(weight, x.dtype, kernels.copy)
    lookahead.note(weight)
    return weight


@functools.lru_cache(maxsize=1024)
def _positions_and_taps(geometry: Convolution) -> tuple[int, int]:
    return math.prod(geometry.output_size), math.prod(geometry.kernel)


def packed_for_conv(x: Array, weight: Array, geometry: Convolution) -> Array:
    """The weight to give `kernels.conv`."""
    if not _qualifies(x, weight) or geometry.groups > 1:
        return weight
    positions, taps = _positions_and_taps(geometry)
    gains = gains_from_panels(len(x) * positions, taps)
    return _kept(weight, x.dtype, _in_panels) if gains else weight
