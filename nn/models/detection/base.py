"""What all detectors share: the way from users' images and targets to one batch, and from its results back."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor
from autodiff.core import as_operand
from autodiff.ops.declare import in_fallback

from ... import ops
from ...module import Module
from ..segmentation.base import padded_to, resized_to
from .targets import Objects, Proposals, checked_objects, padded

__all__ = ["Detector"]

Losses = dict[str, Tensor]
# A list of (C, H, W) or one (N, C, H, W); and a dict for each image.
Images = Tensor | np.ndarray | Sequence[Tensor | np.ndarray]
Targets = Sequence[Mapping[str, Any]]
Detections = list[dict[str, Tensor]]
# Noise or normalisation may take pixels outside [0, 1], but this far out they are on the scale of 0 to 255.
_OVERSHOOT = 32


@dataclasses.dataclass
class Batch:
    """The network's input (N, C, H, W). Image i was `original_sizes[i]`, and fills the top left `sizes[i]`."""

    images: Tensor
    sizes: list[tuple[int, int]]
    original_sizes: list[tuple[int, int]]
    # These two are set in training only. `targets` are as given, for keys that only some models read.
    objects: Objects = dataclasses.field(init=False)
    targets: Targets = dataclasses.field(init=False)
    # Set by a `ProposalDetector`.
    proposals: Proposals = dataclasses.field(init=False)

    def _corners(self, sizes: Sequence[tuple[int, int]]) -> Tensor:
        return self.images.new_tensor([[size[::-1] * 2] for size in sizes])

    def scales(self) -> Tensor:
        """(N, 1, 4) factors that take boxes from the original images to the input."""
        return self._corners(self.sizes) / self._corners(self.original_sizes)

    def clip(self, boxes: Tensor) -> Tensor:
        """Boxes (N, M, 4), each cut to its image."""
        return boxes.clamp(min=0).clamp(max=self._corners(self.sizes))

    def to_input(self, image: int, maps: Tensor, fill: int = 0) -> Tensor:
        """Labels or masks (..., h, w) of an original image as (..., H, W): its nearest pixels, and `fill` around."""
        for axis, before, after in zip((-2, -1), self.original_sizes[image], self.sizes[image], strict=True):
            if before != after:
                maps = maps.index_select(axis, (2 * ad.arange(after, device=maps.device) + 1) * before // (2 * after))
        return padded_to(maps, self.images.shape[2:], fill)

    def to_original(self, image: int, maps: Tensor) -> Tensor:
        """Scores (D, C, h, w) that span the whole input at any resolution, as (D, C, *original size)."""
        height, width = self.sizes[image]
        return resized_to(resized_to(maps, self.images.shape[2:])[..., :height, :width], self.original_sizes[image])


class Detector(Module):
    """From images in [0, 1], a list of (C, H, W) or one (N, C, H, W), to a dict of losses or a dict for each image.

    Images are normalised, a grey one into every channel; scaled so that the shorter side is `min_size` unless the
    longer would exceed `max_size`, or to `fixed_size` (height, width), or if both are None not at all; and padded to a
    multiple of `size_divisible`. Of several `min_size`, training draws one for each image; evaluation takes the last.

    A subclass defines `losses` and `detect`.
    """

    # Whether targets must have "masks".
    needs_masks = False
    # Whether "box_masks" are pasted with torchvision's rounding.
    whole_pixel_masks = False

    def __init__(
        self,
        num_classes: int,
        min_size: int | Sequence[int] | None = 800,
        max_size: int = 1333,
        image_mean: Sequence[float] = (0.485, 0.456, 0.406),
        image_std: Sequence[float] = (0.229, 0.224, 0.225),
        size_divisible: int = 32,
        fixed_size: tuple[int, int] | None = None,
    ) -> None:
        name = type(self).__name__
        self.min_size = () if min_size is None else tuple(min_size) if isinstance(min_size, Sequence) else (min_size,)
        if num_classes < 2:
            raise ValueError(f"{name}: num_classes counts the background, so it is at least 2; got {num_classes}")
        if min(*self.min_size, max_size, size_divisible, *(fixed_size or ())) < 1:
            raise ValueError(f"{name}: sizes must be positive, got {min_size, max_size, size_divisible, fixed_size}")
        if len(image_mean) != len(image_std) or not min(image_std) > 0:
            raise ValueError(f"{name}: expected a mean and a positive std per channel, got {image_mean}, {image_std}")
        self.num_classes, self.image_mean, self.image_std = num_classes, tuple(image_mean), tuple(image_std)
        self.max_size, self.size_divisible, self.fixed_size = max_size, size_divisible, fixed_size

    def losses(self, batch: Batch) -> Losses:
        """Scalars, whose sum training minimises."""
        raise NotImplementedError

    def detect(self, batch: Batch) -> Detections:
        """For each image "boxes" (D, 4) in the input's pixels, "labels" (D,) and "scores" (D,), best first.

        Probabilities become the result's "masks" if they are given as "box_masks" (D, h, w), each over its box, or as
        "masks" (D, h, w), over the whole input at any resolution. Other keys stay as they are.
        """
        raise NotImplementedError

    def forward(self, images: Images, targets: Targets | None = None) -> Any:
        return self.run(self.prepare(images, targets))

    def run(self, batch: Batch) -> Any:
        """The losses in training, and otherwise the detections."""
        return self.losses(batch) if self.training else self.restore(self.detect(batch), batch)

    def _checked_images(self, images: Images) -> list[Tensor]:
        """The images in stacks (n, C, H, W): one, if they have one size."""
        name, channels, listed = type(self).__name__, len(self.image_mean), isinstance(images, list | tuple)
        stacks = [as_operand(image)[None] for image in images] if listed else [as_operand(images)]
        if not stacks:
            raise ValueError(f"{name}: got no images")
        for number, stack in enumerate(stacks):
            has_pixels = stack.ndim == 4 and stack.shape[1] in (1, channels) and stack.numel() > 0
            if not has_pixels or not stack.is_floating_point():
                raise ValueError(
                    f"{name}: expected floats in [0, 1], as a list of ({channels}, H, W) or one (N, {channels}, H, W); "
                    f"images{[number] if listed else ''} is {stack.dtype} of shape {stack.shape[listed:]}"
                )
        stacks = [*map(in_fallback, stacks)]
        if len(stacks) > 1 and len({stack.shape for stack in stacks}) == 1:
            stacks = [ad.cat(stacks)]
        peaks = [peak for stack in stacks for peak in stack.detach().abs().amax((1, 2, 3)).tolist()]
        for number, peak in enumerate(peaks):
            if not peak <= _OVERSHOOT * max(1, *self.image_mean, *self.image_std):
                raise ValueError(
                    f"{name}: images[{number}] holds {'NaN' if math.isnan(peak) else peak}; expected floats in [0, 1]"
                )
        return stacks

    def _scaled_size(self, size: tuple[int, int]) -> tuple[int, int]:
        if self.fixed_size or not self.min_size:
            height, width = self.fixed_size or size
            return height, width
        choice = int(ad.randint(len(self.min_size), ())) if self.training and len(self.min_size) > 1 else -1
        scale = min(self.min_size[choice] / min(size), self.max_size / max(size))
        return max(1, math.floor(size[0] * scale)), max(1, math.floor(size[1] * scale))

    def prepare(self, images: Images, targets: Targets | None = None) -> Batch:
        """Check the images and, in training, the targets, and join them."""
        stacks = self._checked_images(images)
        originals = [(stack.shape[2], stack.shape[3]) for stack in stacks for _ in range(len(stack))]
        if self.training:
            objects, masks = checked_objects(targets, originals, stacks[0], self.num_classes, self.needs_masks)

        sizes = [self._scaled_size(size) for size in originals]
        multiple = self.size_divisible
        height, width = (math.ceil(max(side) / multiple) * multiple for side in zip(*sizes, strict=True))
        mean, std = (stacks[0].new_tensor(values)[:, None, None] for values in (self.image_mean, self.image_std))
        parts = stacks[0].split(1) if len(stacks) == 1 and len(set(sizes)) > 1 else stacks
        scaled = [resized_to((part - mean) / std, size) for part, size in zip(parts, sizes, strict=False)]
        framed = [padded_to(x, (height, width)) for x in scaled]
        batch = Batch(ad.cat(framed) if len(framed) > 1 else framed[0], sizes, originals)

        if self.training:
            if sizes != originals:
                boxes = ad.where(objects.valid[..., None], objects.boxes * batch.scales(), objects.boxes)
                objects = objects._replace(boxes=boxes)
            if masks:
                planes = ad.cat([batch.to_input(i, own) for i, own in enumerate(masks)]).to(batch.images.device)
                counts = [len(own) for own in masks]
                objects = objects._replace(masks=padded(planes, counts, planes.new_zeros(height, width))[0])
            batch.objects, batch.targets = objects, targets or ()
        return batch

    def restore(self, detections: Detections, batch: Batch) -> Detections:
        """What `detect` found, in the pixels of the original images, with "masks" as (D, 1, H, W)."""
        rows = zip(detections, batch.scales(), batch.original_sizes, strict=True)
        for image, (found, scale, size) in enumerate(rows):
            found["boxes"] = ops.clip_boxes_to_image(found["boxes"] / scale, size)
            if "box_masks" in found:
                masks = ops.paste_masks(found.pop("box_masks"), found["boxes"], size, self.whole_pixel_masks)
                found["masks"] = masks[:, None].clamp(0, 1)
            elif "masks" in found:
                found["masks"] = batch.to_original(image, found["masks"][:, None]).clamp(0, 1)
        return detections
