"""The one matrix tile, which serves dense, convolution and recurrent layers.

    C[c_rows(i) + j] (+)= bias[j] + Σ_d A[a_rows(i) + a_depth(d)] · B[b_depth(d) + j]     i < m, j < n, d < k

Each of the four maps is a stride, or a table of offsets. With tables, A can be the patches of an image, in place.
B's columns come in panels of `panel_width`, `b_panel` apart: pass `panel_width` itself for a plain matrix.
The channelwise form is for depthwise convolution and small groups, which each read `reads` channels and write
`writes`. It reads A[a_rows(i) + a_depth(d) + j // writes * reads] instead.
With tables, the last argument is a queue from `prefetch`, which the product works off as it goes.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from autodiff.kernels.cpu.blocking import TILES
from autodiff.kernels.cpu.runtime import helper, kernel, routine
from autodiff.kernels.cpu.runtime.prefetch import clear, fetch_some, set_pace
from autodiff.kernels.cpu.simd import Pointer, address_of, lanes, lanes_of, null
from autodiff.kernels.cpu.simd.codegen import INT64, Lanes, Mask, call_llvm, first_lanes, read, write
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, Variable, cell, emitter, for_range, while_loop
from autodiff.kernels.cpu.simd.target import TARGET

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

    def mask(used: Any) -> Mask | None:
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
def _along_depth(builder: Builder, k: Int, stretch: Int, queue: Address | None) -> Iterator[Int]:
    """Emit a loop over the depth, which stops to fetch from the queue before each `stretch` of it."""
    with contextlib.ExitStack() as outer:
        start, stop = k.like(0), k
        if queue:
            start = outer.enter_context(for_range(0, k, stretch))
            stop = (start + stretch).at_most(k)
            fetch_some.emit(builder, queue)
        with for_range(start, stop) as depth:
            yield depth
            latch = builder.block
        _forbid_unrolling(latch)


def _emit_tile(builder: Builder, tile: tuple, args: tuple, first: Int) -> None:
    """Rows from `first` on, in registers. Past row m the last row is computed and stored again."""
    a, a_rows, a_depth, b, b_depth, c, c_rows, m, n, k, bias, add, stretch, queue = args
    (height, width, reads, writes), element, count = tile, a.element, a.lanes

    def move(pointer: Address, offsets: Int | Address, index: Int) -> Address:
        return pointer + (offsets * index if isinstance(offsets, Int) else offsets[index])

    def vectors(pointer: Address) -> list[Lanes]:
        return [read(builder, (pointer + j * count).value, element, count, mask) for j, mask in enumerate(masks)]

    tail = (n - (width - 1) * count).value if _is_masked(width) else None
    masks = [*[None] * (width - 1), tail and first_lanes(builder, tail, count)]
    rows = [(first + i).at_most(m - 1) for i in range(height)]
    lefts = [move(a, a_rows, row) for row in rows]
    factors_at = _factors(builder, element, count, [*[None] * (width - 1), tail], reads, writes)
    zero = Lanes.splat(builder, element(0), count).value
    sums = [[cell(builder, zero.type, zero) for _ in range(width)] for _ in rows]
    with _along_depth(builder, k, stretch, queue) as depth:
        right = vectors(move(b, b_depth, depth))
        for left, places in zip(lefts, sums, strict=True):
            factors = factors_at(move(left, a_depth, depth).value)
            for factor, vector, place in zip(factors, right, places, strict=True):
                builder.store(factor.call("fmuladd", vector, vector.wrap(builder.load(place))).value, place)

    def add_to(places: list, addends: list[Lanes]) -> None:
        for place, addend in zip(places, addends, strict=True):
            builder.store((addend + addend.wrap(builder.load(place))).value, place)

    with builder.if_then((address_of(builder, bias) != 0).value):
        addends = vectors(bias)
        for places in sums:
            add_to(places, addends)
    targets = [move(c, c_rows, row) for row in rows]
    with builder.if_then((add != 0).value):
        for target, places in zip(targets, sums, strict=True):
            add_to(places, vectors(target))
    for target, places in zip(targets, sums, strict=True):
        for j, place in enumerate(places):
            write((target + j * count).value, Lanes(builder, builder.load(place)), masks[j])


@emitter
def _strip(builder: Builder, args: tuple, reads: int, writes: int) -> Int:
    """All rows of as many leading columns as the widest tile that fits covers. Returns that number of columns."""
    count, (m, n) = args[0].lanes, args[7:9]
    row, covered, done = Variable(m.like(0)), Variable(n.like(0)), builder.append_basic_block()
    for width, tiles in itertools.groupby(TILES, key=lambda tile: tile[1]):
        heights = [height for height, _ in tiles]
        with builder.if_then((n > ((width - 1) * count if _is_masked(width) else width * count - 1)).value):
            # Each height runs for as long as more rows are left than the next one would take.
            for height, shorter in zip(heights, [*heights[1:], 0], strict=True):
                with while_loop(builder, lambda shorter=shorter: m - row.get() > shorter):  # type: ignore[misc]
                    _emit_tile(builder, (height, width, reads, writes), args, row.get())
                    row.set(row.get() + height)
            covered.set(n.like(width * count))
            builder.branch(done)
    builder.unreachable()
    builder.position_at_end(done)
    return covered.get()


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
