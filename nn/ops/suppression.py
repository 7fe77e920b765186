"""Non-maximum suppression of boxes and of masks: greedily, or in one parallel step."""

import math

import numpy as np

import autodiff as ad
from autodiff.core import Tensor, as_operand
from autodiff.ops.neural import suppression as ops

from .boxes import as_boxes
from .overlaps import box_iou, mask_iou

__all__ = ["batched_nms", "fast_nms", "mask_nms", "matrix_nms", "nms", "padded_nms"]


def padded_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, valid: Tensor, iou_threshold: float, limit: int
) -> tuple[Tensor, Tensor]:
    """`batched_nms` for each of N images at once, of those boxes (N, M, 4) that are `valid`; the others are (N, M).

    Returns (N, min(limit, M)) indices, best first, and whether each is a survivor rather than padding.
    """
    boxes = as_boxes(boxes, "nms").detach()
    if boxes.ndim != 3 or not boxes.shape[:2] == scores.shape == groups.shape == valid.shape:
        shapes = ", ".join(str(x.shape) for x in (boxes, scores, groups, valid))
        raise ValueError(f"padded_nms: expected boxes (N, M, 4), and scores, groups and flags (N, M); got {shapes}")
    if not iou_threshold >= 0 or limit < 0:
        raise ValueError(f"nms: iou_threshold and limit cannot be negative, got {iou_threshold} and {limit}")
    valid, limit = valid.bool(), min(limit, boxes.shape[1])
    counts = valid.sum(1)
    count = max(limit, *counts.tolist(), 0)
    # A score of -inf ties with the padding, so the ranks go no lower than the least float.
    ranks = ad.where(valid, scores.detach().double().clamp(min=np.finfo(float).min), -math.inf)
    order = ranks.sort(dim=1, descending=True, stable=True).indices[:, :count]
    ranked = (boxes if boxes.is_floating_point() else boxes.double()).take_along_dim(order[..., None], 1)
    places = ops.nms(ranked, groups.long().gather(1, order), counts, threshold=float(iou_threshold), limit=limit)
    return order.gather(1, places.clamp(min=0)), places >= 0


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` in which a box suppresses only those that have the same number in `idxs` (M,), such as a class."""
    boxes, scores, idxs = as_boxes(boxes, "nms"), as_operand(scores), as_operand(idxs)
    if boxes.ndim != 2 or not boxes.shape[:1] == scores.shape == idxs.shape:
        shapes = ", ".join(str(x.shape) for x in (boxes, scores, idxs))
        raise ValueError(f"nms: expected boxes (M, 4), scores (M,) and groups (M,); got {shapes}")
    valid = ad.ones_like(scores, dtype=ad.bool)
    indices, kept = padded_nms(boxes[None], scores[None], idxs[None], valid[None], iou_threshold, len(boxes))
    return indices[kept]


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The indices, best first, of the boxes (M, 4) whose IoU with every better survivor is at most the threshold."""
    return batched_nms(boxes, scores, ad.zeros_like(as_operand(scores), dtype=ad.long), iou_threshold)


def fast_nms(boxes: Tensor, scores: Tensor, iou_threshold: float, top_k: int = 200) -> Tensor:
    """`scores` (..., M, C) of boxes (..., M, 4), with -inf where a better box of the class overlaps by over the
    threshold, and for all but each class's `top_k`. Unlike in `nms`, a removed box still removes (Bolya et al., 2019).
    """
    boxes, scores = as_boxes(boxes, "fast_nms").detach(), as_operand(scores)
    if boxes.ndim < 2 or boxes.shape[:-1] != scores.shape[:-1]:
        raise ValueError(f"fast_nms: expected boxes (..., M, 4), scores (..., M, C); got {boxes.shape}, {scores.shape}")
    if not iou_threshold >= 0 or top_k < 0:
        raise ValueError(f"fast_nms: iou_threshold and top_k cannot be negative, got {iou_threshold} and {top_k}")
    best, rows = scores.mT.topk(min(top_k, scores.shape[-2]))
    ranked = boxes.unsqueeze(-3).take_along_dim(rows[..., None], -2)
    covered = (box_iou(ranked, ranked) > iou_threshold).triu(1).any(-2)
    return ad.full_like(scores.mT, -math.inf).scatter(-1, rows, ad.where(covered, -math.inf, best)).mT


def _overlaps_with_worse(name: str, masks: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    """(M, M) IoU of each mask with the worse ones of its label, and 0 with all others."""
    if masks.ndim != 3 or not masks.shape[:1] == scores.shape == labels.shape:
        shapes = ", ".join(str(x.shape) for x in (masks, scores, labels))
        raise ValueError(f"{name}: expected masks (M, H, W), scores (M,) and labels (M,); got {shapes}")
    ranks = scores.argsort(descending=True, stable=True).argsort()
    return ad.where((ranks[:, None] < ranks) & (labels[:, None] == labels), mask_iou(masks, masks), 0)


def mask_nms(masks: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    """`batched_nms` by the overlap of masks (M, H, W): the indices of those kept, best first."""
    if not iou_threshold >= 0:
        raise ValueError(f"mask_nms: iou_threshold cannot be negative, got {iou_threshold}")
    covers = _overlaps_with_worse("mask_nms", masks, scores, labels) > iou_threshold
    order = scores.argsort(descending=True, stable=True)
    return order[ops.uncovered(covers, ad.ones_like(scores, dtype=ad.bool))[order]]


def matrix_nms(masks: Tensor, scores: Tensor, labels: Tensor, kernel: str = "gaussian", sigma: float = 2.0) -> Tensor:
    """(M,) scores, each lowered by its mask's (M, H, W) overlap with better ones of its label (Wang et al., 2020).

    An IoU decays a score by exp(-sigma * iou²) or, if `kernel` is "linear", by 1 - iou; but less so if the better
    mask is itself covered. The order stays as given.
    """
    iou = _overlaps_with_worse("matrix_nms", masks, scores, labels).to(scores.dtype)
    if kernel not in ("gaussian", "linear"):
        raise ValueError(f"matrix_nms: kernel is 'gaussian' or 'linear', not {kernel!r}")
    if not len(masks):
        return scores.clone()
    covered = iou.amax(0)[:, None]
    if kernel == "gaussian":
        return scores * (sigma * (covered.square() - iou.square())).amin(0).exp()
    return scores * ad.where(covered < 1, (1 - iou) / (1 - covered), 1).amin(0)
