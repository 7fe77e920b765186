"""SSD's way of training (Liu et al., 2016): default boxes, their matching, and the mining of hard negatives."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import autodiff as ad
from autodiff import Tensor

from .. import functional as F
from .anchors import Matcher, grid_anchors

__all__ = ["DefaultBoxGenerator", "SSDMatcher", "hard_negatives", "mined_cross_entropy"]


class DefaultBoxGenerator:
    """Anchors whose sizes are shares of the image's, at most 1 if `clip`.

    Level k has squares of `scales[k]` and of its geometric mean with the next scale, and for each of
    `aspect_ratios[k]` a wide and a tall box. By default the scales run from `min_ratio` to `max_ratio`, and then 1.
    A level's cells lie `steps[k]` pixels apart, or by default evenly over the image.
    """

    def __init__(
        self,
        aspect_ratios: Sequence[Sequence[float]],
        min_ratio: float = 0.15,
        max_ratio: float = 0.9,
        scales: Sequence[float] | None = None,
        steps: Sequence[float] | None = None,
        clip: bool = True,
    ) -> None:
        levels = len(aspect_ratios)
        if scales is None:
            scales = [*np.linspace(min_ratio, max_ratio, levels).tolist(), 1.0 if levels > 1 else max_ratio]
        given = f"got aspect_ratios={aspect_ratios}, scales={scales} and steps={steps}"
        if len(scales) != levels + 1 or len(steps or aspect_ratios) != levels or {*map(np.ndim, aspect_ratios)} != {1}:
            raise ValueError(
                f"DefaultBoxGenerator: expected for each level a tuple of ratios, a scale and any step, "
                f"and one more scale; {given}"
            )
        if not all(number > 0 for number in itertools.chain(scales, steps or (), *aspect_ratios)):
            raise ValueError(f"DefaultBoxGenerator: ratios, scales and steps must be positive; {given}")
        self.aspect_ratios, self.scales, self.steps, self.shapes = aspect_ratios, scales, steps, []
        for ratios, (scale, following) in zip(aspect_ratios, itertools.pairwise(scales), strict=True):
            stretches = [ratio**power for ratio in ratios for power in (0.5, -0.5)]
            squares = [(side, side) for side in (scale, math.sqrt(scale * following))]
            shapes = np.array([*squares, *((scale * stretch, scale / stretch) for stretch in stretches)])
            self.shapes.append(shapes.clip(max=1) if clip else shapes)

    def num_anchors_per_location(self) -> list[int]:
        """For each level."""
        return [len(shapes) for shapes in self.shapes]

    def __call__(self, image_size: Sequence[int], feature_maps: Sequence[Tensor]) -> list[Tensor]:
        """(H * W * A, 4) anchors for each map (N, C, H, W) of images whose size is (height, width)."""
        if len(feature_maps) != len(self.shapes):
            raise ValueError(f"DefaultBoxGenerator: has {len(self.shapes)} levels, got {len(feature_maps)} maps")
        height, width = image_size
        steps: Sequence = self.steps or [(height / x.shape[-2], width / x.shape[-1]) for x in feature_maps]
        return [
            grid_anchors((shapes * (width, height)).tolist(), x, step)
            for shapes, x, step in zip(self.shapes, feature_maps, steps, strict=True)
        ]


@dataclass(frozen=True)
class SSDMatcher:
    """A `Matcher` after which each object takes its best candidate, even from an object that overlaps that more.

    Of objects with the same best candidate, the last has it. By default there is no gap between the thresholds.
    """

    threshold: float
    low_threshold: float | None = None

    def __call__(self, quality: Tensor) -> Tensor:
        """(..., M) indices of objects, -1 for background and -2 for neither, from overlaps (..., objects, M)."""
        matches = Matcher(self.threshold, self.threshold if self.low_threshold is None else self.low_threshold)(quality)
        if not quality.numel():
            return matches
        objects, candidates = (ad.arange(count, device=quality.device) for count in quality.shape[-2:])
        best, places = quality.max(-1, True)
        takers = ad.where(ad.where(best > 0, places, -1) == candidates, objects[:, None], -1).amax(-2)
        return ad.where(takers >= 0, takers, matches)


def hard_negatives(losses: Tensor, labels: Tensor, ratio: float = 3.0) -> Tensor:
    """(..., M) flags of the labels 0 that have the highest `losses` (..., M): `ratio` for each label above 0."""
    if losses.shape != labels.shape or not ratio >= 0:
        raise ValueError(
            f"hard_negatives: expected losses and labels of one shape, and a ratio of 0 or more; "
            f"got {losses.shape}, {labels.shape} and {ratio}"
        )
    negative = labels == 0
    ranks = ad.where(negative, losses.detach(), -math.inf).argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
    return negative & (ranks < ratio * (labels > 0).sum(-1, True))


def mined_cross_entropy(logits: Tensor, labels: Tensor, ratio: float = 3.0) -> Tensor:
    """The cross-entropy of logits (N, M, C), summed over the `labels` (N, M) above 0 and their `hard_negatives`.

    The label -100 is ignored.
    """
    losses = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none").reshape(labels.shape)
    return ad.where((labels > 0) | hard_negatives(losses, labels, ratio), losses, 0).sum()
