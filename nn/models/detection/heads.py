"""Small pieces of many heads."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from autodiff import Tensor

from ... import functional as F
from ... import init
from ...blocks import Conv2dNormActivation, Maker
from ...blocks.initialization import M, he_by_outputs, initialize
from ...layers import GroupNorm, ModuleList, Sequential
from ...module import Module


def initialised(module: M, std: float | None = None, prior: float = 0.5) -> M:
    """Draw its layers' weights with deviation `std`, by default He's; and set the biases to the logit of `prior`."""
    fill = he_by_outputs if std is None else functools.partial(init.normal_, std=std)
    initialize(module, fill, fill, bias=math.log(prior / (1 - prior)))
    return module


def tower(in_channels: int, channels: int, depth: int, norm_layer: Maker | None = None) -> Sequential:
    """`depth` 3x3 convolutions, each with a ReLU, from (N, in_channels, H, W) to (N, channels, H, W)."""
    widths = [in_channels, *[channels] * depth][:depth]
    return initialised(Sequential(*(Conv2dNormActivation(width, channels, norm_layer=norm_layer) for width in widths)))


def group_norm(channels: int) -> GroupNorm:
    """In 32 groups, or in as many as leave at least four channels to each."""
    return GroupNorm(math.gcd(32, channels // 4 if channels % 4 == 0 else 1), channels)


class MergedLevels(Module):
    """From maps of `in_channels_list`, each half the size of the one before, to their sum (N, channels, H, W).

    As in Panoptic FPN and SOLOv2, a map passes through a convolution before each doubling towards the first's size.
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


def taken(options: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Remove the options whose names begin with `prefix`, and return them without it."""
    return {name.removeprefix(prefix): options.pop(name) for name in list(options) if name.startswith(prefix)}
