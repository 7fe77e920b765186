"""Recurrent layers: one time loop each way, for LSTM, GRU and plain layers.

Only the product with the previous state has to wait for the previous step. All others are single large products
outside the loop. So is the one with the initial state, which is why a single step packs no weights.

Whatever is kept for each step lies as (groups, steps, samples of a group, ...). Each group belongs to the same threads
in the loop and in the large products, so its gates never move between the caches of different cores.

With 16-bit floats, only the operands of products and the results are rounded. Gates and states stay in float32.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from autodiff.dtypes import FALLBACK, NARROW_FLOATS
from autodiff.kernels import tuning
from autodiff.kernels.cpu import blocking
from autodiff.kernels.cpu.gemm.epilogue import for_sums
from autodiff.kernels.cpu.gemm.matmul import add_product
from autodiff.kernels.cpu.gemm.packing import depth_step_of, pack_routine, packed_depth, packed_dtype, packed_panels
from autodiff.kernels.cpu.gemm.tile import TILE_ROWS, panel_width, product_routine
from autodiff.kernels.cpu.layers.gates import advance, retreat
from autodiff.kernels.cpu.loops.copying import add_copy, dense
from autodiff.kernels.cpu.loops.reductions import add_sum
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, planner, share
from autodiff.kernels.cpu.simd import (
    keep_rolled,
    lanes,
    lanes_of,
    lanewise,
    load,
    load_each,
    prefetch_each,
    splat,
    store,
    store_each,
)
from autodiff.kernels.cpu.simd.pointers import Pointer, address_of, call, null
from autodiff.kernels.sizes import gcd, greatest
from autodiff.kernels.tuning import GROUP_GAP

# How many gates each kind has, and how many vectors make its state.
_KINDS = {"lstm": (4, 2), "gru": (3, 2), "tanh": (1, 1), "relu": (1, 1)}


class Packing(NamedTuple):
    """The routine that rounds and packs a step's rows, and where: each part's `gap` after the one before."""

    routine: int
    space: Pointer
    gap: int


class Loop(NamedTuple):
    """A layer's time loop. `gates` and `states` say where each gate, and each vector of a state, starts in its row.

    The parts form a grid: samples down, and hidden units `across`.
    """

    steps: int
    batch: int
    groups: int
    size: int
    gates: tuple
    states: tuple
    relu: bool
    reverse: bool
    keep: bool
    product: int
    width: int
    depth_block: int
    parts: int
    across: int
    prefetch: bool
    lengths: Pointer
    lengths_stride: int
    packing: Packing | None


@helper
def _piece(batch: int, size: int, width: int, across: int, part: int, parts: int) -> tuple[int, int, int, int]:
    """The range of samples, and the range of hidden units, that fall to a part."""
    top, bottom = share(batch, part // across, parts // across)
    left, right = share((size + width - 1) // width, part % across, across)
    return top, bottom, left * width, min(right * width, size)


@helper
def _left_operand(rows: Pointer, row: int, m: int, k: int, part: int, packing: Packing) -> tuple:
    """(m, k) as the tile reads it: its address, the distance between its rows, and its depth."""
    if packing is None:
        return address_of(rows), row, k
    space, depth = packing.space + part * packing.gap, packed_depth(packing.space, k)
    call(packing.routine, rows, row, 1, space, depth + lanes(rows), m, k)
    return address_of(space), depth + lanes(rows), depth


@kernel
def run_steps(part: int, parts: int, first: int, stop: int, p: Loop, operands: tuple) -> None:
    """Steps `first` to `stop`. `gates` starts as the input's products, and `from_h` as the initial state's."""
    weights, bias, from_h, gates, states, y = operands
    top, bottom, left, right = _piece(p.batch, p.size, p.width, p.across, part, parts)
    gate_row, state_row, slots = len(p.gates) * p.size, len(p.states) * p.size, p.steps + 1 if p.keep else 2
    # Moved so that sample i of the batch is at row t * members + i.
    members, group = p.batch // p.groups, part * p.groups // parts
    gates += group * members * (p.steps - 1) * gate_row
    states += group * members * (slots - 1) * state_row
    from_h += group * GROUP_GAP
    direction = -1 if p.reverse else 1
    # A part's columns are one run in each gate, or else all of them.
    runs, columns = (len(p.gates), right - left) if p.across > 1 else (1, gate_row)
    padded, m = (p.size + p.width - 1) // p.width * p.width, bottom - top
    for step in range(first, stop):
        t = p.steps - 1 - step if p.reverse else step
        before = states + (t + p.reverse) % slots * members * state_row
        after = states + (t + 1 - p.reverse) % slots * members * state_row
        h, h_row, k = _left_operand(before + top * state_row, state_row, m, p.size, part, p.packing)
        for run in range(runs if step else 0):
            panels, at = weights + (run * padded + left) * k, run * p.size + left
            matrices = h, h_row, 1, panels, p.width, p.width * k, from_h + top * gate_row + at, gate_row
            call(p.product, *matrices, m, columns, k, bias + at, 0, null(p.lengths))
        for i in range(top, bottom):
            ended, own_y = t >= p.lengths[i * p.lengths_stride], y + (t * p.batch + i) * p.size
            for j in range(left, right, lanes(y)):
                count, own_gates = right - j, gates + (t * members + i) * gate_row + j
                if p.prefetch:
                    prefetch_each(own_gates + direction * members * gate_row, p.gates)
                    prefetch_each(after + (i + direction * members) * state_row + j, p.states)
                    prefetch_each(own_y + j, (direction * p.batch * p.size,))
                state, output = load_each(before + i * state_row + j, p.states, count), splat(y, 0)
                if not ended:
                    products = load_each(from_h + i * gate_row + j, p.gates, count)
                    activated, state = advance(load_each(own_gates, p.gates, count), products, state, p.relu)
                    output = state[0]
                    if p.keep:
                        store_each(own_gates, p.gates, activated, count)
                store_each(after + i * state_row + j, p.states, state, count)
                store(own_y + j, output, count)


@lanewise
def _added(xs: tuple, ys: tuple) -> tuple:
    return tuple(x + y for x, y in zip(xs, ys, strict=True))


@kernel
def undo_steps(part: int, parts: int, first: int, stop: int, p: Loop, operands: tuple, gy_strides: tuple) -> None:
    """The same from the last step back. `d_state` is carried along; `d_from_h` may be `d_from_x` itself.

    Unless `totals` is null, it adds up over the steps each sample's `d_from_x`, and beside that any other `d_from_h`.
    """
    weights, gates, states, gy, d_state, d_from_x, d_from_h, totals = operands
    top, bottom, left, right = _piece(p.batch, p.size, p.width, p.across, part, parts)
    gate_row, state_row = len(p.gates) * p.size, len(p.states) * p.size
    members, group = p.batch // p.groups, part * p.groups // parts
    shift, direction = group * members * (p.steps - 1) * gate_row, 1 if p.reverse else -1
    gates, d_from_x, d_from_h = gates + shift, d_from_x + shift, d_from_h + shift
    states += group * members * p.steps * state_row
    d_state += group * GROUP_GAP
    depth, sides = packed_depth(weights, gate_row), 1 + (address_of(d_from_h) != address_of(d_from_x))
    for step in range(first, stop):
        t = step if p.reverse else p.steps - 1 - step
        before = states + (t + p.reverse) * members * state_row
        after = states + (t + 1 - p.reverse) * members * state_row
        for d in range(0, gate_row if step else 0, p.depth_block):
            rows = d_from_h + ((t - direction) * members + top) * gate_row + d
            dh, m, n = d_state + top * state_row + left, bottom - top, right - left
            a, a_row, k = _left_operand(rows, gate_row, m, min(p.depth_block, gate_row - d), part, p.packing)
            panels = weights + left * depth + packed_depth(weights, d) * p.width
            matrices = a, a_row, 1, panels, p.width, p.width * depth, dh, state_row
            call(p.product, *matrices, m, n, k, null(gy), 1, null(p.lengths))
        for i in range(top, bottom):
            ended, own_gy = t >= p.lengths[i * p.lengths_stride], gy + t * gy_strides[0] + i * gy_strides[1]
            for j in range(left, right, lanes(gy)):
                count, gate_at, state_at = right - j, (t * members + i) * gate_row + j, i * state_row + j
                if p.prefetch:
                    prefetch_each(gates + gate_at + direction * members * gate_row, p.gates)
                    prefetch_each(d_from_x + gate_at + direction * members * gate_row, p.gates)
                    prefetch_each(before + state_at + direction * members * state_row, p.states)
                    prefetch_each(own_gy + j, (direction * gy_strides[0],))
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
                if sides > 1:
                    store_each(d_from_h + gate_at, p.gates, for_h, count)
                for side in range(sides if address_of(totals) else 0):
                    keep_rolled()
                    sums = totals + (group * GROUP_GAP + (i * sides + side) * gate_row + j)
                    so_far = load_each(sums, p.gates, count if step else 0)
                    store_each(sums, p.gates, _added(so_far, for_h if side else for_x), count)


@kernel
def clear_padding(part: int, parts: int, x: Pointer, shape: tuple, lengths: Pointer, stride: int) -> None:
    """Zero each sample of a dense (groups, steps, members, features) array from its length on."""
    groups, steps, members, features = shape
    first, stop = share(groups * steps * members, part, parts)
    for row in range(first, stop):
        sample = row // (steps * members) * members + row % members
        if row // members % steps >= lengths[sample * stride]:
            for j in range(0, features, lanes(x)):
                store(x + row * features + j, splat(x, 0), features - j)


def _share_work(plan: Plan, x: Buffer, w_hh: Buffer, groups: int | None) -> tuple[int, int, int]:
    """Groups, parts, and how many parts share out the hidden units. Sharing out the samples needs no waiting."""
    (steps, batch, features), size = (1, *x.shape)[-3:], w_hh.shape[1]
    step_work = max(batch, TILE_ROWS) * w_hh.size
    by_samples = plan.parts(steps * step_work, tuning.PRODUCTS_PER_PART, batch)
    by_units = plan.parts(step_work, tuning.PRODUCTS_PER_PART, -(-size // panel_width(x.dtype)))
    samples = batch / by_samples
    weight_bytes = w_hh.size * x.dtype.itemsize
    starved = samples <= tuning.FEW_SAMPLES and weight_bytes > samples * blocking.WEIGHT_BYTES_PER_SAMPLE
    # A part with very few samples takes as long as one with more. In a grid each has more, but waits at every step.
    down = max(1, min(plan.parts(step_work, tuning.PRODUCTS_PER_PART) // by_units, batch // tuning.SLOWEST_SAMPLES))
    in_grid = max(batch / down, tuning.SLOWEST_SAMPLES) * w_hh.size / by_units + tuning.BARRIER_COST
    crowded = down > 1 and in_grid < max(samples, tuning.SLOWEST_SAMPLES) * w_hh.size
    units_win = by_units > by_samples or (starved and by_units == by_samples) or crowded
    if groups in (None, 1) and by_units > 1 and units_win:
        return 1, down * by_units, by_units
    if groups is None:
        # Each group sums weight gradients of its own, which must not outweigh its gates.
        groups = gcd(batch, by_samples)
        groups = groups if steps * batch >= groups * (features + size) else 1
    return groups, -(-by_samples // groups) * groups, 1


def _describe_loop(
    plan: Plan, x: Buffer, w_hh: Buffer, lengths: Buffer | None, options: tuple, groups: int | None = None
) -> Loop:
    """`options` are kind, reverse and keep. The backward pass takes its `groups` from the forward pass."""
    (steps, batch), size, (kind, reverse, keep) = (1, *x.shape)[-3:-1], w_hh.shape[1], options
    groups, parts, across = _share_work(plan, x, w_hh, groups)
    prefetch = steps * batch * w_hh.shape[0] * FALLBACK[x.dtype].itemsize > parts * blocking.PREFETCHED_GATE_BYTES
    gates, states = (tuple(i * size for i in range(count)) for count in _KINDS[kind])
    lengths = lengths or plan.table(steps).broadcast((batch,))
    layer = steps, batch, groups, size, gates, states, kind == "relu", reverse, keep
    packed, packing = packed_dtype(x.dtype), None
    depth_block = blocking.DEPTH_BLOCK * depth_step_of(packed)
    if x.dtype in NARROW_FLOATS:
        gap = -(-batch * across // parts) * (greatest(size, depth_block) + lanes_of(packed)) + GROUP_GAP
        packing = Packing(pack_routine(FALLBACK[x.dtype], x.dtype, 1), plan.scratch((parts * gap,), packed), gap)
    tile = product_routine(packed), panel_width(packed), depth_block
    return Loop(*layer, *tile, parts, across, prefetch, lengths, lengths.strides[0], packing)


def _add_loop(plan: Plan, steps_kernel: object, p: Loop, *args: tuple) -> None:
    """A step needs every unit of the one before, so parts that share out the units meet after each."""
    for first, stop in itertools.pairwise(range(p.steps + 1) if p.across > 1 else (0, p.steps)):
        plan.launch(steps_kernel, p.parts, first, stop, p, *args)


def _zeros(plan: Plan, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
    """Zeros, whose rows are contiguous."""
    return plan.table(np.zeros(shape[-1]), dtype).broadcast(shape)


def _packed(plan: Plan, matrices: Buffer, p: Loop, precision: np.dtype) -> Buffer:
    """`packed_panels`, of which a single step reads none."""
    if p.steps == 1:
        return Buffer.absent(packed_dtype(precision))
    return packed_panels(plan, matrices, p.width, precision=precision)


def _grouped(x: Buffer, p: Loop) -> Buffer:
    """(..., B, n) as (groups, ..., members, n)."""
    members = p.batch // p.groups
    return x.view((p.groups, *x.shape[:-2], members, x.shape[-1]), (members * x.strides[-2], *x.strides))


def _workspace(plan: Plan, p: Loop, row: int, dtype: np.dtype) -> Buffer:
    """Scratch (groups, members, row) that every step rewrites, with a gap after each group."""
    members = p.batch // p.groups
    space = plan.scratch((p.groups, members * row + GROUP_GAP), dtype)
    return space.view((p.groups, members, row), (space.strides[0], row, 1))


def _rows(x: Buffer) -> Buffer:
    """(groups, ..., members, n), in C order, as a stack of matrices."""
    return x.view((x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]))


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
    p, dtype = _describe_loop(plan, x, w_hh, lengths, (kind, reverse, keep)), FALLBACK[x.dtype]
    members, gate_row, slots = p.batch // p.groups, w_hh.shape[0], p.steps + 1 if keep else 2
    allocate = plan.output if keep else plan.scratch
    gates = allocate((p.groups, p.steps * members, gate_row), dtype)
    states = allocate((p.groups, slots, members, len(p.states), p.size), dtype)
    y = (plan.output if x.ndim == 3 else plan.scratch)((p.steps, p.batch, p.size), x.dtype)
    start, end = (p.steps % slots, 0) if reverse else (0, p.steps % slots)
    for i, initial in enumerate((h0, c0)[: len(p.states)]):
        add_copy(plan, states.select(3, i).select(1, start), _grouped(initial or _zeros(plan, y.shape[1:], dtype), p))

    add_product(plan, gates, _rows(dense(plan, _grouped(x, p))), w_ih.permute(1, 0), b_ih)
    from_h = _workspace(plan, p, gate_row, dtype)
    bias = for_sums(plan, b_hh) if b_hh else _zeros(plan, (gate_row,), dtype)
    if h0:
        add_product(plan, from_h, _grouped(h0, p), w_hh.permute(1, 0), bias, precision=x.dtype)
    else:
        add_copy(plan, from_h, bias)
    runs, (row, column) = len(p.gates) if p.across > 1 else 1, w_hh.strides
    weights = w_hh.view((runs, p.size, gate_row // runs), (gate_row // runs * row, column, row))
    _add_loop(plan, run_steps, p, (_packed(plan, weights, p, x.dtype), bias, from_h, gates, states, y))

    finals = [plan.output(y.shape[1:], x.dtype), plan.output(y.shape[1:], x.dtype) if kind == "lstm" else None]
    for i, final in enumerate(filter(None, finals)):
        add_copy(plan, _grouped(final, p), states.select(3, i).select(1, end))
    return y if x.ndim == 3 else None, *finals, *((gates, states) if keep else ())


def _without_padding(plan: Plan, x: Buffer, lengths: Buffer | None) -> Buffer:
    """A grouped x in C order, with zeros for padding: a NaN there would survive the product with a zero gradient."""
    if lengths is None or x.ndim == 3:
        return dense(plan, x)
    clean = plan.scratch(x.shape, x.dtype)
    add_copy(plan, clean, x)
    plan.launch(clear_padding, plan.parts(x.size), clean, x.shape, lengths, *lengths.strides)
    return clean


def _add_summed_product(plan: Plan, c: Buffer, a: Buffer, b: Buffer, precision: np.dtype) -> None:
    """c = Σ a[g].T @ b[g], over the groups g."""
    groups, shape = a.shape[0], (a.shape[0], a.shape[2], b.shape[2])
    products = c.view(shape) if groups == 1 else plan.scratch(shape, FALLBACK[c.dtype])
    add_product(plan, products, a.permute(0, 2, 1), b, precision=precision)
    if groups > 1:
        add_sum(plan, c, products)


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
    products: bool = False,
) -> tuple:
    """The gradients of `recurrent` for x, h0, c0, w_ih, w_hh, b_ih and b_hh; None where `needs` is false.

    An incoming gradient of None means zeros. This back end finds h0, c0 and y in `states`, and does not read them.
    With `products`, for one step, two more follow: those (B, gates * H) of the input's and of the state's product.
    """
    p, dtype = _describe_loop(plan, x, w_hh, lengths, (kind, reverse, True), gates.shape[0]), FALLBACK[x.dtype]
    groups, rows, gate_row = gates.shape
    gates, states = dense(plan, gates), dense(plan, states)
    d_state = _workspace(plan, p, len(p.states) * p.size, dtype)
    carried = [d_state.view((*d_state.shape[:2], p.size), d_state.strides, start) for start in p.states]
    for target, final in zip(carried, (gh_n, gc_n), strict=False):
        add_copy(plan, target, _grouped(final or _zeros(plan, (p.batch, p.size), dtype), p))
    gy = gy or _zeros(plan, (p.steps, p.batch, p.size), x.dtype)
    gy = gy if gy.strides[-1] == 1 else dense(plan, gy)
    allocate = plan.output if products else plan.scratch
    d_from_x = allocate((groups * rows, gate_row), dtype).view(gates.shape)
    d_from_h = allocate((groups * rows, gate_row), dtype).view(gates.shape) if kind == "gru" else d_from_x
    weights = _packed(plan, w_hh.broadcast((1, *w_hh.shape)), p, x.dtype)
    sides = 1 + (d_from_h is not d_from_x)
    totals = _workspace(plan, p, sides * gate_row, dtype) if any(needs[5:]) else Buffer.absent(dtype)
    _add_loop(plan, undo_steps, p, (weights, gates, states, gy, d_state, d_from_x, d_from_h, totals), gy.strides[:2])

    shapes = x.shape, (p.batch, p.size), (p.batch, p.size), w_ih.shape, w_hh.shape, (gate_row,), (gate_row,)
    kinds = zip(shapes, (x, x, x, w_ih, w_hh, w_ih, w_hh), needs, strict=True)
    gradients = tuple(plan.output(shape, model.dtype) if need else None for shape, model, need in kinds)
    dx, dh0, dc0, dw_ih, dw_hh, db_ih, db_hh = gradients
    if dx:
        target = _grouped(dx, p)
        result = target if groups == 1 else plan.scratch(target.shape, x.dtype)
        add_product(plan, _rows(result), d_from_x, w_ih, precision=x.dtype)
        if groups > 1:
            add_copy(plan, target, result)
    if dh0:
        by_step = d_from_h.view((groups, p.steps, p.batch // groups, gate_row))
        first = by_step.select(1, p.steps - 1 if reverse else 0)
        add_product(plan, carried[0], first, w_hh, add=True, precision=x.dtype)
        add_copy(plan, _grouped(dh0, p), carried[0])
    if dc0:
        add_copy(plan, _grouped(dc0, p), carried[1])
    if dw_ih:
        _add_summed_product(plan, dw_ih, d_from_x, _rows(_without_padding(plan, _grouped(x, p), lengths)), x.dtype)
    if dw_hh:
        h_before = states.select(3, 0).select(1, int(reverse))
        _add_summed_product(plan, dw_hh, d_from_h, h_before.view((groups, rows, p.size), h_before.strides), x.dtype)
    for side, db in ((0, db_ih), (sides - 1, db_hh)):
        if db:
            add_sum(plan, db, totals.narrow(2, side * gate_row, gate_row))
    return (*gradients, d_from_x, d_from_h) if products else gradients
