"""Convolution of any geometry, as products of patches with slabs of the weight that stay in the L2 cache.

The weight gradient is the same product with positions and depth swapped. A depthwise layer counts as one group with
one channel, on the tile's channelwise form.
"""

import math

from autodiff.kernels import buffers, tuning
from autodiff.kernels.cpu import patches
from autodiff.kernels.cpu.compiler import kernel, share
from autodiff.kernels.cpu.copying import add_copy, add_zeros, channels_adjacent, copy_routine, dense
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


def _with_margins(plan: Plan, source: Buffer, geometry: Convolution, transposed: bool) -> tuple[Buffer, Convolution]:
    """A copy of `source` among enough zeros that no tap falls outside it, and the geometry that reads the copy."""
    margins, padding = geometry.padding, [(0, 0)] * len(geometry.kernel)
    if transposed:
        axes = zip(geometry.kernel, geometry.dilation, geometry.stride, strict=True)
        reach = [-(-(taps - 1) * gap // stride) for taps, gap, stride in axes]
        margins = tuple(zip(reach, reach, strict=True))
        sides = zip(geometry.padding, reach, geometry.stride, strict=True)
        padding = [(before + extra * stride, after) for (before, after), extra, stride in sides]
    size = [length + sum(pair) for length, pair in zip(source.shape[2:], margins, strict=True)]
    order = buffers.channels_last(source.ndim) if source.strides[1] == 1 else None
    padded = plan.scratch((*source.shape[:2], *size), source.dtype, order)
    corner = sum(before * stride for (before, _), stride in zip(margins, padded.strides[2:], strict=True))
    add_zeros(plan, padded)
    add_copy(plan, padded.view(source.shape, padded.strides, corner), source)
    return padded, geometry._replace(padding=tuple(padding))


def _add(
    plan: Plan,
    operands: tuple[Buffer, Buffer, Buffer],
    bias: Buffer,
    geometry: Convolution,
    transposed: bool = False,
    learning: bool = False,
) -> None:
    source, weight, target = operands
    dtype, taps, groups = source.dtype, math.prod(geometry.kernel), geometry.groups
    channels, columns = source.shape[1] // groups, target.shape[1] // groups
    depthwise = groups > 1 and channels == columns == 1
    if depthwise:
        groups, columns = 1, groups
    if depthwise or source.shape[1] > tuning.CONV_FEW_CHANNELS:
        source = channels_adjacent(plan, source)
    axes = patches.runs(source, target, geometry, transposed)
    if math.prod(map(len, axes)) > tuning.CONV_REGIONS * (math.prod(geometry.stride) if transposed else 1):
        source, geometry = _with_margins(plan, source, geometry, transposed)
        axes = patches.runs(source, target, geometry, transposed)

    width, room = panel_width(dtype), tuning.CONV_SLAB_BYTES // dtype.itemsize
    column_block = even_block(columns, min(room // (channels * taps), tuning.COLUMN_BLOCK), width)
    column_block = min(column_block, -(-columns // lanes_of(dtype)) * lanes_of(dtype))
    channel_block = even_block(channels, room // (column_block * taps), min(channels, lanes_of(dtype)))
    rows, pieces = target.size // target.shape[1], groups * -(-columns // column_block)
    products = rows * taps * groups * max(channels, 4) * max(columns, lanes_of(dtype))
    parts = plan.parts(products, tuning.PRODUCTS_PER_PART)
    portions = best_portions(parts, pieces, rows, tuning.CONV_PACKING_ROWS)

    most_rows = min(tuning.CONV_ROWS, max(tuning.CONV_ROWS // 8, rows // (8 * portions - 7)))
    packed = (channel_block, *geometry.kernel, column_block)
    blocks, tables = patches.tabulate(source, target, axes, packed, most_rows)
    layout = *map(plan.table, (blocks, tables, patches.divide(blocks, portions))), source.strides[1], depthwise
    slabs = Slabs(channels, columns, taps, transposed, channel_block, column_block, portions)
    routines = product_routine(dtype, tables=True, channelwise=depthwise), copy_routine(dtype)
    with summed(plan, weight, portions if learning else 1) as weights:
        arrays = source, weights, bias, target, plan.scratch((parts, *packed), dtype), plan.table([0], dtype)
        plan.launch(convolve, parts, routines, arrays, layout, groups, learning, slabs)


def add_convolution(
    plan: Plan, target: Buffer, source: Buffer, weight: Buffer, bias: Buffer, geometry: Convolution, transposed: bool
) -> None:
    """Add to a plan a convolution, or its transpose, into a channels-last `target`. No operand is empty."""
    _add(plan, (source, dense(plan, weight), target), bias, geometry, transposed=transposed)


def add_weight_gradient(plan: Plan, dw: Buffer, g: Buffer, x: Buffer, geometry: Convolution) -> None:
    """Add to a plan the gradient of a convolution's weight, into `dw` in C order. No operand is empty."""
    _add(plan, (x, dw, channels_adjacent(plan, g)), Buffer.absent(dw.dtype), geometry, learning=True)
