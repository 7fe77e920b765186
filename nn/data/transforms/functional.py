"""The transforms as functions that draw nothing, so that an image and its mask can share one change."""

from collections.abc import Callable, Sequence

import numpy as np

from autodiff import Tensor

from .base import Draw, Fill, Image, PILToTensor, Pixels, ToPILImage, ToTensor, Transform
from .colour import ColorJitter, Grayscale, Normalize
from .cropping import CenterCrop, Pad, _padded
from .warping import Interpolation, RandomRotation, Resize

# Objects and not functions, so that a data set that is given one still transforms whole batches.
to_tensor, pil_to_tensor, to_pil_image = ToTensor(), PILToTensor(), ToPILImage()


class _Fixed(Transform):
    """A function of a batch (N, C, H, W), for every kind of image."""

    def __init__(self, change: Callable[[np.ndarray], np.ndarray]) -> None:
        self.change = change

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        return self.change(images)


def _without_draws(transform: Transform, img: Image) -> Image:
    """A random transform whose ranges are single values."""
    return _Fixed(lambda images: transform.apply(images, lambda k: np.zeros((k, len(images)))))(img)


def normalize(tensor: Tensor, mean: Sequence[float], std: Sequence[float], inplace: bool = False) -> Tensor:
    """See `Normalize`."""
    return Normalize(mean, std, inplace)(tensor)


def resize(
    img: Image,
    size: Pixels,
    interpolation: Interpolation = "bilinear",
    max_size: int | None = None,
    antialias: bool = True,
) -> Image:
    """See `Resize`."""
    return Resize(size, interpolation, max_size, antialias)(img)


def pad(img: Image, padding: Pixels, fill: Fill = 0, padding_mode: str = "constant") -> Image:
    """See `Pad`."""
    return Pad(padding, fill, padding_mode)(img)


def center_crop(img: Image, output_size: Pixels) -> Image:
    """See `CenterCrop`."""
    return CenterCrop(output_size)(img)


def crop(img: Image, top: int, left: int, height: int, width: int) -> Image:
    """A window of the image; what lies outside it is 0."""

    def window(images: np.ndarray) -> np.ndarray:
        overhang = -left, -top, left + width - images.shape[3], top + height - images.shape[2]
        padded = _padded(images, [max(side, 0) for side in overhang])
        return padded[..., max(top, 0) :, max(left, 0) :][..., :height, :width]

    return _Fixed(window)(img)


def hflip(img: Image) -> Image:
    """Swap left and right."""
    return _Fixed(lambda images: images[..., ::-1])(img)


def vflip(img: Image) -> Image:
    """Swap top and bottom."""
    return _Fixed(lambda images: images[..., ::-1, :])(img)


def rotate(
    img: Image,
    angle: float,
    interpolation: Interpolation = "nearest",
    *,
    center: Sequence[float] | None = None,
    fill: Fill = 0,
) -> Image:
    """Turn by `angle` degrees, anticlockwise."""
    return _without_draws(RandomRotation((angle, angle), interpolation, center=center, fill=fill), img)


def rgb_to_grayscale(img: Image, num_output_channels: int = 1) -> Image:
    """See `Grayscale`."""
    return Grayscale(num_output_channels)(img)


def adjust_brightness(img: Image, brightness_factor: float) -> Image:
    """Blend with black: 0 gives black, and 1 the image."""
    return _without_draws(ColorJitter(brightness=(brightness_factor,) * 2), img)


def adjust_contrast(img: Image, contrast_factor: float) -> Image:
    """Blend with the mean grey: 0 gives that, and 1 the image."""
    return _without_draws(ColorJitter(contrast=(contrast_factor,) * 2), img)


def adjust_saturation(img: Image, saturation_factor: float) -> Image:
    """Blend with the image in grey: 0 gives that, and 1 the image."""
    return _without_draws(ColorJitter(saturation=(saturation_factor,) * 2), img)


def adjust_hue(img: Image, hue_factor: float) -> Image:
    """Turn the hue by up to half a turn either way."""
    return _without_draws(ColorJitter(hue=(hue_factor,) * 2), img)
