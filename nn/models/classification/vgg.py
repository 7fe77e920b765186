"""VGG (Simonyan and Zisserman, 2014)."""

from collections.abc import Sequence

from autodiff import Tensor

from ...blocks import Conv2dNormActivation
from ...blocks.initialization import initialize, small_normal
from ...layers import AdaptiveAvgPool2d, BatchNorm2d, MaxPool2d, Sequential
from ..backbone import Classifier
from ..registry import register
from .parts import dense_head

__all__ = ["VGG"]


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
        self.classifier = dense_head(channels * pooled**2, hidden, num_classes, dropout)
        initialize(self, linear=small_normal)

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier(self.avgpool(features).flatten(1))


_DEPTHS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}

register("classification", VGG, {
    **{f"vgg{layers}": {"depths": depths} for layers, depths in _DEPTHS.items()},
    **{f"vgg{layers}_bn": {"depths": depths, "batch_norm": True} for layers, depths in _DEPTHS.items()},
    "vgg_mini": {
        "depths": (1, 1, 2), "widths": (16, 32, 32), "batch_norm": True, "hidden": 128, "pooled": 3, "dropout": 0.1,
        "num_classes": 10,
    },
})  # fmt: skip
