"""Recognising an item or a batch again, in another process or after a restart."""

import itertools
import marshal
import types
import zlib
from pathlib import PurePath
from typing import Any

import numpy as np

from autodiff import Tensor
from autodiff.kernels import to_host

_LITERALS = {bool, int, float, str, bytes, types.NoneType}
SCALARS = (*_LITERALS, np.generic, range, slice, PurePath)


def checksum(value: Any, total: int = 0, most: int | None = None) -> int:
    """A CRC-32 of nested tensors, arrays, numbers and strings, carrying on from `total`. Other objects do not count.

    With `most`, it reads about so many entries of each array and container.
    """
    if isinstance(value, Tensor):
        value = to_host(value._array)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        array = np.asarray(value)
        sample = array.flat[:: array.size // most | 1] if most and array.size > most else array
        return zlib.crc32(sample.tobytes(), zlib.crc32(repr(array.shape).encode(), total))
    if isinstance(value, dict | list | tuple):
        entries = list(itertools.islice(value.values() if isinstance(value, dict) else value, most))
        if _LITERALS.issuperset(map(type, entries)):
            return zlib.crc32(marshal.dumps(entries, 2), total)  # later versions also tell which entries are one object
        for entry in entries:
            total = checksum(entry, total, most)
    return zlib.crc32(repr(value).encode(), total) if isinstance(value, SCALARS) else total
