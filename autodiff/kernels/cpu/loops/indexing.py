"""Elements and slices by index. The kernels check each index, pass over the bad ones, and count them for each part."""

import math
from typing import NamedTuple

import numpy as np

from autodiff.dtypes import FALLBACK
from autodiff.kernels import tuning
from autodiff.kernels.cpu.loops.copying import add_copy, dense
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer, keep_rolled, lanes, load, store
from autodiff.kernels.lookups import Lookup

_INT64 = np.dtype(np.int64)
# What passes between a place in the table and its value. To claim is to read and leave 0, the last entry first.
READ, ADD, WRITE, CLAIM, RAISE, LOWER = range(6)


class Walk(NamedTuple):
    """A table of (outer, length, inner), and the (outer, entries, inner) values that an index pairs with it."""

    outer: int
    length: int
    entries: int
    inner: int
    # Whether one entry serves the whole inner axis; and then how far apart the entries for two outer indices lie.
    slices: bool
    index_step: int
    # What a negative index has added to it.
    wrap: int
    action: int


@helper
def _move(table: Pointer, values: Pointer, action: int) -> None:
    if action == ADD:
        table[0] += values[0]
    elif action == WRITE:
        table[0] = values[0]
    elif action >= RAISE:
        old, new = table[0], values[0]
        table[0] = new if (new > old if action == RAISE else new < old) | (new != new) else old
    else:
        values[0] = table[0]
        if action == CLAIM:
            table[0] = 0


@helper
def _move_slice(table: Pointer, values: Pointer, width: int, action: int) -> None:
    """Slices are only read or added."""
    whole = width - width % lanes(table)
    if action == ADD:
        for k in range(0, whole, lanes(table)):
            store(table + k, load(table + k) + load(values + k))
        # A masked store would stall the next load of the same slice.
        for k in range(whole, width):
            keep_rolled()
            table[k] += values[k]
    else:
        for k in range(0, width, lanes(table)):
            store(values + k, load(table + k, width - k), width - k)


@helper
def _pair_run(table: Pointer, values: Pointer, index: Pointer, run: tuple, places: tuple, w: Walk, action: int) -> int:
    """Pair the entries of the index in `run` with those of their places that are this part's. Counts the misses."""
    missed, across = 0, int(w.inner > 1)
    for turn in range(run[0], run[1]):
        k = run[0] + run[1] - 1 - turn if action == CLAIM else turn
        at = index[k] + w.wrap if index[k] < 0 else index[k]
        if np.uint64(at - places[0]) >= np.uint64(places[1] - places[0]):
            missed += not 0 <= at < w.length
        elif not across:
            _move(table + at, values + k, action)
        elif w.slices:
            _move_slice(table + at * w.inner, values + k * w.inner, w.inner, action)
        else:
            _move(table + (at * w.inner + k), values + k, action)
    return missed


@kernel
def _pair(part: int, parts: int, table: Pointer, values: Pointer, index: Pointer, misses: Pointer, w: Walk) -> None:
    """Parts share the outer axis if it is long enough, and else what they write, so writes keep the index's order."""
    outer, entries, places, columns = (0, w.outer), (0, w.entries), (0, w.length), (0, w.inner)
    # Where each element has an entry of its own, a run goes along the inner axis.
    by_lines = w.inner > 1 and not w.slices
    if w.outer >= parts:
        outer = share(w.outer, part, parts)
    elif w.action == READ:
        entries = share(w.entries, part, parts)
    elif by_lines:
        columns = share(w.inner, part, parts)
    else:
        places = share(w.length, part, parts)
    lines, run = (entries, columns) if by_lines else ((0, 1), entries)
    missed = 0
    for o in range(outer[0], outer[1]):
        for turn in range(lines[0], lines[1]):
            start = (o * w.entries + (lines[1] - 1 - turn if w.action == CLAIM else turn)) * w.inner
            arrays = table + o * w.length * w.inner, values + start, index + (o * w.index_step if w.slices else start)
            # The common actions get loops of their own from the compiler.
            if w.action == READ:
                missed += _pair_run(arrays[0], arrays[1], arrays[2], run, places, w, READ)
            elif w.action == ADD:
                missed += _pair_run(arrays[0], arrays[1], arrays[2], run, places, w, ADD)
            else:
                missed += _pair_run(arrays[0], arrays[1], arrays[2], run, places, w, w.action)
    misses[part] = missed


def _add_pairing(plan: Plan, table: Buffer, values: Buffer, index: Buffer, how: Lookup, action: int) -> Buffer:
    """Add to a plan an action between a table and its values, both in C order. Gives the counts of misses."""
    (length, *later), outer = table.shape[how.dim :], math.prod(table.shape[: how.dim])
    inner = math.prod(later)
    # Parts that share the places each read the whole index, which pays only if an entry moves a lot.
    parts = plan.parts(values.size, most=plan.threads if action == READ or inner >= tuning.SCATTER_COLUMNS else outer)
    entries, later_axes = values.size // (outer * inner or 1), range(how.dim + 1, index.ndim)
    # An index that `expand` has spread over the inner axes names whole slices too.
    is_spread = not how.slices and action in (READ, ADD) and not any(index.strides[axis] for axis in later_axes)
    index = index.view(index.shape[: how.dim + 1], index.strides[: how.dim + 1]) if is_spread else index
    slices, index_step = how.slices or is_spread, entries * is_spread
    walk = Walk(outer, length, entries, inner, slices, index_step, length * how.negative, action)
    misses = plan.output((parts,), _INT64)
    plan.launch(_pair, parts, table, values, dense(plan, index), misses, walk)
    return misses


def _fresh(plan: Plan, base: Buffer) -> Buffer:
    """An output in C order that starts as `base`."""
    result = plan.output(base.shape, base.dtype)
    add_copy(plan, result, base)
    return result


@planner
def take(plan: Plan, x: Buffer, index: Buffer, *, how: Lookup) -> tuple | None:
    """The slices or the elements of x that `index` names, and the counts of indices out of range."""
    shape = how.picked_shape(x.shape, index.shape)
    if not x.is_dense() and math.prod(shape) < tuning.DEFERRED_SHARE * x.size:
        return None
    out = plan.output(shape, x.dtype)
    return out, _add_pairing(plan, dense(plan, x), out, index, how, READ)


def _add_sums(plan: Plan, total: Buffer, base: Buffer, values: Buffer, index: Buffer, how: Lookup) -> Buffer:
    """Add to a plan `total` = `base` plus the values at their places. 16-bit floats add up in float32 scratch."""
    wide = FALLBACK[total.dtype]
    sums = total if total.dtype == wide else plan.scratch(total.shape, wide)
    if base is not sums:
        add_copy(plan, sums, base)
    misses = _add_pairing(plan, sums, dense(plan, values), index, how, ADD)
    if sums is not total:
        add_copy(plan, total, sums)
    return misses


@planner
def add_at(plan: Plan, target: Buffer, values: Buffer, index: Buffer, *, how: Lookup) -> tuple:
    """Add each of `values` to the place in `target`, which is in C order, from which `take` reads it."""
    _add_sums(plan, target, target, values, index, how)
    return ()


@planner
def added_at(plan: Plan, base: Buffer | None, values: Buffer, index: Buffer, *, shape: tuple, how: Lookup) -> tuple:
    """A copy of `base` (None: zeros) after `add_at`, and the counts of indices out of range."""
    total = plan.output(base.shape if base else shape, values.dtype)
    return total, _add_sums(plan, total, base or plan.table(0, values.dtype), values, index, how)


@planner
def extreme_at(plan: Plan, base: Buffer, values: Buffer, index: Buffer, *, how: Lookup, largest: bool) -> tuple:
    """`added_at`, where each place keeps its largest or smallest value."""
    result = _fresh(plan, base)
    if how.slices:
        strides = (0,) * how.dim + index.strides + (0,) * (base.ndim - how.dim - 1)
        index, how = index.view(values.shape, strides), how._replace(slices=False)
    return result, _add_pairing(plan, result, dense(plan, values), index, how, RAISE if largest else LOWER)


@planner
def written_at(plan: Plan, base: Buffer, values: Buffer, index: Buffer, *, how: Lookup) -> tuple:
    """`added_at` for single elements, where each value replaces what is in its place."""
    result = _fresh(plan, base)
    return result, _add_pairing(plan, result, dense(plan, values), index, how, WRITE)


@planner
def written_at_backward(plan: Plan, g: Buffer, index: Buffer, *, how: Lookup) -> tuple:
    """The gradients of `written_at` for its base and its values."""
    dbase, dvalues = _fresh(plan, g), plan.output(index.shape, g.dtype)
    _add_pairing(plan, dbase, dvalues, index, how, CLAIM)
    return dbase, dvalues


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
