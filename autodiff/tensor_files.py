"""Safetensors files: the length of a JSON header, that header, and the bytes of named arrays.

The safetensors package reads them. It does not write them here, since it first gathers the whole file in memory.
"""

import json
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from autodiff.kernels import to_host

_DTYPES = {"BOOL": np.dtype("?"), "C64": np.dtype("<c8")}
_DTYPES |= {f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "UI" for size in (1, 2, 4, 8)}
_DTYPES |= {f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)}
_NAMES = {(dtype.kind, dtype.itemsize): name for name, dtype in _DTYPES.items()}
# The safetensors package opens no file with a longer header.
_MAX_HEADER_BYTES = 100_000_000
_CHUNK_ELEMENTS = 2**17
# What people open by mistake, by its first bytes.
_OTHER_FILES = {
    (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "is a pickle or a zip archive, as torch.save writes; loading a pickle can run code. "
        "In PyTorch, write it with safetensors.torch.save_file(model.state_dict(), path)"
    ),
    (b"version https://git-lfs",): "is a Git LFS pointer; fetch the file itself with `git lfs pull`",
    (b"<!DOCTYPE", b"<!doctype", b"<html", b"<?xml"): "is a web page, as a failed download leaves",
    (b"\x1f\x8b",): "is compressed with gzip; unpack it, or pass gzip.open(path)",
    (b"\x93NUMPY",): "is a NumPy file; read it with np.load",
}


def dtype_name(dtype: np.dtype) -> str | None:
    """What a file calls this dtype, if it can hold it."""
    return _NAMES.get((dtype.kind, dtype.itemsize))


def as_bytes(array: Any) -> np.ndarray:
    """An array of any dtype as uint8, with the bytes of each element along a new last axis."""
    return to_host(array)[..., None].view(np.uint8)


def chunks(array: Any) -> Iterator[np.ndarray]:
    """The elements of an array in C order and little-endian, a few at a time. Each chunk overwrites the one before."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    dtype = array.dtype.newbyteorder("<")
    reader: Any = np.nditer(to_host(array), flags, [["readonly", "contig"]], [dtype], "C", buffersize=_CHUNK_ELEMENTS)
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
    _write_all(file, len(header).to_bytes(8, "little") + header)
    for array in arrays.values():
        for chunk in chunks(array):
            _write_all(file, chunk.tobytes())


def _write_all(file: BinaryIO, content: bytes) -> None:
    """An unbuffered file may take only a part at a time."""
    while (written := file.write(content)) and written < len(content):
        content = content[written:]


def _as_array(entry: dict[str, Any]) -> np.ndarray:
    if entry["dtype"] == "BF16":  # the upper half of a float32
        return (np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"holds tensors of {entry['dtype']}, for which NumPy has no dtype")
    return np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])


def parse(content: bytes) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the metadata of a file. The message of a ValueError follows the file's name."""
    import safetensors

    try:
        entries = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        causes = [cause for starts, cause in _OTHER_FILES.items() if content.startswith(starts)]
        has_header = content[8:10] == b'{"'
        raise ValueError(
            causes[0] if causes and not has_header else f"is cut short, damaged or no safetensors file: {error}"
        ) from None
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return {key: _as_array(entry) for key, entry in sorted(entries)}, header.get("__metadata__") or {}
