"""Where the tiles of Winograd's method lie, and the direct sums for those in which it would be inaccurate."""

from typing import NamedTuple

from autodiff.kernels.cpu.conv.slabs import Slabs, pack
from autodiff.kernels.cpu.conv.winograd_transforms import SPAN, TILE, copy_span, copy_tile
from autodiff.kernels.cpu.gemm.tile import PANEL_VECTORS
from autodiff.kernels.cpu.runtime import helper
from autodiff.kernels.cpu.simd import Pointer, Vector, call, keep_rolled, lanes, lanewise, load, null, splat, where


class Images(NamedTuple):
    """A batch's strides and size, where in it the first tile's window starts, and the elements to prefetch per tile."""

    image_step: int
    row_step: int
    column_step: int
    height: int
    width: int
    top: int
    left: int
    per_tile: int


class Tiles(NamedTuple):
    """The tiles of a batch, how many form a block, and the size of a plane of inputs, of filters and of outputs.

    Blocks hold whole periods. In each period, a plane is multiplied for the same tiles: see `list_needed_tiles`.
    The spread inputs of `kept` blocks of channels lie one after another.
    """

    total: int
    down: int
    across: int
    period: int
    block: int
    kept: int
    input_plane: int
    filter_plane: int
    output_plane: int


@helper
def place(images: Images, t: Tiles, tile: int) -> tuple:
    """A tile's image, and the row and column in it at which its window starts."""
    line = tile // t.across
    image = line // t.down
    return image, (line - image * t.down) * TILE + images.top, (tile - line * t.across) * TILE + images.left


@helper
def window(pixels: Pointer, images: Images, t: Tiles, tile: int, outside: Pointer) -> tuple:
    """A tile's place in a batch, as the transforms take it."""
    image, top, left = place(images, t, tile)
    corner = pixels + (image * images.image_step + top * images.row_step + left * images.column_step)
    return corner, images.row_step, images.column_step, top, images.height, left, images.width, outside


@lanewise
def _least(a: Vector, b: Vector, c: Vector, d: Vector) -> Vector:
    left, right = where(a < b, a, b), where(c < d, c, d)
    return where(left < right, left, right)


@helper
def _least_in_row(row: Pointer, columns: tuple) -> Vector:
    a, b, c, d = columns
    return _least(abs(load(row + a)), abs(load(row + b)), abs(load(row + c)), abs(load(row + d)))


@helper
def _sum_in_row(row: Pointer, columns: tuple) -> Vector:
    return load(row + columns[0]) + load(row + columns[1]) + load(row + columns[2])


@helper
def _inside(start: int, size: int, step: int) -> tuple:
    """The offsets of a tile's four lines. One that overhangs is replaced by the nearest that does not."""
    first, last = max(-start, 0), size - 1 - start
    return first * step, min(max(1, first), last) * step, min(2, last) * step, min(3, last) * step


@helper
def measure(planes: Pointer, plane: int, edges: tuple, results: tuple, n: int) -> tuple:
    """The size of a tile's planes, and the smallest of its `results`, a window. Both are summed over n columns.

    The planes mix all inputs, so each result has a rounding error in proportion to them, and any NaN that they hold.
    Every input reaches one of the nine at 0, near or ∞. `edges` say if the top, bottom, left and right ones are in use.
    """
    corner, row_step, column_step, top, height, left, width, _ = results
    rows, columns = _inside(top, height, row_step), _inside(left, width, column_step)
    down = (0 if edges[0] else SPAN * plane), SPAN * plane, (SPAN - 1 if edges[1] else 1) * SPAN * plane
    across = (0 if edges[2] else plane), plane, (SPAN - 1 if edges[3] else 1) * plane
    size, least = splat(planes, 0), splat(planes, 0)
    for j in range(0, n, lanes(planes)):
        keep_rolled()
        p, y = planes + min(j, n - lanes(planes)), corner + min(j, n - lanes(planes))
        size += abs(
            _sum_in_row(p + down[0], across) + _sum_in_row(p + down[1], across) + _sum_in_row(p + down[2], across)
        )
        upper = _least_in_row(y + rows[0], columns), _least_in_row(y + rows[1], columns)
        least += _least(upper[0], upper[1], _least_in_row(y + rows[2], columns), _least_in_row(y + rows[3], columns))
    return size, least


class Direct(NamedTuple):
    """One thread's means for the direct sums.

    `span` takes a copy of a tile's inputs. For each output, `places` has its offset in that copy, and `planes` that
    of a plane to hold it. `kernels` has each channel's height and width, beyond which its taps are only filling.
    `taps` has room for two lists of offsets.
    """

    product: int
    copy: int
    slab: Pointer
    span: Pointer
    zeros: Pointer
    queue: Pointer
    places: Pointer
    planes: Pointer
    kernels: Pointer
    taps: Pointer


@helper
def _list_taps(d: Direct, c: int, s: Slabs) -> tuple:
    """For the real taps of the slab from channel c: their offsets in the span and in the slab, and their number."""
    in_span, in_slab, count = d.taps, d.taps + s.taps * s.channel_block, 0
    for i in range(min(s.channel_block, s.channels - c)):
        for y in range(d.kernels[2 * (c + i)]):
            for x in range(d.kernels[2 * (c + i) + 1]):
                tap = s.taps - 1 - (3 * y + x) if s.transposed else 3 * y + x
                in_span[count] = (y * SPAN + x) * s.channel_block + i
                in_slab[count] = (i * s.taps + tap) * s.column_block
                count += 1
    return in_span, in_slab, count


@helper
def convolve_directly(
    operands: tuple, outputs: Pointer, tiles: Pointer, count: int, j: int, images: tuple, t: Tiles, s: Slabs, d: Direct
) -> None:
    """Overwrite the slab of columns from j, in the listed `tiles` of the target. `outputs` are planes to work in."""
    (source, weight, bias, target), n = operands, min(s.column_block, s.columns - j)
    span, width = (d.span, SPAN * s.channel_block, s.channel_block), PANEL_VECTORS * lanes(bias)
    for c in range(0, s.channels, s.channel_block):
        pack(d.copy, weight, d.slab, c, j, s)
        in_span, in_slab, depth = _list_taps(d, c, s)
        for i in range(count):
            copy_span(window(source + c, images[0], t, tiles[i], d.zeros), span, min(s.channel_block, s.channels - c))
            matrices = d.span, d.places, in_span, d.slab, in_slab, width, outputs + i * s.column_block, d.planes
            call(d.product, *matrices, TILE * TILE, n, depth, null(bias), c, d.queue)
    for i in range(count):
        sums = outputs + i * s.column_block, TILE * t.output_plane, t.output_plane
        copy_tile(sums, window(target + j, images[1], t, tiles[i], d.slab), n, bias + j)


@helper
def correlate_directly(
    x: Pointer, g: Pointer, filters: Pointer, piece: tuple, images: tuple, t: Tiles, s: Slabs, d: Direct
) -> None:
    """Fill the slab with the weight's gradient. `piece` is its first channel and column, and a range of tiles.

    `filters` are planes to work in.
    """
    c, j, first, stop = piece
    m, n = min(s.channel_block, s.channels - c), min(s.column_block, s.columns - j)
    span, width = (d.span, SPAN * s.channel_block, s.channel_block), PANEL_VECTORS * lanes(x)
    in_span, in_slab, rows = _list_taps(d, c, s)
    call(d.copy, d.zeros, 0, 0, d.slab, s.column_block, m * s.taps, n)
    for tile in range(first, stop):
        copy_span(window(x + c, images[0], t, tile, d.zeros), span, m)
        gradient = window(g + j, images[1], t, tile, d.zeros)
        copy_tile(gradient, (filters, TILE * t.filter_plane, t.filter_plane), n)
        # The outputs that overhang must not bring in a NaN of x.
        top, height, left, length = gradient[3:7]
        start, end = max(-left, 0), min(length - left, TILE)
        for y in range(max(-top, 0), min(height - top, TILE)):
            places, planes = d.places + (y * TILE + start), d.planes + (y * TILE + start)
            matrices = d.span, in_span, places, filters, planes, width, d.slab, in_slab
            call(d.product, *matrices, rows, n, end - start, null(x), 1, d.queue)
