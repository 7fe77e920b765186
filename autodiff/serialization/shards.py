"""Weights in several safetensors files, with an index: JSON whose "weight_map" gives the file of each tensor."""

import json
import os
from pathlib import Path, PureWindowsPath

import numpy as np

from autodiff.serialization import tensor_files


def is_index(path: str | os.PathLike) -> bool:
    """Whether a path is named as an index is, such as model.safetensors.index.json."""
    return os.fsdecode(path).endswith(".index.json")


def _keys_by_shard(index: Path) -> dict[str, set[str]]:
    keys: dict[str, set[str]] = {}
    try:
        for key, name in json.loads(index.read_bytes())["weight_map"].items():
            # An index may come from anyone, and is not to open files elsewhere. Windows knows both separators.
            if name in ("", "..") or PureWindowsPath(name).name != name:
                raise ValueError(f"{name!r} is not the name of a file beside it")
            keys.setdefault(name, set()).add(key)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"is no index of shards: {type(error).__name__}: {error}") from None
    return keys


def read(path: str | os.PathLike) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays that an index lists, and the metadata. The message of a ValueError is to follow the index's name."""
    index = Path(os.fsdecode(path))
    keys = _keys_by_shard(index)
    if absent := [name for name in sorted(keys) if not index.with_name(name).is_file()]:
        raise FileNotFoundError(f"load: {len(absent)} of the {len(keys)} shards of {index} are missing: {absent[:5]}")
    arrays: dict[str, np.ndarray] = {}
    metadata: dict[str, str] = {}
    for name, wanted in keys.items():
        with open(index.with_name(name), "rb") as file:
            try:
                found, notes = tensor_files.read(file, only=wanted)
            except ValueError as error:
                raise ValueError(f"lists {name}, which {error}") from None
        if lacking := sorted(wanted - found.keys()):
            raise ValueError(f"lists {name}, which lacks the tensors {lacking[:5]}")
        arrays |= found
        metadata |= notes
    return dict(sorted(arrays.items())), metadata
