"""Mask R-CNN (He et al., 2017): Faster R-CNN with a small mask for each region and class."""

from typing import Any

import autodiff as ad
from autodiff import Tensor

from ...blocks import Maker
from ...layers import Conv2d, ConvTranspose2d
from ...module import Module
from ...ops.regions import Regions
from ..detection.backbones import BackboneLike, Maps
from ..detection.base import Batch, Detections, Losses
from ..detection.faster_rcnn import SMALL_FPN, FasterRCNN, PyramidPool
from ..detection.heads import initialised, tower
from ..detection.roi_heads import Samples
from ..registry import register
from .masks import mask_loss

__all__ = ["MaskRCNN", "MaskRCNNPredictor"]


class MaskRCNNPredictor(Module):
    """From (K, in_channels, h, w) to logits (K, num_classes, 2h, 2w)."""

    def __init__(self, in_channels: int, dim_reduced: int, num_classes: int) -> None:
        self.conv5_mask = initialised(ConvTranspose2d(in_channels, dim_reduced, 2, 2))
        self.mask_fcn_logits = initialised(Conv2d(dim_reduced, num_classes, 1), std=0.001)

    def forward(self, x: Tensor) -> Tensor:
        return self.mask_fcn_logits(self.conv5_mask(x).relu())


class MaskRCNN(FasterRCNN):
    """Regions are pooled to `mask_size`, and pass through `mask_depth` convolutions to masks of twice that size.

    Each image trains the masks of at most `masks_per_image` of its samples. Other options are `FasterRCNN`'s.
    """

    needs_masks = True

    def __init__(
        self,
        backbone: BackboneLike = "resnet50",
        num_classes: int = 91,
        *,
        mask_size: int = 14,
        mask_channels: int = 256,
        mask_depth: int = 4,
        mask_norm: Maker | None = None,
        masks_per_image: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(backbone, num_classes, **options)
        heads: Any = self.roi_heads
        pool, channels = heads.box_roi_pool, self.backbone.channels[self.strides[0]]
        heads.mask_roi_pool = PyramidPool(pool.strides, mask_size, pool.canonical_scale, pool.aligned)
        heads.mask_head = tower(channels, mask_channels, mask_depth, mask_norm)
        heads.mask_predictor = MaskRCNNPredictor(mask_channels if mask_depth else channels, mask_channels, num_classes)
        self.masks_per_image, self.whole_pixel_masks = masks_per_image, not pool.aligned

    def mask_logits(self, maps: Maps, regions: Regions, labels: Tensor) -> Tensor:
        """(K, h, w) logits of each region's mask for its own label (K,), so that classes do not compete."""
        heads: Any = self.roi_heads
        logits = heads.mask_predictor(heads.mask_head(heads.mask_roi_pool(maps, regions)))
        return logits.take_along_dim(labels[:, None, None, None], 1)[:, 0]

    def region_losses(self, maps: Maps, samples: Samples, batch: Batch) -> Losses:
        # Positives come first, in random order.
        regions, images, matches = Samples(*(x[:, : self.masks_per_image] for x in samples)).positives()
        logits = self.mask_logits(maps, regions, batch.objects.labels[images, matches])
        wanted = batch.objects.crop_masks(regions, matches, logits.shape[-1], aligned=not self.whole_pixel_masks)
        return super().region_losses(maps, samples, batch) | {"loss_mask": mask_loss(logits, wanted)}

    def detect_on(self, maps: Maps, batch: Batch) -> Detections:
        detections = super().detect_on(maps, batch)
        boxes = [found["boxes"] for found in detections]
        masks = self.mask_logits(maps, boxes, ad.cat([found["labels"] for found in detections])).sigmoid()
        parts = masks.split([len(own) for own in boxes])
        return [found | {"box_masks": own} for found, own in zip(detections, parts, strict=True)]


SMALL_MASKS = SMALL_FPN | {"mask_size": 8, "mask_channels": 32, "mask_depth": 2, "masks_per_image": 4}

register("instances", MaskRCNN, {"maskrcnn_resnet50_fpn": {}, "maskrcnn_mini": SMALL_MASKS})
