"""The sum of an elementwise formula over some axes, in one generated loop that never stores the terms.

The operands are read as (*outer, rows, columns), in strips of rows. If the columns are summed, each row gives a number.
Otherwise the rows are, and each strip gives a row. These float64 partial sums then go through an ordinary reduction.
"""

import functools
import math
from collections.abc import Callable

from autodiff.dtypes import KERNEL_FLOATS, float64
from autodiff.kernels.cpu.loops.elementwise import _splat, _vector_type
from autodiff.kernels.cpu.loops.reductions import add_sum
from autodiff.kernels.cpu.runtime import Buffer, Plan, planner, share
from autodiff.kernels.cpu.simd import in_range, keep_rolled, load_like, prefetch_ahead, store, total, where, widen
from autodiff.kernels.cpu.simd.codegen import Lanes
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, cell, emitter, for_range
from autodiff.kernels.cpu.simd.vector_math import lanewise_formula
from autodiff.kernels.formula import Formula
from autodiff.kernels.strided import broadcast_shapes, leading_order, merge_axes, reduced_shape
from autodiff.kernels.tuning import SUMMED_ROWS

_RANK = 5


def _sum_over(model: Address, start: Int, stop: Int, step: int, term: Callable[[Int], Lanes]) -> Lanes:
    """Emit the sum, in float64, of `term(i)` for i in range(start, stop, step)."""
    builder = model.builder
    zero = widen(Lanes.splat(builder, model.element(0), model.lanes))
    place = cell(builder, zero.value.type, zero.value)
    with for_range(start, stop, step) as i:
        keep_rolled(builder)
        builder.store((widen(term(i)) + zero.wrap(builder.load(place))).value, place)
    return zero.wrap(builder.load(place))


@functools.cache
def _loop(moving: tuple[bool, ...], sums_columns: bool) -> Callable:
    """The kernel for inputs that each move along a row or stay. `pieces` cuts rows that are too few for the parts."""

    @emitter
    def generated(
        builder: Builder,
        part: Int,
        parts: Int,
        formula: Callable,
        model: Address,
        shape: tuple,
        pieces: Int,
        pointers: tuple,
        strides: tuple,
        sums: Address,
    ) -> None:
        rows, columns = shape[3:]
        strips, vectors = (rows + (SUMMED_ROWS - 1)) // SUMMED_ROWS, (columns + (model.lanes - 1)) // model.lanes
        with for_range(*share(builder, shape[0] * shape[1] * shape[2] * strips * pieces, part, parts)) as unit:
            matrix, strip, piece = unit // pieces // strips, unit // pieces % strips, unit % pieces
            i, j, k = matrix // shape[2] // shape[1], matrix // shape[2] % shape[1], matrix % shape[2]
            firsts = [x + i * s[0] + j * s[1] + k * s[2] for x, s in zip(pointers, strides, strict=True)]
            top, bottom = strip * SUMMED_ROWS, ((strip + 1) * SUMMED_ROWS).at_most(rows)
            left, right = (end * model.lanes for end in share(builder, vectors, piece, pieces))

            def terms(row: Int, at: Int) -> Lanes:
                values = []
                for first, steps, moves in zip(firsts, strides, moving, strict=True):
                    line = first + row * steps[3]
                    if moves:
                        prefetch_ahead(builder, line + at)
                    values.append(
                        load_like(builder, line + at, model, columns - at) if moves else _splat(builder, line, model)
                    )
                return where(in_range(builder, model, columns - at), formula(*values), 0)

            if sums_columns:
                with for_range(top, bottom) as row:
                    found = total(_sum_over(model, left, right, model.lanes, functools.partial(terms, row)))
                    builder.store(found, (sums + (matrix * rows + row) * pieces + piece).value)
            else:
                with for_range(left, right, model.lanes) as at:
                    found = _sum_over(model, top, bottom, 1, functools.partial(terms, at=at))
                    store(builder, sums + (matrix * strips + strip) * columns + at, found, columns - at)

    return generated


@planner
def sum_of(plan: Plan, *inputs: Buffer, formula: Formula, axes: tuple[int, ...]) -> Buffer | None:
    """`kernels.sum_of`; None if the formula or the layouts are beyond the loop."""
    dtype, shape = _vector_type(formula, inputs), broadcast_shapes(*(x.shape for x in inputs))
    if dtype not in KERNEL_FLOATS or 0 in shape or all(shape[axis] == 1 for axis in axes):
        return None
    spread = [x.broadcast(shape) for x in inputs]
    order = leading_order(spread)
    result = plan.output(reduced_shape(shape, axes), dtype, order)
    merged = merge_axes([*spread, result.broadcast(shape)], order)
    if (extra := _RANK - merged[0].ndim) < 0 or any(x.strides[-1] not in (0, 1) for x in merged):
        return None
    merged = [x.view((1,) * extra + x.shape, (0,) * extra + x.strides) for x in merged]
    sums_columns = not merged[-1].strides[-1]
    rows = 3 if sums_columns else max(range(4), key=lambda axis: (not merged[-1].strides[axis]) * merged[0].shape[axis])
    *operands, target = (x.permute(*(axis for axis in range(4) if axis != rows), rows, 4) for x in merged)
    *outer, height, width = target.shape
    parts, strips = plan.parts(target.size), -(-height // SUMMED_ROWS)
    pieces = parts if math.prod(outer) * strips < 4 * parts else 1
    sums = plan.scratch((*outer, height, pieces) if sums_columns else (*outer, strips, width), float64)
    loop, function = _loop(tuple([bool(x.strides[-1]) for x in operands]), sums_columns), lanewise_formula(formula)
    strides = tuple([x.strides[:-1] for x in operands])
    plan.launch(loop, parts, function, Buffer.absent(dtype), target.shape, pieces, tuple(operands), strides, sums)
    summed = [axis for axis, step in enumerate(target.strides) if not step]
    add_sum(plan, target.view(reduced_shape(target.shape, summed), target.strides), sums)
    return result
