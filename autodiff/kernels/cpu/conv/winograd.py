"""3×3 convolution at stride 1 by Winograd's F(4×4, 3×3), with a quarter of the multiplications.

Images are cut into tiles of 4×4 outputs. A block of tiles and a slab of the weight are each spread over 36 planes,
multiplied plane by plane, and gathered again, all in one thread's cache. Where the planes dwarf a result, as
beside an outlier or a NaN, rounding has swamped it, and that tile is summed again directly.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.cpu import blocking
from autodiff.kernels.cpu.conv import sublayers, winograd_tiles
from autodiff.kernels.cpu.conv import winograd_transforms as transforms
from autodiff.kernels.cpu.conv.slabs import Problem, Slabs, best_portions, even_block, pack, summed, unpack, want_slab
from autodiff.kernels.cpu.conv.winograd_tiles import Direct, Images, Tiles, measure, window
from autodiff.kernels.cpu.conv.winograd_transforms import PLANES, SPAN, TILE
from autodiff.kernels.cpu.gemm.tile import PANEL_VECTORS, product_routine
from autodiff.kernels.cpu.loops.copying import channels_adjacent, copy_routine
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, share
from autodiff.kernels.cpu.runtime.prefetch import clear, extent, queues, want
from autodiff.kernels.cpu.simd import Pointer, call, lanes, lanes_of, null, total
from autodiff.kernels.tuning import WINOGRAD_RANGE
from autodiff.kernels.windows import Convolution

# Where each output's window starts among the inputs of its tile.
_PLACES = np.arange(PLANES).reshape(SPAN, SPAN)[:TILE, :TILE]


@helper
def _want_block(queue: Pointer, pixels: Pointer, images: Images, t: Tiles, tile: int, plane: int) -> None:
    """One plane's share of the block at `tile`. Its windows reach a line of tiles further than its own share."""
    count = t.block * images.per_tile // PLANES
    start = (tile + t.across) * images.per_tile + plane * count
    want(queue, pixels, start, start + count)


@kernel
def convolve_tiles(
    part: int,
    parts: int,
    routines: tuple,
    operands: tuple,
    scratch: tuple,
    tables: tuple,
    images: tuple,
    t: Tiles,
    s: Slabs,
    slack: float,
) -> None:
    """Each part has a range of tiles and of columns. It spreads a slab again only if another has replaced it.

    `slack` is added to each column's smallest output before that is compared with the planes.
    """
    (product, copy), (source, weight, bias, target, zeros) = routines, operands
    spaces, ends, queue, words = scratch[:4]
    queue += part * words
    clear(queue)
    counts, input_tiles, output_tiles, channels, filter_rows, places, output_planes, kernels = tables
    slab, width, pitch = spaces + part * ends[4], PANEL_VECTORS * lanes(bias), s.column_block
    filters, outputs, inputs = slab + ends[0], slab + ends[1], slab + ends[2]
    span, swamped = slab + ends[3], scratch[4] + part * scratch[5]
    direct = Direct(product, copy, slab, span, zeros, queue, places, output_planes, kernels, swamped + t.block)
    first, stop = share(t.total // t.period, part % s.portions, s.portions)
    left, right = share((s.columns - 1) // pitch + 1, part // s.portions, parts // s.portions)
    # The transposed convolution reads the taps backwards.
    taps = (slab + 8 * pitch, -3 * pitch, -pitch) if s.transposed else (slab, 3 * pitch, pitch)
    held = -1
    for tile in range(first * t.period, stop * t.period, t.block):
        m = min(t.block, stop * t.period - tile)
        periods = m // t.period
        for j in range(left * pitch, right * pitch, pitch):
            n = min(pitch, s.columns - j)
            for c in range(0, s.channels, s.channel_block):
                k, own = min(s.channel_block, s.channels - c), inputs + c // s.channel_block * PLANES * t.input_plane
                if j == left * pitch:
                    for i in range(m):
                        planes = own + i * s.channel_block, SPAN * t.input_plane, t.input_plane
                        transforms.spread_input(window(source + c, images[0], t, tile + i, zeros), planes, k)
                if held != j * s.channels + c:
                    held = j * s.channels + c
                    pack(copy, weight, slab, c, j, s)
                    for i in range(k):
                        planes = filters + i * pitch, SPAN * t.filter_plane, t.filter_plane
                        transforms.spread_filter((taps[0] + i * s.taps * pitch, taps[1], taps[2]), planes, n)
                for plane in range(PLANES):
                    if c + k < s.channels:
                        want_slab(queue, weight, c + k, j, s, plane, PLANES)
                    elif j + pitch < right * pitch:
                        want_slab(queue, weight, 0, j + pitch, s, plane, PLANES)
                    else:
                        _want_block(queue, source, images[0], t, tile + m, plane)
                        _want_block(queue, target, images[1], t, tile, plane)
                    a, b = own + plane * t.input_plane, filters + plane * t.filter_plane
                    sums = outputs + plane * t.output_plane
                    a_rows, sum_rows = input_tiles + plane * t.block, output_tiles + plane * t.block
                    rows = periods * counts[plane]
                    matrices = a, a_rows, channels, b, filter_rows, width, sums, sum_rows
                    call(product, *matrices, rows, n, k, null(a), c, queue)
            # Outputs beyond the image go to the packed slab, which is no longer needed.
            count = 0
            for i in range(m):
                planes = outputs + i * pitch, SPAN * t.output_plane, t.output_plane
                results = window(target + j, images[1], t, tile + i, slab)
                transforms.gather_output(planes, results, n, bias + j)
                top, height, start, length = results[3:7]
                edges = top >= 0, top + TILE <= height, start >= 0, start + TILE <= length
                size, least = measure(planes[0], t.output_plane, edges, results, n)
                swamped[count] = tile + i
                count += not total(least - size * (1 / WINOGRAD_RANGE)) + slack * n >= 0
            if count:
                winograd_tiles.convolve_directly(operands[:4], outputs, swamped, count, j, images, t, s, direct)


@kernel
def correlate_tiles(
    part: int,
    parts: int,
    routines: tuple,
    operands: tuple,
    scratch: tuple,
    tables: tuple,
    images: tuple,
    t: Tiles,
    s: Slabs,
) -> None:
    """One weight gradient for each portion of the tiles. A slab's sums stay in their planes until the last block."""
    (product, copy), (x, g, gradients, zeros), (spaces, ends, queue, words) = routines, operands, scratch[:4]
    queue += part * words
    clear(queue)
    counts, input_tiles, output_tiles, channels, filter_rows, places, output_planes, kernels = tables
    slab, width, pitch = spaces + part * ends[4], PANEL_VECTORS * lanes(x), s.column_block
    filters, outputs, inputs = slab + ends[0], slab + ends[1], slab + ends[2]
    span, swamped = slab + ends[3], scratch[4] + part * scratch[5]
    direct = Direct(product, copy, slab, span, zeros, queue, places, output_planes, kernels, swamped + t.block)
    down, across = (s.channels - 1) // s.channel_block + 1, (s.columns - 1) // pitch + 1
    first_piece, last_piece = share(s.portions * down * across, part, parts)
    for piece in range(first_piece, last_piece):
        portion, j, c = piece // (down * across), piece // down % across * pitch, piece % down * s.channel_block
        m, n = min(s.channel_block, s.channels - c), min(pitch, s.columns - j)
        first, stop = share(t.total // t.period, portion, s.portions)
        for tile in range(first * t.period, stop * t.period, t.block):
            k = min(t.block, stop * t.period - tile)
            periods = k // t.period
            for i in range(k):
                planes = inputs + i * s.channel_block, SPAN * t.input_plane, t.input_plane
                transforms.spread_input(window(x + c, images[0], t, tile + i, zeros), planes, m)
                planes = outputs + i * pitch, SPAN * t.output_plane, t.output_plane
                transforms.spread_gradient(window(g + j, images[1], t, tile + i, zeros), planes, n)
            for plane in range(PLANES):
                _want_block(queue, x, images[0], t, tile + k, plane)
                _want_block(queue, g, images[1], t, tile + k, plane)
                a, b = inputs + plane * t.input_plane, outputs + plane * t.output_plane
                sums = filters + plane * t.filter_plane
                a_depth, b_depth = input_tiles + plane * t.block, output_tiles + plane * t.block
                depth, add = periods * counts[plane], tile > first * t.period
                matrices = a, channels, a_depth, b, b_depth, width, sums, filter_rows
                call(product, *matrices, m, n, depth, null(x), add, queue)
        # Each is that of the channel where it is largest, since a tap of a sparse channel may well be 0.
        size, least = 0.0, 0.0
        for i in range(m):
            planes = filters + i * pitch, SPAN * t.filter_plane, t.filter_plane
            kernel_size = kernels + 2 * (c + i)
            taps = slab + i * s.taps * pitch, 3 * pitch, pitch, 0, kernel_size[0], 0, kernel_size[1], direct.span
            transforms.gather_filter(planes, taps[:3], n)
            measures = measure(planes[0], t.filter_plane, (True, True, True, True), taps, n)
            size, least = np.maximum(size, total(measures[0])), max(least, total(measures[1]))
        if not least - size / WINOGRAD_RANGE >= 0:
            spoiled = c, j, first * t.period, stop * t.period
            winograd_tiles.correlate_directly(x, g, outputs, spoiled, images, t, s, direct)
        unpack(copy, gradients + portion * s.channels * s.columns * s.taps, slab, c, j, s)


def tiling(images: Buffer) -> tuple[int, int, int]:
    """How many tiles cover a batch: in all, down an image, and across it."""
    down, across = (-(-size // TILE) for size in images.shape[2:])
    return images.shape[0] * down * across, down, across


def suits(source: Buffer, target: Buffer, geometry: Convolution) -> bool:
    """Whether this method is allowed, and faster than the direct one."""
    if not geometry.winograd or (geometry.kernel, geometry.stride, source.dtype) != ((3, 3), (1, 1), np.float32):
        return False
    # The last phase is the smallest.
    last = tuple(gap - 1 for gap in geometry.dilation)
    source, target = (sublayers.view(images, geometry, 0, last) for images in (source, target))
    if not source.size or not target.size or geometry.groups * math.prod(geometry.dilation) > tuning.WINOGRAD_SUBLAYERS:
        return False
    positions, channels = target.size // target.shape[1], min(source.shape[1], target.shape[1])
    fewest = tuning.WINOGRAD_POSITIONS + any(last) * tuning.WINOGRAD_PHASE_POSITIONS * channels
    return channels >= tuning.WINOGRAD_CHANNELS and positions >= max(fewest, tuning.WINOGRAD_FILL * tiling(target)[0])


def _block(size: int, most: int, unit: int) -> int:
    """An even block that leaves no remainder shorter than a vector, which the transforms cannot handle."""
    block = even_block(size, size + unit if size <= most + unit else most, unit)
    while 0 < size % block < unit:
        block += unit
    return block


def _overhang(size: int) -> tuple[int, int]:
    """By how much the tiles overhang an axis, before and after."""
    spare = -size % TILE
    return spare // 2, spare - spare // 2


def _needed_tiles(size: tuple[int, ...]) -> np.ndarray:
    """For each plane and each tile of an image, whether the product counts.

    The planes of 0 and ∞ feed only the first and the last output of a line, so a tile that overhangs does without.
    """
    down, across = (np.ones((SPAN, -(-length // TILE)), bool) for length in size)
    for needed, length in zip((down, across), size, strict=True):
        needed[0, 0], needed[-1, -1] = (not extra for extra in _overhang(length))
    return np.kron(down, across)


def _divide(plan: Plan, source: Buffer, target: Buffer, transposed: bool, learning: bool) -> tuple[int, Slabs, int]:
    """The number of parts, how they divide the work, and the most tiles in a block."""
    channels, columns, unit, total = source.shape[1], target.shape[1], lanes_of(source.dtype), tiling(target)[0]
    parts = plan.parts(PLANES * total * channels * columns, tuning.PRODUCTS_PER_PART, total * (columns // unit))
    most_channels, most_columns, most_tiles = tuning.WINOGRAD_HELD_BLOCK
    if not learning and (channels > most_channels or columns > most_columns or total <= parts * most_tiles):
        most_channels, most_columns, most_tiles = tuning.WINOGRAD_PASSING_BLOCK
    if max(channels, columns) in blocking.WINOGRAD_MIDDLING_CHANNELS:
        most_tiles = blocking.WINOGRAD_MIDDLING_TILES
    channel_block, column_block = _block(channels, most_channels, unit), _block(columns, most_columns, unit)
    pieces = -(-columns // column_block) * (-(-channels // channel_block) if learning else 1)
    portions = min(total, best_portions(parts, pieces, total, tuning.WINOGRAD_PACKING_TILES))
    if not learning:
        parts = min(parts // portions, pieces) * portions
    return parts, Slabs(channels, columns, 9, transposed, channel_block, column_block, portions), most_tiles


def _images(batch: Buffer, corner: np.ndarray, tiles: int, whole: bool) -> Images:
    (image_step, _, row_step, column_step), (height, width), (top, left) = batch.strides, batch.shape[2:], corner
    return Images(image_step, row_step, column_step, height, width, top, left, extent(batch) // tiles if whole else 0)


def _arrange(
    plan: Plan, source: Buffer, target: Buffer, corner: tuple, kernels: Any, transposed: bool, learning: bool
) -> tuple:
    """The number of parts, and the last five arguments of either kernel."""
    parts, s, most_tiles = _divide(plan, source, target, transposed, learning)
    (total, down, across), size = tiling(target), target.shape[2:]
    whole_images = down * across <= most_tiles and target.shape[0] % s.portions == 0
    overhanging = any(length % TILE for length in size)
    needed = _needed_tiles(size) if whole_images and overhanging else np.ones((PLANES, 1), bool)
    period = needed.shape[1]
    block = even_block(-(-total // s.portions), most_tiles, period if period > 1 else tuning.WINOGRAD_TILE_UNIT)
    # For each plane, a block's needed tiles come first, in order.
    tiles, rows = np.argsort(~np.tile(needed, block // period), axis=1, kind="stable"), np.arange(s.channel_block)
    tables: tuple = needed.sum(1), tiles * s.channel_block, tiles * s.column_block, rows, rows * s.column_block

    # An odd number of vectors apart, the planes fall in different sets of the cache.
    areas = block * s.channel_block, s.channel_block * s.column_block, block * s.column_block
    inputs, filters, outputs = (area | lanes_of(source.dtype) for area in areas)
    kept = 1 if learning else -(-s.channels // s.channel_block)
    # Inputs that only one slab reads give way to the outputs, plane by plane, which saves half of their cache.
    reused = not learning and s.column_block >= s.columns
    lead = outputs + (PLANES - 1) * max(outputs - inputs, 0) if reused else PLANES * outputs
    sizes = s.taps * areas[1], PLANES * filters, lead, PLANES * inputs * kept, PLANES * s.channel_block
    ends = np.cumsum(sizes).tolist()
    queue = queues(plan, parts, max(s.channel_block, s.column_block))
    lists = plan.scratch((parts, block + 2 * s.taps * s.channel_block), np.dtype(np.int64))
    scratch = plan.scratch((parts, ends[-1]), source.dtype), tuple(ends), *queue, lists, lists.shape[1]
    tables += _PLACES * s.channel_block, np.arange(TILE * TILE) * outputs, np.broadcast_to(kernels, (s.channels, 2))

    early = [_overhang(length)[0] for length in size]
    images = (
        _images(source, np.subtract(corner, early), total, s.channel_block >= s.channels or not learning),
        _images(target, np.negative(early), total, s.column_block >= s.columns),
    )
    t = Tiles(total, down, across, period, block, inputs, filters, outputs)
    return parts, scratch, tuple(map(plan.table, tables)), images, t, s


def _arranger(plan: Plan, kernels: Any, transposed: bool, learning: bool) -> Callable[[sublayers.Sublayer], tuple]:
    """`_arrange` for sublayers. Those that differ only in where they start share their tables and scratch space."""
    arrange = functools.cache(
        functools.partial(_arrange, plan, kernels=kernels, transposed=transposed, learning=learning)
    )
    return lambda layer: arrange(replace(layer.source, offset=0), replace(layer.target, offset=0), layer.corner)


def _routines(dtype: np.dtype) -> tuple[int, int]:
    return product_routine(dtype, tables=True), copy_routine(dtype)


def add_convolution(plan: Plan, problem: Problem, kernels: Any = 3) -> None:
    """Add to a plan a convolution, or its transpose.

    `kernels` broadcasts to (channels, 2): the height and width of each channel's kernel, if zeros fill it up to 3×3.
    """
    target, source, weight, bias, geometry, transposed = problem
    source, arrange = channels_adjacent(plan, source), _arranger(plan, kernels, transposed, learning=False)
    zeros = plan.table([0] * max(source.shape[1], target.shape[1]), source.dtype)
    slack = geometry.of_gradient * tuning.WINOGRAD_LARGE_GRADIENT / WINOGRAD_RANGE
    for group in range(geometry.groups):
        own_weight = weight.view((), start=group * weight.size // geometry.groups)
        own_bias = bias.view((), start=group * bias.size // geometry.groups) if bias else zeros
        for layer in sublayers.phases(source, target, geometry, transposed, group):
            parts, *layout = arrange(layer)
            operands = layer.source, own_weight, own_bias, layer.target, zeros
            plan.launch(convolve_tiles, parts, _routines(source.dtype), operands, *layout, slack)


def add_weight_gradient(plan: Plan, dw: Buffer, g: Buffer, x: Buffer, geometry: Convolution, kernels: Any = 3) -> None:
    """Add to a plan the gradient of a convolution's weight, into `dw` in C order. Taps beyond `kernels` hold junk."""
    x, g = channels_adjacent(plan, x), channels_adjacent(plan, g)
    arrange, size = _arranger(plan, kernels, transposed=False, learning=True), dw.size // geometry.groups
    zeros = plan.table([0] * max(dw.shape[:2]), dw.dtype)
    for group in range(geometry.groups):
        layers = sublayers.phases(x, g, geometry, False, group)
        *firsts, portions = itertools.accumulate((arrange(layer)[-1].portions for layer in layers), initial=0)
        with summed(plan, dw.view((size,), start=group * size), portions) as gradients:
            for layer, first in zip(layers, firsts, strict=True):
                parts, *layout = arrange(layer)
                operands = layer.source, layer.target, gradients.view((size,), start=first * size), zeros
                plan.launch(correlate_tiles, parts, _routines(dw.dtype), operands, *layout)
