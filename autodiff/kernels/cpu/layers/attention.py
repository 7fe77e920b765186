"""Scaled dot-product attention, one panel of queries at a time, so that the weights never leave the cache.

A panel's scores lie transposed, as (keys, queries): each lane serves one query, and softmax combines no lanes. The
backward pass computes the weights again, so memory grows with the length and not with its square.

A weight of 0 does not hide a NaN. So where a result is not finite, its panel or head is done again `carefully`, with
products that skip the hidden pairs.

A few queries, as in decoding, would leave most lanes idle. Their weights are stored, and made by the plain kernels.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.cpu.gemm.masking import Matrix, add_masked_product, add_visible, clear, hide, is_finite
from autodiff.kernels.cpu.gemm.matmul import add_product
from autodiff.kernels.cpu.gemm.tile import PANEL_VECTORS, panel_width, product_routine
from autodiff.kernels.cpu.layers.softmax import add_softmax
from autodiff.kernels.cpu.loops.copying import axes_table, copy_routine, dense, locate, rows_adjacent
from autodiff.kernels.cpu.loops.elementwise import add_formula
from autodiff.kernels.cpu.loops.reductions import add_sum
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, planner, prefetch, share
from autodiff.kernels.cpu.simd import (
    Pointer,
    address_of,
    call,
    exp,
    keep_rolled,
    lanes,
    lanes_of,
    load,
    null,
    splat,
    store,
    where,
)
from autodiff.kernels.formula import MULTIPLY, Formula
from autodiff.kernels.sizes import greatest


class Stack(NamedTuple):
    """Matrices, with their strides, and how many rows and columns of each to prefetch.

    `number` is their place among the operands in the table of leading axes.
    """

    start: Pointer
    number: int
    row: int
    column: int
    rows: int
    columns: int


class Heads(NamedTuple):
    """Separate problems, whose queries and keys have `features` each, and the values `outputs`.

    On the way back, the panels of each head are dealt out to `splits` problems, which each have their own dk and dv.
    """

    problems: int
    queries: int
    keys: int
    features: int
    outputs: int
    scale: float
    causal: bool
    hides: bool
    width: int
    splits: int
    product: int
    copy: int
    axes: Pointer
    operands: int


class Panels(NamedTuple):
    """One thread's scratch space. `hidden` is filled only if it works `carefully`, and `queue` may be null."""

    weights: Pointer
    hidden: Pointer
    spare: Pointer
    queue: Pointer
    carefully: bool


@helper
def _row(x: Stack, head: int, row: int, p: Heads) -> Pointer:
    return x.start + locate(head, p.axes, x.number, p.operands) + row * x.row


@helper
def _first_query(turn: int, panels: int, width: int) -> int:
    """Where a head's `turn`th panel starts. They come from both ends in turn, which evens out causal work."""
    return (panels - 1 - turn // 2 if turn % 2 else turn // 2) * width


@helper
def _multiply(a: Matrix, b: Matrix, c: Matrix, shape: tuple, add: int, queue: Pointer, p: Heads) -> None:
    """c (+)= a @ b, for the (m, n, k) in `shape`. The rows of b and c are contiguous."""
    (m, n, k), plain = shape, PANEL_VECTORS * lanes(a.start)
    matrices = a.start, a.row, a.column, b.start, b.row, plain, c.start, c.row
    call(p.product, *matrices, m, n, k, null(c.start), add, queue)


@helper
def _panel(start: Pointer, p: Heads) -> Matrix:
    return Matrix(start, p.width, 1)


@helper
def _transposed(x: Matrix) -> Matrix:
    return Matrix(x.start, x.column, x.row)


@helper
def _matrix(x: Stack, head: int, row: int, p: Heads) -> Matrix:
    return Matrix(_row(x, head, row, p), x.row, x.column)


@helper
def _want_next(stacks: tuple, head: int, turn: tuple, queue: Pointer, p: Heads) -> None:
    """Queue a share of the operands of the head after this one. `turn` is as for `want_matrix`."""
    for number in range(p.operands if address_of(queue) and head + 1 < p.problems else 0):
        keep_rolled()
        x = stacks[number]
        prefetch.want_matrix(queue, _row(x, head + 1, 0, p), x.rows, x.row, x.columns, x.column, turn)


@helper
def _own_space(spaces: tuple, part: int) -> tuple:
    """A part's scratch space and its size, and its queue, emptied."""
    scratch, size, queue, words = spaces
    if address_of(queue):
        prefetch.clear(queue + part * words)
    return scratch + part * size, size, queue + part * words


@helper
def _list_hidden(mask: Stack, head: int, first: int, hidden: Pointer, p: Heads) -> None:
    """Fill a panel with -inf where the mask or causality hides a key from a query, and else with other numbers."""
    rows = _row(mask, head, first, p)
    for key in range(p.keys):
        for j in range(min(p.width, p.queries - first)):
            keep_rolled()
            term = rows[j * mask.row + key * mask.column] if address_of(mask.start) else 0
            hidden[key * p.width + j] = -np.inf if p.causal and key > first + j else term


@helper
def _weigh(q: Stack, k: Stack, mask: Stack, head: int, first: int, panels: Panels, p: Heads) -> tuple:
    """Fill the weights for the panel of queries from `first` on. Returns how many queries, and keys, it has."""
    n, masked = min(p.width, p.queries - first), address_of(mask.start) != 0
    keys, weights, spare = min(p.keys, first + n) if p.causal else p.keys, panels.weights, panels.spare
    call(p.copy, _row(q, head, first, p), q.column, q.row, spare, p.width, p.features, n)
    for at in range(0, p.features * p.width, lanes(spare)):
        keep_rolled()
        store(spare + at, load(spare + at) * p.scale)
    if masked:
        call(p.copy, _row(mask, head, first, p), mask.column, mask.row, weights, p.width, keys, n)
    shape = keys, n, p.features
    _multiply(_matrix(k, head, 0, p), _panel(spare, p), _panel(weights, p), shape, masked, panels.queue, p)
    if panels.carefully:
        _list_hidden(mask, head, first, panels.hidden, p)
        hide(_panel(weights, p), _panel(panels.hidden, p), keys, n, -np.inf)
    for j in range(0, n, lanes(weights)):
        column, count, top, total = weights + j, n - j, splat(weights, -np.inf), splat(weights, 0)
        # Later keys than these are hidden from every lane.
        seen = min(keys, first + j + lanes(weights)) if p.causal else keys
        for key in range(first + j + 1 if p.causal else keys, keys):
            keep_rolled()
            store(column + key * p.width, splat(weights, -np.inf if key < seen else 0), min(count, key - first - j))
        for key in range(seen):
            score = load(column + key * p.width, count)
            top = where(score > top, score, top)
        top = where(top == -np.inf, 0, top)
        for key in range(seen):
            keep_rolled()
            power = exp(load(column + key * p.width, count) - top)
            store(column + key * p.width, power, count)
            total += power
        factor = 1 / where(total == 0, 1, total)
        for key in range(seen):
            keep_rolled()
            store(column + key * p.width, load(column + key * p.width, count) * factor, count)
    return n, keys


@helper
def _mix(
    y: Matrix, weights: Matrix, hidden: Matrix, x: Matrix, shape: tuple, add: bool, carefully: bool, p: Heads
) -> None:
    """y (+)= weights @ x, for the (m, n, k) in `shape`."""
    if not carefully:
        _multiply(weights, x, y, shape, add, null(p.axes), p)
    else:
        clear(y, 0 if add else shape[0], shape[1])
        add_visible(y, weights, hidden, x, shape)


@helper
def _for_queries(
    x: Stack, weights: Pointer, y: Stack, head: int, first: int, shape: tuple, panels: Panels, p: Heads
) -> bool:
    """The rows of y from `first` on = weights.T @ x. `shape` counts the queries, the columns of x and the keys.

    Returns whether that is sure to hold nothing from hidden pairs.
    """
    rows, pairs, hidden = _matrix(y, head, first, p), _panel(weights, p), _panel(panels.hidden, p)
    _mix(rows, _transposed(pairs), _transposed(hidden), _matrix(x, head, 0, p), shape, False, panels.carefully, p)
    if panels.carefully or not p.hides:
        return True
    # A NaN in the weights fills a row of y, and one in x a column.
    total = 0.0
    for i in range(shape[0]):
        keep_rolled()
        total += rows.start[i * y.row]
    return abs(total) < np.inf and is_finite(rows.start, shape[1])


@helper
def _for_keys(
    weights: Pointer, x: Stack, y: Stack, head: int, first: int, shape: tuple, panels: Panels, p: Heads
) -> None:
    """y += weights @ the rows of x from `first` on. `shape` counts the keys, the columns of x and the queries."""
    pairs, hidden = _panel(weights, p), _panel(panels.hidden, p)
    _mix(_matrix(y, head, 0, p), pairs, hidden, _matrix(x, head, first, p), shape, True, panels.carefully, p)


@kernel
def attend(part: int, parts: int, stacks: tuple, spaces: tuple, p: Heads) -> None:
    """y = softmax(scale q kᵀ + mask) v."""
    weights, size, queue = _own_space(spaces, part)
    (q, k, v, mask, y), count = stacks, (p.queries + p.width - 1) // p.width
    spare, hidden = weights + p.keys * p.width, weights + (size - p.keys * p.width)
    start, stop = share(p.problems * count, part, parts)
    for piece in range(start, stop):
        head, first = piece // count, _first_query(piece % count, count, p.width)
        _want_next(stacks, head, (piece % count, piece % count + 1, count), queue, p)
        for attempt in range(2):
            panels = Panels(weights, hidden, spare, queue, attempt > 0)
            n, keys = _weigh(q, k, mask, head, first, panels, p)
            if _for_queries(v, weights, y, head, first, (n, p.outputs, keys), panels, p):
                break


@helper
def _differentiate_head(stacks: tuple, head: int, slopes: Pointer, panels: Panels, p: Heads) -> bool:
    """The gradients of one split of a head. It stops, and returns False, where `_for_queries` does."""
    (q, k, v, mask, g, dq, dk, dv), weights, spare = stacks, panels.weights, panels.spare
    spare[0], turns = 0, (p.queries + p.width - 1) // p.width
    call(p.copy, spare, 0, 0, _row(dk, head, 0, p), dk.row, p.keys, p.features)
    call(p.copy, spare, 0, 0, _row(dv, head, 0, p), dv.row, p.keys, p.outputs)
    start, stop = share(turns, head % p.splits, p.splits)
    for turn in range(start, stop):
        first = _first_query(turn, turns, p.width)
        _want_next(stacks, head, (2 * (turn - start), 2 * (turn - start) + 1, 2 * (stop - start)), panels.queue, p)
        n, keys = _weigh(q, k, mask, head, first, panels, p)
        call(p.copy, _row(g, head, first, p), g.column, g.row, spare, p.width, p.outputs, n)
        _want_next(stacks, head, (2 * (turn - start) + 1, 2 * (turn - start) + 2, 2 * (stop - start)), panels.queue, p)
        shape = keys, n, p.outputs
        _multiply(_matrix(v, head, 0, p), _panel(spare, p), _panel(slopes, p), shape, False, panels.queue, p)
        if panels.carefully:
            hide(_panel(slopes, p), _panel(panels.hidden, p), keys, n, 0.0)
        for j in range(0, n, lanes(weights)):
            count, mean = n - j, splat(weights, 0)
            for at in range(j, keys * p.width, p.width):
                keep_rolled()
                mean += load(weights + at, count) * load(slopes + at, count)
            for at in range(j, keys * p.width, p.width):
                keep_rolled()
                store(slopes + at, (load(slopes + at, count) - mean) * load(weights + at, count) * p.scale, count)
        if not _for_queries(k, slopes, dq, head, first, (n, p.features, keys), panels, p):
            return False
        _for_keys(slopes, q, dk, head, first, (keys, p.features, n), panels, p)
        _for_keys(weights, g, dv, head, first, (keys, p.outputs, n), panels, p)
    return True


@kernel
def differentiate(part: int, parts: int, stacks: tuple, spaces: tuple, p: Heads) -> None:
    """The gradients of `attend`."""
    weights, size, queue = _own_space(spaces, part)
    slopes, spare = weights + p.keys * p.width, weights + 2 * p.keys * p.width
    hidden = weights + (size - p.keys * p.width)
    start, stop = share(p.problems, part, parts)
    for head in range(start, stop):
        for attempt in range(2):
            if _differentiate_head(stacks, head, slopes, Panels(weights, hidden, spare, queue, attempt > 0), p):
                break


def _output(plan: Plan, like: Buffer, columns: int) -> Buffer:
    """Contiguous rows, in the order of `like`'s, so that joining the heads again copies nothing."""
    last = like.ndim - 1
    return plan.output((*like.shape[:-1], columns), like.dtype, (*(axis for axis in like.order if axis != last), last))


def _divide(plan: Plan, q: Buffer, v: Buffer, causal: bool) -> tuple[int, int, int]:
    """The number of parts, the width of a panel of queries, and into how many splits a head's panels are dealt."""
    (*stack, queries, features), (keys, outputs) = q.shape, v.shape[-2:]
    heads, width, step = max(math.prod(stack), 1), panel_width(q.dtype), lanes_of(q.dtype)
    parts = plan.parts(heads * max(queries, step) * keys * (features + outputs), tuning.PRODUCTS_PER_PART)
    # Narrower panels are a little slower, but give each part a short and a long one of a causal head.
    # They also leave out more of the hidden pairs of a short head.
    is_short = causal and queries <= tuning.SHORT_HEAD_QUERIES
    if is_short or (heads < parts and heads * -(-queries // width) < 2 * parts):
        width = 2 * step
    panels = max(-(-queries // width), 1)

    def cost(splits: int) -> float:
        # In queries of the slowest part.
        return -(-heads * splits // parts) * (-(-panels // splits) * width + (splits > 1) * tuning.SPLIT_HEAD_QUERIES)

    # Each split needs memory for its gradients, so a part gets only a few.
    most_splits = min(parts, panels, -(-2 * parts // heads))
    return min(parts, heads * panels), width, min(range(1, most_splits + 1), key=cost)


def _launch(plan: Plan, body: object, operands: list, division: tuple, scale: float, causal: bool) -> None:
    """`operands` begin with q, k, v and the mask, and `division` is as `_divide` gives it."""
    (q, _, v, mask), (parts, width, splits) = operands[:4], division
    *stack, queries, features = q.shape
    (keys, outputs), count, dtype = v.shape[-2:], math.prod(stack), q.dtype
    operands[3] = (mask or Buffer.absent(dtype)).broadcast((*stack, queries, keys))
    tables = 1 if body is attend else 2
    hides = causal or mask is not None
    size = ((tables + hides) * keys + max(features, outputs)) * width
    routines = product_routine(dtype), copy_routine(dtype)
    axes = axes_table(plan, operands, range(len(stack)))
    sizes = count, queries, keys, features, outputs
    heads = Heads(*sizes, float(scale), causal, hides, width, splits, *routines, axes, len(operands))
    # The mask is not prefetched: heads mostly share it.
    extents = [(0, 0) if x is operands[3] else x.shape[-2:] for x in operands]
    stacks = tuple(Stack._make((x, i, *x.strides[-2:], *extents[i])) for i, x in enumerate(operands))
    # Short heads have too little arithmetic to hide the wait for operands that other threads have made.
    queue, length = (Buffer.absent(np.dtype(np.int64)), 0), greatest(queries, keys, features, outputs)
    if (length <= tuning.SHORT_HEAD_QUERIES) * (splits == 1) * (q.nbytes >= tuning.FETCHED_HEADS_BYTES):
        queue = prefetch.queues(plan, parts, len(operands) * tuning.SHORT_HEAD_QUERIES)
    plan.launch(body, parts, stacks, (plan.scratch((parts, size), dtype), size, *queue), heads)


def _masked_score(score: Any, scale: Any, term: Any) -> Any:
    return score.apply("where", np.where, (term == -np.inf, term, score * scale + term))


_MASKED_SCORE = Formula(_masked_score, 3)


def _add_stored(plan: Plan, y: Buffer, q: Buffer, k: Buffer, v: Buffer, mask: Buffer | None, scale: float) -> None:
    """Add to a plan `attention` without causality, as two products and a softmax."""
    scores, factor = plan.scratch((*q.shape[:-1], k.shape[-2]), q.dtype), plan.table(scale, q.dtype)
    add_product(plan, scores, q, k.transposed())
    # In C order, the mask fits a loop however many axes it has.
    terms = [dense(plan, mask.broadcast(scores.shape))] if mask else []
    add_formula(plan, _MASKED_SCORE if mask else MULTIPLY, q.dtype, [scores, factor, *terms], [scores])
    weights = add_softmax(plan, scores, scores.ndim - 1, False, plan.scratch)
    if mask:
        add_masked_product(plan, y, weights, v, mask, hides_results=False)
    else:
        add_product(plan, y, weights, v)


@planner
def attention(
    plan: Plan, q: Buffer, k: Buffer, v: Buffer, mask: Buffer | None, *, scale: float, causal: bool
) -> Buffer:
    """softmax(scale q kᵀ + mask) v, for (..., L, E), (..., S, E) and (..., S, F), alike in leading axes and not empty.

    The mask broadcasts to (..., L, S). If `causal`, query i sees keys 0 to i. A query that sees no key gives 0.
    Where the mask is -inf or the key comes later, nothing passes between the two, not even a NaN.
    """
    y = _output(plan, q, v.shape[-1])
    if q.shape[-2] <= tuning.FEW_QUERIES and not causal and y.size:
        _add_stored(plan, y, q, k, v, mask, scale)
    else:
        _launch(plan, attend, [q, k, rows_adjacent(plan, v), mask, y], _divide(plan, q, v, causal), scale, causal)
    return y


@planner
def attention_backward(
    plan: Plan, g: Buffer, q: Buffer, k: Buffer, v: Buffer, mask: Buffer | None, *, scale: float, causal: bool
) -> tuple:
    """The gradients of `attention` for q, k and v."""
    dq, dk, dv = (_output(plan, x, x.shape[-1]) for x in (q, k, v))
    g, q, k = (rows_adjacent(plan, x) for x in (g, q, k))
    parts, width, splits = _divide(plan, q, v, causal)
    stack = q.shape[:-2]

    def repeated(x: Buffer) -> Buffer:
        return x.view((*stack, splits, *x.shape[-2:]), (*x.strides[:-2], 0, *x.strides[-2:]))

    mask = mask and repeated(mask.broadcast((*q.shape[:-1], k.shape[-2])))
    sums = [repeated(x) if splits == 1 else plan.scratch(repeated(x).shape, x.dtype) for x in (dk, dv)]
    operands = [*map(repeated, (q, k, v)), mask, repeated(g), repeated(dq), *sums]
    parts = min(parts, max(math.prod(stack), 1) * splits)
    _launch(plan, differentiate, operands, (parts, width, splits), scale, causal)
    if splits > 1:
        for total, terms in zip((dk, dv), sums, strict=True):
            add_sum(plan, repeated(total).narrow(len(stack), 0, 1), terms)
    return dq, dk, dv
