"""Transforms that read an image between its pixels: resizing and affine maps."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import Tensor
from autodiff.conventions import pytorch

from .base import (
    Draw,
    Fill,
    Pixels,
    Transform,
    between,
    interval,
    is_deep,
    is_pil,
    pair,
    pillow,
    probability,
    rounded_to,
    shared_draw,
    size_of,
)
from .cropping import random_boxes

__all__ = ["InterpolationMode", "RandomAffine", "RandomPerspective", "RandomResizedCrop", "RandomRotation", "Resize"]


class InterpolationMode(enum.StrEnum):
    """How to read between pixels. The filters are Pillow's, which smooth when they shrink an image."""

    NEAREST = "nearest"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    NEAREST_EXACT = "nearest-exact"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"


# A member, its value, or Pillow's number for it.
Interpolation = InterpolationMode | str | int


def _interpolation(mode: Any) -> InterpolationMode:
    return InterpolationMode(
        dict(enumerate(["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"])).get(mode, mode)
    )


def _cubic(distance: np.ndarray) -> np.ndarray:
    near, far = (1.5 * distance - 2.5) * distance**2 + 1, -0.5 * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, far * (distance < 2))


# Each filter's reach, and its weight by a pixel's offset.
_FILTERS: dict[str, tuple[float, Callable]] = {
    "bilinear": (1, lambda x: np.maximum(1 - abs(x), 0)),
    "bicubic": (2, lambda x: _cubic(abs(x))),
    "box": (0.5, lambda x: 1.0 * ((x > -0.5) & (x <= 0.5))),
    "hamming": (1, lambda x: np.sinc(x) * (0.54 + 0.46 * np.cos(np.pi * x)) * (abs(x) < 1)),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3) * (abs(x) < 3)),
}


def _resample_rows(
    images: np.ndarray, start: np.ndarray, length: np.ndarray, size: int, mode: str, antialias: bool
) -> np.ndarray:
    """`size` rows from `length` (N,) rows at `start` (N,), of images (N, rows, columns, C)."""
    each, start, length = np.arange(len(images))[:, None], start[:, None], length[:, None]
    centres = (np.arange(size) + 0.5) * length / size
    if mode == "nearest-corner":  # PyTorch's "nearest", which works in float32
        corners = np.arange(size, dtype=np.float32) * (length / size).astype(np.float32)
        return images[each, start + corners.astype(np.intp)]
    if mode.startswith("nearest"):
        return images[each, start + centres.astype(np.intp)]
    stretch = np.maximum(length / size, 1) if antialias else np.ones(length.shape)
    reach = stretch * _FILTERS[mode][0]
    taps = np.floor(centres - reach + 0.5).astype(np.intp) + np.arange(math.ceil(2 * reach.max()))[:, None, None]
    weights = _FILTERS[mode][1]((taps + 0.5 - centres) / stretch) * ((taps >= 0) & (taps < length))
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

    @property
    def _serves_batches(self) -> bool:
        """Not where pictures and tensors are resized differently, since a batch does not say which it holds."""
        return not (pytorch.torchvision_images and self.interpolation == "nearest")

    def _of_image(self, image: Any, draws: Callable[[int], Draw]) -> Any:
        if isinstance(image, Tensor) and not self._serves_batches:
            return self._with(interpolation="nearest-corner")._of_image(image, draws)
        if not is_pil(image) or is_deep(image):
            return super()._of_image(image, draws)
        # Pillow is much faster on photographs, and knows palettes and transparency.
        boxes, size = self._plan(1, image.height, image.width, draws(1))
        top, left, height, width = boxes[:, 0].tolist()
        box = image.crop((left, top, left + width, top + height))
        return box.resize(size[::-1], pillow().Resampling[self.interpolation.name.removesuffix("_EXACT")])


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

    @staticmethod
    def get_params(img: Any, scale: Sequence[float], ratio: Sequence[float]) -> tuple[int, ...]:
        """The top, left, height and width of a box, for `functional.resized_crop`."""
        return tuple(RandomResizedCrop(1, scale, ratio)._plan(1, *size_of(img), shared_draw(1))[0][:, 0].tolist())

    def _plan(self, count: int, height: int, width: int, draw: Draw) -> tuple[np.ndarray, tuple[int, int]]:
        largest = min(height, round(width / self.ratio[0]) or 1), min(width, round(height * self.ratio[1]) or 1)
        return random_boxes(height, width, self.scale, self.ratio, largest, draw), self.size


def read_at(images: np.ndarray, y: np.ndarray, x: np.ndarray, bilinear: bool, fill: Fill) -> np.ndarray:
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


def blends(transform: Any) -> bool:
    """Whether a transform that reads at any position does so bilinearly, and not at the nearest pixel."""
    if (mode := _interpolation(transform.interpolation)) not in ("nearest", "bilinear"):
        raise ValueError(f"{type(transform).__name__}: interpolation must be nearest or bilinear")
    return mode == "bilinear"


class Warp(Transform):
    """Moves the pixels of each image by a projective map. Define `_matrices`."""

    # Whether the image grows to hold all that has moved.
    expand = False

    def __init__(self, interpolation: Interpolation, fill: Fill | None) -> None:
        self.interpolation, self.fill = _interpolation(interpolation), 0 if fill is None else fill
        blends(self)

    def _matrices(self, size: Sequence[int], draw: Draw) -> np.ndarray:
        """(N, 3, 3) maps from a new point (x, y, 1) back to its source. The first pixel's centre is at (0.5, 0.5)."""
        raise NotImplementedError

    @property
    def _serves_batches(self) -> bool:
        return not self.expand

    def _plan(self, size: Sequence[int], draw: Draw) -> tuple[np.ndarray, Sequence[int]]:
        """The maps, and the new height and width."""
        matrices, (height, width) = self._matrices(size, draw), size
        if not self.expand:
            return matrices, size
        corners = _mapped(np.linalg.inv(matrices[0]), np.array([(0, 0), (width, 0), (0, height), (width, height)]))
        across, down = np.ceil(corners.max(0) - 1e-4) - np.floor(corners.min(0) + 1e-4)
        return matrices @ _shifts((width - across) / 2, (height - down) / 2), (int(down), int(across))

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        matrices, (height, width) = self._plan(images.shape[2:], draw)
        rows = matrices.transpose(1, 2, 0)[..., None, None]
        x, y, depth = (a * (np.arange(width) + 0.5) + (b * (np.arange(height)[:, None] + 0.5) + c) for a, b, c in rows)
        return read_at(images, y / depth - 0.5, x / depth - 0.5, blends(self), self.fill)

    def _of_image(self, image: Any, draws: Callable[[int], Draw]) -> Any:
        if is_pil(image) and image.mode == "P" and self.interpolation != "nearest":  # indices cannot be blended
            return self._with(interpolation="nearest")._of_image(image, draws)
        return super()._of_image(image, draws)

    def move_points(self, points: np.ndarray, size: tuple[int, int], draw: Draw) -> np.ndarray:
        return _mapped(np.linalg.inv(self._plan(size, draw)[0][0]), points)


def _mapped(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    moved = points @ matrix[:, :2].T + matrix[:, 2]
    return moved[:, :2] / moved[:, 2:]


def _affine(*entries: Any) -> np.ndarray:
    """Matrices (..., 3, 3), given the six entries of their first two rows."""
    stacked = np.stack(np.broadcast_arrays(*entries, 0.0, 0.0, 1.0), -1)
    return stacked.reshape(*stacked.shape[:-1], 3, 3)


def _shifts(x: Any, y: Any) -> np.ndarray:
    return _affine(1, 0, x, 0, 1, y)


def affine_matrices(size: Sequence[int], center: Any, degrees: Any, shift: Any, scale: Any, shear: Any) -> np.ndarray:
    """The maps of a `Warp` that shears, turns clockwise, scales and shifts. They undo those steps, last first."""
    x, y = (size[1] / 2, size[0] / 2) if center is None else center
    cos, sin, slopes = (
        np.cos(np.radians(degrees)) / scale,
        np.sin(np.radians(degrees)) / scale,
        np.tan(np.radians(shear)),
    )
    unsheared = _affine(1, slopes[0], 0, 0, 1, 0) @ _affine(1, 0, 0, slopes[1], 1, 0)
    return _shifts(x, y) @ unsheared @ _affine(cos, sin, 0, -sin, cos, 0) @ _shifts(-x - shift[0], -y - shift[1])


def perspective_matrices(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The maps of a `Warp` that takes four points (N, 4, 2) to four others."""
    (x, y), (u, v) = np.moveaxis(ends, -1, 0), np.moveaxis(starts, -1, 0)
    one, zero = np.ones(x.shape), np.zeros(x.shape)
    for_u = np.stack([x, y, one, zero, zero, zero, -u * x, -u * y], -1)
    for_v = np.stack([zero, zero, zero, x, y, one, -v * x, -v * y], -1)
    entries = np.linalg.pinv(np.concatenate([for_u, for_v], 1)) @ np.concatenate([u, v], 1)[..., None]
    return np.concatenate([entries[..., 0], one[:, :1]], 1).reshape(-1, 3, 3)


class RandomAffine(Warp):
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
        fill: Fill | None = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        shear = (0, 0) if shear is None else (-shear, shear) if np.ndim(shear) == 0 else shear
        self.degrees = interval(self, "degrees", (-degrees, degrees) if np.ndim(degrees) == 0 else degrees)
        self.translate = [interval(self, "translate", (-share, share), -1, 1) for share in translate or (0, 0)]
        self.scale = interval(self, "scale", scale or (1, 1), 1e-9)
        self.shear = [interval(self, "shear", bounds) for bounds in (shear[:2], shear[2:] or (0, 0))]
        self.center = center
        super().__init__(interpolation, fill)

    @staticmethod
    def get_params(degrees: Any, translate: Any, scale_ranges: Any, shears: Any, img_size: Sequence[int]) -> tuple:
        """An angle, a shift, a scale and two shears, for `functional.affine`. `img_size` is (W, H)."""
        moves = RandomAffine(degrees, translate, scale_ranges, shears)._moves(img_size[::-1], shared_draw(1))
        angle, shift, scale, shear = (np.squeeze(values, -1).tolist() for values in moves)
        return angle, tuple(map(int, shift)), scale, tuple(shear)

    def _moves(self, size: Sequence[int], draw: Draw) -> tuple:
        ranges = (self.degrees, *self.shear, *self.translate, self.scale)
        turn, shear_x, shear_y, shift_x, shift_y, scale = map(between, ranges, draw(6))
        return self._clockwise * turn, np.rint([shift_x * size[1], shift_y * size[0]]), scale, [shear_x, shear_y]

    def _matrices(self, size: Sequence[int], draw: Draw) -> np.ndarray:
        return affine_matrices(size, self.center, *self._moves(size, draw))


class RandomRotation(RandomAffine):
    """Turn anticlockwise by an angle from `degrees`: (low, high), or one number for ± that.

    With `expand`, the image grows to hold its corners.
    """

    _clockwise = -1

    def __init__(
        self,
        degrees: Any,
        interpolation: Interpolation = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Fill | None = 0,
    ) -> None:
        self.expand = expand
        super().__init__(degrees, interpolation=interpolation, fill=fill, center=center)

    @staticmethod
    def get_params(degrees: Sequence[float]) -> float:  # type: ignore[override]
        """An angle, for `functional.rotate`."""
        return between(degrees, shared_draw(1)(1)).item()


def _corner_pixels(size: Sequence[int]) -> np.ndarray:
    return np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * (size[1] - 1, size[0] - 1)


class RandomPerspective(Warp):
    """With probability `p`, move each corner inwards by up to `distortion_scale` times half of the sides."""

    def __init__(
        self, distortion_scale: float = 0.5, p: float = 0.5, interpolation: Interpolation = "bilinear", fill: Fill = 0
    ) -> None:
        self.distortion_scale = interval(self, "distortion_scale", (0, distortion_scale), 0, 1)[1]
        self.p = probability(self, p)
        super().__init__(interpolation, fill)

    @staticmethod
    def get_params(width: int, height: int, distortion_scale: float) -> tuple[list, list]:
        """The four corners and where they go, for `functional.perspective`."""
        ends = RandomPerspective(distortion_scale)._ends((height, width), shared_draw(1))
        return _corner_pixels((height, width)).tolist(), ends[0].astype(int).tolist()

    def _ends(self, size: Sequence[int], draw: Draw) -> np.ndarray:
        reach, corners = np.floor(self.distortion_scale * (np.array(size[::-1]) // 2)) + 1, _corner_pixels(size)
        return corners + np.where(corners, -1, 1) * np.floor(draw(8).T.reshape(-1, 4, 2) * reach)

    def _matrices(self, size: Sequence[int], draw: Draw) -> np.ndarray:
        ends = self._ends(size, draw)
        matrices = perspective_matrices(np.broadcast_to(_corner_pixels(size), ends.shape), ends)
        return np.where(draw(1)[0, :, None, None] < self.p, matrices, np.eye(3))
