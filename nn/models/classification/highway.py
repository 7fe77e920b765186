"""A convolutional highway network (Srivastava et al., 2015)."""

from collections.abc import Sequence

from autodiff import Tensor

from ... import functional as F
from ... import init
from ...blocks import Highway
from ...layers import Conv2d, Linear, MaxPool2d, ReLU, Sequential
from ..backbone import Classifier
from ..registry import register

__all__ = ["HighwayNet"]


class HighwayNet(Classifier):
    """Stages of 3x3 layers of these widths, with pooling between; then global max pooling and two dense layers.

    A layer that keeps the width is a `Highway`; one that changes it is a plain convolution.
    """

    def __init__(
        self,
        stages: Sequence[Sequence[int]] = ((32, 32, 32, 48, 48), (80,) * 6, (128,) * 6),
        num_classes: int = 10,
        in_channels: int = 3,
        hidden: int = 500,
        gate_bias: float = -2.0,
    ) -> None:
        self.features, channels = Sequential(), in_channels
        for number, widths in enumerate(stages):
            self.features.extend([MaxPool2d(2)] if number else [])
            for width in widths:
                if width == channels:
                    self.features.append(Highway(width, gate_bias=gate_bias, kernel_size=3))
                else:
                    self.features.extend([Conv2d(channels, width, 3, padding=1), ReLU()])
                channels = width
        self.classifier = Sequential(Linear(channels, hidden), ReLU(), Linear(hidden, num_classes))
        for weight in self.features.parameters():
            if weight.ndim == 4:
                init.kaiming_normal_(weight)

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier(F.adaptive_max_pool2d(features, 1).flatten(1))


register("classification", HighwayNet, {
    "highway19": {},
    "highway_mini": {"stages": ((16,), (16,), (32, 32)), "hidden": 128},
})  # fmt: skip
