"""Blocks that join several feature maps along the channels."""

from collections.abc import Sequence
from typing import Any

import autodiff as ad
from autodiff import Tensor

from .. import functional as F
from ..functional.spatial import Size
from ..layers import AvgPool2d, BatchNorm2d, Conv2d, MaxPool2d, ModuleDict, ModuleList, ReLU, Sequential
from ..module import Module
from .stacks import Maker

__all__ = [
    "BasicConv2d", "DenseBlock", "DenseLayer", "FactoredInception", "Fire", "Inception", "ResidualInception",
    "Transition",
]  # fmt: skip


class DenseLayer(Module):
    """DenseNet's layer: from (N, num_input_features, H, W), or its parts in a list, to `growth_rate` new channels."""

    def __init__(self, num_input_features: int, growth_rate: int, bn_size: int = 4, drop_rate: float = 0.0) -> None:
        width, self.drop_rate = bn_size * growth_rate, drop_rate
        self.norm1, self.relu1 = BatchNorm2d(num_input_features), ReLU()
        self.conv1 = Conv2d(num_input_features, width, 1, bias=False)
        self.norm2, self.relu2 = BatchNorm2d(width), ReLU()
        self.conv2 = Conv2d(width, growth_rate, 3, padding=1, bias=False)

    def forward(self, input: Tensor | Sequence[Tensor]) -> Tensor:
        y = self.relu1(self.norm1(input if isinstance(input, Tensor) else ad.cat(input, 1)))
        return F.dropout(self.conv2(self.relu2(self.norm2(self.conv1(y)))), self.drop_rate, self.training)


class DenseBlock(ModuleDict):
    """Layers that each read all earlier channels of (N, num_input_features, H, W), and add `growth_rate` more."""

    def __init__(
        self, num_layers: int, num_input_features: int, bn_size: int, growth_rate: int, drop_rate: float = 0.0
    ) -> None:
        for i in range(num_layers):
            layer = DenseLayer(num_input_features + i * growth_rate, growth_rate, bn_size, drop_rate)
            self.add_module(f"denselayer{i + 1}", layer)

    def forward(self, input: Tensor) -> Tensor:
        for layer in self.values():
            input = ad.cat([input, layer(input)], 1)
        return input


class Transition(Sequential):
    """Between dense blocks: (N, num_input_features, H, W) to (N, num_output_features, H / 2, W / 2)."""

    def __init__(self, num_input_features: int, num_output_features: int) -> None:
        self.norm, self.relu = BatchNorm2d(num_input_features), ReLU()
        self.conv, self.pool = Conv2d(num_input_features, num_output_features, 1, bias=False), AvgPool2d(2)


class Fire(Module):
    """SqueezeNet's 1x1 squeeze of (N, inplanes, H, W), then its 1x1 and 3x3 expansions side by side."""

    def __init__(self, inplanes: int, squeeze_planes: int, expand1x1_planes: int, expand3x3_planes: int) -> None:
        self.inplanes = inplanes
        self.squeeze, self.squeeze_activation = Conv2d(inplanes, squeeze_planes, 1), ReLU()
        self.expand1x1, self.expand1x1_activation = Conv2d(squeeze_planes, expand1x1_planes, 1), ReLU()
        self.expand3x3, self.expand3x3_activation = Conv2d(squeeze_planes, expand3x3_planes, 3, padding=1), ReLU()

    def forward(self, x: Tensor) -> Tensor:
        x = self.squeeze_activation(self.squeeze(x))
        return ad.cat([self.expand1x1_activation(self.expand1x1(x)), self.expand3x3_activation(self.expand3x3(x))], 1)


class BasicConv2d(Module):
    """The Inception networks' convolution, batch normalisation and ReLU. The other arguments are `Conv2d`'s."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size, bias: bool = False, **options: Any
    ) -> None:
        self.conv = Conv2d(in_channels, out_channels, kernel_size, bias=bias, **options)
        self.bn, self.relu = BatchNorm2d(out_channels, eps=0.001), ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(self.bn(self.conv(x)))


def _tower(conv_block: Maker, in_channels: int, reduced: int, out_channels: int, kernels: Sequence[Size]) -> Sequential:
    """A 1x1 reduction, then a convolution for each of `kernels`; only the last one widens."""
    tower = Sequential(conv_block(in_channels, reduced, kernel_size=1))
    for depth, kernel in enumerate(kernels, 1):
        width = out_channels if depth == len(kernels) else reduced
        tower.append(conv_block(reduced, width, kernel_size=kernel, padding="same"))
    return tower


def _factors(n: int | None) -> list[Size]:
    return [3] if n is None else [(1, n), (n, 1)]


class _Branches(Module):
    def forward(self, x: Tensor) -> Tensor:
        return ad.cat([branch(x) for branch in self.children()], 1)


class Inception(_Branches):
    """GoogLeNet's 1x1, 3x3, wide and max-pooling branches on (N, in_channels, H, W), joined along the channels.

    The `...red` widths are those of the 1x1 reductions. `wide_kernel` is 5 in the paper, and 3 in torchvision.
    """

    def __init__(
        self,
        in_channels: int,
        ch1x1: int,
        ch3x3red: int,
        ch3x3: int,
        ch5x5red: int,
        ch5x5: int,
        pool_proj: int,
        conv_block: Maker | None = None,
        wide_kernel: int = 3,
    ) -> None:
        conv_block = conv_block or BasicConv2d
        self.branch1 = conv_block(in_channels, ch1x1, kernel_size=1)
        self.branch2 = _tower(conv_block, in_channels, ch3x3red, ch3x3, [3])
        self.branch3 = _tower(conv_block, in_channels, ch5x5red, ch5x5, [wide_kernel])
        self.branch4 = Sequential(MaxPool2d(3, 1, 1), conv_block(in_channels, pool_proj, kernel_size=1))


class FactoredInception(_Branches):
    """`Inception` with two 3x3 convolutions in place of the 5x5, and average pooling.

    Given `n`, each 3x3 becomes an n x n in two steps: 1 x n, then n x 1.
    """

    def __init__(
        self,
        in_channels: int,
        ch1x1: int,
        single_red: int,
        single: int,
        double_red: int,
        double: int,
        pool_proj: int,
        n: int | None = None,
    ) -> None:
        self.branch1 = BasicConv2d(in_channels, ch1x1, 1)
        self.branch2 = _tower(BasicConv2d, in_channels, single_red, single, _factors(n))
        self.branch3 = _tower(BasicConv2d, in_channels, double_red, double, _factors(n) * 2)
        self.branch4 = Sequential(AvgPool2d(3, 1, 1), BasicConv2d(in_channels, pool_proj, 1))


class ResidualInception(Module):
    """Inception-ResNet's relu(x + scale * project(branches(x))), which keeps the shape (N, channels, H, W).

    The branches, `width` channels each, are a 1x1, a 3x3 and two 3x3s; or, given `n`, a 1x1 and a 1 x n with an n x 1.
    """

    def __init__(self, channels: int, width: int, n: int | None = None, scale: float = 0.1) -> None:
        kernels: list[list[Size]] = [[], _factors(n)] + ([[3, 3]] if n is None else [])
        self.branches = ModuleList(_tower(BasicConv2d, channels, width, width, branch) for branch in kernels)
        self.project, self.scale = Conv2d(width * len(kernels), channels, 1), scale

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.scale * self.project(ad.cat([branch(x) for branch in self.branches], 1)))
