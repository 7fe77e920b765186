"""Joining tensors, or the parts of complex numbers, along an axis, and splitting them."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import Operand, Tensor, as_operand, primitive
from autodiff.errors import DtypeError, InputError
from autodiff.ops.declare import axis, export, function, op
from autodiff.ops.elementwise import promoted
from autodiff.ops.pointwise.complex_numbers import (
    as_pairs,
    check_complex,
    complex_view,
    from_pairs,
    pairs_view,
    read_only,
    viewed_through,
)
from autodiff.ops.shape.broadcasting import atleast_1d, atleast_2d, atleast_3d, meshgrid
from autodiff.ops.shape.view_primitives import basic_index, pieces_of
from autodiff.ops.shape.views import along

_shape_of = operator.attrgetter("_array.shape")


@functools.lru_cache(maxsize=64)
def _spans(lengths: tuple[int, ...], dim: int) -> list[tuple]:
    """The basic indices of consecutive pieces along `dim`."""
    ends = [0, *itertools.accumulate(lengths)]
    return [along(dim, slice(start, stop)) for start, stop in itertools.pairwise(ends)]


@functools.lru_cache(maxsize=16)
def _each_along(dim: int, length: int) -> list[tuple]:
    return [along(dim, i) for i in range(length)]


@primitive(
    joint=lambda g, dim, lengths: pieces_of(g, _spans(lengths, dim)),
    structure="linear",
    batching="expand",
    on_arrays=True,
)
def _concatenate(*arrays: np.ndarray, dim: int, lengths: tuple[int, ...]) -> np.ndarray:
    """The arrays joined along `dim`, counted from the end, where they have these `lengths`."""
    return kernels.join(*arrays, dim=dim)


@primitive(
    joint=lambda g, dim: pieces_of(g, _each_along(dim, g.shape[dim])),
    structure="linear",
    batching="expand",
    on_arrays=True,
)
def _stack(*arrays: np.ndarray, dim: int) -> np.ndarray:
    return kernels.stack(arrays, dim)


def _members(tensors: Sequence[Operand], name: str) -> Sequence[Any]:
    """Operands as tensors of one dtype."""
    if not isinstance(tensors, (list, tuple, Sequence)) or not tensors:
        raise InputError(f"{name}: expected a list or tuple of at least one tensor")
    first: Any = tensors[0]
    for x in tensors:
        if not isinstance(x, Tensor) or x._array.dtype is not first._array.dtype:
            return promoted([*map(as_operand, tensors)])
    return tensors


@functools.lru_cache(maxsize=1024)
def _measured(shapes: tuple[tuple[int, ...], ...], dim: int) -> tuple[int, tuple[int, ...]]:
    """For tensors of these shapes to be joined along `dim`: that axis from the end, and their lengths along it."""
    first = shapes[0]
    if not first:
        raise InputError("cat: tensors of shape () have no axis to join along; use stack")
    dim = axis(dim, len(first), "cat")
    for shape in shapes:
        if len(shape) != len(first) or shape[:dim] != first[:dim] or shape[dim + 1 :] != first[dim + 1 :]:
            raise InputError(f"cat: shapes {first} and {shape} differ in more than dim {dim}")
    return dim - len(first), tuple([shape[dim] for shape in shapes])


@function
def cat(tensors: Sequence[Operand], dim: int = 0) -> Tensor:
    """Join tensors along an existing axis; their other axes must match. Tensors of shape (0,) are skipped."""
    members = _members(tensors, "cat")
    if (0,) in (shapes := tuple(map(_shape_of, members))) and len(set(shapes)) > 1:
        return cat([x for x in members if x.shape != (0,)], dim)
    dim, lengths = _measured(shapes, operator.index(dim))
    return _concatenate.call(*members, dim=dim, lengths=lengths)


@function
def stack(tensors: Sequence[Operand], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    members = _members(tensors, "stack")
    first = members[0]._array.shape
    for x in members:
        if x._array.shape != first:
            raise InputError(f"stack: shapes {first} and {x.shape} differ")
    return _stack.call(*members, dim=axis(dim, len(first) + 1, "stack") - len(first) - 1)


@function
def hstack(tensors: Sequence[Operand]) -> Tensor:
    """Join along axis 1, or end to end if the tensors are vectors."""
    members = atleast_1d(_members(tensors, "hstack"))
    return cat(members, min(members[0].ndim - 1, 1))


@function
def vstack(tensors: Sequence[Operand]) -> Tensor:
    """Join along axis 0, where a vector counts as one row."""
    return cat(atleast_2d(_members(tensors, "vstack")))


@function
def dstack(tensors: Sequence[Operand]) -> Tensor:
    """Join along axis 2, after `atleast_3d`."""
    return cat(atleast_3d(_members(tensors, "dstack")), 2)


@function
def column_stack(tensors: Sequence[Operand]) -> Tensor:
    """Join along axis 1, where a vector counts as one column."""
    return cat([x.reshape(x.numel(), 1) if x.ndim < 2 else x for x in _members(tensors, "column_stack")], 1)


concat, concatenate, row_stack = export(cat, "concat"), export(cat, "concatenate"), export(vstack, "row_stack")


@export
def cartesian_prod(*tensors: Operand) -> Tensor:
    """A row for each way to take one element of each vector, the last varying fastest. One vector stays as it is."""
    grids = meshgrid(tensors)
    return grids[0] if len(grids) == 1 else stack(grids, -1).flatten(0, -2)


@op
def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive pieces along `dim`: of one length (the last may be shorter), or of the lengths listed."""
    shape, cuts = tensor._array.shape, split_size_or_sections
    dim = axis(dim, len(shape), "split")
    is_one = type(cuts) is int or not isinstance(cuts, (list, tuple, Sequence))
    sizes = operator.index(cuts) if is_one else tuple(map(operator.index, cuts))  # type: ignore[arg-type]
    if (keys := _cut(shape[dim] if shape else tensor.size(dim), sizes, dim)) is None:
        raise InputError(f"split: cannot cut dim {dim} of shape {shape} into pieces of {cuts}")
    return tuple([basic_index.call(tensor, key=key) for key in keys])


@functools.lru_cache(maxsize=256)
def _cut(total: int, sizes: int | tuple[int, ...], dim: int) -> list[tuple] | None:
    """The keys of `split`, or None if the pieces do not fit."""
    if isinstance(sizes, int):
        sizes = tuple([min(sizes, total - start) for start in range(0, total, sizes)]) if total and sizes > 0 else (0,)
    return _spans(sizes, dim) if sum(sizes) == total and min(sizes, default=0) >= 0 else None


@op
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of at most `chunks` pieces along `dim`, equal but for the last."""
    if chunks < 1:
        raise InputError(f"chunk: chunks must be at least 1, got {chunks}")
    return split(input, -(-input.size(dim) // chunks) or [0] * chunks, dim)


@op
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view of each slice along `dim`, without that axis."""
    dim = axis(dim, input.ndim, "unbind")
    return tuple([basic_index.call(input, key=key) for key in _each_along(dim, input.size(dim))])


@op
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """`split` into the lengths listed."""
    return split(input, list(split_sizes), dim)


@op
def tensor_split(input: Tensor, indices_or_sections: Operand, dim: int = 0) -> tuple[Tensor, ...]:
    """Views along `dim`: so many pieces, whose lengths differ by at most 1, or those between the indices listed."""
    dim, cuts = axis(dim, input.ndim, "tensor_split"), np.asarray(indices_or_sections).tolist()
    if isinstance(cuts, list):
        return tuple([input[along(dim, slice(*ends))] for ends in itertools.pairwise([0, *cuts, None])])
    if cuts < 1:
        raise InputError(f"tensor_split: expected at least 1 section, got {cuts}")
    length, longer = divmod(input.size(dim), cuts)
    return split(input, [length + (i < longer) for i in range(cuts)], dim)


def _split_evenly(x: Tensor, cuts: Any, dim: int, rank: int, name: str) -> tuple[Tensor, ...]:
    if x.ndim < rank or (not np.ndim(cuts) and (cuts < 1 or x.shape[dim] % cuts)):
        raise InputError(f"{name}: cannot cut dim {dim} of shape {x.shape} into {cuts} equal pieces")
    return tensor_split(x, cuts, dim)


@op
def hsplit(input: Tensor, indices_or_sections: Operand) -> tuple[Tensor, ...]:
    """`tensor_split` along axis 1, or along a vector; sections must be equal."""
    return _split_evenly(input, indices_or_sections, int(input.ndim > 1), 1, "hsplit")


@op
def vsplit(input: Tensor, indices_or_sections: Operand) -> tuple[Tensor, ...]:
    """`tensor_split` along axis 0 of two or more; sections must be equal."""
    return _split_evenly(input, indices_or_sections, 0, 2, "vsplit")


@op
def dsplit(input: Tensor, indices_or_sections: Operand) -> tuple[Tensor, ...]:
    """`tensor_split` along axis 2; sections must be equal."""
    return _split_evenly(input, indices_or_sections, 2, 3, "dsplit")


@function
def view_as_real(input: Tensor) -> Tensor:
    """Complex (...) as real (..., 2): real parts, then imaginary ones. It is a read-only copy."""
    check_complex(input, "view_as_real")
    view = viewed_through(pairs_view, input)
    return read_only(as_pairs(input, conjugate=False)) if view is None else view


@function
def view_as_complex(input: Tensor) -> Tensor:
    """Real (..., 2) as complex (...). It is a read-only copy."""
    if input.shape[-1:] != (2,) or input.dtype not in dtypes.FLOATING:
        raise InputError(f"view_as_complex: expected floats of shape (..., 2), got {input.dtype} of {input.shape}")
    if input.dtype not in dtypes.KERNEL_FLOATS:
        raise DtypeError(f"view_as_complex: the parts must be float32 or float64, not {input.dtype}")
    view = viewed_through(complex_view, input)
    return read_only(from_pairs(input, conjugate=False)) if view is None else view
