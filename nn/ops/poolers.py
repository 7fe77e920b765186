"""The pooling of regions, as modules."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from autodiff import Tensor

from ..blocks import MLP
from ..blocks.initialization import zeroed
from ..functional.spatial import Size, per_axis
from ..module import Module
from . import regions
from .regions import Regions

__all__ = ["DeformRoIPool", "MultiScaleRoIAlign", "PSRoIAlign", "PSRoIPool", "RoIAlign", "RoIPool"]


class RoIPool(Module):
    """`roi_pool` of (N, C, H, W) to (K, C, *output_size)."""

    def __init__(self, output_size: Size, spatial_scale: float) -> None:
        self.output_size, self.spatial_scale = output_size, spatial_scale

    def forward(self, input: Tensor, rois: Regions) -> Tensor:
        return regions.roi_pool(input, rois, self.output_size, self.spatial_scale)


class PSRoIPool(RoIPool):
    """`ps_roi_pool` of (N, C * h * w, H, W) to (K, C, h, w)."""

    def forward(self, input: Tensor, rois: Regions) -> Tensor:
        return regions.ps_roi_pool(input, rois, self.output_size, self.spatial_scale)


class RoIAlign(Module):
    """`roi_align` of (N, C, H, W) to (K, C, *output_size)."""

    def __init__(self, output_size: Size, spatial_scale: float, sampling_ratio: int, aligned: bool = False) -> None:
        self.output_size, self.spatial_scale = output_size, spatial_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def forward(self, input: Tensor, rois: Regions) -> Tensor:
        return regions.roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)


class PSRoIAlign(Module):
    """`ps_roi_align` of (N, C * h * w, H, W) to (K, C, h, w)."""

    def __init__(self, output_size: Size, spatial_scale: float, sampling_ratio: int) -> None:
        self.output_size, self.spatial_scale, self.sampling_ratio = output_size, spatial_scale, sampling_ratio

    def forward(self, input: Tensor, rois: Regions) -> Tensor:
        return regions.ps_roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio)


class DeformRoIPool(Module):
    """`deform_roi_pool` of (N, channels, H, W), with offsets that dense layers predict from the plainly pooled region.

    `modulated` also predicts a weight for each bin (version 2). At first no bin moves, and each weighs 0.5.
    """

    def __init__(
        self,
        channels: int,
        output_size: Size,
        spatial_scale: float,
        sampling_ratio: int = 2,
        modulated: bool = False,
        hidden: int = 1024,
        gamma: float = 0.1,
    ) -> None:
        self.output_size, self.modulated, self.gamma = per_axis(output_size, 2, "output_size", 1), modulated, gamma
        self.plain = RoIAlign(output_size, spatial_scale, sampling_ratio, aligned=True)
        bins = math.prod(self.output_size)
        self.predictor = MLP(channels * bins, [hidden, hidden, (2 + modulated) * bins])
        zeroed(self.predictor[-2])

    def forward(self, input: Tensor, rois: Regions) -> Tensor:
        plain = self.plain
        moves = self.predictor(plain(input, rois).flatten(1)).unflatten(1, (2 + self.modulated, *self.output_size))
        offset, mask = moves[:, :2], moves[:, 2:].sigmoid() if self.modulated else None
        return regions.deform_roi_pool(input, rois, offset, plain.spatial_scale, plain.sampling_ratio, self.gamma, mask)


class MultiScaleRoIAlign(Module):
    """`pyramid_roi_align` from the maps named `featmap_names`, to (K, C, *output_size).

    Each map's stride is the power of two nearest to the tallest of `image_shapes` (height, width) over its height.
    """

    def __init__(
        self,
        featmap_names: Sequence[Any],
        output_size: Size,
        sampling_ratio: int,
        *,
        canonical_scale: float = 224,
        canonical_level: int = 4,
    ) -> None:
        self.featmap_names, self.output_size = list(featmap_names), per_axis(output_size, 2, "output_size", 1)
        self.sampling_ratio = sampling_ratio
        self.canonical_scale = canonical_scale
        self.canonical_level = canonical_level

    def forward(self, x: Mapping[Any, Tensor], boxes: Regions, image_shapes: Sequence[Sequence[int]]) -> Tensor:
        height = max(shape[0] for shape in image_shapes)
        chosen = [level for name, level in x.items() if name in self.featmap_names]
        maps = {2.0 ** round(math.log2(height / level.shape[-2])): level for level in chosen}
        if not chosen or len(maps) < len(chosen):
            shapes = {name: level.shape for name, level in x.items()}
            raise ValueError(f"MultiScaleRoIAlign: expected {self.featmap_names} at different strides, got {shapes}")
        return regions.pyramid_roi_align(
            maps, boxes, self.output_size, self.sampling_ratio, self.canonical_scale, self.canonical_level
        )
