"""Safetensors files: the length of a JSON header, that header, and the bytes of named arrays.

Both directions work a chunk at a time. The safetensors package would hold a second copy of the file, and panics or
aborts the process if that does not fit.
"""

import json
import math
import operator
import os
from collections.abc import Container, Iterator
from typing import Any, BinaryIO

import numpy as np

from autodiff.dtypes import bfloat16
from autodiff.kernels import to_host
from autodiff.serialization import float8
from autodiff.serialization.sources import Source, typed

_DTYPES = {"BOOL": np.dtype("?"), "BF16": bfloat16, "C64": np.dtype("<c8")}
_DTYPES |= {f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "UI" for size in (1, 2, 4, 8)}
_DTYPES |= {f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)}
_NAMES = {either: name for name, dtype in _DTYPES.items() for either in (dtype, dtype.newbyteorder())}
_STORED_DTYPES = _DTYPES | dict.fromkeys(float8.FORMATS, np.dtype(np.uint8))
# The safetensors package opens no file with a longer header.
_MAX_HEADER_BYTES = 100_000_000
_CHUNK_ELEMENTS = 2**17
# So many of a file's first bytes tell its format.
START_BYTES = 10
# What people open by mistake, by its first bytes.
_OTHER_FILES = {
    (b"version ht",): "is a Git LFS pointer; fetch the file itself with `git lfs pull`",
    (b"<!DOCTYPE", b"<!doctype", b"<html", b"<?xml"): "is a web page, as a failed download leaves",
    (b"\x1f\x8b",): "is compressed with gzip; unpack it, or pass gzip.open(path)",
    (b"\x93NUMPY",): "is a NumPy file; read it with np.load",
    (b"{",): "is JSON; for weights in shards, pass the path of their index, whose name ends in .index.json",
    (b"GGUF",): "is a GGUF file, as llama.cpp reads; fetch the model's safetensors files instead",
    (b"\x89HDF",): "is an HDF5 file, as Keras writes; read it with h5py",
}


def dtype_name(dtype: np.dtype) -> str | None:
    """What a file calls this dtype, if it can hold it."""
    return _NAMES.get(dtype)


def as_bytes(array: Any) -> np.ndarray:
    """An array of any dtype as uint8, with the bytes of each element along a new last axis."""
    return to_host(array)[..., None].view(np.uint8)


def chunks(array: Any) -> Iterator[np.ndarray]:
    """The elements of an array in C order and little-endian, a few at a time. Each chunk overwrites the one before."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    access: Any = [["readonly", "contig"]]
    dtype = array.dtype.newbyteorder("<")
    reader: Any = np.nditer(to_host(array), flags, access, [dtype], "C", buffersize=_CHUNK_ELEMENTS)
    yield from reader


def write(file: BinaryIO, arrays: dict[str, Any], metadata: dict[str, str]) -> None:
    """Write arrays from where they lie, with no copy of more than a chunk."""
    # With the widest elements first, each array is aligned.
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize))
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for key, array in arrays.items():
        start, end = end, end + math.prod(array.shape) * array.dtype.itemsize
        entries[key] = {"dtype": dtype_name(array.dtype), "shape": array.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"save: the keys and Python values take {len(header):,} bytes, and a file holds at most "
            f"{_MAX_HEADER_BYTES:,}; turn long lists into arrays"
        )
    write_all(file, len(header).to_bytes(8, "little") + header)
    for array in arrays.values():
        for chunk in chunks(array):
            write_all(file, chunk.tobytes())


def write_all(file: BinaryIO, content: Any) -> None:
    """An unbuffered file may take only a part at a time."""
    while (written := file.write(content)) and written < len(content):
        content = content[written:]


def is_start(start: bytes) -> bool:
    """Whether a safetensors file may begin with these `START_BYTES`."""
    length = int.from_bytes(start[:8], "little")
    return len(start) == START_BYTES and 2 <= length <= _MAX_HEADER_BYTES and start[8] in b"{ \t\r\n"


def _read_header(source: Source, start: bytes) -> bytes:
    if not is_start(start):
        causes = (cause for starts, cause in _OTHER_FILES.items() if start.startswith(starts))
        raise ValueError(next(causes, "is damaged or cut short, or neither a safetensors file nor one of PyTorch's"))
    return start[8:] + source.array(int.from_bytes(start[:8], "little") - 2).tobytes()


def _parse_header(header: bytes) -> tuple[list[tuple[str, str, list[int]]], dict[str, str]]:
    """The key, dtype and shape of each array, in the order of their bytes; and the metadata."""
    try:
        entries = json.loads(header)
        metadata, layouts, end = dict(entries.pop("__metadata__", None) or {}), [], 0
        for key, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            name, shape = str(entry["dtype"]), [operator.index(size) for size in entry["shape"]]
            if name not in _STORED_DTYPES:
                raise NotImplementedError(name)
            start, end = end, end + math.prod(shape) * _STORED_DTYPES[name].itemsize
            if entry["data_offsets"] != [start, end] or min(shape, default=0) < 0:
                raise ValueError(f"the bytes of {key!r} do not match its shape")
            layouts.append((key, name, shape))
    except NotImplementedError as error:
        raise ValueError(f"holds tensors of {error}, for which NumPy has no dtype") from None
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"has a damaged header: {error}") from None
    return layouts, metadata


def read(
    source: Source, start: bytes | None = None, only: Container[str] | None = None
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays, or `only` some, and the metadata. `start` is the first bytes, if they have been read already.

    The message of a ValueError is to follow the file's name.
    """
    layouts, metadata = _parse_header(_read_header(source, source.read(START_BYTES) if start is None else start))
    arrays = {}
    for key, name, shape in layouts:
        size = math.prod(shape) * _STORED_DTYPES[name].itemsize
        if only is not None and key not in only:
            source.file.seek(size, os.SEEK_CUR)
            continue
        arrays[key] = typed(source.array(size), name if name in float8.FORMATS else _DTYPES[name]).reshape(shape)
    if source.read(1):
        raise ValueError("is damaged: it goes on after its last tensor")
    return dict(sorted(arrays.items())), metadata
