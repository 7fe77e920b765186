"""One fine map from all the levels of a pyramid, as Panoptic FPN and SOLOv2 make it."""

import math
from collections.abc import Sequence

from autodiff import Tensor

from ... import functional as F
from ...layers import GroupNorm, ModuleList
from ...module import Module
from ..detection.heads import tower


def group_norm(channels: int) -> GroupNorm:
    """In 32 groups, or in as many as leave at least four channels to each."""
    return GroupNorm(math.gcd(32, channels // 4 if channels % 4 == 0 else 1), channels)


class MergedLevels(Module):
    """From maps of `in_channels_list`, each half the size of the one before, to their sum (N, channels, H, W).

    On its way to the first map's size, a map passes through a convolution before each doubling.
    """

    def __init__(self, in_channels_list: Sequence[int], channels: int) -> None:
        self.paths = ModuleList(
            tower(width, channels, max(level, 1), group_norm) for level, width in enumerate(in_channels_list)
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        total = self.paths[0](maps[0])
        for level in range(1, len(maps)):
            x = maps[level]
            for conv, finer in zip(self.paths[level], reversed(maps[:level]), strict=True):
                x = F.interpolate(conv(x), finer.shape[2:], mode="bilinear")
            total = total + x
        return total
