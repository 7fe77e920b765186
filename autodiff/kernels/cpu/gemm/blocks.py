"""The kernel of large products, which takes them to the matrix tile in blocks that fit the cache."""

from typing import NamedTuple

from autodiff.kernels.cpu.gemm.epilogue import finish_from
from autodiff.kernels.cpu.gemm.packing import depth_step, packed_depth
from autodiff.kernels.cpu.gemm.tile import PANEL_VECTORS, TILE_ROWS
from autodiff.kernels.cpu.loops.copying import locate
from autodiff.kernels.cpu.runtime import helper, kernel, share
from autodiff.kernels.cpu.runtime.prefetch import clear, want_matrix
from autodiff.kernels.cpu.simd import Pointer, address_of, call, lanes, null


class Right(NamedTuple):
    """B, whose panels of columns lie `panel` apart. The tile reads it where it lies, unless it `needs_packing`."""

    start: Pointer
    depth: int
    column: int
    panel: int
    needs_packing: bool


class Sums(NamedTuple):
    """Where the tile writes: C, or a matrix that lies as C does; or else a block for each part, `gap` apart."""

    start: Pointer
    row: int
    gap: int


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
    (product, pack_a, pack_b), (a, b, c, bias, epilogue), (packed_a, packed_b, sums, queue) = (
        routines,
        operands,
        scratch,
    )
    width, m, k, pair = PANEL_VECTORS * lanes(a), block.m, block.k, depth_step(packed_a)
    # Operands go to the tile as addresses, since those that are packed may have another dtype.
    rows, a_row, a_depth, depth = address_of(a + block.a), p.a_row // pair, p.a_depth, packed_depth(packed_a, k)
    if p.pack_a and p.a_row == 1:
        rows, a_row, a_depth = address_of(packed_a), 1, p.row_block
        call(pack_a, a + block.a, p.a_depth, 1, packed_a, a_depth, k, m)
    elif p.pack_a:
        rows, a_row, a_depth = address_of(packed_a), p.depth_block // pair + lanes(a), 1
        call(pack_a, a + block.a, p.a_row, p.a_depth, packed_a, a_row, m, k)
    step = width if b.needs_packing or b.panel != width or sums.gap else p.column_block
    turns = (block.n + step - 1) // step
    for turn in range(turns):
        j, n = turn * step, min(step, block.n - turn * step)
        columns, b_depth = address_of(b.start + (block.b + turn * b.panel)), b.depth
        later, done = (block, turn + 1) if turn + 1 < turns else (ahead, 0)
        if p.fetches[0]:
            want_matrix(queue, a + ahead.a, ahead.m, p.a_row, ahead.k, p.a_depth, (turn, turn + 1, turns))
        if p.fetches[1] and not later.above:
            source, lines = b.start + (later.b + done * b.panel), packed_depth(b.start, later.k)
            want_matrix(queue, source, lines, b.depth, min(step, later.n - done * step), b.column, (0, 1, 1))
        if p.fetches[2]:
            want_matrix(queue, c + ahead.c, ahead.m, p.c_row, ahead.n, 1, (turn, turn + 1, turns))
        if p.fetches[3] and block.d + k == p.k:
            want_matrix(queue, epilogue[3] + (block.c + j), m, p.c_row, n, 1, (0, 1, 1))
        if b.needs_packing:
            # A panel that no other block reads makes way for the next, and so stays in the cache.
            panel = packed_b + (j * depth if block.above or block.below else 0)
            if not block.above:
                call(pack_b, columns, b.depth, b.column, panel, width, k, n)
            columns, b_depth = address_of(panel), width
        start = bias + (block.j + j) if block.d == 0 and address_of(bias) else null(bias)
        target = sums.start + (0 if sums.gap else block.c + j), sums.row
        matrices = rows, a_row, a_depth, columns, b_depth, width, target[0], target[1]
        call(product, *matrices, m, n, depth, start, p.add | (block.d > 0), queue)
        # Panel by panel: along whole rows, the processor would prefetch lines that the next part is writing.
        if block.d + k == p.k:
            finish_from(epilogue, target, c, block.c + j, block.j + j, null(queue), p.c_row, m, n)


@kernel
def multiply(part: int, parts: int, routines: tuple, operands: tuple, spaces: tuple, axes: Pointer, p: Product) -> None:
    """Blocks of B, packed, meet blocks of A while both are in the L2 cache.

    Each part takes an equal area of the result: down one strip, and on into the next. A block waits until the next
    one is known, which it then prefetches.
    """
    b, step, (space, size, a_start, sums, queue, words) = operands[1], lanes(operands[0]), spaces
    own, width = Sums(sums.start + part * sums.gap, sums.row, sums.gap), PANEL_VECTORS * step
    scratch = space + (part * size + a_start), space + part * size, own, queue + part * words
    if address_of(queue):
        clear(scratch[3])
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
                    rows = in_a + i * p.a_row + d * p.a_depth
                    starts = rows, columns + packed_depth(b.start, d) * b.depth, in_c + i * p.c_row + j
                    block = Block(starts[0], starts[1], starts[2], j, d, m, n, k, i - top, bottom - i - m)
                    _multiply_block(waiting, block, routines, operands, scratch, p)
                    waiting = block
    _multiply_block(waiting, nothing, routines, operands, scratch, p)
