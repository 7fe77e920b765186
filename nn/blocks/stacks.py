"""Blocks that apply a few layers in turn."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from autodiff import Tensor

from ..functional.spatial import Size, per_axis
from ..layers import BatchNorm2d, BatchNorm3d, Conv2d, Conv3d, Dropout, Linear, ReLU, Sequential, Upsample
from ..module import Module

__all__ = [
    "Conv2dNormActivation", "Conv3dNormActivation", "DepthwiseSeparableConv2d", "MLP", "MLPConv", "Permute",
    "ResizeConv2d", "SpatiallySeparableConv2d",
]  # fmt: skip

# A layer's class, or any function that makes one.
Maker = Callable[..., Module]


def _finish(width: int, norm_layer: Maker | None, activation_layer: Maker | None, inplace: bool | None) -> list[Module]:
    layers = [norm_layer(width)] if norm_layer else []
    if activation_layer:
        layers.append(activation_layer() if inplace is None else activation_layer(inplace=inplace))
    return layers


class MLP(Sequential):
    """Dense layers from (..., in_channels) to (..., hidden_channels[-1]).

    Each is followed by dropout and, except for the last, first by `norm_layer` and `activation_layer`.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: Sequence[int],
        norm_layer: Maker | None = None,
        activation_layer: Maker | None = ReLU,
        inplace: bool | None = None,
        bias: bool = True,
        dropout: float = 0.0,
    ) -> None:
        if not hidden_channels:
            raise ValueError("MLP: hidden_channels must list at least the output's width")
        for depth, width in enumerate(hidden_channels, 1):
            self.append(Linear(in_channels, width, bias))
            if depth < len(hidden_channels):
                self.extend(_finish(width, norm_layer, activation_layer, inplace))
            self.append(Dropout(dropout, bool(inplace)))
            in_channels = width


class Conv2dNormActivation(Sequential):
    """Convolution of (N, in_channels, H, W), normalisation and activation; None leaves a layer out.

    By default the padding keeps the size for odd kernels, and there is a bias only without normalisation.
    """

    _convolution: Any = Conv2d

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size | str | None = None,
        groups: int = 1,
        norm_layer: Maker | None = BatchNorm2d,
        activation_layer: Maker | None = ReLU,
        dilation: Size = 1,
        inplace: bool | None = None,
        bias: bool | None = None,
    ) -> None:
        if padding is None:
            kernel, gaps = (
                per_axis(n, self._convolution.rank, f"{type(self).__name__}: kernel_size or dilation", 1)
                for n in (kernel_size, dilation)
            )
            padding = [(taps - 1) // 2 * gap for taps, gap in zip(kernel, gaps, strict=True)]
        bias = norm_layer is None if bias is None else bias
        self.out_channels = out_channels
        self.append(self._convolution(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias))
        self.extend(_finish(out_channels, norm_layer, activation_layer, inplace))


class Conv3dNormActivation(Conv2dNormActivation):
    """`Conv2dNormActivation` for (N, in_channels, D, H, W)."""

    _convolution = Conv3d

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size | str | None = None,
        groups: int = 1,
        norm_layer: Maker | None = BatchNorm3d,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, groups, norm_layer, *args, **kwargs)


class Permute(Module):
    """Puts the axes of its input in the order `dims`."""

    def __init__(self, dims: Sequence[int]) -> None:
        super().__init__()
        self.dims = dims

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.dims)


class MLPConv(Sequential):
    """A small MLP slid over (N, in_channels, H, W): a convolution to `channels[0]`, then 1x1 ones, each with a ReLU."""

    def __init__(
        self, in_channels: int, channels: Sequence[int], kernel_size: Size, stride: Size = 1, padding: Size | str = 0
    ) -> None:
        if not channels:
            raise ValueError("MLPConv: channels must list at least the output's width")
        super().__init__(Conv2d(in_channels, channels[0], kernel_size, stride, padding), ReLU())
        for before, after in itertools.pairwise(channels):
            self.extend([Conv2d(before, after, 1), ReLU()])


class DepthwiseSeparableConv2d(Module):
    """`depth_multiplier` filters on each channel of (N, in_channels, H, W) alone, then a 1x1 convolution."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        depth_multiplier: int = 1,
        bias: bool = True,
    ) -> None:
        hidden = in_channels * depth_multiplier
        self.depthwise = Conv2d(in_channels, hidden, kernel_size, stride, padding, dilation, in_channels, bias=False)
        self.pointwise = Conv2d(hidden, out_channels, 1, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        return self.pointwise(self.depthwise(input))


class SpatiallySeparableConv2d(Module):
    """A kH x 1 convolution of (N, in_channels, H, W), then a 1 x kW one. The output has `Conv2d`'s shape.

    With a group for each channel, and a 1x1 convolution after it, this is the fully factored form.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        def along(axis: int, channels: int, bias: bool) -> Conv2d:
            def only(value: Size, other: int, what: str) -> tuple[int, int]:
                pair = per_axis(value, 2, f"SpatiallySeparableConv2d: {what}")
                return (other, pair[1]) if axis else (pair[0], other)

            margin = padding if isinstance(padding, str) else only(padding, 0, "padding")
            window = only(kernel_size, 1, "kernel_size"), only(stride, 1, "stride"), margin
            return Conv2d(channels, out_channels, *window, dilation, groups, bias)

        self.vertical, self.horizontal = along(0, in_channels, False), along(1, out_channels, bias)

    def forward(self, input: Tensor) -> Tensor:
        return self.horizontal(self.vertical(input))


class ResizeConv2d(Module):
    """Upsamples (N, in_channels, H, W), then convolves: unlike a transposed convolution, it makes no checkerboard."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        scale_factor: float = 2,
        mode: str = "nearest",
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        self.upsample = Upsample(scale_factor=scale_factor, mode=mode)
        self.conv = Conv2d(in_channels, out_channels, kernel_size, padding="same", bias=bias, padding_mode=padding_mode)

    def forward(self, input: Tensor) -> Tensor:
        return self.conv(self.upsample(input))
