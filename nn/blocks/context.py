"""Blocks that give each pixel the context of several scales, for segmentation."""

import math
from collections.abc import Sequence

import autodiff as ad
from autodiff import Tensor

from .. import functional as F
from ..distributed import ranks
from ..layers import AdaptiveAvgPool2d, Dropout, ModuleList, Sequential
from ..layers.normalization import BatchNorm2d, _BatchNorm
from ..layers.synchronized import SyncBatchNorm
from ..module import Module
from .stacks import Conv2dNormActivation

__all__ = ["ASPP", "PyramidPooling"]


class _PooledBatchNorm(_BatchNorm):
    """One image that is pooled to one value has no variance, so it takes the running statistics even in training."""

    def _images(self, input: Tensor) -> int:
        return len(input)

    def forward(self, input: Tensor) -> Tensor:
        if self.training and self._images(input) * math.prod(input.shape[2:]) == 1:
            return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(input)


class _PooledSyncBatchNorm(_PooledBatchNorm, SyncBatchNorm):
    def _images(self, input: Tensor) -> int:
        if not ranks.are_training():
            return len(input)
        return ranks.training.step.items or ranks.launched()  # undivided batches have at least one on each rank


class _PooledBatchNorm2d(_PooledBatchNorm, BatchNorm2d):
    _synchronized = _PooledSyncBatchNorm


class _PooledContext(Sequential):
    """Average to `bins` x `bins`, mix the channels, and spread back to the input's size."""

    def __init__(self, in_channels: int, out_channels: int, bins: int) -> None:
        mix = Conv2dNormActivation(in_channels, out_channels, 1, norm_layer=_PooledBatchNorm2d)
        super().__init__(AdaptiveAvgPool2d(bins), *mix)

    def forward(self, input: Tensor) -> Tensor:
        return F.interpolate(super().forward(input), input.shape[2:], mode="bilinear")


class ASPP(Module):
    """DeepLab v3's atrous spatial pyramid pooling, from (N, in_channels, H, W) to (N, out_channels, H, W).

    A 1x1 convolution, a 3x3 one for each of the `atrous_rates`, and the image's mean are joined and projected.
    """

    def __init__(
        self, in_channels: int, atrous_rates: Sequence[int], out_channels: int = 256, dropout: float = 0.5
    ) -> None:
        dilated = [Conv2dNormActivation(in_channels, out_channels, dilation=rate) for rate in atrous_rates]
        pooled = _PooledContext(in_channels, out_channels, 1)
        self.convs = ModuleList([Conv2dNormActivation(in_channels, out_channels, 1), *dilated, pooled])
        mix = Conv2dNormActivation(len(self.convs) * out_channels, out_channels, 1)
        self.project = Sequential(*mix, Dropout(dropout))

    def forward(self, x: Tensor) -> Tensor:
        return self.project(ad.cat([branch(x) for branch in self.convs], 1))


class PyramidPooling(Module):
    """PSPNet's module: (N, in_channels, H, W) joined with its means over a grid of each size in `bins`.

    Each grid adds `width` channels, by default in_channels / len(bins); `out_channels` is the total.
    """

    def __init__(self, in_channels: int, bins: Sequence[int] = (1, 2, 3, 6), width: int | None = None) -> None:
        if not bins:
            raise ValueError("PyramidPooling: needs at least one size in bins")
        width = width or max(in_channels // len(bins), 1)
        self.features = ModuleList(_PooledContext(in_channels, width, size) for size in bins)
        self.out_channels = in_channels + width * len(bins)

    def forward(self, x: Tensor) -> Tensor:
        return ad.cat([x, *(level(x) for level in self.features)], 1)
