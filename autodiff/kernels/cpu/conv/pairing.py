"""Layers in bfloat16, for a tile that multiplies pairs.

A convolution sums over channels, so a pair is two neighbouring channels, and a channels-last image is read in place.
The weight's gradient sums over images, so there a pair is the same element of two images. Either way, the layer is then
like one in float32, with half as many of those.
"""

from autodiff.kernels import buffers
from autodiff.kernels.cpu.conv.slabs import Slabs, pack
from autodiff.kernels.cpu.gemm.packing import add_packing, pack_routine, packed_dtype, packed_shape
from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper
from autodiff.kernels.cpu.simd import Pointer, call, keep_rolled
from autodiff.kernels.cpu.simd.pairs import PAIR
from autodiff.kernels.tuning import STAGED_CHANNELS


def has_pairs(images: Buffer) -> bool:
    """Whether the tile multiplies the dtype of these images in pairs."""
    return packed_dtype(images.dtype) == PAIR


def pairs_channels(source: Buffer, groups: int) -> bool:
    """Whether each group's channels can form pairs."""
    return has_pairs(source) and source.shape[1] // groups % 2 == 0


def paired_channels(plan: Plan, images: Buffer) -> Buffer:
    """(N, C, *spatial) as (N, C / 2, *spatial) of pairs."""
    (count, channels, *size), (image, channel, *steps) = images.shape, images.strides
    if channel != 1 or sum([step % 2 for step in (image, *steps)]) != 0:
        images = dense(plan, images, buffers.channels_last(images.ndim))
    strides = [1 if axis == 1 else step // 2 for axis, step in enumerate(images.strides)]
    return Buffer(images.slot, images.offset, (count, channels // 2, *size), tuple(strides), PAIR)


def paired_images(plan: Plan, images: Buffer, keeps_planes: bool = False) -> Buffer:
    """(N, C, *spatial) as (⌈N / 2⌉, C, *spatial) of pairs: channels last, unless it `keeps_planes` in C order."""
    order = None if keeps_planes and images.is_dense() else buffers.channels_last(images.ndim)
    pairs = plan.scratch(packed_shape(images.shape, 0, images.dtype), PAIR, order)
    size = images.size // images.shape[0]
    rows = dense(plan, images, order).view((images.shape[0], size))
    add_packing(plan, pairs.view((pairs.shape[0], size)), rows, images.dtype, 0)
    return pairs


def staging(plan: Plan, weight: Buffer, source: Buffer, parts: int, s: Slabs) -> tuple:
    """What `pack_pairs` needs for this weight, which meets a 16-bit `source`."""
    stages = plan.scratch((parts, STAGED_CHANNELS * s.taps * s.column_block), weight.dtype)
    return pack_routine(weight.dtype, source.dtype, 0), stages, stages.shape[1]


@helper
def unpaired(s: Slabs, channel_block: int) -> Slabs:
    """Slabs of so many of the weight's own channels, for those that count pairs."""
    return Slabs(2 * s.channels, s.columns, s.taps, s.transposed, channel_block, s.column_block, s.portions, 0)


@helper
def pack_pairs(copy: int, means: tuple, part: int, weight: Pointer, slab: Pointer, c: int, j: int, s: Slabs) -> None:
    """`pack`, where `c` and `s` count pairs. `means` is from `staging`.

    Taps lie between the two channels of a pair, so a few channels at a time are first packed as they are.
    """
    pair, stage, row = means[0], means[1] + part * means[2], s.taps * s.column_block
    stop = 2 * min(c + s.channel_block, s.channels)
    if s.taps == 1:
        pack(pair, weight, slab, 2 * c, j, unpaired(s, 2 * s.channel_block))
    for first in range(2 * c, stop if s.taps > 1 else 0, STAGED_CHANNELS):
        keep_rolled()
        channels = min(STAGED_CHANNELS, stop - first)
        pack(copy, weight, stage, first, j, unpaired(s, channels))
        call(pair, stage, row, 1, slab + (first // 2 - c) * row, row, channels, row)
