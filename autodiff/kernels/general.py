"""Elementwise work and copies, of any dtype and size: NumPy when small, a generated kernel when large."""

from collections.abc import Sequence
from itertools import chain, combinations, starmap
from typing import Any

import numpy as np

from autodiff.dtypes import KERNEL_FLOATS
from autodiff.kernels import buffers, tuning
from autodiff.kernels.arrays import is_on_gpu
from autodiff.kernels.formula import Formula
from autodiff.kernels.planned import Planned, drafting
from autodiff.kernels.quiet import quiet
from autodiff.kernels.registry import load

_ADD_IN_PLACE = Formula(lambda x, y: (x + y,), 2)


def on_device_of(values: np.ndarray, array: Any) -> Any:
    """Constants, to be read only, on the device of `array`."""
    return load("cuda.runtime").constant(values) if is_on_gpu(array) else values


def empty(shape: tuple[int, ...], dtype: np.dtype, order: Sequence[int] | None = None, like: Any = None) -> Any:
    """An uninitialised array on the device of `like`, with its axes laid out in `order` (default: C order)."""
    array = buffers.empty(shape, dtype, order)
    return array if drafting.draft is None else drafting.draft.adopt(array)


def evaluate(formula: Formula, *values: Any) -> Any:
    """`formula` of NumPy values that broadcast together."""
    least = tuning.NATIVE_LONG_ELEMENTS if formula.is_long else tuning.NATIVE_ELEMENTS
    for value in values:
        if value.size >= least or type(value) is Planned:
            result = load("cpu.loops.elementwise").evaluate(*values, formula=formula)
            if result is not None:
                return result
            break
    return quiet().run(formula.numpy, *values)


def update(formula: Formula, rows: Sequence[Sequence[np.ndarray]], numbers: Any) -> None:
    """For each row of same-shaped arrays, overwrite the leading ones with the tuple `formula(*row, *numbers)`."""
    least = tuning.NATIVE_UPDATE_ELEMENTS
    if (rows and rows[0][0].size >= least) or sum([row[0].size for row in rows]) >= least or drafting.draft:
        packed = numbers if type(numbers) is Planned else np.array(numbers, np.float64)
        if load("cpu.loops.elementwise").update(packed, *chain.from_iterable(rows), formula=formula) is not None:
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
        load("cpu.loops.elementwise").assign(target, source, overlap=np.may_share_memory(target, source))
        return
    if target.size >= tuning.NATIVE_ELEMENTS and target.dtype in KERNEL_FLOATS and source.dtype in KERNEL_FLOATS:
        spread = source if source.shape == target.shape else np.broadcast_to(source, target.shape)
        if (
            load("cpu.loops.elementwise").assign(target, spread, overlap=np.may_share_memory(target, source))
            is not None
        ):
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
    if not small and dtype is None and array.dtype in KERNEL_FLOATS:
        return load("cpu.loops.elementwise").copy(array, order=tuple(order))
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
