"""MobileNet V1 (Howard et al., 2017), V2 (Sandler et al., 2018) and V3 (Howard et al., 2019)."""

import functools
from collections.abc import Sequence

from ....blocks import Conv2dNormActivation, InvertedResidual, Maker, MBConv, SqueezeExcitation
from ....blocks.initialization import initialize, small_normal
from ....layers import BatchNorm2d, Dropout, Hardsigmoid, Hardswish, Linear, ReLU, ReLU6, Sequential
from ...backbone import Classifier
from ...registry import register
from ..parts import round_channels

__all__ = ["MobileNetV1", "MobileNetV2", "MobileNetV3"]

# Channels, blocks, stride.
_V1 = ((64, 1, 1), (128, 2, 2), (256, 2, 2), (512, 6, 2), (1024, 2, 2))
# Expansion, channels, blocks, stride.
_V2 = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
# Kernel, expanded channels, channels, squeeze-and-excitation, activation, stride.
_V3_LARGE = (
    (3, 16, 16, False, ReLU, 1),
    (3, 64, 24, False, ReLU, 2), (3, 72, 24, False, ReLU, 1),
    (5, 72, 40, True, ReLU, 2), (5, 120, 40, True, ReLU, 1), (5, 120, 40, True, ReLU, 1),
    (3, 240, 80, False, Hardswish, 2), (3, 200, 80, False, Hardswish, 1), (3, 184, 80, False, Hardswish, 1),
    (3, 184, 80, False, Hardswish, 1), (3, 480, 112, True, Hardswish, 1), (3, 672, 112, True, Hardswish, 1),
    (5, 672, 160, True, Hardswish, 2), (5, 960, 160, True, Hardswish, 1), (5, 960, 160, True, Hardswish, 1),
)  # fmt: skip
_V3_SMALL = (
    (3, 16, 16, True, ReLU, 2),
    (3, 72, 24, False, ReLU, 2), (3, 88, 24, False, ReLU, 1),
    (5, 96, 40, True, Hardswish, 2), (5, 240, 40, True, Hardswish, 1), (5, 240, 40, True, Hardswish, 1),
    (5, 120, 48, True, Hardswish, 1), (5, 144, 48, True, Hardswish, 1),
    (5, 288, 96, True, Hardswish, 2), (5, 576, 96, True, Hardswish, 1), (5, 576, 96, True, Hardswish, 1),
)  # fmt: skip
_V3_MINI = ((3, 32, 24, False, ReLU, 2), (5, 64, 24, True, Hardswish, 1), (3, 64, 32, True, Hardswish, 2))


class MobileNetV1(Classifier):
    """Pairs of a depthwise 3x3 and a 1x1 convolution. Each of `stages` is (channels, pairs, stride)."""

    def __init__(
        self, num_classes: int = 1000, width_mult: float = 1.0, stages: Sequence[tuple] = _V1, in_channels: int = 3
    ) -> None:
        conv = functools.partial(Conv2dNormActivation, activation_layer=ReLU6)
        channels = round_channels(32 * width_mult)
        self.features = Sequential(conv(in_channels, channels, 3, 2))
        for width, depth, first_stride in stages:
            for stride in [first_stride] + [1] * (depth - 1):
                depthwise = conv(channels, channels, 3, stride, groups=channels)
                pointwise = conv(channels, channels := round_channels(width * width_mult), 1)
                self.features.append(Sequential(depthwise, pointwise))
        self.classifier = Linear(channels, num_classes)
        initialize(self, linear=small_normal)


class MobileNetV2(Classifier):
    """Inverted residuals. Each row of `inverted_residual_setting` is (expansion, channels, blocks, stride)."""

    head_layers = 1

    def __init__(
        self,
        num_classes: int = 1000,
        width_mult: float = 1.0,
        inverted_residual_setting: Sequence[Sequence[int]] = _V2,
        norm_layer: Maker | None = None,
        dropout: float = 0.2,
        in_channels: int = 3,
        last_channel: int = 1280,
    ) -> None:
        conv = functools.partial(Conv2dNormActivation, norm_layer=norm_layer or BatchNorm2d, activation_layer=ReLU6)
        channels, self.last_channel = round_channels(32 * width_mult), round_channels(last_channel * max(width_mult, 1))
        self.features = Sequential(conv(in_channels, channels, 3, 2))
        for expansion, width, depth, first_stride in inverted_residual_setting:
            for stride in [first_stride] + [1] * (depth - 1):
                outputs = round_channels(width * width_mult)
                self.features.append(InvertedResidual(channels, outputs, stride, expansion, norm_layer))
                channels = outputs
        self.features.append(conv(channels, self.last_channel, 1))
        self.classifier = Sequential(Dropout(dropout), Linear(self.last_channel, num_classes))
        initialize(self, linear=small_normal)


class MobileNetV3(Classifier):
    """Searched inverted residuals: `blocks` are (kernel, expanded channels, channels, excited, activation, stride)."""

    head_layers = 1

    def __init__(
        self,
        blocks: Sequence[tuple],
        last_channel: int,
        num_classes: int = 1000,
        width_mult: float = 1.0,
        norm_layer: Maker | None = None,
        dropout: float = 0.2,
        in_channels: int = 3,
    ) -> None:
        norm = norm_layer or functools.partial(BatchNorm2d, eps=0.001, momentum=0.01)
        conv = functools.partial(Conv2dNormActivation, norm_layer=norm, activation_layer=Hardswish)
        channels, last_channel = round_channels(16 * width_mult), round_channels(last_channel * width_mult)
        self.features = Sequential(conv(in_channels, channels, 3, 2))
        for kernel, expanded, width, excited, activation, stride in blocks:
            hidden, outputs = round_channels(expanded * width_mult), round_channels(width * width_mult)
            gate = SqueezeExcitation(hidden, round_channels(hidden // 4), ReLU, Hardsigmoid) if excited else None
            self.features.append(MBConv(channels, hidden, outputs, kernel, stride, gate, activation, norm))
            channels = outputs
        self.features.append(conv(channels, 6 * channels, 1))
        self.classifier = Sequential(
            Linear(6 * channels, last_channel), Hardswish(), Dropout(dropout), Linear(last_channel, num_classes)
        )
        initialize(self, linear=small_normal)


register("classification", MobileNetV1, {
    "mobilenetv1_100": {},
    "mobilenetv1_mini": {"stages": ((32, 1, 2), (64, 1, 1), (128, 2, 2)), "num_classes": 10},
})  # fmt: skip
register("classification", MobileNetV2, {
    "mobilenet_v2": {},
    "mobilenet_v2_mini": {
        "inverted_residual_setting": ((1, 16, 1, 2), (4, 16, 1, 1), (4, 32, 1, 2)), "last_channel": 128,
        "dropout": 0.0, "num_classes": 10,
    },
})  # fmt: skip
register("classification", MobileNetV3, {
    "mobilenet_v3_large": {"blocks": _V3_LARGE, "last_channel": 1280},
    "mobilenet_v3_small": {"blocks": _V3_SMALL, "last_channel": 1024},
    "mobilenet_v3_mini": {
        "blocks": _V3_MINI, "last_channel": 128, "norm_layer": BatchNorm2d, "dropout": 0.0, "num_classes": 10,
    },
})  # fmt: skip
