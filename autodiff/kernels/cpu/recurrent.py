"""Recurrent layers: one time loop each way, for LSTM, GRU and plain layers.

Only the product with the previous state has to wait for the previous step. All others are single large products
outside the loop. So is the one with the initial state, which is why a single step packs no weights.
"""

from typing import NamedTuple

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.cpu.compiler import helper, kernel, share
from autodiff.kernels.cpu.copying import add_copy, dense
from autodiff.kernels.cpu.gates import advance, retreat
from autodiff.kernels.cpu.matmul import add_product, sum_rows
from autodiff.kernels.cpu.plans import Buffer, Plan, planner
from autodiff.kernels.cpu.pointers import Pointer, address_of, call, null
from autodiff.kernels.cpu.tile import TILE_ROWS, panel_width, product_routine
from autodiff.kernels.cpu.vectors import lanes, load, load_each, splat, store, store_each
from autodiff.kernels.tuning import DEPTH_BLOCK

# How many gates each kind has, and how many vectors make its state.
_KINDS = {"lstm": (4, 2), "gru": (3, 2), "tanh": (1, 1), "relu": (1, 1)}


class Loop(NamedTuple):
    """A layer's time loop. `gates` and `states` say where each gate, and each vector of a state, starts in its row."""

    steps: int
    batch: int
    size: int
    gates: tuple
    states: tuple
    relu: bool
    reverse: bool
    keep: bool
    product: int
    width: int
    parts: int
    by_units: bool
    lengths: Pointer
    lengths_stride: int


@helper
def _piece(batch: int, size: int, width: int, by_units: int, part: int, parts: int) -> tuple[int, int, int, int]:
    """The range of samples, and the range of hidden units, that fall to a part."""
    if by_units:
        left, right = share((size + width - 1) // width, part, parts)
        return 0, batch, left * width, min(right * width, size)
    top, bottom = share(batch, part, parts)
    return top, bottom, 0, size


@kernel
def run_steps(part: int, parts: int, first: int, stop: int, p: Loop, operands: tuple) -> None:
    """Steps `first` to `stop`. `gates` starts as the input's products, and `from_h` as the initial state's."""
    weights, bias, from_h, gates, states, y = operands
    top, bottom, left, right = _piece(p.batch, p.size, p.width, p.by_units, part, parts)
    gate_row, state_row, slots = len(p.gates) * p.size, len(p.states) * p.size, p.steps + 1 if p.keep else 2
    # A part's columns are one run in each gate, or else all of them.
    runs, columns = (len(p.gates), right - left) if p.by_units else (1, gate_row)
    run_size = (p.size + p.width - 1) // p.width * p.width * p.size
    for step in range(first, stop):
        t = p.steps - 1 - step if p.reverse else step
        before = states + (t + p.reverse) % slots * p.batch * state_row
        after = states + (t + 1 - p.reverse) % slots * p.batch * state_row
        for run in range(runs if step else 0):
            h, panels, at = before + top * state_row, weights + run * run_size + left * p.size, run * p.size + left
            target, m, k = from_h + top * gate_row + at, bottom - top, p.size
            call(
                p.product, h, state_row, 1, panels, p.width, p.width * k, target, gate_row, m, columns, k, bias + at, 0
            )
        for i in range(top, bottom):
            row, ended = t * p.batch + i, t >= p.lengths[i * p.lengths_stride]
            for j in range(left, right, lanes(y)):
                count, own_gates = right - j, gates + row * gate_row + j
                state, output = load_each(before + i * state_row + j, p.states, count), splat(y, 0)
                if not ended:
                    products = load_each(from_h + i * gate_row + j, p.gates, count)
                    activated, state = advance(load_each(own_gates, p.gates, count), products, state, p.relu)
                    output = state[0]
                    if p.keep:
                        store_each(own_gates, p.gates, activated, count)
                store_each(after + i * state_row + j, p.states, state, count)
                store(y + row * p.size + j, output, count)


@kernel
def undo_steps(part: int, parts: int, first: int, stop: int, p: Loop, operands: tuple, gy_strides: tuple) -> None:
    """The same from the last step back. `d_state` is carried along; `d_from_h` may be `d_from_x` itself."""
    weights, gates, states, gy, d_state, d_from_x, d_from_h = operands
    top, bottom, left, right = _piece(p.batch, p.size, p.width, p.by_units, part, parts)
    gate_row, state_row = len(p.gates) * p.size, len(p.states) * p.size
    for step in range(first, stop):
        t, undone = (step, step - 1) if p.reverse else (p.steps - 1 - step, p.steps - step)
        before = states + (t + p.reverse) * p.batch * state_row
        after = states + (t + 1 - p.reverse) * p.batch * state_row
        for d in range(0, gate_row if step else 0, DEPTH_BLOCK):
            rows, panels = d_from_h + (undone * p.batch + top) * gate_row + d, weights + left * gate_row + d * p.width
            dh, m, n, k = d_state + top * state_row + left, bottom - top, right - left, min(DEPTH_BLOCK, gate_row - d)
            call(p.product, rows, gate_row, 1, panels, p.width, p.width * gate_row, dh, state_row, m, n, k, null(gy), 1)
        for i in range(top, bottom):
            ended, own_gy = t >= p.lengths[i * p.lengths_stride], gy + t * gy_strides[0] + i * gy_strides[1]
            for j in range(left, right, lanes(gy)):
                count, gate_at, state_at = right - j, (t * p.batch + i) * gate_row + j, i * state_row + j
                # Loading no lanes gives zeros.
                for_x = for_h = load_each(gates, p.gates, 0)
                if not ended:
                    for_x, for_h, for_state = retreat(
                        load_each(gates + gate_at, p.gates, count),
                        load_each(before + state_at, p.states, count),
                        load_each(after + state_at, p.states, count),
                        load_each(d_state + state_at, p.states, count),
                        load(own_gy + j, count),
                        p.relu,
                    )
                    store_each(d_state + state_at, p.states, for_state, count)
                store_each(d_from_x + gate_at, p.gates, for_x, count)
                if address_of(d_from_h) != address_of(d_from_x):
                    store_each(d_from_h + gate_at, p.gates, for_h, count)


@kernel
def clear_padding(part: int, parts: int, x: Pointer, lengths: Pointer, stride: int, shape: tuple) -> None:
    """Zero each sample of a dense (T, B, I) array from its length on."""
    steps, batch, features = shape
    first, stop = share(steps * batch, part, parts)
    for row in range(first, stop):
        if row // batch >= lengths[row % batch * stride]:
            for j in range(0, features, lanes(x)):
                store(x + row * features + j, splat(x, 0), features - j)


def _describe_loop(
    plan: Plan, x: Buffer, w_hh: Buffer, lengths: Buffer | None, kind: str, reverse: bool, keep: bool
) -> Loop:
    """Threads share out the samples and never wait for each other, unless the samples are few or the weights large."""
    (steps, batch), size, width = (1, *x.shape)[-3:-1], w_hh.shape[1], panel_width(x.dtype)
    step_work = max(batch, TILE_ROWS) * w_hh.size
    sample_parts = plan.parts(steps * step_work, tuning.PRODUCTS_PER_PART, batch)
    unit_parts = plan.parts(step_work, tuning.PRODUCTS_PER_PART, -(-size // width))
    large = w_hh.size * x.dtype.itemsize >= tuning.SHARED_WEIGHT_BYTES
    by_units = unit_parts > sample_parts or (large and unit_parts == sample_parts > 1)
    gates, states = (tuple(i * size for i in range(count)) for count in _KINDS[kind])
    lengths = lengths or plan.table(steps).broadcast((batch,))
    tiling = product_routine(x.dtype), width, max(sample_parts, unit_parts), by_units
    return Loop(steps, batch, size, gates, states, kind == "relu", reverse, keep, *tiling, lengths, lengths.strides[0])


def _add_loop(plan: Plan, steps_kernel: object, p: Loop, *args: tuple) -> None:
    """A step needs every unit of the one before, so parts that share out the units meet after each."""
    stride = 1 if p.by_units else p.steps
    for first in range(0, p.steps, stride):
        plan.launch(steps_kernel, p.parts, first, first + stride, p, *args)


def _at(x: Buffer, *indices: int | None) -> Buffer:
    """x[indices], in which None stands for a whole axis."""
    start = sum((index or 0) * stride for index, stride in zip(indices, x.strides, strict=False))
    kept = [axis for axis in range(x.ndim) if axis >= len(indices) or indices[axis] is None]
    return x.view([x.shape[axis] for axis in kept], [x.strides[axis] for axis in kept], start)


def _zeros(plan: Plan, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
    """Zeros, whose rows are contiguous."""
    return plan.table(np.zeros(shape[-1]), dtype).broadcast(shape)


def _packed(plan: Plan, matrices: Buffer, p: Loop) -> Buffer:
    """(count, k, n) as the panels (count, panels, k, width) that the matrix tile reads. One step reads none."""
    if p.steps == 1:
        return Buffer.absent(matrices.dtype)
    (count, k, n), (matrix, depth, column) = matrices.shape, matrices.strides
    packed = plan.scratch((count, -(-n // p.width), k, p.width), matrices.dtype)
    for first, panels, columns in ((0, n // p.width, p.width), (n // p.width, 1, n % p.width)):
        shape = (count, panels, k, columns)
        source = matrices.view(shape, (matrix, p.width * column, depth, column), first * p.width * column)
        add_copy(plan, packed.view(shape, packed.strides, first * k * p.width), source)
    return packed


def _history_shapes(p: Loop) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the gates at every step, and the states between steps. Inference keeps two states only."""
    return (p.steps * p.batch, len(p.gates) * p.size), (p.steps + 1 if p.keep else 2, p.batch, len(p.states), p.size)


@planner
def recurrent(
    plan: Plan,
    x: Buffer,
    h0: Buffer | None,
    c0: Buffer | None,
    w_ih: Buffer,
    w_hh: Buffer,
    b_ih: Buffer | None,
    b_hh: Buffer | None,
    lengths: Buffer | None,
    *,
    kind: str,
    reverse: bool,
    keep: bool,
) -> tuple:
    """One layer in one direction: (y, h_n, c_n), and with `keep` the residuals (gates, states).

    `kind` is "lstm", "gru", "tanh" or "relu". x is (T, B, I) with T ≥ 1, or (B, I) for one step with y None. States
    are (B, H), None meaning zeros; only an LSTM has c. Past its length, a sample keeps its state and gives 0.
    """
    p, dtype = _describe_loop(plan, x, w_hh, lengths, kind, reverse, keep), x.dtype
    gates, states = ((plan.output if keep else plan.scratch)(shape, dtype) for shape in _history_shapes(p))
    y = (plan.output if x.ndim == 3 else plan.scratch)((p.steps, p.batch, p.size), dtype)
    start, end = (_at(states, t % states.shape[0]) for t in ((p.steps, 0) if reverse else (0, p.steps)))
    for i, initial in enumerate((h0, c0)[: len(p.states)]):
        add_copy(plan, _at(start, None, i), initial or _zeros(plan, (p.size,), dtype))

    add_product(plan, gates, dense(plan, x).view((gates.shape[0], x.shape[-1])), w_ih.permute(1, 0), b_ih)
    from_h = plan.scratch((p.batch, gates.shape[1]), dtype)
    bias = dense(plan, b_hh) if b_hh else _zeros(plan, gates.shape[1:], dtype)
    if h0:
        add_product(plan, from_h, _at(start, None, 0), w_hh.permute(1, 0), bias)
    else:
        add_copy(plan, from_h, bias)
    runs, (row, column) = len(p.gates) if p.by_units else 1, w_hh.strides
    columns = gates.shape[1] // runs
    weights = _packed(plan, w_hh.view((runs, p.size, columns), (columns * row, column, row)), p)
    _add_loop(plan, run_steps, p, (weights, bias, from_h, gates, states, y))

    finals = [plan.output((p.batch, p.size), dtype), plan.output((p.batch, p.size), dtype) if kind == "lstm" else None]
    for i, final in enumerate(filter(None, finals)):
        add_copy(plan, final, _at(end, None, i))
    return y if x.ndim == 3 else None, *finals, *((gates, states) if keep else ())


def _without_padding(plan: Plan, x: Buffer, lengths: Buffer | None) -> Buffer:
    """x in C order, with zeros for padding: a NaN there would survive the product with a zero gradient."""
    if lengths is None:
        return dense(plan, x)
    clean = plan.scratch(x.shape, x.dtype)
    add_copy(plan, clean, x)
    plan.launch(clear_padding, plan.parts(x.size), clean, lengths, lengths.strides[0], (1, *x.shape)[-3:])
    return clean


@planner
def recurrent_backward(
    plan: Plan,
    gy: Buffer | None,
    gh_n: Buffer | None,
    gc_n: Buffer | None,
    x: Buffer,
    h0: Buffer | None,
    c0: Buffer | None,
    w_ih: Buffer,
    w_hh: Buffer,
    lengths: Buffer | None,
    y: Buffer | None,
    gates: Buffer,
    states: Buffer,
    *,
    kind: str,
    reverse: bool,
    needs: tuple[bool, ...],
) -> tuple:
    """The gradients of `recurrent` for x, h0, c0, w_ih, w_hh, b_ih and b_hh; None where `needs` is false.

    An incoming gradient of None means zeros. This back end finds h0, c0 and y in `states`, and does not read them.
    """
    p, dtype = _describe_loop(plan, x, w_hh, lengths, kind, reverse, keep=True), x.dtype
    (rows, gate_row), features = gates.shape, x.shape[-1]
    gates, states = dense(plan, gates), dense(plan, states)
    d_state = plan.scratch(states.shape[1:], dtype)
    for i, final in enumerate((gh_n, gc_n)[: len(p.states)]):
        add_copy(plan, _at(d_state, None, i), final or _zeros(plan, (p.size,), dtype))
    gy = gy or _zeros(plan, (p.steps, p.batch, p.size), dtype)
    gy = gy if gy.strides[-1] == 1 else dense(plan, gy)
    d_from_x = plan.scratch(gates.shape, dtype)
    d_from_h = plan.scratch(gates.shape, dtype) if kind == "gru" else d_from_x
    weights = _packed(plan, w_hh.broadcast((1, *w_hh.shape)), p)
    _add_loop(plan, undo_steps, p, (weights, gates, states, gy, d_state, d_from_x, d_from_h), gy.strides[:2])

    shapes = x.shape, (p.batch, p.size), (p.batch, p.size), w_ih.shape, w_hh.shape, (gate_row,), (gate_row,)
    gradients = tuple(plan.output(shape, dtype) if need else None for shape, need in zip(shapes, needs, strict=True))
    dx, dh0, dc0, dw_ih, dw_hh, db_ih, db_hh = gradients
    if dx:
        add_product(plan, dx.view((rows, features)), d_from_x, w_ih)
    if dh0:
        first_step = _at(d_from_h.view((p.steps, p.batch, gate_row)), p.steps - 1 if reverse else 0)
        add_copy(plan, dh0, _at(d_state, None, 0))
        add_product(plan, dh0, first_step, w_hh, add=True)
    if dc0:
        add_copy(plan, dc0, _at(d_state, None, 1))
    if dw_ih:
        add_product(plan, dw_ih, d_from_x.permute(1, 0), _without_padding(plan, x, lengths).view((rows, features)))
    if dw_hh:
        h_before = _at(states, int(reverse)).view((rows, p.size), (len(p.states) * p.size, 1))
        add_product(plan, dw_hh, d_from_h.permute(1, 0), h_before)
    if db_ih:
        plan.launch(sum_rows, plan.parts(gates.size), d_from_x, db_ih, rows, gate_row, gate_row)
    if db_hh and db_ih and d_from_h is d_from_x:
        add_copy(plan, db_hh, db_ih)
    elif db_hh:
        plan.launch(sum_rows, plan.parts(gates.size), d_from_h, db_hh, rows, gate_row, gate_row)
    return gradients
