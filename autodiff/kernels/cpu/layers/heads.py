"""The kernels of attention, which take one panel of queries at a time, so that the weights never leave the cache.

A panel's scores lie transposed, as (keys, queries): each lane serves one query, and softmax combines no lanes. The
backward pass computes the weights again, so memory grows with the length and not with its square.

A weight of 0 does not hide a NaN. So where a result is not finite, its panel or head is done again `carefully`, with
products that skip the hidden pairs.

Operands in bfloat16 are packed in pairs for each product. Scores, softmax and all sums stay in float32.
"""

from typing import NamedTuple

import numpy as np

from autodiff.kernels.cpu.gemm.masking import Matrix, add_visible, clear, hide, is_finite
from autodiff.kernels.cpu.gemm.tile import PANEL_VECTORS
from autodiff.kernels.cpu.loops.copying import locate
from autodiff.kernels.cpu.runtime import helper, kernel, prefetch, share
from autodiff.kernels.cpu.simd import (
    Pointer,
    address_of,
    call,
    exp,
    keep_rolled,
    lanes,
    load,
    null,
    splat,
    store,
    where,
)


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


class Pairing(NamedTuple):
    """The routines that bfloat16 needs, and where in a part's scratch space the two operands of a product are packed.

    Three pack pairs: of an operand's rows, of a panel's rows, and of a panel's columns. Two copy, to float32 and back.
    The last is the tile that rounds its results.
    """

    pair_rows: int
    pair_keys: int
    pair_queries: int
    widen: int
    round: int
    rounding_product: int
    left: int
    right: int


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
    pairing: Pairing | None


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
def _multiply(product: int, a: Matrix, b: Matrix, c: Matrix, shape: tuple, add: int, queue: Pointer) -> None:
    """c (+)= a @ b, for the (m, n, k) in `shape`. The rows of b and c are contiguous."""
    (m, n, k), plain = shape, PANEL_VECTORS * lanes(a.start)
    matrices = a.start, a.row, a.column, b.start, b.row, plain, c.start, c.row
    call(product, *matrices, m, n, k, null(c.start), add, queue)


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
    for number in range(len(stacks) if address_of(queue) and head + 1 < p.problems else 0):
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
def _compare(x: Matrix, y: Matrix, target: Pointer, shape: tuple, panels: Panels, p: Heads, pairing: Pairing) -> None:
    """Fill a panel with x @ y.T. `shape` counts the keys, the queries and the features."""
    (keys, n, k), right = shape, _panel(panels.spare, p)
    if pairing is None:
        call(p.copy, y.start, y.column, y.row, panels.spare, p.width, k, n)
        _multiply(p.product, x, right, _panel(target, p), shape, False, panels.queue)
    else:
        call(pairing.pair_rows, y.start, y.column, y.row, panels.spare, p.width, k, n)
        pairs = Matrix(x.start, x.row // 2, 1)
        _multiply(p.product, pairs, right, _panel(target, p), (keys, n, k // 2), False, panels.queue)


@helper
def _score(q: Matrix, k: Matrix, mask: Matrix, shape: tuple, panels: Panels, p: Heads, pairing: Pairing) -> None:
    """Fill the panel of weights with scale k qᵀ + maskᵀ. `shape` is as for `_compare`."""
    (keys, n, features), weights, spare, masked = shape, panels.weights, panels.spare, address_of(mask.start) != 0
    if pairing is None:
        call(p.copy, q.start, q.column, q.row, spare, p.width, features, n)
        for at in range(0, features * p.width, lanes(spare)):
            keep_rolled()
            store(spare + at, load(spare + at) * p.scale)
        if masked:
            call(p.copy, mask.start, mask.column, mask.row, weights, p.width, keys, n)
        _multiply(p.product, k, _panel(spare, p), _panel(weights, p), shape, masked, panels.queue)
    else:
        # Scaled beforehand, the queries would be rounded again.
        _compare(k, q, weights, shape, panels, p, pairing)
        if masked:
            call(pairing.widen, mask.start, mask.column, mask.row, panels.hidden, p.width, keys, n)
        for at in range(0, keys * p.width, lanes(weights)):
            scores = load(weights + at) * p.scale
            store(weights + at, scores + load(panels.hidden + at) if masked else scores)


@helper
def _weigh(q: Stack, k: Stack, mask: Stack, head: int, first: int, panels: Panels, p: Heads) -> tuple:
    """Fill the weights for the panel of queries from `first` on. Returns how many queries, and keys, it has."""
    n, weights = min(p.width, p.queries - first), panels.weights
    keys = min(p.keys, first + n) if p.causal else p.keys
    operands = _matrix(q, head, first, p), _matrix(k, head, 0, p), _matrix(mask, head, first, p)
    _score(operands[0], operands[1], operands[2], (keys, n, p.features), panels, p, p.pairing)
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
    y: Matrix, weights: Matrix, x: Matrix, shape: tuple, add: bool, panels: Panels, p: Heads, pairing: Pairing
) -> None:
    """y (+)= weights @ x, for the (m, n, k) in `shape`. `weights` is a panel if it adds, or else its transpose."""
    (m, n, k), no_queue = shape, null(panels.queue)
    if panels.carefully:
        clear(y, 0 if add else m, n)
        add_visible(y, weights, Matrix(panels.hidden, weights.row, weights.column), x, shape)
    elif pairing is None:
        _multiply(p.product, weights, x, y, shape, add, no_queue)
    else:
        left, step = panels.weights + pairing.left, lanes(weights.start)
        right, halved = Matrix(panels.weights + pairing.right, (n + step - 1) // step * step, 1), (m, n, (k + 1) // 2)
        call(pairing.pair_rows, x.start, x.row, 1, right.start, right.row, k, n)
        if add:
            call(pairing.pair_queries, weights.start, p.width, 1, left, p.width // 2, m, k)
            _multiply(p.product, Matrix(left, p.width // 2, 1), right, y, halved, True, no_queue)
        else:
            call(pairing.pair_keys, weights.start, p.width, 1, left, p.width, k, m)
            _multiply(pairing.rounding_product, _transposed(_panel(left, p)), right, y, halved, False, no_queue)


@helper
def _for_queries(
    x: Stack, weights: Pointer, y: Stack, head: int, first: int, shape: tuple, panels: Panels, p: Heads
) -> bool:
    """The rows of y from `first` on = weights.T @ x. `shape` counts the queries, the columns of x and the keys.

    Returns whether that is sure to hold nothing from hidden pairs.
    """
    rows = _matrix(y, head, first, p)
    _mix(rows, _transposed(_panel(weights, p)), _matrix(x, head, 0, p), shape, False, panels, p, p.pairing)
    if panels.carefully or not p.hides:
        return True
    # A NaN in the weights fills a row of y, and one in x a column.
    total = 0.0
    for i in range(shape[0]):
        keep_rolled()
        total += rows.start[i * y.row]
    return abs(total) < np.inf and is_finite(rows.start, shape[1])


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
def _differentiate_head(stacks: tuple, sums: tuple, head: int, slopes: Pointer, panels: Panels, p: Heads) -> bool:
    """Fill dq, and the `sums` for dk and dv, for one split of a head.

    It stops, and returns False, where `_for_queries` does.
    """
    (q, k, v, mask, g, dq, _, _), (dk, dv), weights, spare = stacks, sums, panels.weights, panels.spare
    spare[0], turns = 0, (p.queries + p.width - 1) // p.width
    call(p.copy, spare, 0, 0, dk.start, dk.row, p.keys, p.features)
    call(p.copy, spare, 0, 0, dv.start, dv.row, p.keys, p.outputs)
    start, stop = share(turns, head % p.splits, p.splits)
    for turn in range(start, stop):
        first = _first_query(turn, turns, p.width)
        _want_next(stacks, head, (2 * (turn - start), 2 * (turn - start) + 1, 2 * (stop - start)), panels.queue, p)
        n, keys = _weigh(q, k, mask, head, first, panels, p)
        _want_next(stacks, head, (2 * (turn - start) + 1, 2 * (turn - start) + 2, 2 * (stop - start)), panels.queue, p)
        own_q, own_g = _matrix(q, head, first, p), _matrix(g, head, first, p)
        _compare(_matrix(v, head, 0, p), own_g, slopes, (keys, n, p.outputs), panels, p, p.pairing)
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
        _mix(dk, _panel(slopes, p), own_q, (keys, p.features, n), True, panels, p, p.pairing)
        _mix(dv, _panel(weights, p), own_g, (keys, p.outputs, n), True, panels, p, p.pairing)
    return True


@helper
def _round(y: Stack, sums: Matrix, head: int, p: Heads, pairing: Pairing) -> None:
    """Move a head's sums to a y in bfloat16, unless those of other splits are still to join them."""
    if pairing is not None and p.splits == 1:
        call(pairing.round, sums.start, sums.row, 1, _row(y, head, 0, p), y.row, y.rows, y.columns)


@kernel
def differentiate(part: int, parts: int, stacks: tuple, spaces: tuple, p: Heads, sums: tuple, gaps: tuple) -> None:
    """The gradients of `attend`.

    Those for k and v are added up in the two stacks `sums`. Where each part has its own, they lie `gaps` apart.
    """
    weights, size, queue = _own_space(spaces, part)
    slopes, spare = weights + p.keys * p.width, weights + 2 * p.keys * p.width
    hidden = weights + (size - p.keys * p.width)
    start, stop = share(p.problems, part, parts)
    for head in range(start, stop):
        dk = Matrix(_row(sums[0], head, 0, p) + part * gaps[0], sums[0].row, 1)
        dv = Matrix(_row(sums[1], head, 0, p) + part * gaps[1], sums[1].row, 1)
        for attempt in range(2):
            panels = Panels(weights, hidden, spare, queue, attempt > 0)
            if _differentiate_head(stacks, (dk, dv), head, slopes, panels, p):
                break
        _round(stacks[6], dk, head, p, p.pairing)
        _round(stacks[7], dv, head, p, p.pairing)
