"""Weights in several files, with an index: JSON whose "weight_map" gives the file of each tensor."""

import json
import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from autodiff.serialization.sources import LoadError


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
        raise LoadError(f"is no index of shards: {type(error).__name__}: {error}") from None
    return keys


def read(path: str | os.PathLike, read_shard: Callable[[Path], tuple]) -> tuple[dict, dict[str, str]]:
    """The values that an index lists, and the metadata. The message of a LoadError is to follow the index's name."""
    index = Path(os.fsdecode(path))
    keys = _keys_by_shard(index)
    if absent := [name for name in sorted(keys) if not index.with_name(name).is_file()]:
        raise FileNotFoundError(f"load: {len(absent)} of the {len(keys)} shards of {index} are missing: {absent[:5]}")
    values: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    for name, wanted in keys.items():
        try:
            found, notes = read_shard(index.with_name(name))
        except LoadError as error:
            raise LoadError(f"lists {name}, which {error}") from None
        if lacking := sorted(wanted - found.keys() if isinstance(found, dict) else wanted):
            raise LoadError(f"lists {name}, which lacks the tensors {lacking[:5]}")
        values |= {key: found[key] for key in wanted}
        metadata |= notes or {}
    return dict(sorted(values.items())), metadata
