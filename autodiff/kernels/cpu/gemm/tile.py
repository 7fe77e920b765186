"""The one matrix tile, which serves dense, convolution and recurrent layers.

    C[c_rows(i) + j] (+)= bias[j] + Σ_d A[a_rows(i) + a_depth(d)] · B[b_depth(d) + j]     i < m, j < n, d < k

Each of the four maps is a stride, or a table of offsets. With tables, A can be the patches of an image, in place.
B's columns come in panels of `panel_width`, `b_panel` apart: pass `panel_width` itself for a plain matrix.
The channelwise form is for depthwise convolution and small groups, which each read `reads` channels and write
`writes`. It reads A[a_rows(i) + a_depth(d) + j // writes * reads] instead.
The last argument is null, or a queue from `prefetch`, which the product works off as it goes.

Sums and the bias are float32 or float64. Any of A, B and C may hold 16-bit floats, which are widened as they are read
and rounded as they are written. Or A and B both hold pairs from `packing`, which double the rate; their offsets and k
then count pairs.
"""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np
from llvmlite import ir

from autodiff.kernels.cpu.blocking import CHANNELWISE_TILES, TILES
from autodiff.kernels.cpu.runtime import helper, kernel, routine
from autodiff.kernels.cpu.runtime.prefetch import clear, fetch_some, set_pace
from autodiff.kernels.cpu.simd import Pointer, address_of, lanes, lanes_of, null
from autodiff.kernels.cpu.simd.codegen import INT32, INT64, Lanes, Mask, first_lanes, write
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, Variable, cell, emitter, for_range, while_loop
from autodiff.kernels.cpu.simd.pairs import add_products, sum_dtype
from autodiff.kernels.cpu.simd.target import TARGET

TILE_ROWS, PANEL_VECTORS = TILES[0]
_MOST_ROWS = max(TILES)[0]


def panel_width(dtype: np.dtype) -> int:
    """How many columns the widest tile covers. In a kernel: `PANEL_VECTORS * lanes(pointer)`."""
    return PANEL_VECTORS * lanes_of(dtype)


class _Columns:
    """One vector of a tile's columns in memory. If it is partial, `used` says how many of its lanes count.

    Without masked moves, the lanes past those repeat the last column, so that the loop over the depth has no branches.
    """

    def __init__(self, model: Address, used: Int | None, reads: int = 1, writes: int = 1) -> None:
        self.picks = [lane // writes * reads for lane in range(model.lanes)]
        self.loaded = 1 << self.picks[-1].bit_length()
        self.mask: Mask | None = None
        self.offsets: list[Int] = []
        if used is None and self.picks[-1] + 1 == self.loaded:
            return
        last = Int(model.builder, model.lanes - 1) if used is None else used.at_most(model.lanes) - 1
        if TARGET.has_masked_moves:
            self.mask = first_lanes(model.builder, (last // writes * reads + 1).value, self.loaded)
        else:
            self.offsets = [last.at_most(lane) // writes * reads for lane in range(model.lanes - (used is not None))]

    def read(self, at: Address) -> Lanes:
        builder = at.builder
        if not self.offsets:
            vector = at.read(self.loaded, self.mask)
            return vector if self.picks == [*range(self.loaded)] else vector.shuffle(vector, self.picks)
        value = ir.VectorType(at.stored, at.lanes)(None)
        for lane, offset in enumerate(self.offsets):
            value = builder.insert_element(value, builder.load((at + offset).value), INT32(lane))
        return at.decoded(Lanes(builder, value))

    def write(self, at: Address, vector: Lanes) -> None:
        vector = at.encoded(vector)
        if not self.offsets:
            write(at.value, vector, self.mask)
        for lane, offset in enumerate(self.offsets):
            at.builder.store(at.builder.extract_element(vector.value, INT32(lane)), (at + offset).value)


def _opaque(number: Int) -> Int:
    """The same number, of which LLVM knows nothing."""
    return Int(number.builder, number.builder.asm(ir.FunctionType(INT64, [INT64]), "", "=r,0", [number.value], False))


def _forbid_copies(latch: ir.Block) -> None:
    """Keep the loop that ends in block `latch` as it is. Unrolled, it spills its sums, and runs at half the speed."""
    module = latch.module
    loop = module.add_metadata([latch.name])
    bans = [module.add_metadata([f"llvm.loop.{name}.disable"]) for name in ("unroll", "unswitch.partial")]
    loop.operands = (loop, *bans)
    latch.terminator.set_metadata("llvm.loop", loop)


@contextlib.contextmanager
def _along_depth(builder: Builder, k: Int, stretch: Int, queue: Address | None) -> Iterator[Int]:
    """Emit a loop over the depth, which stops to fetch from the queue before each `stretch` of it."""
    latches = []
    with contextlib.ExitStack() as outer:
        start, stop = k.like(0), k
        if queue:
            start = outer.enter_context(for_range(0, k, stretch))
            stop = (start + stretch).at_most(k)
            with builder.if_then((address_of(builder, queue) != 0).value):
                fetch_some.emit(builder, queue)
        with for_range(start, stop) as depth:
            yield depth
            latches.append(builder.block)
        latches += [builder.block] if queue else []
    for latch in latches:
        _forbid_copies(latch)


def _emit_tile(builder: Builder, tile: tuple, args: tuple, first: Int) -> None:
    """Rows from `first` on, in registers. Past row m the last row is computed and stored again."""
    a, a_rows, a_depth, b, b_depth, c, c_rows, m, _, k, bias, add, stretch, queue = args
    (height, columns, groups, reads, writes), count = tile, a.lanes

    def offset(offsets: Int | Address, index: Int) -> Int:
        return offsets * index if isinstance(offsets, Int) else offsets[index]

    def vectors(pointer: Address) -> list[Lanes]:
        return [column.read(pointer + j * count) for j, column in enumerate(columns)]

    def factors(pointer: Address) -> list[Lanes]:
        if reads:
            return [group.read(pointer + j * count // writes * reads) for j, group in enumerate(groups)]
        return [Lanes.splat(builder, pointer.get(), count)] * len(columns)

    rows = [(first + i).at_most(m - 1) for i in range(height)]
    lefts = [a + offset(a_rows, row) for row in rows]
    zero = Lanes.splat(builder, c.element(0), count).value
    sums = [[cell(builder, zero.type, zero) for _ in columns] for _ in rows]
    stepped = Variable(k.like(0))
    with _along_depth(builder, k, stretch, queue) as depth:
        right = vectors(b + offset(b_depth, depth))
        if isinstance(a_depth, Int):
            # One index for all rows. LLVM would step a pointer for each, which on NEON loses the multiplies by lane.
            along = stepped.get()
            stepped.set(_opaque(along + a_depth))
        else:
            along = a_depth[depth]
        for left, places in zip(lefts, sums, strict=True):
            for factor, vector, place in zip(factors(left + along), right, places, strict=True):
                builder.store(add_products(vector.wrap(builder.load(place)), factor, vector).value, place)

    def add_to(places: list, addends: list[Lanes]) -> None:
        for place, addend in zip(places, addends, strict=True):
            builder.store((addend + addend.wrap(builder.load(place))).value, place)

    with builder.if_then((address_of(builder, bias) != 0).value):
        addends = vectors(bias)
        for places in sums:
            add_to(places, addends)
    targets = [c + offset(c_rows, row) for row in rows]
    with builder.if_then((add != 0).value):
        for target, places in zip(targets, sums, strict=True):
            add_to(places, vectors(target))
    for target, places in zip(targets, sums, strict=True):
        for j, (column, place) in enumerate(zip(columns, places, strict=True)):
            column.write(target + j * count, Lanes(builder, builder.load(place)))


def _strips(tiles: tuple) -> Iterator[tuple[int, list[int], bool]]:
    """Each width of these tiles, with its heights and whether its last vector may be partial.

    Masks are free only where they have registers. Without masked moves, even one vector is better taken whole.
    """
    for width, group in itertools.groupby(tiles, key=lambda tile: tile[1]):
        heights = [height for height, _ in group]
        if width == 1 and not TARGET.has_masked_moves:
            yield width, heights, False
        yield width, heights, width == 1 or TARGET.has_mask_registers


@emitter
def _strip(builder: Builder, args: tuple, reads: int, writes: int) -> Int:
    """All rows of as many leading columns as the widest tile that fits covers. Returns that number of columns."""
    a, (m, n) = args[0], args[7:9]
    row, covered, done = Variable(m.like(0)), Variable(n.like(0)), builder.append_basic_block()
    for width, heights, partial in _strips(CHANNELWISE_TILES if reads else TILES):
        before_last = (width - 1) * a.lanes
        with builder.if_then((n > before_last + (0 if partial else a.lanes - 1)).value):
            used = [*[None] * (width - 1), n - before_last if partial else None]
            columns = [_Columns(a, lanes) for lanes in used]
            groups = [_Columns(a, lanes, reads, writes) for lanes in used if reads]
            # Each height runs for as long as more rows are left than the next one would take.
            for height, shorter in zip(heights, [*heights[1:], 0], strict=True):
                with while_loop(builder, lambda shorter=shorter: m - row.get() > shorter):  # type: ignore[misc]
                    _emit_tile(builder, (height, columns, groups, reads, writes), args, row.get())
                    row.set(row.get() + height)
            covered.set(n.like(width * a.lanes))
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
    queue: Pointer,
) -> None:
    """The product in this module's docstring. `bias` may be null; with `add`, C's old values count too."""
    width, j = PANEL_VECTORS * lanes(a), 0
    stretch = set_pace(queue, max(m // _MOST_ROWS, 1) * ((n + width - 1) // width), k) if address_of(queue) else k
    while j < n:
        columns = b + j // width * b_panel + j % width
        start = bias + j if address_of(bias) else null(bias)
        offered = _next_columns(n - j, lanes(a)) if b_panel == width else n - j
        operands = a, a_rows, a_depth, columns, b_depth, c + j, c_rows, m, offered, k, start, add, stretch, queue
        j += _strip(operands, 0, 1)
    if address_of(queue):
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


def product_routine(
    dtype: np.dtype,
    tables: bool = False,
    channelwise: tuple[int, ...] = (),
    right: np.dtype | None = None,
    result: np.dtype | None = None,
) -> int:
    """The address of `product`, for `call`. Its four maps are all strides, or all tables of int64.

    A has `dtype`, and so has B unless it is of `right`. C has that of the sums, unless it is of `result`.
    `channelwise` is (reads, writes), for that form.
    """
    offsets, sums = "int64" if tables else int, sum_dtype(dtype)
    b, c = dtype if right is None else right, sums if result is None else result
    parameters = dtype, offsets, offsets, b, offsets, int, c, offsets, int, int, int, sums, int, "int64"
    return routine(channelwise_product if channelwise else product, *parameters, constants=channelwise)
