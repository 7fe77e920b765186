"""Image files as uint8 tensors (C, H, W), under the names of `torchvision.io`. Pillow decodes and encodes them."""

import enum
import importlib
import io
import os
from pathlib import Path
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor
from autodiff.lazy import optional_module

from .datasets.image_files import has_deep_colour, orientation_of, upright
from .transforms.base import is_deep, pillow

__all__ = [
    "ImageReadMode", "decode_gif", "decode_image", "decode_jpeg", "decode_png", "decode_webp", "encode_jpeg",
    "encode_png", "read_file", "read_image", "write_file", "write_jpeg", "write_png",
]  # fmt: skip
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP")


class ImageReadMode(enum.IntEnum):
    """The channels to decode to. Each mode's value is their number."""

    UNCHANGED, GRAY, GRAY_ALPHA, RGB, RGB_ALPHA = range(5)
    RGBA = RGB_ALPHA


Mode = ImageReadMode | str | int


def read_file(path: str | os.PathLike) -> Tensor:
    """A file's bytes, as a uint8 tensor."""
    return ad.from_numpy(np.fromfile(path, np.uint8))


def _bytes(data: Tensor) -> bytes:
    if data.dtype != ad.uint8 or data.ndim != 1:
        raise RuntimeError(f"expected a file's bytes as a row of uint8, got {data.dtype} of shape {data.shape}")
    return data.numpy().tobytes()


def write_file(filename: str | os.PathLike, data: Tensor) -> None:
    """Write a uint8 tensor of bytes."""
    Path(filename).write_bytes(_bytes(data))


def _deep_levels(image: Any, content: bytes, channels: int) -> np.ndarray:
    """(H, W, C) of a PNG file of 16 bits, whose colours Pillow would cut to 8."""
    if is_deep(image):
        levels = np.array(image).astype(np.uint16)[..., None]
    else:
        cv2 = optional_module("cv2", "detection", "colours of 16 bits need OpenCV")
        levels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
        levels = levels[..., {2: [2, 1, 0], 4: [0, 3], 6: [2, 1, 0, 3]}[content[25]]]  # by the header's colour type
    has_alpha, channels = levels.shape[2] % 2 == 0, channels or levels.shape[2]
    colours = levels[..., :-1] if has_alpha else levels
    alpha = levels[..., -1:] if has_alpha else np.full_like(levels[..., :1], 65535)
    if channels < 3 and colours.shape[2] == 3:
        colours = np.rint(colours @ [[0.299], [0.587], [0.114]]).astype(np.uint16)
    colours = np.broadcast_to(colours, (*levels.shape[:2], 1 if channels < 3 else 3))
    return colours if channels % 2 else np.concatenate([colours, alpha], 2)


def _levels(image: Any, content: bytes, channels: int) -> np.ndarray:
    """(H, W, C), or (frames, H, W, 3) of an animation."""
    if image.format == "GIF":
        frames = [
            np.array(frame.convert("RGB")) for frame in importlib.import_module("PIL.ImageSequence").Iterator(image)
        ]
        return np.stack(frames) if len(frames) > 1 else frames[0]
    if is_deep(image) or has_deep_colour(image, content):
        return _deep_levels(image, content, channels)
    wanted = ("L" if image.mode == "1" else image.mode, "L", "LA", "RGB", "RGBA")[channels]
    if wanted == "L":
        image.draft("L", None)  # JPEG holds its grey levels as they are
    if "transparency" in image.info and channels:
        image = image.convert("RGBA")
    levels = np.atleast_3d(np.array(image.convert(wanted)))
    return 255 - levels if wanted == "CMYK" else levels  # as the file holds them


def _decoded(data: Tensor, mode: Mode, turns: bool, formats: tuple[str, ...]) -> Tensor:
    if isinstance(mode, str) and mode.upper() not in ImageReadMode.__members__:
        raise ValueError(f"mode must be one of {list(ImageReadMode.__members__)}, got {mode!r}")
    content, channels = _bytes(data), ImageReadMode[mode.upper()] if isinstance(mode, str) else ImageReadMode(mode)
    try:
        image = pillow().open(io.BytesIO(content), formats=formats)
        levels = _levels(image, content, channels)
    except (OSError, SyntaxError, ValueError) as error:
        raise RuntimeError(f"cannot decode these {len(content)} bytes as {' or '.join(formats)}: {error}") from None
    if turns and image.format in ("JPEG", "PNG"):
        levels = upright(levels, orientation_of(image))
    return ad.tensor(np.moveaxis(levels, -1, -3))


def decode_image(input: Any, mode: Mode = "UNCHANGED", apply_exif_orientation: bool = False) -> Tensor:
    """(C, H, W) of a JPEG, PNG, GIF or WebP file, given its path or its bytes.

    A PNG of 16 bits gives uint16, and one with a palette gives its indices unless `mode` asks for colours.
    Only JPEG and PNG are ever turned by their EXIF orientation.
    """
    return _decoded(input if isinstance(input, Tensor) else read_file(input), mode, apply_exif_orientation, _FORMATS)


def read_image(path: str | os.PathLike, mode: Mode = "UNCHANGED", apply_exif_orientation: bool = False) -> Tensor:
    """`decode_image` of a path."""
    return decode_image(path, mode, apply_exif_orientation)


def decode_jpeg(input: Tensor, mode: Mode = "UNCHANGED", apply_exif_orientation: bool = False) -> Tensor:
    """`decode_image` of bytes that must be JPEG."""
    return _decoded(input, mode, apply_exif_orientation, ("JPEG",))


def decode_png(input: Tensor, mode: Mode = "UNCHANGED", apply_exif_orientation: bool = False) -> Tensor:
    """`decode_image` of bytes that must be PNG."""
    return _decoded(input, mode, apply_exif_orientation, ("PNG",))


def decode_webp(input: Tensor, mode: Mode = "UNCHANGED") -> Tensor:
    """`decode_image` of bytes that must be WebP."""
    return _decoded(input, mode, False, ("WEBP",))


def decode_gif(input: Tensor) -> Tensor:
    """(3, H, W) of a GIF's bytes, or (frames, 3, H, W) if it has several."""
    return _decoded(input, "RGB", False, ("GIF",))


def _encoded(image: Tensor, format: str, **options: int) -> Tensor:
    if image.dtype != ad.uint8 or image.ndim != 3 or len(image) not in (1, 3):
        raise RuntimeError(f"expected a uint8 image (1 or 3, H, W), got {image.dtype} of shape {image.shape}")
    file = io.BytesIO()
    pillow().fromarray(image.movedim(0, -1).squeeze(-1).numpy()).save(file, format, **options)
    return ad.tensor(np.frombuffer(file.getbuffer(), np.uint8))


def encode_jpeg(input: Tensor, quality: int = 75) -> Tensor:
    """The bytes of a JPEG file for a uint8 image (1 or 3, H, W). `quality` runs from 1 to 100."""
    if not 1 <= quality <= 100:
        raise ValueError(f"encode_jpeg: quality must be from 1 to 100, got {quality}")
    return _encoded(input, "JPEG", quality=quality)


def encode_png(input: Tensor, compression_level: int = 6) -> Tensor:
    """The bytes of a PNG file for a uint8 image (1 or 3, H, W). `compression_level` runs from 0 to 9."""
    if not 0 <= compression_level <= 9:
        raise ValueError(f"encode_png: compression_level must be from 0 to 9, got {compression_level}")
    return _encoded(input, "PNG", compress_level=compression_level)


def write_jpeg(input: Tensor, filename: str | os.PathLike, quality: int = 75) -> None:
    """Write what `encode_jpeg` gives."""
    write_file(filename, encode_jpeg(input, quality))


def write_png(input: Tensor, filename: str | os.PathLike, compression_level: int = 6) -> None:
    """Write what `encode_png` gives."""
    write_file(filename, encode_png(input, compression_level))
