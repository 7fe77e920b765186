"""Fill the vectors of a layer with few columns, by treating neighbouring positions as more columns.

The wider layer's kernel holds a shifted copy of the weight for each position, among zeros.
"""

from typing import NamedTuple

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.cpu.compiler import kernel, share
from autodiff.kernels.cpu.patches import Axis
from autodiff.kernels.cpu.plans import Buffer, Plan
from autodiff.kernels.cpu.pointers import Pointer
from autodiff.kernels.cpu.vectors import lanes_of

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
            if length % factor == 0 and factor % axis.over == 0:
                copying = tuning.WIDENING_COST * factor * columns / target.size
                costs[factor] = len(_wider(axis, factor).shifts) * (lane_cost(factor * columns, dtype) + copying)
    return min(costs, key=costs.__getitem__)


class Widened(NamedTuple):
    """The wider layer. `origins` is its (columns, channels, *kernel) weight, as indices into the original or -1."""

    target: Buffer
    axis: Axis
    origins: np.ndarray


def widen(target: Buffer, axis: Axis, weight: Buffer, factor: int, transposed: bool) -> Widened:
    """Join each `factor` positions along the last axis of `target`."""
    wider, indices = _wider(axis, factor), np.arange(weight.size).reshape(weight.shape)
    indices = indices.swapaxes(0, 1) if transposed else indices
    origins = np.full((factor, *indices.shape[:-1], len(wider.shifts)), _ZERO)
    for copy, reads in zip(origins, _reads(axis, factor), strict=True):
        copy[..., np.searchsorted(wider.shifts, list(reads.values()))] = indices[..., list(reads)]
    (images, columns, *outer, length), strides = target.shape, target.strides
    shape = (images, factor * columns, *outer, length // factor)
    return Widened(target.view(shape, (strides[0], 1, *strides[2:-1], shape[1])), wider, np.concatenate(origins))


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
