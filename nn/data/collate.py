"""From a list of items to one batch."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor, dtypes
from autodiff.conventions import pytorch
from autodiff.core import ArrayOp, wrap

from .labels import label_maps

__all__ = ["default_collate", "default_convert"]


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype in dtypes.NUMERIC


def _sequence_like(example: Sequence, fields: list) -> Any:
    if hasattr(example, "_fields"):
        return type(example)(*fields)
    if pytorch.plain_collation and isinstance(example, list) and type(example) is not list:
        (example := copy.copy(example))[:] = fields
        return example
    return fields


def _mapping_like(example: Mapping, fields: dict) -> Any:
    if not pytorch.plain_collation or type(example) is dict:
        return fields
    try:
        if not isinstance(example, MutableMapping):
            return type(example)(fields)  # type: ignore[call-arg]
        (example := copy.copy(example)).update(fields)  # a copy keeps attributes that the constructor would want
    except TypeError:
        return fields
    return example


_rows_as_array = ArrayOp("collate", lambda *rows: np.array(rows))


def _require_same(values: list, what: str) -> None:
    if values.count(values[0]) != len(values):
        position = [value == values[0] for value in values].index(False)
        raise RuntimeError(
            f"default_collate: item 0 has {what} {values[0]}, but item {position} has {values[position]}; "
            "make the items alike, or pass a collate_fn that pads them"
        )


def collate_tensor_fn(items: Sequence, *, collate_fn_map: Any = None) -> Tensor:
    """Tensors or numeric arrays, stacked along a new first axis."""
    plain = all(type(item) is Tensor and item._trace is None and not item.requires_grad for item in items)
    arrays = [item._array for item in items] if plain else items
    _require_same([getattr(array, "shape", ()) for array in arrays], "shape")
    if plain and len({array.dtype for array in arrays}) == 1:
        return wrap(_rows_as_array(*arrays))
    if isinstance(items[0], Tensor):
        return ad.stack(list(items))
    if (stacked := np.asarray(items)).dtype not in dtypes.NUMERIC:
        raise _cannot_stack(items[0])
    return ad.tensor(stacked)


def collate_str_fn(items: Sequence, *, collate_fn_map: Any = None) -> Sequence:
    """Strings, which stay as they are."""
    return items if pytorch.plain_collation else list(items)


def _collate_numbers(items: Sequence, *, collate_fn_map: Any = None) -> Tensor:
    return ad.tensor(np.asarray(items))


def _cannot_stack(item: Any) -> TypeError:
    return TypeError(
        f"default_collate: cannot stack items of type {type(item).__name__}; "
        "give tensors, numeric arrays, numbers, strings, or tuples and dicts of them, or pass a collate_fn"
    )


# How `default_collate` joins items of each type. The first that fits serves, and users may add their own.
default_collate_fn_map: dict[Any, Callable] = {
    **dict.fromkeys([str, bytes], collate_str_fn),
    **dict.fromkeys([Tensor, np.ndarray, np.generic], collate_tensor_fn),
    **dict.fromkeys([int, float, complex], _collate_numbers),
}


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
    return collate(batch, collate_fn_map=default_collate_fn_map)


def collate(batch: Sequence, *, collate_fn_map: dict[Any, Callable] | None = None) -> Any:
    """`default_collate` with this table of how to join the items of each type."""
    first, table = batch[0], collate_fn_map or {}
    if join := table.get(type(first)) or next((join for kind, join in table.items() if isinstance(first, kind)), None):
        return join(batch, collate_fn_map=table)
    knows_targets = not pytorch.plain_collation
    if knows_targets and _is_detection_target(first):
        return [default_convert(target) for target in batch]
    if isinstance(first, Mapping):
        if knows_targets:  # PyTorch drops the keys that the first item lacks
            _require_same([item.keys() for item in batch], "the keys")
        return _mapping_like(
            first, {key: collate([item[key] for item in batch], collate_fn_map=table) for key in first}
        )
    if isinstance(first, Sequence):
        _require_same([len(item) for item in batch], "length")
        fields = zip(*batch, strict=True)
        if knows_targets and _stay_apart(batch):
            return _sequence_like(first, [default_convert(field) for field in fields])
        return _sequence_like(first, [collate(field, collate_fn_map=table) for field in fields])
    raise _cannot_stack(first)


def default_convert(data: Any) -> Any:
    """One item, with its arrays turned into tensors."""
    if _is_numeric(data):
        return ad.tensor(data)
    if isinstance(data, Mapping):
        return _mapping_like(data, {key: default_convert(value) for key, value in data.items()})
    if isinstance(data, list | tuple):
        return _sequence_like(data, [default_convert(value) for value in data])
    return data
