"""The transforms as functions that draw nothing, so that an image and its mask can share one change."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import Tensor

from . import tones
from .base import Draw, Fill, Image, PILToTensor, Pixels, ToPILImage, ToTensor, Transform, is_pil, pair, size_of
from .colour import ColorJitter, Grayscale, Normalize, Recolouring
from .cropping import CenterCrop, Pad, _padded
from .warping import Interpolation, RandomRotation, Resize, Warp, affine_matrices, perspective_matrices
from .warping import InterpolationMode as InterpolationMode

# Objects and not functions, so that a data set that is given one still transforms whole batches.
to_tensor, pil_to_tensor = ToTensor(), PILToTensor()


class _Fixed(Transform):
    """A function of a batch (N, C, H, W), for every kind of image."""

    def __init__(self, change: Callable[[np.ndarray], np.ndarray]) -> None:
        self.change = change

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        return self.change(images)


class _FixedTones(_Fixed, Recolouring):
    """The same for a change of levels, which a palette's indices are not."""


class _FixedWarp(Warp):
    def __init__(self, matrix: np.ndarray, interpolation: Interpolation, fill: Fill | None) -> None:
        self.matrix = matrix.reshape(1, 3, 3)
        super().__init__(interpolation, fill)

    def _matrices(self, size: Sequence[int], draw: Draw) -> np.ndarray:
        return self.matrix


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
    expand: bool = False,
    center: Sequence[float] | None = None,
    fill: Fill | None = 0,
) -> Image:
    """Turn by `angle` degrees, anticlockwise."""
    return _without_draws(RandomRotation((angle, angle), interpolation, expand, center, fill), img)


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


def adjust_gamma(img: Image, gamma: float, gain: float = 1) -> Image:
    """gain * level ** gamma, where white is 1."""
    if gamma < 0:
        raise ValueError(f"adjust_gamma: gamma cannot be negative, got {gamma}")

    def curved(images: np.ndarray) -> np.ndarray:
        white = tones.white(images.dtype)
        return tones.as_levels(white * gain * (images / white) ** gamma, images.dtype)

    return _FixedTones(curved)(img)


def adjust_sharpness(img: Image, sharpness_factor: float) -> Image:
    """Blend with the smoothed image: 0 gives that, 1 the image, and 2 a sharper one."""
    return _without_draws(tones.RandomAdjustSharpness(sharpness_factor), img)


def invert(img: Image) -> Image:
    """The negative."""
    return _FixedTones(tones.inverted)(img)


def posterize(img: Image, bits: int) -> Image:
    """Keep the highest `bits` of a uint8 image."""
    return _without_draws(tones.RandomPosterize(bits), img)


def solarize(img: Image, threshold: float) -> Image:
    """Invert the levels from `threshold` up."""
    return _without_draws(tones.RandomSolarize(threshold), img)


def autocontrast(img: Image) -> Image:
    """Stretch each channel from black to white."""
    return _FixedTones(tones.stretched)(img)


def equalize(img: Image) -> Image:
    """Flatten the histogram of each channel of a uint8 image."""
    return _FixedTones(tones.equalized)(img)


def gaussian_blur(img: Image, kernel_size: Pixels, sigma: Fill | None = None) -> Image:
    """Blur with an odd size and a deviation, each one number or (across, down). By default that follows the size."""
    sizes = pair(gaussian_blur, kernel_size)
    sigmas = [0.15 * size + 0.35 for size in sizes] if sigma is None else np.broadcast_to(sigma, 2).tolist()
    if min(sigmas) <= 0:
        raise ValueError(f"gaussian_blur: sigma must be positive, got {sigma}")
    return _FixedTones(lambda images: tones.blurred(images, sizes, sigmas))(img)


def affine(
    img: Image,
    angle: float,
    translate: Sequence[float],
    scale: float,
    shear: float | Sequence[float],
    interpolation: Interpolation = "nearest",
    fill: Fill | None = None,
    center: Sequence[float] | None = None,
) -> Image:
    """Shear by degrees in x, or (x, y), turn clockwise and scale about `center`, and shift by pixels (x, y)."""
    if scale <= 0:
        raise ValueError(f"affine: scale must be positive, got {scale}")
    shears = (shear, 0) if np.ndim(shear) == 0 else np.broadcast_to(shear, 2)
    return _FixedWarp(affine_matrices(size_of(img), center, angle, translate, scale, shears), interpolation, fill)(img)


def perspective(
    img: Image, startpoints: Any, endpoints: Any, interpolation: Interpolation = "bilinear", fill: Fill | None = None
) -> Image:
    """Warp the image so that four points (x, y) go to four others."""
    starts, ends = (np.array(points, float).reshape(1, 4, 2) for points in (startpoints, endpoints))
    return _FixedWarp(perspective_matrices(starts, ends), interpolation, fill)(img)


def resized_crop(
    img: Image,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Pixels,
    interpolation: Interpolation = "bilinear",
    antialias: bool = True,
) -> Image:
    """`crop`, and then `resize`."""
    return resize(crop(img, top, left, height, width), size, interpolation, antialias=antialias)


def convert_image_dtype(image: Tensor, dtype: Any = np.float32) -> Tensor:
    """See `ConvertImageDtype`."""
    return tones.ConvertImageDtype(dtype)(image)


def to_pil_image(pic: Any, mode: str | None = None) -> Any:
    """See `ToPILImage`."""
    return ToPILImage(mode)(pic)


def get_dimensions(img: Any) -> list[int]:
    """[C, H, W] of an image."""
    if isinstance(img, Tensor):
        return [1, *img.shape][-3:]
    return [len(img.getbands()) if is_pil(img) else np.atleast_3d(img).shape[2], *size_of(img)]


def get_image_size(img: Any) -> list[int]:
    """[W, H] of an image."""
    return [*size_of(img)[::-1]]


to_grayscale = rgb_to_grayscale
