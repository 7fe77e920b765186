"""COCO's average precision of boxes and of instance masks, computed by pycocotools."""

import contextlib
import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.counts import require_count

from ..data.coco_api import encode_masks, pycocotools
from .base import Metric, mean_or_nan

# Each score's place in COCO's tables: its IoU thresholds (0.5, 0.55, ..., 0.95), and its range of areas.
_ALL = slice(None)
_PLACES = {
    "map": (_ALL, 0), "ap50": (0, 0), "ap75": (5, 0),
    "map_small": (_ALL, 1), "map_medium": (_ALL, 2), "map_large": (_ALL, 3),
}  # fmt: skip
_COCO_THRESHOLDS = 1, 10, 100


class MeanAveragePrecision(Metric):
    """Of boxes ("bbox"), or of masks ("segm"), whose scores start with "mask_". Needs the `detection` extra.

    For each image, an output has "labels" (N,), "scores" (N,), and "boxes" (N, 4) as corners or "masks" (N, H, W) or
    (N, 1, H, W), set where above 0.5. A target has no "scores", and may have "iscrowd" and "area".

    Of the three `max_detection_thresholds`, the largest is how many detections count for each image and class: 100 by
    default, as in COCO. The other two serve recalls in torchmetrics, and change none of these scores.
    """

    def __init__(self, iou_type: str = "bbox", *, max_detection_thresholds: Sequence[int] | None = None) -> None:
        if iou_type not in ("bbox", "segm"):
            raise ValueError(f'MeanAveragePrecision: iou_type must be "bbox" or "segm", got {iou_type!r}')
        thresholds = _COCO_THRESHOLDS if max_detection_thresholds is None else max_detection_thresholds
        if np.shape(thresholds) != (3,):
            raise ValueError(f"MeanAveragePrecision: max_detection_thresholds must be 3 numbers, got {thresholds!r}")
        self.max_detection_thresholds = sorted(
            require_count("MeanAveragePrecision", "each of max_detection_thresholds", most) for most in thresholds
        )
        self.iou_type = iou_type
        self.scores = tuple(name if iou_type == "bbox" else f"mask_{name}" for name in _PLACES)
        self.reset()

    def reset(self) -> None:
        # For each image: the number of its batch and its place there, what was found, and what is true.
        self._images: list[list] = []
        self._batches = 0

    def update(self, outputs: Any, targets: Any) -> None:
        pycocotools("cocoeval")  # if it is missing, say so at the first batch
        images = []
        for place, (output, target) in enumerate(self._pairs(outputs, targets)):
            found = self._annotations(output, {"score": "scores"})
            true = self._annotations(target, {key: key for key in ("iscrowd", "area") if key in target})
            if self.iou_type == "segm":
                sizes = {tuple(annotation["segmentation"]["size"]) for annotation in found + true}
                if len(sizes) > 1:
                    raise ValueError(f"MeanAveragePrecision: the masks of one image have the sizes {sorted(sizes)}")
            true = [annotation for annotation in true if annotation["category_id"] not in self.ignored_by_loss]
            images.append([self._batches, place, found, true])
        self._images += images
        self._batches += 1

    def state(self) -> str:
        return json.dumps(self._images, default=bytes.decode)  # the codes of masks are ASCII

    def merge(self, state: str) -> None:
        # Back in the order that the ranks took their turns in, which decides between detections of equal score.
        self._images = sorted(self._images + json.loads(state), key=lambda image: image[:2])

    def _annotations(self, item: Any, extras: dict[str, str]) -> list[dict]:
        """One image's objects as COCO has them. `extras` maps more of COCO's keys to the item's."""
        columns = self._boxes(item) if self.iou_type == "bbox" else self._masks(item)
        count = len(columns["area"])
        for name, key in ({"category_id": "labels"} | extras).items():
            values = self._field(item, key)
            if values.shape != (count,) or np.isnan(values).any():
                raise ValueError(f'MeanAveragePrecision: "{key}" must be {count} numbers, one an object, got {values}')
            columns[name] = values.tolist()
        return [{"iscrowd": 0, **dict(zip(columns, row, strict=True))} for row in zip(*columns.values(), strict=True)]

    def _boxes(self, item: Any) -> dict[str, list]:
        boxes = self._field(item, "boxes").astype(np.float64)
        if boxes.size and boxes.shape[1:] != (4,):
            raise ValueError(f'MeanAveragePrecision: "boxes" must be (N, 4), got shape {boxes.shape}')
        boxes = boxes.reshape(-1, 4)
        malformed = ~np.isfinite(boxes).all(1) | (boxes[:, 2:] < boxes[:, :2]).any(1)
        if malformed.any():
            raise ValueError(f"MeanAveragePrecision: the box {boxes[malformed][0]} is not (left, top, right, bottom)")
        boxes[:, 2:] -= boxes[:, :2]
        return {"bbox": boxes.tolist(), "area": boxes[:, 2:].prod(1).tolist()}

    def _masks(self, item: Any) -> dict[str, list]:
        masks = self._field(item, "masks")
        masks = masks[:, 0] if masks.ndim == 4 and masks.shape[1] == 1 else masks
        if not masks.size:
            return {"area": []}
        if masks.ndim != 3:
            raise ValueError(f'MeanAveragePrecision: "masks" must be (N, H, W) or (N, 1, H, W), got {masks.shape}')
        masks = masks > 0.5
        return {"segmentation": encode_masks(masks), "area": masks.sum((1, 2)).tolist()}

    def compute(self) -> dict[str, float]:
        found, true = ([image[column] for image in self._images] for column in (2, 3))
        if not any(true):
            return dict.fromkeys(self.scores, float("nan"))
        with contextlib.redirect_stdout(io.StringIO()):
            scorer = pycocotools("cocoeval").COCOeval(_indexed(true), _indexed(found), self.iou_type)
            scorer.params.maxDets = self.max_detection_thresholds[-1:]
            scorer.evaluate()
            scorer.accumulate()
        precision = scorer.eval["precision"]  # (threshold, recall, class, area, 1), and -1 where there is no object
        tables = [precision[thresholds, :, :, area] for thresholds, area in _PLACES.values()]
        return {name: mean_or_nan(table[table >= 0]) for name, table in zip(self.scores, tables, strict=True)}


def _indexed(images: list[list[dict]]) -> Any:
    """A COCO data set of the annotations of each image."""
    flat = [annotation | {"image_id": image} for image, annotations in enumerate(images) for annotation in annotations]
    dataset = pycocotools("coco").COCO()
    dataset.dataset = {
        # Their sizes serve only to draw polygons.
        "images": [{"id": image, "height": 0, "width": 0} for image in range(len(images))],
        "categories": [{"id": label} for label in {annotation["category_id"] for annotation in flat}],
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(flat, 1)],  # 0 means no match
    }
    dataset.createIndex()
    return dataset
