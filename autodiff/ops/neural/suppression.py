"""Greedy non-maximum suppression, and the overlap of boxes by which it goes."""

from autodiff import kernels
from autodiff.core import Array, Tensor, primitive
from autodiff.ops.pointwise.conditional import maximum, minimum, where
from autodiff.ops.tensors.creation import arange


def shared_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The areas (...) of the intersection and of the union of each box in (..., 4) with its counterpart."""
    width, height = (minimum(a[..., i + 2], b[..., i + 2]) - maximum(a[..., i], b[..., i]) for i in range(2))
    shared = width.clamp(min=0) * height.clamp(min=0)
    first, second = ((right - left) * (bottom - top) for left, top, right, bottom in (a.unbind(-1), b.unbind(-1)))
    return shared, first + second - shared


def uncovered(covers: Tensor, valid: Tensor) -> Tensor:
    """Those `valid` (..., M) that no survivor covers, where `covers` (..., M, M) leads from better to worse.

    Each round settles at least one more, and most often all of them within a few (Zheng et al., 2021).
    """
    before, kept = ~valid, valid
    while not before.equal(kept):
        before, kept = kept, valid & ~(covers & kept[..., None]).any(-2)
    return kept


def _nms_composite(boxes: Tensor, groups: Tensor, counts: Tensor, *, threshold: float, limit: int) -> Tensor:
    count = boxes.shape[1]
    shared, union = shared_and_union(boxes[:, :, None], boxes[:, None])
    covers = ((shared / union > threshold) & (groups[:, :, None] == groups[:, None])).triu(1)
    numbers = arange(count, device=boxes.device)
    kept = uncovered(covers, numbers < counts[:, None])
    places = where(kept, numbers, count).sort(1).values[:, :limit]
    return where(places < count, places, -1)


@primitive(composite=_nms_composite, cpu_only=True)
def nms(boxes: Array, groups: Array, counts: Array, *, threshold: float, limit: int) -> Array:
    """The places (N, limit) of the boxes kept among the first `counts` of ranked boxes (N, M, 4), and then -1."""
    return kernels.nms(boxes, groups, counts, threshold=threshold, limit=limit)
