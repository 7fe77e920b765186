"""Matrix products and dense layers, on the matrix tile."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.cpu import blocking
from autodiff.kernels.cpu.gemm.tile import PANEL_VECTORS, TILE_ROWS, panel_width, product_routine
from autodiff.kernels.cpu.loops.copying import add_copy, axes_table, copy_routine, dense, locate
from autodiff.kernels.cpu.loops.reductions import add_sum
from autodiff.kernels.cpu.runtime import Buffer, Plan, kernel, planner, share
from autodiff.kernels.cpu.simd import Vector, lanes, lanes_of, lanewise, load, load_each, splat, total
from autodiff.kernels.cpu.simd.pointers import Pointer, address_of, call, null


class Product(NamedTuple):
    """A stack of (m, k) @ (k, n) products, cut into strips that are `strip` vectors wide.

    B's columns come in panels, `b_panel` apart.
    """

    matrices: int
    m: int
    n: int
    k: int
    a_row: int
    a_depth: int
    b_depth: int
    b_column: int
    b_panel: int
    c_row: int
    strip: int
    row_block: int
    depth_block: int
    column_block: int
    pack_a: bool
    pack_b: bool
    scratch_size: int
    add: bool


@kernel
def multiply(
    part: int,
    parts: int,
    routines: tuple,
    operands: tuple,
    bias: Pointer,
    scratch: Pointer,
    axes: Pointer,
    p: Product,
) -> None:
    """Blocks of B, packed, meet blocks of A while both are in the L2 cache.

    Each part takes an equal area of the result: down one strip, and on into the next.
    """
    product, copy = routines
    width = PANEL_VECTORS * lanes(bias)
    packed_b = scratch + part * p.scratch_size
    packed_a = packed_b + p.depth_block * p.column_block
    # Areas count cells, which are one tile high and one vector wide.
    height, vectors = (p.m + TILE_ROWS - 1) // TILE_ROWS, (p.n + lanes(bias) - 1) // lanes(bias)
    reached, stop = share(p.matrices * vectors * height, part, parts)
    while reached < stop:
        matrix = reached // (vectors * height)
        a = operands[0] + locate(matrix, axes, 0, 3)
        b = operands[1] + locate(matrix, axes, 1, 3)
        c = operands[2] + locate(matrix, axes, 2, 3)
        left = (reached - matrix * vectors * height) // (p.strip * height) * p.strip
        origin, strip = (matrix * vectors + left) * height, min(p.strip, vectors - left)
        top, reached = (reached - origin) // strip * TILE_ROWS, min(stop, origin + strip * height)
        bottom, right = min((reached - origin) // strip * TILE_ROWS, p.m), min((left + strip) * lanes(bias), p.n)
        for j in range(left * lanes(bias), right if top < bottom else 0, p.column_block):
            n = min(p.column_block, right - j)
            for d in range(0, max(p.k, 1), p.depth_block):
                k = min(p.depth_block, p.k - d)
                columns, b_depth, b_panel = b + d * p.b_depth + j * p.b_column, p.b_depth, p.b_panel
                if p.pack_b:
                    for at in range(0, n, width):
                        panel = columns + at * p.b_column
                        call(copy, panel, p.b_depth, p.b_column, packed_b + at * k, width, k, min(width, n - at))
                    columns, b_depth, b_panel = packed_b, width, width * k
                start = bias + j if d == 0 and address_of(bias) else null(bias)
                for i in range(top, bottom, p.row_block):
                    m = min(p.row_block, bottom - i)
                    rows, a_row, a_depth = a + i * p.a_row + d * p.a_depth, p.a_row, p.a_depth
                    if p.pack_a:
                        call(copy, rows, a_row, a_depth, packed_a, p.depth_block + lanes(a), m, k)
                        rows, a_row, a_depth = packed_a, p.depth_block + lanes(a), 1
                    target, add = c + i * p.c_row + j, p.add or d > 0
                    call(product, rows, a_row, a_depth, columns, b_depth, b_panel, target, p.c_row, m, n, k, start, add)


@lanewise
def _add_products(sums: tuple, vectors: tuple, factor: Vector) -> tuple:
    return tuple(old + vector * factor for old, vector in zip(sums, vectors, strict=True))


@lanewise
def _totals(sums: tuple) -> tuple:
    return tuple(total(item) for item in sums)


@kernel
def dot_lines(
    part: int, parts: int, operands: tuple, bias: Pointer, axes: Pointer, sizes: tuple, steps: tuple, add: bool
) -> None:
    """Stream B's columns once, four at a time, past the few rows of A. Both are contiguous along the depth."""
    (matrices, m, n, k), (a_row, b_column, c_row, c_column, bias_row, bias_column) = sizes, steps
    across, zero = (n + 3) // 4, splat(bias, 0)
    first, stop = share(matrices * across, part, parts)
    for piece in range(first, stop):
        matrix, j = piece // across, piece % across * 4
        a = operands[0] + locate(matrix, axes, 0, 3)
        b = operands[1] + locate(matrix, axes, 1, 3) + j * b_column
        c = operands[2] + locate(matrix, axes, 2, 3)
        last = n - 1 - j
        columns = 0 * last, min(1, last) * b_column, min(2, last) * b_column, min(3, last) * b_column
        for i in range(m):
            sums = zero, zero, zero, zero
            for d in range(0, k, lanes(a)):
                sums = _add_products(sums, load_each(b + d, columns, k - d), load(a + i * a_row + d, k - d))
            totals = _totals(sums)
            for at in range(j, min(j + 4, n)):
                value, target = totals[at - j], c + i * c_row + at * c_column
                if address_of(bias):
                    value += bias[i * bias_row + at * bias_column]
                target[0] = target[0] + value if add else value


def _add_dots(plan: Plan, c: Buffer, a: Buffer, b: Buffer, bias: Buffer, add: bool) -> None:
    """`add_product` for broadcast operands, of which one has few lines."""
    bias_steps = (0, 1)
    if c.shape[-2] > c.shape[-1]:
        c, a, b, bias_steps = c.transposed(), b.transposed(), a.transposed(), (1, 0)
    *stack, m, n = c.shape
    sizes, steps = (math.prod(stack), m, n, a.shape[-1]), (a.strides[-2], b.strides[-1], *c.strides[-2:], *bias_steps)
    parts = plan.parts(c.size * a.shape[-1] * TILE_ROWS, tuning.PRODUCTS_PER_PART)
    plan.launch(dot_lines, parts, (a, b, c), bias, axes_table(plan, (a, b, c), range(len(stack))), sizes, steps, add)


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
    return 1 + tuning.NARROW_TILE_COST / vectors if vectors % PANEL_VECTORS else 1


@functools.lru_cache(tuning.PLANS_PER_KERNEL)
def _best_strip(matrices: int, height: int, vectors: int, parts: int, step: int) -> int:
    """The width of a strip, for matrices of `height` tiles by so many vectors of `step` columns."""
    area = matrices * height * vectors / parts

    def cost(strip: int) -> float:
        # Of the slowest part: its products, its packing of B, and its passes over A.
        strips, tiles = matrices * -(-vectors // strip), math.ceil(area / strip)
        crossed = -(-tiles // height) + (vectors % strip > 0 or (parts % strips > 0 and strips % parts > 0))
        rows, columns = tiles * TILE_ROWS, strip * step
        return rows * columns * slowness(strip) + tuning.PACKING_COST * crossed * columns + tuning.PASSING_COST * rows

    widths = {-(-vectors // (count * unit)) * unit for count in range(2, parts + 1) for unit in (1, PANEL_VECTORS)}
    return min([vectors, *sorted(strip for strip in widths if strip < vectors)], key=cost)


def _depth_splits(parts: int, c: Buffer, k: int) -> int:
    """Into how many ranges to cut the depth, where a small result would leave each part a sliver of deep operands."""
    if parts < tuning.LEAST_SHARERS or c.size >= parts * tuning.SLIVER_ELEMENTS or not c.is_dense():
        return 1
    most = min(parts, parts * tuning.SPLIT_ELEMENTS // c.size, k // tuning.SPLIT_DEPTH)
    return max(count for count in range(1, max(most, 1) + 1) if parts % count == 0)


@contextlib.contextmanager
def summed(plan: Plan, total: Buffer, portions: int) -> Iterator[Buffer]:
    """Space for one dense `total` per portion. Leaving the block adds their sum to the plan."""
    if portions == 1:
        yield total
    else:
        terms = plan.scratch((portions, total.size), total.dtype)
        yield terms
        add_product(plan, total.view((1, total.size)), plan.table([[1] * portions], total.dtype), terms)


def _add_split_product(plan: Plan, c: Buffer, a: Buffer, b: Buffer, splits: int) -> None:
    """c = a @ b for broadcast operands, as a sum over equal ranges of the depth, and then what is left of it."""
    depth, left = divmod(a.shape[-1], splits)
    rows = a.view((splits, *a.shape[:-1], depth), (depth * a.strides[-1], *a.strides))
    columns = b.view((splits, *b.shape[:-2], depth, b.shape[-1]), (depth * b.strides[-2], *b.strides))
    with summed(plan, c, splits) as terms:
        add_product(plan, terms.view((splits, *c.shape)), rows, columns)
    if left:
        rest = a.narrow(a.ndim - 1, splits * depth, left), b.narrow(b.ndim - 2, splits * depth, left)
        add_product(plan, c, *rest, add=True)


def add_product(plan: Plan, c: Buffer, a: Buffer, b: Buffer, bias: Buffer | None = None, add: bool = False) -> None:
    """Add to a plan c (+)= a @ b + bias, for (..., m, k), (..., k, n) and (n,). The rows of c are contiguous."""
    if not c.size:
        return
    *stack, m, n = c.shape
    k, dtype, width, matrices = a.shape[-1], c.dtype, panel_width(c.dtype), math.prod(stack)
    a, b = a.broadcast((*stack, m, k)), b.broadcast((*stack, k, n))
    is_plain = bias is None and not add
    bias = dense(plan, bias) if bias else Buffer.absent(dtype)
    if min(m, n) <= tuning.DOT_LINES and k >= tuning.DOT_DEPTH and a.strides[-1] == b.strides[-2] == 1:
        _add_dots(plan, c, a, b, bias, add)
        return
    parts = plan.parts(matrices * max(m, TILE_ROWS) * max(n, lanes_of(dtype)) * k, tuning.PRODUCTS_PER_PART)
    if is_plain and (splits := _depth_splits(parts, c, k)) > 1:
        _add_split_product(plan, c, a, b, splits)
        return
    height, step = -(-m // TILE_ROWS), lanes_of(dtype)
    strip = _best_strip(matrices, height, -(-n // step), parts, step)
    strips, b_steps = -(-n // (strip * step)), (*b.strides[-2:], width)
    distinct = b.view([*(size if b.strides[axis] else 1 for axis, size in enumerate(stack)), k, n], b.strides)
    # Parts that lie in the same strip would each pack the same columns of B.
    is_shared = (
        parts >= tuning.LEAST_SHARERS * strips * math.prod(distinct.shape[:-2])
        and tuning.PACKING_COST * k * strip * step >= 2 * tuning.BARRIER_COST
        and distinct.nbytes <= parts * tuning.SHARED_BYTES_PER_PART
    )
    # The rows that one packing of B serves.
    rows = m if is_shared else min(m, matrices * m * strips // parts)
    pack_b = (b.strides[-1] != 1 and n > 1) or (rows >= tuning.PACKING_ROWS and b.strides[-2] > 2 * width)
    if pack_b and is_shared:
        panels = packed_panels(plan, distinct, width)
        b = panels.view((*panels.shape[:-3], 1, 1), (*panels.strides[:-3], 0, 0)).broadcast(b.shape)
        # Strips start on whole panels, where a column lies k elements further on than the last.
        strip, pack_b, b_steps = -(-strip // PANEL_VECTORS) * PANEL_VECTORS, False, (width, k, width * k)
    depth_block = -(-k // -(-k // blocking.DEPTH_BLOCK) // 16) * 16 if k else 16
    column_block = min(-(-strip // PANEL_VECTORS), blocking.COLUMN_BLOCK // width) * width
    pack_a = abs(a.strides[-1]) > 2 * width and column_block > 2 * width
    size = depth_block * column_block + pack_a * blocking.ROW_BLOCK * (depth_block + lanes_of(dtype))
    if m <= tuning.DOT_LINES and not pack_a and not pack_b and n > blocking.COLUMN_BLOCK:
        depth_block, column_block, size = tuning.STREAMED_DEPTH, -(-n // width) * width, 0
    blocks: tuple = (strip, blocking.ROW_BLOCK, depth_block, column_block, pack_a, pack_b, size, add)
    strides: tuple = (*a.strides[-2:], *b_steps, c.strides[-2])
    product = Product(matrices, m, n, k, *strides, *blocks)
    routines, axes = (product_routine(dtype), copy_routine(dtype)), axes_table(plan, (a, b, c), range(len(stack)))
    plan.launch(multiply, parts, routines, (a, b, c), bias, plan.scratch((parts, size), dtype), axes, product)


@planner
def matmul(plan: Plan, a: Buffer, b: Buffer) -> Buffer:
    """(..., m, k) @ (..., k, n), with the leading axes broadcast."""
    c = plan.output((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)
    if c.shape[-1] == 1 and a.strides[-2] == 1:
        add_product(plan, c.transposed(), b.transposed(), a.transposed())
    else:
        add_product(plan, c, a, b)
    return c


def _as_rows(plan: Plan, x: Buffer) -> Buffer:
    """(..., n) as a matrix."""
    return x if x.ndim == 2 else dense(plan, x).view((math.prod(x.shape[:-1]), x.shape[-1]))


@planner
def linear(plan: Plan, x: Buffer, weight: Buffer, bias: Buffer | None) -> Buffer:
    """x @ weight.T + bias, for (..., k), (n, k) and (n,) or None."""
    rows, y = _as_rows(plan, x), plan.output((*x.shape[:-1], weight.shape[0]), x.dtype)
    add_product(plan, y.view((rows.shape[0], weight.shape[0])), rows, weight.transposed(), bias)
    return y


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
