"""The bytes of a file that may come from anyone, as arrays. No size that the file claims is believed."""

import contextlib
import io
import math
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from autodiff import devices
from autodiff.coercion import canonical
from autodiff.conventions import pytorch
from autodiff.core import Tensor, wrap
from autodiff.kernels import buffers
from autodiff.ops.shape.mapping import mapped
from autodiff.serialization import float8

_CHUNK_BYTES = 2**20


class LoadError(ValueError, RuntimeError, pickle.UnpicklingError):
    """A file is damaged, or holds something that is refused. It is each of the errors that PyTorch programs catch."""


def fill(file: BinaryIO, size: int, empty: Callable = np.empty) -> np.ndarray:
    """The next `size` bytes of a file, as an array with memory of its own, which comes from `empty`."""
    array = empty((size,), np.dtype(np.uint8))
    rest = array.data
    while rest:
        if hasattr(file, "readinto"):
            count = file.readinto(rest[: 16 * _CHUNK_BYTES])
        else:
            count = len(content := file.read(min(len(rest), _CHUNK_BYTES)))
            rest[:count] = content
        if not count:
            raise LoadError("is damaged or cut short")
        rest = rest[count:]
    return array


def typed(content: np.ndarray, dtype: np.dtype | str) -> np.ndarray:
    """Bytes as a flat array that kernels can read. A string names a format in `float8.FORMATS`."""
    if isinstance(dtype, str):
        return float8.FORMATS[dtype](content)
    # Kernels count on a bool being 0 or 1.
    if dtype == np.bool_ and content.max(initial=0) > 1:
        return content != 0
    if not content.view(dtype).flags.aligned:
        unaligned, content = content, buffers.empty(content.shape, content.dtype)
        content[:] = unaligned
    return canonical(content.view(dtype).astype(dtype.newbyteorder("="), copy=False))


class PlacingError(Exception):
    """Carries an error in moving a tensor to its device past the handlers that would blame the file."""


def placed_tensor(array: np.ndarray, location: str, map_location: Any) -> Tensor:
    """A tensor of values that were saved on the device `location`, where the `map_location` of `load` wants it."""
    try:
        if isinstance(map_location, dict):
            map_location = map_location.get(location)
        elif callable(map_location):
            map_location = getattr(map_location(wrap(array), location), "device", None)
        if map_location is None:
            returns = pytorch.own_files and location.startswith("cuda") and devices.has_gpu()
            map_location = devices.CUDA if returns else devices.CPU
        return wrap(devices.placed(array, map_location))
    except Exception as error:
        raise PlacingError from error


class Source:
    """A file from its present position on. `mmap` is as in `load`."""

    def __init__(self, file: BinaryIO, mmap: bool | None = None) -> None:
        self.file, self.mapping = file, mapped(file, mmap)
        # Where the file ends. A stream does not tell, and a compressed file would have to be unpacked to tell.
        self.end: float = math.inf
        if type(file).__module__ in ("_io", "tempfile") and file.seekable():
            position, self.end = file.tell(), file.seek(0, os.SEEK_END)
            file.seek(position)

    def read(self, size: int) -> bytes:
        """The next `size` bytes, or all that are left. It reserves no memory for bytes that are not there."""
        parts = []
        while size > 0 and (part := self.file.read(min(size, _CHUNK_BYTES))):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    @contextlib.contextmanager
    def stream(self) -> Iterator[Any]:
        """What to make many small reads from. A mapping is faster than `read`, and as safe."""
        if self.mapping is None:
            yield self
        else:
            self.mapping.seek(self.file.tell())
            yield self.mapping
            self.file.seek(self.mapping.tell())

    def rewound(self, start: bytes) -> "Source":
        """A source that can seek, at the beginning of `start`, which has just been read from this one."""
        if self.end == math.inf:
            return Source(io.BytesIO(start + self.file.read()))
        self.file.seek(-len(start), os.SEEK_CUR)
        return self

    def readline(self) -> bytes:
        """As a file's `readline`."""
        return self.file.readline()

    def array(self, size: int, start: int | None = None, alignment: int = 1) -> np.ndarray:
        """`size` bytes as a writable array: those at `start`, or else the next. They are mapped only if aligned."""
        if self.end == math.inf and start is None:
            return fill(self.file, size)
        start = self.file.tell() if start is None else start
        if not 0 <= start <= start + size <= self.end:
            raise LoadError("is damaged or cut short")
        if self.mapping is None or not size:
            self.file.seek(start)
            return fill(self.file, size)
        if start % alignment:
            self.file.seek(start)
            return fill(self.file, size, buffers.empty)
        self.file.seek(start + size)
        return np.frombuffer(self.mapping, np.uint8, size, start)
