"""Xception (Chollet, 2016)."""

from collections.abc import Sequence

from autodiff import Tensor

from ...blocks import Conv2dNormActivation, DepthwiseSeparableConv2d
from ...blocks.initialization import initialize
from ...layers import BatchNorm2d, Linear, MaxPool2d, ReLU, Sequential
from ...module import Module
from ..backbone import Classifier
from ..registry import register
from .parts import Residual

__all__ = ["Xception"]


def _separables(channels: int, *widths: int) -> list[Module]:
    """For each of `widths`: a ReLU, a separable convolution and a normalisation."""
    layers: list[Module] = []
    for width in widths:
        layers += ReLU(), DepthwiseSeparableConv2d(channels, width, 3, padding=1, bias=False), BatchNorm2d(width)
        channels = width
    return layers


class _Halving(Module):
    def __init__(self, channels: int, hidden: int, width: int) -> None:
        self.skip = Conv2dNormActivation(channels, width, 1, 2, activation_layer=None)
        self.branch = Sequential(*_separables(channels, hidden, width), MaxPool2d(3, 2, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.skip(x)


class Xception(Classifier):
    """Separable convolutions with shortcuts, after two plain ones to `stem` channels.

    Each of `entry_flow` is a block that halves the size, and `middle_blocks` blocks then keep it. `exit_flow` has the
    widths of one more block that halves it, and of the convolutions that follow.
    """

    def __init__(
        self,
        num_classes: int = 1000,
        in_channels: int = 3,
        stem: Sequence[int] = (32, 64),
        entry_flow: Sequence[int] = (128, 256, 728),
        middle_blocks: int = 8,
        exit_flow: Sequence[int] = (1024, 1536, 2048),
    ) -> None:
        first, channels = stem
        self.features = Sequential(
            Conv2dNormActivation(in_channels, first, 3, 2, 0), Conv2dNormActivation(first, channels, 3, 1, 0)
        )
        for width in entry_flow:
            self.features.append(_Halving(channels, width, width))
            channels = width
        self.features.extend(Residual(*_separables(*[channels] * 4)) for _ in range(middle_blocks))
        self.features.append(_Halving(channels, channels, exit_flow[0]))
        self.features.extend([*_separables(*exit_flow)[1:], ReLU()])
        self.classifier = Linear(exit_flow[-1], num_classes)
        initialize(self)


register("classification", Xception, {
    "xception": {},
    "xception_mini": {
        "stem": (16, 16), "entry_flow": (32,), "middle_blocks": 1, "exit_flow": (64, 128), "num_classes": 10,
    },
})  # fmt: skip
