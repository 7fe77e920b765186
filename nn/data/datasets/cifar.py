"""CIFAR-10, read from its binary version. The Python version is a pickle, and loading one can run code."""

import gzip
import io
import os
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .base import ArrayImages, download_file

__all__ = ["CIFAR10"]
_FOLDER, _ARCHIVE = "cifar-10-batches-bin", "cifar-10-binary.tar.gz"
# A label, then the red, green and blue planes.
_RECORD_BYTES = 1 + 3 * 32 * 32


def _parse_records(content: bytes, source: Path | str) -> np.ndarray:
    if not content or len(content) % _RECORD_BYTES:
        raise ValueError(f"{source} is damaged or cut short: {len(content)} bytes are no whole number of images")
    records = np.frombuffer(content, np.uint8).reshape(-1, _RECORD_BYTES)
    if records[:, 0].max() > 9:
        raise ValueError(f"{source} is damaged: it has the label {records[:, 0].max()}")
    return records


def _parse_archive(content: bytes, source: Path | str, names: list[str]) -> list[np.ndarray]:
    """The records of the named files. Nothing is extracted to disk."""
    try:
        # Unpacked whole, since only the end of a gzip stream checks what came before.
        with tarfile.open(fileobj=io.BytesIO(gzip.decompress(content))) as archive:
            files = [archive.extractfile(f"{_FOLDER}/{name}") for name in names]
            return [_parse_records(file.read() if file else b"", source) for file in files]
    except (tarfile.TarError, KeyError, OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{source} is damaged or cut short: {error}") from None


class CIFAR10(ArrayImages):
    """Small photographs in ten classes: `data` is a uint8 array (N, 32, 32, 3) and `targets` a list.

    `root` holds cifar-10-binary.tar.gz, the folder cifar-10-batches-bin from it, or that folder's files.
    """

    url = f"https://www.cs.toronto.edu/~kriz/{_ARCHIVE}"
    classes = [  # noqa: RUF012
        "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck",
    ]  # fmt: skip

    def __init__(
        self,
        root: str | os.PathLike,
        train: bool = True,
        transform: Callable | None = None,
        target_transform: Callable | None = None,
        download: bool = False,
    ) -> None:
        super().__init__(root, transform, target_transform)
        self.train = train
        names = [f"data_batch_{number}.bin" for number in range(1, 6)] if train else ["test_batch.bin"]
        records = np.concatenate(self._read(Path(self.root), names, download))
        self.data = np.ascontiguousarray(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        self.targets = records[:, 0].tolist()

    def _read(self, root: Path, names: list[str], download: bool) -> list[np.ndarray]:
        for folder in (root / _FOLDER, root):
            if all((folder / name).is_file() for name in names):
                return [_parse_records((folder / name).read_bytes(), folder / name) for name in names]
        archive = root / _ARCHIVE
        if not archive.is_file():
            if not download:
                raise FileNotFoundError(
                    f"CIFAR10: {root} has neither {_ARCHIVE} nor all of {', '.join(names)}; download=True fetches "
                    f"{self.url}. The Python version, cifar-10-batches-py, is not read: it is a pickle, and loading "
                    "one can run code"
                )
            download_file(self.url, archive, lambda content, url: _parse_archive(content, url, names))
        return _parse_archive(archive.read_bytes(), archive, names)
