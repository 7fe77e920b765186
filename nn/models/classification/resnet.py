"""ResNet (He et al., 2015), its pre-activation form (2016), and ResNeXt (Xie et al., 2016)."""

from collections.abc import Sequence
from typing import Any

from autodiff import Tensor

from ... import init
from ...blocks import BasicBlock, Bottleneck, Conv2dNormActivation, Maker, PreActBasicBlock, PreActBottleneck
from ...blocks.initialization import initialize
from ...layers import AdaptiveAvgPool2d, BatchNorm2d, Conv2d, Linear, MaxPool2d, ReLU, Sequential
from ...module import Module
from ..backbone import Classifier
from ..registry import register

__all__ = ["ResNet"]
_STEMS = ("wide", "deep", "small", "cifar")


def _stem(kind: str, in_channels: int, width: int, norm_layer: Maker) -> tuple[Module, int]:
    """The first convolution or convolutions, and their output's channels."""
    if kind not in _STEMS:
        raise ValueError(f"ResNet: stem must be one of {_STEMS}, got {kind!r}")
    if kind == "deep":
        first = Conv2dNormActivation(in_channels, width, 3, 2, norm_layer=norm_layer)
        second = Conv2dNormActivation(width, width, 3, norm_layer=norm_layer)
        return Sequential(*first, *second, Conv2d(width, 2 * width, 3, padding=1, bias=False)), 2 * width
    kernel, stride = 7 if kind == "wide" else 3, 1 if kind == "cifar" else 2
    return Conv2d(in_channels, width, kernel, stride, kernel // 2, bias=False), width


class ResNet(Classifier):
    """A stem, then stages of `layers[i]` residual blocks. Each stage after the first halves the size, or dilates
    instead where `replace_stride_with_dilation` says so, and doubles the `width`.

    `stem` is "wide" (7x7 and pooling: stride 4), "deep" (three 3x3, to twice the width, and pooling: stride 4),
    "small" (one 3x3: stride 2) or "cifar" (one 3x3: stride 1). `groups` and `width_per_group` make a ResNeXt.
    """

    def __init__(
        self,
        block: Any,
        layers: Sequence[int],
        num_classes: int = 1000,
        zero_init_residual: bool = False,
        groups: int = 1,
        width_per_group: int = 64,
        replace_stride_with_dilation: Sequence[bool] | None = None,
        norm_layer: Maker | None = None,
        in_channels: int = 3,
        width: int = 64,
        stem: str = "wide",
    ) -> None:
        norm_layer, dilates = norm_layer or BatchNorm2d, replace_stride_with_dilation or [False] * (len(layers) - 1)
        if len(dilates) != len(layers) - 1:
            raise ValueError(f"ResNet: replace_stride_with_dilation needs {len(layers) - 1} flags, got {dilates}")
        if min(layers) < 1:
            raise ValueError(f"ResNet: every stage needs a block, got layers={layers}")
        self.conv1, channels = _stem(stem, in_channels, width, norm_layer)
        self.bn1, self.relu = norm_layer(channels), ReLU()
        if stem in ("wide", "deep"):
            self.maxpool = MaxPool2d(3, 2, 1)
        dilation = 1
        for number, (depth, dilate) in enumerate(zip(layers, (False, *dilates), strict=True)):
            planes, stride, stage = width * 2**number, 1 if dilate or number == 0 else 2, Sequential()
            for position in range(depth):
                stage.append(block(channels, planes, stride, None, groups, width_per_group, dilation, norm_layer))
                # The block that would have strided still reads its input at the old spacing.
                dilation *= 2 if dilate and position == 0 else 1
                channels, stride = planes * block.expansion, 1
            self.add_module(f"layer{number + 1}", stage)
        if block.preactivated:
            self.norm = Sequential(norm_layer(channels), ReLU())
        self.body = tuple(name for name, _ in self.named_children())
        self.avgpool, self.fc = AdaptiveAvgPool2d(1), Linear(channels, num_classes)
        initialize(self)
        for residual in self.modules() if zero_init_residual else ():
            if isinstance(residual, block):
                init.zeros_(residual.last_scale())

    def classify(self, features: Tensor) -> Tensor:
        return self.fc(self.avgpool(features).flatten(1))


MINI = {"layers": (1, 1), "width": 16, "stem": "small", "num_classes": 10}
_FIFTY = {"block": Bottleneck, "layers": (3, 4, 6, 3)}
_HUNDRED = {"block": Bottleneck, "layers": (3, 4, 23, 3)}
_CIFAR = {"block": BasicBlock, "width": 16, "stem": "cifar", "num_classes": 10}

register("classification", ResNet, {
    "resnet18": {"block": BasicBlock, "layers": (2, 2, 2, 2)},
    "resnet34": {"block": BasicBlock, "layers": (3, 4, 6, 3)},
    "resnet50": _FIFTY,
    "resnet101": _HUNDRED,
    "resnet152": {"block": Bottleneck, "layers": (3, 8, 36, 3)},
    "resnet20": _CIFAR | {"layers": (3, 3, 3)},
    "resnet56": _CIFAR | {"layers": (9, 9, 9)},
    "resnet_mini": MINI | {"block": BasicBlock},
    "wide_resnet50_2": _FIFTY | {"width_per_group": 128},
    "wide_resnet101_2": _HUNDRED | {"width_per_group": 128},
    "resnext50_32x4d": _FIFTY | {"groups": 32, "width_per_group": 4},
    "resnext101_32x8d": _HUNDRED | {"groups": 32, "width_per_group": 8},
    "resnext101_64x4d": _HUNDRED | {"groups": 64, "width_per_group": 4},
    "resnext_mini": MINI | {"block": Bottleneck, "groups": 2, "width_per_group": 32},
    "preact_resnet18": {"block": PreActBasicBlock, "layers": (2, 2, 2, 2)},
    "preact_resnet50": _FIFTY | {"block": PreActBottleneck},
    "preact_resnet_mini": MINI | {"block": PreActBasicBlock},
})  # fmt: skip
