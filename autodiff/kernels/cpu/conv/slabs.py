"""What the methods of convolution share: the weight is cut into slabs that stay in a thread's L2 cache.

The source has `channels`, which are summed over, and the target has `columns`. A packed slab is a matrix with one row
for each (channel, tap).
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from autodiff.dtypes import NARROW_FLOATS
from autodiff.kernels import buffers, tuning
from autodiff.kernels.cpu import blocking
from autodiff.kernels.cpu.gemm.epilogue import Epilogue
from autodiff.kernels.cpu.gemm.matmul import unrounded
from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, share
from autodiff.kernels.cpu.runtime.prefetch import extent, read_ahead, want_matrix
from autodiff.kernels.cpu.simd import Pointer, call, keep_rolled, lanes
from autodiff.kernels.sizes import greatest, least
from autodiff.kernels.windows import Convolution


class Problem(NamedTuple):
    """A convolution of `source`, or its transpose, into a channels-last `target`. Weight and bias are dense.

    The weight of a plain convolution without groups may instead be `in_panels`. The bias has the dtype of the sums.
    The source's dtype is the precision, to which a float32 weight is to be rounded.
    """

    target: Buffer
    source: Buffer
    weight: Buffer
    bias: Buffer | None
    geometry: Convolution
    transposed: bool
    epilogue: Epilogue | None = None

    @property
    def panel(self) -> int:
        """The width of the weight's panels, or 0."""
        return self.weight.shape[1] if self.weight.ndim > self.source.ndim else 0

    def unpacked(self, plan: Plan) -> "Problem":
        """The same with a dense weight."""
        if not self.panel:
            return self
        return self._replace(weight=dense(plan, self.weight).view((self.target.shape[1], *self.weight.shape[2:])))

    def rounded(self, plan: Plan) -> "Problem":
        """The same with a weight that has been rounded, for a method that does not round as it packs."""
        return self if self.panel else self._replace(weight=dense(plan, self.weight, dtype=self.source.dtype))

    @contextlib.contextmanager
    def unrounded(self, plan: Plan) -> Iterator["Problem"]:
        """The same with a target for whole sums. If that is a new one, leaving the block finishes the real one."""
        if self.target.dtype not in NARROW_FLOATS:
            yield self
            return
        pixels = self.target.permute(*buffers.channels_last(self.target.ndim))
        with unrounded(plan, pixels, self.epilogue) as sums:
            yield self._replace(target=sums.view(self.target.shape, self.target.strides), epilogue=None)


class Slabs(NamedTuple):
    """One group's weight, the size of a slab, and into how many portions the positions are divided.

    Unless `panel` is 0, the weight is packed already: as matrices of so many columns, with all the channels.
    """

    channels: int
    columns: int
    taps: int
    transposed: bool
    channel_block: int
    column_block: int
    portions: int
    panel: int = 0


@helper
def in_panel(weight: Pointer, c: int, j: int, s: Slabs) -> Pointer:
    """Where channel `c` and column `j` start in a weight that is packed already."""
    return weight + ((j - j % s.panel) * s.channels * s.taps + c * s.taps * s.panel + j % s.panel)


@helper
def pack(copy: int, weight: Pointer, slab: Pointer, c: int, j: int, s: Slabs) -> None:
    """Pack the slab that starts at channel `c` and column `j`."""
    channels, n, pitch = min(s.channel_block, s.channels - c), min(s.column_block, s.columns - j), s.column_block
    if s.panel:
        for at in range(0, n, lanes(slab)):
            keep_rolled()
            call(copy, in_panel(weight, c, j + at, s), s.panel, 1, slab + at, pitch, channels * s.taps, lanes(slab))
    elif not s.transposed:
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
def want_slab(queue: Pointer, weight: Pointer, c: int, j: int, s: Slabs, turn: tuple) -> None:
    """Queue a share of what `pack` reads, if there is such a slab. `turn` is as for `want_matrix`."""
    channels, n = min(s.channel_block, s.channels - c), min(s.column_block, s.columns - j)
    for at in range(j, j + n, s.panel if s.panel else s.columns):
        keep_rolled()
        if s.panel:
            start, lines, pitch, run = in_panel(weight, c, at - at % s.panel, s), channels, s.panel, s.panel
        elif s.transposed:
            start, lines, pitch, run = weight + (c * s.columns + j) * s.taps, channels, s.columns, n
        else:
            start, lines, pitch, run = weight + (j * s.channels + c) * s.taps, n, s.channels, channels
        want_matrix(queue, start, lines, pitch * s.taps, run * s.taps, 1, turn)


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
    return -(-units // -(-units // greatest(1, most // unit))) * unit


def narrower(block: int, size: int, parts: int, unit: int, cut: Callable = even_block) -> list[int]:
    """`block`, and the narrower ones, made by `cut`, that might give each part a piece of `size`."""
    counts = {*(1 << power for power in range(parts.bit_length())), 3, parts}
    blocks = {min(block, cut(size, -(-size // count), unit)) for count in counts if count <= parts}
    return sorted({block, *blocks}, reverse=True)


def portion_counts(parts: int, pieces: int, most: int, nbytes: int) -> list[int]:
    """Numbers of portions, up to `most`, that give each part just under 1, 2 or 3 pieces.

    A portion has so many `pieces`, and needs `nbytes` for a sum of its own.
    """
    most = int(least(most, parts, max(parts * tuning.SHARED_BYTES_PER_PART // max(nbytes, 1), 2)))
    counts = {1, parts // math.gcd(parts, pieces), *(parts * turns // pieces for turns in (1, 2, 3))}
    return sorted({min(max(count, 1), most) for count in counts})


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
    if (size > 0) * fits * (least(readers, parts) >= tuning.LEAST_SHARERS):
        plan.launch(read_shares, parts, images, size, queue)
