"""Offset tables through which the matrix tile reads the patches of an image, in place.

The target's positions are cut into regions: boxes in which the same taps of the kernel fall inside the source. So
padding is never stored or multiplied, and a strided transposed convolution is one more set of regions per phase.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autodiff.kernels import buffers
from autodiff.kernels.cpu.loops.copying import add_copy, add_zeros
from autodiff.kernels.cpu.runtime import Buffer, Plan
from autodiff.kernels.windows import Convolution


class Axis(NamedTuple):
    """Through tap t, target position p reads source position (p * times + shifts[t]) / over, where that is whole."""

    times: int
    over: int
    shifts: tuple[int, ...]

    def reads(self, position: int) -> dict[int, int]:
        """The source position for each tap that has one, inside the source or not."""
        places = enumerate(position * self.times + shift for shift in self.shifts)
        return {tap: place // self.over for tap, place in places if place % self.over == 0}


def axes_of(geometry: Convolution, transposed: bool) -> list[Axis]:
    """The spatial axes of a convolution, or of its transpose."""
    axes = []
    rows = zip(geometry.kernel, geometry.stride, geometry.padding, geometry.dilation, strict=True)
    for taps, stride, (before, _), gap in rows:
        shifts = tuple(tap * gap - before for tap in range(taps))
        axes.append(Axis(1, stride, tuple(-shift for shift in shifts)) if transposed else Axis(stride, 1, shifts))
    return axes


class Run(NamedTuple):
    """Evenly spaced target positions along one axis, and where the first of them reads the source for each tap."""

    first: int
    length: int
    target_step: int
    source_step: int
    reads: dict[int, int]


def _axis_runs(sources: int, targets: int, axis: Axis) -> Iterator[Run]:
    for phase in range(min(axis.over, targets)):
        length = len(range(phase, targets, axis.over))
        # Where each tap enters the source, and where it leaves.
        crossings = {-((origin - edge) // axis.times) for origin in axis.reads(phase).values() for edge in (0, sources)}
        for start, stop in itertools.pairwise(sorted({0, length} | {at for at in crossings if 0 < at < length})):
            first = phase + start * axis.over
            inside = {tap: at for tap, at in axis.reads(first).items() if 0 <= at < sources}
            yield Run(first, stop - start, axis.over, axis.times, inside)


def runs(source: Buffer, target: Buffer, axes: list[Axis], most: int | None = None) -> list[list[Run]]:
    """For each spatial axis, its runs, or the first `most` of them. A region is one run of each axis."""
    rows = zip(source.shape[2:], target.shape[2:], axes, strict=True)
    return [list(itertools.islice(_axis_runs(*row), most)) for row in rows]


def framed(plan: Plan, source: Buffer, target: Buffer, axes: list[Axis]) -> tuple[Buffer, list[Axis]]:
    """A copy of `source` among enough zeros that no tap falls outside it, and the axes that read the copy."""
    margins, size, moved = [], [], []
    for sources, targets, axis in zip(source.shape[2:], target.shape[2:], axes, strict=True):
        margin = max(0, -(min(axis.shifts) // axis.over))
        margins.append(margin)
        size.append(margin + max(sources, ((targets - 1) * axis.times + max(axis.shifts)) // axis.over + 1))
        moved.append(axis._replace(shifts=tuple(shift + margin * axis.over for shift in axis.shifts)))
    order = buffers.channels_last(source.ndim) if source.strides[1] == 1 else None
    frame = plan.scratch((*source.shape[:2], *size), source.dtype, order)
    add_zeros(plan, frame)
    add_copy(plan, frame.view(source.shape, frame.strides, int(np.dot(margins, frame.strides[2:]))), source)
    return frame, moved


def _offsets(indices: Sequence, strides: Sequence[int]) -> np.ndarray:
    """The offset of each combination of `indices`, in C order."""
    result = np.zeros(1, np.int64)
    for along, stride in zip(indices, strides, strict=True):
        result = np.add.outer(result, np.asarray(along, np.int64) * stride).ravel()
    return result


def _cut(shape: Sequence[int], most: int) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
    """Cut a box into blocks of at most `most` positions: their corners, the indices within one, and their sizes."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    inner = math.prod(shape[axis + 1 :])
    step = -(-shape[axis] // -(-shape[axis] // (most // inner)))
    extent = (*[1] * axis, step, *shape[axis + 1 :])
    corners = [np.arange(0, size, length) for size, length in zip(shape, extent, strict=True)]
    sizes = np.tile(np.minimum(shape[axis] - corners[axis], step) * inner, math.prod(shape[:axis]))
    return corners, [np.arange(length) for length in extent], sizes


# A block is a row of: where it starts in the source and the target, how many positions and taps it has, and where its
# four tables start. Two locate each position in source and target, and two each (channel, tap) in source and weight.
SOURCE, TARGET, POSITIONS, TAPS, SOURCE_ROWS, TARGET_ROWS, SOURCE_DEPTH, WEIGHT_DEPTH = range(8)
BLOCK_WORDS = 8


def tabulate(
    source: Buffer, target: Buffer, axes: list[list[Run]], packed: Sequence[int], bundle: int, most_rows: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The blocks that cover `target`, their tables, and how far into source and target those before each one reach.

    `packed` is the shape of the weight: (channels, *kernel, pitch).
    The depth runs over `bundle` channels, then the taps, then the bundles, so its start serves a smaller slab too.
    Blocks come in the order in which they end in the target, so that neighbouring regions meet in the cache.
    """
    images, bundles = source.shape[0], range(0, packed[0], bundle)
    slab_strides = buffers.dense_strides(packed)[:-1]
    blocks, tables, ends, used = [], [], [], 0
    for region in itertools.product(*axes):
        first, lengths, target_steps, source_steps, reads = zip(*region, strict=True)
        source_strides = np.multiply((source.strides[0], *source.strides[2:]), (1, *source_steps)).tolist()
        target_strides = np.multiply((target.strides[0], *target.strides[2:]), (1, *target_steps)).tolist()
        corners, within, sizes = _cut((images, *lengths), most_rows)
        own = [
            _offsets(within, source_strides),
            _offsets(within, target_strides),
            _offsets(
                [bundles, *(list(along.values()) for along in reads), range(bundle)],
                (*source.strides[1:], source.strides[1]),
            ),
            _offsets([bundles, *map(list, reads), range(bundle)], (*slab_strides, slab_strides[0])),
        ]
        *places, used = itertools.accumulate(map(len, own), initial=used)
        starts = (
            _offsets(corners, source_strides),
            _offsets(corners, target_strides) + np.dot(first, target.strides[2:]),
        )
        source_ends = starts[0] + own[0][sizes - 1] + own[2].max() if own[2].size else 0 * sizes
        ends.append(np.stack([source_ends, starts[1] + own[1][sizes - 1] + target.shape[1]], 1))
        blocks.append(np.stack(np.broadcast_arrays(*starts, sizes, math.prod(map(len, reads)), *places), 1))
        tables += own
    order = np.argsort(np.concatenate(ends)[:, 1], kind="stable")
    reaches = np.maximum.accumulate(np.vstack([[0, 0], np.concatenate(ends)[order]]))
    return np.concatenate(blocks)[order], np.concatenate(tables), reaches


def _work(blocks: np.ndarray) -> np.ndarray:
    return blocks[:, POSITIONS] * (blocks[:, TAPS] + 1)


def progress(blocks: np.ndarray) -> np.ndarray:
    """How much work is done before each block, and after the last."""
    return np.cumsum([0, *_work(blocks)])


def ahead(blocks: np.ndarray, reaches: np.ndarray) -> np.ndarray:
    """How far to have prefetched before each block: at an even pace, with enough of a lead for every block."""
    done = progress(blocks)
    even = np.outer(done / done[-1], reaches[-1])
    return (even + (reaches[1:] - even[:-1]).max(0)).astype(np.int64)


def divide(blocks: np.ndarray, shares: int) -> np.ndarray:
    """The `shares + 1` bounds that divide the blocks into equal amounts of work."""
    work = _work(blocks)
    return np.searchsorted(np.cumsum(work) - work / 2, np.linspace(0, work.sum(), shares + 1))
