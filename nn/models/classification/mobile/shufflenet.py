"""ShuffleNet V1 (Zhang et al., 2017) and V2 (Ma et al., 2018)."""

import functools
from collections.abc import Sequence

import autodiff as ad
from autodiff import Tensor

from .... import functional as F
from ....blocks import Conv2dNormActivation
from ....layers import ChannelShuffle, Linear, MaxPool2d, Sequential
from ....module import Module
from ...backbone import Classifier
from ...registry import register

__all__ = ["ShuffleNetV1", "ShuffleNetV2"]
_linear_conv = functools.partial(Conv2dNormActivation, activation_layer=None)


class _GroupedUnit(Module):
    """Adds its branch to its input; with a stride, it joins the branch to the pooled input instead."""

    def __init__(self, channels: int, width: int, stride: int, groups: int, first_groups: int) -> None:
        hidden, self.stride = width // 4, stride
        self.branch = Sequential(
            Conv2dNormActivation(channels, hidden, 1, groups=first_groups),
            ChannelShuffle(groups),
            _linear_conv(hidden, hidden, 3, stride, groups=hidden),
            _linear_conv(hidden, width if stride == 1 else width - channels, 1, groups=groups),
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.branch(x)
        return F.relu(x + y if self.stride == 1 else ad.cat([y, F.avg_pool2d(x, 3, self.stride, 1)], 1))


class ShuffleNetV1(Classifier):
    """Stages of `depths[i]` units of `widths[i]` channels, whose 1x1 convolutions have `groups` shuffled groups.

    Each stage halves the size, and so does the stem, twice if `pooled_stem`.
    """

    def __init__(
        self,
        widths: Sequence[int],
        groups: int,
        depths: Sequence[int] = (4, 8, 4),
        num_classes: int = 1000,
        in_channels: int = 3,
        pooled_stem: bool = True,
    ) -> None:
        self.features, channels = Sequential(Conv2dNormActivation(in_channels, 24, 3, 2)), 24
        self.features.extend([MaxPool2d(3, 2, 1)] if pooled_stem else [])
        for number, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            # The stem has too few channels to be split.
            first = _GroupedUnit(channels, width, 2, groups, groups if number else 1)
            others = (_GroupedUnit(width, width, 1, groups, groups) for _ in range(depth - 1))
            self.features.append(Sequential(first, *others))
            channels = width
        self.classifier = Linear(channels, num_classes)


class _SplitUnit(Module):
    """Works on half of the channels and lets the others pass; with a stride, two branches work on all."""

    def __init__(self, channels: int, width: int, stride: int) -> None:
        half, self.stride = width // 2, stride
        self.branch1 = Sequential()
        if stride > 1:
            self.branch1.extend(_linear_conv(channels, channels, 3, stride, groups=channels))
            self.branch1.extend(Conv2dNormActivation(channels, half, 1))
        self.branch2 = Sequential(
            *Conv2dNormActivation(channels if stride > 1 else half, half, 1),
            *_linear_conv(half, half, 3, stride, groups=half),
            *Conv2dNormActivation(half, half, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        left, right = x.chunk(2, 1) if self.stride == 1 else (x, x)
        return F.channel_shuffle(ad.cat([self.branch1(left), self.branch2(right)], 1), 2)


class ShuffleNetV2(Classifier):
    """Stages of `stages_repeats[i]` units. `stages_out_channels` has the widths of the stem, of each stage, and of a
    last 1x1 convolution. Each stage halves the size, and so does the stem, twice if `pooled_stem`.
    """

    head_layers = 1

    def __init__(
        self,
        stages_repeats: Sequence[int],
        stages_out_channels: Sequence[int],
        num_classes: int = 1000,
        in_channels: int = 3,
        pooled_stem: bool = True,
    ) -> None:
        channels, *widths, last = stages_out_channels
        self.conv1 = Conv2dNormActivation(in_channels, channels, 3, 2)
        if pooled_stem:
            self.maxpool = MaxPool2d(3, 2, 1)
        for number, (width, depth) in enumerate(zip(widths, stages_repeats, strict=True), 2):
            units = [_SplitUnit(channels, width, 2), *(_SplitUnit(width, width, 1) for _ in range(depth - 1))]
            self.add_module(f"stage{number}", Sequential(*units))
            channels = width
        self.conv5 = Conv2dNormActivation(channels, last, 1)
        self.body = tuple(name for name, _ in self.named_children())
        self.fc = Linear(last, num_classes)

    def classify(self, features: Tensor) -> Tensor:
        return self.fc(features.mean((2, 3)))


_MINI = {"pooled_stem": False, "num_classes": 10}
_V2 = {"stages_repeats": (4, 8, 4)}

register("classification", ShuffleNetV1, {
    "shufflenet_v1_g3": {"widths": (240, 480, 960), "groups": 3},
    "shufflenet_v1_g8": {"widths": (384, 768, 1536), "groups": 8},
    "shufflenet_v1_mini": _MINI | {"widths": (64, 128), "depths": (1, 2), "groups": 2},
})  # fmt: skip
register("classification", ShuffleNetV2, {
    "shufflenet_v2_x0_5": _V2 | {"stages_out_channels": (24, 48, 96, 192, 1024)},
    "shufflenet_v2_x1_0": _V2 | {"stages_out_channels": (24, 116, 232, 464, 1024)},
    "shufflenet_v2_x1_5": _V2 | {"stages_out_channels": (24, 176, 352, 704, 1024)},
    "shufflenet_v2_x2_0": _V2 | {"stages_out_channels": (24, 244, 488, 976, 2048)},
    "shufflenet_v2_mini": _MINI | {"stages_repeats": (2, 1), "stages_out_channels": (16, 32, 64, 128)},
})  # fmt: skip
