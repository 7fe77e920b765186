"""Fill the vectors of a layer with few columns, by treating neighbouring positions as more columns.

The wider layer's kernel holds a shifted copy of the weight for each position, among zeros. Those zeros would
carry a NaN or an infinity to the neighbouring positions, so `add_repair` sums such positions again.
"""

import math

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.cpu.conv.patches import Axis
from autodiff.kernels.cpu.gemm.epilogue import Epilogue, epilogue_arguments, finish
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, share
from autodiff.kernels.cpu.simd import Pointer, address_of, lanes_of, null
from autodiff.kernels.sizes import cheapest_of

_ZERO = -1


def lane_cost(columns: int, dtype: np.dtype) -> float:
    """The time that the matrix tile takes per column, in vector operations."""
    return max(-(-columns // lanes_of(dtype)), tuning.ONE_VECTOR_COST) / columns


def _reads(axis: Axis, factor: int) -> list[dict[int, int]]:
    """For each of the first `factor` positions, where its taps read."""
    return [axis.reads(position) for position in range(factor)]


def _wider(axis: Axis, factor: int) -> Axis:
    places = {place for reads in _reads(axis, factor) for place in reads.values()}
    return Axis(factor * axis.times // axis.over, 1, tuple(sorted(places)))


def best_factor(target: Buffer, axis: Axis) -> int:
    """How many positions along the last axis to join: 1 unless more is clearly faster."""
    columns, length, dtype = target.shape[1], target.shape[-1], target.dtype
    costs = {1: len(axis.shifts) / axis.over * lane_cost(columns, dtype) / tuning.WIDENING_GAIN}
    if target.strides[-1] == columns:
        for factor in range(2, 2 * lanes_of(dtype) // columns + 1):
            if factor % axis.over == 0:
                copying = tuning.WIDENING_COST * factor * columns / target.size
                costs[factor] = len(_wider(axis, factor).shifts) * (lane_cost(factor * columns, dtype) + copying)
                # A factor that does not divide the length never wins.
                costs[factor] += costs[1] * (length % factor)
    return cheapest_of(list(costs), costs.__getitem__)


def widen(target: Buffer, axis: Axis, weight: Buffer, factor: int, transposed: bool) -> tuple[Buffer, Axis, np.ndarray]:
    """Join each `factor` positions along the last axis of `target`.

    Returns the wider layer's target, axis and (columns, channels, *kernel) weight, as indices into `weight` or -1.
    """
    wider, indices = _wider(axis, factor), np.arange(weight.size).reshape(weight.shape)
    indices = indices.swapaxes(0, 1) if transposed else indices
    origins = np.full((factor, *indices.shape[:-1], len(wider.shifts)), _ZERO)
    for copy, reads in zip(origins, _reads(axis, factor), strict=True):
        copy[..., np.searchsorted(wider.shifts, list(reads.values()))] = indices[..., list(reads)]
    (images, columns, *outer, length), strides = target.shape, target.strides
    shape = (images, factor * columns, *outer, length // factor)
    return target.view(shape, (strides[0], 1, *strides[2:-1], shape[1])), wider, np.concatenate(origins)


@kernel
def sum_picks(part: int, parts: int, target: Pointer, source: Pointer, picks: Pointer, size: int, terms: int) -> None:
    """target[i] = Σ_t source[picks[i, t]], without the negative picks."""
    first, stop = share(size, part, parts)
    for i in range(first, stop):
        total = 0.0
        for at in range(i * terms, (i + 1) * terms):
            if picks[at] != _ZERO:
                total += source[picks[at]]
        target[i] = total


def _add_picks(plan: Plan, target: Buffer, source: Buffer, picks: np.ndarray) -> None:
    table = plan.table(picks, np.int32)
    plan.launch(sum_picks, plan.parts(picks.size), target, source, table, target.size, picks.size // target.size)


def spread(plan: Plan, source: Buffer, origins: np.ndarray) -> Buffer:
    """The wider form of a dense weight or bias."""
    target = plan.scratch(origins.shape, source.dtype)
    _add_picks(plan, target, source, origins)
    return target


def add_folding(plan: Plan, gradient: Buffer, wider: Buffer, origins: np.ndarray) -> None:
    """The transpose of `spread`: each element of `gradient` is the sum over its copies, which are equally many."""
    _add_picks(plan, gradient, wider, np.argsort(origins, None, "stable")[np.count_nonzero(origins == _ZERO) :])


# For each spatial axis, `repair` reads these words. The taps' shifts are evenly spaced.
_TARGETS, _SOURCES, _STRIDE, _TIMES, _OVER, _TAPS, _FIRST_SHIFT, _SHIFT_STEP, _AXIS_WORDS = range(9)


@helper
def _source_offset(axes: Pointer, rank: int, position: int, tap: int) -> tuple:
    """Whether a tap of a target position, both counted in C order, falls on the source, and where."""
    offset, inside = 0, True
    for number in range(rank - 1, -1, -1):
        axis = axes + number * _AXIS_WORDS
        place = position % axis[_TARGETS] * axis[_TIMES] + axis[_FIRST_SHIFT] + tap % axis[_TAPS] * axis[_SHIFT_STEP]
        inside &= place % axis[_OVER] == 0 and 0 <= place // axis[_OVER] < axis[_SOURCES]
        offset += place // axis[_OVER] * axis[_STRIDE]
        position, tap = position // axis[_TARGETS], tap // axis[_TAPS]
    return inside, offset


@kernel
def repair(
    part: int,
    parts: int,
    flags: tuple,
    operands: tuple,
    epilogue: tuple,
    axes: Pointer,
    sizes: tuple,
    steps: tuple,
) -> None:
    """If any of `flags` is set, sum each position of the dense target that holds a NaN again, tap by tap."""
    source, weight, bias, target = operands
    (images, positions, columns, channels, taps, rank), (image, channel, weight_column, weight_channel) = sizes, steps
    is_needed = False
    for i in range(flags[1]):
        is_needed |= flags[0][i] != 0
    for at in range(images * positions if is_needed else 0):
        sums, is_spoiled = target + at * columns, False
        for j in range(columns):
            is_spoiled |= sums[j] != sums[j]
        if not is_spoiled:
            continue
        for j in range(columns):
            sums[j] = bias[j] if address_of(bias) else 0
        for tap in range(taps):
            inside, start = _source_offset(axes, rank, at % positions, tap)
            for c in range(channels if inside else 0):
                value = source[at // positions * image + c * channel + start]
                for j in range(columns):
                    sums[j] += value * weight[j * weight_column + c * weight_channel + tap]
        finish(epilogue, target, at * columns, 0, null(axes), 0, 1, columns)


def add_repair(
    plan: Plan, flags: Buffer, operands: tuple, axes: list[Axis], transposed: bool, epilogue: Epilogue | None
) -> None:
    """Add to a plan `repair`, for the (source, weight, bias, target) of the layer as it was before widening."""
    source, weight, bias, target = operands
    rows = zip(target.shape[2:], source.shape[2:], source.strides[2:], axes, strict=True)
    table = [
        (*row, axis.times, axis.over, len(axis.shifts), axis.shifts[0], (*axis.shifts, 0)[1] - axis.shifts[0])
        for *row, axis in rows
    ]
    (images, columns, *size), channels, taps = target.shape, source.shape[1], math.prod(weight.shape[2:])
    steps = *source.strides[:2], *((taps, columns * taps) if transposed else (channels * taps, taps))
    operands = source, weight, bias or Buffer.absent(target.dtype), target
    epilogue_args = epilogue_arguments(epilogue, target.dtype)
    sizes = images, math.prod(size), columns, channels, taps, len(size)
    plan.launch(repair, 1, (flags, flags.size), operands, epilogue_args, plan.table(table), sizes, steps)
