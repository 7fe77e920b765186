"""Reading and adding by an index along one axis, of any dtype and size: in NumPy, or in a native kernel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.dtypes import KERNEL_FLOATS
from autodiff.kernels import tuning
from autodiff.kernels.arrays import DeviceArray
from autodiff.kernels.general import copy, zeros
from autodiff.kernels.planned import Planned, in_python
from autodiff.kernels.quiet import quiet
from autodiff.kernels.registry import load


class Lookup(NamedTuple):
    """How op `name` uses an int64 index along axis `dim`, which counts from the start.

    With `slices`, each entry names a whole slice, and the index's axes take the place of `dim`. Otherwise each entry
    names one element, and the index has the array's shape, except along `dim`.
    """

    name: str
    dim: int
    slices: bool = True
    negative: bool = False


def check_indices(
    indices: Sequence[np.ndarray], lengths: Sequence[int], name: str = "index", negative: bool = True
) -> None:
    """Raise unless each array of indices lies in [-length, length), or in [0, length) if none may be `negative`."""
    for index, length in zip(indices, lengths, strict=False):
        if isinstance(index, DeviceArray):
            if not index.lies_within(-length * negative, length):
                check_indices([index.to_host()], [length], name, negative)
        elif index.size and not -length * negative <= index.min() <= index.max() < length:
            bad = index.max() if index.max() >= length else index.min()
            raise IndexError(f"{name}: {bad} is out of range for an axis of length {length}")


def _checked_key(shape: tuple[int, ...], index: np.ndarray, how: Lookup) -> tuple:
    """The lookup as an index for NumPy."""
    check_indices([index], [shape[how.dim]], how.name, how.negative)
    key: list = [slice(None)] * len(shape) if how.slices else list(np.indices(index.shape, sparse=True))
    key[how.dim] = index
    return tuple(key)


def _is_native(size: int, operand: Any, index: Any) -> bool:
    """Whether a lookup in a table of `size` elements, in the dtype of `operand`, is work for the kernel."""
    least = tuning.NATIVE_LOOKUP_ELEMENTS
    large = size >= least or index.size >= least or type(operand) is Planned
    return large and operand.dtype in KERNEL_FLOATS and size > 0 < index.size


def _report(misses: Any, index: Any, length: int, how: Lookup) -> None:
    """Raise if a kernel met indices out of range."""

    def check(index: np.ndarray) -> tuple:
        check_indices([index], [length], how.name, how.negative)
        return ()

    # A replay checks the index itself, which it can do before any kernel.
    if type(misses) is Planned or any(misses.tolist()):
        in_python("checking indices", check, index)


def take(x: Any, index: Any, how: Lookup) -> np.ndarray:
    """The slices or the elements of x that `index` names."""
    small = 0 < x.size * index.size < tuning.NATIVE_ELEMENTS * x.shape[how.dim] and type(x) is not Planned
    if small and how.slices and x.flags.c_contiguous and (how.negative or np.minimum.reduce(index, None) >= 0):
        try:
            return x.take(index, how.dim)
        except IndexError:
            pass  # the paths below name the op and the index
    # The kernel declines where putting x in order would cost far more than the lookup.
    if _is_native(x.size, x, index) and (taken := load("cpu.loops.indexing").take(x, index, how=how)):
        _report(taken[1], index, x.shape[how.dim], how)
        return taken[0]
    picked = x[_checked_key(x.shape, index, how)]
    # NumPy treats an index without axes as an integer, and gives a view.
    return picked if index.ndim else picked.copy()


def add_at(target: Any, values: Any, index: Any, how: Lookup) -> None:
    """Add each of `values`, in order, to the place in `target` from which `take` reads it. The index is checked."""
    if _is_native(target.size, target, index) and target.flags.c_contiguous and values.dtype == target.dtype:
        load("cpu.loops.indexing").add_at(target, values, index, how=how)
    else:
        quiet().run(np.add.at, target, _checked_key(target.shape, index, how), values)


def added_at(base: Any, values: Any, index: Any, shape: tuple[int, ...], how: Lookup) -> np.ndarray:
    """A copy of `base` after `add_at`, for any index; or, if `base` is None, zeros of `shape`, for a checked one."""
    if _is_native(math.prod(shape), values, index):
        total, misses = load("cpu.loops.indexing").added_at(base, values, index, shape=shape, how=how)
        if base is not None:
            _report(misses, index, shape[how.dim], how)
        return total
    total = zeros(shape, values.dtype) if base is None else copy(base)
    np.add.at(total, _checked_key(shape, index, how), values)
    return total


def written_at(base: Any, values: Any, index: Any, how: Lookup) -> np.ndarray:
    """A copy of the float array `base` in which single `values` replace what `take` would read; the last one holds."""
    result, misses = load("cpu.loops.indexing").written_at(base, values, index, how=how)
    _report(misses, index, base.shape[how.dim], how)
    return result
