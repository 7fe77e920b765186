"""Finding elements by their rank: the best along an axis, the few best, and where a value belongs among sorted ones."""

import math

import numpy as np

from autodiff.dtypes import FALLBACK, int64
from autodiff.kernels.cpu import simd
from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer, Vector, lanes, lanewise, load, splat, store, where
from autodiff.kernels.strided import reduced_shape
from autodiff.kernels.tuning import SEARCH_COST, STRIP_COLUMNS, STRIP_ROWS


@lanewise
def _better(best: Vector, places: Vector, x: Vector, place: Vector) -> tuple:
    """The first of equals stays, and so does the first NaN."""
    wins = ~(x <= best) & (best == best)
    return where(wins, x, best), where(wins, place, places)


@kernel
def find_best(part: int, parts: int, x: Pointer, out: Pointer, scratch: Pointer, sizes: tuple, sign: float) -> None:
    """The row in which each column of (runs, rows, width) has its largest sign · x. Rows are counted in floats."""
    runs, rows, width, across = sizes
    bests, places = scratch + 2 * part * STRIP_COLUMNS, scratch + (2 * part + 1) * STRIP_COLUMNS
    first, stop = share(runs * across, part, parts)
    for piece in range(first, stop):
        run, (left, right) = piece // across, share(width, piece % across, across)
        for strip in range(0, rows, STRIP_ROWS):
            for j in range(0, right - left, lanes(x)):
                count, column = right - left - j, x + run * rows * width + left + j
                found = (load(bests + j), load(places + j)) if strip else (splat(x, -np.inf), splat(x, 0))
                for row in range(strip, min(strip + STRIP_ROWS, rows)):
                    simd.keep_rolled()
                    simd.prefetch_each(column + row * width, (STRIP_ROWS * width,))
                    found = _better(found[0], found[1], load(column + row * width, count) * sign, row)
                if strip + STRIP_ROWS < rows:
                    simd.store_each(bests + j, (0, STRIP_COLUMNS), found, lanes(x))
                else:
                    store(out + run * width + left + j, found[1], count)


@planner
def position_of_extreme(plan: Plan, x: Buffer, *, axis: int, largest: bool) -> Buffer:
    """`kernels.position_of_extreme`, with one lane for each result."""
    axis, order = x.ndim + axis, x.order
    if x.strides[axis] == 1:  # short rows, which become columns
        order = (axis, *(other for other in order if other != axis))
    out, parts = plan.output(reduced_shape(x.shape, [axis]), int64, order), plan.parts(x.size)
    width = math.prod([x.shape[later] for later in order[order.index(axis) + 1 :]])
    runs = out.size // width
    across = max(-(-width // STRIP_COLUMNS), min(-(-parts // runs), width))
    scratch, sizes = plan.scratch((parts, 2, STRIP_COLUMNS), FALLBACK[x.dtype]), (runs, x.shape[axis], width, across)
    plan.launch(find_best, parts, dense(plan, x, order), out, scratch, sizes, 1.0 if largest else -1.0)
    return out


@helper
def _beats(x: float, y: float, largest: int) -> bool:
    """Whether x comes strictly before y. NaN counts as the largest value."""
    high, low = (x, y) if largest else (y, x)
    return not high <= low and low == low


@kernel
def insert_best(part: int, parts: int, x: Pointer, out: Pointer, scratch: Pointer, sizes: tuple, largest: int) -> None:
    """An insertion sort into k places, which most vectors of a long row skip after one comparison."""
    (rows, length, k, gap), sign = sizes, 1.0 if largest else -1.0
    (first, stop), values = share(rows, part, parts), scratch + part * gap
    for number in range(first, stop):
        row, best = x + number * length, out + number * k
        for start in range(0, length, lanes(x)):
            # Lanes past the end are 0, which at worst keeps a vector from being skipped.
            if start >= k and simd.largest(load(row + start, length - start) * sign) <= values[k - 1] * sign:
                continue
            for i in range(start, min(start + lanes(x), length)):
                if i < k or _beats(row[i], values[k - 1], largest):
                    place = min(i, k - 1)
                    while place and _beats(row[i], values[place - 1], largest):
                        best[place], values[place] = best[place - 1], values[place - 1]
                        place -= 1
                    best[place], values[place] = i, row[i]


@planner
def best_positions(plan: Plan, x: Buffer, *, count: int, largest: bool) -> Buffer:
    """The indices of the `count` largest or smallest elements along the last axis, in order; count is at least 1."""
    out, rows = plan.output((*x.shape[:-1], count), int64), math.prod(x.shape[:-1])
    parts, gap = plan.parts(x.size + count * out.size, most=rows), count + STRIP_COLUMNS
    scratch = plan.scratch((parts, gap), FALLBACK[x.dtype])
    plan.launch(insert_best, parts, dense(plan, x), out, scratch, (rows, x.shape[-1], count, gap), largest)
    return out


@kernel
def find_records(part: int, parts: int, x: Pointer, out: Pointer, rows: int, length: int, sign: float) -> None:
    first, stop = share(rows, part, parts)
    for row in range(first, stop):
        start, record, place = row * length, -np.inf, 0
        for i in range(length):
            value = x[start + i] * sign
            if (value >= record) | (value != value):
                record, place = value, i
            out[start + i] = place


@planner
def positions_of_records(plan: Plan, x: Buffer, *, largest: bool) -> Buffer:
    """`kernels.positions_of_records`."""
    out, rows = plan.output(x.shape, int64), math.prod(x.shape[:-1])
    parts = plan.parts(x.size, most=rows)
    plan.launch(find_records, parts, dense(plan, x), out, rows, x.shape[-1], 1.0 if largest else -1.0)
    return out


@kernel
def bisect(part: int, parts: int, rows: Pointer, values: Pointer, out: Pointer, sizes: tuple, right: int) -> None:
    """A binary search of a fixed number of steps, so that no branch depends on a comparison."""
    total, count, length = sizes
    first, stop = share(total, part, parts)
    for i in range(first, stop):
        row, value, passed, left = rows + i // count * length, values[i], 0, length
        while left:
            step = (left + 1) // 2
            probe = row[passed + step - 1]
            is_before = (probe <= value) | (value != value) if right else (not probe >= value) & (probe == probe)
            passed, left = passed + step * is_before, left - step
        out[i] = passed


@planner
def insertion_points(plan: Plan, rows: Buffer, values: Buffer, *, right: bool) -> Buffer:
    """`kernels.insertion_points`."""
    out, sizes = plan.output(values.shape, int64), (values.size, values.shape[-1], rows.shape[-1])
    parts = plan.parts(SEARCH_COST * values.size)
    plan.launch(bisect, parts, dense(plan, rows), dense(plan, values), out, sizes, right)
    return out
