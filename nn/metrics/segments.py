"""Scores of maps that label every pixel: mean IoU and panoptic quality."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from autodiff import dtypes

from ..data.labels import DEFAULT_IGNORE_INDEX, IGNORED, classes_in, ignored_label, label_maps
from .base import Metric, as_array, mean_or_nan

# A panoptic map's class for pixels without one, and its instance number for a crowd.
VOID, CROWD = 0, -1
# Stands for a predicted label that is ignored, and so is a miss but no class to average over.
_NO_CLASS = DEFAULT_IGNORE_INDEX


def _tally(owner: Metric, *maps: np.ndarray) -> dict[tuple, int]:
    """How many pixels have each combination of values in these maps, which are of one shape."""
    codes, levels = np.zeros(maps[0].size, np.int64), []
    for labels in maps:
        if labels.shape != maps[0].shape or labels.dtype not in dtypes.EXACT:
            found = " and ".join(f"{labels.dtype} {labels.shape}" for labels in maps)
            raise ValueError(f"{type(owner).__name__}: needs maps of whole numbers and of one shape, got {found}")
        values, ranks = np.unique(labels.ravel(), return_inverse=True)
        codes = codes * len(values) + ranks
        levels.append(values.astype(np.int64))
    if not codes.size:
        return {}
    codes, counts = np.unique(codes, return_counts=True)
    places = np.unravel_index(codes, [len(values) for values in levels])
    combinations = zip(*(values[place].tolist() for values, place in zip(levels, places, strict=True)), strict=True)
    return dict(zip(combinations, counts.tolist(), strict=True))


class MeanIoU(Metric):
    """Intersection over union of each class over all pixels, averaged over the classes that are true or predicted.

    Outputs are scores (N, C, ...), labels (N, ...), or a dict with either as "out"; targets are labels (N, ...). Lists
    serve for images of different sizes, and maps may come in dicts, as "semantic". Pixels with the label
    `ignore_index` count for nothing. That is 255 unless given; with over 255 classes it must be given, or be the loss's
    in `fit` and `evaluate`.
    """

    scores = ("miou", "pixel_accuracy")

    def __init__(self, ignore_index: int | None = None) -> None:
        self.ignore_index = ignore_index
        self.reset()

    def _ignored(self, classes: int) -> frozenset[int]:
        if self.ignore_index is None and classes > IGNORED and self.ignored_by_loss - {DEFAULT_IGNORE_INDEX}:
            return self.ignored_by_loss
        return self.ignored_by_loss | {ignored_label("MeanIoU", self.ignore_index, classes)}

    def reset(self) -> None:
        self._pixels: Counter = Counter()  # by (true class, predicted class or _NO_CLASS)

    def update(self, outputs: Any, targets: Any) -> None:
        pixels: Counter = Counter()
        outputs = outputs["out"] if isinstance(outputs, Mapping) and "out" in outputs else outputs
        for pair in self._pairs(label_maps(outputs), label_maps(targets)):
            found, true = (self._field(x, "semantic") if isinstance(x, Mapping) else as_array(x) for x in pair)
            classes = None
            if found.shape[1:] == true.shape and found.ndim > true.ndim:
                classes, found = len(found), found.argmax(0)
                if classes < 2:
                    raise ValueError("MeanIoU: needs scores of at least 2 classes; for one score, pass `scores > 0`")
            tally = _tally(self, true, found)
            ignored = self._ignored(classes or classes_in([*tally, *pixels]))
            for (label, predicted), count in tally.items():
                if label in ignored:
                    continue
                if not 0 <= label < (classes or np.inf):
                    listed = " or ".join(map(str, sorted(ignored)))
                    raise ValueError(f"MeanIoU: the label {label} is no class, and ignore_index is {listed}")
                pixels[label, _NO_CLASS if predicted in ignored else predicted] += count
        self._pixels.update(pixels)

    def state(self) -> dict:
        return dict(self._pixels)

    def merge(self, state: dict) -> None:
        self._pixels.update(state)

    def per_class(self) -> dict[int, float]:
        """The IoU of each class."""
        unions: Counter = Counter()
        for pair, count in self._pixels.items():
            unions.update(dict.fromkeys(set(pair) - {_NO_CLASS}, count))
        return {label: self._pixels[label, label] / unions[label] for label in sorted(unions)}

    def compute(self) -> dict[str, float]:
        right = sum(count for (true, found), count in self._pixels.items() if true == found)
        return {
            "miou": mean_or_nan(np.array(list(self.per_class().values()))),
            "pixel_accuracy": right / self._pixels.total() if self._pixels else float("nan"),
        }


class PanopticQuality(Metric):
    """PQ, with its factors SQ (the mean IoU of matched segments) and RQ (their F1 score), each a mean over classes.

    For each image, output and target are maps (2, H, W) of class and instance number, or dicts with one as "panoptic".
    A segment is all the pixels that agree in both. Class 0 is void; in a target, instance -1 is a crowd.
    """

    scores = ("pq", "sq", "rq")

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # For each class: the sum of the matches' IoU, the matches, and the segments of either side without one.
        self._sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(3))

    def update(self, outputs: Any, targets: Any) -> None:
        tallies = []
        for pair in self._pairs(outputs, targets):
            found, true = (self._field(x, "panoptic") if isinstance(x, Mapping) else as_array(x) for x in pair)
            if true.ndim != 3 or len(true) != 2 or found.shape != true.shape:
                raise ValueError(f"PanopticQuality: needs two maps (2, H, W), got {found.shape} and {true.shape}")
            classes = np.where(np.isin(true[0], list(self.ignored_by_loss)), VOID, true[0])
            tallies.append(_tally(self, classes, true[1], *found))
        for tally in tallies:
            self._match({(key[:2], key[2:]): count for key, count in tally.items()})

    def state(self) -> dict:
        return dict(self._sums)

    def merge(self, state: dict) -> None:
        for label, sums in state.items():
            self._sums[label] += sums

    def _match(self, overlaps: dict[tuple[tuple, tuple], int]) -> None:
        """Score one image, from the pixels that each true segment shares with each predicted one."""
        true_areas, found_areas, on_void = Counter[tuple](), Counter[tuple](), Counter[tuple]()
        for (true, found), count in overlaps.items():
            if true[0] != VOID and true[1] != CROWD:
                true_areas[true] += count
            if found[0] != VOID:
                found_areas[found] += count
                on_void[found] += count * (true[0] == VOID)
        for (true, found), count in overlaps.items():
            if true[0] == found[0] and true in true_areas and found in found_areas:
                iou = count / (true_areas[true] + found_areas[found] - count - on_void[found])
                if iou > 0.5:  # so neither can match another
                    self._sums[true[0]] += iou, 1, 0
                    del true_areas[true], found_areas[found]
        for label, _ in true_areas:
            self._sums[label][2] += 1
        for found, area in found_areas.items():
            if on_void[found] + overlaps.get(((found[0], CROWD), found), 0) <= area / 2:
                self._sums[found[0]][2] += 1

    def _table(self) -> np.ndarray:
        """Rows PQ, SQ and RQ, with a column for each class."""
        iou, matches, misses = np.reshape(list(self._sums.values()), (-1, 3)).T
        segments = matches + misses / 2
        return np.array([iou / segments, iou / np.maximum(matches, 1), matches / segments])

    def per_class(self) -> dict[int, float]:
        """The PQ of each class."""
        return dict(sorted(zip(self._sums, self._table()[0].tolist(), strict=True)))

    def compute(self) -> dict[str, float]:
        return dict(zip(self.scores, map(mean_or_nan, self._table()), strict=True))
