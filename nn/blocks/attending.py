"""Blocks that choose, from their input, which channels, kernels or places to attend to."""

from collections.abc import Sequence

import autodiff as ad
from autodiff import Tensor

from .. import functional as F
from ..layers import AdaptiveAvgPool2d, BatchNorm2d, Conv2d, Identity, Linear, ModuleList, ReLU
from ..layers.activation import Sigmoid
from ..module import Module
from .initialization import zeroed
from .stacks import Conv2dNormActivation, Maker

__all__ = ["NonLocalBlock", "SelectiveKernel", "SpatialTransformer", "SqueezeExcitation"]


class SqueezeExcitation(Module):
    """Scales each channel of (N, input_channels, H, W) by a gate that two dense layers compute from the means."""

    def __init__(
        self, input_channels: int, squeeze_channels: int, activation: Maker = ReLU, scale_activation: Maker = Sigmoid
    ) -> None:
        self.avgpool = AdaptiveAvgPool2d(1)
        self.fc1, self.fc2 = Conv2d(input_channels, squeeze_channels, 1), Conv2d(squeeze_channels, input_channels, 1)
        self.activation, self.scale_activation = activation(), scale_activation()

    def forward(self, input: Tensor) -> Tensor:
        return input * self.scale_activation(self.fc2(self.activation(self.fc1(self.avgpool(input)))))


class SelectiveKernel(Module):
    """3x3 convolutions of (N, in_channels, H, W), one for each dilation, mixed by a softmax for each output channel.

    The softmax reads the means of the branches' sum, through max(out_channels / reduction, min_width) hidden units.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 1,
        dilations: Sequence[int] = (1, 2),
        groups: int = 1,
        reduction: int = 16,
        min_width: int = 32,
        norm_layer: Maker = BatchNorm2d,
    ) -> None:
        self.branches = ModuleList(
            Conv2dNormActivation(in_channels, out_channels, 3, stride, None, groups, norm_layer, dilation=gap)
            for gap in dilations
        )
        hidden = max(out_channels // reduction, min_width)
        self.fuse = Conv2dNormActivation(out_channels, hidden, 1, norm_layer=norm_layer)
        self.select = Conv2d(hidden, out_channels * len(dilations), 1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        maps = [branch(input) for branch in self.branches]
        summary = self.fuse(sum(F.adaptive_avg_pool2d(y, 1) for y in maps))
        shares = self.select(summary).unflatten(1, (len(maps), -1)).softmax(1).unbind(1)
        first, *others = (y * share for y, share in zip(maps, shares, strict=True))
        return sum(others, first)


class SpatialTransformer(Module):
    """Warps (N, C, H, W) by an affine map that it predicts, to `output_size` or else to the same size.

    `localization` turns the input into `features` numbers per sample. The map starts as the identity.
    """

    def __init__(
        self, localization: Module, features: int, output_size: Sequence[int] | None = None, padding_mode: str = "zeros"
    ) -> None:
        self.localization, self.regressor = localization, zeroed(Linear(features, 6))
        self.output_size, self.padding_mode = output_size, padding_mode

    def theta(self, input: Tensor) -> Tensor:
        """The (N, 2, 3) maps from output to input positions."""
        change = self.regressor(self.localization(input).flatten(1)).unflatten(1, (2, 3))
        return change + ad.eye(2, 3, dtype=change.dtype, device=change.device)

    def forward(self, input: Tensor) -> Tensor:
        grid = F.affine_grid(self.theta(input), (*input.shape[:2], *(self.output_size or input.shape[2:])))
        return F.grid_sample(input, grid, padding_mode=self.padding_mode)


class NonLocalBlock(Module):
    """x + out(y) on (N, channels, *size), where y[i] is a weighted sum of g(x[j]) over all places j in space and time.

    By `mode`, the weights are "embedded_gaussian": softmax(theta(x[i]) . phi(x[j])); "gaussian": softmax(x[i] . x[j]);
    "dot_product": theta(x[i]) . phi(x[j]) / places; or "concatenation": relu(theta(x[i]) + phi(x[j])) / places, where
    both give one number. `out` starts at zero, so the block can be put into a trained network.
    """

    MODES = ("embedded_gaussian", "gaussian", "dot_product", "concatenation")

    def __init__(self, channels: int, inner_channels: int | None = None, mode: str = "embedded_gaussian") -> None:
        if mode not in self.MODES:
            raise ValueError(f"NonLocalBlock: mode must be one of {self.MODES}, got {mode!r}")
        inner, self.mode = inner_channels or max(channels // 2, 1), mode
        compared = 1 if mode == "concatenation" else inner
        self.theta, self.phi = (Identity() if mode == "gaussian" else Linear(channels, compared) for _ in range(2))
        self.g, self.out = Linear(channels, inner), zeroed(Linear(inner, channels))

    def forward(self, input: Tensor) -> Tensor:
        x = input.movedim(1, -1).flatten(1, -2)
        query, key, value, places = self.theta(x), self.phi(x), self.g(x), x.shape[1]
        if self.mode == "dot_product":
            # In this order, no places-by-places matrix is made.
            y = query @ (key.mT @ value / places)
        elif self.mode == "concatenation":
            y = F.relu(query + key.mT) @ value / places
        else:
            y = F.scaled_dot_product_attention(query, key, value, scale=1.0)
        return input + self.out(y).unflatten(1, input.shape[2:]).movedim(-1, 1)
