"""Pooling layers."""

from collections.abc import Callable, Sequence

from autodiff import Tensor

from .. import functional as F
from ..functional.pooling import OutputSize
from ..functional.spatial import Size
from ..module import Module

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "LPPool1d", "LPPool2d", "LPPool3d", "MaxPool1d",
    "MaxPool2d", "MaxPool3d", "SpatialPyramidPool", "StochasticPool1d", "StochasticPool2d", "StochasticPool3d",
]  # fmt: skip


class _Pool(Module):
    function: Callable[..., Tensor]


class _Windowed(_Pool):
    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, kernel_size if stride is None else stride, padding


class _MaxPool(_Windowed):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.dilation, self.return_indices, self.ceil_mode = dilation, return_indices, ceil_mode

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return type(self).function(input, *window, self.ceil_mode, self.return_indices)


class _AvgPool(_Windowed):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.ceil_mode, self.count_include_pad, self.divisor_override = ceil_mode, count_include_pad, divisor_override

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return type(self).function(input, *window, self.ceil_mode, self.count_include_pad, self.divisor_override)


class _AdaptiveMaxPool(_Pool):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__()
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Tensor) -> Tensor:
        return type(self).function(input, self.output_size, self.return_indices)


class _AdaptiveAvgPool(_Pool):
    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        return type(self).function(input, self.output_size)


class _StochasticPool(_Windowed):
    def forward(self, input: Tensor) -> Tensor:
        return type(self).function(input, self.kernel_size, self.stride, self.padding, self.training)


class _LPPool(_Pool):
    def __init__(
        self, norm_type: float, kernel_size: Size, stride: Size | None = None, ceil_mode: bool = False
    ) -> None:
        super().__init__()
        self.norm_type, self.kernel_size, self.stride, self.ceil_mode = norm_type, kernel_size, stride, ceil_mode

    def forward(self, input: Tensor) -> Tensor:
        return type(self).function(input, self.norm_type, self.kernel_size, self.stride, self.ceil_mode)


class MaxPool1d(_MaxPool):
    """The largest value in each window of (N, C, L)."""

    function = F.max_pool1d


class MaxPool2d(_MaxPool):
    """The largest value in each window of (N, C, H, W)."""

    function = F.max_pool2d


class MaxPool3d(_MaxPool):
    """The largest value in each window of (N, C, D, H, W)."""

    function = F.max_pool3d


class AvgPool1d(_AvgPool):
    """The mean of each window of (N, C, L)."""

    function = F.avg_pool1d


class AvgPool2d(_AvgPool):
    """The mean of each window of (N, C, H, W)."""

    function = F.avg_pool2d


class AvgPool3d(_AvgPool):
    """The mean of each window of (N, C, D, H, W)."""

    function = F.avg_pool3d


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Max pooling of (N, C, L) to `output_size`."""

    function = F.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Max pooling of (N, C, H, W) to `output_size`."""

    function = F.adaptive_max_pool2d


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Max pooling of (N, C, D, H, W) to `output_size`."""

    function = F.adaptive_max_pool3d


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Average pooling of (N, C, L) to `output_size`."""

    function = F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Average pooling of (N, C, H, W) to `output_size`."""

    function = F.adaptive_avg_pool2d


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Average pooling of (N, C, D, H, W) to `output_size`."""

    function = F.adaptive_avg_pool3d


class LPPool1d(_LPPool):
    """(sum of x ** p) ** (1 / p) over each window of (N, C, L)."""

    function = F.lp_pool1d


class LPPool2d(_LPPool):
    """(sum of x ** p) ** (1 / p) over each window of (N, C, H, W)."""

    function = F.lp_pool2d


class LPPool3d(_LPPool):
    """(sum of x ** p) ** (1 / p) over each window of (N, C, D, H, W)."""

    function = F.lp_pool3d


class StochasticPool1d(_StochasticPool):
    """Draws a value from each window of (N, C, L) in proportion to its size; in evaluation, the expectation."""

    function = F.stochastic_pool1d


class StochasticPool2d(_StochasticPool):
    """Draws a value from each window of (N, C, H, W) in proportion to its size; in evaluation, the expectation."""

    function = F.stochastic_pool2d


class StochasticPool3d(_StochasticPool):
    """Draws a value from each window of (N, C, D, H, W) in proportion to its size; in evaluation, the expectation."""

    function = F.stochastic_pool3d


class SpatialPyramidPool(Module):
    """Pools (N, C, H, W) of any size to (N, C * sum(n * n for n in levels)), by "max" or "avg"."""

    def __init__(self, levels: Sequence[int] = (1, 2, 4), mode: str = "max") -> None:
        self.levels, self.mode = tuple(levels), mode

    def forward(self, input: Tensor) -> Tensor:
        return F.spatial_pyramid_pool(input, self.levels, self.mode)
