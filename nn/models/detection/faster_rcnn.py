"""Faster R-CNN (Ren et al., 2015), on one map or on a feature pyramid (Lin et al., 2017)."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from autodiff import Tensor

from ... import ops
from ...module import Module
from ...ops.regions import Regions
from ..registry import register
from .backbones import SMALL, BackboneLike, BackboneWithFPN, Maps, Pretrained, coarsest, make_backbone
from .base import Batch, Detections, Detector, Losses
from .heads import taken
from .roi_heads import Samples, fast_rcnn_heads
from .rpn import RegionProposalNetwork, stride_anchors

__all__ = ["FasterRCNN"]


class PyramidPool(Module):
    """`pyramid_roi_align` from the maps at `strides`, to (K, C, size, size)."""

    def __init__(self, strides: Sequence[int], size: int, canonical_scale: float = 224, aligned: bool = False) -> None:
        self.strides, self.size, self.canonical_scale, self.aligned = tuple(strides), size, canonical_scale, aligned

    def forward(self, maps: Maps, regions: Regions) -> Tensor:
        levels = {stride: maps[stride] for stride in self.strides}
        return ops.pyramid_roi_align(levels, regions, self.size, 2, self.canonical_scale, aligned=self.aligned)


class FasterRCNN(Detector):
    """A region proposal network and the heads of Fast R-CNN, on shared maps.

    The backbone's coarsest `fpn_levels` maps pass through a `neck` of `fpn_channels`, and anchors measure
    `anchor_scales` (8) strides. With `fpn_levels=0` there is one map, and they measure 8, 16 and 32. A box of side
    `canonical_scale` is pooled from stride 16; `aligned` is `roi_align`'s. Options that begin with `rpn_` go to
    `RegionProposalNetwork`, those with `box_` to `RoIHeads`, and the rest to `Detector`.
    """

    def __init__(
        self,
        backbone: BackboneLike = "resnet50",
        num_classes: int = 91,
        *,
        pretrained_backbone: Pretrained = False,
        frozen_norm: bool | None = None,
        fpn_levels: int = 4,
        fpn_channels: int = 256,
        neck: Callable[..., Module] = ops.FeaturePyramidNetwork,
        anchor_scales: Sequence[float] | None = None,
        aspect_ratios: Sequence[float] = (0.5, 1.0, 2.0),
        pooled_size: int = 7,
        canonical_scale: float = 224,
        aligned: bool = False,
        representation_size: int = 1024,
        **options: Any,
    ) -> None:
        rpn_options, box_options = taken(options, "rpn_"), taken(options, "box_")
        super().__init__(num_classes, **options)
        self.backbone = make_backbone(backbone, pretrained_backbone, frozen_norm, 32 if fpn_levels else 16)
        pooled_strides = list(coarsest(self.backbone.channels, fpn_levels or 1))
        if fpn_levels:
            neck = functools.partial(neck, extra_blocks=ops.LastLevelMaxPool())
            self.backbone = BackboneWithFPN(self.backbone, fpn_levels, fpn_channels, neck, extra_levels=1)
        self.strides = list(self.backbone.channels) if fpn_levels else pooled_strides
        channels = self.backbone.channels[self.strides[0]]

        scales = anchor_scales or ((8,) if fpn_levels else (8, 16, 32))
        anchors = stride_anchors(self.strides, scales, aspect_ratios, offset=0.5 * aligned)
        self.rpn = RegionProposalNetwork(channels, rpn_options.pop("anchor_generator", anchors), **rpn_options)
        pool, values = PyramidPool(pooled_strides, pooled_size, canonical_scale, aligned), channels * pooled_size**2
        self.roi_heads = fast_rcnn_heads(pool, values, representation_size, num_classes, **box_options)

    def features(self, batch: Batch) -> Maps:
        """The maps that both stages read."""
        return coarsest(self.backbone(batch.images), len(self.strides))

    def losses(self, batch: Batch) -> Losses:
        return self.losses_on(self.features(batch), batch)

    def detect(self, batch: Batch) -> Detections:
        return self.detect_on(self.features(batch), batch)

    def losses_on(self, maps: Maps, batch: Batch) -> Losses:
        """`losses`, given the maps: a subclass with another branch extends this."""
        proposals, losses = self.rpn(maps, batch)
        return self.region_losses(maps, self.roi_heads.sample(proposals, batch.objects), batch) | losses

    def region_losses(self, maps: Maps, samples: Samples, batch: Batch) -> Losses:
        """The losses of the second stage."""
        return self.roi_heads.losses(maps, samples, batch.objects)

    def detect_on(self, maps: Maps, batch: Batch) -> Detections:
        """`detect`, given the maps."""
        return self.roi_heads.detect(maps, self.rpn(maps, batch)[0], batch)


SMALL_RPN = {
    "rpn_pre_nms_top_n_train": 64, "rpn_post_nms_top_n_train": 48, "rpn_pre_nms_top_n_test": 64,
    "rpn_post_nms_top_n_test": 32, "rpn_batch_size_per_image": 64,
}  # fmt: skip
SMALL_FPN = SMALL | SMALL_RPN | {
    "fpn_channels": 32, "anchor_scales": (3,), "pooled_size": 5, "canonical_scale": 64, "aligned": True,
    "representation_size": 128, "box_batch_size_per_image": 24, "box_positive_fraction": 0.5,
    "box_detections_per_img": 20,
}  # fmt: skip

register("detection", FasterRCNN, {
    "fasterrcnn_resnet50_fpn": {},
    "fasterrcnn_vgg16": {
        "backbone": "vgg16", "fpn_levels": 0, "representation_size": 4096, "min_size": 600, "max_size": 1000,
    },
    "fasterrcnn_fpn_mini": SMALL_FPN,
    "fasterrcnn_mini": SMALL_FPN | {"fpn_levels": 0, "anchor_scales": (1.25, 2), "pooled_size": 3},
})  # fmt: skip
