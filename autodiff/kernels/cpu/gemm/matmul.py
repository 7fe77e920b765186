"""Matrix products and dense layers, on the matrix tile."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from autodiff.kernels import tuning
from autodiff.kernels.cpu import blocking
from autodiff.kernels.cpu.gemm import dots
from autodiff.kernels.cpu.gemm.epilogue import Epilogue, epilogue_arguments, finish, prepared
from autodiff.kernels.cpu.gemm.tile import PANEL_VECTORS, TILE_ROWS, panel_width, product_routine
from autodiff.kernels.cpu.loops.copying import add_copy, axes_table, copy_routine, dense, locate
from autodiff.kernels.cpu.loops.reductions import add_sum
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, planner, share
from autodiff.kernels.cpu.runtime.prefetch import clear, queues, want_matrix
from autodiff.kernels.cpu.simd import lanes, lanes_of
from autodiff.kernels.cpu.simd.pointers import Pointer, address_of, call, null
from autodiff.kernels.formula import Activation
from autodiff.kernels.sizes import cheapest, greatest, least
from autodiff.kernels.strided import broadcast_shapes


class Right(NamedTuple):
    """B, whose panels of columns lie `panel` apart. The tile reads it where it lies, unless it `needs_packing`."""

    start: Pointer
    depth: int
    column: int
    panel: int
    needs_packing: bool


class Product(NamedTuple):
    """A stack of (m, k) @ (k, n) products, cut into strips that are `strip` vectors wide.

    `fetches` says which of A, B, C and the epilogue's skip to prefetch.
    """

    matrices: int
    m: int
    n: int
    k: int
    a_row: int
    a_depth: int
    c_row: int
    strip: int
    row_block: int
    depth_block: int
    column_block: int
    pack_a: bool
    add: bool
    fetches: tuple


class Block(NamedTuple):
    """Where a block starts in A, B and C, its first column and depth, and its size.

    Blocks of one strip, column and depth share their B. `above` and `below` count the rows of the others.
    """

    a: int
    b: int
    c: int
    j: int
    d: int
    m: int
    n: int
    k: int
    above: int
    below: int


@helper
def _multiply_block(block: Block, ahead: Block, routines: tuple, operands: tuple, scratch: tuple, p: Product) -> None:
    """Multiply one block, and meanwhile prefetch the one `ahead`.

    Where B lies in panels, or is to be packed, each panel is prefetched during the product with the one before it.
    """
    (product, copy), (a, b, c, bias, epilogue), (packed_a, packed_b, queue) = routines, operands, scratch
    width, m, k = PANEL_VECTORS * lanes(a), block.m, block.k
    rows, a_row, a_depth = a + block.a, p.a_row, p.a_depth
    if p.pack_a:
        call(copy, rows, a_row, a_depth, packed_a, p.depth_block + lanes(a), m, k)
        rows, a_row, a_depth = packed_a, p.depth_block + lanes(a), 1
    step = width if b.needs_packing or b.panel != width else p.column_block
    turns = (block.n + step - 1) // step
    for turn in range(turns):
        j, n = turn * step, min(step, block.n - turn * step)
        columns, b_depth = b.start + (block.b + turn * b.panel), b.depth
        later, done = (block, turn + 1) if turn + 1 < turns else (ahead, 0)
        if p.fetches[0]:
            want_matrix(queue, a + ahead.a, ahead.m, p.a_row, ahead.k, p.a_depth, (turn, turn + 1, turns))
        if p.fetches[1] and not later.above:
            source = b.start + (later.b + done * b.panel)
            want_matrix(queue, source, later.k, b.depth, min(step, later.n - done * step), b.column, (0, 1, 1))
        if p.fetches[2]:
            want_matrix(queue, c + ahead.c, ahead.m, p.c_row, ahead.n, 1, (turn, turn + 1, turns))
        if p.fetches[3] and block.d + k == p.k:
            want_matrix(queue, epilogue[3] + (block.c + j), m, p.c_row, n, 1, (0, 1, 1))
        if b.needs_packing:
            # A panel that no other block reads makes way for the next, and so stays in the cache.
            panel = packed_b + (j * k if block.above or block.below else 0)
            if not block.above:
                call(copy, columns, b.depth, b.column, panel, width, k, n)
            columns, b_depth = panel, width
        start = bias + (block.j + j) if block.d == 0 and address_of(bias) else null(bias)
        matrices = rows, a_row, a_depth, columns, b_depth, width, c + (block.c + j), p.c_row
        call(product, *matrices, m, n, k, start, p.add | (block.d > 0), queue)
        # Panel by panel: along whole rows, the processor would prefetch lines that the next part is writing.
        if block.d + k == p.k:
            finish(epilogue, c, block.c + j, block.j + j, null(queue), p.c_row, m, n)


@kernel
def multiply(part: int, parts: int, routines: tuple, operands: tuple, spaces: tuple, axes: Pointer, p: Product) -> None:
    """Blocks of B, packed, meet blocks of A while both are in the L2 cache.

    Each part takes an equal area of the result: down one strip, and on into the next. A block waits until the next
    one is known, which it then prefetches.
    """
    b, step, (space, size, a_start, queue, words) = operands[1], lanes(operands[0]), spaces
    scratch, width = (space + (part * size + a_start), space + part * size, queue + part * words), PANEL_VECTORS * step
    if address_of(queue):
        clear(scratch[2])
    waiting = nothing = Block(0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
    # Areas count cells, which are one tile high and one vector wide.
    height, vectors = (p.m + TILE_ROWS - 1) // TILE_ROWS, (p.n + step - 1) // step
    reached, stop = share(p.matrices * vectors * height, part, parts)
    while reached < stop:
        matrix = reached // (vectors * height)
        in_a, in_b, in_c = locate(matrix, axes, 0, 3), locate(matrix, axes, 1, 3), locate(matrix, axes, 2, 3)
        left = (reached - matrix * vectors * height) // (p.strip * height) * p.strip
        origin, strip = (matrix * vectors + left) * height, min(p.strip, vectors - left)
        top, reached = (reached - origin) // strip * TILE_ROWS, min(stop, origin + strip * height)
        bottom, right = min((reached - origin) // strip * TILE_ROWS, p.m), min((left + strip) * step, p.n)
        for j in range(left * step, right, p.column_block):
            n, columns = min(p.column_block, right - j), in_b + j // width * b.panel + j % width * b.column
            for d in range(0, max(p.k, 1), p.depth_block):
                for i in range(top, bottom, p.row_block):
                    m, k = min(p.row_block, bottom - i), min(p.depth_block, p.k - d)
                    starts = in_a + i * p.a_row + d * p.a_depth, columns + d * b.depth, in_c + i * p.c_row + j
                    block = Block(starts[0], starts[1], starts[2], j, d, m, n, k, i - top, bottom - i - m)
                    _multiply_block(waiting, block, routines, operands, scratch, p)
                    waiting = block
    _multiply_block(waiting, nothing, routines, operands, scratch, p)


def packed_panels(plan: Plan, matrices: Buffer, width: int, depth_axes: int = 1) -> Buffer:
    """A copy of (..., *depth, n) as the panels (..., panels, *depth, width) that the tile reads, for parts to share."""
    at, n = matrices.ndim - 1 - depth_axes, matrices.shape[-1]
    stack, depth = matrices.shape[:at], matrices.shape[at:-1]
    strides = *matrices.strides[:at], width * matrices.strides[-1], *matrices.strides[at:]
    packed = plan.scratch((*stack, -(-n // width), *depth, width), matrices.dtype)
    for first, panels, columns in ((0, n // width, width), (n // width, 1, n % width)):
        shape = (*stack, panels, *depth, columns)
        source = matrices.view(shape, strides, first * strides[at])
        add_copy(plan, packed.view(shape, packed.strides, first * packed.strides[at]), source, tuning.PACKING_WORK)
    return packed


def slowness(vectors: int) -> float:
    """The time of a multiply-add in a strip of so many vectors, where that in whole panels is 1."""
    if vectors == 1:
        return tuning.ONE_VECTOR_COST
    return 1 + tuning.NARROW_TILE_COST / vectors * (vectors % PANEL_VECTORS > 0)


def _best_strip(matrices: int, height: int, vectors: int, parts: int, step: int) -> int:
    """The width of a strip, for matrices of `height` tiles by so many vectors of `step` columns."""
    area = matrices * height * vectors / parts

    def cost(strip: int) -> float:
        # Of the slowest part: its products, its packing of B, and its passes over A.
        strips, tiles = matrices * -(-vectors // strip), math.ceil(area / strip)
        crossed = -(-tiles // height) + (vectors % strip + least(parts % strips, strips % parts) > 0)
        rows, columns = tiles * TILE_ROWS, strip * step
        return rows * columns * slowness(strip) + tuning.PACKING_COST * crossed * columns + tuning.PASSING_COST * rows

    widths = [-(-vectors // (count * unit)) * unit for count in range(2, parts + 1) for unit in (1, PANEL_VECTORS)]
    narrower = [strip for strip, _ in itertools.groupby(sorted(widths)) if strip < vectors]
    return cheapest([vectors, *narrower], cost) if narrower else vectors


def _depth_splits(parts: int, c: Buffer, k: int) -> int:
    """Into how many ranges to cut the depth, where a small result would leave each part a sliver of deep operands."""
    is_sliver = (c.size < parts * tuning.SLIVER_ELEMENTS) + (k >= parts * tuning.SLIVER_DEPTH) > 0
    most = is_sliver * least(parts * tuning.SPLIT_ELEMENTS // c.size, k // tuning.SPLIT_DEPTH)
    splits = greatest(1, *(count * (count <= most) for count in range(1, parts + 1) if parts % count == 0))
    return splits if splits > 1 and c.is_dense() else 1


@contextlib.contextmanager
def summed(plan: Plan, total: Buffer, portions: int) -> Iterator[Buffer]:
    """Space for one dense `total` per portion. Leaving the block adds their sum to the plan."""
    if portions == 1:
        yield total
    else:
        terms = plan.scratch((portions, total.size), total.dtype)
        yield terms
        add_product(plan, total.view((1, total.size)), plan.table([[1] * portions], total.dtype), terms)


def _add_split_product(plan: Plan, c: Buffer, a: Buffer, b: Buffer, splits: int, b_panel: int) -> None:
    """c = a @ b for broadcast operands, as a sum over equal ranges of the depth, and then what is left of it."""
    depth, left = a.shape[-1] // splits, a.shape[-1] % splits
    rows = a.view((splits, *a.shape[:-1], depth), (depth * a.strides[-1], *a.strides))
    columns = b.view((splits, *b.shape[:-2], depth, b.shape[-1]), (depth * b.strides[-2], *b.strides))
    with summed(plan, c, splits) as terms:
        add_product(plan, terms.view((splits, *c.shape)), rows, columns, b_panel=b_panel)
    if left:
        rest = a.narrow(a.ndim - 1, splits * depth, left), b.narrow(b.ndim - 2, splits * depth, left)
        add_product(plan, c, *rest, add=True, b_panel=b_panel)


def _fetches(c: Buffer, a: Buffer, b: Buffer, pack_a: bool, by_panels: bool, skip: Buffer | None) -> tuple[int, ...]:
    """Whether to prefetch A, B, C and a skip: if it may be far away, and too little arithmetic would hide the wait.

    The processor foresees the writes to one tall C by itself. Truth values are multiplied and added, so that one trace
    of the planner serves all the cases.
    """
    (m, k), n, few, far = a.shape[-2:], c.shape[-1], tuning.FETCHED_USES, blocking.READ_AHEAD_BYTES // 2
    return (
        (a.nbytes >= far) * (pack_a + (n <= few)),
        (b.nbytes >= tuning.FETCHED_WEIGHT_BYTES) * (by_panels + (m <= few)),
        (c.nbytes >= far) * (2 * k <= few) * (c.size > m * n),
        (c.nbytes >= far) * (skip is not None),
    )


def add_product(
    plan: Plan,
    c: Buffer,
    a: Buffer,
    b: Buffer,
    bias: Buffer | None = None,
    add: bool = False,
    epilogue: Epilogue | None = None,
    b_panel: int = 0,
) -> None:
    """Add to a plan c (+)= a @ b + bias, for (..., m, k), (..., k, n) and (n,). The rows of c are contiguous.

    Unless `b_panel` is 0, b is packed: its panels lie that far apart, and its strides hold within each.
    """
    if not c.size:
        return
    *stack, m, n = c.shape
    k, dtype, width, matrices = a.shape[-1], c.dtype, panel_width(c.dtype), math.prod(stack)
    a, b = a.broadcast((*stack, m, k)), b.broadcast((*stack, k, n))
    is_plain = bias is None and not add
    if dots.suits(a, b):
        dots.add_dots(plan, c, a, b, bias, add, epilogue)
        return
    bias = dense(plan, bias) if bias else Buffer.absent(dtype)
    parts = plan.parts(matrices * greatest(m, TILE_ROWS) * greatest(n, lanes_of(dtype)) * k, tuning.PRODUCTS_PER_PART)
    if is_plain and (splits := _depth_splits(parts, c, k)) > 1:
        _add_split_product(plan, c, a, b, splits, b_panel)
        if epilogue:
            epilogue.add_pass(plan, c)
        return
    height, step = -(-m // TILE_ROWS), lanes_of(dtype)
    strip = _best_strip(matrices, height, -(-n // step), parts, step)
    strips = -(-n // (strip * step))
    distinct = b.view([*(size if b.strides[axis] else 1 for axis, size in enumerate(stack)), k, n], b.strides)
    # Parts that lie in the same strip would each pack the same columns of B.
    is_shared = (
        parts >= tuning.LEAST_SHARERS * strips * math.prod(distinct.shape[:-2])
        and tuning.PACKING_COST * k * strip * step >= 2 * tuning.BARRIER_COST
        and distinct.nbytes <= parts * tuning.SHARED_BYTES_PER_PART
    )
    # The rows that one packing of B serves.
    rows = m if is_shared else least(m, matrices * m * strips // parts)
    pack_b = (b.strides[-1] != 1) * (n > 1) + (rows >= tuning.PACKING_ROWS) * (b.strides[-2] > 2 * width) > 0
    if is_shared and pack_b:
        panels = packed_panels(plan, distinct, width)
        b = panels.view((*panels.shape[:-3], 1, 1), (*panels.strides[:-3], 0, 0)).broadcast(b.shape)
        b_panel, pack_b = width * k, False
    b_steps = b.strides[-2], b.strides[-1], width * b.strides[-1]
    if b_panel:
        strip, b_steps = -(-strip // PANEL_VECTORS) * PANEL_VECTORS, (width, 1, b_panel)
    depth_block = -(-k // -(-k // blocking.DEPTH_BLOCK) // 16) * 16 if k else 16
    column_block = least(-(-strip // PANEL_VECTORS), blocking.COLUMN_BLOCK // width) * width
    pack_a = least(abs(a.strides[-1]), column_block) > 2 * width
    fetches = _fetches(c, a, distinct, pack_a, pack_b + b_panel > 0, epilogue.skip if epilogue else None)
    if (m <= tuning.DOT_LINES) * (n > blocking.COLUMN_BLOCK) and not pack_a and not pack_b:
        # The processor foresees these few long rows by itself.
        depth_block, column_block, fetches = tuning.STREAMED_DEPTH, -(-n // width) * width, (0, 0, 0, 0)
    queue = queues(plan, parts, 2 * depth_block + 3 * blocking.ROW_BLOCK + width, are_needed=sum(fetches) > 0)
    a_start = pack_b * depth_block * column_block
    size = a_start + pack_a * blocking.ROW_BLOCK * (depth_block + step)
    spaces = plan.scratch((parts * size,), dtype), size, a_start, *queue
    blocks = strip, blocking.ROW_BLOCK, depth_block, column_block
    product = Product(matrices, m, n, k, a.strides[-2], a.strides[-1], c.strides[-2], *blocks, pack_a, add, fetches)
    operands = a, Right(b, *b_steps, pack_b), c, bias, epilogue_arguments(epilogue, dtype)
    routines, axes = (product_routine(dtype), copy_routine(dtype)), axes_table(plan, (a, b, c), range(len(stack)))
    plan.launch(multiply, parts, routines, operands, spaces, axes, product)


@planner
def matmul(plan: Plan, a: Buffer, b: Buffer) -> Buffer:
    """(..., m, k) @ (..., k, n), with the leading axes broadcast."""
    c = plan.output((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)
    if c.shape[-1] == 1 and a.strides[-2] == 1:
        add_product(plan, c.transposed(), b.transposed(), a.transposed())
    else:
        add_product(plan, c, a, b)
    return c


def _as_rows(plan: Plan, x: Buffer) -> Buffer:
    """(..., n) as a matrix."""
    return x if x.ndim == 2 else dense(plan, x).view((math.prod(x.shape[:-1]), x.shape[-1]))


@planner
def in_panels(plan: Plan, weight: Buffer) -> Buffer | None:
    """(n, *depth) as (panels, width, *depth), with the width fastest. None unless that gives each thread a panel."""
    (n, *depth), width = weight.shape, panel_width(weight.dtype)
    if n % width or n < width * plan.threads:
        return None
    panels = plan.output((n // width, width, *depth), weight.dtype, (0, *range(2, 2 + len(depth)), 1))
    add_copy(plan, panels, weight.view(panels.shape, (width * weight.strides[0], *weight.strides)))
    return panels


def add_layer(plan: Plan, y: Buffer, x: Buffer, weight: Buffer, bias: Buffer | None, epilogue: Epilogue | None) -> None:
    """Add to a plan y = x @ weight.T + bias, for matrices. The weight may be `in_panels`."""
    if weight.ndim == 2:
        add_product(plan, y, x, weight.transposed(), bias, epilogue=epilogue)
    else:
        panels = weight.view((x.shape[1], y.shape[1]), (weight.shape[1], 1))
        add_product(plan, y, x, panels, bias, epilogue=epilogue, b_panel=weight.shape[1] * x.shape[1])


def add_linear(plan: Plan, x: Buffer, weight: Buffer, bias: Buffer | None, epilogue: Epilogue | None = None) -> Buffer:
    """Add to a plan `linear`, and return its result, which is in C order."""
    rows, n = _as_rows(plan, x), math.prod(weight.shape[:-1])
    y = plan.output((*x.shape[:-1], n), x.dtype)
    add_layer(plan, y.view((rows.shape[0], n)), rows, weight, bias, epilogue)
    return y


@planner
def linear(plan: Plan, x: Buffer, weight: Buffer, bias: Buffer | None) -> Buffer:
    """x @ weight.T + bias, for (..., k), (n, k) and (n,) or None."""
    return add_linear(plan, x, weight, bias)


@planner
def fused_linear(
    plan: Plan,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    *after: Buffer | None,
    activation: Activation,
    eps: float = 0.0,
) -> Buffer:
    """`linear` with an epilogue, whose operands are `after`."""
    epilogue = prepared(plan, range(x.ndim), math.prod(weight.shape[:-1]), after, eps, activation)
    return add_linear(plan, x, weight, bias, epilogue)


@planner
def linear_backward(plan: Plan, g: Buffer, x: Buffer, weight: Buffer, *, needs: tuple[bool, bool, bool]) -> tuple:
    """The gradients of `linear` for x, weight and bias; None where `needs` is false."""
    g = dense(plan, _as_rows(plan, g))
    (m, n), k = g.shape, weight.shape[1]
    shapes = (x.shape, weight.shape, (n,))
    dx, dw, db = (plan.output(shape, g.dtype) if need else None for shape, need in zip(shapes, needs, strict=True))
    if dx:
        add_product(plan, dx.view((m, k)), g, weight)
    if dw:
        add_product(plan, dw, g.transposed(), _as_rows(plan, x))
    if db:
        add_sum(plan, db, g)
    return dx, dw, db
