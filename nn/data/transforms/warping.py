"""Transforms that read an image between its pixels: resizing and affine maps."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .base import Draw, Fill, Pixels, Transform, between, interval, is_deep, is_pil, pair, pillow, rounded_to
from .cropping import random_boxes

__all__ = ["InterpolationMode", "RandomAffine", "RandomResizedCrop", "RandomRotation", "Resize"]


class InterpolationMode(enum.StrEnum):
    """How to read between pixels. The filters are Pillow's, which smooth when they shrink an image."""

    NEAREST = "nearest"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"


# A member, its value, or Pillow's number for it.
Interpolation = InterpolationMode | str | int


def _interpolation(mode: Any) -> InterpolationMode:
    return InterpolationMode({0: "nearest", 2: "bilinear", 3: "bicubic"}.get(mode, mode))


def _filter(distance: np.ndarray, cubic: bool) -> np.ndarray:
    if not cubic:
        return np.maximum(1 - distance, 0)
    near, far = (1.5 * distance - 2.5) * distance**2 + 1, -0.5 * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, far * (distance < 2))


def _resample_rows(
    images: np.ndarray, start: np.ndarray, length: np.ndarray, size: int, mode: str, antialias: bool
) -> np.ndarray:
    """`size` rows from `length` (N,) rows at `start` (N,), of images (N, rows, columns, C)."""
    each, start, length = np.arange(len(images))[:, None], start[:, None], length[:, None]
    centres = (np.arange(size) + 0.5) * length / size
    if mode == "nearest":
        return images[each, start + centres.astype(np.intp)]
    stretch = np.maximum(length / size, 1) if antialias else np.ones(length.shape)
    reach = stretch * (2 if mode == "bicubic" else 1)
    taps = np.floor(centres - reach + 0.5).astype(np.intp) + np.arange(math.ceil(2 * reach.max()))[:, None, None]
    weights = _filter(abs(taps + 0.5 - centres) / stretch, mode == "bicubic") * ((taps >= 0) & (taps < length))
    weights = (weights / weights.sum(0)).astype(np.result_type(images, np.float32))
    result = np.zeros((len(images), size, *images.shape[2:]), weights.dtype)
    for rows, weight in zip(start + taps.clip(0, length - 1), weights, strict=True):
        result += images[each, rows] * weight[..., None, None]
    return result


class _Resizing(Transform):
    """Cuts a box out of each image, and brings it to a size."""

    interpolation: InterpolationMode
    antialias: bool

    def _plan(self, count: int, height: int, width: int, draw: Draw) -> tuple[np.ndarray, tuple[int, int]]:
        """The boxes, as `random_boxes` gives them, and the new height and width."""
        raise NotImplementedError

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        boxes, size = self._plan(len(images), images.shape[2], images.shape[3], draw)
        result = images.transpose(0, 2, 3, 1)
        for axis in (0, 1):
            rows = np.ascontiguousarray(result)
            rows = _resample_rows(rows, boxes[axis], boxes[axis + 2], size[axis], self.interpolation, self.antialias)
            result = rows.swapaxes(1, 2)
        result = result.transpose(0, 3, 1, 2)
        return result if result.dtype == images.dtype else rounded_to(result, images.dtype)

    def move_points(self, points: np.ndarray, size: tuple[int, int], draw: Draw) -> np.ndarray:
        boxes, new_size = self._plan(1, *size, draw)
        top, left, height, width = boxes[:, 0]
        return (points - (left, top)) * new_size[::-1] / (width, height)

    def _of_image(self, image: Any, draws: Callable[[int], Draw]) -> Any:
        if not is_pil(image) or is_deep(image):
            return super()._of_image(image, draws)
        # Pillow is much faster on photographs, and knows palettes and transparency.
        boxes, size = self._plan(1, image.height, image.width, draws(1))
        top, left, height, width = boxes[:, 0].tolist()
        box = image.crop((left, top, left + width, top + height))
        return box.resize(size[::-1], pillow().Resampling[self.interpolation.name])


class Resize(_Resizing):
    """To `size` (height, width); one number is for the shorter side, and the longer is then at most `max_size`."""

    def __init__(
        self,
        size: Pixels,
        interpolation: Interpolation = "bilinear",
        max_size: int | None = None,
        antialias: bool = True,
    ) -> None:
        shorter = pair(self, size)[0]
        if max_size is not None and (np.size(size) != 1 or max_size <= shorter):
            raise ValueError(f"Resize: max_size needs a size that is one smaller number, got {max_size} and {size}")
        self.size, self.max_size = size, max_size
        self.interpolation, self.antialias = _interpolation(interpolation), antialias

    def _plan(self, count: int, height: int, width: int, draw: Draw) -> tuple[np.ndarray, tuple[int, int]]:
        size = pair(self, self.size)
        if np.size(self.size) == 1:
            short, long = size[0], size[0] * max(height, width) // min(height, width)
            if self.max_size is not None and long > self.max_size:
                short, long = max(self.max_size * short // long, 1), self.max_size
            size = (short, long) if height <= width else (long, short)
        return np.tile([[0], [0], [height], [width]], count), size


class RandomResizedCrop(_Resizing):
    """A random box, with a share `scale` of the area and width over height `ratio`, resized to `size`."""

    def __init__(
        self,
        size: Pixels,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Interpolation = "bilinear",
        antialias: bool = True,
    ) -> None:
        self.size, self.interpolation, self.antialias = pair(self, size), _interpolation(interpolation), antialias
        self.scale, self.ratio = interval(self, "scale", scale, 0), interval(self, "ratio", ratio, 1e-9)

    def _plan(self, count: int, height: int, width: int, draw: Draw) -> tuple[np.ndarray, tuple[int, int]]:
        largest = min(height, round(width / self.ratio[0]) or 1), min(width, round(height * self.ratio[1]) or 1)
        return random_boxes(height, width, self.scale, self.ratio, largest, draw), self.size


def _read_at(images: np.ndarray, y: np.ndarray, x: np.ndarray, bilinear: bool, fill: Fill) -> np.ndarray:
    """The images at the pixel positions y and x, both (N, H, W), with `fill` outside them."""
    count, channels, height, width = images.shape
    framed = np.full((count, height + 2, width + 2, channels), fill, images.dtype)
    framed[:, 1:-1, 1:-1] = images.transpose(0, 2, 3, 1)
    first_rows = np.arange(count)[:, None, None] * (height + 2) + 1

    def pixels(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        rows, columns = rows.clip(-1, height).astype(np.intp), columns.clip(-1, width).astype(np.intp)
        return framed.reshape(-1, channels).take((first_rows + rows) * (width + 2) + columns + 1, 0)

    if not bilinear:
        return pixels(np.rint(y), np.rint(x)).transpose(0, 3, 1, 2)
    top, left = np.floor(y), np.floor(x)
    corners = [(rows, columns) for rows in (top, top + 1) for columns in (left, left + 1)]
    blend: Any = sum(pixels(i, j) * ((1 - abs(y - i)) * (1 - abs(x - j)))[..., None] for i, j in corners)
    return rounded_to(blend, images.dtype).transpose(0, 3, 1, 2)


class RandomAffine(Transform):
    """Shear, turn clockwise and scale about `center` (x, y), by default the middle, and shift by shares of (W, H).

    `degrees` and `shear` are (low, high), or one number for ± that; four numbers for `shear` cover x and then y.
    """

    _clockwise = 1

    def __init__(
        self,
        degrees: Any,
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: Any = None,
        interpolation: Interpolation = "nearest",
        fill: Fill = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        shear = (0, 0) if shear is None else (-shear, shear) if np.ndim(shear) == 0 else shear
        self.degrees = interval(self, "degrees", (-degrees, degrees) if np.ndim(degrees) == 0 else degrees)
        self.translate = [interval(self, "translate", (-share, share), -1, 1) for share in translate or (0, 0)]
        self.scale = interval(self, "scale", scale or (1, 1), 1e-9)
        self.shear = [interval(self, "shear", bounds) for bounds in (shear[:2], shear[2:] or (0, 0))]
        self.interpolation, self.fill, self.center = _interpolation(interpolation), fill, center
        if self.interpolation == "bicubic":
            raise ValueError(f"{type(self).__name__}: interpolation must be nearest or bilinear")

    def _sources(self, x: np.ndarray, y: np.ndarray, size: Sequence[int], draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        """For each image, the positions that the output pixels at x and y show."""
        height, width = size
        ranges = (self.degrees, *self.shear, *self.translate, self.scale)
        *angles, shift_x, shift_y, scale = map(between, ranges, draw(6)[..., None, None])
        turn, shear_x, shear_y = np.radians(angles)
        turn *= self._clockwise
        centre_x, centre_y = np.subtract(self.center or (width / 2, height / 2), 0.5)
        # From each output pixel back to its source: the steps are undone, last first.
        x = (x - centre_x - np.rint(shift_x * width)) / scale
        y = (y - centre_y - np.rint(shift_y * height)) / scale
        x, y = np.cos(turn) * x + np.sin(turn) * y, np.cos(turn) * y - np.sin(turn) * x
        y = y + np.tan(shear_y) * x
        x = x + np.tan(shear_x) * y
        return x + centre_x, y + centre_y

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        x, y = self._sources(np.arange(images.shape[3]), np.arange(images.shape[2])[:, None], images.shape[2:], draw)
        return _read_at(images, y, x, self.interpolation == "bilinear", self.fill)

    def _of_image(self, image: Any, draws: Callable[[int], Draw]) -> Any:
        if is_pil(image) and image.mode == "P" and self.interpolation != "nearest":  # indices cannot be blended
            return self._with(interpolation="nearest")._of_image(image, draws)
        return super()._of_image(image, draws)

    def move_points(self, points: np.ndarray, size: tuple[int, int], draw: Draw) -> np.ndarray:
        # Three pixels fix the affine map back to the source. A pixel's centre lies half a pixel from its corner.
        origin, *axes = np.reshape(self._sources(np.array([0, 1, 0]), np.array([0, 0, 1]), size, draw), (2, 3)).T
        return (points - 0.5 - origin) @ np.linalg.inv(axes - origin) + 0.5


class RandomRotation(RandomAffine):
    """Turn anticlockwise by an angle from `degrees`: (low, high), or one number for ± that. The size stays."""

    _clockwise = -1

    def __init__(
        self,
        degrees: Any,
        interpolation: Interpolation = "nearest",
        *,
        center: Sequence[float] | None = None,
        fill: Fill = 0,
    ) -> None:
        super().__init__(degrees, interpolation=interpolation, fill=fill, center=center)
