"""Convolution of any geometry, as products of patches with slabs of the weight that stay in the L2 cache.

The weight gradient is the same product with positions and depth swapped. A depthwise layer, or one of small groups,
counts as one group with every column, on the tile's channelwise form.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.cpu import blocking
from autodiff.kernels.cpu.conv import blocks, patches, widening
from autodiff.kernels.cpu.conv.slabs import (
    Problem,
    Slabs,
    add_shared_read,
    even_block,
    in_panel,
    narrower,
    pack,
    portion_counts,
    unpack,
    want_slab,
)
from autodiff.kernels.cpu.gemm.epilogue import Epilogue, epilogue_arguments, finish
from autodiff.kernels.cpu.gemm.matmul import slowness, summed
from autodiff.kernels.cpu.gemm.packing import packed_panels
from autodiff.kernels.cpu.gemm.tile import PANEL_VECTORS, panel_width, product_routine
from autodiff.kernels.cpu.loops.copying import channels_adjacent, copy_routine, dense
from autodiff.kernels.cpu.runtime import Buffer, Plan, kernel, share
from autodiff.kernels.cpu.runtime.prefetch import clear, extent, queues, read_ahead, want
from autodiff.kernels.cpu.simd import Pointer, address_of, call, lanes, lanes_of, null
from autodiff.kernels.sizes import cheapest_of, greatest, least
from autodiff.kernels.windows import Convolution


@kernel
def convolve(
    part: int,
    parts: int,
    routines: tuple,
    operands: tuple,
    layout: tuple,
    epilogue: tuple,
    flags: Pointer,
    groups: int,
    learning: bool,
    s: Slabs,
) -> None:
    """Fill the target from source and weight; or, if `learning`, one weight per portion from source and target.

    Unless `flags` is null, each part notes there whether the first column of a position was not finite.
    A weight that is packed already has panels as wide as a slab. Otherwise each part packs the slabs that it needs.
    """
    (product, copy), (sources, weights, bias, targets, scratch, zero) = routines, operands
    (listed, tables, reaches, done, bounds), channel_step, (reads, writes), (queue, queue_words) = layout
    skips = epilogue[3]
    width, pitch, across = PANEL_VECTORS * lanes(bias), s.column_block, (s.columns - 1) // s.column_block + 1
    slab = scratch + part * s.channel_block * s.taps * pitch
    queue += part * queue_words
    clear(queue)
    # The gradients of different channels are separate pieces of work.
    span = s.channel_block if learning else s.channels
    down = (s.channels - 1) // span + 1
    first, stop = share(s.portions * groups * across * down, part, parts)
    is_finite = True
    for piece in range(first, stop):
        strip, top = piece // down, piece % down * span
        portion, group, j = strip // (groups * across), strip // across % groups, strip % across * pitch
        n, column = min(pitch, s.columns - j), group * s.columns + j
        size = s.channels * s.taps * (across * pitch if s.panel else s.columns)
        weight = weights + (strip // across if learning else group) * size
        for c in range(top, min(top + span, s.channels), s.channel_block):
            channels = min(s.channel_block, s.channels - c)
            source = sources + ((group * s.channels + c) * channel_step + j // writes * reads)
            start = bias + column if c == 0 and address_of(bias) else null(bias)
            if learning:
                call(copy, zero, 0, 0, slab, pitch, channels * s.taps, pitch)
            elif s.panel:
                slab = in_panel(weight, c, j, s)
            else:
                pack(copy, weight, slab, c, j, s)
            begin, end, last = bounds[portion], bounds[portion + 1], c + channels == s.channels
            for index in range(begin, end):
                block = listed + index * blocks.BLOCK_WORDS
                reach = reaches + 2 * index
                if reads:
                    # The channelwise tile has no loads to spare for prefetching.
                    read_ahead(sources, reach[0], reach[2])
                    read_ahead(targets, reach[1], reach[3])
                else:
                    want(queue, sources, reach[0], reach[2])
                    want(queue, targets, reach[1], reach[3])
                    want(queue, skips, reach[1], reach[3] if address_of(skips) else 0)
                    if learning or not last or piece + 1 < stop:
                        # The slab that is packed next, or the one into which this one is unpacked.
                        next_c, next_j = (c, j) if learning else (0, j + pitch) if last else (c + channels, j)
                        turn = done[index] - done[begin], done[index + 1] - done[begin], done[end] - done[begin]
                        want_slab(queue, weight, next_c, next_j, s, turn)
                a, target = source + block[blocks.SOURCE], targets + (block[blocks.TARGET] + column)
                a_rows, a_depth = tables + block[blocks.SOURCE_ROWS], tables + block[blocks.SOURCE_DEPTH]
                target_rows, slab_rows = tables + block[blocks.TARGET_ROWS], tables + block[blocks.WEIGHT_DEPTH]
                m, k = block[blocks.POSITIONS], block[blocks.TAPS] * channels
                if learning:
                    matrices = a, a_depth, a_rows, target, target_rows, width, slab, slab_rows, k, n, m, start, 1
                else:
                    matrices = a, a_rows, a_depth, slab, slab_rows, width, target, target_rows, m, n, k, start, c
                call(product, *matrices, queue)
                for i in range(m if last and address_of(flags) else 0):
                    is_finite &= abs(target[target_rows[i]]) < np.inf
                if last:
                    finish(epilogue, targets, block[blocks.TARGET] + column, column, target_rows, 0, m, n)
            if learning:
                unpack(copy, weight, slab, c, j, s)
    if address_of(flags):
        flags[part] = not is_finite


class _Layer(NamedTuple):
    """A source and a target, how one reads the other, whether the weight has the source's channels first.

    `panel` is as for `Slabs`.
    """

    source: Buffer
    target: Buffer
    axes: list[patches.Axis]
    groups: int
    transposed: bool
    panel: int = 0


def _slowest_part(s: Slabs, parts: int, groups: int, rows: float, unit: int, learning: bool) -> float:
    """The estimated time of the part with the most work, in multiply-adds. Each tap serves `rows` positions."""
    is_packed = s.panel > 0
    channels = s.channel_block if learning else s.channels
    pieces = groups * -(-s.columns // s.column_block) * -(-s.channels // channels)
    packing: float = tuning.CONV_PACKING_ROWS + tuning.PARTIAL_SUM_COST * (learning and s.portions > 1)
    if is_packed:
        packing = tuning.PASSING_COST + packing / s.portions
    positions = rows / s.portions
    products = (positions * slowness(s.column_block // unit) + packing) * channels * s.taps * s.column_block
    passes = tuning.PASSING_COST * positions * (channels * s.taps + learning * tuning.PASSING_COST * s.column_block)
    return -(-pieces * s.portions // parts) * (products + passes) + is_packed * 2 * tuning.BARRIER_COST


def _slabs(plan: Plan, layer: _Layer, groups: int, channels: int, columns: int, learning: bool) -> tuple[int, Slabs]:
    """The number of parts, and how they divide the work. The slabs have panels if all share one packed weight."""
    dtype, taps = layer.source.dtype, math.prod(len(axis.shifts) for axis in layer.axes)
    room, unit = blocking.CONV_SLAB_BYTES // dtype.itemsize, lanes_of(dtype)
    rows, panel = layer.target.size // layer.target.shape[1], panel_width(dtype)
    # Storing a row costs as much as a few channels do.
    parts = int(plan.parts(rows * groups * (taps * channels + 4) * max(columns, unit), tuning.PRODUCTS_PER_PART))
    most_columns = room // (channels * taps)
    widest = even_block(columns, most_columns, panel)
    if columns % panel:
        # Whole panels would leave a last block with too little work for its thread.
        widest = even_block(columns, max(most_columns, 2 * panel - unit), unit)
    choices, weight_bytes = [], groups * channels * taps * columns * dtype.itemsize
    may_share = not learning and weight_bytes <= parts * tuning.SHARED_BYTES_PER_PART
    for width in narrower(widest, columns, parts, unit):
        deepest = min(channels, even_block(channels, room // (width * taps), unit))
        for depth in narrower(deepest, channels, parts if learning else 1, unit):
            pieces = groups * -(-columns // width) * (-(-channels // depth) if learning else 1)
            for portions in portion_counts(parts, pieces, rows, weight_bytes * learning):
                s = Slabs(channels, columns, taps, layer.transposed, depth, width, portions)
                choices += [s, s._replace(panel=width)] if may_share and portions >= tuning.LEAST_SHARERS else [s]
    per_tap = rows / math.prod(axis.over for axis in layer.axes)
    time = functools.partial(_slowest_part, parts=parts, groups=groups, rows=per_tap, unit=unit, learning=learning)
    s = cheapest_of(choices, time)
    if layer.panel:
        # Only the blocks of channels decide the order of the sums, so those stay as they would be without the panels.
        s = s._replace(column_block=layer.panel, panel=layer.panel)
        counts = portion_counts(parts, columns // layer.panel, rows, 0)
        s = cheapest_of([s._replace(portions=portions) for portions in counts], time)
    if groups > 1 and columns < unit:
        # Such groups share cache lines, so all of them visit a portion while it is in the cache.
        visits = (layer.source.nbytes + layer.target.nbytes) // blocking.CONV_IMAGE_BYTES
        s = s._replace(portions=greatest(s.portions, least(visits, rows // tuning.CONV_ROWS) // parts * parts))
    return parts, s


def _packed(plan: Plan, weight: Buffer, groups: int, s: Slabs) -> Buffer:
    """All the slabs of a dense weight, as `pack` would make them."""
    channel, column = (s.columns * s.taps, s.taps) if s.transposed else (s.taps, s.channels * s.taps)
    filters = weight.view((groups, s.channels, s.taps, s.columns), (weight.size // groups, channel, 1, column))
    return packed_panels(plan, filters, s.column_block, depth_axes=2)


def _channelwise(source: Buffer, target: Buffer, groups: int) -> tuple[int, ...]:
    """The channels that each group reads and writes, if several groups are to share a vector."""
    reads, writes, unit = source.shape[1] // groups, target.shape[1] // groups, lanes_of(source.dtype)
    small = reads <= min(tuning.SMALL_GROUP, 4 * writes) and writes <= tuning.SMALL_GROUP and unit // 2 % writes == 0
    return (reads, writes) if groups > 1 and small and (reads == writes == 1 or groups >= tuning.MANY_GROUPS) else ()


def _prefetched(layer: _Layer, slabs: Slabs) -> tuple[int, int]:
    """How much of the source and of the target to prefetch. Only a slab that uses every position and channel gains."""
    source, target, axes, groups = layer[:4]
    is_far = source.nbytes + target.nbytes >= blocking.READ_AHEAD_BYTES
    every_column = slabs.column_block >= target.shape[1]
    every_channel = slabs.channel_block >= slabs.channels and (groups == 1 or every_column)
    every_position = all(axis.times <= len(axis.shifts) for axis in axes)
    return is_far * extent(source) * (every_channel and every_position), is_far * extent(target) * every_column


def _most_rows(layer: _Layer, portions: int, parts: int) -> int:
    """The most positions in a block. It fits the cache, and portions come out even when each has several."""
    rows, most = layer.target.size // layer.target.shape[1], tuning.CONV_ROWS
    row_bytes = (layer.source.size + layer.target.size) * layer.target.dtype.itemsize // rows
    fair_rows = most if portions > parts else rows // (8 * portions - 7)
    return least(most, greatest(most // 8, fair_rows), greatest(most // 2, blocking.CONV_IMAGE_BYTES // row_bytes))


def _launch(
    plan: Plan,
    layer: _Layer,
    weight: Buffer,
    bias: Buffer | None,
    learning: bool,
    epilogue: Epilogue | None = None,
    flagging: bool = False,
) -> Buffer:
    """Add to a plan `convolve`. Returns its flags, which are absent unless `flagging`."""
    source, target, axes, groups = layer[:4]
    dtype, channels, columns = source.dtype, source.shape[1] // groups, target.shape[1] // groups
    if channelwise := _channelwise(source, target, groups):
        if layer.transposed and channels * columns > 1:
            by_group = weight.view((groups, channels, columns, weight.size // (groups * channels * columns)))
            weight, layer = dense(plan, by_group, (0, 2, 1, 3)), layer._replace(transposed=False)
        groups, columns = 1, target.shape[1]
    if channelwise or source.shape[1] > tuning.CONV_FEW_CHANNELS:
        source = channels_adjacent(plan, source)
    most_regions = tuning.CONV_REGIONS * math.prod(axis.over for axis in axes)
    runs = patches.runs(source, target, axes, most_regions + 1)
    if math.prod(map(len, runs)) > most_regions:
        source, axes = patches.framed(plan, source, target, axes)
        runs = patches.runs(source, target, axes)

    parts, slabs = _slabs(plan, layer, groups, channels, columns, learning)
    weight = _packed(plan, weight, groups, slabs) if slabs.panel and not layer.panel else weight
    packed = (slabs.channel_block, *(len(axis.shifts) for axis in axes), slabs.column_block)
    bundle = math.gcd(channels, slabs.channel_block)
    most_rows = _most_rows(layer, slabs.portions, parts)
    prefetched = _prefetched(layer._replace(source=source), slabs)
    cut = blocks.Cut(most_rows, slabs.portions, packed, bundle, prefetched, is_even=not channelwise)
    queue = queues(plan, parts, 3 + max(slabs.channel_block, slabs.column_block))
    layout = blocks.tabulate(plan, source, target, runs, cut), source.strides[1], channelwise or (0, 1), queue
    routines = product_routine(dtype, tables=True, channelwise=channelwise), copy_routine(dtype)
    scratch, zero = plan.scratch((0 if slabs.panel else parts, *packed), dtype), plan.table([0], dtype)
    flags = plan.scratch((parts,), np.dtype(np.int64)) if flagging else Buffer.absent(np.dtype(np.int64))
    if learning:
        add_shared_read(plan, source, parts // slabs.portions, queue[0])
    with summed(plan, weight, slabs.portions if learning else 1) as weights:
        operands = source, weights, bias or Buffer.absent(dtype), target, scratch, zero
        epilogue_args = epilogue_arguments(epilogue, dtype)
        plan.launch(convolve, parts, routines, operands, layout, epilogue_args, flags, groups, learning, slabs)
    return flags


def _widened(layer: _Layer, weight: Buffer) -> tuple[_Layer, np.ndarray] | None:
    """A faster layer with more columns, if there is one, and where in `weight` its own weight comes from."""
    factor = widening.best_factor(layer.target, layer.axes[-1]) if layer.groups == 1 else 1
    if factor == 1:
        return None
    target, axis, origins = widening.widen(layer.target, layer.axes[-1], weight, factor, layer.transposed)
    return _Layer(layer.source, target, [*layer.axes[:-1], axis], 1, False), origins


def add_convolution(plan: Plan, problem: Problem) -> None:
    """Add to a plan a convolution, or its transpose."""
    target, source, weight, bias, geometry, transposed, epilogue = problem
    layer = _Layer(source, target, patches.axes_of(geometry, transposed), geometry.groups, transposed, problem.panel)
    if (widened := _widened(layer, weight)) is None:
        _launch(plan, layer, weight, bias, learning=False, epilogue=epilogue)
        return
    wider, origins = widened

    def repeated(values: Buffer | None) -> Buffer | None:
        return values and widening.spread(plan, values, np.arange(len(origins)) % target.shape[1])

    wider_epilogue = epilogue and epilogue.with_columns(repeated)
    wider_weight = widening.spread(plan, weight, origins)
    flags = _launch(plan, wider, wider_weight, repeated(bias), False, wider_epilogue, flagging=True)
    widening.add_repair(plan, flags, (source, weight, bias, target), layer.axes, transposed, epilogue)


def add_weight_gradient(plan: Plan, dw: Buffer, g: Buffer, x: Buffer, geometry: Convolution) -> None:
    """Add to a plan the gradient of a convolution's weight, into `dw` in C order."""
    # The transpose has the same gradient, with the channels of x in the lanes of the vectors instead of those of g.
    x_cost, g_cost = (widening.lane_cost(images.shape[1] // geometry.groups, dw.dtype) for images in (x, g))
    channelwise = _channelwise(x, g, geometry.groups) or _channelwise(g, x, geometry.groups)
    transposed = x_cost * tuning.SWAPPING_GAIN < g_cost and not channelwise
    source, target = (g, x) if transposed else (x, g)
    axes = patches.axes_of(geometry, transposed)
    layer = _Layer(source, channels_adjacent(plan, target), axes, geometry.groups, transposed)
    if wider := _widened(layer, dw):
        layer, origins = wider
        gradient = plan.scratch(origins.shape, dw.dtype)
        _launch(plan, layer, gradient, None, learning=True)
        widening.add_folding(plan, dw, gradient, origins)
    else:
        _launch(plan, layer, dw, None, learning=True)
