"""GoogLeNet (Szegedy et al., 2014) and BN-Inception (Ioffe and Szegedy, 2015)."""

import functools

from autodiff import Tensor

from ... import functional as F
from ...blocks import BasicConv2d, Inception
from ...layers import Dropout, Linear
from ...module import Module
from ..registry import register
from .inception_plans import InceptionNet, Step, average, conv, in_order, max_pool, mixed, scaled


class _SideHead(Module):
    def __init__(self, in_channels: int, num_classes: int) -> None:
        self.conv, self.fc1 = BasicConv2d(in_channels, 128, 1), Linear(128 * 4 * 4, 1024)
        self.fc2, self.dropout = Linear(1024, num_classes), Dropout(0.7)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(F.adaptive_avg_pool2d(x, 4)).flatten(1)
        return self.fc2(self.dropout(F.relu(self.fc1(x))))


def _inception(*widths: int) -> Step:
    """The widths are `Inception`'s six."""

    def build(channels: int, width_mult: float) -> tuple[Module, int]:
        point, narrow, single, wide_narrow, wide, pooled = (scaled(width, width_mult) for width in widths)
        return Inception(channels, point, narrow, single, wide_narrow, wide, pooled), point + single + wide + pooled

    return build


_HALVE = max_pool(ceil_mode=True)
_GOOGLENET = {
    "conv1": conv(64, 7, 2, padded=True),
    "maxpool1": _HALVE,
    "conv2": conv(64),
    "conv3": conv(192, 3),
    "maxpool2": _HALVE,
    "inception3a": _inception(64, 96, 128, 16, 32, 32),
    "inception3b": _inception(128, 128, 192, 32, 96, 64),
    "maxpool3": _HALVE,
    "inception4a": _inception(192, 96, 208, 16, 48, 64),
    "inception4b": _inception(160, 112, 224, 24, 64, 64),
    "inception4c": _inception(128, 128, 256, 24, 64, 64),
    "inception4d": _inception(112, 144, 288, 32, 64, 64),
    "inception4e": _inception(256, 160, 320, 32, 128, 128),
    "maxpool4": max_pool(2, ceil_mode=True),
    "inception5a": _inception(256, 160, 320, 32, 128, 128),
    "inception5b": _inception(384, 192, 384, 48, 128, 128),
}
_SIDE_HEADS = {"inception4a": ("aux1", _SideHead), "inception4d": ("aux2", _SideHead)}

# The published BN-Inception keeps the biases that its normalisation makes redundant.
_biased = functools.partial(conv, padded=True, bias=True)


def _keeping(
    point: int, single: tuple[int, int], double: tuple[int, int], pooled: int, pool: Step | None = None
) -> Step:
    """BN-Inception's module. A pair is the width of a 1x1 reduction, and that of the 3x3 convolutions after it."""
    return mixed(
        [_biased(point)],
        [_biased(single[0]), _biased(single[1], 3)],
        [_biased(double[0]), _biased(double[1], 3), _biased(double[1], 3)],
        [pool or average(), _biased(pooled)],
    )


def _halving(single: tuple[int, int], double: tuple[int, int]) -> Step:
    # The published pooling is unpadded and rounds up, which fits the other towers only at even sizes.
    return mixed(
        [_biased(single[0]), _biased(single[1], 3, 2)],
        [_biased(double[0]), _biased(double[1], 3), _biased(double[1], 3, 2)],
        [max_pool(padding=1)],
    )


_BN_INCEPTION = in_order(
    _biased(64, 7, 2), _HALVE, _biased(64), _biased(192, 3), _HALVE,
    _keeping(64, (64, 64), (64, 96), 32),
    _keeping(64, (64, 96), (64, 96), 64),
    _halving((128, 160), (64, 96)),
    _keeping(224, (64, 96), (96, 128), 128),
    _keeping(192, (96, 128), (96, 128), 128),
    _keeping(160, (128, 160), (128, 160), 128),
    _keeping(96, (128, 192), (160, 192), 128),
    _halving((128, 192), (192, 256)),
    _keeping(352, (192, 320), (160, 224), 128),
    _keeping(352, (192, 320), (192, 224), 128, max_pool(3, 1, padding=1)),
)  # fmt: skip

_MINI = {"dropout": 0.0, "num_classes": 10}
_MINI_STEM = conv(16, 3, 2, padded=True), conv(32, 3, 2, padded=True)

register("classification", InceptionNet, {
    "googlenet": {"plan": _GOOGLENET, "auxiliary": _SIDE_HEADS, "init_std": 0.01},
    "googlenet_mini": _MINI | {
        "plan": in_order(*_MINI_STEM, _inception(16, 16, 16, 8, 8, 8), _HALVE, _inception(32, 32, 32, 16, 16, 16)),
    },
    "bninception": {"plan": _BN_INCEPTION, "dropout": 0.0},
    "bninception_mini": _MINI | {
        "plan": in_order(*_MINI_STEM, _halving((16, 16), (16, 16)), _keeping(32, (16, 32), (16, 16), 16)),
    },
})  # fmt: skip
