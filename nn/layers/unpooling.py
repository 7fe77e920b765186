"""Unpooling layers."""

from autodiff import Tensor

from .. import functional as F
from ..functional.spatial import Size
from .pooling import _Windowed

__all__ = ["AvgUnpool1d", "AvgUnpool2d", "AvgUnpool3d", "MaxUnpool1d", "MaxUnpool2d", "MaxUnpool3d"]


class _MaxUnpool(_Windowed):
    def forward(self, input: Tensor, indices: Tensor, output_size: Size | None = None) -> Tensor:
        return type(self).function(input, indices, self.kernel_size, self.stride, self.padding, output_size)


class _AvgUnpool(_Windowed):
    def forward(self, input: Tensor, output_size: Size | None = None) -> Tensor:
        return type(self).function(input, self.kernel_size, self.stride, self.padding, output_size)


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
