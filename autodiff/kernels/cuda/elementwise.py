"""Elementwise work on the GPU: formulas, copies, padding and dropout. What generated kernels cannot do goes to CuPy."""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from autodiff.dtypes import NARROW_FLOATS
from autodiff.kernels.arrays import is_on_gpu, mixed_devices
from autodiff.kernels.buffers import physical_order
from autodiff.kernels.cuda import runtime, source
from autodiff.kernels.cuda.array import CudaArray
from autodiff.kernels.cuda.loops import add_copy, add_fill, add_loop, add_move, add_rows, add_walk, counting, dense
from autodiff.kernels.cuda.plans import Plan, planner, taking_from_host
from autodiff.kernels.formula import COPY, MULTIPLY, Formula
from autodiff.kernels.planned import Planned
from autodiff.kernels.portable.widening import widened
from autodiff.kernels.quiet import quiet
from autodiff.kernels.reference.dropout import cut_for
from autodiff.kernels.reference.joining import reversing
from autodiff.kernels.strided import Buffer, leading_order, padded_shape

# Unlike the two sides of a `COPY`, those of this one never become one block.
_FROM_HOST = Formula(lambda x: x, 1)


def from_host(values: Any, order: Sequence[int] | None = None) -> CudaArray:
    """A copy of a NumPy value on the GPU, laid out in `order` (default: as it is). Repeats are made there."""
    if values.size > 1 and not any(values.strides):
        return copy(runtime.constant(values), order=order or range(values.ndim))
    return runtime.upload(values, order)


@planner
def generated(plan: Plan, *inputs: Buffer, formula: Formula) -> Buffer | None:
    """`formula` of arrays that broadcast together, laid out as the largest is. None if it is work for CuPy."""
    shape, dtypes = np.broadcast_shapes(*(x.shape for x in inputs)), [x.dtype for x in inputs]
    if not all(map(source.is_number, dtypes)) or not source.translates(formula, np.result_type(*dtypes)):
        return None
    # NumPy knows the dtype of the result, and which dtypes the formula refuses.
    result = quiet().run(formula.numpy, *(np.ones(1, dtype) for dtype in dtypes)).dtype
    if not source.is_number(dtype := np.result_type(result, *dtypes)):
        return None
    output = plan.output(shape, result, leading_order([x.broadcast(shape) for x in inputs]))
    add_loop(plan, formula, inputs, [output], dtype)
    return output


def evaluate(*values: Any, formula: Formula) -> Any:
    result = generated(*values, formula=formula)
    # `kernels.evaluate` widens 16-bit floats.
    if result is None and NARROW_FLOATS.isdisjoint([x.dtype for x in values]):
        values = tuple(x if is_on_gpu(x) else runtime.constant(x) for x in values)
        return quiet().run(formula.numpy, *values)
    return result


@taking_from_host(0)
def _update(plan: Plan, numbers: Buffer, *arrays: Buffer, formula: Formula) -> tuple | None:
    width, written = formula.arity - numbers.size, len(formula.result)
    scalars = [numbers.view((), start=i) for i in range(numbers.size)]
    rows = [arrays[start : start + width] for start in range(0, len(arrays), width)]
    if not all(source.is_number(x.dtype) for x in arrays) or not source.translates(formula, arrays[0].dtype):
        return None
    flat = []
    for row in rows:
        plan.overwrites(*row[:written])
        first, order = row[0], row[0].order
        alike = all(x.dtype == arrays[0].dtype and x.shape == first.shape for x in row)
        if len(rows) > 1 and first.size and alike and all(x.is_dense(order) for x in row[:written]):
            flat.append([(x if x.is_dense(order) else dense(plan, x, order)).view((x.size,)) for x in row])
        else:
            add_loop(plan, formula, [*row, *scalars], row[:written])
    if flat:
        add_rows(plan, formula, flat, scalars, range(written))
    return ()


def _any_overlap(arrays: Iterable[Any]) -> bool:
    """Whether the spans of memory of any two of these arrays meet on the GPU."""
    real = [x.array if type(x) is Planned else x for x in arrays]
    spans = sorted([(x.address + x.layout.low, x.address + x.layout.high) for x in real if type(x) is CudaArray])
    return any(start < stop for (_, stop), (start, _) in pairwise(spans))


def _update_together(formula: Formula, rows: Sequence[Sequence[Any]], numbers: Any) -> None:
    if _update(numbers, *chain.from_iterable(rows), formula=formula) is None:
        for row in rows:
            wide = [*map(widened, row)]
            results = formula.numpy(*wide, *map(wide[0].dtype.type, numbers))
            # A result may be one of the inputs, which an earlier write must not change.
            for array, result in zip(row, [copy(result) for result in results], strict=False):
                copy_into(array, result)


def update(numbers: Any, *arrays: Any, formula: Formula) -> list[tuple]:
    """`kernels.update`, with its rows laid end to end. It returns the rows that are wholly in main memory."""
    written, width = len(formula.result), formula.arity - numbers.size
    on_device, on_host = [], []  # type: ignore[var-annotated]
    for row in (arrays[start : start + width] for start in range(0, len(arrays), width)):
        (on_device if any(map(is_on_gpu, row)) else on_host).append(row)
    for row in on_device:
        for array in row[:written]:
            if type(array) is not CudaArray and not is_on_gpu(array):
                raise mixed_devices("an update in place", array)
    if not _any_overlap(chain.from_iterable(on_device)):
        _update_together(formula, on_device, numbers)
        return on_host
    # A launch has no order, so the rows take turns, and each reads a copy of what it overwrites.
    for row in on_device:
        sources = [copy(x) if _any_overlap([*row[:written], x]) and is_on_gpu(x) else x for x in row[written:]]
        _update_together(formula, [[*row[:written], *sources]], numbers)
    return on_host


@taking_from_host(1)
def _assign(plan: Plan, target: Buffer, values: Buffer, *, formula: Formula) -> tuple | None:
    plan.overwrites(target)
    if source.is_number(target.dtype) and source.is_number(values.dtype):
        add_copy(plan, target, values, formula)
    elif target.dtype == values.dtype:
        add_move(plan, target, values)
    else:
        return None
    return ()


def copy_into(target: Any, values: Any, *, overlap: bool = False) -> tuple:
    """Either may be in main memory."""
    if not is_on_gpu(target):
        quiet().run(np.copyto, target, values.to_host(), "unsafe")
        return ()
    values = copy(values) if overlap else values
    if _assign(target, values, formula=COPY if is_on_gpu(values) else _FROM_HOST) is None:
        # CuPy converts the dtypes that generated kernels do not.
        np.copyto(target, values if is_on_gpu(values) else runtime.constant(values), "unsafe")
    return ()


@planner
def _copy(plan: Plan, x: Buffer, *, dtype: np.dtype, order: tuple[int, ...] | None) -> Buffer:
    result = plan.output(x.shape, dtype, x.order if order is None else order)
    add_copy(plan, result, x)
    return result


def copy(array: Any, dtype: np.dtype | None = None, order: Sequence[int] | None = None) -> Any:
    dtype = array.dtype if dtype is None else dtype
    if source.is_number(dtype) and source.is_number(array.dtype):
        return _copy(array, dtype=dtype, order=None if order is None else tuple(order))
    result = runtime.empty(array.shape, dtype, physical_order(array.shape, array.strides) if order is None else order)
    copy_into(result, array)
    return result


@planner
def scale_each(plan: Plan, factor: Buffer, *arrays: Buffer) -> tuple:
    results = tuple(plan.output(x.shape, x.dtype, x.order) for x in arrays)
    for x, result in zip(arrays, results, strict=True):
        add_loop(plan, MULTIPLY, [x, factor], [result])
    return results


def add_padded(plan: Plan, target: Buffer, x: Buffer, widths: Sequence[tuple[int, int]], value: Any = 0) -> None:
    """Add to `target` x between margins of `value`, a number or a buffer, of these widths along the last axes."""
    add_copy(plan, target, value, _FROM_HOST) if isinstance(value, Buffer) else add_fill(plan, target, value)
    add_copy(plan, inside(target, widths), x)


def inside(x: Buffer, widths: Sequence[tuple[int, int]]) -> Buffer:
    """x without margins of these widths along its last axes."""
    return x.box([range(before, x.shape[dim] - after) for dim, (before, after) in enumerate(widths, -len(widths))])


@planner
def pad(plan: Plan, x: Buffer, value: Buffer, *, widths: tuple[tuple[int, int], ...]) -> Buffer:
    result = plan.output(padded_shape(x, widths), x.dtype, x.order)
    add_padded(plan, result, x, widths, value)
    return result


def flip(x: Any, *, dims: tuple[int, ...]) -> Any:
    return copy(x[reversing(dims)])


# `reference.dropout.survives`, so that a seed gives the same mask on both devices.
_DROP = """
const auto mix = [](unsigned bits) {
    bits = (bits ^ bits >> 16) * 0x7FEB352Du;
    bits = (bits ^ bits >> 15) * 0x846CA68Bu;
    return bits ^ bits >> 16;
};
const bool stays = int(mix(mix(unsigned(position_i) ^ key[0]) + key[1])) >= cut;
y[y_i] = x[x_i] * (stays ? T(scale) : T(0));
"""


@taking_from_host(1)
def dropout(plan: Plan, x: Buffer, key: Buffer, *, p: float) -> Buffer:
    y = plan.output(x.shape, x.dtype, x.order)
    operands = {"x": x, "y": y, "position": counting(x.shape)}
    numbers = {"cut": np.int64(cut_for(p)), "scale": 1 / (1 - p)}
    add_walk(plan, "dropout", _DROP, x.order, operands, T=x.dtype, key=dense(plan, key), **numbers)
    return y
