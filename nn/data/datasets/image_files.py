"""Reading image files upright and with all their levels.

Pillow reads most. It would cut 16-bit colour to 8 bits, and misread some kinds of TIFF, so OpenCV reads those.
"""

import contextlib
import importlib
import os
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from autodiff import dtypes
from autodiff.conventions import pytorch
from autodiff.lazy import optional_module

from ..transforms.base import is_deep, is_pil, pillow, size_of

__all__ = ["default_loader"]
_HEIF_ENDINGS = (".heic", ".heif", ".hif")
# Raw files of cameras, and those of microscopes and scanners. They are listed so that none is skipped unnoticed.
_FOREIGN_ENDINGS = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".czi", ".nd2", ".lif", ".lsm", ".dcm", ".exr", ".jxl")
IMAGE_ENDINGS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".pbm", ".pgm", ".ppm",
    ".pnm", ".jp2", ".tga", *_HEIF_ENDINGS, *_FOREIGN_ENDINGS,
)  # fmt: skip
# Tags of TIFF, which EXIF shares.
_BITS, _PHOTOMETRIC, _ORIENTATION, _SAMPLES, _PLANAR, _SAMPLE_FORMAT = 258, 262, 274, 277, 284, 339
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
# For the orientations 2 to 8.
_TURNS = "FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"
# The entries of an image's `info` from which Pillow would read the orientation a second time.
_HOLDS_TAGS = re.compile("exif|xmp")
_OWN_LOADER = "convert it, or give ImageFolder a `loader` that reads it"


def _obstacle(path: str | os.PathLike) -> str | None:
    """Why files with this ending cannot be read, if they cannot."""
    ending = os.path.splitext(path)[1].lower()
    if ending in _HEIF_ENDINGS and ending not in pillow().registered_extensions():
        try:
            importlib.import_module("pillow_heif").register_heif_opener()
        except ImportError:
            return "HEIC needs a plug-in: pip install pillow-heif"
    return f"Pillow does not read {ending} files: {_OWN_LOADER}" if ending in _FOREIGN_ENDINGS else None


def readable(paths: Iterable[str], owner: str) -> list[str]:
    """`paths` without those in a format that cannot be read. Each of these must have a converted copy beside it."""
    obstacles = {path: _obstacle(path) for path in paths}
    kept = [path for path, obstacle in obstacles.items() if not obstacle]
    copies = {os.path.splitext(path)[0] for path in kept}
    for path, obstacle in obstacles.items():
        if obstacle and os.path.splitext(path)[0] not in copies:
            raise ValueError(f"{owner}: cannot read the image {path}. {obstacle}")
    return kept


@contextlib.contextmanager
def _naming(path: str | os.PathLike) -> Iterator[None]:
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # decoders report a damaged file by errors of many kinds
        raise OSError(f"cannot read the image {path}: {error}") from None


def _by_opencv(path: str | os.PathLike) -> np.ndarray:
    """Levels (H, W) or (H, W, 3). It turns a TIFF file by its tag, as Pillow does, and no other."""
    cv2 = optional_module("cv2", "detection", f"all the levels of {path} need OpenCV")
    _, pages = cv2.imdecodemulti(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if not pages:
        raise ValueError("it is damaged, cut short, or of a kind that OpenCV does not read")
    _require_one_page([page.shape for page in pages])
    return pages[0][..., 2::-1] if pages[0].ndim == 3 else pages[0]


def _require_one_page(sizes: list) -> None:
    """Smaller pages are previews, but pages of one size are slices, times or channels."""
    if (count := sizes.count(sizes[0])) > 1:
        raise ValueError(f"it is a stack of {count} pages, not one picture: {_OWN_LOADER}")


def _pillow_reads_tiff(file: BinaryIO, start: bytes) -> bool:
    """Whether Pillow gives the true levels of a TIFF file that has this `start`. Raises if OpenCV does not either."""
    header = start[: 16 if b"+" in start[2:4] else 8]  # BigTIFF's is longer
    tags = importlib.import_module("PIL.TiffImagePlugin").ImageFileDirectory_v2(header)
    file.seek(tags.next)
    tags.load(file)
    bits, kind = (int(np.max(tags.get(tag, 1))) for tag in (_BITS, _SAMPLE_FORMAT))
    samples, bytewise = tags.get(_SAMPLES, 1), bits <= 8 and kind == _UNSIGNED
    if samples == 1:
        wide = start.startswith(b"II") and (kind, bits) in ((_SIGNED, 16), (_SIGNED, 32), (_FLOAT, 32))
        return wide or (kind == _UNSIGNED and bits <= 16)
    grey, rgb = tags.get(_PHOTOMETRIC) in (0, 1), tags.get(_PHOTOMETRIC) == 2
    if bytewise and not (grey and samples > 2):
        return True
    if not rgb or samples > 4 or tags.get(_PLANAR, 1) != 1:
        raise ValueError(f"its {samples} channels of {bits} bits are not interleaved RGB: {_OWN_LOADER}")
    return False


def has_deep_colour(image: Any, start: bytes) -> bool:
    """Whether an image that is not yet loaded has several channels of 16 bits, which its mode does not show."""
    if len(image.getbands()) == 1:
        return False
    if image.format == "PPM":
        decoder, _, _, options = image.tile[0]
        return decoder != "raw" and options[-1] > 255  # the largest level
    return image.format == "PNG" and start[24] == 16  # the header's bit depth


def orientation_of(image: Any) -> int:
    """The EXIF orientation of a PIL image, from 1 to 8."""
    try:
        return image.getexif().get(_ORIENTATION, 1)
    except (SyntaxError, ValueError, struct.error):  # viewers show a picture with damaged EXIF as it is stored
        return 1


def read_stored(path: str | os.PathLike) -> tuple[Any, int]:
    """A file's pixels before any turn, and its EXIF orientation.

    They are a PIL image if they have up to 8 bits, and else an array (H, W) or (H, W, 3). An animation gives its first
    frame.
    """
    obstacle = _obstacle(path)
    with _naming(path), open(path, "rb") as file:
        if obstacle:
            raise ValueError(obstacle)
        start = file.read(32)
        if start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+") and not _pillow_reads_tiff(file, start):
            return _by_opencv(path), 1
        image = pillow().open(file)
        if image.format == "TIFF":
            _require_one_page([page.size for page in importlib.import_module("PIL.ImageSequence").Iterator(image)])
            image.seek(0)
        deep_colour = has_deep_colour(image, start)
        image.load()
        orientation = orientation_of(image)
        if deep_colour:
            return _by_opencv(path), orientation
        if is_deep(image):
            unsigned = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
            return np.array(image).astype(np.uint16) if unsigned else np.array(image), orientation
        return image, orientation


def upright(picture: Any, orientation: int) -> Any:
    """What `read_stored` gave, turned as viewers show it."""
    if orientation not in range(2, 9):
        return picture
    if is_pil(picture):
        # Pillow's `exif_transpose` writes all tags again, and fails on those that a camera has given a wrong type.
        turned = picture.transpose(pillow().Transpose[_TURNS[int(orientation) - 2]])
        turned.info = {key: value for key, value in turned.info.items() if not _HOLDS_TAGS.search(str(key))}
        return turned
    picture = picture.swapaxes(0, 1) if orientation > 4 else picture
    return picture[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _as_rgb(picture: Any) -> Any:
    if not is_pil(picture):
        if picture.dtype != np.uint16:  # other integers have no usual white to divide by
            single = picture.astype(np.float32)
            fits = picture.dtype in dtypes.FLOATING or (single == picture).all()
            picture = single if fits else picture.astype(np.float64)
        return np.array(np.broadcast_to(np.atleast_3d(picture), (*picture.shape[:2], 3)), order="C")
    if "A" not in picture.getbands() and "transparency" not in picture.info:
        return picture.convert("RGB")
    picture = picture.convert("RGBA")
    *colours, opacity = picture.getextrema()
    if opacity[0] < opacity[1] and all(low == high for low, high in colours):
        # A drawing in one ink on a clear ground: dropping the alpha, as for other pictures, would leave a blank.
        ground = "white" if sum(low for low, _ in colours) < 3 * 128 else "black"
        picture = pillow().alpha_composite(pillow().new("RGBA", picture.size, ground), picture)
    return picture.convert("RGB")


def default_loader(path: str | os.PathLike) -> Any:
    """An image file as an upright RGB PIL image.

    Pillow has no RGB of over 8 bits, so such a file gives an array (H, W, 3): of uint16 if it has that type, and else
    of floats with the file's own values.
    """
    if pytorch.torchvision_images:
        with _naming(path), pillow().open(path) as image:
            return image.convert("RGB")
    return _as_rgb(upright(*read_stored(path)))


def annotated_picture(path: Path, size: tuple[int, ...]) -> Any:
    """As `default_loader`, but as stored if the annotation's `size` (H, W) shows that it was made without the turn."""
    stored, orientation = read_stored(path)
    turned = upright(stored, orientation)
    return _as_rgb(turned if size_of(turned) == size else stored)
