"""Convolution of any geometry, as products of patches with slabs of the weight that stay in the L2 cache.

The weight gradient is the same product with positions and depth swapped. A depthwise layer, or one of small groups,
counts as one group with every column, on the tile's channelwise form.
"""

import contextlib
import functools
import math
from typing import NamedTuple

import numpy as np

from autodiff.dtypes import FALLBACK, NARROW_FLOATS
from autodiff.kernels import buffers, tuning
from autodiff.kernels.cpu import blocking
from autodiff.kernels.cpu.conv import blocks, pairing, patches, widening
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
from autodiff.kernels.cpu.gemm.epilogue import epilogue_arguments, finish_from
from autodiff.kernels.cpu.gemm.matmul import slowness, summed
from autodiff.kernels.cpu.gemm.packing import depth_step_of, packed_dtype, packed_panels
from autodiff.kernels.cpu.gemm.tile import PANEL_VECTORS, panel_width, product_routine
from autodiff.kernels.cpu.loops.copying import channels_adjacent, copy_routine, dense
from autodiff.kernels.cpu.runtime import Buffer, Plan, kernel, share
from autodiff.kernels.cpu.runtime.prefetch import clear, extent, queues, read_ahead, want
from autodiff.kernels.cpu.simd import Pointer, address_of, call, lanes, lanes_of, null
from autodiff.kernels.cpu.simd.pairs import PAIR, sum_dtype
from autodiff.kernels.cpu.simd.pointers import typed_like
from autodiff.kernels.sizes import cheapest_of, greatest, least
from autodiff.kernels.windows import Convolution

_NO_TABLE = Buffer.absent(np.dtype(np.int64))


class Sums(NamedTuple):
    """Where a block's sums wait for the epilogue that rounds them: each part has `size` elements, with these rows.

    With a size of 0, they go straight to the target.
    """

    start: Pointer
    size: int
    rows: Pointer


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
    staging: tuple | None,
) -> None:
    """Fill the target from source and weight; or, if `learning`, one weight per portion from source and target.

    Unless `flags` is null, each part notes there whether the first column of a position was not finite.
    A weight that is packed already has panels as wide as a slab. Otherwise each part packs the slabs that it needs,
    and with `staging` makes pairs of their channels.
    """
    (product, copy), (sources, weights, bias, targets, scratch, zero, sums) = routines, operands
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
        if staging is not None:
            size *= 2
        weight = weights + (strip // across if learning else group) * size
        for c in range(top, min(top + span, s.channels), s.channel_block):
            channels = min(s.channel_block, s.channels - c)
            source = sources + ((group * s.channels + c) * channel_step + j // writes * reads)
            start = bias + column if c == 0 and address_of(bias) else null(bias)
            if learning:
                call(copy, zero, 0, 0, slab, pitch, channels * s.taps, pitch)
            elif s.panel:
                slab = typed_like(in_panel(weight, c, j, s), slab)
            elif staging is not None:
                pairing.pack_pairs(copy, staging, part, weight, slab, c, j, s)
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
                        if staging is None:
                            want_slab(queue, weight, next_c, next_j, s, turn)
                        else:
                            want_slab(queue, weight, 2 * next_c, next_j, pairing.unpaired(s, 2 * s.channel_block), turn)
                a, target = source + block[blocks.SOURCE], targets + (block[blocks.TARGET] + column)
                a_rows, a_depth = tables + block[blocks.SOURCE_ROWS], tables + block[blocks.SOURCE_DEPTH]
                target_rows, slab_rows = tables + block[blocks.TARGET_ROWS], tables + block[blocks.WEIGHT_DEPTH]
                m, k = block[blocks.POSITIONS], block[blocks.TAPS] * channels
                result = sums.start + part * sums.size if sums.size else typed_like(target, sums.start)
                if learning:
                    matrices = a, a_depth, a_rows, target, target_rows, width, slab, slab_rows
                    call(product, *matrices, k, n, m, start, 1, queue)
                else:
                    rows = sums.rows if sums.size else target_rows
                    call(product, a, a_rows, a_depth, slab, slab_rows, width, result, rows, m, n, k, start, c, queue)
                for i in range(m if last and address_of(flags) else 0):
                    is_finite &= abs(result[target_rows[i]]) < np.inf
                if last:
                    at = block[blocks.TARGET] + column
                    finish_from(epilogue, (result, pitch), targets, at, column, target_rows, 0, m, n)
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
    dtype, taps = sum_dtype(layer.source.dtype), math.prod(len(axis.shifts) for axis in layer.axes)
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


def _packed(plan: Plan, weight: Buffer, groups: int, s: Slabs, precision: np.dtype) -> Buffer:
    """All the slabs of a dense weight, as `pack` would make them."""
    channels = s.channels * depth_step_of(packed_dtype(precision))
    channel, column = (s.columns * s.taps, s.taps) if s.transposed else (s.taps, channels * s.taps)
    filters = weight.view((groups, channels, s.taps, s.columns), (weight.size // groups, channel, 1, column))
    return packed_panels(plan, filters, s.column_block, 2, precision)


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
    row_bytes = (layer.source.nbytes + layer.target.nbytes) // rows
    fair_rows = most if portions > parts else rows // (8 * portions - 7)
    return least(most, greatest(most // 8, fair_rows), greatest(most // 2, blocking.CONV_IMAGE_BYTES // row_bytes))


def _readable(plan: Plan, layer: _Layer, is_channelwise: bool, learning: bool) -> _Layer:
    """A layer with the images that the tile is to read: 16-bit floats form pairs if they can, or else are widened."""
    source, target = layer[:2]
    is_few = source.shape[1] <= tuning.CONV_FEW_CHANNELS and not is_channelwise
    if is_channelwise:
        source = channels_adjacent(plan, source)
    elif learning and pairing.has_pairs(source) and source.shape[0] > 1:
        source, target = pairing.paired_images(plan, source, keeps_planes=is_few), pairing.paired_images(plan, target)
    elif not learning and pairing.pairs_channels(source, layer.groups):
        source = pairing.paired_channels(plan, source)
    elif source.dtype in NARROW_FLOATS:
        order, sums = buffers.channels_last(source.ndim), FALLBACK[source.dtype]
        source = dense(plan, source, None if is_few and source.is_dense() else order, sums)
        target = dense(plan, target, order, sums) if learning else target
    elif not is_few:
        source = channels_adjacent(plan, source)
    return layer._replace(source=source, target=target)


class _Division(NamedTuple):
    """A readable layer, as so many `groups` or else `channelwise`, and how so many parts divide it."""

    layer: _Layer
    groups: int
    channelwise: tuple[int, ...]
    parts: int
    slabs: Slabs


def _divided(plan: Plan, layer: _Layer, learning: bool) -> _Division:
    channelwise = _channelwise(layer.source, layer.target, layer.groups)
    layer = _readable(plan, layer, bool(channelwise), learning)
    groups, channels = 1 if channelwise else layer.groups, layer.source.shape[1] // layer.groups
    slabs = _slabs(plan, layer, groups, channels, layer.target.shape[1] // groups, learning)
    return _Division(layer, groups, channelwise, *slabs)


def _layout(plan: Plan, division: _Division) -> tuple[Buffer, tuple]:
    """The source that `convolve` reads, which may be a copy in a frame, and the tables and queues for that."""
    layer, _, channelwise, parts, s = division
    source, target, axes = layer[:3]
    most_regions = tuning.CONV_REGIONS * math.prod(axis.over for axis in axes)
    runs = patches.runs(source, target, axes, most_regions + 1)
    if math.prod(map(len, runs)) > most_regions:
        source, axes = patches.framed(plan, source, target, axes)
        runs = patches.runs(source, target, axes)
    packed = (s.channel_block, *(len(axis.shifts) for axis in axes), s.column_block)
    bundle, prefetched = math.gcd(s.channels, s.channel_block), _prefetched(layer._replace(source=source), s)
    cut = blocks.Cut(_most_rows(layer, s.portions, parts), s.portions, packed, bundle, prefetched, not channelwise)
    queue = queues(plan, parts, 3 + max(2 * s.channel_block, s.column_block))
    return source, (blocks.tabulate(plan, source, target, runs, cut), source.strides[1], channelwise or (0, 1), queue)


def _add_forward(plan: Plan, layer: _Layer, problem: Problem, flags: Buffer | None = None) -> int:
    """Add to a plan `convolve`, with the weight, bias and epilogue of `problem`. Returns the number of parts."""
    layer, groups, channelwise, parts, s = division = _divided(plan, layer, learning=False)
    dtype, is_paired = sum_dtype(layer.source.dtype), layer.source.dtype == PAIR
    weight, precision = (problem.weight, problem.source.dtype) if is_paired else (problem.rounded(plan).weight, dtype)
    if channelwise and s.transposed and math.prod(channelwise) > 1:
        by_group = weight.view((layer.groups, *channelwise, s.taps))
        weight, s = dense(plan, by_group, (0, 2, 1, 3)), s._replace(transposed=False)
    weight = _packed(plan, weight, groups, s, precision) if s.panel and not layer.panel else weight
    source, layout = _layout(plan, division)
    slabs = plan.scratch((0 if s.panel else parts, s.channel_block, s.taps, s.column_block), packed_dtype(precision))
    staging = pairing.staging(plan, weight, problem.source, parts, s) if is_paired and not s.panel else None
    copy = 0 if s.panel else copy_routine(weight.dtype, None if is_paired else dtype)
    # Sums over several slabs must not be rounded in between.
    with problem.unrounded(plan) if s.channel_block < s.channels else contextlib.nullcontext(problem) as whole:
        target, sums = whole.target, _no_sums(dtype)
        if is_apart := target.dtype != dtype and whole.epilogue is not None:
            space = plan.scratch((parts, tuning.CONV_ROWS, s.column_block), dtype)
            sums = Sums(space, space.strides[0], plan.table(np.arange(tuning.CONV_ROWS) * s.column_block))
        result = dtype if is_apart else target.dtype
        routines = product_routine(source.dtype, True, channelwise, slabs.dtype, result), copy
        operands = source, weight, problem.bias or Buffer.absent(dtype), target, slabs, Buffer.absent(dtype), sums
        others = epilogue_arguments(whole.epilogue, target.dtype, is_apart), flags or _NO_TABLE, groups
        plan.launch(convolve, parts, routines, operands, layout, *others, False, s, staging)
    return parts


def _add_learning(plan: Plan, layer: _Layer, gradient: Buffer) -> None:
    """Add to a plan `convolve`, for the gradient of a layer's weight."""
    layer, groups, channelwise, parts, s = division = _divided(plan, layer, learning=True)
    (source, layout), dtype = _layout(plan, division), gradient.dtype
    slabs = plan.scratch((parts, s.channel_block, s.taps, s.column_block), dtype)
    routines = product_routine(source.dtype, True, channelwise), copy_routine(dtype)
    add_shared_read(plan, source, parts // s.portions, layout[-1][0])
    with summed(plan, gradient, s.portions) as terms:
        operands = source, terms, Buffer.absent(dtype), layer.target, slabs, plan.table([0], dtype), _no_sums(dtype)
        others = epilogue_arguments(None, dtype), _NO_TABLE, groups
        plan.launch(convolve, parts, routines, operands, layout, *others, True, s, None)


def _no_sums(dtype: np.dtype) -> Sums:
    return Sums(Buffer.absent(dtype), 0, _NO_TABLE)


def _widening_factor(layer: _Layer) -> int:
    return widening.best_factor(layer.target, layer.axes[-1]) if layer.groups == 1 else 1


def _widened(layer: _Layer, weight: Buffer, factor: int) -> tuple[_Layer, np.ndarray]:
    """A layer with so many times the columns, and where in `weight` its own weight comes from."""
    target, axis, origins = widening.widen(layer.target, layer.axes[-1], weight, factor, layer.transposed)
    return _Layer(layer.source, target, [*layer.axes[:-1], axis], 1, False), origins


def _layer_of(problem: Problem) -> _Layer:
    geometry, transposed = problem.geometry, problem.transposed
    axes = patches.axes_of(geometry, transposed)
    return _Layer(problem.source, problem.target, axes, geometry.groups, transposed, problem.panel)


def _add_widened(plan: Plan, problem: Problem, factor: int) -> None:
    layer, (target, source, weight, bias, _, transposed, epilogue) = _layer_of(problem), problem
    wider, origins = _widened(layer, weight, factor)

    def repeated(values: Buffer | None) -> Buffer | None:
        return values and widening.spread(plan, values, np.arange(len(origins)) % target.shape[1])

    wide = problem._replace(target=wider.target, weight=widening.spread(plan, weight, origins), bias=repeated(bias))
    flags = plan.scratch((plan.threads,), _NO_TABLE.dtype)
    parts = _add_forward(plan, wider, wide._replace(epilogue=epilogue and epilogue.with_columns(repeated)), flags)
    widening.add_repair(plan, flags.view((parts,)), (source, weight, bias, target), layer.axes, transposed, epilogue)


def _pixels_together(layer: _Layer) -> int:
    """How many neighbouring pixels fill whole vectors, in a depthwise layer of few channels; or else 1."""
    channels, unit, last = layer.source.shape[1], lanes_of(layer.source.dtype), layer.axes[-1]
    if not 1 < layer.groups == channels == layer.target.shape[1] <= unit // 2 or last.times * last.over > 1:
        return 1
    pixels = unit // math.gcd(channels, unit)
    return pixels if layer.target.shape[-1] >= tuning.LEAST_PIXEL_RUNS * pixels else 1


def _add_by_runs(plan: Plan, problem: Problem, pixels: int) -> None:
    """A filter of an image's colours, as a layer that has the channels of so many pixels, and steps by as many."""
    layer, (target, _, weight, bias, _, _, epilogue) = _layer_of(problem), problem
    source, axes = patches.framed(plan, channels_adjacent(plan, layer.source), target, layer.axes)
    (images, channels, *outer, length), axes = target.shape, [*axes[:-1], axes[-1]._replace(times=pixels)]

    def repeated(values: Buffer | None) -> Buffer | None:
        return values and widening.spread(plan, values, np.tile(np.arange(values.size), pixels))

    filters = repeated(weight).view((pixels * channels, *weight.shape[1:]))  # type: ignore[union-attr]
    wide = problem._replace(weight=filters, bias=repeated(bias), epilogue=epilogue and epilogue.with_columns(repeated))
    # The last run ends with the row, and so may find some pixels again.
    for first, count in [(0, length // pixels), (length - pixels, 1)][: 2 if length % pixels else 1]:
        shape, start = (images, pixels * channels, *source.shape[2:-1]), first * channels
        read = source.view((*shape, source.shape[-1] - first - pixels + 1), source.strides, start)
        written = target.view((*shape[:2], *outer, count), (*target.strides[:-1], shape[1]), start)
        piece = wide._replace(target=written, epilogue=wide.epilogue and wide.epilogue.starting(start, 0))
        _add_forward(plan, _Layer(read, written, axes, shape[1], layer.transposed), piece)


def add_convolution(plan: Plan, problem: Problem) -> None:
    """Add to a plan a convolution, or its transpose."""
    layer = _layer_of(problem)
    if (pixels := _pixels_together(layer)) > 1:
        with problem.rounded(plan).unrounded(plan) as whole:
            _add_by_runs(plan, whole, pixels)
    elif (factor := _widening_factor(layer)) == 1:
        _add_forward(plan, layer, problem)
    else:
        with problem.rounded(plan).unrounded(plan) as whole:
            _add_widened(plan, whole, factor)


def add_weight_gradient(plan: Plan, dw: Buffer, g: Buffer, x: Buffer, geometry: Convolution) -> None:
    """Add to a plan the gradient of a convolution's weight, into `dw` in C order."""
    # The transpose has the same gradient, with the channels of x in the lanes of the vectors instead of those of g.
    x_cost, g_cost = (widening.lane_cost(images.shape[1] // geometry.groups, dw.dtype) for images in (x, g))
    channelwise = _channelwise(x, g, geometry.groups) or _channelwise(g, x, geometry.groups)
    transposed = x_cost * tuning.SWAPPING_GAIN < g_cost and not channelwise
    source, target = (g, x) if transposed else (x, g)
    axes = patches.axes_of(geometry, transposed)
    layer = _Layer(source, channels_adjacent(plan, target), axes, geometry.groups, transposed)
    if (factor := _widening_factor(layer)) > 1:
        layer, origins = _widened(layer, dw, factor)
        gradient = plan.scratch(origins.shape, dw.dtype)
        _add_learning(plan, layer, gradient)
        widening.add_folding(plan, dw, gradient, origins)
    else:
        _add_learning(plan, layer, dw)
