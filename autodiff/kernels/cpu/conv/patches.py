"""Offset tables through which the matrix tile reads the patches of an image, in place.

The target's positions are cut into regions: boxes in which the same taps of the kernel fall inside the source. So
padding is never stored or multiplied, and a strided transposed convolution is one more set of regions per phase.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autodiff.kernels import buffers, tuning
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


def _each_run(sources: int, targets: int, axis: Axis) -> Iterator[Run]:
    for phase in range(min(axis.over, targets)):
        length = len(range(phase, targets, axis.over))
        # Where each tap enters the source, and where it leaves.
        crossings = {-((origin - edge) // axis.times) for origin in axis.reads(phase).values() for edge in (0, sources)}
        for start, stop in itertools.pairwise(sorted({0, length} | {at for at in crossings if 0 < at < length})):
            first = phase + start * axis.over
            inside = {tap: at for tap, at in axis.reads(first).items() if 0 <= at < sources}
            yield Run(first, stop - start, axis.over, axis.times, inside)


# One axis has far fewer sizes than images have shapes.
@functools.lru_cache(tuning.PLANS_PER_KERNEL)
def _axis_runs(sources: int, targets: int, axis: Axis, most: int | None) -> list[Run]:
    return list(itertools.islice(_each_run(sources, targets, axis), most))


def runs(source: Buffer, target: Buffer, axes: list[Axis], most: int | None = None) -> list[list[Run]]:
    """For each spatial axis, its runs, or the first `most` of them. A region is one run of each axis."""
    rows = zip(map(int, source.shape[2:]), map(int, target.shape[2:]), axes, strict=True)
    return [_axis_runs(*row, most) for row in rows]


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


def _cut(shape: Sequence[int], most: int) -> tuple[int, list[int]]:
    """Cut a box into blocks of at most `most` positions: the axis along which some are short, and their shape."""
    axis, inner = len(shape) - 1, 1
    while axis and inner * shape[axis] <= most:
        axis, inner = axis - 1, inner * shape[axis]
    step = -(-shape[axis] // -(-shape[axis] // (most // inner)))
    return axis, [*[1] * axis, step, *shape[axis + 1 :]]


def _grids(shapes: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The points of many grids, each in C order, for (grids, axes) of sizes and (grids, axes, n) of steps.

    Returns each point's grid, each point's n offsets, and each grid's first point.
    """
    counts = shapes.prod(1)
    grid, firsts = np.arange(len(shapes)).repeat(counts), counts.cumsum() - counts
    inner = counts[:, None] // shapes.cumprod(1)
    indices = (np.arange(len(grid)) - firsts[grid])[:, None] // inner[grid] % shapes[grid]
    return grid, np.einsum("pa,pan->pn", indices, steps[grid]), firsts


def _depth_tables(
    source: Buffer, axes: list[list[Run]], packed: Sequence[int], bundle: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Region by region, the offsets of each (channel, tap) in the source and in the weight; and each region's taps."""
    # For each region and tap: where it reads the source, or NaN if outside.
    places = np.zeros((1, 1))
    for along, taps, stride in zip(axes, packed[1:-1], source.strides[2:], strict=True):
        own = np.array([[run.reads.get(tap, np.nan) for tap in range(taps)] for run in along]) * stride
        places = (places[:, None, :, None] + own[:, None]).reshape(len(places) * len(along), -1)
    inside, starts = places == places, np.arange(0, packed[0], bundle)
    region, start, tap = inside[:, None].repeat(len(starts), 1).nonzero()
    channel, within, slab_step = starts[start], np.arange(bundle), math.prod(packed[1:])
    in_source = (places[region, tap].astype(np.int64) + channel * source.strides[1])[:, None] + within * source.strides[
        1
    ]
    in_weight = (tap * packed[-1] + channel * slab_step)[:, None] + within * slab_step
    return in_source.ravel(), in_weight.ravel(), inside.sum(1)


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
    # NumPy's calls cost more than its arithmetic here, so each serves all regions.
    extents, counts, steps, facts = (list[int]() for _ in range(4))
    for box in itertools.product(*axes):
        shape, own, first = [source.shape[0]], [source.strides[0], target.strides[0]], 0
        for run, reading, writing in zip(box, source.strides[2:], target.strides[2:], strict=True):
            shape.append(run.length)
            own += run.source_step * reading, run.target_step * writing
            first += run.first * writing
        axis, extent = _cut(shape, most_rows)
        extents += extent
        counts += [-(-size // length) for size, length in zip(shape, extent, strict=True)]
        steps += own
        facts += first, math.prod(extent), math.prod(shape[axis:]), -(-shape[axis] // extent[axis])
    firsts, full, line, per_line = np.array(facts).reshape(-1, 4).T
    shapes, strides = (
        np.array([extents, counts]).reshape(2, len(firsts), -1),
        np.array(steps).reshape(len(firsts), -1, 2),
    )
    _, rows, row_starts = _grids(shapes[0], strides)
    region, starts, block_starts = _grids(shapes[1], strides * shapes[0][:, :, None])
    in_source, in_weight, taps = _depth_tables(source, axes, packed, bundle)
    depths = taps * (-(-packed[0] // bundle) * bundle)
    depth_starts = depths.cumsum() - depths

    tables = np.concatenate([rows[:, 0], rows[:, 1], in_source, in_weight])
    places = (
        row_starts,
        row_starts + len(rows),
        depth_starts + 2 * len(rows),
        depth_starts + len(tables) - len(in_weight),
    )
    blocks = np.array([0 * firsts, firsts, full, taps, *places]).T[region]
    blocks[:, SOURCE : TARGET + 1] += starts
    before = (np.arange(len(region)) - block_starts[region]) % per_line[region] * full[region]
    blocks[:, POSITIONS] = np.minimum(full[region], line[region] - before)

    ends = blocks[:, SOURCE : TARGET + 1] + rows[blocks[:, SOURCE_ROWS] + blocks[:, POSITIONS] - 1]
    deepest = np.zeros_like(taps)
    deepest[taps > 0] = np.maximum.reduceat(in_source, depth_starts[taps > 0])
    ends[:, 0] = (ends[:, 0] + deepest[region]) * (blocks[:, TAPS] > 0)
    ends[:, 1] += target.shape[1]
    order = ends[:, 1].argsort(kind="stable")
    return blocks[order], tables, np.maximum.accumulate(np.concatenate([[[0, 0]], ends[order]]))


def _work(blocks: np.ndarray) -> np.ndarray:
    return blocks[:, POSITIONS] * (blocks[:, TAPS] + 1)


def progress(blocks: np.ndarray) -> np.ndarray:
    """How much work is done before each block, and after the last."""
    return np.concatenate([[0], _work(blocks).cumsum()])


def ahead(blocks: np.ndarray, reaches: np.ndarray) -> np.ndarray:
    """How far to have prefetched before each block: at an even pace, with enough of a lead for every block."""
    done = progress(blocks)
    even = (done / done[-1])[:, None] * reaches[-1]
    return (even + (reaches[1:] - even[:-1]).max(0)).astype(np.int64)


def divide(blocks: np.ndarray, shares: int) -> np.ndarray:
    """The `shares + 1` bounds that divide the blocks into equal amounts of work."""
    work = _work(blocks)
    done = work.cumsum()
    return (done - work / 2).searchsorted(np.arange(shares + 1) * (done[-1] / shares))
