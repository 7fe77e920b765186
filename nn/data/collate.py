"""From a list of items to one batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor, dtypes
from autodiff.core import ArrayOp, wrap

from .labels import label_maps

__all__ = ["default_collate", "default_convert"]


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype in dtypes.NUMERIC


def _sequence_like(example: Sequence, fields: list) -> Any:
    return type(example)(*fields) if hasattr(example, "_fields") else fields


_rows_as_array = ArrayOp("collate", lambda *rows: np.array(rows))


def _require_same(values: list, what: str) -> None:
    if values.count(values[0]) != len(values):
        position = [value == values[0] for value in values].index(False)
        raise RuntimeError(
            f"default_collate: item 0 has {what} {values[0]}, but item {position} has {values[position]}; "
            "make the items alike, or pass a collate_fn that pads them"
        )


def _stacked(items: Sequence) -> Tensor:
    plain = all(type(item) is Tensor and item._trace is None and not item.requires_grad for item in items)
    arrays = [item._array for item in items] if plain else items
    _require_same([getattr(array, "shape", ()) for array in arrays], "shape")
    if plain and len({array.dtype for array in arrays}) == 1:
        return wrap(_rows_as_array(*arrays))
    return ad.stack(list(items)) if isinstance(items[0], Tensor) else ad.tensor(np.asarray(items))


def _is_detection_target(value: Any) -> bool:
    return isinstance(value, Mapping) and "boxes" in value


def is_image_with_mask(item: Sequence) -> bool:
    """Whether this is a pair of an image (C, ...) and a map of its size, which may be a dict's "semantic"."""
    shapes = [getattr(label_maps(field), "shape", ()) for field in item]
    return len(shapes) == 2 and len(shapes[1]) >= 2 and shapes[0][1:] == shapes[1]


def _stay_apart(items: Sequence[Sequence]) -> bool:
    """Whether these are images with detection targets, or with masks and of different sizes."""
    if any(map(_is_detection_target, items[0])):
        return True
    return all(map(is_image_with_mask, items)) and len({label_maps(mask).shape for _, mask in items}) > 1


def default_collate(batch: Sequence) -> Any:
    """Stack N items along a new first axis, field by field through tuples, lists and dicts. Strings stay a list.

    Dicts with "boxes" stay a list, and so do the images that go with them. Pairs of an image (C, H, W) and a mask
    (H, W), bare or as a dict's "semantic", become two lists if their sizes differ.
    """
    first = batch[0]
    if isinstance(first, Tensor) or _is_numeric(first):
        return _stacked(batch)
    if isinstance(first, int | float | complex):
        return ad.tensor(np.asarray(batch))
    if isinstance(first, str | bytes):
        return list(batch)
    if _is_detection_target(first):
        return [default_convert(target) for target in batch]
    if isinstance(first, Mapping):
        _require_same([item.keys() for item in batch], "the keys")
        return {key: default_collate([item[key] for item in batch]) for key in first}
    if isinstance(first, Sequence):
        _require_same([len(item) for item in batch], "length")
        join = default_convert if _stay_apart(batch) else default_collate
        return _sequence_like(first, [join(list(field)) for field in zip(*batch, strict=True)])
    raise TypeError(
        f"default_collate: cannot stack items of type {type(first).__name__}; "
        "give tensors, numeric arrays, numbers, strings, or tuples and dicts of them, or pass a collate_fn"
    )


def default_convert(data: Any) -> Any:
    """One item, with its arrays turned into tensors."""
    if _is_numeric(data):
        return ad.tensor(data)
    if isinstance(data, Mapping):
        return {key: default_convert(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return _sequence_like(data, [default_convert(value) for value in data])
    return data
