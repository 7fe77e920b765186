"""Pooling and unpooling layers."""

from collections.abc import Sequence

from autodiff import Tensor

from .. import functional as F
from ..functional.pooling import OutputSize
from ..functional.spatial import Size
from ..module import Module
from .base import FunctionLayer

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "AvgUnpool1d", "AvgUnpool2d", "AvgUnpool3d",
    "FractionalMaxPool2d", "FractionalMaxPool3d", "LPPool1d", "LPPool2d", "LPPool3d", "MaxPool1d", "MaxPool2d",
    "MaxPool3d", "MaxUnpool1d", "MaxUnpool2d", "MaxUnpool3d", "SpatialPyramidPool", "StochasticPool1d",
    "StochasticPool2d", "StochasticPool3d",
]  # fmt: skip


class _Windowed(FunctionLayer):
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
        return type(self)._function(input, *window, self.ceil_mode, self.return_indices)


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
        return type(self)._function(input, *window, self.ceil_mode, self.count_include_pad, self.divisor_override)


class _AdaptiveMaxPool(FunctionLayer):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__()
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.output_size, self.return_indices)


class _AdaptiveAvgPool(FunctionLayer):
    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.output_size)


class _StochasticPool(_Windowed):
    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.kernel_size, self.stride, self.padding, self.training)


class _LPPool(FunctionLayer):
    def __init__(
        self, norm_type: float, kernel_size: Size, stride: Size | None = None, ceil_mode: bool = False
    ) -> None:
        super().__init__()
        self.norm_type, self.kernel_size, self.stride, self.ceil_mode = norm_type, kernel_size, stride, ceil_mode

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.norm_type, self.kernel_size, self.stride, self.ceil_mode)


class _FractionalMaxPool(FunctionLayer):
    def __init__(
        self,
        kernel_size: Size,
        output_size: Size | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> None:
        super().__init__()
        if (output_size is None) == (output_ratio is None):
            raise ValueError(f"{type(self).__name__}: give either output_size or output_ratio")
        self.kernel_size, self.output_size, self.output_ratio = kernel_size, output_size, output_ratio
        self.return_indices = return_indices
        self.register_buffer("_random_samples", _random_samples)

    def forward(self, input: Tensor) -> Tensor:
        sizes = self.kernel_size, self.output_size, self.output_ratio
        return type(self)._function(input, *sizes, self.return_indices, self._random_samples)


class _MaxUnpool(_Windowed):
    def forward(self, input: Tensor, indices: Tensor, output_size: Size | None = None) -> Tensor:
        return type(self)._function(input, indices, self.kernel_size, self.stride, self.padding, output_size)


class _AvgUnpool(_Windowed):
    def forward(self, input: Tensor, output_size: Size | None = None) -> Tensor:
        return type(self)._function(input, self.kernel_size, self.stride, self.padding, output_size)


class MaxPool1d(_MaxPool, function=F.max_pool1d):
    """The largest value in each window of (N, C, L)."""


class MaxPool2d(_MaxPool, function=F.max_pool2d):
    """The largest value in each window of (N, C, H, W)."""


class MaxPool3d(_MaxPool, function=F.max_pool3d):
    """The largest value in each window of (N, C, D, H, W)."""


class AvgPool1d(_AvgPool, function=F.avg_pool1d):
    """The mean of each window of (N, C, L)."""


class AvgPool2d(_AvgPool, function=F.avg_pool2d):
    """The mean of each window of (N, C, H, W)."""


class AvgPool3d(_AvgPool, function=F.avg_pool3d):
    """The mean of each window of (N, C, D, H, W)."""


class AdaptiveMaxPool1d(_AdaptiveMaxPool, function=F.adaptive_max_pool1d):
    """Max pooling of (N, C, L) to `output_size`."""


class AdaptiveMaxPool2d(_AdaptiveMaxPool, function=F.adaptive_max_pool2d):
    """Max pooling of (N, C, H, W) to `output_size`."""


class AdaptiveMaxPool3d(_AdaptiveMaxPool, function=F.adaptive_max_pool3d):
    """Max pooling of (N, C, D, H, W) to `output_size`."""


class AdaptiveAvgPool1d(_AdaptiveAvgPool, function=F.adaptive_avg_pool1d):
    """Average pooling of (N, C, L) to `output_size`."""


class AdaptiveAvgPool2d(_AdaptiveAvgPool, function=F.adaptive_avg_pool2d):
    """Average pooling of (N, C, H, W) to `output_size`."""


class AdaptiveAvgPool3d(_AdaptiveAvgPool, function=F.adaptive_avg_pool3d):
    """Average pooling of (N, C, D, H, W) to `output_size`."""


class FractionalMaxPool2d(_FractionalMaxPool, function=F.fractional_max_pool2d):
    """Max pooling of (N, C, H, W) to a size, or by a ratio, in windows at random uneven steps (Graham, 2014)."""


class FractionalMaxPool3d(_FractionalMaxPool, function=F.fractional_max_pool3d):
    """`FractionalMaxPool2d` for (N, C, D, H, W)."""


class LPPool1d(_LPPool, function=F.lp_pool1d):
    """(sum of x ** p) ** (1 / p) over each window of (N, C, L)."""


class LPPool2d(_LPPool, function=F.lp_pool2d):
    """(sum of x ** p) ** (1 / p) over each window of (N, C, H, W)."""


class LPPool3d(_LPPool, function=F.lp_pool3d):
    """(sum of x ** p) ** (1 / p) over each window of (N, C, D, H, W)."""


class StochasticPool1d(_StochasticPool, function=F.stochastic_pool1d):
    """Draws a value from each window of (N, C, L) in proportion to its size; in evaluation, the expectation."""


class StochasticPool2d(_StochasticPool, function=F.stochastic_pool2d):
    """Draws a value from each window of (N, C, H, W) in proportion to its size; in evaluation, the expectation."""


class StochasticPool3d(_StochasticPool, function=F.stochastic_pool3d):
    """Draws a value from each window of (N, C, D, H, W) in proportion to its size; in evaluation, the expectation."""


class MaxUnpool1d(_MaxUnpool, function=F.max_unpool1d):
    """Puts the values of (N, C, L) back where max pooling found them."""


class MaxUnpool2d(_MaxUnpool, function=F.max_unpool2d):
    """Puts the values of (N, C, H, W) back where max pooling found them."""


class MaxUnpool3d(_MaxUnpool, function=F.max_unpool3d):
    """Puts the values of (N, C, D, H, W) back where max pooling found them."""


class AvgUnpool1d(_AvgUnpool, function=F.avg_unpool1d):
    """Copies each value of (N, C, L) across its window."""


class AvgUnpool2d(_AvgUnpool, function=F.avg_unpool2d):
    """Copies each value of (N, C, H, W) across its window."""


class AvgUnpool3d(_AvgUnpool, function=F.avg_unpool3d):
    """Copies each value of (N, C, D, H, W) across its window."""


class SpatialPyramidPool(Module):
    """Pools (N, C, H, W) of any size to (N, C * sum(n * n for n in levels)), by "max" or "avg"."""

    def __init__(self, levels: Sequence[int] = (1, 2, 4), mode: str = "max") -> None:
        self.levels, self.mode = tuple(levels), mode

    def forward(self, input: Tensor) -> Tensor:
        return F.spatial_pyramid_pool(input, self.levels, self.mode)
