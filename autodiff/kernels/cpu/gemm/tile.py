"""The one matrix tile, which serves dense, convolution and recurrent layers.

    C[c_rows(i) + j] (+)= bias[j] + Σ_d A[a_rows(i) + a_depth(d)] · B[b_depth(d) + j]     i < m, j < n, d < k

Each of the four maps is a stride, or a table of offsets. With tables, A can be the patches of an image, in place.
B's columns come in panels of `panel_width`, `b_panel` apart: pass `panel_width` itself for a plain matrix.
The channelwise form is for depthwise convolution and small groups, which each read `reads` channels and write
`writes`. It reads A[a_rows(i) + a_depth(d) + j // writes * reads] instead.
With tables, the last argument is a queue from `prefetch`, which the product works off as it goes.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from autodiff.kernels.cpu.blocking import TILES
from autodiff.kernels.cpu.runtime import helper, kernel, routine
from autodiff.kernels.cpu.runtime.prefetch import clear, fetch_some, set_pace
from autodiff.kernels.cpu.simd import Pointer, address_of, lanes, lanes_of, null
from autodiff.kernels.cpu.simd.codegen import INT64, Lanes, call_llvm, first_lanes, read, write
from autodiff.kernels.cpu.simd.target import TARGET
from autodiff.kernels.cpu.simd.vectors import element_of

TILE_ROWS, PANEL_VECTORS = TILES[0]
_MOST_ROWS = max(TILES)[0]


def panel_width(dtype: np.dtype) -> int:
    """How many columns the widest tile covers. In a kernel: `PANEL_VECTORS * lanes(pointer)`."""
    return PANEL_VECTORS * lanes_of(dtype)


def _is_masked(width: int) -> bool:
    """Whether the last vector of a tile may be partly filled. Masks are free only where they have registers."""
    return width == 1 or TARGET.has_mask_registers


def _forbid_unrolling(latch: Any) -> None:
    """Unrolled, the loop that ends in block `latch` spills its sums, and runs at under half the speed."""
    loop = latch.module.add_metadata([latch.name])
    loop.operands = (loop, latch.module.add_metadata(["llvm.loop.unroll.disable"]))
    latch.terminator.set_metadata("llvm.loop", loop)


def _factors(builder: Any, element: Any, count: int, columns: list, reads: int, writes: int) -> Callable:
    """A function from a place in A to a vector for each of `columns`, which are how many lanes count, or None."""
    if not reads:
        return lambda at: [Lanes.splat(builder, builder.load(at), count)] * len(columns)
    picks = [lane // writes * reads for lane in range(count)]
    loaded = 1 << picks[-1].bit_length()

    def mask(used: Any) -> Lanes | None:
        if used is None and picks[-1] + 1 == loaded:
            return None
        used = call_llvm(builder, "llvm.smin.i64", INT64, used or INT64(count), INT64(count))
        last_pick = builder.mul(builder.udiv(builder.sub(used, INT64(1)), INT64(writes)), INT64(reads))
        return first_lanes(builder, builder.add(last_pick, INT64(1)), loaded)

    masks = [mask(used) for used in columns]

    def factors(at: Any) -> list[Lanes]:
        places = [builder.gep(at, [INT64(j * count // writes * reads)]) for j in range(len(columns))]
        found = [read(builder, place, element, loaded, mask) for place, mask in zip(places, masks, strict=True)]
        return [vector.shuffle(vector, picks) for vector in found]

    return factors


@contextlib.contextmanager
def _along_depth(builder: Any, k: Any, stretch: Any, fetch: Callable | None) -> Iterator[Any]:
    """Emit a loop over the depth, which stops to `fetch` before each `stretch` of it."""
    with contextlib.ExitStack() as outer:
        start, stop = INT64(0), k
        if fetch:
            start, _ = outer.enter_context(cgutils.for_range_slice(builder, start, k, stretch))
            stop = call_llvm(builder, "llvm.smin.i64", INT64, builder.add(start, stretch), k)
            fetch()
        with cgutils.for_range(builder, stop, start=start) as loop:
            yield loop.index
            latch = builder.block
        _forbid_unrolling(latch)


def _emit_tile(builder: Any, element: Any, count: int, tile: tuple, args: Any, first: Any, fetch: Any) -> None:
    """Rows from `first` on, in registers. Past row m the last row is computed and stored again."""
    a, a_rows, a_depth, b, b_depth, c, c_rows, m, n, k, bias, add, stretch, _ = args
    height, width, reads, writes = tile

    def move(pointer: Any, offsets: Any, index: Any) -> Any:
        distance = builder.mul(offsets, index) if offsets.type == INT64 else builder.load(builder.gep(offsets, [index]))
        return builder.gep(pointer, [distance])

    def vectors(pointer: Any) -> list[Lanes]:
        places = [builder.gep(pointer, [INT64(j * count)]) for j in range(width)]
        return [read(builder, place, element, count, mask) for place, mask in zip(places, masks, strict=True)]

    tail = builder.sub(n, INT64((width - 1) * count)) if _is_masked(width) else None
    masks = [*[None] * (width - 1), tail and first_lanes(builder, tail, count)]
    last = builder.sub(m, INT64(1))
    rows = [call_llvm(builder, "llvm.smin.i64", INT64, builder.add(first, INT64(i)), last) for i in range(height)]
    lefts = [move(a, a_rows, row) for row in rows]
    factors_at = _factors(builder, element, count, [*[None] * (width - 1), tail], reads, writes)
    zero = Lanes.splat(builder, element(0), count).value
    sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(width)] for _ in rows]
    with _along_depth(builder, k, stretch, fetch) as depth:
        right = vectors(move(b, b_depth, depth))
        for left, cells in zip(lefts, sums, strict=True):
            factors = factors_at(move(left, a_depth, depth))
            for factor, vector, cell in zip(factors, right, cells, strict=True):
                builder.store(factor.call("fmuladd", vector, vector.wrap(builder.load(cell))).value, cell)

    def add_to(cells: list, addends: list[Lanes]) -> None:
        for cell, addend in zip(cells, addends, strict=True):
            builder.store((addend + addend.wrap(builder.load(cell))).value, cell)

    with builder.if_then(cgutils.is_not_null(builder, bias)):
        addends = vectors(bias)
        for cells in sums:
            add_to(cells, addends)
    targets = [move(c, c_rows, row) for row in rows]
    with builder.if_then(builder.icmp_signed("!=", add, INT64(0))):
        for target, cells in zip(targets, sums, strict=True):
            add_to(cells, vectors(target))
    for target, cells in zip(targets, sums, strict=True):
        for j, cell in enumerate(cells):
            write(builder.gep(target, [INT64(j * count)]), Lanes(builder, builder.load(cell)), masks[j])


@intrinsic(prefer_literal=True)
def _strip(typing: Any, arguments: types.Type, reads: types.Type, writes: types.Type) -> tuple:
    """All rows of as many leading columns as the widest tile that fits covers. Returns that number of columns."""
    element, count = element_of(arguments[0]), 8 * TARGET.vector_bytes // arguments[0].dtype.bitwidth

    def emit(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        args = cgutils.unpack_tuple(builder, packed[0])
        (m, n), fetch = args[7:9], None
        if arguments[-1] != types.none:
            kind = typing.resolve_value_type(fetch_some)
            function = context.get_function(kind, kind.get_call_type(typing, (arguments[-1],), {}))
            fetch = functools.partial(function, builder, args[-1:])
        row, covered = cgutils.alloca_once_value(builder, INT64(0)), cgutils.alloca_once(builder, INT64)
        done = builder.append_basic_block()
        for width, tiles in itertools.groupby(TILES, key=lambda tile: tile[1]):
            heights = [height for height, _ in tiles]
            with builder.if_then(
                builder.icmp_signed(">=", n, INT64((width - 1) * count + 1 if _is_masked(width) else width * count))
            ):
                # Each height runs for as long as more rows are left than the next one would take.
                for height, shorter in zip(heights, [*heights[1:], 0], strict=True):
                    test, body, after = (builder.append_basic_block() for _ in range(3))
                    builder.branch(test)
                    builder.position_at_end(test)
                    first = builder.load(row)
                    builder.cbranch(builder.icmp_signed(">", builder.sub(m, first), INT64(shorter)), body, after)
                    builder.position_at_end(body)
                    tile = height, width, reads.literal_value, writes.literal_value
                    _emit_tile(builder, element, count, tile, args, first, fetch)
                    builder.store(builder.add(first, INT64(height)), row)
                    builder.branch(test)
                    builder.position_at_end(after)
                builder.store(INT64(width * count), covered)
                builder.branch(done)
        builder.unreachable()
        builder.position_at_end(done)
        return builder.load(covered)

    return types.int64(arguments, reads, writes), emit


@helper
def _next_columns(left: int, step: int) -> int:
    """How many of the columns that are left to offer the tile: a last strip of one vector would be slow."""
    lone = PANEL_VECTORS > 2 and PANEL_VECTORS * step < left <= (PANEL_VECTORS + 1) * step
    return (PANEL_VECTORS - 1) * step if lone else left


@kernel
def product(
    a: Pointer,
    a_rows: Pointer | int,
    a_depth: Pointer | int,
    b: Pointer,
    b_depth: Pointer | int,
    b_panel: int,
    c: Pointer,
    c_rows: Pointer | int,
    m: int,
    n: int,
    k: int,
    bias: Pointer,
    add: int,
    queue: Pointer | None,
) -> None:
    """The product in this module's docstring. `bias` may be null; with `add`, C's old values count too."""
    width, j = PANEL_VECTORS * lanes(a), 0
    stretch = k if queue is None else set_pace(queue, max(m // _MOST_ROWS, 1) * ((n + width - 1) // width), k)
    while j < n:
        columns = b + j // width * b_panel + j % width
        start = bias + j if address_of(bias) else null(bias)
        offered = _next_columns(n - j, lanes(a)) if b_panel == width else n - j
        operands = a, a_rows, a_depth, columns, b_depth, c + j, c_rows, m, offered, k, start, add, stretch, queue
        j += _strip(operands, 0, 1)
    if queue is not None:
        clear(queue)


@kernel
def channelwise_product(
    a: Pointer,
    a_rows: Pointer | int,
    a_depth: Pointer | int,
    b: Pointer,
    b_depth: Pointer | int,
    b_panel: int,
    c: Pointer,
    c_rows: Pointer | int,
    m: int,
    n: int,
    k: int,
    bias: Pointer,
    add: int,
    queue: Pointer,
    reads: int,
    writes: int,
) -> None:
    """`product` in its channelwise form. B is a plain matrix, and the constant `writes` divides a vector.

    It leaves the queue alone.
    """
    j = 0
    while j < n:
        start = bias + j if address_of(bias) else null(bias)
        operands = a + j // writes * reads, a_rows, a_depth, b + j, b_depth, c + j, c_rows, m, n - j, k, start, add
        j += _strip((*operands, k, None), reads, writes)


def product_routine(dtype: np.dtype, tables: bool = False, channelwise: tuple[int, ...] = ()) -> int:
    """The address of `product`, for `call`. Its four maps are all strides, or all tables of int64.

    `channelwise` is (reads, writes), for that form.
    """
    offsets = "int64" if tables else int
    body = channelwise_product if channelwise else product
    parameters = dtype, offsets, offsets, dtype, offsets, int, dtype, offsets, int, int, int, dtype, int
    if tables:
        return routine(body, *parameters, "int64", constants=channelwise)
    return routine(body, *parameters, constants=(None,))
