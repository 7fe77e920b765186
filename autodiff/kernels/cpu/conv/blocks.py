"""Regions cut into blocks, with the offset tables through which the matrix tile reads their patches in place.

The planner describes each region in a few words. A native loop writes out the rest, which grows with the images.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from autodiff.kernels.cpu.conv.patches import Run
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel
from autodiff.kernels.cpu.simd import Pointer, keep_rolled
from autodiff.kernels.sizes import greatest

# A block is a row of: where it starts in the source and the target, how many positions and taps it has, and where its
# four tables start. Two locate each position in source and target, and two each (channel, tap) in source and weight.
SOURCE, TARGET, POSITIONS, TAPS, SOURCE_ROWS, TARGET_ROWS, SOURCE_DEPTH, WEIGHT_DEPTH, BLOCK_WORDS = range(9)
# A region is its first block, then how far beyond a position's start it reads and writes, and a 0.
# A block that waits for its turn has, in those places, where it ends and its number in the region.
_SOURCE_END, _TARGET_END, _NUMBER, _HEAD_WORDS = range(BLOCK_WORDS, BLOCK_WORDS + 4)
# The region's axes follow, from the last: the steps in source and target, the size, a block's size, and how many.
_SIZE, _EXTENT, _COUNT, _AXIS_WORDS = range(2, 6)
_NEVER = 1 << 62


class Tables(NamedTuple):
    """The blocks, in the order in which they end in the target, so that neighbouring regions meet in the cache.

    Before each block, and after the last, `reaches` says how far to have prefetched source and target, and `done` how
    much work is done. `bounds` divides the blocks into portions of equal work.
    """

    blocks: Pointer
    offsets: Pointer
    reaches: Pointer
    done: Pointer
    bounds: Pointer


@helper
def _repeat(offsets: Pointer, count: int, times: int, step: int) -> int:
    """Extend so many offsets by another axis, and return how many that makes."""
    for i in range(count, count * times):
        keep_rolled()
        offsets[i] = offsets[i - count] + step
    return count * times


@helper
def _write_block(block: Pointer, region: Pointer, rank: int, number: int, offsets: Pointer) -> None:
    """One of a region's blocks, or past the last of them one that never has its turn."""
    for word in range(_NUMBER):
        keep_rolled()
        block[word] = region[word]
    block[_NUMBER], positions, axis = number, 1, region + _HEAD_WORDS
    for _ in range(rank):
        keep_rolled()
        at, number = number % axis[_COUNT] * axis[_EXTENT], number // axis[_COUNT]
        block[SOURCE] += at * axis[SOURCE]
        block[TARGET] += at * axis[TARGET]
        positions, axis = positions * min(axis[_EXTENT], axis[_SIZE] - at), axis + _AXIS_WORDS
    block[POSITIONS] = positions
    block[_SOURCE_END] += block[SOURCE] + offsets[block[SOURCE_ROWS] + positions - 1] if block[TAPS] else 0
    block[_TARGET_END] += _NEVER if number else block[TARGET] + offsets[block[TARGET_ROWS] + positions - 1]


@helper
def _pace(reaches: Pointer, done: Pointer, count: int, is_even: bool, limit: int) -> None:
    """Limit every other one of the reaches. If `is_even`, they advance with the work, with enough of a lead."""
    rate, lead = reaches[2 * count] / done[count], 0.0
    for i in range(count):
        keep_rolled()
        lead = max(lead, reaches[2 * i + 2] - rate * done[i])
    for i in range(count + 1):
        keep_rolled()
        reaches[2 * i] = min(int(rate * done[i] + lead) if is_even else reaches[2 * i], limit)


@kernel
def write_tables(part: int, parts: int, t: Tables, described: tuple, sizes: tuple, is_even: bool) -> None:
    """`described` is the regions, all their taps as offsets in source and weight, some steps, and room to work in."""
    (regions, taps, steps, heads), (region_count, rank, bundle, bundles, count, portions) = described, sizes
    words = _HEAD_WORDS + rank * _AXIS_WORDS
    for number in range(region_count):
        region = regions + number * words
        for side in range(2):
            keep_rolled()
            rows, depths, filled = t.offsets + region[SOURCE_ROWS + side], t.offsets + region[SOURCE_DEPTH + side], 1
            rows[0] = 0
            for axis in range(_HEAD_WORDS, words, _AXIS_WORDS):
                keep_rolled()
                filled = _repeat(rows, filled, region[axis + _EXTENT], region[axis + side])
            for tap in range(region[TAPS]):
                keep_rolled()
                depths[tap * bundle] = taps[2 * tap + side]
                _repeat(depths + tap * bundle, 1, bundle, steps[side])
            _repeat(depths, region[TAPS] * bundle, bundles, bundle * steps[side])
        taps += 2 * region[TAPS]
        _write_block(heads + number * _HEAD_WORDS, region, rank, 0, t.offsets)
    t.done[0] = t.reaches[0] = t.reaches[1] = 0
    for i in range(count):
        first, end = 0, heads[_TARGET_END]
        for number in range(region_count):
            keep_rolled()
            if heads[number * _HEAD_WORDS + _TARGET_END] < end:
                first, end = number, heads[number * _HEAD_WORDS + _TARGET_END]
        head, reach = heads + first * _HEAD_WORDS, t.reaches + 2 * i
        for word in range(BLOCK_WORDS):
            t.blocks[i * BLOCK_WORDS + word] = head[word]
        t.done[i + 1] = t.done[i] + head[POSITIONS] * (head[TAPS] + 1)
        reach[2], reach[3] = max(reach[0], head[_SOURCE_END]), max(reach[1], end)
        _write_block(head, regions + first * words, rank, head[_NUMBER] + 1, t.offsets)
    for side in range(2):
        keep_rolled()
        _pace(t.reaches + side, t.done, count, is_even, steps[2 + side])
    i = 0
    for portion in range(portions + 1):
        while i < count and (t.done[i] + t.done[i + 1]) / 2 < portion * (t.done[count] / portions):
            i += 1
        t.bounds[portion] = i


def _region_axes(source: Buffer, target: Buffer, box: Sequence[Run], most_rows: int) -> list[list[int]]:
    """A region's axes, from the last. Its blocks are whole along the later ones, and cut evenly along one."""
    runs = zip(box, source.strides[2:], target.strides[2:], strict=True)
    axes = [[run.source_step * reading, run.target_step * writing, run.length] for run, reading, writing in runs]
    axes = [*axes[::-1], [source.strides[0], target.strides[0], source.shape[0]]]
    for axis in axes:
        size = axis[_SIZE]
        extent = -(-size // -(-size // most_rows))
        axis += extent, -(-size // extent)
        most_rows = greatest(1, most_rows // size)
    return axes


def _region_taps(source: Buffer, box: Sequence[Run], packed: Sequence[int]) -> list[tuple[int, int]]:
    """Each of a region's taps, as its offsets in the source and in the weight."""
    taps = [(0, 0)]
    for run, stride, size in zip(box, source.strides[2:], packed[1:-1], strict=True):
        reads = [(place * stride, tap * packed[-1]) for tap, place in run.reads.items()]
        taps = [(place + further, row * size + lower) for place, row in taps for further, lower in reads]
    return taps


class Cut(NamedTuple):
    """How to cut a layer into blocks of at most `most_rows` positions, and those into `portions`.

    `packed` is the shape of a slab: (channels, *kernel, pitch). The depth runs over `bundle` channels, then the taps,
    then the bundles, so its start serves a smaller slab too. So much of source and target is `prefetched`: at an even
    pace, or else block by block.
    """

    most_rows: int
    portions: int
    packed: tuple[int, ...]
    bundle: int
    prefetched: tuple[int, int]
    is_even: bool


def tabulate(plan: Plan, source: Buffer, target: Buffer, runs: list[list[Run]], cut: Cut) -> Tables:
    """The tables for the regions that these runs of each axis make."""
    regions: list[list[int]] = []
    taps: list[tuple[int, int]] = []
    channels, words, count = cut.packed[0], 0, 0
    for box in itertools.product(*runs):
        axes, own = _region_axes(source, target, box, cut.most_rows), _region_taps(source, box, cut.packed)
        first = sum(run.first * step for run, step in zip(box, target.strides[2:], strict=True))
        base = sum(run.base * step for run, step in zip(box, source.strides[2:], strict=True))
        rows, blocks = (math.prod(axis[word] for axis in axes) for word in (_EXTENT, _COUNT))
        *starts, words = itertools.accumulate([rows, rows, len(own) * channels, len(own) * channels], initial=words)
        # Taps lie in order, forwards or backwards.
        deepest = greatest(own[0][0], own[-1][0]) + (channels - 1) * source.strides[1] if own else 0
        regions.append([base, first, rows, len(own), *starts, deepest, target.shape[1], 0, *itertools.chain(*axes)])
        taps, count = taps + own, count + blocks
    tables = Tables(*map(plan.blank_table, (count * BLOCK_WORDS, words, 2 * count + 2, count + 1, cut.portions + 1)))
    steps = source.strides[1], math.prod(cut.packed[1:]), *cut.prefetched
    described = *map(plan.table, (regions, taps, steps)), plan.blank_table(len(regions) * _HEAD_WORDS)
    sizes = len(regions), source.ndim - 1, cut.bundle, channels // cut.bundle, count, cut.portions
    plan.fill_tables(write_tables, tables, described, sizes, cut.is_even)
    return tables
