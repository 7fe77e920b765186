"""Detectors that are handed their regions: by selective search (Uijlings et al., 2013), or by the caller."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor

from .base import Batch, Detector, Images, Targets
from .targets import Proposals, checked_boxes, padded

__all__ = ["ProposalDetector", "SelectiveSearch", "Superpixels"]


def _opencv_segmentation() -> Any:
    try:
        return importlib.import_module("cv2").ximgproc.segmentation
    except (ImportError, AttributeError) as error:
        raise ImportError(
            "selective search and superpixels need OpenCV with its contrib modules: pip install 'tapegrad[detection]'"
        ) from error


def _opencv_pixels(image: Tensor, caller: str) -> np.ndarray:
    """uint8 (H, W, 3), blue first."""
    if image.ndim != 3 or len(image) not in (1, 3):
        raise ValueError(f"{caller}: expected an image of shape (3, H, W) or (1, H, W), got {image.shape}")
    pixels = (image.detach().clamp(0, 1) * 255).round().to(ad.uint8).expand(3, -1, -1).cpu().numpy()
    return pixels[::-1].transpose(1, 2, 0).copy()


@dataclass(frozen=True)
class Superpixels:
    """From an image (3 or 1, H, W) in [0, 1] to each pixel's segment (H, W), from 0 (Felzenszwalb and Huttenlocher).

    `scale` and `sigma` are as in `SelectiveSearch`, and no segment has fewer than `min_size` pixels.
    """

    scale: float = 150
    sigma: float = 0.8
    min_size: int = 100

    def __call__(self, image: Tensor) -> Tensor:
        graph = _opencv_segmentation().createGraphSegmentation(self.sigma, self.scale, self.min_size)
        return ad.tensor(graph.processImage(_opencv_pixels(image, "Superpixels")), dtype=ad.long, device=image.device)


@dataclass(frozen=True)
class SelectiveSearch:
    """From an image (3 or 1, H, W) in [0, 1] to the boxes (R, 4) of regions made by merging similar neighbours.

    `mode` is "single" (one colour space and one way to merge), "fast" or "quality". Larger `scale` starts from larger
    segments, and `sigma` blurs the image first. Of more than `max_proposals`, the largest are kept.
    """

    mode: str = "fast"
    max_proposals: int = 2000
    scale: int = 150
    sigma: float = 0.8

    def __post_init__(self) -> None:
        if self.mode not in ("single", "fast", "quality"):
            raise ValueError(f"SelectiveSearch: mode is 'single', 'fast' or 'quality', not {self.mode!r}")

    def __call__(self, image: Tensor) -> Tensor:
        search = _opencv_segmentation().createSelectiveSearchSegmentation()
        search.setBaseImage(_opencv_pixels(image, "SelectiveSearch"))
        if self.mode == "single":
            search.switchToSingleStrategy(self.scale, self.sigma)
        else:
            getattr(search, f"switchToSelectiveSearch{self.mode.title()}")(self.scale, self.scale, self.sigma)
        # OpenCV's order comes from C's `rand`, which no seed of ours reaches.
        found = np.unique(search.process(), axis=0)
        found = found[np.argsort(-found[:, 2] * found[:, 3], kind="stable")[: self.max_proposals]]
        return ad.tensor(np.hstack([found[:, :2], found[:, :2] + found[:, 2:]]), dtype=ad.float32, device=image.device)


class ProposalDetector(Detector):
    """A detector whose `losses` and `detect` read `batch.proposals`.

    An image's proposals are boxes (R, 4) in its own pixels. They come from the list `proposals`, or else from its
    target's "proposals", or else from `proposer(image)`, by default a `SelectiveSearch`.
    """

    def __init__(self, num_classes: int, proposer: Callable[[Tensor], Tensor] | None = None, **options: Any) -> None:
        super().__init__(num_classes, **options)
        self.proposer = proposer or SelectiveSearch()

    def forward(self, images: Images, targets: Targets | None = None, proposals: Sequence[Tensor] | None = None) -> Any:
        batch = self.prepare(images, targets)
        if proposals is None:
            given = [target.get("proposals") for target in targets] if targets else [None] * len(images)
            pairs = zip(images, given, strict=True)
            proposals = [self.proposer(ad.as_tensor(image)) if own is None else own for image, own in pairs]
        batch.proposals = self._joined(proposals, batch)
        return self.run(batch)

    def _joined(self, proposals: Sequence[Tensor], batch: Batch) -> Proposals:
        if len(proposals) != len(batch.sizes):
            raise ValueError(f"expected proposals for each of the {len(batch.sizes)} images, got {len(proposals)}")
        boxes, counts = checked_boxes(proposals, batch.original_sizes, batch.images, "proposals[{}]")
        boxes, valid = padded(boxes, counts, boxes.new_tensor([0, 0, 1, 1]))
        return Proposals(batch.clip(boxes * batch.scales()), valid)
