"""DenseNet (Huang et al., 2016)."""

from collections.abc import Sequence

from autodiff import Tensor

from ... import init
from ...blocks import DenseBlock, Transition
from ...blocks.initialization import initialize, keep
from ...layers import BatchNorm2d, Conv2d, Linear, MaxPool2d, ReLU, Sequential
from ..backbone import Classifier
from ..registry import register

__all__ = ["DenseNet"]


def _stem(kind: str, in_channels: int, width: int) -> Sequential:
    if kind == "wide":
        conv = Conv2d(in_channels, width, 7, 2, 3, bias=False)
        return Sequential({"conv0": conv, "norm0": BatchNorm2d(width), "relu0": ReLU(), "pool0": MaxPool2d(3, 2, 1)})
    if kind not in ("small", "cifar"):
        raise ValueError(f"DenseNet: stem must be 'wide', 'small' or 'cifar', got {kind!r}")
    return Sequential({"conv0": Conv2d(in_channels, width, 3, 2 if kind == "small" else 1, 1, bias=False)})


class DenseNet(Classifier):
    """Dense blocks of `block_config[i]` layers, with transitions between them that halve the size and the channels.

    `stem` is "wide" (7x7 and pooling: stride 4), "small" (one 3x3: stride 2) or "cifar" (one 3x3: stride 1).
    """

    def __init__(
        self,
        growth_rate: int = 32,
        block_config: Sequence[int] = (6, 12, 24, 16),
        num_init_features: int = 64,
        bn_size: int = 4,
        drop_rate: float = 0.0,
        num_classes: int = 1000,
        in_channels: int = 3,
        stem: str = "wide",
    ) -> None:
        self.features, channels = _stem(stem, in_channels, num_init_features), num_init_features
        for number, depth in enumerate(block_config, 1):
            block = DenseBlock(depth, channels, bn_size, growth_rate, drop_rate)
            self.features.add_module(f"denseblock{number}", block)
            channels += depth * growth_rate
            if number < len(block_config):
                self.features.add_module(f"transition{number}", Transition(channels, channels // 2))
                channels //= 2
        self.features.norm5 = BatchNorm2d(channels)
        self.classifier = Linear(channels, num_classes)
        initialize(self, init.kaiming_normal_, keep)

    def classify(self, features: Tensor) -> Tensor:
        return super().classify(features.relu())


register("classification", DenseNet, {
    "densenet121": {},
    "densenet161": {"growth_rate": 48, "block_config": (6, 12, 36, 24), "num_init_features": 96},
    "densenet169": {"block_config": (6, 12, 32, 32)},
    "densenet201": {"block_config": (6, 12, 48, 32)},
    "densenet_bc100": {
        "growth_rate": 12, "block_config": (16, 16, 16), "num_init_features": 24, "stem": "cifar", "num_classes": 10,
    },
    "densenet_mini": {
        "growth_rate": 16, "block_config": (1, 3), "num_init_features": 32, "bn_size": 2, "stem": "small",
        "num_classes": 10,
    },
})  # fmt: skip
