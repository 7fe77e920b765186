"""Unpooling, and power, stochastic and pyramid pooling layers."""

from collections.abc import Callable, Sequence

from autodiff import Tensor

from .. import functional as F
from ..functional.spatial import Size
from ..module import Module

__all__ = [
    "AvgUnpool1d", "AvgUnpool2d", "AvgUnpool3d", "MaxUnpool1d", "MaxUnpool2d", "MaxUnpool3d", "LPPool1d",
    "LPPool2d", "LPPool3d", "StochasticPool1d", "StochasticPool2d", "StochasticPool3d", "SpatialPyramidPool",
]  # fmt: skip


class _Windowed(Module):
    function: Callable[..., Tensor]

    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, kernel_size if stride is None else stride, padding


class _MaxUnpool(_Windowed):
    def forward(self, input: Tensor, indices: Tensor, output_size: Size | None = None) -> Tensor:
        return type(self).function(input, indices, self.kernel_size, self.stride, self.padding, output_size)


class _AvgUnpool(_Windowed):
    def forward(self, input: Tensor, output_size: Size | None = None) -> Tensor:
        return type(self).function(input, self.kernel_size, self.stride, self.padding, output_size)


class _StochasticPool(_Windowed):
    def forward(self, input: Tensor) -> Tensor:
        return type(self).function(input, self.kernel_size, self.stride, self.padding, self.training)


class _LPPool(Module):
    function: Callable[..., Tensor]

    def __init__(
        self, norm_type: float, kernel_size: Size, stride: Size | None = None, ceil_mode: bool = False
    ) -> None:
        super().__init__()
        self.norm_type, self.kernel_size, self.stride, self.ceil_mode = norm_type, kernel_size, stride, ceil_mode

    def forward(self, input: Tensor) -> Tensor:
        return type(self).function(input, self.norm_type, self.kernel_size, self.stride, self.ceil_mode)


class MaxUnpool1d(_MaxUnpool):
    """Puts the values of (N, C, L) back where max pooling found them."""

    function = F.max_unpool1d


class MaxUnpool2d(_MaxUnpool):
    """Puts the values of (N, C, H, W) back where max pooling found them."""

    function = F.max_unpool2d


class MaxUnpool3d(_MaxUnpool):
    """Puts the values of (N, C, D, H, W) back where max pooling found them."""

    function = F.max_unpool3d


class AvgUnpool1d(_AvgUnpool):
    """Copies each value of (N, C, L) across its window."""

    function = F.avg_unpool1d


class AvgUnpool2d(_AvgUnpool):
    """Copies each value of (N, C, H, W) across its window."""

    function = F.avg_unpool2d


class AvgUnpool3d(_AvgUnpool):
    """Copies each value of (N, C, D, H, W) across its window."""

    function = F.avg_unpool3d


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
