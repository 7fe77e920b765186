"""Convolution layers."""

import functools
from collections.abc import Callable, Sequence

from autodiff import Tensor
from autodiff.devices import Device
from autodiff.dtypes import DType

from .. import functional as F
from .. import init
from ..functional.convolution import padding_pairs
from ..functional.spatial import Size, per_axis
from ..module import Module
from ..parameter import Parameter

__all__ = [
    "CausalConv1d", "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d",
    "DeformConv2d",
]  # fmt: skip
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _ConvNd(Module):
    """The settings and weights of a convolution. Subclasses written for PyTorch pass it every argument."""

    bias: Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sequence[int],
        stride: Size,
        padding: Size | str,
        dilation: Size,
        transposed: bool,
        output_padding: Size,
        groups: int,
        bias: bool,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        name, rank, modes = type(self).__name__, len(kernel_size), _PADDING_MODES[: 1 if transposed else None]
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{name}: groups={groups} must divide both {in_channels} and {out_channels} channels")
        if padding_mode not in modes:
            raise ValueError(f"{name}: padding_mode must be one of {modes}, got {padding_mode!r}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = tuple(kernel_size)
        self.stride = per_axis(stride, rank, f"{name}: stride", 1)
        self.dilation = per_axis(dilation, rank, f"{name}: dilation", 1)
        pairs = padding_pairs(padding, self.kernel_size, self.dilation, name)
        self.padding = padding if isinstance(padding, str) else tuple(before for before, _ in pairs)
        self.padding_mode, self.transposed = padding_mode, transposed
        self.output_padding = per_axis(output_padding, rank, f"{name}: output_padding")
        first, second = (in_channels, out_channels) if transposed else (out_channels, in_channels)
        self.weight = init.new_parameter(first, second // groups, *self.kernel_size, device=device, dtype=dtype)
        self.register_parameter("bias", init.new_parameter(out_channels, device=device, dtype=dtype) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and the bias afresh."""
        init.default_(self.weight, self.bias)

    @functools.cached_property
    def _reversed_padding_repeated_twice(self) -> list[int]:
        return self._pad_widths()

    def _pad_widths(self) -> list[int]:
        pairs = padding_pairs(self.padding, self.kernel_size, self.dilation, type(self).__name__)
        return [width for pair in pairs[::-1] for width in pair]


class _Conv(_ConvNd):
    rank: int
    function: Callable[..., Tensor]
    transposed = False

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
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        kernel = per_axis(kernel_size, type(self).rank, f"{type(self).__name__}: kernel_size", 1)
        window = kernel, stride, padding, dilation
        super().__init__(in_channels, out_channels, *window, False, 0, groups, bias, padding_mode, device, dtype)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding: Size | str = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._pad_widths(), self.padding_mode), 0
        return type(self).function(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class Conv1d(_Conv):
    """Convolution from (N, in_channels, L) to (N, out_channels, L'). See `functional.conv1d`."""

    rank, function = 1, F.conv1d


class Conv2d(_Conv):
    """Convolution from (N, in_channels, H, W) to (N, out_channels, H', W'). See `functional.conv2d`."""

    rank, function = 2, F.conv2d


class Conv3d(_Conv):
    """Convolution from (N, in_channels, D, H, W) to (N, out_channels, D', H', W'). See `functional.conv3d`."""

    rank, function = 3, F.conv3d


class _ConvTransposeNd(_ConvNd):
    def _output_padding(
        self,
        input: Tensor,
        output_size: Sequence[int] | None,
        stride: Sequence[int],
        padding: Size | str,
        kernel_size: Sequence[int],
        num_spatial_dims: int,
        dilation: Sequence[int] | None = None,
    ) -> tuple[int, ...]:
        """What to add along each axis to reach `output_size`; without one, `output_padding`."""
        if output_size is None:
            return self.output_padding
        name, rank = type(self).__name__, num_spatial_dims
        size, wanted, gaps = input.shape[-rank:], tuple(output_size[-rank:]), tuple(dilation or (1,) * rank)
        axes = zip(size, stride, padding_pairs(padding, tuple(kernel_size), gaps, name), gaps, kernel_size, strict=True)
        least = [(n - 1) * step - sum(pads) + gap * (taps - 1) + 1 for n, step, pads, gap, taps in axes]
        extra = tuple(want - low for want, low in zip(wanted, least, strict=False))
        fits = len(extra) == rank and all(0 <= n < step for n, step in zip(extra, stride, strict=False))
        if not fits or padding in ("same", "causal"):
            raise ValueError(f"{name}: an input of size {size} cannot give {wanted}")
        return extra


class _ConvTranspose(_ConvTransposeNd):
    rank: int
    function: Callable[..., Tensor]
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        kernel = per_axis(kernel_size, type(self).rank, f"{type(self).__name__}: kernel_size", 1)
        window = kernel, stride, padding, dilation, True, output_padding
        super().__init__(in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        window = self.stride, self.padding, self.kernel_size
        extra = self._output_padding(input, output_size, *window, type(self).rank, self.dilation)
        return type(self).function(
            input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )


class ConvTranspose1d(_ConvTranspose):
    """Transposed convolution from (N, in_channels, L) to (N, out_channels, L'). See `functional.conv_transpose1d`."""

    rank, function = 1, F.conv_transpose1d


class ConvTranspose2d(_ConvTranspose):
    """Transposed convolution from (N, in_channels, H, W) to (N, out_channels, H', W')."""

    rank, function = 2, F.conv_transpose2d


class ConvTranspose3d(_ConvTranspose):
    """Transposed convolution from (N, in_channels, D, H, W) to (N, out_channels, D', H', W')."""

    rank, function = 3, F.conv_transpose3d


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


class DeformConv2d(_Conv):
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
