"""Making, copying and joining arrays."""

import math
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from autodiff.dtypes import LAYER_FLOATS, NUMERIC
from autodiff.kernels import buffers, tuning
from autodiff.kernels.arrays import ON_HOST, Array, DeviceArray, is_on_gpu, is_one_number, mixed_devices
from autodiff.kernels.planned import drafting
from autodiff.kernels.quiet import quiet
from autodiff.kernels.registry import Entry, Kernel, load

Order = Sequence[int] | None
_size_of = attrgetter("size")

_COPY = Kernel(
    "copy", None, Entry("cpu.loops.elementwise", LAYER_FLOATS), Entry("cuda.elementwise", NUMERIC), widens=False
)
_COPY_INTO = Kernel("copy_into", None, Entry("cpu.loops.elementwise", NUMERIC), Entry("cuda.elementwise", NUMERIC))
_JOIN = Kernel("join", None, Entry("cpu.loops.joining", LAYER_FLOATS), widens=False)


def on_device_of(values: np.ndarray, array: Array) -> Array:
    """Constants, to be read only, on the device of `array`."""
    return values if array.device == "cpu" else load(f"{array.device}.runtime").constant(values)


def empty(shape: tuple[int, ...], dtype: np.dtype, order: Order = None, like: Array | None = None) -> Array:
    """An uninitialised array on the device of `like`, with its axes laid out in `order` (default: C order)."""
    if like is not None and like.device != "cpu":
        return load(f"{like.device}.runtime").empty(shape, dtype, order)
    array = buffers.empty(shape, dtype, order)
    return array if drafting.draft is None else drafting.draft.adopt(array)


def zeros(shape: tuple[int, ...], dtype: np.dtype, order: Order = None, like: Array | None = None) -> Array:
    """Zeros on the device of `like`, laid out in `order` (default: C order)."""
    is_plain = order is None and type(like) in ON_HOST and drafting.draft is None
    if is_plain and 0 < math.prod(shape) < tuning.NATIVE_ELEMENTS:
        return np.zeros(shape, dtype)
    return cleared(empty(shape, dtype, order, like))


def full(shape: tuple[int, ...], value: Array) -> Array:
    """One NumPy number everywhere, in main memory."""
    if drafting.draft is None and 0 < math.prod(shape) < tuning.NATIVE_ELEMENTS:
        (array := np.empty(shape, value.dtype)).fill(value)
    else:
        copy_into(array := empty(shape, value.dtype), value)
    return array


def cleared(array: Array) -> Array:
    """`array`, overwritten with zeros."""
    if array.size < tuning.THREADED_FILL_ELEMENTS and type(array) in ON_HOST:
        array.fill(0)
    else:
        copy_into(array, np.zeros((), array.dtype))
    return array


def copy_into(target: Array, source: Array) -> None:
    """target[...] = source, which may overlap it, be broadcast, have another dtype, or be on another device."""
    beyond_numpy, floats = type(target) not in ON_HOST or isinstance(source, DeviceArray), _COPY.dtypes
    if beyond_numpy or (target.size >= tuning.NATIVE_ELEMENTS and target.dtype in floats and source.dtype in floats):
        spread = source if beyond_numpy or source.shape in (target.shape, ()) else np.broadcast_to(source, target.shape)
        if _COPY_INTO.call(target, spread, overlap=np.may_share_memory(target, source)) is not None:
            return
    if source.dtype is target.dtype:
        target[...] = source
    else:
        quiet().run(np.copyto, target, source, "unsafe")


def copy(array: Array, dtype: np.dtype | None = None, order: Order = None) -> Array:
    """A copy, cast to `dtype`, laid out in `order` (default: as `array` is)."""
    small = array.size < tuning.NATIVE_ELEMENTS and type(array) in ON_HOST
    if small and order is None:
        return np.array(array) if dtype is None else quiet().run(np.array, array, dtype)
    if small and dtype is None and drafting.draft is None and order == range(array.ndim):
        return np.array(array, order="C")
    if order is None:
        order = buffers.physical_order(array.shape, array.strides)
    if not small and dtype is None and array.dtype in _COPY.dtypes:
        return _COPY.call(array, order=tuple(order))
    if not small and array.device != "cpu":
        return _COPY.call(array, dtype=dtype, order=order)
    is_float_cast = not small and array.dtype in _COPY.dtypes and dtype in _COPY.dtypes and type(array) in ON_HOST
    if is_float_cast and (result := _COPY.call(array, order=tuple(order), dtype=dtype)) is not None:
        return result
    result = empty(array.shape, dtype or array.dtype, order)
    copy_into(result, array)
    return result


def contiguous(array: Array) -> Array:
    """`array` itself if it is in C order, or else a copy that is."""
    return array if array.flags.c_contiguous else copy(array, order=range(array.ndim))


def join(*pieces: Array, dim: int) -> Array:
    """Arrays of one dtype, one after another along `dim`, which counts from the end."""
    size, on_host = 0, True
    for piece in pieces:
        size += piece.size
        on_host = on_host and type(piece) in ON_HOST
    if on_host and size < tuning.NATIVE_ELEMENTS:
        return np.concatenate(pieces, dim)
    pays = len(pieces) <= tuning.FEW_PIECES or size >= tuning.NATIVE_MOVE_ELEMENTS * len(pieces)
    if on_host and pays and pieces[0].dtype in _JOIN.dtypes:
        return _JOIN.call(*pieces, dim=dim)
    largest, like = max(pieces, key=_size_of), None if on_host else next(filter(is_on_gpu, pieces), None)
    shape, start, after = list(largest.shape), 0, (slice(None),) * (-1 - dim)
    shape[dim] = sum([piece.shape[dim] for piece in pieces])
    result = empty(tuple(shape), largest.dtype, buffers.physical_order(largest.shape, largest.strides), like)
    if on_host:
        return np.concatenate(pieces, dim, out=result)
    # In a draft, copies of their own can fuse with the loops that make the pieces.
    for piece in pieces:
        if like is not None and not is_on_gpu(piece) and not is_one_number(piece):
            raise mixed_devices("cat", piece)
        place: tuple = ..., slice(start, start := start + piece.shape[dim]), *after
        copy_into(result[place], piece)
    return result


def stack(pieces: Sequence[Array], dim: int) -> Array:
    """Arrays of one dtype and shape, side by side along a new axis `dim`, which counts from the end."""
    first = pieces[0]
    is_small = first.size * len(pieces) < tuning.NATIVE_ELEMENTS and ON_HOST.issuperset(map(type, pieces))
    if is_small and dim + first.ndim < 0:
        return np.array(pieces, first.dtype)
    new_axis = ..., None, *(slice(None),) * (-1 - dim)
    return join(*[piece[new_axis] for piece in pieces], dim=dim)
