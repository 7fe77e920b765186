"""Transforms of an image's tones and sharpness. Each function takes images (N, C, H, W), and amounts (N, 1, 1, 1)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff import dtypes

from .base import Draw, Pixels, Transform, between, interval, pair, probability, rounded_to, shared_draw
from .colour import Recolouring

__all__ = [
    "ConvertImageDtype", "GaussianBlur", "RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize",
    "RandomInvert", "RandomPosterize", "RandomSolarize",
]  # fmt: skip


def white(dtype: np.dtype) -> int:
    """The brightest level of a dtype."""
    return int(np.iinfo(dtype).max) if dtype in dtypes.INTEGER else 1


def as_levels(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Computed pixels, between black and white, in an image's own dtype."""
    return rounded_to(values.clip(0, white(dtype)), dtype)


def _require_bytes(images: np.ndarray, name: str) -> None:
    if images.dtype != np.uint8:
        raise TypeError(f"{name}: expected uint8 levels, got {images.dtype}; put it before ToTensor")


def inverted(images: np.ndarray) -> np.ndarray:
    """The negative."""
    return white(images.dtype) - images


def posterized(images: np.ndarray, bits: Any) -> np.ndarray:
    """Only the highest `bits` of each level."""
    _require_bytes(images, "posterize")
    if np.min(bits) < 0 or np.max(bits) > 8:
        raise ValueError(f"posterize: bits must be from 0 to 8, got {bits}")
    return images & np.asarray(256 - 2.0 ** (8 - bits)).astype(np.uint8)


def solarized(images: np.ndarray, threshold: Any) -> np.ndarray:
    """The negative of the levels from `threshold` up."""
    return np.where(images >= threshold, inverted(images), images)


def sharpened(images: np.ndarray, factor: Any) -> np.ndarray:
    """A blend with the smoothed image: 0 gives that, 1 the image, and 2 a sharper one. The border stays."""
    result, (height, width) = images.astype(np.result_type(images, np.float32)), images.shape[2:]
    if min(height, width) > 2:
        inner = result[..., 1:-1, 1:-1]
        around = sum(result[..., i : height - 2 + i, j : width - 2 + j] for i in range(3) for j in range(3))
        inner[...] = factor * inner + (1 - factor) * rounded_to((around + 4 * inner) / 13, images.dtype)
    return as_levels(result, images.dtype)


def stretched(images: np.ndarray) -> np.ndarray:
    """Each channel, mapped from its own range to black and white."""
    low, high = images.min((2, 3), keepdims=True), images.max((2, 3), keepdims=True)
    spread = (images - low) * (white(images.dtype) / np.where(high > low, high - low, 1))
    return np.where(high > low, as_levels(spread, images.dtype), images)


def equalized(images: np.ndarray) -> np.ndarray:
    """Each channel, with about as many pixels at every level."""
    _require_bytes(images, "equalize")
    result = images.copy()
    for channel in result.reshape(-1, *images.shape[2:]):
        counts = np.bincount(channel.ravel())
        if step := (channel.size - counts[-1]) // 255:
            channel[...] = ((counts.cumsum() - counts + step // 2) // step).clip(max=255)[channel]
    return result


def blurred(images: np.ndarray, kernel_size: Sequence[int], sigmas: Sequence[Any]) -> np.ndarray:
    """A Gaussian filter, with an odd size and a deviation across and then down. The border is reflected."""
    if any(taps % 2 == 0 for taps in kernel_size):
        raise ValueError(f"a blur's kernel_size must be odd, got {kernel_size}")
    result = images.astype(np.result_type(images, np.float32))
    for taps, sigma in zip(kernel_size, sigmas, strict=True):
        weights = np.exp(-0.5 * ((np.arange(taps) - taps // 2).reshape(-1, 1, 1, 1, 1) / sigma) ** 2)
        padded = np.pad(result, [(0, 0)] * 3 + [(taps // 2,) * 2], "reflect")
        weights = (weights / weights.sum(0)).astype(result.dtype)
        total: Any = sum(weight * padded[..., i : i + result.shape[3]] for i, weight in enumerate(weights))
        result = total.swapaxes(2, 3)
    return rounded_to(result, images.dtype)


class _Sometimes(Recolouring):
    def __init__(self, p: float = 0.5) -> None:
        self.p = probability(self, p)

    def _changed(self, images: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        chosen, result = draw(1)[0] < self.p, images.copy()
        result[chosen] = self._changed(images[chosen])
        return result


class RandomInvert(_Sometimes):
    """With probability `p`, the negative."""

    _changed = staticmethod(inverted)


class RandomAutocontrast(_Sometimes):
    """With probability `p`, stretch each channel from black to white."""

    _changed = staticmethod(stretched)


class RandomEqualize(_Sometimes):
    """With probability `p`, flatten the histogram of each channel of a uint8 image."""

    _changed = staticmethod(equalized)


class RandomPosterize(_Sometimes):
    """With probability `p`, keep only the highest `bits` of a uint8 image."""

    def __init__(self, bits: int, p: float = 0.5) -> None:
        self.bits, self.p = bits, probability(self, p)

    def _changed(self, images: np.ndarray) -> np.ndarray:
        return posterized(images, self.bits)


class RandomSolarize(_Sometimes):
    """With probability `p`, invert the levels from `threshold` up."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        self.threshold, self.p = threshold, probability(self, p)

    def _changed(self, images: np.ndarray) -> np.ndarray:
        if self.threshold > white(images.dtype) + 1:
            raise ValueError(f"RandomSolarize: no {images.dtype} level reaches the threshold {self.threshold}")
        return solarized(images, self.threshold)


class RandomAdjustSharpness(_Sometimes):
    """With probability `p`, blur (a factor below 1) or sharpen (above 1)."""

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        self.sharpness_factor, self.p = sharpness_factor, probability(self, p)

    def _changed(self, images: np.ndarray) -> np.ndarray:
        return sharpened(images, self.sharpness_factor)


class GaussianBlur(Recolouring):
    """Blur with a kernel of an odd size, or (across, down), and a deviation `sigma` or one from that range."""

    def __init__(self, kernel_size: Pixels, sigma: Any = (0.1, 2.0)) -> None:
        self.kernel_size = pair(self, kernel_size)
        self.sigma = interval(self, "sigma", sigma if np.ndim(sigma) else (sigma, sigma), 1e-9)

    @staticmethod
    def get_params(sigma_min: float, sigma_max: float) -> float:
        """A deviation, for `functional.gaussian_blur`."""
        return between((sigma_min, sigma_max), shared_draw(1)(1)).item()

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        return blurred(images, self.kernel_size, [between(self.sigma, draw(1)).reshape(-1, 1, 1, 1)] * 2)


class ConvertImageDtype(Transform):
    """To another dtype, in which white is 1 for floats, and the largest value for integers."""

    keeps_geometry = True

    def __init__(self, dtype: Any = dtypes.float32) -> None:
        self.dtype = dtypes.as_dtype(dtype)

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        before, after = white(images.dtype), white(self.dtype)
        if self.dtype not in dtypes.INTEGER:
            return (images.astype(np.result_type(images, self.dtype, np.float32)) / before).astype(self.dtype)
        if images.dtype not in dtypes.INTEGER:
            # Every level gets an equal share of [0, 1].
            return (images.astype(np.float64) * np.nextafter(after + 1 - 1e-3, 0)).astype(self.dtype)
        if before > after:
            return (images // ((before + 1) // (after + 1))).astype(self.dtype)
        return images.astype(self.dtype) * ((after + 1) // (before + 1))
