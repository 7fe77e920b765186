"""Transforms of pixel values."""

from collections.abc import Callable
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor, dtypes, kernels
from autodiff.core import wrap

from .base import Draw, Fill, Transform, between, interval, is_pil, probability, rounded_to, shared_draw

__all__ = ["ColorJitter", "Grayscale", "Normalize", "RandomGrayscale"]


class Normalize(Transform):
    """(image - mean) / std, with one number or one for each channel. It takes floats, and passes gradients."""

    keeps_geometry = True

    def __init__(self, mean: Fill, std: Fill, inplace: bool = False) -> None:
        if not np.all(std):
            raise ValueError(f"Normalize: std cannot be 0, got {std}")
        self.mean, self.std = mean, std

    def _statistics(self, images: Any) -> list[np.ndarray]:
        if images.dtype not in dtypes.FLOATING:
            raise TypeError(f"Normalize: expected floats, got {images.dtype}; put ToTensor before it")
        statistics = [np.array(values, images.dtype).reshape(-1, 1, 1) for values in (self.mean, self.std)]
        if images.ndim < 3 or any(len(values) not in (1, images.shape[-3]) for values in statistics):
            raise ValueError(
                f"Normalize: mean {self.mean} and std {self.std} do not fit (C, H, W) = {images.shape[-3:]}"
            )
        return statistics

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        mean, std = self._statistics(images)
        result = np.subtract(images, mean, out=kernels.empty(images.shape, images.dtype))
        return np.divide(result, std, out=result)

    def _of_image(self, image: Any, draws: Callable[[int], Draw]) -> Tensor:
        if not isinstance(image, Tensor):
            raise TypeError(f"Normalize: expected a tensor, got a {type(image).__name__}; put ToTensor before it")
        if not image.requires_grad and image._trace is None:
            return wrap(self.apply(image._values("Normalize"), draws(1)))
        mean, std = self._statistics(image)
        return ad.div(image - mean, std)


def _grey(images: np.ndarray) -> np.ndarray:
    """Luma (N, 1, H, W), by the weights of ITU-R 601."""
    if images.shape[1] not in (1, 3):
        raise ValueError(f"colour transforms need 1 or 3 channels, got {images.shape[1]}")
    return images if images.shape[1] == 1 else 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


class Recolouring(Transform):
    """A change of grey or RGB levels."""

    keeps_geometry = True

    def _of_image(self, image: Any, draws: Callable[[int], Draw]) -> Any:
        in_other_terms = is_pil(image) and image.mode in ("P", "CMYK", "YCbCr", "HSV")
        return super()._of_image(image.convert("RGB") if in_other_terms else image, draws)


class Grayscale(Recolouring):
    """The brightness of an image, in 1 channel or in 3 equal ones."""

    def __init__(self, num_output_channels: int = 1) -> None:
        if num_output_channels not in (1, 3):
            raise ValueError(f"Grayscale: num_output_channels must be 1 or 3, got {num_output_channels}")
        self.num_output_channels = num_output_channels

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        return rounded_to(_grey(images), images.dtype).repeat(self.num_output_channels, 1)


class RandomGrayscale(Recolouring):
    """With probability `p`, the brightness in every channel."""

    def __init__(self, p: float = 0.1) -> None:
        self.p = probability(self, p)

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        chosen, result = draw(1)[0] < self.p, images.copy()
        result[chosen] = rounded_to(_grey(images[chosen]), images.dtype)
        return result


def brightened(images: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """A blend of float images with black, which a factor of 0 gives."""
    return images * factor


def contrasted(images: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """A blend with each image's mean grey."""
    return images * factor + _grey(images).mean((1, 2, 3), keepdims=True) * (1 - factor)


def saturated(images: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """A blend with the images in grey."""
    return images * factor + _grey(images) * (1 - factor)


def _hue(images: np.ndarray, turns: np.ndarray) -> np.ndarray:
    if images.shape[1] == 1:
        return images
    red, green, blue = np.split(images, 3, axis=1)
    value = images.max(1, keepdims=True)
    chroma = value - images.min(1, keepdims=True)
    # The hue, in sixths of a turn, times the chroma.
    hue = np.select([value == red, value == green], [green - blue, blue - red + 2 * chroma], red - green + 4 * chroma)
    phase = hue / np.where(chroma > 0, chroma, 1) + 6 * turns + np.array([5, 3, 1], images.dtype)[:, None, None]
    phase -= 6 * np.floor(phase / 6)
    return value - chroma * np.minimum(phase, 4 - phase).clip(0, 1)


class ColorJitter(Recolouring):
    """Random changes, in a random order. Each is a range, or a number for 1 ± that; for `hue`, ± that many turns."""

    def __init__(self, brightness: Any = 0, contrast: Any = 0, saturation: Any = 0, hue: Any = 0) -> None:
        self.brightness = self._factors("brightness", brightness)
        self.contrast = self._factors("contrast", contrast)
        self.saturation = self._factors("saturation", saturation)
        self.hue = interval(self, "hue", hue if np.ndim(hue) else (-hue, hue), -0.5, 0.5) if hue else None

    @staticmethod
    def get_params(brightness: Any, contrast: Any, saturation: Any, hue: Any) -> tuple:
        """An order of the four changes, and an amount from each range that is not None."""
        order, uniform = np.split(shared_draw(1)(8)[:, 0], 2)
        pairs = zip((brightness, contrast, saturation, hue), uniform, strict=True)
        return ad.tensor(order.argsort()), *(bounds and float(between(bounds, own)) for bounds, own in pairs)

    def _factors(self, name: str, amount: Any) -> tuple[float, float] | None:
        bounds = amount if np.ndim(amount) else (max(1 - amount, 0), 1 + amount)
        return interval(self, name, bounds, 0) if amount else None

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        ranges = {brightened: self.brightness, contrasted: self.contrast, saturated: self.saturation, _hue: self.hue}
        changes = [(change, bounds) for change, bounds in ranges.items() if bounds]
        white = np.iinfo(images.dtype).max if images.dtype in dtypes.INTEGER else 1
        result = images.astype(np.result_type(images, np.float32))
        # Signed values far outside [0, 1] are measurements, which have no black or white to be clipped to.
        is_signed = images.dtype in dtypes.SIGNED_INTEGER or images.dtype not in dtypes.INTEGER
        unbounded = is_signed & (abs(result - 0.5) > 1).any((1, 2, 3), keepdims=True)
        low, high = (np.where(unbounded, *ends).astype(result.dtype) for ends in ((-np.inf, 0), (np.inf, white)))
        amounts, order = np.split(draw(2 * len(changes)), 2)
        for turn in order.argsort(0):
            for number, (change, bounds) in enumerate(changes):
                if (chosen := turn == number).any():
                    amount = between(bounds, amounts[number, chosen, None, None, None]).astype(result.dtype)
                    result[chosen] = change(result[chosen], amount).clip(low[chosen], high[chosen])
        return rounded_to(result, images.dtype)
