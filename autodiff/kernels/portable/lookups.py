"""Reading, adding and writing by an index along one axis."""

import functools
import math
from typing import Any

import numpy as np

from autodiff.dtypes import LAYER_FLOATS, NARROW_FLOATS, NUMERIC, int64
from autodiff.kernels import buffers, tuning
from autodiff.kernels.arrays import ON_HOST, Array, is_on_gpu
from autodiff.kernels.lookups import Lookup, check_indices, check_lookup, is_within
from autodiff.kernels.planned import Planned
from autodiff.kernels.portable.copies import copy, on_device_of, zeros
from autodiff.kernels.portable.widening import run_widened, widened
from autodiff.kernels.quiet import quiet
from autodiff.kernels.registry import Entry, Kernel

_LOOKUPS = None, Entry("cpu.loops.indexing", LAYER_FLOATS), Entry("cuda.lookups", NUMERIC)
_TAKE, _ADD_AT = Kernel("take", *_LOOKUPS, widens=False), Kernel("add_at", *_LOOKUPS, writes=1)
_ADDED_AT, _WRITTEN_AT = Kernel("added_at", *_LOOKUPS, lead=1), Kernel("written_at", *_LOOKUPS, widens=False)
_WRITTEN_AT_BACKWARD, _EXTREME_AT = Kernel("written_at_backward", *_LOOKUPS), Kernel("extreme_at", *_LOOKUPS)
_LOCATE = Kernel("locate", None, Entry("cpu.loops.indexing", [int64]))


@functools.lru_cache(maxsize=256)
def _own_places(shape: tuple[int, ...]) -> tuple:
    return np.indices(shape, sparse=True)


def _key(index: np.ndarray, how: Lookup) -> tuple:
    """The lookup as an index for NumPy."""
    dim = how.dim
    if how.slices:
        return *(slice(None),) * dim, index
    places = _own_places(index.shape) if index.size < tuning.NATIVE_ELEMENTS else np.indices(index.shape, sparse=True)
    return *places[:dim], index, *places[dim + 1 :]


def _checked_key(shape: tuple[int, ...], index: np.ndarray, how: Lookup) -> tuple:
    if not (index.size and type(index) is np.ndarray and is_within(index, shape[how.dim])):
        check_indices([index], [shape[how.dim]], how.name, how.negative)
    return _key(index, how)


def _suits(kernel: Kernel, size: int, operand: Array, index: Array, other: Array | None = None) -> bool:
    """Whether a lookup in a table of `size` elements, in the dtype of `operand`, is work for a kernel."""
    on_host = type(operand) in ON_HOST and type(index) in ON_HOST and type(other) in ON_HOST
    if not on_host and any(map(is_on_gpu, (operand, index, other))):
        return True
    least = tuning.NATIVE_LOOKUP_ELEMENTS
    # NumPy would round a sum of 16-bit floats at each step.
    pays = size >= least or index.size >= least or type(operand) is Planned or operand.dtype in NARROW_FLOATS
    return pays and operand.dtype in kernel.dtypes and size > 0 < index.size


def _report(misses: Any, index: Array, length: int, how: Lookup) -> None:
    """Raise if a kernel met indices out of range. One that has checked them beforehand gives None."""
    # A replay checks the index itself, which it can do before any kernel.
    if misses is not None and (type(misses) is Planned or any(misses.tolist())):
        check_lookup(index, length, how)


def take(x: Array, index: Array, how: Lookup) -> Array:
    """The slices or the elements of x that `index` names."""
    small = how.slices and 0 < x.size * index.size < tuning.NATIVE_ELEMENTS * x.shape[how.dim]
    is_plain = small and type(x) in ON_HOST and type(index) in ON_HOST and x.flags.c_contiguous
    if is_plain and (how.negative or index.item(index.argmin()) >= 0):
        try:
            return x.take(index, how.dim)
        except IndexError:
            pass  # the paths below name the op and the index
    # The kernel declines where putting x in order would cost far more than the lookup.
    if _suits(_TAKE, x.size, x, index) and (taken := _TAKE.call(x, index, how=how)):
        _report(taken[1], index, x.shape[how.dim], how)
        return taken[0]
    picked = x[_checked_key(x.shape, index, how)]
    # NumPy treats an index without axes as an integer, and gives a view.
    return picked if index.ndim else picked.copy()


def add_at(target: Array, values: Array, index: Array, how: Lookup) -> None:
    """Add each of `values`, in order, to the place in `target` from which `take` reads it. The index is checked."""
    values = values if values.dtype == target.dtype else widened(values)
    fits = (target.flags.c_contiguous and values.dtype == target.dtype) or target.device != "cpu"
    if fits and _suits(_ADD_AT, target.size, target, index, values):
        _ADD_AT.call(target, values, index, how=how)
    elif target.dtype in NARROW_FLOATS:
        run_widened(functools.partial(add_at, how=how), (target, values, index), (), writes=1)
    else:
        quiet().run(np.add.at, target, _key(index, how), values)


def added_at(base: Array | None, values: Array, index: Array, shape: tuple[int, ...], how: Lookup) -> Array:
    """A copy of `base` after `add_at`, for any index; or, if `base` is None, zeros of `shape`, for a checked one."""
    if _suits(_ADDED_AT, math.prod(shape), values, index, base):
        start, option = base, shape
        if type(values) is np.ndarray and type(index) is np.ndarray and type(base) in ON_HOST:
            start, option = buffers.repeated_zero(shape, values.dtype) if base is None else base, ()
        total, misses = _ADDED_AT.call(start, values, index, shape=option, how=how)
        if base is not None:
            _report(misses, index, shape[how.dim], how)
        return total
    total = zeros(shape, values.dtype) if base is None else copy(base)
    np.add.at(total, _key(index, how) if base is None else _checked_key(shape, index, how), values)
    return total


def extreme_at(base: Array, values: Array, index: Array, how: Lookup, largest: bool) -> Array:
    """`added_at`, where each place keeps the largest or the smallest of its values, or NaN if there is one."""
    if _suits(_EXTREME_AT, base.size, base, index, values):
        result, misses = _EXTREME_AT.call(base, values, index, how=how, largest=largest)
        _report(misses, index, base.shape[how.dim], how)
        return result
    result = copy(base)
    quiet().run((np.maximum if largest else np.minimum).at, result, _checked_key(base.shape, index, how), values)
    return result


def written_at(base: Array, values: Array, index: Array, how: Lookup) -> Array:
    """A copy of `base` in which single `values` replace what `take` would read. Of repeats, the last holds."""
    if _suits(_WRITTEN_AT, base.size, base, index, values):
        result, misses = _WRITTEN_AT.call(base, values, index, how=how)
        _report(misses, index, base.shape[how.dim], how)
        return result
    result = copy(base)
    # NumPy writes in the order in which the index lies in memory.
    result[_checked_key(base.shape, np.ascontiguousarray(index), how)] = np.ascontiguousarray(values)
    return result


def written_at_backward(g: Array, index: Array, how: Lookup) -> tuple:
    """The gradients of `written_at` for its base, and for its values, of which those that were overwritten get 0."""
    if _suits(_WRITTEN_AT_BACKWARD, g.size, g, index):
        return _WRITTEN_AT_BACKWARD.call(g, index, how=how)
    key, turns = _checked_key(g.shape, np.ascontiguousarray(index), how), np.arange(index.size).reshape(index.shape)
    cleared, latest = copy(g), np.empty(g.shape, int64)
    cleared[key], latest[key] = 0, turns
    return cleared, np.where(latest[key] == turns, g[key], 0)


def locate(index: Array, starts: np.ndarray, length: int, step: int, column_step: int, name: str) -> Array:
    """starts[..., None] + column * column_step + index * step, or an error for an index outside [0, length)."""
    if index.size >= tuning.NATIVE_ELEMENTS and index.device == "cpu":
        positions, misses = _LOCATE.call(index, starts, length=length, step=step, column_step=column_step)
        if not misses.any():
            return positions
    check_indices([index], [length], name, negative=False)
    columns = on_device_of(np.arange(index.shape[-1]) * column_step, index)
    return on_device_of(starts[..., None], index) + columns + index * step
