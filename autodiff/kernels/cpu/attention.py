"""Scaled dot-product attention, one panel of queries at a time, so that the weights never leave the cache.

A panel's scores lie transposed, as (keys, queries): each lane serves one query, and softmax combines no lanes. The
backward pass computes the weights again, so memory grows with the length and not with its square.
"""

import math
from typing import NamedTuple

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.cpu.compiler import helper, kernel, share
from autodiff.kernels.cpu.copying import add_zeros, axes_table, copy_routine, dense, locate
from autodiff.kernels.cpu.plans import Buffer, Plan, planner
from autodiff.kernels.cpu.pointers import Pointer, address_of, call, null
from autodiff.kernels.cpu.tile import panel_width, product_routine
from autodiff.kernels.cpu.vector_math import exp, where
from autodiff.kernels.cpu.vectors import lanes, load, splat, store


class Stack(NamedTuple):
    """Matrices, with their strides. `number` is their place among the operands in the table of leading axes."""

    start: Pointer
    number: int
    row: int
    column: int


class Heads(NamedTuple):
    """Separate problems, whose queries and keys have `features` each, and the values `outputs`."""

    problems: int
    queries: int
    keys: int
    features: int
    outputs: int
    scale: float
    causal: bool
    width: int
    product: int
    copy: int
    axes: Pointer
    operands: int


@helper
def _row(x: Stack, head: int, row: int, p: Heads) -> Pointer:
    return x.start + locate(head, p.axes, x.number, p.operands) + row * x.row


@helper
def _multiply(a: Pointer, a_row: int, a_depth: int, b: Pointer, c: Pointer, shape: tuple, add: int, p: Heads) -> None:
    """c (+)= a @ b, for the (m, n, k) in `shape`. b and c are panels."""
    m, n, k = shape
    call(p.product, a, a_row, a_depth, b, p.width, p.width, c, p.width, m, n, k, null(c), add)


@helper
def _weigh(q: Stack, k: Stack, mask: Stack, head: int, first: int, weights: Pointer, spare: Pointer, p: Heads) -> tuple:
    """Fill `weights` for the panel of queries from `first` on. Returns how many queries, and keys, it has."""
    n, masked = min(p.width, p.queries - first), address_of(mask.start) != 0
    keys = min(p.keys, first + n) if p.causal else p.keys
    call(p.copy, _row(q, head, first, p), q.column, q.row, spare, p.width, p.features, n)
    for at in range(0, p.features * p.width, lanes(spare)):
        store(spare + at, load(spare + at, lanes(spare)) * p.scale, lanes(spare))
    if masked:
        call(p.copy, _row(mask, head, first, p), mask.column, mask.row, weights, p.width, keys, n)
    _multiply(_row(k, head, 0, p), k.row, k.column, spare, weights, (keys, n, p.features), masked, p)
    for j in range(0, n, lanes(weights)):
        column, count, top, total = weights + j, n - j, splat(weights, -np.inf), splat(weights, 0)
        for key in range(first + j + 1 if p.causal else keys, keys):
            store(column + key * p.width, splat(weights, -np.inf), min(count, key - first - j))
        for key in range(keys):
            score = load(column + key * p.width, count)
            top = where(score > top, score, top)
        top = where(top == -np.inf, 0, top)
        for key in range(keys):
            power = exp(load(column + key * p.width, count) - top)
            store(column + key * p.width, power, count)
            total += power
        factor = 1 / where(total == 0, 1, total)
        for key in range(keys):
            store(column + key * p.width, load(column + key * p.width, count) * factor, count)
    return n, keys


@helper
def _mix(x: Stack, weights: Pointer, y: Stack, head: int, first: int, shape: tuple, spare: Pointer, p: Heads) -> None:
    """The rows of y from `first` on = weights.T @ x. `shape` counts the columns of x, the queries and the keys."""
    _multiply(_row(x, head, 0, p), x.column, x.row, weights, spare, shape, False, p)
    call(p.copy, spare, 1, p.width, _row(y, head, first, p), y.row, shape[1], shape[0])


@helper
def _spread(weights: Pointer, x: Stack, y: Stack, head: int, first: int, shape: tuple, p: Heads) -> None:
    """y += weights @ the rows of x from `first` on. `shape` counts the keys, the columns of x and the queries."""
    (m, n, k), rows, target = shape, _row(x, head, first, p), _row(y, head, 0, p)
    call(p.product, weights, p.width, 1, rows, x.row, p.width, target, y.row, m, n, k, null(rows), 1)


@kernel
def attend(part: int, parts: int, stacks: tuple, scratch: Pointer, size: int, p: Heads) -> None:
    """y = softmax(scale q kᵀ + mask) v."""
    (q, k, v, mask, y), weights, panels = stacks, scratch + part * size, (p.queries + p.width - 1) // p.width
    spare = weights + p.keys * p.width
    start, stop = share(p.problems * panels, part, parts)
    for piece in range(start, stop):
        head, first = piece // panels, piece % panels * p.width
        n, keys = _weigh(q, k, mask, head, first, weights, spare, p)
        _mix(v, weights, y, head, first, (p.outputs, n, keys), spare, p)


@kernel
def differentiate(part: int, parts: int, stacks: tuple, scratch: Pointer, size: int, p: Heads) -> None:
    """The gradients of `attend`. dk and dv start as zeros."""
    (q, k, v, mask, g, dq, dk, dv), weights = stacks, scratch + part * size
    slopes, spare = weights + p.keys * p.width, weights + 2 * p.keys * p.width
    start, stop = share(p.problems, part, parts)
    for head in range(start, stop):
        for first in range(0, p.queries, p.width):
            n, keys = _weigh(q, k, mask, head, first, weights, spare, p)
            call(p.copy, _row(g, head, first, p), g.column, g.row, spare, p.width, p.outputs, n)
            _multiply(_row(v, head, 0, p), v.row, v.column, spare, slopes, (keys, n, p.outputs), False, p)
            for j in range(0, n, lanes(weights)):
                count, mean = n - j, splat(weights, 0)
                for at in range(j, keys * p.width, p.width):
                    mean += load(weights + at, count) * load(slopes + at, count)
                for at in range(j, keys * p.width, p.width):
                    store(slopes + at, (load(slopes + at, count) - mean) * load(weights + at, count) * p.scale, count)
            _mix(k, slopes, dq, head, first, (p.features, n, keys), spare, p)
            _spread(slopes, q, dk, head, first, (keys, p.features, n), p)
            _spread(weights, g, dv, head, first, (keys, p.outputs, n), p)


def _output(plan: Plan, like: Buffer, columns: int) -> Buffer:
    """Contiguous rows, in the order of `like`'s, so that joining the heads again copies nothing."""
    last = like.ndim - 1
    return plan.output((*like.shape[:-1], columns), like.dtype, (*(axis for axis in like.order if axis != last), last))


def _launch(plan: Plan, body: object, operands: list, scale: float, causal: bool) -> None:
    """`operands` begin with q, k, v and the mask."""
    q, k, v, mask = operands[:4]
    *stack, queries, features = q.shape
    (keys, outputs), count, dtype, width = v.shape[-2:], math.prod(stack), q.dtype, panel_width(q.dtype)
    operands[3] = (mask or Buffer.absent(dtype)).broadcast((*stack, queries, keys))
    # A head's gradients for k and v add up over its panels, so those stay with one thread.
    pieces, tables = (count * -(-queries // width), 1) if body is attend else (count, 2)
    parts = plan.parts(count * queries * k.shape[-2] * (features + outputs), tuning.PRODUCTS_PER_PART, pieces)
    size = (tables * keys + max(features, outputs)) * width
    routines = product_routine(dtype), copy_routine(dtype)
    axes = axes_table(plan, operands, range(len(stack)))
    heads = Heads(count, queries, keys, features, outputs, float(scale), causal, width, *routines, axes, len(operands))
    stacks = tuple(Stack(x, number, *x.strides[-2:]) for number, x in enumerate(operands))
    plan.launch(body, parts, stacks, plan.scratch((parts, size), dtype), size, heads)


@planner
def attention(
    plan: Plan, q: Buffer, k: Buffer, v: Buffer, mask: Buffer | None, *, scale: float, causal: bool
) -> Buffer:
    """softmax(scale q kᵀ + mask) v, for (..., L, E), (..., S, E) and (..., S, F), alike in leading axes and not empty.

    The mask broadcasts to (..., L, S). If `causal`, query i sees keys 0 to i. A query that sees no key gives 0.
    """
    y = _output(plan, q, v.shape[-1])
    _launch(plan, attend, [q, k, v, mask, y], scale, causal)
    return y


@planner
def attention_backward(
    plan: Plan, g: Buffer, q: Buffer, k: Buffer, v: Buffer, mask: Buffer | None, *, scale: float, causal: bool
) -> tuple:
    """The gradients of `attention` for q, k and v."""
    dq, dk, dv = (_output(plan, x, x.shape[-1]) for x in (q, k, v))
    g, q = (x if x.strides[-1] == 1 else dense(plan, x) for x in (g, q))
    add_zeros(plan, dk)
    add_zeros(plan, dv)
    _launch(plan, differentiate, [q, k, v, mask, g, dq, dk, dv], scale, causal)
    return dq, dk, dv
