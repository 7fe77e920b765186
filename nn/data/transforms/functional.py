"""The transforms as functions that draw nothing, so that an image and its mask can share one change."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .base import Draw, PILToTensor, ToPILImage, ToTensor, Transform
from .colour import ColorJitter, Grayscale, Normalize
from .cropping import CenterCrop, Pad, _padded
from .warping import RandomRotation, Resize

to_tensor, pil_to_tensor, to_pil_image = ToTensor(), PILToTensor(), ToPILImage()


class _Fixed(Transform):
    """A function of a batch (N, C, H, W), for every kind of image."""

    def __init__(self, change: Callable[[np.ndarray], np.ndarray]) -> None:
        self.change = change

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        return self.change(images)


def _without_draws(transform: Transform, img: Any) -> Any:
    """A random transform whose ranges are single values."""
    return _Fixed(lambda images: transform.apply(images, lambda k: np.zeros((k, len(images)))))(img)


def normalize(tensor: Any, mean: Sequence[float], std: Sequence[float], inplace: bool = False) -> Any:
    """See `Normalize`."""
    return Normalize(mean, std, inplace)(tensor)


def resize(
    img: Any, size: Any, interpolation: Any = "bilinear", max_size: int | None = None, antialias: bool = True
) -> Any:
    """See `Resize`."""
    return Resize(size, interpolation, max_size, antialias)(img)


def pad(img: Any, padding: Any, fill: Any = 0, padding_mode: str = "constant") -> Any:
    """See `Pad`."""
    return Pad(padding, fill, padding_mode)(img)


def center_crop(img: Any, output_size: Any) -> Any:
    """See `CenterCrop`."""
    return CenterCrop(output_size)(img)


def crop(img: Any, top: int, left: int, height: int, width: int) -> Any:
    """A window of the image; what lies outside it is 0."""

    def window(images: np.ndarray) -> np.ndarray:
        overhang = -left, -top, left + width - images.shape[3], top + height - images.shape[2]
        padded = _padded(images, [max(side, 0) for side in overhang])
        return padded[..., max(top, 0) :, max(left, 0) :][..., :height, :width]

    return _Fixed(window)(img)


def hflip(img: Any) -> Any:
    """Swap left and right."""
    return _Fixed(lambda images: images[..., ::-1])(img)


def vflip(img: Any) -> Any:
    """Swap top and bottom."""
    return _Fixed(lambda images: images[..., ::-1, :])(img)


def rotate(img: Any, angle: float, interpolation: Any = "nearest", *, center: Any = None, fill: Any = 0) -> Any:
    """Turn by `angle` degrees, anticlockwise."""
    return _without_draws(RandomRotation((angle, angle), interpolation, center=center, fill=fill), img)


def rgb_to_grayscale(img: Any, num_output_channels: int = 1) -> Any:
    """See `Grayscale`."""
    return Grayscale(num_output_channels)(img)


def adjust_brightness(img: Any, brightness_factor: float) -> Any:
    """Blend with black: 0 gives black, and 1 the image."""
    return _without_draws(ColorJitter(brightness=(brightness_factor,) * 2), img)


def adjust_contrast(img: Any, contrast_factor: float) -> Any:
    """Blend with the mean grey: 0 gives that, and 1 the image."""
    return _without_draws(ColorJitter(contrast=(contrast_factor,) * 2), img)


def adjust_saturation(img: Any, saturation_factor: float) -> Any:
    """Blend with the image in grey: 0 gives that, and 1 the image."""
    return _without_draws(ColorJitter(saturation=(saturation_factor,) * 2), img)


def adjust_hue(img: Any, hue_factor: float) -> Any:
    """Turn the hue by up to half a turn either way."""
    return _without_draws(ColorJitter(hue=(hue_factor,) * 2), img)
