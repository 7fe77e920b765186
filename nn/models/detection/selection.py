"""From scores for every candidate box and class to a few detections for each image."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import autodiff as ad
from autodiff import Tensor

from ... import ops
from ...ops.boxes import box_sizes
from .base import Batch, Detections


def rows_at(values: Tensor, indices: Tensor) -> Tensor:
    """(N, K, ...) entries of `values` (N, M, ...) at `indices` (N, K)."""
    return values[ad.arange(len(values), device=values.device)[:, None], indices]


def best_of_each_level(scores: Tensor, counts: Sequence[int], most: int) -> Tensor:
    """(N, K) indices of the `most` highest `scores` (N, M) in each run of `counts` columns, run after run."""
    starts, runs = itertools.accumulate(counts, initial=0), scores.detach().split(list(counts), 1)
    return ad.cat([run.topk(min(most, run.shape[1])).indices + at for run, at in zip(runs, starts, strict=False)], 1)


@dataclass
class Selection:
    """Keeps the best (box, class) pairs above `score_thresh` that survive suppression within their class.

    Only the best `topk_candidates` of each level, or if `topk_per_class` of each class, take part; and no box with a
    side under `min_side` pixels.
    """

    score_thresh: float = 0.05
    nms_thresh: float = 0.5
    detections_per_img: int = 100
    topk_candidates: int | None = None
    min_side: float = 0.01
    topk_per_class: bool = False

    def _candidates(self, scores: Tensor, level_sizes: Sequence[int] | None) -> Tensor:
        """(N, K) indices into `scores` (N, M, C), with its last two axes joined."""
        _, count, classes = scores.shape
        most = self.topk_candidates or count * classes
        if self.topk_per_class:
            rows = scores.detach().topk(min(most, count), 1).indices
            return (rows * classes + ad.arange(classes, device=scores.device)).flatten(1)
        return best_of_each_level(scores.flatten(1), [size * classes for size in level_sizes or [count]], most)

    def __call__(
        self, batch: Batch, boxes: Tensor, scores: Tensor, level_sizes: Sequence[int] | None = None, **extras: Tensor
    ) -> Detections:
        """Choose among `boxes` (N, M, 4), or (N, M, C, 4) for each class, by `scores` (N, M, C) for labels 1 to C.

        `level_sizes` add up to M. The chosen rows of each of `extras` (N, M, ...) join the result.
        """
        pairs, classes = self._candidates(scores, level_sizes), scores.shape[2]
        scores, rows, labels = scores.flatten(1).gather(1, pairs), pairs // classes, pairs % classes + 1
        boxes = batch.clip(rows_at(boxes, rows) if boxes.ndim == 3 else rows_at(boxes.flatten(1, 2), pairs))
        valid = (scores > self.score_thresh) & (box_sizes(boxes) >= self.min_side).all(-1)
        chosen, kept = ops.padded_nms(boxes, scores, labels, valid, self.nms_thresh, self.detections_per_img)
        found = {name: rows_at(x, chosen) for name, x in (("boxes", boxes), ("labels", labels), ("scores", scores))}
        found |= {name: rows_at(x, rows.gather(1, chosen)) for name, x in extras.items()}
        return [{name: x[i, :n] for name, x in found.items()} for i, n in enumerate(kept.sum(1).tolist())]
