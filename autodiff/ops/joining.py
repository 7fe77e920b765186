"""Joining tensors along an axis, and splitting them."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.core.elementwise import promoted
from autodiff.core.primitive import primitive
from autodiff.core.tensor import Tensor, as_operand
from autodiff.kernels import tuning
from autodiff.kernels.buffers import physical_order
from autodiff.ops.declare import axis, function, op
from autodiff.ops.views import along, basic_index

__all__ = ["cat", "chunk", "split", "stack", "unbind"]


def _spans(lengths: Sequence[int], dim: int) -> list[tuple]:
    ends = [0, *itertools.accumulate(lengths)]
    return [along(dim, slice(start, stop)) for start, stop in itertools.pairwise(ends)]


def _joined(arrays: Sequence[Any], keys: Sequence[tuple], shape: tuple[int, ...], order: Any) -> np.ndarray:
    result = kernels.empty(shape, arrays[0].dtype, order)
    for array, key in zip(arrays, keys, strict=True):
        if array.size < tuning.NATIVE_ELEMENTS:
            result[key] = array
        else:
            kernels.copy_into(result[key], array)
    return result


@primitive(
    joint=lambda g, shapes, dim: [basic_index(g, key=key) for key in _spans([shape[dim] for shape in shapes], dim)],
    structure="linear",
    batching="expand",
    on_arrays=True,
)
def _cat(*arrays: np.ndarray, dim: int) -> np.ndarray:
    lengths, largest = [array.shape[dim] for array in arrays], max(arrays, key=np.size)
    shape = list(largest.shape)
    shape[dim] = sum(lengths)
    return _joined(arrays, _spans(lengths, dim), tuple(shape), physical_order(largest.shape, largest.strides))


@primitive(
    joint=lambda g, dim: [basic_index(g, key=along(dim, i)) for i in range(g.shape[dim])],
    structure="linear",
    batching="expand",
    on_arrays=True,
)
def _stack(*arrays: np.ndarray, dim: int) -> np.ndarray:
    shape = list(arrays[0].shape)
    shape.insert(len(shape) + 1 + dim, len(arrays))
    return _joined(arrays, [along(dim, i) for i in range(len(arrays))], tuple(shape), None)


def _members(tensors: Sequence[Any], name: str) -> list[Tensor]:
    if not isinstance(tensors, Sequence) or not tensors:
        raise ValueError(f"{name}: expected a list or tuple of at least one tensor")
    members = [as_operand(x) for x in tensors]
    return members if len({x.dtype for x in members}) == 1 else promoted(members)


@function
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an existing axis; their other axes must match. Tensors of shape (0,) are skipped."""
    members = _members(tensors, "cat")
    members = [x for x in members if x.shape != (0,)] or members
    first = members[0].shape
    if not first:
        raise ValueError("cat: tensors of shape () have no axis to join along; use stack")
    dim = axis(dim, len(first), "cat")
    for x in members:
        if x.ndim != len(first) or x.shape[:dim] != first[:dim] or x.shape[dim + 1 :] != first[dim + 1 :]:
            raise ValueError(f"cat: shapes {first} and {x.shape} differ in more than dim {dim}")
    return _cat(*members, dim=dim - len(first))


@function
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    members = _members(tensors, "stack")
    first = members[0].shape
    for x in members:
        if x.shape != first:
            raise ValueError(f"stack: shapes {first} and {x.shape} differ")
    return _stack(*members, dim=axis(dim, len(first) + 1, "stack") - len(first) - 1)


@op
def split(input: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive pieces along `dim`: of one length (the last may be shorter), or of the lengths listed."""
    dim, lengths = axis(dim, input.ndim, "split"), split_size_or_sections
    total = input.size(dim)
    if not isinstance(lengths, Sequence):
        lengths = [min(lengths, total - start) for start in range(0, total, lengths)] if total and lengths > 0 else [0]
    if sum(lengths) != total or min(lengths, default=0) < 0:
        raise ValueError(f"split: cannot cut dim {dim} of shape {input.shape} into pieces of {split_size_or_sections}")
    return tuple([basic_index(input, key=key) for key in _spans(lengths, dim)])


@op
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of at most `chunks` pieces along `dim`, equal but for the last."""
    if chunks < 1:
        raise ValueError(f"chunk: chunks must be at least 1, got {chunks}")
    return split(input, -(-input.size(dim) // chunks) or [0] * chunks, dim)


@op
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view of each slice along `dim`, without that axis."""
    dim = axis(dim, input.ndim, "unbind")
    return tuple([basic_index(input, key=along(dim, i)) for i in range(input.size(dim))])
