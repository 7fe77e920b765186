"""Moving an image's boxes, masks and label maps with it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor, dtypes

from ..labels import classes_in, ignored_label

_MAPS = ("masks", "semantic", "panoptic")
# Fields that describe the image, even if they happen to be as long as its list of objects.
_OF_THE_IMAGE = ("image_id", "size", "orig_size", "semantic", "panoptic", "proposals")
_LEAST_SIDE = 1  # pixels, of a box that was cut


def values_of(field: Any) -> np.ndarray:
    """A tensor, an array, a list or a PIL image as an array."""
    return field._untracked_values("a transform") if isinstance(field, Tensor) else np.asarray(field)


def _like(field: Any, values: np.ndarray) -> Any:
    return ad.tensor(values) if isinstance(field, Tensor) else values


def _boxes_like(field: Any, boxes: np.ndarray) -> Any:
    dtype = values_of(field).dtype
    return _like(field, boxes.astype(dtype if dtype in dtypes.FLOATING else np.float32))


def corners_of(target: Any) -> np.ndarray:
    """The four corners (x, y) of each of a target's boxes, and then of its proposals, as (4 N, 2)."""
    fields = target if isinstance(target, Mapping) else {}
    return np.concatenate([_corners(key, fields.get(key, [])) for key in ("boxes", "proposals")])


def _corners(key: str, field: Any) -> np.ndarray:
    boxes = values_of(field).astype(np.float64)
    if boxes.size and boxes.shape[1:] != (4,):
        raise ValueError(f'"{key}" must be (N, 4), got shape {boxes.shape}')
    boxes = boxes.reshape(-1, 4)
    if (malformed := ~np.isfinite(boxes).all(1) | (boxes[:, 2:] < boxes[:, :2]).any(1)).any():
        raise ValueError(f"box {malformed.argmax()}, {boxes[malformed][0]}, is not (left, top, right, bottom)")
    return boxes[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(-1, 2)


@dataclasses.dataclass
class Motion:
    """What a transform did to an image of `size`."""

    size: tuple[int, int]
    # For each new pixel, the number of the old one that it shows, from 1; 0 for none.
    sources: np.ndarray
    # Where the points of `corners_of` went.
    corners: np.ndarray
    # The label of new pixels in maps of classes.
    ignore_index: int | None

    def of_target(self, target: Any) -> Any:
        """A label map (..., H, W), or a dict with any of "boxes", "proposals", "masks", "semantic", "panoptic"."""
        if not isinstance(target, Mapping):
            return self._of_map("the label map", target, of_classes=True) if values_of(target).ndim else target
        if "keypoints" in target or not target.keys() & {"boxes", *_MAPS}:
            raise ValueError(f"transforms move the boxes and the {list(_MAPS)} of a target, not {list(target)}")
        moved = dict(target) | {
            key: self._of_map(key, target[key], of_classes=key == "semantic") for key in _MAPS if key in target
        }
        if "proposals" in target:
            boxes, _, kept = self._of_boxes(slice(len(target.get("boxes", ())), None))
            moved["proposals"] = _boxes_like(target["proposals"], boxes[kept])
        return self._with_boxes(moved, target) if "boxes" in target else moved

    def _of_boxes(self, rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The boxes around the moved corners, clipped; which of them are whole; and which are whole or large enough."""
        corners = self.corners.reshape(-1, 4, 2)[rows]
        around = np.hstack([corners.min(1), corners.max(1)])
        boxes = around.clip(0, self.sources.shape[::-1] * 2)
        whole = np.isclose(boxes, around).all(1)
        return boxes, whole, whole | (boxes[:, 2:] - boxes[:, :2] >= _LEAST_SIDE).all(1)

    def _of_map(self, name: str, field: Any, of_classes: bool) -> Any:
        maps = values_of(field)
        if maps.shape[-2:] != self.size:
            raise ValueError(f"{name} must end in the image's size {self.size}, got shape {maps.shape}")
        pixels = maps.reshape(*maps.shape[:-2], self.size[0] * self.size[1]).take(self.sources - 1, -1)
        if (new := self.sources == 0).any():
            fill = self._ignored(maps) if of_classes and maps.dtype in dtypes.INTEGER else 0
            pixels[..., new] = fill
        return _like(field, pixels)

    def _ignored(self, labels: np.ndarray) -> int:
        label = ignored_label("a transform that pads", self.ignore_index, classes_in(labels))
        if not np.iinfo(labels.dtype).min <= label <= np.iinfo(labels.dtype).max:
            raise ValueError(f"a transform pads with the label {label}, which {labels.dtype} cannot hold; give int64")
        return label

    def _with_boxes(self, moved: dict, original: Mapping) -> dict:
        """Add the moved boxes, and drop the objects that have left the image."""
        before = values_of(original["boxes"]).reshape(-1, 4)
        for key in {"labels", "masks", "area", "iscrowd"} & moved.keys():
            if len(moved[key]) != len(before):
                raise ValueError(f'a target has {len(before)} boxes, but {len(moved[key])} "{key}"')
        boxes, whole, kept = self._of_boxes(slice(len(before)))
        moved["boxes"], sides = _boxes_like(original["boxes"], boxes), boxes[:, 2:] - boxes[:, :2]
        if "masks" in moved:
            masks = values_of(moved["masks"])
            areas = np.count_nonzero(masks, tuple(range(1, masks.ndim)))
            kept &= whole | (areas > 0)
        elif "area" in moved:  # an object keeps its share of its box
            areas = values_of(moved["area"]) * sides.prod(1) / (before[:, 2:] - before[:, :2]).prod(1).clip(1e-9)
        if "area" in moved:
            moved["area"] = _like(moved["area"], areas.astype(np.float32))
        return {key: field if key in _OF_THE_IMAGE else _selected(field, kept) for key, field in moved.items()}


def _selected(field: Any, kept: np.ndarray) -> Any:
    """The `kept` entries of a field that has one for each object."""
    if isinstance(field, list | tuple) and len(field) == len(kept):
        return [entry for entry, keep in zip(field, kept, strict=True) if keep]
    return field[kept] if getattr(field, "shape", ())[:1] == kept.shape and not kept.all() else field
