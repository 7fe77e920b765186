"""What the methods of convolution share: the weight is cut into slabs that stay in a thread's L2 cache.

The source has `channels`, which are summed over, and the target has `columns`. A packed slab is a matrix with one row
for each (channel, tap).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from autodiff.kernels import tuning
from autodiff.kernels.cpu import blocking
from autodiff.kernels.cpu.gemm.epilogue import Epilogue
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, share
from autodiff.kernels.cpu.runtime.prefetch import extent, read_ahead, want_matrix
from autodiff.kernels.cpu.simd import Pointer, call
from autodiff.kernels.windows import Convolution


class Problem(NamedTuple):
    """A convolution of `source`, or its transpose, into a channels-last `target`. Weight and bias are dense."""

    target: Buffer
    source: Buffer
    weight: Buffer
    bias: Buffer | None
    geometry: Convolution
    transposed: bool
    epilogue: Epilogue | None = None


class Slabs(NamedTuple):
    """One group's weight, the size of a slab, and into how many portions the positions are divided."""

    channels: int
    columns: int
    taps: int
    transposed: bool
    channel_block: int
    column_block: int
    portions: int


@helper
def pack(copy: int, weight: Pointer, slab: Pointer, c: int, j: int, s: Slabs) -> None:
    """Pack the slab that starts at channel `c` and column `j`."""
    channels, n, pitch = min(s.channel_block, s.channels - c), min(s.column_block, s.columns - j), s.column_block
    if not s.transposed:
        call(copy, weight + (j * s.channels + c) * s.taps, 1, s.channels * s.taps, slab, pitch, channels * s.taps, n)
    elif s.taps == 1:
        call(copy, weight + (c * s.columns + j), s.columns, 1, slab, pitch, channels, n)
    else:
        # One short row at a time would leave the memory idle.
        for i in range(channels):
            read_ahead(weight + ((c + i) * s.columns + j) * s.taps, 0, n * s.taps)
        for i in range(channels):
            filters = weight + ((c + i) * s.columns + j) * s.taps
            call(copy, filters, 1, s.taps, slab + i * s.taps * pitch, pitch, s.taps, n)


@helper
def want_slab(queue: Pointer, weight: Pointer, c: int, j: int, s: Slabs, turn: int, turns: int) -> None:
    """Queue one turn's share of what `pack` reads, if there is such a slab."""
    channels, n = min(s.channel_block, s.channels - c), min(s.column_block, s.columns - j)
    lines, line, run, start, length = (
        (channels, c, n, j, s.columns) if s.transposed else (n, j, channels, c, s.channels)
    )
    want_matrix(queue, weight + (line * length + start) * s.taps, lines, length * s.taps, run * s.taps, 1, turn, turns)


@helper
def unpack(copy: int, weight: Pointer, slab: Pointer, c: int, j: int, s: Slabs) -> None:
    """The reverse of `pack`."""
    channels, n, pitch = min(s.channel_block, s.channels - c), min(s.column_block, s.columns - j), s.column_block
    if not s.transposed:
        call(copy, slab, 1, pitch, weight + (j * s.channels + c) * s.taps, s.channels * s.taps, n, channels * s.taps)
    else:
        for i in range(channels):
            filters = weight + ((c + i) * s.columns + j) * s.taps
            call(copy, slab + i * s.taps * pitch, 1, pitch, filters, s.taps, n, s.taps)


def even_block(size: int, most: int, unit: int) -> int:
    """The multiple of `unit` that cuts `size` into the fewest and most equal blocks, of one unit or at most `most`."""
    units = -(-size // unit)
    return -(-units // -(-units // max(1, most // unit))) * unit


def narrower(block: int, size: int, parts: int, unit: int, cut: Callable = even_block) -> list[int]:
    """`block`, and the narrower ones, made by `cut`, that might give each part a piece of `size`."""
    counts = {*(1 << power for power in range(parts.bit_length())), 3, parts}
    blocks = {min(block, cut(size, -(-size // count), unit)) for count in counts if count <= parts}
    return sorted({block, *blocks}, reverse=True)


def portion_counts(parts: int, pieces: int, most: int, nbytes: int) -> list[int]:
    """Numbers of portions, up to `most`, that give each part just under 1, 2 or 3 pieces.

    A portion has so many `pieces`, and needs `nbytes` for a sum of its own.
    """
    most = min(most, max(parts * tuning.SHARED_BYTES_PER_PART // max(nbytes, 1), 2))
    counts = {1, parts // math.gcd(parts, pieces), *(parts * turns // pieces for turns in (1, 2, 3))}
    return sorted({min(max(count, 1), parts, most) for count in counts})


@kernel
def read_shares(part: int, parts: int, x: Pointer, size: int, queue: Pointer) -> None:
    """Bring x into the caches. The queue ties this launch to the next, or `compile` would drop it as unused."""
    first, stop = share(size, part, parts)
    read_ahead(x, first, stop)


def add_shared_read(plan: Plan, images: Buffer, readers: int, queue: Buffer) -> None:
    """Add to a plan one pass, in order, over images of which so many parts are about to read the same positions.

    They have waited in memory since the forward pass, and otherwise all those parts would wait for the same lines.
    """
    size, parts = extent(images), plan.parts(images.size)
    fits = size * images.dtype.itemsize <= parts * blocking.READ_AHEAD_BYTES
    if size and fits and min(readers, parts) >= tuning.LEAST_SHARERS:
        plan.launch(read_shares, parts, images, size, queue)
