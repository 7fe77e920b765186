"""Convolution of any geometry, as products of patches with slabs of the weight that stay in the L2 cache.

The weight gradient is the same product with positions and depth swapped. A depthwise layer counts as one group with
one channel, on the tile's channelwise form.
"""

import math
from typing import NamedTuple

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.cpu import patches, widening
from autodiff.kernels.cpu.compiler import kernel, share
from autodiff.kernels.cpu.copying import channels_adjacent, copy_routine
from autodiff.kernels.cpu.patches import (
    BLOCK_WORDS,
    POSITIONS,
    SOURCE,
    SOURCE_DEPTH,
    SOURCE_ROWS,
    TAPS,
    TARGET,
    TARGET_ROWS,
    WEIGHT_DEPTH,
)
from autodiff.kernels.cpu.plans import Buffer, Plan
from autodiff.kernels.cpu.pointers import address_of, call, null
from autodiff.kernels.cpu.slabs import Slabs, best_portions, even_block, pack, summed, unpack
from autodiff.kernels.cpu.tile import PANEL_VECTORS, panel_width, product_routine
from autodiff.kernels.cpu.vectors import lanes, lanes_of
from autodiff.kernels.geometry import Convolution


@kernel
def convolve(
    part: int, parts: int, routines: tuple, operands: tuple, layout: tuple, groups: int, learning: bool, s: Slabs
) -> None:
    """Fill the target from source and weight; or, if `learning`, one weight per portion from source and target."""
    (product, copy), (sources, weights, bias, targets, scratch, zero) = routines, operands
    blocks, tables, bounds, channel_step, column_step = layout
    width, pitch, across = PANEL_VECTORS * lanes(bias), s.column_block, (s.columns - 1) // s.column_block + 1
    slab = scratch + part * s.channel_block * s.taps * pitch
    first, stop = share(s.portions * groups * across, part, parts)
    for piece in range(first, stop):
        portion, group, j = piece // (groups * across), piece // across % groups, piece % across * pitch
        n, column = min(pitch, s.columns - j), group * s.columns + j
        weight = weights + (piece // across if learning else group) * s.channels * s.columns * s.taps
        for c in range(0, s.channels, s.channel_block):
            channels = min(s.channel_block, s.channels - c)
            source = sources + ((group * s.channels + c) * channel_step + j * column_step)
            start = bias + column if c == 0 and address_of(bias) else null(bias)
            if learning:
                call(copy, zero, 0, 0, slab, pitch, channels * s.taps, pitch)
            else:
                pack(copy, weight, slab, c, j, s)
            for index in range(bounds[portion], bounds[portion + 1]):
                block = blocks + index * BLOCK_WORDS
                a, target = source + block[SOURCE], targets + (block[TARGET] + column)
                a_rows, a_depth = tables + block[SOURCE_ROWS], tables + block[SOURCE_DEPTH]
                target_rows, slab_rows = tables + block[TARGET_ROWS], tables + block[WEIGHT_DEPTH]
                m, k = block[POSITIONS], block[TAPS] * channels
                if learning:
                    call(product, a, a_depth, a_rows, target, target_rows, width, slab, slab_rows, k, n, m, start, 1)
                else:
                    call(product, a, a_rows, a_depth, slab, slab_rows, width, target, target_rows, m, n, k, start, c)
            if learning:
                unpack(copy, weight, slab, c, j, s)


class _Layer(NamedTuple):
    """A source and a target, how one reads the other, and whether the weight has the source's channels first."""

    source: Buffer
    target: Buffer
    axes: list[patches.Axis]
    groups: int
    transposed: bool


def _slabs(plan: Plan, layer: _Layer, groups: int, channels: int, columns: int) -> tuple[int, Slabs]:
    """The number of parts, and how they divide the work."""
    dtype, taps = layer.source.dtype, math.prod(len(axis.shifts) for axis in layer.axes)
    room, unit = tuning.CONV_SLAB_BYTES // dtype.itemsize, lanes_of(dtype)
    column_block = even_block(columns, min(room // (channels * taps), tuning.COLUMN_BLOCK), panel_width(dtype))
    column_block = min(column_block, -(-columns // unit) * unit)
    channel_block = min(channels, even_block(channels, room // (column_block * taps), unit))
    rows, pieces = layer.target.size // layer.target.shape[1], groups * -(-columns // column_block)
    # Storing a row costs as much as a few channels do.
    parts = plan.parts(rows * groups * (taps * channels + 4) * max(columns, unit), tuning.PRODUCTS_PER_PART)
    portions = best_portions(parts, pieces, rows, tuning.CONV_PACKING_ROWS)
    if groups > 1 and columns < unit:
        # Such groups share cache lines, so all of them visit a portion while it is in the cache.
        image_bytes = (layer.source.size + layer.target.size) * dtype.itemsize
        portions = max(portions, min(image_bytes // tuning.CONV_IMAGE_BYTES, rows // tuning.CONV_ROWS) // parts * parts)
    return parts, Slabs(channels, columns, taps, layer.transposed, channel_block, column_block, portions)


def _launch(plan: Plan, layer: _Layer, weight: Buffer, bias: Buffer | None, learning: bool) -> None:
    source, target, axes, groups, _ = layer
    dtype, channels, columns = source.dtype, source.shape[1] // groups, target.shape[1] // groups
    depthwise = groups > 1 and channels == columns == 1
    if depthwise:
        groups, columns = 1, groups
    if depthwise or source.shape[1] > tuning.CONV_FEW_CHANNELS:
        source = channels_adjacent(plan, source)
    most_regions = tuning.CONV_REGIONS * math.prod(axis.over for axis in axes)
    runs = patches.runs(source, target, axes, most_regions + 1)
    if math.prod(map(len, runs)) > most_regions:
        source, axes = patches.framed(plan, source, target, axes)
        runs = patches.runs(source, target, axes)

    parts, slabs = _slabs(plan, layer, groups, channels, columns)
    packed = (slabs.channel_block, *(len(axis.shifts) for axis in axes), slabs.column_block)
    bundle = math.gcd(channels, slabs.channel_block)
    # Portions come out even when each has several blocks.
    fair_rows = target.size // target.shape[1] // (8 * slabs.portions - 7)
    most_rows = (
        tuning.CONV_ROWS if slabs.portions > parts else min(tuning.CONV_ROWS, max(tuning.CONV_ROWS // 8, fair_rows))
    )
    blocks, tables = patches.tabulate(source, target, runs, packed, bundle, most_rows)
    layout = *map(plan.table, (blocks, tables, patches.divide(blocks, slabs.portions))), source.strides[1], depthwise
    routines = product_routine(dtype, tables=True, channelwise=depthwise), copy_routine(dtype)
    scratch, zero = plan.scratch((parts, *packed), dtype), plan.table([0], dtype)
    with summed(plan, weight, slabs.portions if learning else 1) as weights:
        operands = source, weights, bias or Buffer.absent(dtype), target, scratch, zero
        plan.launch(convolve, parts, routines, operands, layout, groups, learning, slabs)


def _widened(layer: _Layer, weight: Buffer) -> tuple[_Layer, np.ndarray] | None:
    """A faster layer with more columns, if there is one, and where in `weight` its own weight comes from."""
    factor = widening.best_factor(layer.target, layer.axes[-1]) if layer.groups == 1 else 1
    if factor == 1:
        return None
    target, axis, origins = widening.widen(layer.target, layer.axes[-1], weight, factor, layer.transposed)
    return _Layer(layer.source, target, [*layer.axes[:-1], axis], 1, False), origins


def add_convolution(
    plan: Plan,
    target: Buffer,
    source: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    geometry: Convolution,
    transposed: bool,
) -> None:
    """Add to a plan a convolution, or its transpose, into a channels-last `target`. Weight and bias are dense."""
    layer = _Layer(source, target, patches.axes_of(geometry, transposed), geometry.groups, transposed)
    # The zeros in a wider weight carry NaN to neighbouring outputs, as Winograd's tiles do.
    if geometry.winograd and (wider := _widened(layer, weight)):
        layer, origins = wider
        weight = widening.spread(plan, weight, origins)
        bias = bias and widening.spread(plan, bias, np.arange(len(origins)) % bias.size)
    _launch(plan, layer, weight, bias, learning=False)


def add_weight_gradient(plan: Plan, dw: Buffer, g: Buffer, x: Buffer, geometry: Convolution) -> None:
    """Add to a plan the gradient of a convolution's weight, into `dw` in C order."""
    # The transpose has the same gradient, with the channels of x in the lanes of the vectors instead of those of g.
    x_cost, g_cost = (widening.lane_cost(images.shape[1] // geometry.groups, dw.dtype) for images in (x, g))
    transposed = x_cost * tuning.SWAPPING_GAIN < g_cost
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
