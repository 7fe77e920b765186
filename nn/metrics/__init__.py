"""Scores of a whole data set, which are not means over its batches: COCO's average precision, mean IoU and PQ."""

from .base import Metric
from .precision import MeanAveragePrecision
from .segments import MeanIoU, PanopticQuality

__all__ = ["MeanAveragePrecision", "MeanIoU", "Metric", "PanopticQuality"]


def metrics_by_score() -> dict[str, Metric]:
    """A new metric under the name of each score. Scores that are found together share one."""
    metrics = MeanAveragePrecision(), MeanAveragePrecision("segm"), MeanIoU(), PanopticQuality()
    return {score: metric for metric in metrics for score in metric.scores}
