"""Writing and combining elements by index or by mask. Where an index repeats in a plain write, the last value holds."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import Operand, Tensor, as_operand, primitive, wrap
from autodiff.errors import DtypeError, InputError
from autodiff.kernels import Lookup, tuning
from autodiff.ops.declare import Scalar, axis, method, one_pass, op
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.index.gathering import (
    as_index,
    checked_index,
    checked_mask,
    element_lookup,
    flat,
    flat_positions,
    index_vector,
)
from autodiff.ops.index.lookups import add_along, for_elements, gather_along, lookup, write_along
from autodiff.ops.index.writes import fitted, write, write_at
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.shape.joining import cat
from autodiff.ops.shape.view_primitives import basic_index, batch_all
from autodiff.ops.tensors.conversion import cast, constant_on_device_of


def _source(src: Operand, x: Tensor, name: str) -> Tensor:
    src = as_operand(src)
    if src.dtype is x.dtype:
        return src
    if not dtypes.can_cast(src.dtype, x.dtype):
        raise DtypeError(f"{name}: a {x.dtype} tensor cannot hold {src.dtype} values")
    return src.to(x.dtype)


def _elements(x: Tensor, dim: int, index: Operand, src: Operand, name: str) -> tuple[Tensor, Tensor]:
    """The vector of values that a scatter moves, and their positions in the flattened x."""
    positions = flat_positions(x.shape, dim, index, name)
    if not isinstance(src, Tensor | np.ndarray):
        return fitted(src, x.dtype, (), name).expand(positions.numel()), flat(positions)
    src = _source(src, x, name)
    if not positions._array.size:
        return flat(src)[:0], flat(positions)
    have, need = src.shape or (1,), positions.shape or (1,)
    if len(have) != len(need) or any(n < m for n, m in zip(have, need, strict=True)):
        raise InputError(f"{name}: an index of shape {positions.shape} does not fit in a source of shape {src.shape}")
    return flat(src if have == need else basic_index(src, key=(*map(slice, need), ...))), flat(positions)


@one_pass
def is_tie(x: Any, extreme: Any) -> Any:
    """Whether an element shares the gradient of the extreme that it went into."""
    return (x == extreme) | (x != x)


@one_pass
def only_at(g: Any, ties: Any) -> Any:
    """g where `ties` holds, and 0 elsewhere."""
    return where(ties, g, 0)


def _share_among_ties(g: Any, x: Any, values: Any, index: Any, out: Any, how: Lookup) -> tuple:
    own, given = is_tie(x, out), is_tie(values, gather_along(out, index, how=how))
    ties = add_along(cast(own, dtype=g.dtype), cast(given, dtype=g.dtype), index, shape=out.shape, how=how)
    return only_at(share := g / ties, own), only_at(gather_along(share, index, how=how), given), None


def _batch_extreme_at(batched: Sequence[bool], *inputs: Tensor, how: Lookup, largest: bool) -> Tensor:
    x, values, index = batch_all(batched, inputs)
    entries, each = for_elements(index, x.shape, how)
    return _extreme_at(x, values, entries, how=each, largest=largest)


@primitive(joint=_share_among_ties, batching=_batch_extreme_at, on_arrays=True)
def _extreme_at(x: np.ndarray, values: np.ndarray, index: np.ndarray, *, how: Lookup, largest: bool) -> np.ndarray:
    return kernels.extreme_at(x, values, index, how, largest)


@primitive(batching="broadcast")
def _grouping_order(rows: np.ndarray) -> np.ndarray:
    return np.argsort(rows, kind="stable")


def _per_row(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(len(vector), *(1,) * (like.ndim - 1))


def _product_at(x: Tensor, values: Tensor, rows: Tensor) -> Tensor:
    """Running products within each row's group, by doubling. With no division, zeros are right at every order."""
    order = _grouping_order(rows)
    rows, values, shift = rows[order], values[order], 1
    while shift < len(rows):
        same = rows[shift:] == rows[:-shift]
        if not same._innermost()._values("repeated indices").any():
            break
        later = values[shift:]
        values = cat([values[:shift], where(_per_row(same, x), later * values[:-shift], later)])
        shift *= 2
    factors = x.new_ones(x.shape)
    write(factors, values, "prod", [rows])
    return x * factors


def _counts(x: Tensor, index: Tensor, how: Lookup) -> Tensor:
    """How many entries of an index name each place of x, with length 1 along the axes where that cannot differ."""
    dim, array = how.dim, index._array
    if how.slices:
        index = index.reshape(*(1,) * dim, len(index), *(1,) * (x.ndim - dim - 1))
    elif index._trace is None and array.size:
        # `expand` has spread many an index.
        key = [slice(None if step or i == dim else 1) for i, step in enumerate(array.strides)]
        index = basic_index(index, key=(*key, ...))
    shape = (*index.shape[:dim], x.shape[dim], *index.shape[dim + 1 :])
    zeros, ones = (x.new_full(size, value, dtype=dtypes.float64) for size, value in ((shape, 0), (index.shape, 1)))
    return add_along(zeros, ones, index, shape=shape, how=how._replace(slices=False)).long()


def _reduce_at(x: Tensor, values: Tensor, index: Tensor, how: Lookup, reduce: str, include_self: bool) -> Tensor:
    """A copy of x with each of `values` combined into the place from which `gather_along` would read it.

    For "prod", the index is a checked vector for the first axis.
    """
    if reduce not in ("sum", "prod", "mean", "amax", "amin"):
        raise InputError(f"{how.name}: reduce is 'sum', 'prod', 'mean', 'amax' or 'amin', not {reduce!r}")
    if reduce == "mean" or not include_self:
        counts = _counts(x, index, how)
    if not include_self:
        lowest, highest = dtypes.BOUNDS.get(x.dtype, (-math.inf, math.inf))
        identity = {"prod": 1, "amax": lowest, "amin": highest}.get(reduce, 0)
        x = where(counts > 0, wrap(x.dtype.type(identity)), x)
    if reduce == "prod":
        return _product_at(x, values, index)
    if reduce in ("amax", "amin"):
        return _extreme_at(x, values, index, how=how, largest=reduce == "amax")
    total = add_along(x, values, index, shape=x.shape, how=how)
    if reduce == "sum":
        return total
    counts = counts + 1 if include_self else counts.clamp(min=1)
    return total / counts if x.dtype in dtypes.INEXACT else (total // counts).to(x.dtype)


def _reduce_elements(
    x: Tensor, dim: int, index: Operand, src: Operand, reduce: str, include_self: bool, name: str
) -> Tensor:
    index = as_index(index, name)
    how = element_lookup(x, dim, index, name)
    if how and reduce != "prod" and isinstance(src, Tensor) and src.shape == index.shape:
        return _reduce_at(x, _source(src, x, name), index, how, reduce, include_self)
    values, positions = _elements(x, dim, index, src, name)
    return _reduce_at(flat(x), values, positions, lookup(name, 0), reduce, include_self).reshape(x.shape)


@op(inplace=True, accumulates=True)
def scatter_reduce(
    input: Tensor, dim: int, index: Operand, src: Operand, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter`, where all values for one place are combined by "sum", "prod", "mean", "amax" or "amin"."""
    return _reduce_elements(input, dim, index, src, reduce, include_self, "scatter_reduce")


@op(inplace=True)
def scatter_add(input: Tensor, dim: int, index: Operand, src: Operand) -> Tensor:
    """`scatter`, where the values are added: out[index[i, j], j] += src[i, j] for dim 0."""
    return _reduce_elements(input, dim, index, src, "sum", True, "scatter_add")


def _one_source(src: Operand | None, value: Scalar | None) -> Any:
    if (src is None) == (value is None):
        raise TypeError("scatter: give either src or value")
    return value if src is None else src


def _whole_lines(x: Tensor, dim: int, index: Tensor, src: Operand) -> Lookup | None:
    """The lookup of a scatter whose index spans the other axes of x, with one number or a value for each entry."""
    fits = src.shape == index.shape if isinstance(src, Tensor) else type(src) in (bool, int, float)
    return element_lookup(x, dim, index, "scatter") if fits else None


@method
def scatter_(
    tensor: Tensor,
    dim: int,
    index: Operand,
    src: Operand | None = None,
    *,
    value: Scalar | None = None,
    reduce: str | None = None,
) -> Tensor:
    """The reverse of `gather`: self[index[i, j], j] = src[i, j] for dim 0, or one `value`; or "add" or "multiply"."""
    src, index = _one_source(src, value), as_index(index, "scatter")
    if reduce is not None:
        if reduce not in ("add", "multiply"):
            raise InputError(f"scatter: reduce is 'add' or 'multiply', not {reduce!r}")
        return tensor.scatter_reduce_(dim, index, src, "sum" if reduce == "add" else "prod")
    # Unless the write is a small part of a large tensor, a copy costs less than finding the positions does.
    is_dense = tensor.numel() < tuning.THREADED_FILL_ELEMENTS or index.numel() > tuning.DEFERRED_SHARE * tensor.numel()
    if is_dense and _whole_lines(tensor, dim, index, src):
        return tensor._update(scatter, "scatter_", (dim, index, src), {})
    values, positions = _elements(tensor, dim, index, src, "scatter")
    if tensor.is_contiguous():
        write(tensor.view(-1), values, "scatter_", [positions])
        return tensor
    return tensor.copy_(tensor.clone().scatter_(dim, index, src))


@op
def scatter(
    input: Tensor,
    dim: int,
    index: Operand,
    src: Operand | None = None,
    *,
    value: Scalar | None = None,
    reduce: str | None = None,
) -> Tensor:
    """A copy after `scatter_`, the reverse of `gather`: out[index[i, j], j] = src[i, j] for dim 0."""
    src, index = _one_source(src, value), as_index(index, "scatter")
    if reduce is not None or not (how := _whole_lines(input, dim, index, src)):
        return scatter_(input.clone(), dim, index, src, reduce=reduce)
    if isinstance(src, Tensor):
        return write_along(input, _source(src, input, "scatter"), index, how=how)
    return write_along(input, fitted(src, input.dtype, (), "scatter").expand(index.shape), index, how=how)


def _slices(x: Tensor, dim: int, index: Operand, source: Operand, name: str) -> tuple[Tensor, Tensor, Tensor, int]:
    """x and `source` with at least one axis, the checked vector that pairs their slices, and `dim` from the start."""
    how = lookup(name, axis(dim, x._array.ndim, name))
    index, source = index_vector(index, name), _source(source, x, name)
    slices, values = x if x._array.ndim else x[None], source if source._array.ndim else source[None]
    shape = slices._array.shape
    if values._array.shape != how.picked_shape(shape, index._array.shape):
        raise InputError(f"{name}: shape {source.shape} is not {len(index)} slices of {x.shape} along dim {dim}")
    return slices, values, checked_index(index, shape[how.dim], name), how.dim


def _reduce_slices(
    x: Tensor, dim: int, index: Operand, source: Operand, reduce: str, include_self: bool, name: str
) -> Tensor:
    slices, values, index, dim = _slices(x, dim, index, source, name)
    if dim:
        slices, values = slices.movedim(dim, 0), values.movedim(dim, 0)
    result = _reduce_at(slices, values, index, lookup(name, 0), reduce, include_self)
    return result.movedim(0, dim).clone() if dim else result if x.ndim else result.reshape(())


@op(inplace=True)
def index_add(input: Tensor, dim: int, index: Operand, source: Operand, *, alpha: Scalar = 1) -> Tensor:
    """A copy with slice i of alpha * source added to slice index[i] along `dim`."""
    how, shape = lookup("index_add", axis(dim, input.ndim, "index_add")), input.shape
    index = index_vector(index, how.name)
    source = _source(source if alpha == 1 else as_operand(source) * alpha, input, how.name)
    if shape and source.shape == (*shape[: how.dim], *index.shape, *shape[how.dim + 1 :]):
        return add_along(input, source, index, shape=shape, how=how)
    return _reduce_slices(input, dim, index, source, "sum", True, how.name)


@op(inplace=True, accumulates=True)
def index_reduce(
    input: Tensor, dim: int, index: Operand, source: Operand, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`index_add`, where all slices for one place are combined by "prod", "mean", "amax" or "amin"."""
    return _reduce_slices(input, dim, index, source, reduce, include_self, "index_reduce")


@method
def index_copy_(tensor: Tensor, dim: int, index: Operand, source: Operand) -> Tensor:
    """Slice index[i] along `dim` becomes slice i of `source`."""
    slices, values, index, dim = _slices(tensor, dim, index, source, "index_copy")
    write_at(slices, (*(slice(None),) * dim, index), values, "index_copy_")
    return tensor


@method
def index_fill_(tensor: Tensor, dim: int, index: Operand, value: Scalar) -> Tensor:
    """The slices along `dim` that the vector `index` names become one number."""
    name, slices = "index_fill_", tensor if tensor.ndim else tensor[None]
    key = *(slice(None),) * axis(dim, tensor.ndim, name), index_vector(index, name)
    write_at(slices, key, fitted(value, tensor.dtype, (), name), name)
    return tensor


@method
def index_put_(tensor: Tensor, indices: Sequence[Any], values: Operand, accumulate: bool = False) -> Tensor:
    """self[indices] = values, for a tuple of index tensors. With `accumulate` the values are added, repeats too."""
    key = tuple(slice(None) if index is None else index for index in indices)
    if not accumulate:
        tensor[key] = values
        return tensor
    if len(key) == 1 and isinstance(key[0], Tensor) and key[0].dtype in dtypes.INTEGER and tensor.ndim:
        source, index, how = tensor, as_index(key[0], "index_put"), lookup("index", 0, True, True)
    else:
        index = constant_on_device_of(np.arange(tensor.numel()).reshape(tensor.shape), tensor)[key]
        source, how = flat(tensor), lookup("index_put", 0)
    shape = how.picked_shape(source.shape, index.shape)
    values = fitted(values, tensor.dtype, shape, "index_put").to(tensor).expand(shape)
    total = add_along(source, values, index, shape=source.shape, how=how)
    return tensor._assign(total if source is tensor else total.reshape(tensor.shape), "index_put_")


@method
def masked_scatter_(tensor: Tensor, mask: Operand, source: Operand) -> Tensor:
    """The places where `mask`, broadcast, is true take the elements of `source` in order."""
    mask, source = checked_mask(mask, "masked_scatter").expand(tensor.shape), _source(source, tensor, "masked_scatter")
    count = int(np.count_nonzero(mask._values("masked_scatter")))
    if count > source.numel():
        raise InputError(f"masked_scatter: the mask names {count} places, but the source has shape {source.shape}")
    tensor[mask] = flat(source)[:count]
    return tensor


@op
def masked_scatter(input: Tensor, mask: Operand, source: Operand) -> Tensor:
    """A copy, broadcast with `mask`, whose places where that is true take the elements of `source` in order."""
    shape = check_broadcast("masked_scatter", input.shape, as_operand(mask).shape)
    return masked_scatter_(input.expand(shape).clone(), mask, source)


@method
def fill_diagonal_(tensor: Tensor, fill_value: Scalar, wrap: bool = False) -> Tensor:
    """Set the main diagonal to one number. With `wrap`, a tall matrix starts another after skipping a row."""
    if tensor.ndim < 2 or (tensor.ndim > 2 and len(set(tensor.shape)) > 1):
        raise InputError(f"fill_diagonal_: expected a matrix or equally long axes, got shape {tensor.shape}")
    for start in range(0, len(tensor), tensor.shape[1] + 1) if wrap else [0]:
        line = tensor[start:]
        while line.ndim > 1:
            line = line.diagonal(0, -2, -1)
        write(line, fill_value, "fill_diagonal_")
    return tensor


@op
def index_copy(input: Tensor, dim: int, index: Operand, source: Operand) -> Tensor:
    """A copy in which slice index[i] along `dim` is slice i of `source`."""
    return index_copy_(input.clone(), dim, index, source)


@op
def index_fill(input: Tensor, dim: int, index: Operand, value: Scalar) -> Tensor:
    """A copy in which the slices along `dim` that the vector `index` names are one number."""
    return index_fill_(input.clone(), dim, index, value)


@op
def index_put(input: Tensor, indices: Sequence[Any], values: Operand, accumulate: bool = False) -> Tensor:
    """A copy with `values` written at a tuple of index tensors, or added there if `accumulate`."""
    return index_put_(input.clone(), indices, values, accumulate)
