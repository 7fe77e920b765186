"""Convolutions that are causal, factored, resized, deformed, pruned or made of Gabor filters."""

import math

import autodiff as ad
from autodiff import Tensor

from .. import functional as F
from ..functional.spatial import Size, per_axis
from ..module import Module
from ..parameter import Buffer, Parameter
from .convolution import Conv1d, Conv2d, _ConvNd
from .resizing import Upsample

__all__ = [
    "CausalConv1d", "DeformConv2d", "DepthwiseSeparableConv2d", "GaborConv2d", "LearnedGroupConv2d", "ResizeConv2d",
    "SpatiallySeparableConv2d",
]  # fmt: skip


class CausalConv1d(Conv1d):
    """Convolution from (N, in_channels, L) to (N, out_channels, ceil(L / stride)) that sees no later input."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, "causal", dilation, groups, bias)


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


class DeformConv2d(_ConvNd):
    """Convolution of (N, in_channels, H, W) at points moved by `offset`. See `functional.deform_conv2d`."""

    rank = 2
    padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return F.deform_conv2d(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)


class GaborConv2d(Module):
    """Convolution of (N, in_channels, H, W) with Gabor filters, whose settings are learned.

    A filter is exp(-(u² + aspect² v²) / (2 sigma²)) cos(frequency u + phase), where (u, v) is the offset (x, y) from
    the centre in axes turned by `angle`. The filters start as a bank of 8 angles at each of 5 frequencies, with random
    phases; `requires_grad_(False)` keeps them so.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size, stride: Size = 1, padding: Size | str = 0
    ) -> None:
        self.in_channels, self.out_channels, self.stride, self.padding = in_channels, out_channels, stride, padding
        self.kernel_size = per_axis(kernel_size, 2, "GaborConv2d: kernel_size", 1)
        number, angles = ad.arange(out_channels).unsqueeze(1).repeat(1, in_channels), min(out_channels, 8)
        self.angle = Parameter(number % angles * (math.pi / angles))
        self.frequency = Parameter(math.pi / 2 * 2 ** (-0.5 * (number // angles % 5)))
        self.sigma = Parameter(math.pi / self.frequency.detach())
        self.aspect = Parameter(ad.ones(number.shape))
        self.phase = Parameter(ad.rand(number.shape) * math.pi)

    @property
    def weight(self) -> Tensor:
        """The filters, (out_channels, in_channels, kH, kW)."""
        settings = self.angle, self.frequency, self.sigma, self.aspect, self.phase
        angle, frequency, sigma, aspect, phase = (setting[..., None, None] for setting in settings)
        rows, x = (ad.arange(n, dtype=angle.dtype, device=angle.device) - (n - 1) / 2 for n in self.kernel_size)
        y = rows.unsqueeze(1)
        u, v = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
        return (-(u**2 + (aspect * v) ** 2) / (2 * sigma**2)).exp() * (frequency * u + phase).cos()

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, self.weight, None, self.stride, self.padding)


class LearnedGroupConv2d(Conv2d):
    """CondenseNet's convolution of (N, in_channels, H, W), in which each group of filters learns which inputs to keep.

    Train with a multiple of `group_lasso()` in the loss, and call `condense()` after each of `condense_factor - 1`
    stages. Each group then reads 1 / condense_factor of the inputs; `mask` (groups, in_channels) shows which.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 1,
        stride: Size = 1,
        padding: Size | str = 0,
        groups: int = 4,
        condense_factor: int = 4,
        bias: bool = False,
    ) -> None:
        if min(groups, condense_factor) < 1 or out_channels % groups or in_channels % condense_factor:
            raise ValueError(
                f"LearnedGroupConv2d: groups={groups} must divide {out_channels} outputs, "
                f"and condense_factor={condense_factor} must divide {in_channels} inputs"
            )
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, bias=bias)
        self.condense_factor, self.mask = condense_factor, Buffer(ad.ones(groups, in_channels, dtype=ad.bool))

    def extra_repr(self) -> str:
        return super().extra_repr().replace("groups=1", f"groups={len(self.mask)}")

    def _grouped_weight(self) -> Tensor:
        """The weights that are left, as (groups, filters, in_channels, kH, kW)."""
        return self.weight.unflatten(0, (len(self.mask), -1)) * self.mask[:, None, :, None, None]

    def group_lasso(self) -> Tensor:
        """The sum, over groups and inputs, of the norm of the weights that join the two."""
        return ad.linalg.vector_norm(self._grouped_weight(), dim=(1, 3, 4)).sum()

    def condense(self) -> None:
        """Cut each group off from the in_channels / condense_factor inputs that it weighs least, in the L1 norm."""
        step, kept = self.in_channels // self.condense_factor, int(self.mask[0].sum())
        if kept <= step:
            raise RuntimeError(f"LearnedGroupConv2d: all {self.condense_factor - 1} stages of condensing are done")
        importance = ad.where(self.mask, self._grouped_weight().detach().abs().sum((1, 3, 4)), math.inf)
        self.mask.scatter_(1, importance.topk(step, largest=False).indices, False)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self._grouped_weight().flatten(0, 1), self.bias)
