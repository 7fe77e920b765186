"""The networks A, B and C of "Delving Deep into Rectifiers" (He et al., 2015), known as MSRANet or PReLU-net."""

import functools
from collections.abc import Sequence

from autodiff import Tensor

from ... import init
from ...blocks.initialization import initialize, small_normal
from ...layers import Conv2d, MaxPool2d, PReLU, Sequential, SpatialPyramidPool
from ..backbone import Classifier
from ..registry import register
from .parts import dense_head

__all__ = ["MSRANet"]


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
        self.classifier = dense_head(channels * bins, hidden, num_classes, dropout, functools.partial(PReLU, hidden))
        initialize(self, functools.partial(init.kaiming_normal_, a=0.25), small_normal)

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier(self.pyramid(features))


register("classification", MSRANet, {
    "msranet_a": {},
    "msranet_b": {"depth": 6},
    "msranet_c": {"depth": 6, "widths": (384, 768, 896)},
    "msranet_mini": {
        "depth": 2, "widths": (32,), "stem_width": 16, "levels": (3, 2, 1), "hidden": 128, "dropout": 0.0,
        "num_classes": 10,
    },
})  # fmt: skip
