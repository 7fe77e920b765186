"""Sums and extremes over any axes.

One kernel reduces the middle axis of (outer, rows, columns). Whatever it leaves (further axes, the pieces of
several threads, narrow rows that it read side by side) is a smaller float64 array, which it reduces in turn.
"""

import functools
import math
import operator
from typing import NamedTuple

import numpy as np

from autodiff.kernels.cpu import simd
from autodiff.kernels.cpu.loops.copying import add_copy, dense
from autodiff.kernels.cpu.runtime import Plan, helper, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer, Vector, lanes, lanewise, load, splat, store, total, where, widen
from autodiff.kernels.sizes import gcd
from autodiff.kernels.strided import Buffer, merge_axes, reduced_shape
from autodiff.kernels.tuning import STRIP_COLUMNS, STRIP_ROWS

FLOAT64 = np.dtype(np.float64)
# The smallest value is minus the largest of the negated values. A sum has no sign.
_SIGNS = {"sum": 0.0, "max": 1.0, "min": -1.0}


class Stack(NamedTuple):
    """`runs` runs of `length` elements, read as rows of `width`, and cut into `down` by `across` pieces."""

    runs: int
    length: int
    width: int
    down: int
    across: int


def rows_side_by_side(width: int, dtype: np.dtype) -> int:
    """How many rows of `width` to read as one, so that they fill several whole vectors."""
    step = simd.lanes_of(dtype)
    whole = 1 if width >= 8 * step else step // gcd(width, step)
    return whole * -(-4 * step // (whole * width))


@lanewise
def _largest_of(top: Vector, values: tuple) -> Vector:
    """`maximum` of them all, with one test for NaN, which LLVM makes two values at a time."""
    best = functools.reduce(lambda x, y: where(x > y, x, y), values)
    return where(functools.reduce(operator.or_, [x != x for x in values]), math.nan, where(best > top, best, top))


@helper
def _include(result: Vector, x: Pointer, start: int, stop: int, step: int, sign: float) -> Vector:
    """`result` combined with the vectors at x + range(start, stop, step). Nothing from `stop` on is read."""
    top = splat(x, -np.inf)
    # Four whole vectors at a time need no masks, and shorten the chain of dependent steps.
    while start + 3 * step + lanes(x) <= stop:
        simd.keep_rolled()
        a, b, c, d = simd.load_each(x + start, (0, step, 2 * step, 3 * step), lanes(x))
        if sign:
            top = _largest_of(top, (a * sign, b * sign, c * sign, d * sign))
        elif simd.is_narrow(x):  # float32 has digits to spare for a few 16-bit terms
            result += widen((a + b) + (c + d))
        else:
            result += (widen(a) + widen(b)) + (widen(c) + widen(d))
        start += 4 * step
    while start < stop:
        simd.keep_rolled()
        a = load(x + start, stop - start)
        if sign:
            top = simd.maximum(top, where(simd.in_range(x, stop - start), a * sign, -np.inf))
        else:
            result += widen(a)
        start += step
    return simd.maximum(result, widen(top)) if sign else result


@kernel
def reduce_rows(
    part: int, parts: int, x: Pointer, out: Pointer, wide_out: Pointer, scratch: Pointer, s: Stack, sign: float
) -> None:
    """Write (runs, down, width) to `out`, or in its absence to `wide_out`. The last row of a run may be short."""
    step, running, factor = lanes(x), scratch + part * STRIP_COLUMNS, sign if sign else 1.0
    nothing = widen(splat(x, -np.inf if sign else 0.0))
    first, stop = share(s.runs * s.down * s.across, part, parts)
    if s.width == 1:
        for run in range(first, stop):
            result = _include(nothing, x + run * s.length, 0, s.length, step, sign)
            value = simd.largest(result) * sign if sign else total(result)
            if simd.address_of(out):
                out[run] = value
            else:
                wide_out[run] = value
        return
    for piece in range(first, stop):
        line = piece // s.across
        values = x + line // s.down * s.length
        top, bottom = share((s.length + s.width - 1) // s.width, line % s.down, s.down)
        left, right = share((s.width + step - 1) // step, piece % s.across, s.across)
        for strip in range(top, bottom, STRIP_ROWS):
            end = min(strip + STRIP_ROWS, bottom)
            for vector in range(right - left):
                j = (left + vector) * step
                result = simd.load_like(running + vector * step, x) if strip > top else nothing
                result = _include(result, values, strip * s.width + j, min(end * s.width, s.length), s.width, sign)
                if end < bottom:
                    store(running + vector * step, result)
                elif simd.address_of(out):
                    store(out + line * s.width + j, result * factor, s.width - j)
                else:
                    store(wide_out + line * s.width + j, result * factor, s.width - j)


def _reduce(plan: Plan, target: Buffer, source: Buffer, sign: float) -> None:
    """`add_reduction` for buffers that lie without gaps in one order."""
    source, spread = merge_axes([source, target.broadcast(source.shape)], source.order)
    if source.size == target.size:  # only the dtype changes
        source, spread = source.view((1, source.size)), spread.view((1, source.size), (0, 1))
    reduced = [axis for axis in range(source.ndim) if not spread.strides[axis]]
    axis = max(reduced, key=source.shape.__getitem__)
    before, rows, after = source.shape[:axis], source.shape[axis], source.shape[axis + 1 :]
    count, columns, parts = math.prod(before), math.prod(after), plan.parts(source.size)
    pieces = 1 if count >= 8 * parts else parts // gcd(parts, count)
    together = rows_side_by_side(columns, source.dtype)
    # Both devices leave more to reduce, so they pay only on long runs.
    together = together if rows >= STRIP_ROWS * together * pieces else 1
    width = columns * together
    down = pieces if rows >= 2 * STRIP_ROWS * pieces and width > 1 else 1
    across = pieces // down * -(-width * down // (pieces * STRIP_COLUMNS)) if width > 1 else 1
    stack = Stack(count, rows * columns, width, down, across)
    shape = (*before, down * together, *after)
    rest = plan.scratch(shape, FLOAT64) if math.prod(shape) > target.size else None
    outputs = (Buffer.absent(target.dtype), rest) if rest else (target, Buffer.absent(FLOAT64))
    plan.launch(reduce_rows, parts, source, *outputs, plan.scratch((parts, STRIP_COLUMNS), FLOAT64), stack, sign)
    if rest:
        _reduce(plan, target.view(reduced_shape(shape, reduced)), rest, sign)


def add_reduction(plan: Plan, target: Buffer, source: Buffer, kind: str) -> None:
    """Add to a plan the "sum", "max" or "min" of `source` over the axes along which `target` broadcasts to it."""
    order, missing = source.order, source.ndim - target.ndim
    target = target.view((1,) * missing + target.shape, (0,) * missing + target.strides)
    if not source.size:
        add_copy(plan, target, plan.table(0, target.dtype))
    elif source.size == target.size and source.dtype == target.dtype:
        add_copy(plan, target, source)
    elif target.is_dense(order):
        _reduce(plan, target, dense(plan, source, order), _SIGNS[kind])
    else:
        result = plan.scratch(target.shape, target.dtype, order)
        add_reduction(plan, result, source, kind)
        add_copy(plan, target, result)


def add_sum(plan: Plan, target: Buffer, source: Buffer) -> None:
    """Add to a plan the sum of `source` down to the shape of `target`, accumulated in float64."""
    add_reduction(plan, target, source, "sum")


def _reduction(plan: Plan, x: Buffer, *, axes: tuple[int, ...], kind: str) -> Buffer:
    """The "sum", "max" or "min" over `axes`, which stay with length 1."""
    result = plan.output(reduced_shape(x.shape, axes), x.dtype, x.order)
    add_reduction(plan, result, x, kind)
    return result


reduce_sum, reduce_max, reduce_min = (
    planner(functools.partial(_reduction, kind=kind)) for kind in ("sum", "max", "min")
)


@kernel
def sum_squares(part: int, parts: int, x: Pointer, sums: Pointer, size: int) -> None:
    """Write to sums[part] the sum of the squares in that part of x."""
    step, result = lanes(x), widen(splat(x, 0.0))
    first, stop = share(size, part, parts)
    whole = stop - (stop - first) % (2 * step)
    for at in range(first, whole, 2 * step):
        a, b = widen(load(x + at)), widen(load(x + at + step))
        result += a * a + b * b
    for at in range(whole, stop, step):
        a = widen(load(x + at, stop - at))
        result += a * a
    sums[part] = total(result)


@planner
def sum_of_squares(plan: Plan, *arrays: Buffer) -> Buffer:
    """The sum of the squares of all elements, in float64 and without axes."""
    counts = [plan.parts(x.size) for x in arrays]
    sums, start = plan.scratch((sum(counts),), FLOAT64), 0
    for x, parts in zip(arrays, counts, strict=True):
        plan.launch(sum_squares, parts, dense(plan, x, x.order), sums.view((parts,), start=start), x.size)
        start += parts
    result = plan.output((), FLOAT64)
    add_sum(plan, result, sums)
    return result
