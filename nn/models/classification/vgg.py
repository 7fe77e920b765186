"""VGG (Simonyan and Zisserman, 2014), and the networks A, B and C of MSRANet, or PReLU-net (He et al., 2015)."""

import functools
from collections.abc import Sequence

from autodiff import Tensor

from ... import init
from ...blocks import Conv2dNormActivation, Maker
from ...blocks.initialization import initialize, small_normal
from ...layers import AdaptiveAvgPool2d, BatchNorm2d, Conv2d, Dropout, Linear, MaxPool2d, PReLU, ReLU, Sequential
from ...layers.pooling import SpatialPyramidPool
from ..backbone import Classifier
from ..registry import register

__all__ = ["VGG", "MSRANet"]


def _dense_head(features: int, hidden: int, num_classes: int, dropout: float, activation: Maker = ReLU) -> Sequential:
    """VGG's two hidden layers and its output layer."""
    return Sequential(
        Linear(features, hidden), activation(), Dropout(dropout),
        Linear(hidden, hidden), activation(), Dropout(dropout),
        Linear(hidden, num_classes),
    )  # fmt: skip


class VGG(Classifier):
    """Stages of `depths[i]` 3x3 convolutions to `widths[i]` channels, each stage ending in 2x2 pooling.

    The last map is averaged to `pooled` x `pooled`, and two dense layers of `hidden` units precede the output.
    """

    def __init__(
        self,
        depths: Sequence[int],
        widths: Sequence[int] = (64, 128, 256, 512, 512),
        batch_norm: bool = False,
        num_classes: int = 1000,
        in_channels: int = 3,
        dropout: float = 0.5,
        hidden: int = 4096,
        pooled: int = 7,
    ) -> None:
        self.features, channels, norm = Sequential(), in_channels, BatchNorm2d if batch_norm else None
        for depth, width in zip(depths, widths, strict=True):
            for _ in range(depth):
                self.features.extend(Conv2dNormActivation(channels, width, norm_layer=norm, bias=True))
                channels = width
            self.features.append(MaxPool2d(2))
        self.avgpool = AdaptiveAvgPool2d(pooled)
        self.classifier = _dense_head(channels * pooled**2, hidden, num_classes, dropout)
        initialize(self, linear=small_normal)

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier(self.avgpool(features).flatten(1))


class MSRANet(Classifier):
    """A strided 7x7 convolution, then for each of `widths` pooling and `depth` 3x3 convolutions, all with PReLUs.

    Pyramid pooling at `levels` feeds two dense layers of `hidden` units.
    """

    def __init__(
        self,
        depth: int = 5,
        widths: Sequence[int] = (256, 512, 512),
        num_classes: int = 1000,
        in_channels: int = 3,
        stem_width: int = 96,
        levels: Sequence[int] = (7, 3, 2, 1),
        hidden: int = 4096,
        dropout: float = 0.5,
    ) -> None:
        self.features, channels = Sequential(Conv2d(in_channels, stem_width, 7, 2, 3), PReLU(stem_width)), stem_width
        for width in widths:
            self.features.append(MaxPool2d(2))
            for _ in range(depth):
                self.features.extend([Conv2d(channels, width, 3, padding=1), PReLU(width)])
                channels = width
        self.pyramid, bins = SpatialPyramidPool(levels), sum(level**2 for level in levels)
        self.classifier = _dense_head(channels * bins, hidden, num_classes, dropout, functools.partial(PReLU, hidden))
        initialize(self, functools.partial(init.kaiming_normal_, a=0.25), small_normal)

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier(self.pyramid(features))


_DEPTHS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}

register("classification", VGG, {
    **{f"vgg{layers}": {"depths": depths} for layers, depths in _DEPTHS.items()},
    **{f"vgg{layers}_bn": {"depths": depths, "batch_norm": True} for layers, depths in _DEPTHS.items()},
    "vgg_mini": {
        "depths": (1, 1, 2), "widths": (16, 32, 32), "batch_norm": True, "hidden": 128, "pooled": 3, "dropout": 0.1,
        "num_classes": 10,
    },
})  # fmt: skip
register("classification", MSRANet, {
    "msranet_a": {},
    "msranet_b": {"depth": 6},
    "msranet_c": {"depth": 6, "widths": (384, 768, 896)},
    "msranet_mini": {
        "depth": 2, "widths": (32,), "stem_width": 16, "levels": (3, 2, 1), "hidden": 128, "dropout": 0.0,
        "num_classes": 10,
    },
})  # fmt: skip
