"""A grouped or dilated layer at stride 1, as plain layers on views of its images: one for each group and phase."""

import itertools
from typing import NamedTuple

from autodiff.kernels.cpu.conv import patches
from autodiff.kernels.cpu.runtime import Buffer
from autodiff.kernels.windows import Convolution


class Sublayer(NamedTuple):
    """`corner` is where in the source the window of the first target position starts."""

    source: Buffer
    target: Buffer
    corner: tuple[int, ...]


def view(images: Buffer, geometry: Convolution, group: int, starts: tuple[int, ...]) -> Buffer:
    """One group's channels, at the positions that lie a multiple of the dilation after `starts`."""
    channels = images.shape[1] // geometry.groups
    axes = zip(starts, images.shape[2:], geometry.dilation, strict=True)
    return images.box([range(group * channels, (group + 1) * channels), *(slice(*axis) for axis in axes)])


def phases(source: Buffer, target: Buffer, geometry: Convolution, transposed: bool, group: int) -> list[Sublayer]:
    """The plain layers of one group. They share its weight."""
    shifts, found = [min(axis.shifts) for axis in patches.axes_of(geometry, transposed)], []
    for phase in itertools.product(*map(range, geometry.dilation)):
        places = (divmod(at + shift, gap) for at, shift, gap in zip(phase, shifts, geometry.dilation, strict=True))
        corner, starts = zip(*places, strict=True)
        found.append(Sublayer(view(source, geometry, group, starts), view(target, geometry, group, phase), corner))
    return found
