"""Matrix products and dense layers, on the matrix tile."""

import math
from typing import NamedTuple

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.cpu import blocking
from autodiff.kernels.cpu.gemm.tile import PANEL_VECTORS, TILE_ROWS, panel_width, product_routine
from autodiff.kernels.cpu.loops.copying import axes_table, copy_routine, dense, locate
from autodiff.kernels.cpu.loops.reductions import add_sum
from autodiff.kernels.cpu.runtime import Buffer, Plan, kernel, planner, share
from autodiff.kernels.cpu.simd import Vector, lanes, lanes_of, lanewise, load, load_each, splat, total
from autodiff.kernels.cpu.simd.pointers import Pointer, address_of, call, null


class Product(NamedTuple):
    """A stack of (m, k) @ (k, n) products, each cut into `down` by `across` pieces for the threads."""

    matrices: int
    m: int
    n: int
    k: int
    a_row: int
    a_depth: int
    b_depth: int
    b_column: int
    c_row: int
    down: int
    across: int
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
    """Blocks of B, packed, meet blocks of A while both are in the L2 cache."""
    product, copy = routines
    width = PANEL_VECTORS * lanes(bias)
    packed_b = scratch + part * p.scratch_size
    packed_a = packed_b + p.depth_block * p.column_block
    first, stop = share(p.matrices * p.down * p.across, part, parts)
    for piece in range(first, stop):
        matrix = piece // (p.down * p.across)
        a = operands[0] + locate(matrix, axes, 0, 3)
        b = operands[1] + locate(matrix, axes, 1, 3)
        c = operands[2] + locate(matrix, axes, 2, 3)
        top, bottom = share(p.m, piece // p.across % p.down, p.down)
        left, right = share((p.n + width - 1) // width, piece % p.across, p.across)
        right = min(right * width, p.n)
        for j in range(left * width, right, p.column_block):
            n = min(p.column_block, right - j)
            for d in range(0, max(p.k, 1), p.depth_block):
                k = min(p.depth_block, p.k - d)
                columns, b_depth, b_panel = b + d * p.b_depth + j * p.b_column, p.b_depth, width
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


def add_product(plan: Plan, c: Buffer, a: Buffer, b: Buffer, bias: Buffer | None = None, add: bool = False) -> None:
    """Add to a plan c (+)= a @ b + bias, for (..., m, k), (..., k, n) and (n,). The rows of c are contiguous."""
    if not c.size:
        return
    *stack, m, n = c.shape
    k, dtype, width, matrices = a.shape[-1], c.dtype, panel_width(c.dtype), math.prod(stack)
    a, b = a.broadcast((*stack, m, k)), b.broadcast((*stack, k, n))
    bias = dense(plan, bias) if bias else Buffer.absent(dtype)
    if min(m, n) <= tuning.DOT_LINES and k >= tuning.DOT_DEPTH and a.strides[-1] == b.strides[-2] == 1:
        _add_dots(plan, c, a, b, bias, add)
        return
    parts = plan.parts(matrices * max(m, TILE_ROWS) * max(n, lanes_of(dtype)) * k, tuning.PRODUCTS_PER_PART)
    pieces, panels = parts // math.gcd(parts, matrices), -(-n // width)

    def cost(across: int) -> float:
        # Of the largest piece: its products, its packing of B, and its pass over A.
        rows, columns = -(-m // (pieces // across)), min(n, -(-panels // across) * width)
        return rows * columns + 16 * columns + 4 * rows

    across = min((count for count in range(1, pieces + 1) if pieces % count == 0), key=cost)
    depth_block = -(-k // -(-k // blocking.DEPTH_BLOCK) // 16) * 16 if k else 16
    column_block = min(-(-panels // across), blocking.COLUMN_BLOCK // width) * width
    rows = m * across // pieces
    pack_b = (b.strides[-1] != 1 and n > 1) or (rows >= tuning.PACKING_ROWS and b.strides[-2] > 2 * width)
    pack_a = abs(a.strides[-1]) > 2 * width and column_block > 2 * width
    size = depth_block * column_block + pack_a * blocking.ROW_BLOCK * (depth_block + lanes_of(dtype))
    if m <= tuning.DOT_LINES and not pack_a and not pack_b and n > blocking.COLUMN_BLOCK:
        depth_block, column_block, size = tuning.STREAMED_DEPTH, panels * width, 0
    blocks: tuple = (pieces // across, across, blocking.ROW_BLOCK, depth_block, column_block, pack_a, pack_b, size, add)
    strides = (a.strides[-2], a.strides[-1], b.strides[-2], b.strides[-1], c.strides[-2])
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
