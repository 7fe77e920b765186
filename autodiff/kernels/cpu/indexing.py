"""Elements and slices by index. The kernels check each index, pass over the bad ones, and count them for each part."""

import math
from typing import NamedTuple

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.cpu.compiler import helper, kernel, share
from autodiff.kernels.cpu.copying import add_copy, add_zeros, dense
from autodiff.kernels.cpu.plans import Buffer, Plan, planner
from autodiff.kernels.cpu.pointers import Pointer, keep_rolled
from autodiff.kernels.cpu.vectors import lanes, load, store
from autodiff.kernels.lookups import Lookup

_INT64 = np.dtype(np.int64)


class Walk(NamedTuple):
    """A table of (outer, length, inner), and the (outer, entries, inner) values that an index pairs with it."""

    outer: int
    length: int
    entries: int
    inner: int
    slices: bool
    # What a negative index has added to it.
    wrap: int
    adding: bool


@helper
def _move(table: Pointer, values: Pointer, adding: bool) -> None:
    if adding:
        table[0] += values[0]
    else:
        values[0] = table[0]


@helper
def _move_slice(table: Pointer, values: Pointer, width: int, adding: bool) -> None:
    whole = width - width % lanes(table)
    if adding:
        for k in range(0, whole, lanes(table)):
            store(table + k, load(table + k) + load(values + k))
        # A masked store would stall the next load of the same slice.
        for k in range(whole, width):
            keep_rolled()
            table[k] += values[k]
    else:
        for k in range(0, width, lanes(table)):
            store(values + k, load(table + k, width - k), width - k)


@kernel
def _pair(part: int, parts: int, table: Pointer, values: Pointer, index: Pointer, misses: Pointer, w: Walk) -> None:
    """Parts share the outer axis if it is long enough, and else what they write, so sums keep the index's order."""
    outer, entries, places = (0, w.outer), (0, w.entries), (0, w.length)
    if w.outer >= parts:
        outer = share(w.outer, part, parts)
    elif w.adding:
        places = share(w.length, part, parts)
    else:
        entries = share(w.entries, part, parts)
    missed = 0
    for o in range(outer[0], outer[1]):
        source, moved = table + o * w.length * w.inner, values + o * w.entries * w.inner
        named = index if w.slices else index + o * w.entries * w.inner
        # The innermost loop runs over the entries, unless each has a line of its own.
        lines, run = (entries, (0, w.inner)) if w.inner > 1 and not w.slices else ((0, 1), entries)
        across = int(w.inner > 1)
        for line in range(lines[0], lines[1]):
            for k in range(run[0], run[1]):
                at = named[line * w.inner + k]
                at += w.wrap if at < 0 else 0
                if not places[0] <= at < places[1]:
                    missed += not 0 <= at < w.length
                elif w.slices and across:
                    _move_slice(source + at * w.inner, moved + k * w.inner, w.inner, w.adding)
                else:
                    _move(source + (at * w.inner + k * across), moved + (line * w.inner + k), w.adding)
    misses[part] = missed


def _add_pairing(plan: Plan, table: Buffer, values: Buffer, index: Buffer, how: Lookup, adding: bool) -> Buffer:
    """Add to a plan a lookup in a table, or its transpose; both arrays are in C order. Gives the counts of misses."""
    (length, *later), outer = table.shape[how.dim :], math.prod(table.shape[: how.dim])
    inner = math.prod(later)
    # Parts that share the places each read the whole index, which pays only if an entry moves a lot.
    scattered = adding and (not how.slices or inner < tuning.SCATTER_COLUMNS)
    parts = plan.parts(values.size, most=outer if scattered else plan.threads)
    walk = Walk(outer, length, values.size // (outer * inner), inner, how.slices, length * how.negative, adding)
    misses = plan.output((parts,), _INT64)
    plan.launch(_pair, parts, table, values, dense(plan, index), misses, walk)
    return misses


@planner
def take(plan: Plan, x: Buffer, index: Buffer, *, how: Lookup) -> tuple | None:
    """The slices or the elements of x that `index` names, and the counts of indices out of range."""
    shape = (*x.shape[: how.dim], *index.shape, *x.shape[how.dim + 1 :]) if how.slices else index.shape
    if not x.is_dense() and math.prod(shape) < tuning.DEFERRED_SHARE * x.size:
        return None
    out = plan.output(shape, x.dtype)
    return out, _add_pairing(plan, dense(plan, x), out, index, how, adding=False)


@planner
def add_at(plan: Plan, target: Buffer, values: Buffer, index: Buffer, *, how: Lookup) -> tuple:
    """Add each of `values` to the place in `target`, which is in C order, from which `take` reads it."""
    _add_pairing(plan, target, dense(plan, values), index, how, adding=True)
    return ()


@planner
def added_at(plan: Plan, base: Buffer | None, values: Buffer, index: Buffer, *, shape: tuple, how: Lookup) -> tuple:
    """A copy of `base` (None: zeros) after `add_at`, and the counts of indices out of range."""
    total = plan.output(shape, values.dtype)
    if base:
        add_copy(plan, total, base)
    else:
        add_zeros(plan, total)
    return total, _add_pairing(plan, total, dense(plan, values), index, how, adding=True)


@kernel
def _locate(
    part: int, parts: int, out: Pointer, bad: Pointer, index: Pointer, starts: Pointer, shape: tuple, steps: tuple
) -> None:
    (rows, columns, length), (step, column_step) = shape, steps
    first, last = share(rows, part, parts)
    count = 0
    for row in range(first, last):
        into, line, start = out + row * columns, index + row * columns, starts[row]
        for j in range(columns):
            count += (line[j] < 0) | (line[j] >= length)
            into[j] = start + j * column_step + line[j] * step
    bad[part] = count


@planner
def locate(plan: Plan, index: Buffer, starts: Buffer, *, length: int, step: int, column_step: int) -> tuple:
    """starts[..., None] + column * column_step + index * step, and the counts of indices outside [0, length)."""
    parts = plan.parts(index.size, most=starts.size)
    out, bad = plan.output(index.shape, _INT64), plan.output((parts,), _INT64)
    shape = starts.size, index.shape[-1], length
    plan.launch(_locate, parts, out, bad, dense(plan, index), dense(plan, starts), shape, (step, column_step))
    return out, bad
