"""Matrix products and dense layers, on the matrix tile."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from autodiff.dtypes import FALLBACK, NARROW_FLOATS
from autodiff.kernels import tuning
from autodiff.kernels.cpu import blocking
from autodiff.kernels.cpu.gemm import dots
from autodiff.kernels.cpu.gemm.blocks import Product, Right, Sums, multiply
from autodiff.kernels.cpu.gemm.epilogue import Epilogue, epilogue_arguments, for_sums, prepared
from autodiff.kernels.cpu.gemm.packing import (
    add_panels,
    depth_step_of,
    is_readable,
    needs_rounding,
    pack_routine,
    packable,
    packed_dtype,
    packed_panels,
    packed_shape,
)
from autodiff.kernels.cpu.gemm.tile import PANEL_VECTORS, TILE_ROWS, panel_width, product_routine
from autodiff.kernels.cpu.loops.copying import add_copy, axes_table, dense
from autodiff.kernels.cpu.loops.reductions import add_sum
from autodiff.kernels.cpu.runtime import Buffer, Plan, planner
from autodiff.kernels.cpu.runtime.prefetch import queues
from autodiff.kernels.cpu.simd import lanes_of
from autodiff.kernels.draft import Packing, gains_from_panels
from autodiff.kernels.formula import Activation
from autodiff.kernels.sizes import cheapest, greatest, least
from autodiff.kernels.strided import broadcast_shapes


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
def unrounded(plan: Plan, c: Buffer, epilogue: Epilogue | None = None) -> Iterator[Buffer]:
    """Space for the sums of a dense c, which is c unless it would round them. Leaving the block finishes c."""
    sums = plan.scratch(c.shape, FALLBACK[c.dtype]) if c.dtype in NARROW_FLOATS else c
    yield sums
    if epilogue:
        epilogue.add_pass(plan, c, sums)
    elif sums is not c:
        add_copy(plan, c, sums)


@contextlib.contextmanager
def summed(plan: Plan, total: Buffer, portions: int) -> Iterator[Buffer]:
    """Space for one dense `total` per portion, in the dtype of sums. Leaving the block adds their sum to the plan."""
    with unrounded(plan, total) as sums:
        terms = plan.scratch((portions, total.size), sums.dtype) if portions > 1 else sums
        yield terms
        if terms is not sums:
            add_product(plan, sums.view((1, total.size)), plan.table([[1] * portions], sums.dtype), terms)


def _add_split_product(plan: Plan, c: Buffer, a: Buffer, b: Buffer, splits: int, **options: Any) -> None:
    """c = a @ b for broadcast operands, as a sum over equal ranges of the depth, and then what is left of it."""
    pair = depth_step_of(packed_dtype(options["precision"]))
    depth = a.shape[-1] // (splits * pair) * pair
    left, b_step = a.shape[-1] - splits * depth, depth // depth_step_of(b.dtype) * b.strides[-2]
    rows = a.view((splits, *a.shape[:-1], depth), (depth * a.strides[-1], *a.strides))
    columns = b.view((splits, *b.shape[:-2], depth, b.shape[-1]), (b_step, *b.strides))
    with summed(plan, c, splits) as terms:
        add_product(plan, terms.view((splits, *c.shape)), rows, columns, **options)
    if left:
        rest = b.view((*b.shape[:-2], left, b.shape[-1]), b.strides, splits * b_step)
        add_product(plan, c, a.narrow(a.ndim - 1, splits * depth, left), rest, add=True, **options)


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


def _sums(plan: Plan, c: Buffer, parts: int, is_deep: bool, has_epilogue: bool) -> Sums:
    """Where the tile is to write. It rounds by itself only if nothing comes after its first sums."""
    if c.dtype not in NARROW_FLOATS or not (is_deep or has_epilogue):
        return Sums(c, c.strides[-2], 0)
    if is_deep:
        return Sums(plan.scratch((c.span,), FALLBACK[c.dtype]), c.strides[-2], 0)
    blocks = plan.scratch((parts, blocking.ROW_BLOCK, panel_width(c.dtype)), FALLBACK[c.dtype])
    return Sums(blocks, blocks.strides[1], blocks.strides[0])


def add_product(
    plan: Plan,
    c: Buffer,
    a: Buffer,
    b: Buffer,
    bias: Buffer | None = None,
    add: bool = False,
    epilogue: Epilogue | None = None,
    b_panel: int = 0,
    precision: np.dtype | None = None,
) -> None:
    """Add to a plan c (+)= a @ b + bias, for (..., m, k), (..., k, n) and (n,). The rows of c are contiguous.

    Unless `b_panel` is 0, b is packed: its panels lie that far apart, and its strides hold within each.
    Float32 mixes with 16-bit floats, but a c that is added to has the dtype of the sums. a and b are rounded to
    `precision`, which by default is the dtype of a.
    """
    if not c.size:
        return
    *stack, m, n = c.shape
    k, precision = a.shape[-1], a.dtype if precision is None else precision
    whole_a, whole_b = a.broadcast((*stack, m, k)), b.broadcast((*stack, k, n))
    if dots.suits(whole_a, whole_b):
        dots.add_dots(plan, c, whole_a, whole_b, bias, add, epilogue, precision)
        return
    pair, work = depth_step_of(packed_dtype(precision)), greatest(m, TILE_ROWS) * greatest(n, lanes_of(c.dtype)) * k
    parts = plan.parts(math.prod(stack) * work, pair * tuning.PRODUCTS_PER_PART)
    if bias is None and not add and (splits := _depth_splits(parts, c, k)) > 1:
        with unrounded(plan, c, epilogue) as sums:
            _add_split_product(plan, sums, whole_a, whole_b, splits, b_panel=b_panel, precision=precision)
    else:
        a, b = (packable(plan, x, precision).broadcast(whole.shape) for x, whole in ((a, whole_a), (b, whole_b)))
        _add_blocks(plan, parts, (a, b, c, bias), add, epilogue, b_panel, precision)


def _add_blocks(
    plan: Plan, parts: int, operands: tuple, add: bool, epilogue: Epilogue | None, b_panel: int, precision: np.dtype
) -> None:
    """`add_product` on the matrix tile, for broadcast operands that are `packable`."""
    (a, b, c, bias), packed = operands, packed_dtype(precision)
    (*stack, m, n), k, width, step = c.shape, a.shape[-1], panel_width(c.dtype), lanes_of(c.dtype)
    matrices, height = math.prod(stack), -(-m // TILE_ROWS)
    strip = _best_strip(matrices, height, -(-n // step), parts, step)
    strips = -(-n // (strip * step))
    distinct = b.view([*(size if b.strides[axis] else 1 for axis, size in enumerate(stack)), k, n], b.strides)
    # Parts that lie in the same strip would each pack the same columns of B.
    is_shared = (
        parts >= tuning.LEAST_SHARERS * strips * math.prod(distinct.shape[:-2])
        and tuning.PACKING_COST * k * strip * step >= 2 * tuning.BARRIER_COST
        and distinct.nbytes <= parts * tuning.SHARED_BYTES_PER_PART
    )
    # Few rows do not repay packing, so there the tile widens 16-bit floats as it reads them.
    widens = b.dtype in NARROW_FLOATS and not needs_rounding(a.dtype, precision) and m <= tuning.DOT_LINES
    widens = widens and b.strides[-1] == 1
    pair = 1 if widens else depth_step_of(packed)
    # The rows that one packing of B serves.
    rows = m if is_shared else least(m, matrices * m * strips // parts)
    pack_b = (b.strides[-1] != 1) * (n > 1) + (rows >= tuning.PACKING_ROWS) * (b.strides[-2] > 2 * width) > 0
    if precision in NARROW_FLOATS or b.dtype != packed:
        pack_b = not widens and not b_panel
    if is_shared and pack_b:
        panels = packed_panels(plan, distinct, width, precision=precision)
        b = panels.view((*panels.shape[:-3], 1, 1), (*panels.strides[:-3], 0, 0)).broadcast(b.shape)
        b_panel, pack_b = panels.strides[-3], False
    b_steps = b.strides[-2], b.strides[-1], width * b.strides[-1]
    if b_panel:
        strip, b_steps = -(-strip // PANEL_VECTORS) * PANEL_VECTORS, (width, 1, b_panel)
    depth_block = -(-k // -(-k // (pair * blocking.DEPTH_BLOCK)) // (16 * pair)) * 16 * pair if k else 16 * pair
    column_block = least(-(-strip // PANEL_VECTORS), blocking.COLUMN_BLOCK // width) * width
    pack_a = not widens and (not is_readable(a, precision) or least(abs(a.strides[-1]), column_block) > 2 * width)
    fetches = _fetches(c, a, distinct, pack_a, pack_b + b_panel > 0, epilogue.skip if epilogue else None)
    if (m <= tuning.STREAMED_ROWS) * (n > blocking.COLUMN_BLOCK) and not (pack_a or pack_b or b_panel):
        # B is read a few whole rows at a time, while the next few are prefetched in the order in which they lie.
        depth_block, column_block = tuning.STREAMED_DEPTH, -(-n // width) * width
        fetches = 0, 1 * (k > depth_block) * (distinct.nbytes > 2 * blocking.READ_AHEAD_BYTES), 0, 0
    queue = queues(plan, parts, 2 * depth_block + 3 * blocking.ROW_BLOCK + width, are_needed=sum(fetches) > 0)
    a_start = pack_b * depth_block // pair * column_block
    size = a_start + pack_a * blocking.ROW_BLOCK * (depth_block // pair + step)
    sums = _sums(plan, c, parts, k > depth_block, epilogue is not None)
    spaces = plan.scratch((parts * size,), FALLBACK[b.dtype] if widens else packed), size, a_start, sums, *queue
    blocks = strip, blocking.ROW_BLOCK, depth_block, column_block
    product = Product(matrices, m, n, k, a.strides[-2], a.strides[-1], c.strides[-2], *blocks, pack_a, add, fetches)
    bias = for_sums(plan, bias) if bias else Buffer.absent(FALLBACK[c.dtype])
    after = epilogue_arguments(epilogue, c.dtype, apart=sums.start is not c)
    left, right = (a.dtype, b.dtype) if widens else (packed, packed)
    tile = product_routine(left, right=right, result=sums.start.dtype)
    # Those of 16-bit floats are compiled only if they are needed.
    sides, is_wide = ((a, int(a.strides[-2] != 1), pack_a), (b, 0, pack_b)), precision not in NARROW_FLOATS
    packers = [pack_routine(x.dtype, precision, axis) if is_wide or need else 0 for x, axis, need in sides]
    operands, axes = (a, Right(b, *b_steps, pack_b), c, bias, after), axes_table(plan, (a, b, c), range(len(stack)))
    plan.launch(multiply, parts, (tile, *packers), operands, spaces, axes, product)


def _add_matmul(plan: Plan, a: Buffer, b: Buffer, dtype: np.dtype) -> Buffer:
    c = plan.output((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), dtype)
    if c.shape[-1] == 1 and a.strides[-2] == 1:
        add_product(plan, c.transposed(), b.transposed(), a.transposed(), precision=a.dtype)
    else:
        add_product(plan, c, a, b)
    return c


@planner
def matmul(plan: Plan, a: Buffer, b: Buffer) -> Buffer:
    """(..., m, k) @ (..., k, n), with the leading axes broadcast. A 16-bit a may meet a float32 b, which is rounded."""
    return _add_matmul(plan, a, b, a.dtype)


@planner
def unrounded_matmul(plan: Plan, a: Buffer, b: Buffer) -> Buffer:
    """`matmul`, but 16-bit operands give their sums in float32."""
    return _add_matmul(plan, a, b, FALLBACK[a.dtype])


def _as_rows(plan: Plan, x: Buffer) -> Buffer:
    """(..., n) as a matrix."""
    return x if x.ndim == 2 else dense(plan, x).view((math.prod(x.shape[:-1]), x.shape[-1]))


@planner
def in_panels(plan: Plan, weight: Buffer, *, precision: np.dtype) -> Buffer | None:
    """(n, *depth), packed as (panels, width, *depth), with the width fastest.

    None unless that gives each thread a panel, and leaves no pair half empty.
    """
    n, width, packed = weight.shape[0], panel_width(precision), packed_dtype(precision)
    if n % width or n < width * plan.threads or weight.shape[1] % depth_step_of(packed):
        return None
    order = 0, *range(2, weight.ndim + 1), 1
    panels = plan.output((n // width, width, *packed_shape(weight.shape[1:], 0, precision)), packed, order)
    add_panels(plan, panels.permute(*order), weight.permute(*range(1, weight.ndim), 0), precision, weight.ndim - 1)
    return panels


def add_layer(plan: Plan, y: Buffer, x: Buffer, weight: Buffer, bias: Buffer | None, epilogue: Epilogue | None) -> None:
    """Add to a plan y = x @ weight.T + bias, for matrices, in the precision of x. The weight may be `in_panels`."""
    if weight.ndim == 2:
        add_product(plan, y, x, weight.transposed(), bias, epilogue=epilogue, precision=x.dtype)
    else:
        panels, size = weight.view((x.shape[1], y.shape[1]), (weight.shape[1], 1)), math.prod(weight.shape[1:])
        add_product(plan, y, x, panels, bias, epilogue=epilogue, b_panel=size, precision=x.dtype)


def _add_packed_layer(plan: Plan, panels: Buffer, y: Buffer, x: Buffer, *others: Any) -> None:
    add_layer(plan, y, x, panels, *others)


def add_linear(plan: Plan, x: Buffer, weight: Buffer, bias: Buffer | None, epilogue: Epilogue | None = None) -> Buffer:
    """Add to a plan `linear`, and return its result, which is in C order."""
    rows, n = _as_rows(plan, x), math.prod(weight.shape[:-1])
    y = plan.output((*x.shape[:-1], n), x.dtype)
    matrix, since = y.view((rows.shape[0], n)), plan.drafted_steps
    add_layer(plan, matrix, rows, weight, bias, epilogue)
    if plan.draft and gains_from_panels(rows.shape[0], 1):
        plan.offer(since, Packing(weight, matrix, _add_packed_layer, (matrix, rows, bias, epilogue)))
    return y


@planner
def linear(plan: Plan, x: Buffer, weight: Buffer, bias: Buffer | None) -> Buffer:
    """x @ weight.T + bias, for (..., k), (n, k) and (n,) or None. A 16-bit x may meet float32 parameters."""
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
    kinds = (x.shape, x.dtype), (weight.shape, weight.dtype), ((n,), weight.dtype)
    dx, dw, db = (plan.output(*kind) if need else None for kind, need in zip(kinds, needs, strict=True))
    if dx:
        add_product(plan, dx.view((m, k)), g, weight)
    if dw:
        add_product(plan, dw, g.transposed(), _as_rows(plan, x))
    if db:
        add_sum(plan, db, g)
    return dx, dw, db
