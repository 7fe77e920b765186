"""Looking at batches of images."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

import autodiff as ad
from autodiff.core import Operand, Tensor, wrap
from autodiff.counts import require_count
from autodiff.serialization import File, replacing

from .transforms.base import pillow, white_of

__all__ = ["make_grid", "save_image"]


def _stretched(images: np.ndarray, value_range: tuple[float, float] | None, each: bool) -> np.ndarray:
    images, axes = images.astype(np.result_type(images, np.float32)), (1, 2, 3) if each else None
    low, high = value_range or (images.min(axes, keepdims=True), images.max(axes, keepdims=True))
    return ((images.clip(low, high) - low) / np.maximum(high - low, 1e-5)).astype(images.dtype)


def make_grid(
    tensor: Operand,
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    value_range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0.0,
) -> Tensor:
    """Images (N, C, H, W), or a list of them, as one image with `nrow` to a row. Grey becomes 3 channels.

    `normalize` maps `value_range` to [0, 1]: by default the range of all the images or, with `scale_each`, of each.
    """
    require_count("make_grid", "nrow", nrow)
    require_count("make_grid", "padding", padding, least=0)
    images = (ad.stack(tensor) if isinstance(tensor, list | tuple) else ad.as_tensor(tensor)).numpy()
    if not 2 <= images.ndim <= 4 or not images.size:
        raise ValueError(f"make_grid: expected images (N, C, H, W), (C, H, W) or (H, W), got shape {images.shape}")
    images = images.reshape((1, 1, *images.shape)[-4:])
    images = images.repeat(3 if images.shape[1] == 1 else 1, 1)
    images = _stretched(images, value_range, scale_each) if normalize else images
    if len(images) == 1:
        return wrap(images[0])
    columns, (channels, height, width) = min(nrow, len(images)), images.shape[1:]
    down, across = height + padding, width + padding
    shape = (channels, math.ceil(len(images) / columns) * down + padding, columns * across + padding)
    grid = np.full(shape, pad_value, images.dtype)
    for number, image in enumerate(images):
        top, left = number // columns * down + padding, number % columns * across + padding
        grid[:, top : top + height, left : left + width] = image
    return wrap(grid)


def save_image(tensor: Operand, fp: File, format: str | None = None, **options: Any) -> None:
    """Write `make_grid(tensor, **options)` to an 8-bit image file, from floats in [0, 1], uint8 or uint16."""
    grid = make_grid(tensor, **options).numpy()
    pixels = np.nan_to_num(grid * (255 / white_of(grid.dtype)) + 0.5).clip(0, 255).astype(np.uint8)
    image = pillow().fromarray(pixels.transpose(1, 2, 0))
    if not isinstance(fp, str | os.PathLike):
        image.save(fp, format)
        return
    format = format or pillow().registered_extensions().get(Path(fp).suffix.lower())
    if format is None:
        raise ValueError(f"save_image: the ending of {fp} names no image format")
    with replacing(fp) as file:
        image.save(file, format)
