"""Reading elements by index or by mask."""

import functools
import math
import operator
from typing import Any

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import Operand, Tensor, as_operand, primitive, wrap
from autodiff.errors import DtypeError, InputError
from autodiff.kernels import Lookup, check_indices
from autodiff.ops.declare import axis, op
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.index.indexing import gather_rows
from autodiff.ops.index.lookups import gather_along, lookup, true_places
from autodiff.ops.shape.rearranging import repeated
from autodiff.ops.shape.view_primitives import _reshape
from autodiff.ops.tensors.conversion import constant_on_device_of


@primitive(batching="broadcast")
def _in_range(index: np.ndarray, *, length: int, name: str, negative: bool) -> np.ndarray:
    check_indices([index], [length], name, negative)
    return index.astype(np.int64)


def as_index(index: Operand, name: str) -> Tensor:
    """`index`, which must hold integers, as an int64 tensor."""
    index = index if isinstance(index, Tensor) else as_operand(index)
    if index._array.dtype is dtypes.int64:
        return index
    if index.dtype not in dtypes.INTEGER and index.numel():
        raise DtypeError(f"{name}: an index holds integers, not {index.dtype}")
    return index.to(dtypes.int64)


def checked_index(index: Operand, length: int, name: str, negative: bool = False) -> Tensor:
    """An int64 copy of indices that lie in [0, length), or in [-length, length) if they may be `negative`."""
    return _in_range(as_index(index, name), length=length, name=name, negative=negative)


def checked_mask(mask: Operand, name: str) -> Tensor:
    """`mask` as a tensor, which must be bool."""
    mask = as_operand(mask)
    if mask.dtype != dtypes.bool:
        raise DtypeError(f"{name}: the mask must be bool, not {mask.dtype}")
    return mask


@primitive(batching="broadcast")
def _positions(index: np.ndarray, *, shape: tuple[int, ...], dim: int, name: str) -> np.ndarray:
    steps = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
    step, steps[dim] = steps[dim], 0
    starts = np.zeros(index.shape[:-1], np.int64)
    for i in range(-len(shape), -1):
        starts += (np.arange(index.shape[i]) * steps[i]).reshape(-1, *(1,) * (-2 - i))
    return kernels.locate(index, starts, shape[dim], step, steps[-1], name)


def flat_positions(shape: tuple[int, ...], dim: int, index: Operand, name: str) -> Tensor:
    """Where in a flattened tensor of `shape` each entry of `index` points: to its own place, but along `dim`."""
    dim, shape, index = axis(dim, len(shape), name), shape or (1,), as_index(index, name)
    if not index.numel():
        return index
    if not index.ndim:
        return flat_positions(shape, dim, index.reshape(1), name).reshape(())
    if index.ndim != len(shape) or any(index.shape[i] > n for i, n in enumerate(shape) if i != dim):
        raise InputError(f"{name}: an index of shape {index.shape} does not fit in shape {shape} apart from dim {dim}")
    return _positions(index, shape=shape, dim=dim, name=name)


def element_lookup(x: Tensor, dim: int, index: Tensor, name: str) -> Lookup | None:
    """The lookup of single elements along `dim`, if `index` has the shape of x in every other axis."""
    return _element_lookup(x._array.shape, operator.index(dim), index._array.shape, name)


@functools.lru_cache(maxsize=1024)
def _element_lookup(shape: tuple[int, ...], dim: int, given: tuple[int, ...], name: str) -> Lookup | None:
    dim = axis(dim, len(shape), name)
    fits = len(given) == len(shape) > 0 and given[:dim] == shape[:dim] and given[dim + 1 :] == shape[dim + 1 :]
    return lookup(name, dim, False) if fits else None


def flat(x: Tensor) -> Tensor:
    """The elements as a vector, for reading: an alias or a copy."""
    return _reshape(x, shape=(x._array.size,))


@op
def gather(input: Tensor, dim: int, index: Operand, *, sparse_grad: bool = False) -> Tensor:
    """Elements in the shape of `index`, which says where along `dim`: out[i, j] = input[index[i, j], j] for dim 0."""
    index = as_index(index, "gather")
    if how := element_lookup(input, dim, index, "gather"):
        return gather_along(input, index, how=how)
    return gather_rows(flat(input), flat_positions(input.shape, dim, index, "gather"))


@op
def take(input: Tensor, index: Operand) -> Tensor:
    """Elements of the flattened tensor, in the shape of `index`."""
    return gather_along(flat(input), as_index(index, "take"), how=Lookup("take", 0, negative=True))


@op
def take_along_dim(input: Tensor, indices: Operand, dim: int | None = None) -> Tensor:
    """`gather`, where the other axes broadcast and indices may be negative. Without `dim`, both are flattened."""
    name, indices = "take_along_dim", as_operand(indices)
    if dim is None or input.ndim == 0 == indices.ndim:
        return take(input, flat(indices) if dim is None else indices)
    if indices.ndim != input.ndim:
        raise InputError(f"{name}: shapes {input.shape} and {indices.shape} must have equally many dimensions")
    dim = axis(dim, input.ndim, name)
    if how := element_lookup(input, dim, indices := as_index(indices, name), name):
        return gather_along(input, indices, how=how._replace(negative=True))
    check_broadcast(name, *((*x.shape[:dim], 1, *x.shape[dim + 1 :]) for x in (input, indices)))
    grid = [constant_on_device_of(line, indices) for line in np.indices(input.shape, sparse=True)]
    grid[dim] = checked_index(indices, input.shape[dim], name, negative=True)
    return gather_rows(input, *grid)


def index_vector(index: Operand, name: str) -> Tensor:
    """`index`, one integer or a vector of them, as an int64 vector."""
    index = as_index(index, name)
    if index.ndim > 1:
        raise InputError(f"{name}: the index must be a vector, got shape {index.shape}")
    return index if index.ndim else flat(index)


@op
def index_select(input: Tensor, dim: int, index: Operand) -> Tensor:
    """The slices along `dim` that the vector `index` names."""
    how = lookup("index_select", axis(dim, input.ndim, "index_select"))
    picked = gather_along(input if input.ndim else flat(input), index_vector(index, how.name), how=how)
    return picked if input.ndim else picked.reshape(())


@op
def masked_select(input: Tensor, mask: Operand) -> Tensor:
    """The vector of the elements at which `mask` is true; the two broadcast."""
    mask = checked_mask(mask, "masked_select")
    shape = check_broadcast("masked_select", input.shape, mask.shape)
    return input.expand(shape)[mask.expand(shape)]


@op
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The (count, ndim) positions of the elements that are not zero; or, `as_tuple`, a vector for each axis."""
    values = input._values("nonzero")
    if not values.ndim and not as_tuple:
        return wrap(kernels.copy(np.argwhere(values), dtypes.int64, range(2)))
    places = true_places(values)
    return tuple(map(wrap, places)) if as_tuple else wrap(kernels.join(*[x[:, None] for x in places], dim=-1))


@op
def argwhere(input: Tensor) -> Tensor:
    """The (count, ndim) positions of the elements that are not zero."""
    return nonzero(input)


@op
def repeat_interleave(
    input: Tensor, repeats: Operand | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Each slice along `dim` (default: each element) `repeats` times in a row: one count, or one for each slice.

    With counts alone: each of 0, 1, 2, ... that many times.
    """
    if repeats is None:
        input, repeats = wrap(np.arange(input.numel())).to(input.device), input
    if dim is None or not input.ndim:
        input, dim = input.flatten(), dim or 0
    dim = axis(dim, input.ndim, "repeat_interleave")
    head, length, tail = input.shape[:dim], input.shape[dim], input.shape[dim + 1 :]
    counts: Any = repeats if type(repeats) is int and repeats >= 0 else _counts(repeats, length)
    total = counts * length if type(counts) is int else int(counts.sum())
    if output_size not in (None, total):
        raise InputError(f"repeat_interleave: output_size is {output_size}, but the counts add up to {total}")
    if type(counts) is not int:
        return index_select(input, dim, wrap(np.arange(length).repeat(counts)))
    before, expanded = (*head, length, 1, *tail), (*head, length, counts, *tail)
    return repeated(input, before=before, expanded=expanded, after=(*head, total, *tail))


def _counts(repeats: Operand, length: int) -> Any:
    """One int, or an array with a count for each of `length` slices. They decide the shape, so the host needs them."""
    counts = kernels.to_host(as_operand(repeats)._values("repeat_interleave"))
    if counts.dtype not in dtypes.INTEGER or counts.shape not in ((), (1,), (length,)) or (counts < 0).any():
        raise InputError(f"repeat_interleave: expected 1 or {length} whole counts of 0 or more, got {counts}")
    return counts.item() if counts.size == 1 else counts
