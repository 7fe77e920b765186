"""Transforms that move or drop pixels without blending them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.random import current_generator

from .base import Draw, Fill, Pixels, Transform, between, interval, pair, probability, shared_draw, size_of

__all__ = ["CenterCrop", "Pad", "RandomCrop", "RandomErasing", "RandomHorizontalFlip", "RandomVerticalFlip"]
_BOX_TRIES = 10


def random_boxes(
    height: int, width: int, scale: Sequence[float], ratio: Sequence[float], fallback: tuple[int, int], draw: Draw
) -> np.ndarray:
    """Rows top, left, height, width (4, N) of boxes with a share `scale` of the area, and width over height `ratio`.

    Where no try fits in the image, the box is in the centre and has the size `fallback`.
    """
    uniform = draw(2 * _BOX_TRIES + 2)
    area = height * width * between(scale, uniform[:_BOX_TRIES])
    aspect = np.exp(between(np.log(ratio).tolist(), uniform[_BOX_TRIES:-2]))
    tries, limits = np.rint(np.sqrt([area / aspect, area * aspect])), np.array([[height], [width]])
    fits = ((tries > 0) & (tries <= limits[..., None])).all(0)
    found, first = fits.any(0), tries[:, fits.argmax(0), np.arange(fits.shape[1])]
    sizes = np.where(found, first, np.array(fallback)[:, None])
    corners = np.where(found, uniform[-2:] * (limits - sizes + 1), (limits - sizes) // 2)
    return np.concatenate([corners, sizes]).astype(np.int64)


def _padded(images: np.ndarray, sides: Sequence[int], fill: Fill = 0, mode: Any = "constant") -> np.ndarray:
    left, top, right, bottom = sides
    if not any(sides):
        return images
    if mode != "constant":
        return np.pad(images, ((0, 0), (0, 0), (top, bottom), (left, right)), mode)
    count, channels, height, width = images.shape
    result = np.empty((count, channels, top + height + bottom, left + width + right), images.dtype)
    result[...] = np.array(fill, images.dtype).reshape(-1, 1, 1)
    result[..., top : top + height, left : left + width] = images
    return result


class Pad(Transform):
    """A border of one width, of (left and right, top and bottom), or of (left, top, right, bottom)."""

    def __init__(self, padding: Pixels, fill: Fill = 0, padding_mode: str = "constant") -> None:
        name = type(self).__name__
        widths = np.asarray(padding)
        if widths.size not in (1, 2, 4) or widths.dtype not in dtypes.SIGNED_INTEGER or widths.min() < 0:
            raise ValueError(f"{name}: padding must be 1, 2 or 4 whole numbers, none negative, got {padding!r}")
        if padding_mode not in ("constant", "edge", "reflect", "symmetric"):
            raise ValueError(f"{name}: padding_mode must be constant, edge, reflect or symmetric, not {padding_mode!r}")
        self.padding, self.fill, self.padding_mode = padding, fill, padding_mode

    def _sides(self) -> list[int]:
        """The left, top, right and bottom widths."""
        return (np.ravel(self.padding).tolist() * 4)[:4]

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        return _padded(images, self._sides(), self.fill, self.padding_mode)

    def move_points(self, points: np.ndarray, size: tuple[int, int], draw: Draw) -> np.ndarray:
        if len(points) and self.padding_mode != "constant":
            raise ValueError(
                f"{type(self).__name__}: boxes need constant padding, as {self.padding_mode} repeats objects"
            )
        return points + self._sides()[:2]


class RandomCrop(Pad):
    """A window of `size` at a random place, after padding as `Pad` does."""

    def __init__(
        self,
        size: Pixels,
        padding: Pixels | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: str = "constant",
    ) -> None:
        self.size, self.pad_if_needed = pair(self, size), pad_if_needed
        super().__init__(0 if padding is None else padding, fill, padding_mode)

    @staticmethod
    def get_params(img: Any, output_size: Sequence[int]) -> tuple[int, ...]:
        """The top, left, height and width of a window, for `functional.crop`."""
        crop = RandomCrop(output_size)
        return *crop._plan(size_of(img), shared_draw(1))[1][0].tolist(), *crop.size

    def _plan(self, size: Sequence[int], draw: Draw) -> tuple[list[int], np.ndarray]:
        """The columns and rows to add on both sides after the padding, and each window's (top, left) after that."""
        left, top, right, bottom = self._sides()
        padded = top + size[0] + bottom, left + size[1] + right
        lacking = np.maximum(np.subtract(self.size, padded), 0)
        if lacking.any() and not self.pad_if_needed:
            raise ValueError(f"RandomCrop: size {self.size} exceeds the image's {padded}")
        return lacking[::-1].tolist(), (draw(2).T * (padded + 2 * lacking - self.size + 1)).astype(np.intp)

    def move_points(self, points: np.ndarray, size: tuple[int, int], draw: Draw) -> np.ndarray:
        added, corners = self._plan(size, draw)
        return super().move_points(points, size, draw) + added - corners[0, ::-1]

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        (added, corners), (height, width) = self._plan(images.shape[2:], draw), self.size
        images = _padded(super().apply(images, draw), added * 2, self.fill, self.padding_mode)
        result = np.empty((*images.shape[:2], height, width), images.dtype)
        for index, (top, left) in enumerate(corners.tolist()):
            result[index] = images[index, :, top : top + height, left : left + width]
        return result


class CenterCrop(Transform):
    """The middle window of `size`. A smaller image is padded with zeros."""

    def __init__(self, size: Pixels) -> None:
        self.size = pair(self, size)

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        height, width = self.size
        rows, columns = max(height - images.shape[2], 0), max(width - images.shape[3], 0)
        images = _padded(images, (columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2))
        top, left = round((images.shape[2] - height) / 2), round((images.shape[3] - width) / 2)
        return images[..., top : top + height, left : left + width]

    def move_points(self, points: np.ndarray, size: tuple[int, int], draw: Draw) -> np.ndarray:
        spare = np.subtract(size, self.size)[::-1] / 2
        return points - np.where(spare > 0, np.rint(spare), np.ceil(spare))


class _RandomFlip(Transform):
    _axis: int  # of an image: -1 across, -2 down

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability(self, p)

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        chosen, result = draw(1)[0] < self.p, images.copy()
        result[chosen] = np.flip(images, self._axis)[chosen]
        return result

    def move_points(self, points: np.ndarray, size: tuple[int, int], draw: Draw) -> np.ndarray:
        mirrored = (np.array([-1, -2]) == self._axis) & (draw(1).item() < self.p)
        return np.where(mirrored, size[::-1] - points, points)


class RandomHorizontalFlip(_RandomFlip):
    """Swap left and right, with probability `p`."""

    _axis = -1


class RandomVerticalFlip(_RandomFlip):
    """Swap top and bottom, with probability `p`."""

    _axis = -2


class RandomErasing(Transform):
    """With probability `p`, fill a random box with `value`: a number, one for each channel, or "random" for noise."""

    keeps_geometry = True

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: Fill | str = 0,
        inplace: bool = False,
    ) -> None:
        if isinstance(value, str) and value != "random":
            raise ValueError(f'RandomErasing: value must be numbers or "random", got {value!r}')
        self.p, self.value = probability(self, p), value
        self.scale, self.ratio = interval(self, "scale", scale, 0, 1), interval(self, "ratio", ratio, 1e-9)

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        boxes = random_boxes(images.shape[2], images.shape[3], self.scale, self.ratio, (0, 0), draw)
        result, noise = images.copy(), current_generator().next_stream() if isinstance(self.value, str) else None
        for index in np.flatnonzero(draw(1)[0] < self.p):
            top, left, height, width = boxes[:, index].tolist()
            box = result[index, :, top : top + height, left : left + width]
            box[...] = noise.standard_normal(box.shape) if noise else np.reshape(self.value, (-1, 1, 1))
        return result
