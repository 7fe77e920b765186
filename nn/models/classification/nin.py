"""Network in Network (Lin et al., 2013)."""

from collections.abc import Sequence

from autodiff import Tensor

from ... import init
from ...blocks import MLPConv
from ...blocks.initialization import initialize
from ...layers import AvgPool2d, Conv2d, Dropout, MaxPool2d, Sequential
from ..backbone import Classifier
from ..registry import register

__all__ = ["NetworkInNetwork"]


class NetworkInNetwork(Classifier):
    """Three `MLPConv` layers of `widths` and `kernels`. A logit is the mean of its class's last map."""

    def __init__(
        self,
        num_classes: int = 10,
        in_channels: int = 3,
        widths: Sequence[Sequence[int]] = ((192, 160, 96), (192, 192, 192), (192, 192)),
        kernels: Sequence[int] = (5, 5, 3),
        dropout: float = 0.5,
        first_stride: int = 1,
    ) -> None:
        first, second, third = widths
        self.features = Sequential(
            MLPConv(in_channels, first, kernels[0], first_stride, kernels[0] // 2),
            MaxPool2d(3, 2, 1), Dropout(dropout),
            MLPConv(first[-1], second, kernels[1], padding="same"),
            AvgPool2d(3, 2, 1), Dropout(dropout),
            MLPConv(second[-1], third, kernels[2], padding="same"),
        )  # fmt: skip
        self.classifier = Conv2d(third[-1], num_classes, 1)
        initialize(self.features, init.kaiming_normal_)

    def classify(self, features: Tensor) -> Tensor:
        return self.classifier(features).mean((2, 3))


register("classification", NetworkInNetwork, {
    "nin": {},
    "nin_mini": {"widths": ((32, 16), (32, 32), (64, 64)), "dropout": 0.0, "first_stride": 2},
})  # fmt: skip
