"""Images in one folder, and their label maps in another."""

import os
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import dtypes

from ..labels import IGNORED
from ..transforms.base import is_pil, size_of
from .base import AnnotatedImages
from .image_files import IMAGE_ENDINGS, annotated_picture, read_stored, readable, upright
from .listing import files_under

__all__ = ["MaskFolder"]
_LOSSLESS_ENDINGS = (".png", ".bmp", ".gif", ".pbm", ".pgm", ".ppm", ".tif", ".tiff")
_COLOUR_PLACES = (1 << 32, 1 << 16, 1)


def _by_name(folder: Path, endings: tuple[str, ...]) -> dict[str, Path]:
    """The files under a folder by their paths inside it, without endings and in Unicode's NFC. Hidden ones aside."""
    found: dict[str, Path] = {}
    paths = (path for path in files_under(folder) if path.lower().endswith(endings))
    for path in map(Path, readable(paths, "MaskFolder")):
        name = unicodedata.normalize("NFC", path.relative_to(folder).with_suffix("").as_posix())
        if (other := found.setdefault(name, path)) != path:
            raise ValueError(f"MaskFolder: {other} and {path} have the same name")
    if not found:
        raise FileNotFoundError(f"MaskFolder: {folder} has no files that end in {', '.join(endings)}")
    return found


class MaskFolder(AnnotatedImages):
    """Each image under `root`, with the int64 labels (H, W) in its namesake under `masks`.

    A mask's name may end in `suffix`. Its labels are its palette indices or grey levels; or else `values` lists the
    level or (R, G, B) of each class, such as (0, 255). `ignore_value`, a level or a colour, becomes `ignore_index`.
    """

    def __init__(
        self,
        root: str | os.PathLike,
        masks: str | os.PathLike,
        transform: Callable | None = None,
        target_transform: Callable | None = None,
        transforms: Callable | None = None,
        *,
        values: Sequence | None = None,
        ignore_value: int | Sequence[int] | None = None,
        ignore_index: int = IGNORED,
        suffix: str = "",
    ) -> None:
        super().__init__(root, transform, target_transform, transforms)
        listed = [*(() if values is None else values), *(() if ignore_value is None else [ignore_value])]
        shapes = {np.shape(value) for value in listed}
        self._by_colour = shapes == {(3,)} and values is not None
        if not (self._by_colour or shapes <= {()}) or len({self._code(value) for value in listed}) < len(listed):
            raise ValueError(f"MaskFolder: values and ignore_value must be distinct levels, or colours; got {listed}")
        self._labels = {self._code(value): label for label, value in enumerate(() if values is None else values)}
        self._ignored = None if ignore_value is None else self._code(ignore_value)
        if ignore_value is not None and ignore_index in self._labels.values():
            raise ValueError(
                f"MaskFolder: ignore_value would get the label {ignore_index}, which one of the {len(self._labels)} "
                "classes has; pass a free ignore_index, such as -1"
            )
        self.ignore_index, suffix = ignore_index, unicodedata.normalize("NFC", suffix)
        images, maps = _by_name(Path(self.root), IMAGE_ENDINGS), _by_name(Path(masks).expanduser(), _LOSSLESS_ENDINGS)
        # With a suffix, the masks may lie among the images.
        of_masks = {maps[name + suffix].resolve() for name in images if suffix and name + suffix in maps}
        images = {name: path for name, path in images.items() if path.resolve() not in of_masks}
        if missing := [name for name in images if name + suffix not in maps]:
            raise FileNotFoundError(
                f"MaskFolder: {len(missing)} of the images have no mask, such as {images[missing[0]]}, "
                f"which needs {Path(masks, missing[0] + suffix)}.png"
            )
        self.samples = [(path, maps[name + suffix]) for name, path in images.items()]

    def _code(self, value: Any) -> int:
        return int(np.dot(value, _COLOUR_PLACES) if self._by_colour else value)

    def __len__(self) -> int:
        return len(self.samples)

    def read(self, index: int) -> tuple[Any, Any]:
        image_path, mask_path = self.samples[index]
        codes = self._codes(mask_path)
        picture = annotated_picture(image_path, codes.shape)
        if codes.shape != size_of(picture):
            raise ValueError(
                f"{mask_path} has the size {codes.shape[::-1]}, but its image has {size_of(picture)[::-1]}"
            )
        present, places = np.unique(codes.ravel(), return_inverse=True)
        labels = np.array([self._label(code, mask_path) for code in present.tolist()], np.int64)
        return picture, ad.tensor(labels[places].reshape(codes.shape))

    def _codes(self, path: Path) -> np.ndarray:
        """One number (H, W) for each pixel."""
        mask = upright(*read_stored(path))
        if is_pil(mask) and (self._by_colour or len(mask.getbands()) > 1):
            colours = np.asarray(mask.convert("RGBA"))
            if np.ptp(colours[..., 3]) and not np.ptp(colours[..., :3], (0, 1)).any():
                raise ValueError(f"{path} has one colour, and its shapes in the alpha channel; save that as grey")
            levels = colours[..., :3]
        else:
            levels = np.atleast_3d(mask)
        if levels.dtype in dtypes.FLOATING and not (levels == np.rint(levels.clip(-(2**31), 2**31))).all():
            raise ValueError(f"{path} has values that are not whole numbers, so they are no labels")
        # Tools that shrink files save black and white with one bit.
        colours = levels.astype(np.int64) * (255 if levels.dtype == bool and 255 in self._labels else 1)
        if self._by_colour:
            return (colours * _COLOUR_PLACES).sum(-1)
        if (colours != colours[..., :1]).any():
            raise ValueError(f"{path} is in colour; give the (R, G, B) of each class as `values`")
        return colours[..., 0]

    def _label(self, code: int, path: Path) -> int:
        if code == self._ignored:
            return self.ignore_index
        if self._labels and code not in self._labels:
            value = tuple(code // place % (1 << 16) for place in _COLOUR_PLACES) if self._by_colour else code
            raise ValueError(f"{path} has the value {value}, which is neither among `values` nor `ignore_value`")
        if not self._labels and code == self.ignore_index:
            raise ValueError(
                f"{path} has the value {code}: pass ignore_value={code} to ignore it, or values=(0, {code}) if it is a "
                "class; if it is one of many classes, pass another ignore_index"
            )
        return self._labels.get(code, code)
