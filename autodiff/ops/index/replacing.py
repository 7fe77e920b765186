"""Copies with one part replaced, and writes by flat position or by a Python function."""

from collections.abc import Callable, Sequence

import numpy as np

from autodiff.core import Operand, Tensor, as_operand
from autodiff.errors import InputError
from autodiff.ops.declare import Scalar, axis, function, method, op
from autodiff.ops.index.gathering import as_index, flat
from autodiff.ops.shape.views import along
from autodiff.ops.tensors.conversion import constant_on_device_of


def _replaced(x: Tensor, part_of: Callable[[Tensor], Tensor], src: Operand, name: str) -> Tensor:
    result, src = x.clone(), as_operand(src)
    if (part := part_of(result)).shape != src.shape:
        raise InputError(f"{name}: the part has shape {part.shape}, but src has shape {src.shape}")
    part.copy_(src)
    return result


@op
def select_scatter(input: Tensor, src: Operand, dim: int, index: int) -> Tensor:
    """A copy in which `select(dim, index)` is `src`."""
    return _replaced(input, lambda x: x.select(dim, index), src, "select_scatter")


@op
def slice_scatter(
    input: Tensor, src: Operand, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """A copy in which the slice start:end:step along `dim` is `src`."""
    key = along(axis(dim, input.ndim, "slice_scatter"), slice(start, end, step))
    return _replaced(input, lambda x: x[key], src, "slice_scatter")


@op
def diagonal_scatter(input: Tensor, src: Operand, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A copy in which `diagonal(offset, dim1, dim2)` is `src`."""
    return _replaced(input, lambda x: x.diagonal(offset, dim1, dim2), src, "diagonal_scatter")


@op
def as_strided_scatter(
    input: Tensor, src: Operand, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """A copy in C order, in which `as_strided(size, stride, storage_offset)` is `src`."""
    positions = constant_on_device_of(np.arange(input.numel()), input).as_strided(size, stride, storage_offset)
    if (src := as_operand(src)).shape != positions.shape:
        raise InputError(f"as_strided_scatter: the part has shape {positions.shape}, but src has shape {src.shape}")
    return put(input, positions, src)


@op(inplace=True)
def put(input: Tensor, index: Operand, source: Operand, accumulate: bool = False) -> Tensor:
    """The reverse of `take`: a copy with `source` written, or added, at positions of the flattened tensor."""
    index, source = as_index(index, "put"), as_operand(source)
    if index.numel() != source.numel():
        raise InputError(f"put: an index of shape {index.shape} does not fit a source of shape {source.shape}")
    return flat(input).index_put([flat(index)], flat(source), accumulate).reshape(input.shape)


@function
def fill(input: Tensor, value: Scalar) -> Tensor:
    """A copy with every element set to one number."""
    return input.clone().fill_(value)


def _map_in_python(target: Tensor, others: Sequence[Tensor], call: Callable, name: str) -> Tensor:
    columns = [x.expand(target.shape)._untracked_values(name).ravel().tolist() for x in (target, *others)]
    return target.copy_(target.new_tensor([*map(call, *columns)]).reshape(target.shape))


@method
def apply_(tensor: Tensor, callable: Callable) -> Tensor:
    """Replace each element x by `callable(x)`, one Python number at a time. It has no gradient."""
    return _map_in_python(tensor, [], callable, "apply_")


@method
def map_(tensor: Tensor, other: Tensor, callable: Callable) -> Tensor:
    """`apply_` with `callable(x, y)`, where y is the element of `other`, broadcast."""
    return _map_in_python(tensor, [other], callable, "map_")
