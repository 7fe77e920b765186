"""What all segmenters share: batches of any sizes, the checks, and the loss."""

from collections.abc import Mapping, Sequence
from typing import Any

import autodiff as ad
from autodiff import Tensor
from autodiff.onnx import is_in_onnx_export
from autodiff.ops.neural.losses import checked_labels

from ... import functional as F
from ...data.labels import ignored_label, label_maps
from ...module import Module

__all__ = ["Segmenter"]


# These three take no short cut in an export, whose file must serve other sizes too.
def padded_to(x: Tensor, size: Sequence[int], value: int = 0) -> Tensor:
    """`x`, with its last axes lengthened at their ends to `size`."""
    widths = [width for axis in range(-1, -len(size) - 1, -1) for width in (0, size[axis] - x.shape[axis])]
    return F.pad(x, widths, value=value) if is_in_onnx_export() or any(widths) else x


def cropped_to(x: Tensor, size: Sequence[int], centred: bool = False) -> Tensor:
    """The start, or the middle, of the last axes of `x`."""
    spare = [have - want for have, want in zip(x.shape[-len(size) :], size, strict=True)]
    starts = [extra // 2 if centred else 0 for extra in spare]
    parts = [slice(start, start + n) for start, n in zip(starts, size, strict=True)]
    return x[..., *parts] if is_in_onnx_export() or any(spare) else x


def resized_to(x: Tensor, size: Sequence[int]) -> Tensor:
    """Maps (N, C, ...) of two or three more axes, interpolated linearly to `size`."""
    if not is_in_onnx_export() and tuple(x.shape[2:]) == tuple(size):
        return x
    return F.interpolate(x, tuple(size), mode="bilinear" if len(size) == 2 else "trilinear")


def _as_batch(items: Sequence[Tensor], rank: int, value: int = 0) -> Tensor:
    size = [max(item.shape[axis] for item in items) for axis in range(-rank, 0)]
    return ad.stack([padded_to(item, size, value) for item in items])


class Segmenter(Module):
    """`model(images)` scores each pixel, as {"out": (N, num_classes, H, W)}, and `model(images, labels)` gives losses.

    Images are floats (N, C, H, W), and labels are integers (N, H, W), among which `ignore_index` counts for nothing.
    That is 255 unless set; with over 255 classes it must be set. Labels may come in dicts, as "semantic". Lists of
    images of any sizes give lists of scores. A subclass defines `segment`.
    """

    ignore_index: int | None = None
    aux_weight = 0.4
    rank = 2  # how many axes an image has besides its channels

    def __init__(self, num_classes: int) -> None:
        self.num_classes = num_classes

    def ignored(self) -> int:
        """The label that counts for nothing."""
        return ignored_label(type(self).__name__, self.ignore_index, self.num_classes)

    def segment(self, images: Tensor) -> dict[str, Tensor]:
        """The scores "out", and perhaps "aux", of one batch."""
        raise NotImplementedError(f"{type(self).__name__} must define segment")

    def predict(self, images: Tensor) -> dict[str, Tensor]:
        """`segment`, and whatever follows it in evaluation mode."""
        return self.segment(images)

    def losses(self, scores: dict[str, Tensor], labels: Tensor) -> dict[str, Tensor]:
        """The cross-entropy of each head."""
        losses = {name: F.cross_entropy(x, labels, ignore_index=self.ignored()) for name, x in scores.items()}
        return {name: self.aux_weight * loss if name == "aux" else loss for name, loss in losses.items()}

    def forward(self, images: Any, targets: Any = None) -> dict[str, Any]:
        listed = isinstance(images, list | tuple)
        images = [self._checked(x, self.rank + 1) for x in images] if listed else self._checked(images, self.rank + 2)
        if listed and not images:
            raise ValueError(f"{type(self).__name__}: got an empty list of images")
        if targets is not None:
            # Before the network runs, which changes batch norm's statistics.
            name, labels = f"{type(self).__name__}'s labels", self._labels(targets, images)
            labels = checked_labels(labels, count=self.num_classes, name=name, ignored=self.ignored())
            return self.losses(self.segment(_as_batch(images, self.rank) if listed else images), labels)
        if not listed:
            return self.segment(images) if self.training else self.predict(images)
        if self.training:  # together, for the sake of batch norm
            batch = _as_batch(images, self.rank)
            cuts = [[whole - n for whole, n in zip(batch.shape[2:], x.shape[1:], strict=True)] for x in images]
            return {name: list(map(_without, maps, cuts)) for name, maps in self.segment(batch).items()}
        each = [self.predict(image[None]) for image in images]  # alone, so that no padding changes a prediction
        return {name: [scores[name][0] for scores in each] for name in each[0]}

    def _checked(self, images: Any, ndim: int) -> Tensor:
        images, axes = ad.as_tensor(images), ", ".join("DHW"[-self.rank :])
        if images.ndim != ndim or not images.is_floating_point():
            raise ValueError(
                f"{type(self).__name__}: expected floats (N, C, {axes}) or a list of (C, {axes}), "
                f"got {images.dtype} of shape {tuple(images.shape)}"
            )
        return images

    def _labels(self, targets: Any, images: Any) -> Tensor:
        """One int64 batch, from a batch or a list of maps. The batch, or each map, may be a dict's "semantic"."""
        targets = self._maps(targets)
        if isinstance(targets, list | tuple) or isinstance(images, list):
            maps = [ad.as_tensor(self._maps(target)) for target in targets]
            self._check_labels(maps, [image.shape[1:] for image in images])
            return _as_batch([labels.long() for labels in maps], self.rank, self.ignored())
        labels = ad.as_tensor(targets)
        self._check_labels([labels], [images.shape[:1] + images.shape[2:]])
        return labels.long()

    def _maps(self, target: Any) -> Any:
        if isinstance(target, Mapping) and "semantic" not in target:
            raise ValueError(f'{type(self).__name__}: a target that is a dict needs "semantic", got {list(target)}')
        return label_maps(target)

    def _check_labels(self, maps: list[Tensor], shapes: list[tuple]) -> None:
        if [labels.shape for labels in maps] != shapes or any(labels.is_floating_point() for labels in maps):
            found = ", ".join(f"{labels.dtype} {tuple(labels.shape)}" for labels in maps)
            expected = ", ".join(str(tuple(shape)) for shape in shapes)
            raise ValueError(f"{type(self).__name__}: expected integer labels of shape {expected}, got {found}")


def _without(scores: Tensor, padding: list[int]) -> Tensor:
    return cropped_to(scores, [max(n - added, 0) for n, added in zip(scores.shape[1:], padding, strict=True)])
