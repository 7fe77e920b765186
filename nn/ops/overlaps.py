"""Intersection over union, its refinements, and their losses."""

import math
from collections.abc import Callable

import autodiff as ad
from autodiff import Tensor
from autodiff.ops.casting import in_float32
from autodiff.ops.neural.suppression import shared_and_union

from ..functional.reduction import paired, reduced
from .boxes import as_boxes, box_area, box_centres, box_sizes

__all__ = [
    "box_iou", "box_iou_rotated", "complete_box_iou", "complete_box_iou_loss", "distance_box_iou",
    "distance_box_iou_loss", "generalized_box_iou", "generalized_box_iou_loss", "mask_iou",
]  # fmt: skip


def _hull(a: Tensor, b: Tensor) -> Tensor:
    return ad.cat([ad.minimum(a[..., :2], b[..., :2]), ad.maximum(a[..., 2:], b[..., 2:])], -1)


def paired_iou(a: Tensor, b: Tensor, eps: float = 0.0) -> Tensor:
    """(...) IoU of each box in (..., 4) with its counterpart. Shapes broadcast."""
    shared, union = shared_and_union(a, b)
    return shared / (union + eps if eps else union)


def _generalized(a: Tensor, b: Tensor, eps: float) -> Tensor:
    (shared, union), hull = shared_and_union(a, b), box_area(_hull(a, b))
    return shared / (union + eps) - (hull - union) / (hull + eps)


def _distance_penalty(a: Tensor, b: Tensor, eps: float) -> Tensor:
    return (box_centres(a) - box_centres(b)).square().sum(-1) / (box_sizes(_hull(a, b)).square().sum(-1) + eps)


def _distance(a: Tensor, b: Tensor, eps: float) -> Tensor:
    return paired_iou(a, b, eps) - _distance_penalty(a, b, eps)


def _complete(a: Tensor, b: Tensor, eps: float) -> Tensor:
    iou, angles = paired_iou(a, b, eps), [ad.atan2(*box_sizes(boxes).unbind(-1)) for boxes in (a, b)]
    mismatch = (angles[0] - angles[1]).square() * (4 / math.pi**2)
    weight = (mismatch / (1 - iou + mismatch + eps)).detach()
    return iou - _distance_penalty(a, b, eps) - weight * mismatch


def _of_all_pairs(name: str, measure: Callable, boxes1: Tensor, boxes2: Tensor, eps: float) -> Tensor:
    a, b = as_boxes(boxes1, name), as_boxes(boxes2, name)
    if min(a.ndim, b.ndim) < 2:
        raise ValueError(f"{name}: expected boxes of shapes (..., M, 4) and (..., K, 4), got {a.shape} and {b.shape}")
    return measure(a.unsqueeze(-2), b.unsqueeze(-3), eps)


def _loss(name: str, measure: Callable, boxes1: Tensor, boxes2: Tensor, reduction: str, eps: float) -> Tensor:
    losses = 1 - measure(*(as_boxes(boxes, name) for boxes in paired(name, boxes1, boxes2)), eps)
    return reduced(name, losses, "sum" if reduction == "mean" and not losses.numel() else reduction)


def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """(..., M, K) intersections over unions of boxes (..., M, 4) and (..., K, 4)."""
    return _of_all_pairs("box_iou", paired_iou, boxes1, boxes2, 0.0)


def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """`box_iou`, less the share of the enclosing box that neither box covers (Rezatofighi et al., 2019)."""
    return _of_all_pairs("generalized_box_iou", _generalized, boxes1, boxes2, 0.0)


def distance_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """`box_iou`, less the square of the centres' distance over the enclosing box's diagonal (Zheng et al., 2020)."""
    return _of_all_pairs("distance_box_iou", _distance, boxes1, boxes2, eps)


def complete_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """`distance_box_iou`, less a penalty for different aspect ratios, whose weight counts as a constant."""
    return _of_all_pairs("complete_box_iou", _complete, boxes1, boxes2, eps)


def generalized_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """1 - `generalized_box_iou` of each box in (..., 4) and its counterpart."""
    return _loss("generalized_box_iou_loss", _generalized, boxes1, boxes2, reduction, eps)


def distance_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """1 - `distance_box_iou` of each box in (..., 4) and its counterpart."""
    return _loss("distance_box_iou_loss", _distance, boxes1, boxes2, reduction, eps)


def complete_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """1 - `complete_box_iou` of each box in (..., 4) and its counterpart."""
    return _loss("complete_box_iou_loss", _complete, boxes1, boxes2, reduction, eps)


@in_float32
def mask_iou(masks1: Tensor, masks2: Tensor) -> Tensor:
    """(..., M, K) intersections over unions of masks (..., M, H, W) and (..., K, H, W); 0 where both are empty."""
    if min(masks1.ndim, masks2.ndim) < 3 or masks1.shape[-2:] != masks2.shape[-2:]:
        raise ValueError(f"mask_iou: expected (..., M, H, W) and (..., K, H, W), got {masks1.shape} and {masks2.shape}")
    a, b = (masks.flatten(-2).float() for masks in (masks1, masks2))
    shared = a @ b.mT
    union = a.sum(-1).unsqueeze(-1) + b.sum(-1).unsqueeze(-2) - shared
    return ad.where(union > 0, shared / union, 0)


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """(..., N, M) IoU of boxes (..., N, 5) and (..., M, 5): centre, width, height, and degrees anticlockwise."""
    a, b = (ad.as_tensor(boxes) for boxes in (boxes1, boxes2))
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != 5 or b.shape[-1] != 5:
        raise ValueError(f"box_iou_rotated: expected boxes (..., N, 5) and (..., M, 5), got {a.shape} and {b.shape}")
    dtype = ad.promote_types(ad.result_type(a, b), ad.float32)
    a, b = a.to(dtype)[..., :, None, None, :], b.to(dtype)[..., None, :, None, :]

    def turned(points: Tensor, degrees: Tensor) -> Tensor:
        (x, y), cos, sin = points.unbind(-1), degrees.deg2rad().cos(), degrees.deg2rad().sin()
        return ad.stack([x * cos + y * sin, y * cos - x * sin], -1)

    # The corners (..., N, M, 4, 2) of each first box, in axes where the second is upright and has its centre at 0.
    corners = a[..., 2:4] * a.new_tensor([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])
    corners = turned(corners, a[..., 4] - b[..., 4]) + turned(a[..., :2] - b[..., :2], -b[..., 4])
    # That outline, clamped to the second box, encloses what they share. It bends where it crosses a side's line.
    edges, half = corners.roll(-1, -2) - corners, b[..., 2:4] / 2
    crossings = ad.cat([(side - corners) / ad.where(edges == 0, 1, edges) for side in (-half, half)], -1)
    steps = ad.cat([ad.zeros_like(crossings[..., :1]), crossings.clamp(0, 1).sort(-1).values], -1)
    x, y = (
        (corners[..., None, :] + steps[..., None] * edges[..., None, :]).flatten(-3, -2).clamp(-half, half).unbind(-1)
    )
    shared = (x * y.roll(-1, -1) - y * x.roll(-1, -1)).sum(-1).abs() / 2
    union = (a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3]).squeeze(-1) - shared
    return shared / ad.where(union > 0, union, math.inf)
