"""Products with few rows or few columns, as dot products that read both operands where they lie.

Such a product takes as long as reading its larger operand does. So that is read once and in order, and each tile
prefetches the lines that a later one will need.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from autodiff.dtypes import FALLBACK, NARROW_FLOATS
from autodiff.kernels import tuning
from autodiff.kernels.buffers import ALIGNMENT
from autodiff.kernels.cpu.blocking import DOT_TILES
from autodiff.kernels.cpu.gemm.epilogue import Epilogue, epilogue_arguments, finish_from
from autodiff.kernels.cpu.gemm.packing import depth_step_of, load_packed, packed_dtype
from autodiff.kernels.cpu.gemm.tile import TILE_ROWS
from autodiff.kernels.cpu.loops.copying import axes_table, locate
from autodiff.kernels.cpu.runtime import Buffer, Plan, kernel, share
from autodiff.kernels.cpu.simd import Pointer, keep_rolled, lanes_of, null, prefetch_each, total
from autodiff.kernels.cpu.simd.codegen import Lanes
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, Variable, cell, emitter, for_range, while_loop
from autodiff.kernels.cpu.simd.pairs import add_products

_COLUMNS = DOT_TILES[0][1]


class Dots(NamedTuple):
    """A stack of (m, k) @ (k, n) products, with the strides of their operands. Those along the depth are 1.

    B is prefetched `lead` elements ahead. If `swapped`, the caller's product is the transpose of this one.
    """

    matrices: int
    m: int
    n: int
    k: int
    a_row: int
    b_column: int
    c_row: int
    c_column: int
    bias_row: int
    bias_column: int
    lead: int
    add: bool
    swapped: bool


def _step(precision: np.dtype) -> int:
    """How much of the depth a vector covers."""
    return lanes_of(precision) * depth_step_of(packed_dtype(precision))


def _emit_tile(builder: Builder, height: int, operands: tuple, i: Int, j: Int, p: Any, ahead: Variable) -> None:
    """The results from row i and column j on. Past the last row or column, that one is computed and stored again."""
    a, b, c, bias, pace, precision = operands
    rows, columns = (
        [(at + n).at_most(size - 1) for n in range(count)] for at, size, count in ((i, p.m, height), (j, p.n, _COLUMNS))
    )
    lefts, rights = [a + row * p.a_row for row in rows], [b + column * p.b_column for column in columns]
    zero = Lanes.splat(builder, c.element(0), c.lanes)
    sums = [[cell(builder, zero.value.type, zero.value) for _ in columns] for _ in rows]

    def add_terms(depth: Int, count: Int | None) -> None:
        vectors = [load_packed(right + depth, count, precision) for right in rights]
        for left, places in zip(lefts, sums, strict=True):
            factor = load_packed(left + depth, count, precision)
            for vector, place in zip(vectors, places, strict=True):
                builder.store(add_products(zero.wrap(builder.load(place)), factor, vector).value, place)

    whole, line = p.k // _step(precision) * _step(precision), ALIGNMENT // b.dtype.itemsize
    with for_range(0, whole, _step(precision)) as depth:
        keep_rolled(builder)
        for right in rights:
            prefetch_each(builder, right, tuple(ahead.get() + at for at in range(0, _step(precision), line)))
        ahead.set(ahead.get() + pace)
        add_terms(depth, None)
    with builder.if_then((whole < p.k).value):
        add_terms(whole, p.k - whole)

    targets, results = [], []
    for row, places in zip(rows, sums, strict=True):
        for column, place in zip(columns, places, strict=True):
            addend = (bias + row * p.bias_row + column * p.bias_column).get()
            results.append(cell(builder, c.element, builder.fadd(total(zero.wrap(builder.load(place))), addend)))
            targets.append(c + row * p.c_row + column * p.c_column)
    with builder.if_then((p.add != 0).value):
        for target, result in zip(targets, results, strict=True):
            builder.store(builder.fadd(target.get(), builder.load(result)), result)
    for target, result in zip(targets, results, strict=True):
        target.set(builder.load(result))


@emitter
def _strip(
    builder: Builder, a: Address, b: Address, c: Address, bias: Address, j: Int, fields: tuple, precision: Address
) -> None:
    """All rows of the columns from j on that one tile covers. The tiles share the prefetching of later columns."""
    p, ((tall, _), (short, _)) = Dots(*fields), DOT_TILES
    row, ahead, tiles = Variable(j.like(0)), Variable(p.lead), (p.m + (tall - 1)) // tall
    operands = a, b, c, bias, (tiles + (_step(precision.dtype) - 1)) // tiles, precision.dtype
    for height, shorter in (tall, short), (short, 0):
        with while_loop(builder, lambda shorter=shorter: p.m - row.get() > shorter):  # type: ignore[misc]
            _emit_tile(builder, height, operands, row.get(), j, p, ahead)
            row.set(row.get() + height)


@kernel
def dot_lines(part: int, parts: int, operands: tuple, bias: Pointer, axes: Pointer, p: Dots, epilogue: tuple) -> None:
    """Stream B's columns past the few rows of A.

    `operands` are A, B, C, the sums, which lie as C does and may be C, and a null pointer to the precision's dtype.
    """
    across = (p.n + _COLUMNS - 1) // _COLUMNS
    reached, stop = share(p.matrices * across, part, parts)
    while reached < stop:
        matrix = reached // across
        left, reached = (reached - matrix * across) * _COLUMNS, min(stop, (matrix + 1) * across)
        right, corner = min((reached - matrix * across) * _COLUMNS, p.n), locate(matrix, axes, 2, 3)
        a, b = operands[0] + locate(matrix, axes, 0, 3), operands[1] + locate(matrix, axes, 1, 3)
        for j in range(left, right, _COLUMNS):
            _strip(a, b, operands[3] + corner, bias, j, p, operands[4])
        column, step, m, n = (0, p.c_column, right - left, p.m) if p.swapped else (left, p.c_row, p.m, right - left)
        at = corner + left * p.c_column
        finish_from(epilogue, (operands[3] + at, step), operands[2], at, column, null(axes), step, m, n)


def suits(a: Buffer, b: Buffer) -> bool:
    """Whether dot products can make a @ b, and sooner than the matrix tile does."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    if a.strides[-1] != 1 or b.strides[-2] != 1 or k < tuning.DOT_DEPTH:
        return False
    return (
        n <= tuning.DOT_LINES or m <= tuning.DOT_LINES or (m <= tuning.DOT_ROWS and m * tuning.DOT_DEPTH_PER_ROW <= k)
    )


def add_dots(
    plan: Plan,
    c: Buffer,
    a: Buffer,
    b: Buffer,
    bias: Buffer | None,
    add: bool,
    epilogue: Epilogue | None,
    precision: np.dtype,
) -> None:
    """`add_product` for broadcast operands that this method suits."""
    bias_steps, swapped = (0, bias.strides[0] if bias else 0), c.shape[-2] > c.shape[-1]
    if swapped:
        c, a, b, bias_steps = c.transposed(), b.transposed(), a.transposed(), bias_steps[::-1]
    (*stack, m, n), k, b_column = c.shape, a.shape[-1], b.strides[-1]
    lead = -(-tuning.DOT_LEAD_BYTES // (_COLUMNS * k * b.dtype.itemsize)) * _COLUMNS * b_column
    strides: tuple = a.strides[-2], b_column, *c.strides[-2:], *bias_steps
    dots = Dots._make((math.prod(stack), m, n, k, *strides, lead, add, swapped))
    parts = plan.parts(dots.matrices * max(m, TILE_ROWS) * n * k, tuning.PRODUCTS_PER_PART)
    # Sums are rounded a vector at a time, afterwards.
    sums = plan.scratch((c.span,), FALLBACK[c.dtype]) if c.dtype in NARROW_FLOATS else c
    axes, after = axes_table(plan, (a, b, c), range(len(stack))), epilogue_arguments(epilogue, c.dtype, sums is not c)
    operands = a, b, c, sums, Buffer.absent(precision)
    plan.launch(dot_lines, parts, operands, bias or plan.table(0, c.dtype), axes, dots, after)
