"""RegNet X and Y (Radosavovic et al., 2020)."""

import collections
import functools
import math

from autodiff import Tensor

from ... import functional as F
from ...blocks import Conv2dNormActivation, Maker, SqueezeExcitation
from ...blocks.initialization import initialize, small_normal
from ...layers import AdaptiveAvgPool2d, BatchNorm2d, Linear, Sequential
from ...module import Module
from ..backbone import Classifier
from ..registry import register
from .parts import round_channels

__all__ = ["RegNet"]


def stage_layout(depth: int, w_0: int, w_a: float, w_m: float, group_width: int) -> tuple[tuple[int, int, int], ...]:
    """Each stage's width, its number of blocks, and the channels in one of its groups.

    Block j has the width w_0 + w_a j, rounded to w_0 times a power of w_m, then to 8s, and then to whole groups.
    """
    if depth < 1 or w_0 < 8 or w_a < 0 or w_m <= 1:
        raise ValueError(f"RegNet: expected depth ≥ 1, w_0 ≥ 8, w_a ≥ 0, w_m > 1, got {depth}, {w_0}, {w_a}, {w_m}")
    powers = (round(math.log(1 + w_a * block / w_0, w_m)) for block in range(depth))
    depths = collections.Counter(round(w_0 * w_m**power / 8) * 8 for power in powers)
    groups = {width: min(group_width, width) for width in depths}
    return tuple((round_channels(width, groups[width]), blocks, groups[width]) for width, blocks in depths.items())


class _Block(Module):
    def __init__(self, channels: int, width: int, stride: int, groups: int, se_ratio: float, conv: Maker) -> None:
        self.proj = conv(channels, width, 1, stride, activation_layer=None) if stride > 1 else None
        self.f = Sequential({"a": conv(channels, width, 1), "b": conv(width, width, 3, stride, groups=groups)})
        if se_ratio:
            self.f.se = SqueezeExcitation(width, round(se_ratio * channels))
        self.f.c = conv(width, width, 1, activation_layer=None)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu((x if self.proj is None else self.proj(x)) + self.f(x))


class RegNet(Classifier):
    """`depth` residual blocks whose widths start at `w_0` and grow by `w_a` a block, in steps of the factor `w_m`.

    Each step starts a stage, which halves the size. The 3x3 convolutions have groups of `group_width` channels.
    RegNet Y adds squeeze-and-excitation through `se_ratio` of a block's input channels.
    """

    def __init__(
        self,
        depth: int,
        w_0: int,
        w_a: float,
        w_m: float,
        group_width: int,
        se_ratio: float = 0.0,
        num_classes: int = 1000,
        stem_width: int = 32,
        norm_layer: Maker | None = None,
        in_channels: int = 3,
    ) -> None:
        conv = functools.partial(Conv2dNormActivation, norm_layer=norm_layer or BatchNorm2d)
        self.stem, self.trunk_output, channels = conv(in_channels, stem_width, 3, 2), Sequential(), stem_width
        for number, (width, blocks, per_group) in enumerate(stage_layout(depth, w_0, w_a, w_m, group_width), 1):
            stage = Sequential()
            for position in range(blocks):
                block = _Block(channels, width, 1 if position else 2, width // per_group, se_ratio, conv)
                stage.add_module(f"block{number}-{position}", block)
                channels = width
            self.trunk_output.add_module(f"block{number}", stage)
        self.body = ("stem", *(f"trunk_output.{name}" for name, _ in self.trunk_output.named_children()))
        self.avgpool, self.fc = AdaptiveAvgPool2d(1), Linear(channels, num_classes)
        initialize(self, linear=small_normal)

    def classify(self, features: Tensor) -> Tensor:
        return self.fc(self.avgpool(features).flatten(1))


_COLUMNS = ("depth", "w_0", "w_a", "w_m", "group_width", "se_ratio")
_ROWS = {
    "regnetx_002": (13, 24, 36.44, 2.49, 8, 0.0),
    "regnet_x_400mf": (22, 24, 24.48, 2.54, 16, 0.0),
    "regnet_x_800mf": (16, 56, 35.73, 2.28, 16, 0.0),
    "regnet_x_1_6gf": (18, 80, 34.01, 2.25, 24, 0.0),
    "regnet_x_3_2gf": (25, 88, 26.31, 2.25, 48, 0.0),
    "regnet_x_8gf": (23, 80, 49.56, 2.88, 120, 0.0),
    "regnet_y_400mf": (16, 48, 27.89, 2.09, 8, 0.25),
    "regnet_y_800mf": (14, 56, 38.84, 2.4, 16, 0.25),
    "regnet_y_1_6gf": (27, 48, 20.71, 2.65, 24, 0.25),
    "regnet_y_3_2gf": (21, 80, 42.63, 2.66, 24, 0.25),
    "regnet_y_8gf": (17, 192, 76.82, 2.19, 56, 0.25),
}

register("classification", RegNet, {
    **{name: dict(zip(_COLUMNS, row, strict=True)) for name, row in _ROWS.items()},
    "regnet_mini": {
        "depth": 2, "w_0": 32, "w_a": 32, "w_m": 2.0, "group_width": 16, "se_ratio": 0.25, "stem_width": 16,
        "num_classes": 10,
    },
})  # fmt: skip
