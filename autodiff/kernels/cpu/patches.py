"""Offset tables through which the matrix tile reads the patches of an image, in place.

The target's positions are cut into regions: boxes in which the same taps of the kernel fall inside the source. So
padding is never stored or multiplied, and a strided transposed convolution is one more set of regions per phase.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autodiff.kernels import buffers, tuning
from autodiff.kernels.cpu.plans import Buffer
from autodiff.kernels.geometry import Convolution


class Run(NamedTuple):
    """Evenly spaced target positions along one axis, and where the first of them reads the source for each tap."""

    first: int
    length: int
    target_step: int
    source_step: int
    reads: dict[int, int]


def _axis_runs(sources: int, targets: int, geometry: Convolution, axis: int, transposed: bool) -> Iterator[Run]:
    stride, before = geometry.stride[axis], geometry.padding[axis][0]
    shifts = {tap: tap * geometry.dilation[axis] - before for tap in range(geometry.kernel[axis])}
    target_step, source_step = (stride, 1) if transposed else (1, stride)
    for phase in range(min(target_step, targets)):
        origins = shifts
        if transposed:
            origins = {tap: (phase - shift) // stride for tap, shift in shifts.items() if (phase - shift) % stride == 0}
        length = len(range(phase, targets, target_step))
        # A tap enters the source at its first position, and leaves it after its last.
        crossings = {-((origin - edge) // source_step) for origin in origins.values() for edge in (0, sources)}
        for start, stop in itertools.pairwise(sorted({0, length} | {at for at in crossings if 0 < at < length})):
            reads = {tap: origin + start * source_step for tap, origin in origins.items()}
            inside = {tap: at for tap, at in reads.items() if 0 <= at < sources}
            yield Run(phase + start * target_step, stop - start, target_step, source_step, inside)


def runs(source: Buffer, target: Buffer, geometry: Convolution, transposed: bool) -> list[list[Run]]:
    """For each spatial axis, its runs. A region is one run of each axis."""
    sizes = enumerate(zip(source.shape[2:], target.shape[2:], strict=True))
    return [list(_axis_runs(*pair, geometry, axis, transposed)) for axis, pair in sizes]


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
    source: Buffer, target: Buffer, axes: list[list[Run]], packed: Sequence[int], most_rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """The blocks that cover `target`, and their tables, for weights of the shape `packed`: (channels, *kernel, pitch).

    Blocks come a few images at a time, so that the regions of an image meet it in the cache.
    """
    images, channels = source.shape[0], range(packed[0])
    image_bytes = (source.size + target.size) // images * source.dtype.itemsize
    together = max(1, tuning.CONV_IMAGE_BYTES // image_bytes)
    blocks, tables, owners, used = [], [], [], 0
    for region in itertools.product(*axes):
        first, lengths, target_steps, source_steps, reads = zip(*region, strict=True)
        source_strides = np.multiply((source.strides[0], *source.strides[2:]), (1, *source_steps)).tolist()
        target_strides = np.multiply((target.strides[0], *target.strides[2:]), (1, *target_steps)).tolist()
        corners, within, sizes = _cut((images, *lengths), most_rows)
        own = [
            _offsets(within, source_strides),
            _offsets(within, target_strides),
            _offsets([channels, *(list(along.values()) for along in reads)], source.strides[1:]),
            _offsets([channels, *map(list, reads)], buffers.dense_strides(packed)[:-1]),
        ]
        *places, used = itertools.accumulate(map(len, own), initial=used)
        starts = (
            _offsets(corners, source_strides),
            _offsets(corners, target_strides) + np.dot(first, target.strides[2:]),
        )
        blocks.append(np.stack(np.broadcast_arrays(*starts, sizes, math.prod(map(len, reads)), *places), 1))
        owners.append(np.repeat(corners[0] + len(within[0]) // 2, len(sizes) // len(corners[0])) // together)
        tables += own
    return np.concatenate(blocks)[np.argsort(np.concatenate(owners), kind="stable")], np.concatenate(tables)


def divide(blocks: np.ndarray, shares: int) -> np.ndarray:
    """The `shares + 1` bounds that divide the blocks into equal amounts of work."""
    work = blocks[:, POSITIONS] * (blocks[:, TAPS] + 1)
    return np.searchsorted(np.cumsum(work) - work / 2, np.linspace(0, work.sum(), shares + 1))
