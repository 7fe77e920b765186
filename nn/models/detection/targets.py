"""The objects of a batch as padded tensors, and the checks of the targets that they come from."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import autodiff as ad
from autodiff import Tensor, dtypes
from autodiff.core import Operand, as_operand

from ... import ops
from ...ops.boxes import box_sizes

# The label that `cross_entropy` leaves out.
IGNORED = -100


class Objects(NamedTuple):
    """Boxes (N, G, 4), labels (N, G) and uint8 masks (N, G, H, W), in the pixels of the network's input.

    G is at least 1. What is not `valid` (N, G) is padding, and comes last: label 0, box (0, 0, 1, 1), an empty mask.
    """

    boxes: Tensor
    labels: Tensor
    valid: Tensor
    masks: Tensor | None = None

    def iou(self, candidates: Tensor) -> Tensor:
        """(N, G, M) overlaps with boxes (M, 4) or (N, M, 4); -1 for padding."""
        return ad.where(self.valid[..., None], ops.box_iou(self.boxes, candidates), -1)

    def boxes_at(self, matches: Tensor) -> Tensor:
        """(N, M, 4) boxes of a `Matcher`'s result (N, M). Where nothing matches, some box that is safe to encode."""
        return self.boxes.take_along_dim(matches.clamp(min=0)[..., None], 1)

    def labels_at(self, matches: Tensor) -> Tensor:
        """(N, M) labels of a `Matcher`'s result (N, M): 0 for background, and `IGNORED` between the thresholds."""
        others = ad.where(matches == ops.Matcher.BELOW_LOW_THRESHOLD, 0, IGNORED)
        return ad.where(matches >= 0, self.labels.gather(1, matches.clamp(min=0)), others)

    def crop_masks(self, regions: Tensor, matches: Tensor, size: int, aligned: bool = True) -> Tensor:
        """(K, size, size) shares of each bin of `regions` (K, 5) that object `matches` (K,) of its image covers."""
        if self.masks is None:
            raise ValueError("crop_masks: these objects have no masks; set needs_masks on the detector")
        planes = regions[:, :1] * self.masks.shape[1] + matches[:, None]
        masks = self.masks.flatten(0, 1)[:, None].to(regions.dtype)
        return ops.roi_align(masks, ad.cat([planes, regions[:, 1:]], 1), size, aligned=aligned)[:, 0]


class Proposals(NamedTuple):
    """Boxes (N, R, 4) in the input's pixels, and which of them are not padding, (N, R). All are finite."""

    boxes: Tensor
    valid: Tensor


def padded(rows: Tensor, counts: Sequence[int], filler: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's `counts[i]` of `rows` (sum, ...) as (N, most, ...), filled up; and which are real, (N, most)."""
    lengths = ad.tensor(list(counts), device=rows.device)[:, None]
    places = ad.arange(max(1, *counts), device=rows.device)
    real = places < lengths
    return ad.cat([rows, filler[None]])[ad.where(real, lengths.cumsum(0) - lengths + places, len(rows))], real


def _require(holds: Tensor, counts: Sequence[int], problem: Callable[[int, int], str]) -> None:
    """Raise `problem(image, entry)` for the first entry, counted over all images, for which `holds` is false."""
    if not holds.all():
        image, entry = 0, int(holds.long().argmin())
        while entry >= counts[image]:
            image, entry = image + 1, entry - counts[image]
        raise ValueError(problem(image, entry))


def _as_tensor(given: Operand, where: str) -> Tensor:
    try:
        return as_operand(given).detach()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where} must be a tensor or an array of numbers, got {reprlib.repr(given)}") from error


def checked_boxes(given: Sequence[Any], sizes: Sequence[tuple], like: Tensor, where: str) -> tuple[Tensor, list[int]]:
    """All images' boxes (sum, 4) in the dtype of `like`, and their counts. `where` names an image's, with {} for it."""
    boxes = [_as_tensor(own, where.format(image)) for image, own in enumerate(given)]
    for image, own in enumerate(boxes):
        if own.shape[1:] != (4,) and own.shape != (0,):
            raise ValueError(f"{where.format(image)} must have shape (objects, 4), got {own.shape}")
    counts, joined = [len(own) for own in boxes], ad.cat([own.reshape(len(own), 4) for own in boxes]).to(like)
    limits = like.new_tensor([size[::-1] for size, count in zip(sizes, counts, strict=True) for _ in range(count)])
    meets = (joined[:, :2] < limits.reshape(-1, 2)) & (joined[:, 2:] > 0)
    _require(
        (meets & (box_sizes(joined) > 0) & box_sizes(joined).isfinite()).all(1),
        counts,
        lambda image, entry: (
            f"{where.format(image)}[{entry}] is {boxes[image][entry].tolist()}, but a box is (left, top, right, "
            f"bottom): finite, with left < right and top < bottom, and not wholly outside its image of "
            f"{sizes[image][0]} rows and {sizes[image][1]} columns"
        ),
    )
    return joined, counts


def _checked_labels(given: Sequence[Any], counts: Sequence[int], num_classes: int) -> Tensor:
    labels = [_as_tensor(own, f"targets[{image}]['labels']") for image, own in enumerate(given)]
    for image, (own, count) in enumerate(zip(labels, counts, strict=True)):
        if own.shape != (count,) or (count and own.dtype not in dtypes.INTEGER):
            raise ValueError(
                f"targets[{image}]['labels'] must be {count} integers, one for each box; "
                f"got {own.dtype} of shape {own.shape}"
            )
    joined = ad.cat([own.long() for own in labels])
    _require(
        (joined > 0) & (joined < num_classes),
        counts,
        lambda image, entry: (
            f"targets[{image}]['labels'][{entry}] is {labels[image][entry].item()}, but with num_classes={num_classes} "
            f"labels run from 1 to {num_classes - 1}: 0 is the background"
        ),
    )
    return joined


def _checked_masks(given: Operand, image: int, count: int, size: tuple[int, int]) -> Tensor:
    """One image's masks, as uint8 (count, *size)."""
    where = f"targets[{image}]['masks']"
    masks = _as_tensor(given, where)
    if not count and masks.shape[:1] == (0,):
        return masks.new_zeros((0, *size), dtype=ad.uint8)
    if masks.shape != (count, *size):
        raise ValueError(f"{where} must have shape {(count, *size)}, one mask for each box; got {masks.shape}")
    _require(
        ((masks == 0) | (masks == 1)).flatten(1).all(1),
        [count],
        lambda _, entry: f"{where}[{entry}] must hold only 0 and 1, got {masks[entry].unique()[-5:].tolist()}",
    )
    return masks.to(ad.uint8)


def _checked_crowds(target: Mapping, image: int, count: int) -> Tensor:
    where = f"targets[{image}]['iscrowd']"
    crowds = _as_tensor(target.get("iscrowd", [0] * count), where)
    if crowds.shape != (count,):
        raise ValueError(f"{where} must be {count} flags, one for each box; got shape {crowds.shape}")
    return crowds != 0


def checked_objects(
    targets: Any, sizes: Sequence[tuple], like: Tensor, num_classes: int, needs_masks: bool
) -> tuple[Objects, list[Tensor]]:
    """The boxes and labels of the targets, in the images' own pixels; and if it `needs_masks`, each image's masks.

    Crowds are left out: a box around many objects is no example of one.
    """
    keys = ("boxes", "labels", "masks")[: 2 + needs_masks]
    if not isinstance(targets, list | tuple) or len(targets) != len(sizes):
        found = f"{len(targets)}" if isinstance(targets, list | tuple) else type(targets).__name__
        raise ValueError(
            f"in training mode a detector needs targets, a list with a dict for each of the {len(sizes)} images; "
            f"got {found}. To predict, call eval() first"
        )
    for image, target in enumerate(targets):
        if not isinstance(target, Mapping) or not target.keys() >= set(keys):
            held = list(target) if isinstance(target, Mapping) else type(target).__name__
            raise ValueError(f"targets[{image}] must be a dict with {list(keys)}, got {held}")
    boxes, counts = checked_boxes([target["boxes"] for target in targets], sizes, like, "targets[{}]['boxes']")
    labels = _checked_labels([target["labels"] for target in targets], counts, num_classes).to(like.device)
    given = [target["masks"] for target in targets] if needs_masks else []
    masks = [_checked_masks(own, i, counts[i], sizes[i]) for i, own in enumerate(given)]
    if any("iscrowd" in target for target in targets):
        singles = [~_checked_crowds(target, i, counts[i]).to(like.device) for i, target in enumerate(targets)]
        kept, counts = ad.cat(singles), [int(own.sum()) for own in singles]
        boxes, labels = boxes[kept], labels[kept]
        masks = [own[singles[i].to(own.device)] for i, own in enumerate(masks)]
    boxes, valid = padded(boxes, counts, like.new_tensor([0, 0, 1, 1]))
    return Objects(boxes, padded(labels, counts, labels.new_zeros(()))[0], valid), masks
