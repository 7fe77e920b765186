"""Panoptic FPN (Kirillov et al., 2019): Mask R-CNN, and a semantic head on the same pyramid."""

from collections.abc import Sequence
from typing import Any

import autodiff as ad
from autodiff import Tensor, dtypes

from ... import functional as F
from ... import ops
from ...data.labels import ignored_label
from ...layers import Conv2d, Sequential
from ...module import Module
from ..detection.backbones import BackboneLike, Maps
from ..detection.base import Batch, Detections, Losses
from ..detection.heads import MergedLevels, initialised
from ..detection.targets import IGNORED
from ..registry import register
from ..segmentation.base import resized_to
from .mask_rcnn import SMALL_MASKS, MaskRCNN

__all__ = ["PanopticFPN"]


class PanopticFPN(MaskRCNN):
    """Also predicts a "panoptic" map, with `num_stuff` classes of stuff that it learns from the targets' "semantic".

    The semantic head has `semantic_channels`, and one class for all things; its loss weighs `semantic_weight`. The
    options from `score_threshold` to `min_stuff_area` go to `fuse_panoptic`, and the rest to `MaskRCNN`.
    `ignore_index` is as in `Segmenter`, with things and stuff counted together.
    """

    ignore_index: int | None = None

    def __init__(
        self,
        backbone: BackboneLike = "resnet50",
        num_classes: int = 81,
        *,
        num_stuff: int = 53,
        semantic_channels: int = 128,
        semantic_weight: float = 0.5,
        score_threshold: float = 0.5,
        overlap_threshold: float = 0.5,
        min_stuff_area: int = 4096,
        aligned: bool = True,
        **options: Any,
    ) -> None:
        if num_stuff < 1:
            raise ValueError(f"{type(self).__name__}: num_stuff must be at least 1, got {num_stuff}")
        super().__init__(backbone, num_classes, aligned=aligned, **options)
        self.num_stuff, self.semantic_weight = num_stuff, semantic_weight
        self.fusion = score_threshold, overlap_threshold, min_stuff_area
        self.semantic_strides = self.strides[:-1] or self.strides
        widths = [self.backbone.channels[stride] for stride in self.semantic_strides]
        self.semantic_head = self._semantic_head(widths, semantic_channels)

    def _semantic_head(self, widths: Sequence[int], channels: int) -> Module:
        return Sequential(MergedLevels(widths, channels), initialised(Conv2d(channels, 1 + self.num_stuff, 1), 0.01))

    def semantic_labels(self, batch: Batch) -> Tensor:
        """(N, H, W) classes of the input's pixels, checked. Void, `ignore_index` and the padding are `IGNORED`."""
        count, maps = self.num_classes + self.num_stuff, []
        ignored = ignored_label(type(self).__name__, self.ignore_index, count)
        for image, (target, size) in enumerate(zip(batch.targets, batch.original_sizes, strict=True)):
            if "semantic" not in target:
                raise ValueError(f"targets[{image}] must be a dict with 'semantic' too, got {list(target)}")
            labels, where = ad.as_tensor(target["semantic"]), f"targets[{image}]['semantic']"
            if labels.shape != size or labels.dtype not in dtypes.INTEGER:
                raise ValueError(f"{where} must be integers of shape {size}, got {labels.dtype} {labels.shape}")
            labels = labels.long()
            unknown = ((labels < 0) | (labels >= count)) & (labels != ignored)
            if unknown.any():
                raise ValueError(
                    f"{where} holds {labels[unknown][0].item()}, but with num_classes={self.num_classes} and "
                    f"num_stuff={self.num_stuff} the classes run from 0 to {count - 1}"
                )
            maps.append(batch.to_input(image, labels))
        joined = ad.stack(maps).to(batch.images.device)
        return ad.where((joined > 0) & (joined != ignored), joined, IGNORED)

    def semantic_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """From the head's `logits` (N, C, H, W) and `semantic_labels`."""
        return F.cross_entropy(logits, ad.where(labels > 0, (labels - self.num_classes + 1).clamp(min=0), labels))

    def fuse(self, found: dict[str, Tensor], logits: Tensor) -> Tensor:
        """One image's panoptic map, from its instances and the head's `logits` (C, H, W)."""
        every_class = ad.cat([logits[:1].expand(self.num_classes, -1, -1), logits[1:]])
        return ops.fuse_panoptic(found, every_class, self.num_classes, *self.fusion)

    def _semantic_logits(self, maps: Maps) -> Tensor:
        return self.semantic_head([maps[stride] for stride in self.semantic_strides])

    def losses(self, batch: Batch) -> Losses:
        # Before the network runs, which changes batch norm's statistics.
        labels = self.semantic_labels(batch)
        maps = self.features(batch)
        loss = self.semantic_loss(resized_to(self._semantic_logits(maps), labels.shape[1:]), labels)
        return self.losses_on(maps, batch) | {"loss_semantic": loss * self.semantic_weight}

    def detect_on(self, maps: Maps, batch: Batch) -> Detections:
        pairs = zip(super().detect_on(maps, batch), self._semantic_logits(maps), strict=True)
        return [found | {"semantic_logits": logits} for found, logits in pairs]

    def restore(self, detections: Detections, batch: Batch) -> Detections:
        detections = super().restore(detections, batch)
        for image, found in enumerate(detections):
            logits = batch.to_original(image, found.pop("semantic_logits").detach()[None])[0]
            found["panoptic"] = self.fuse({name: values.detach() for name, values in found.items()}, logits)
        return detections


SMALL_PANOPTIC = SMALL_MASKS | {"num_stuff": 4, "semantic_channels": 16, "min_stuff_area": 64}

register("instances", PanopticFPN, {
    "panoptic_fpn_resnet50": {},
    "panoptic_fpn_resnet101": {"backbone": "resnet101"},
    "panoptic_fpn_mini": SMALL_PANOPTIC,
})  # fmt: skip
