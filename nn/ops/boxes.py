"""Boxes: formats, sizes, coding, and the ways to and from masks. A box is (x1, y1, x2, y2) along the last axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import autodiff as ad
from autodiff.core import Operand, Tensor, as_operand
from autodiff.ops.casting import in_float32
from autodiff.ops.shape.padding import pad

__all__ = [
    "BoxCoder", "box_area", "box_convert", "clip_boxes_to_image", "masks_to_boxes", "paste_masks", "remove_small_boxes",
]  # fmt: skip

_FORMATS = ("xyxy", "xywh", "cxcywh")


def as_boxes(boxes: Operand, name: str) -> Tensor:
    """A tensor of shape (..., 4), or an error that names the op. Narrow dtypes widen, since areas overflow them."""
    boxes = as_operand(boxes)
    if boxes.shape[-1:] != (4,):
        raise ValueError(f"{name}: expected boxes of shape (..., 4), got {boxes.shape}")
    if boxes.dtype.itemsize < 4:
        return boxes.float() if boxes.is_floating_point() else boxes.long()
    return boxes


def box_sizes(boxes: Tensor) -> Tensor:
    """(..., 2) widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def box_centres(boxes: Tensor) -> Tensor:
    """(..., 2) centres, as (x, y)."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def boxes_around(centres: Tensor, sizes: Tensor) -> Tensor:
    """(..., 4) boxes from (..., 2) centres and sizes."""
    half = sizes / 2
    return ad.cat([centres - half, centres + half], -1)


def box_convert(boxes: Tensor, in_fmt: str, out_fmt: str) -> Tensor:
    """Convert (..., 4) between "xyxy" (corners), "xywh" (top left corner and size) and "cxcywh" (centre and size)."""
    boxes = as_boxes(boxes, "box_convert")
    if in_fmt not in _FORMATS or out_fmt not in _FORMATS:
        raise ValueError(f"box_convert: the formats are {_FORMATS}, got {in_fmt!r} and {out_fmt!r}")
    if in_fmt == out_fmt:
        return boxes.clone()
    if in_fmt != "xyxy":
        point, size = boxes[..., :2], boxes[..., 2:]
        boxes = boxes_around(point, size) if in_fmt == "cxcywh" else ad.cat([point, point + size], -1)
    if out_fmt == "xyxy":
        return boxes
    return ad.cat([box_centres(boxes) if out_fmt == "cxcywh" else boxes[..., :2], box_sizes(boxes)], -1)


def box_area(boxes: Tensor) -> Tensor:
    """(...) areas of boxes (..., 4)."""
    left, top, right, bottom = as_boxes(boxes, "box_area").unbind(-1)
    return (right - left) * (bottom - top)


def clip_boxes_to_image(boxes: Tensor, size: Sequence[int]) -> Tensor:
    """Boxes (..., 4) cut to an image of `size` (height, width)."""
    boxes, (height, width) = as_boxes(boxes, "clip_boxes_to_image"), size
    return boxes.clamp(min=0).clamp(max=boxes.new_tensor([width, height, width, height]))


def remove_small_boxes(boxes: Tensor, min_size: float) -> Tensor:
    """The indices of the boxes (M, 4) whose sides are both at least `min_size`."""
    return (box_sizes(as_boxes(boxes, "remove_small_boxes")) >= min_size).all(-1).nonzero()[:, 0]


def masks_to_boxes(masks: Tensor) -> Tensor:
    """(..., 4) first and last columns and rows in which masks (..., H, W) are not zero; zeros for an empty mask.

    As in torchvision, the last ones are included: add 1 to x2 and y2 for the box that encloses those pixels.
    """
    masks = as_operand(masks)
    if masks.ndim < 2 or 0 in masks.shape[-2:]:
        raise ValueError(f"masks_to_boxes: expected masks of shape (..., H, W), got {masks.shape}")
    filled = masks != 0
    lines = filled.any(-2), filled.any(-1)
    firsts = [line.long().argmax(-1) for line in lines]
    lasts = [(line * ad.arange(line.shape[-1], device=masks.device)).amax(-1) for line in lines]
    return ad.stack([*firsts, *lasts], -1).float()


def _stretching(first: Tensor, last: Tensor, cells: int, pixels: int) -> Tensor:
    """(D, pixels, cells) matrices that resize a line bilinearly to span pixels `first` to `last`, both (D,)."""
    first, last = first[:, None, None], last[:, None, None]
    places, centres = (ad.arange(count, dtype=first.dtype, device=first.device) for count in (pixels, cells))
    places = places[:, None]
    sources = ((places - first + 0.5) * (cells / (last - first + 1)) - 0.5).clamp(0, cells - 1)
    return ad.where((places >= first) & (places <= last), (1 - (sources - centres).abs()).relu(), 0)


@in_float32
def paste_masks(masks: Tensor, boxes: Tensor, size: Sequence[int], whole_pixels: bool = False) -> Tensor:
    """(D, *size) images that are zero but for masks (D, h, w), each stretched over its box (D, 4).

    `whole_pixels` rounds the boxes as torchvision does, which widens each mask by about a pixel.
    """
    masks, boxes = as_operand(masks), as_boxes(boxes, "paste_masks").detach()
    if masks.ndim != 3 or boxes.shape != (len(masks), 4):
        raise ValueError(f"paste_masks: expected masks (D, h, w) and boxes (D, 4), got {masks.shape} and {boxes.shape}")
    # A frame of zeros lets a mask fade out at the edge of its box.
    framed, (height, width) = pad(masks, (1, 1, 1, 1)), masks.shape[1:]
    growth = masks.new_tensor([1 + 2 / width, 1 + 2 / height])
    spans = boxes_around(box_centres(boxes), box_sizes(boxes) * growth).to(masks.dtype)
    left, top, right, bottom = (spans.trunc() if whole_pixels else spans - spans.new_tensor([0, 0, 1, 1])).unbind(1)
    return _stretching(top, bottom, height + 2, size[0]) @ framed @ _stretching(left, right, width + 2, size[1]).mT


@dataclass(frozen=True)
class BoxCoder:
    """Codes a box against a reference as `weights` times (Δx / w, Δy / h, ln w′ / w, ln h′ / h). Shapes broadcast."""

    weights: tuple[float, float, float, float] = (1.0, 1.0, 1.0, 1.0)
    # A decoded box is at most exp of this times as wide or as high as its reference.
    bbox_xform_clip: float = math.log(1000 / 16)

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        """(..., 4) codes that turn `references` (..., 4) into `boxes` (..., 4)."""
        boxes, references = as_boxes(boxes, "BoxCoder.encode"), as_boxes(references, "BoxCoder.encode")
        sizes = box_sizes(references)
        codes = ad.cat([(box_centres(boxes) - box_centres(references)) / sizes, (box_sizes(boxes) / sizes).log()], -1)
        return codes * codes.new_tensor(self.weights)

    def decode(self, codes: Tensor, references: Tensor) -> Tensor:
        """(..., 4) boxes that `codes` (..., 4) make of `references` (..., 4)."""
        codes, references = as_boxes(codes, "BoxCoder.decode"), as_boxes(references, "BoxCoder.decode")
        codes, sizes = codes / codes.new_tensor(self.weights), box_sizes(references)
        growth = codes[..., 2:].clamp(max=self.bbox_xform_clip).exp()
        return boxes_around(box_centres(references) + codes[..., :2] * sizes, growth * sizes)
