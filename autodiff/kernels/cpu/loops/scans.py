"""Passes along the last axis that carry a state: linear recurrences and products."""

import math
from typing import NamedTuple

import numpy as np

from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer
from autodiff.kernels.tuning import SHARED_ROW_BYTES, STRIP_COLUMNS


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


def _lines(plan: Plan, x: Buffer, reverse: bool) -> tuple[int, Buffer, Lines]:
    """For a pass along the last axis of x in its physical order: the number of parts, their scratch, and the lines."""
    order, length = x.order, x.shape[-1]
    width = math.prod([x.shape[axis] for axis in order[order.index(x.ndim - 1) + 1 :]])
    runs = x.size // (length * width)
    # Threads that share rows take cache lines from each other, unless each has a wide strip.
    parts = plan.parts(x.size, most=runs * max(width * x.dtype.itemsize // SHARED_ROW_BYTES, 1))
    strips = max(-(-width // STRIP_COLUMNS), min(width, -(-parts // runs)))
    lines = Lines(runs, length, width, strips, *(((length - 1) * width, -width) if reverse else (0, width)))
    return parts, plan.scratch((parts, STRIP_COLUMNS), np.dtype(np.float64)), lines


@planner
def recurrence(plan: Plan, a: Buffer | None, b: Buffer | None, *, reverse: bool) -> Buffer:
    """`kernels.recurrence`, in the physical order of its input."""
    model = b or a
    assert model is not None
    out, (parts, scratch, lines) = plan.output(model.shape, model.dtype, model.order), _lines(plan, model, reverse)
    plan.launch(scan_lines, parts, *[x and dense(plan, x, model.order) for x in (a, b)], out, scratch, lines)
    return out


@helper
def _multiply_along(
    states: Pointer, x: Pointer, out: Pointer, at: int, step: int, length: int, columns: int, joins: bool
) -> None:
    """Multiply `states` by `length` rows of x. Each state first goes to `out`: as a factor, if it `joins`."""
    if columns == 1:  # a state in a register is ready sooner than one in memory
        state = states[0]
        for i in range(length):
            if out is not None:
                out[at + i * step] = state * (out[at + i * step] if joins else 1.0)
            state *= x[at + i * step]
        states[0] = state
        return
    for i in range(length):
        row = at + i * step
        for j in range(columns):
            if out is not None:
                out[row + j] = states[j] * (out[row + j] if joins else 1.0)
            states[j] *= x[row + j]


@kernel
def multiply_lines(part: int, parts: int, x: Pointer, gains: Pointer, out: Pointer, scratch: Pointer, s: Lines) -> None:
    """The product of each line; or, with `gains`, a pass each way that leaves out each element in turn."""
    states = scratch + part * STRIP_COLUMNS
    first, stop = share(s.runs * s.strips, part, parts)
    for piece in range(first, stop):
        left, right = share(s.width, piece % s.strips, s.strips)
        line, at = piece // s.strips * s.width + left, piece // s.strips * s.length * s.width + left
        for j in range(right - left):
            states[j] = 1.0
        if gains is None:
            _multiply_along(states, x, None, at, s.width, s.length, right - left, False)
            for j in range(right - left):
                out[line + j] = states[j]
        else:
            _multiply_along(states, x, out, at, s.width, s.length, right - left, False)
            for j in range(right - left):
                states[j] = gains[line + j]
            _multiply_along(states, x, out, at + (s.length - 1) * s.width, -s.width, s.length, right - left, True)


@planner
def product(plan: Plan, x: Buffer, gains: Buffer | None = None) -> Buffer:
    """`kernels.product`, in the physical order of x, which is not empty."""
    out = plan.output(x.shape if gains else (*x.shape[:-1], 1), x.dtype, x.order)
    parts, scratch, lines = _lines(plan, x, False)
    inputs = dense(plan, x, x.order), gains and dense(plan, gains, x.order)
    plan.launch(multiply_lines, parts, *inputs, out, scratch, lines)
    return out
