"""Darknet-19 and Darknet-53, the backbones of YOLO v2 and v3 (Redmon and Farhadi, 2016 and 2018)."""

import functools
from collections.abc import Sequence

from ...blocks import Conv2dNormActivation, Maker
from ...blocks.initialization import initialize, small_normal
from ...layers import BatchNorm2d, LeakyReLU, Linear, MaxPool2d, Sequential
from ...module import Module
from ..backbone import Classifier
from ..registry import register
from .parts import Residual

__all__ = ["Darknet"]


class Darknet(Classifier):
    """A 3x3 convolution to `width` channels, then stages that halve the size and double the channels.

    Stage i has `depths[i]` pairs of a narrowing 1x1 and a 3x3 convolution. If `residual`, each pair has a shortcut,
    and a strided convolution takes the place of pooling.
    """

    def __init__(
        self,
        depths: Sequence[int],
        residual: bool,
        num_classes: int = 1000,
        in_channels: int = 3,
        width: int = 32,
        norm_layer: Maker | None = None,
    ) -> None:
        leaky = functools.partial(LeakyReLU, 0.1)
        conv = functools.partial(Conv2dNormActivation, norm_layer=norm_layer or BatchNorm2d, activation_layer=leaky)
        self.features, pair = Sequential(conv(in_channels, width)), Residual if residual else Sequential
        for depth in depths:
            narrow, width = width, 2 * width
            entry: list[Module] = [conv(narrow, width, 3, 2)] if residual else [MaxPool2d(2), conv(narrow, width)]
            pairs = [pair(conv(width, narrow, 1), conv(narrow, width)) for _ in range(depth)]
            self.features.append(Sequential(*entry, *pairs))
        self.classifier = Linear(width, num_classes)
        initialize(self, linear=small_normal)


register("classification", Darknet, {
    "darknet19": {"depths": (0, 1, 1, 2, 2), "residual": False},
    "darknet53": {"depths": (1, 2, 8, 8, 4), "residual": True},
    "darknet_mini": {"depths": (0, 1, 1), "residual": True, "width": 8, "num_classes": 10},
})  # fmt: skip
