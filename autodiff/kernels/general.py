"""Elementwise work and copies, of any dtype and size: NumPy when small, a generated kernel when large."""

import contextvars
import functools
import importlib
from collections.abc import Callable, Sequence
from itertools import chain, combinations, starmap
from typing import Any

import numpy as np

from autodiff.kernels import buffers, tuning
from autodiff.kernels.cores import undisturbed
from autodiff.kernels.cuda.array import DeviceArray, on_gpu
from autodiff.kernels.formula import Formula
from autodiff.kernels.planned import Planned, drafting

FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
COPY = Formula(lambda x: x, 1)
_ADD_IN_PLACE = Formula(lambda x, y: (x + y,), 2)

# `quiet().run(f, *args)` calls f with NumPy's floating-point warnings off, at a seventh of the cost of np.errstate.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")
quiet = _QUIET.copy
# For code that must stay in its caller's context: NumPy's context variable, and its value in that one.
((ERROR_STATE, IGNORING_ERRORS),) = _QUIET.items()
# While a profiler runs, the last of these is called with the kernels of each plan that runs.
launch_listeners: list = []


def quietly(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """`quiet().run`, for a user's code, which must see its caller's context variables."""
    before = ERROR_STATE.get()
    try:
        ERROR_STATE.set(IGNORING_ERRORS)
        return function(*args, **kwargs)
    finally:
        ERROR_STATE.set(before)


@functools.cache
def native(module: str) -> Any:
    """A module of the CPU back end. The first call imports Numba."""
    with undisturbed():
        return importlib.import_module(f"autodiff.kernels.cpu.{module}")


def is_on_gpu(array: Any) -> bool:
    """Whether an array, planned or real, is in the GPU's memory."""
    return type(array.array if type(array) is Planned else array) is DeviceArray


def as_array(value: Any) -> Any:
    """A NumPy scalar as an array without axes. An array, on either device, stays as it is."""
    return value if type(value) is DeviceArray else np.asarray(value)


def to_host(array: Any) -> Any:
    """An array in main memory: itself, or a copy from the GPU."""
    return array.to_host() if type(array) is DeviceArray else array


def beside(values: np.ndarray, array: Any) -> Any:
    """Constants, to be read only, on the device of `array`."""
    return on_gpu("runtime").constant(values) if is_on_gpu(array) else values


def empty(shape: tuple[int, ...], dtype: np.dtype, order: Sequence[int] | None = None, like: Any = None) -> Any:
    """An uninitialised array on the device of `like`, with its axes laid out in `order` (default: C order)."""
    array = buffers.empty(shape, dtype, order)
    return array if drafting.draft is None else drafting.draft.adopt(array)


def evaluate(formula: Formula, *values: Any) -> Any:
    """`formula` of NumPy values that broadcast together."""
    least = tuning.NATIVE_LONG_ELEMENTS if formula.is_long else tuning.NATIVE_ELEMENTS
    for value in values:
        if value.size >= least or type(value) is Planned:
            result = native("loops.elementwise").evaluate(*values, formula=formula)
            if result is not None:
                return result
            break
    return quiet().run(formula.numpy, *values)


def update(formula: Formula, rows: Sequence[Sequence[np.ndarray]], numbers: Any) -> None:
    """For each row of same-shaped arrays, overwrite the leading ones with the tuple `formula(*row, *numbers)`."""
    least = tuning.NATIVE_UPDATE_ELEMENTS
    if (rows and rows[0][0].size >= least) or sum([row[0].size for row in rows]) >= least or drafting.draft:
        packed = numbers if type(numbers) is Planned else np.array(numbers, np.float64)
        if native("loops.elementwise").update(packed, *chain.from_iterable(rows), formula=formula) is not None:
            return
    for row in rows:
        results = quiet().run(formula.numpy, *row, *map(row[0].dtype.type, numbers))
        # A result may be one of the inputs, which an earlier write must not change.
        for array, result in zip(row, [np.array(result) for result in results], strict=False):
            array[...] = result


def add_into(target: Any, values: Any) -> None:
    """target += values, which has its shape and dtype."""
    if target.size < tuning.NATIVE_ELEMENTS and type(target) is not Planned:
        target += values
    else:
        update(_ADD_IN_PLACE, [(target, values)], ())


def copy_into(target: Any, source: Any) -> None:
    """target[...] = source, which may overlap it, be broadcast, or have another dtype."""
    if type(target) is Planned:
        native("loops.elementwise").assign(target, source, overlap=np.may_share_memory(target, source))
        return
    if target.size >= tuning.NATIVE_ELEMENTS and target.dtype in FLOATS and source.dtype in FLOATS:
        spread = source if source.shape == target.shape else np.broadcast_to(source, target.shape)
        if native("loops.elementwise").assign(target, spread, overlap=np.may_share_memory(target, source)) is not None:
            return
    if source.dtype is target.dtype:
        target[...] = source
    else:
        quiet().run(np.copyto, target, source, "unsafe")


def copy(array: Any, dtype: np.dtype | None = None, order: Sequence[int] | None = None) -> np.ndarray:
    """A copy, cast to `dtype`, laid out in `order` (default: as `array` is)."""
    small = array.size < tuning.NATIVE_ELEMENTS and type(array) is not Planned
    if small and dtype is None and drafting.draft is None and order == range(array.ndim):
        return np.array(array, order="C")
    if order is None:
        if small:
            return quiet().run(np.array, array, dtype)
        order = buffers.physical_order(array.shape, array.strides)
    if not small and dtype is None and array.dtype in FLOATS:
        return native("loops.elementwise").copy(array, order=tuple(order))
    result = empty(array.shape, dtype or array.dtype, order)
    copy_into(result, array)
    return result


def contiguous(array: np.ndarray) -> np.ndarray:
    """`array` itself if it is in C order, or else a copy that is."""
    return array if array.flags.c_contiguous else copy(array, order=range(array.ndim))


def zeros(shape: tuple[int, ...], dtype: np.dtype, order: Sequence[int] | None = None, like: Any = None) -> np.ndarray:
    """Zeros on the device of `like`, laid out in `order` (default: C order)."""
    return _cleared(empty(shape, dtype, order))


def _cleared(array: Any) -> Any:
    if array.size < tuning.THREADED_FILL_ELEMENTS or type(array) is Planned:
        array.fill(0)
    else:
        copy_into(array, np.zeros((), array.dtype))
    return array


def assemble_into(total: Any, places: Sequence[Any], pieces: Sequence[Any]) -> None:
    """Overwrite `total` with zeros plus each piece at its place, which is a view of `total`."""
    apart = len(places) <= tuning.PIECES_APART and not any(starmap(buffers.may_overlap, combinations(places, 2)))
    if not apart or sum([place.size for place in places]) < total.size:
        _cleared(total)
    for place, piece in zip(places, pieces, strict=True):
        (copy_into if apart else add_into)(place, piece)


def in_python(name: str, function: Callable, *arrays: Any) -> Any:
    """`function(*arrays)`, for the part of an op that needs values, such as a check, so that the rest need not."""
    draft = drafting.draft
    return function(*arrays) if draft is None else draft.add_call(name, function, arrays)
