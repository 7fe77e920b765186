"""Which patch of the source each position of the target reads.

The target's positions are cut into regions: boxes in which the same taps of the kernel fall inside the source. So
padding is never stored or multiplied, and a strided transposed convolution is one more set of regions per phase.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from autodiff.kernels import buffers
from autodiff.kernels.cpu.loops.copying import add_copy, add_zeros
from autodiff.kernels.cpu.runtime import Buffer, Plan
from autodiff.kernels.sizes import greatest, least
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
    """Evenly spaced target positions along one axis. Through a tap, the first reads the source at `base` + `reads`."""

    first: int
    length: int
    target_step: int
    source_step: int
    base: int
    reads: dict[int, int]


def _each_run(sources: int, targets: int, axis: Axis) -> Iterator[Run]:
    for phase in range(least(axis.over, targets)):
        length, origins = -((phase - targets) // axis.over), axis.reads(phase)
        # Where each tap enters the source, and where it leaves.
        crossings = [-((origin - edge) // axis.times) for edge in (0, sources) for origin in origins.values()]
        cuts = [at for at, _ in itertools.groupby(sorted(at for at in crossings if 0 < at < length))]
        for start, stop in itertools.pairwise([0, *cuts, length]):
            base = start * axis.times
            inside = {tap: origin for tap, origin in origins.items() if -origin <= base < sources - origin}
            yield Run(phase + start * axis.over, stop - start, axis.over, axis.times, base, inside)


def runs(source: Buffer, target: Buffer, axes: list[Axis], most: int | None = None) -> list[list[Run]]:
    """For each spatial axis, its runs, or the first `most` of them. A region is one run of each axis."""
    rows = zip(source.shape[2:], target.shape[2:], axes, strict=True)
    return [list(itertools.islice(_each_run(*row), most)) for row in rows]


def framed(plan: Plan, source: Buffer, target: Buffer, axes: list[Axis]) -> tuple[Buffer, list[Axis]]:
    """A copy of `source` among enough zeros that no tap falls outside it, and the axes that read the copy."""
    margins, size, moved = [], [], []
    for sources, targets, axis in zip(source.shape[2:], target.shape[2:], axes, strict=True):
        margin = max(0, -(min(axis.shifts) // axis.over))
        margins.append(margin)
        size.append(margin + greatest(sources, ((targets - 1) * axis.times + max(axis.shifts)) // axis.over + 1))
        moved.append(axis._replace(shifts=tuple(shift + margin * axis.over for shift in axis.shifts)))
    order = buffers.channels_last(source.ndim) if source.strides[1] == 1 else None
    frame = plan.scratch((*source.shape[:2], *size), source.dtype, order)
    add_zeros(plan, frame)
    add_copy(plan, frame.view(source.shape, frame.strides, sum(map(operator.mul, margins, frame.strides[2:]))), source)
    return frame, moved
