"""SqueezeNet (Iandola et al., 2016)."""

from collections.abc import Sequence

from autodiff import Tensor

from .... import init
from ....blocks import Fire
from ....blocks.initialization import initialize, small_normal
from ....layers import AdaptiveAvgPool2d, Conv2d, Dropout, MaxPool2d, ReLU, Sequential
from ...backbone import Classifier
from ...registry import register

__all__ = ["SqueezeNet"]


class SqueezeNet(Classifier):
    """A strided convolution, then `stages` of pooling and `Fire` modules, each given by its squeezed width.

    A module's two expansions are `expansion` times as wide. The logits are the means of a map for each class, which is
    rectified first if `rectified`.
    """

    def __init__(
        self,
        stages: Sequence[Sequence[int]],
        num_classes: int = 1000,
        dropout: float = 0.5,
        in_channels: int = 3,
        stem_width: int = 64,
        stem_kernel: int = 3,
        expansion: int = 4,
        rectified: bool = True,
    ) -> None:
        self.features, channels = Sequential(Conv2d(in_channels, stem_width, stem_kernel, 2), ReLU()), stem_width
        for widths in stages:
            self.features.append(MaxPool2d(3, 2, ceil_mode=True))
            for width in widths:
                self.features.append(Fire(channels, width, expansion * width, expansion * width))
                channels = 2 * expansion * width
        last = [Conv2d(channels, num_classes, 1), *([ReLU()] if rectified else [])]
        self.classifier = Sequential(Dropout(dropout), *last, AdaptiveAvgPool2d(1))
        initialize(self.features, init.kaiming_uniform_)
        initialize(self.classifier, small_normal)

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier(features).flatten(1)


register("classification", SqueezeNet, {
    "squeezenet1_0": {"stages": ((16, 16, 32), (32, 48, 48, 64), (64,)), "stem_width": 96, "stem_kernel": 7},
    "squeezenet1_1": {"stages": ((16, 16), (32, 32), (48, 48, 64, 64))},
    "squeezenet_mini": {
        "stages": ((16, 16), (32,)), "stem_width": 32, "expansion": 2, "dropout": 0.0, "rectified": False,
        "num_classes": 10,
    },
})  # fmt: skip
