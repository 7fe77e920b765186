"""Passes along the last axis that carry a state: linear recurrences, and the few best elements so far."""

import math
from typing import NamedTuple

import numpy as np

from autodiff.kernels.cpu.compiler import helper, kernel, share
from autodiff.kernels.cpu.copying import dense
from autodiff.kernels.cpu.plans import Buffer, Plan, planner
from autodiff.kernels.cpu.pointers import Pointer
from autodiff.kernels.tuning import STRIP_COLUMNS


class Lines(NamedTuple):
    """Memory as (runs, length, width), scanned along `length` from element `first` of a run in steps of `step`."""

    runs: int
    length: int
    width: int
    strips: int
    first: int
    step: int


@helper
def _first(a: Pointer, b: Pointer, at: int) -> float:
    return _advance(1.0, a, None, at) if b is None else _advance(0.0, None, b, at)


@helper
def _advance(state: float, a: Pointer, b: Pointer, at: int) -> float:
    if a is not None:
        state *= a[at]
    if b is not None:
        state += b[at]
    return state


@kernel
def scan_lines(part: int, parts: int, a: Pointer, b: Pointer, out: Pointer, scratch: Pointer, s: Lines) -> None:
    """A piece is one strip of columns of one run, whose float64 states stay in `scratch`."""
    states = scratch + part * STRIP_COLUMNS
    first, stop = share(s.runs * s.strips, part, parts)
    for piece in range(first, stop):
        left, right = share(s.width, piece % s.strips, s.strips)
        at = piece // s.strips * s.length * s.width + s.first + left
        for j in range(right - left):
            states[j] = _first(a, b, at + j)
            out[at + j] = states[j]
        if s.width == 1:  # a state in a register is ready sooner than one in memory
            state = states[0]
            for _ in range(1, s.length):
                at += s.step
                state = _advance(state, a, b, at)
                out[at] = state
            continue
        for _ in range(1, s.length):
            at += s.step
            for j in range(right - left):
                states[j] = _advance(states[j], a, b, at + j)
                out[at + j] = states[j]


@planner
def recurrence(plan: Plan, a: Buffer | None, b: Buffer | None, *, reverse: bool) -> Buffer:
    """`kernels.recurrence`, in the physical order of its input."""
    model = b or a
    assert model is not None
    order, length = model.order, model.shape[-1]
    out = plan.output(model.shape, model.dtype, order)
    width = math.prod([model.shape[axis] for axis in order[order.index(model.ndim - 1) + 1 :]])
    runs = model.size // (length * width)
    parts = plan.parts(model.size, most=runs * width)
    strips = max(-(-width // STRIP_COLUMNS), min(width, -(-parts // runs)))
    lines = Lines(runs, length, width, strips, *(((length - 1) * width, -width) if reverse else (0, width)))
    inputs = [x and dense(plan, x, order) for x in (a, b)]
    plan.launch(scan_lines, parts, *inputs, out, plan.scratch((parts, STRIP_COLUMNS), np.dtype(np.float64)), lines)
    return out


@helper
def _beats(x: float, y: float, largest: int) -> bool:
    """Whether x comes strictly before y. NaN counts as the largest value."""
    high, low = (x, y) if largest else (y, x)
    return not high <= low and low == low


@kernel
def insert_best(part: int, parts: int, x: Pointer, out: Pointer, rows: int, length: int, k: int, largest: int) -> None:
    """An insertion sort into k places, which most elements skip after one comparison."""
    first, stop = share(rows, part, parts)
    for number in range(first, stop):
        row, best = x + number * length, out + number * k
        worst = row[0]
        for i in range(length):
            if i < k or _beats(row[i], worst, largest):
                place = min(i, k - 1)
                while place and _beats(row[i], row[best[place - 1]], largest):
                    best[place] = best[place - 1]
                    place -= 1
                best[place] = i
                worst = row[best[min(i, k - 1)]]


@planner
def best_positions(plan: Plan, x: Buffer, *, count: int, largest: bool) -> Buffer:
    """The indices of the `count` largest or smallest elements along the last axis, in order; count is at least 1."""
    out, rows = plan.output((*x.shape[:-1], count), np.dtype(np.int64)), math.prod(x.shape[:-1])
    plan.launch(insert_best, plan.parts(x.size, most=rows), dense(plan, x), out, rows, x.shape[-1], count, largest)
    return out
