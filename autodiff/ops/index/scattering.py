"""Writing and combining elements by index or by mask. Where an index repeats in a plain write, the last value holds."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import Operand, Tensor, as_operand, primitive, wrap
from autodiff.kernels import Lookup, tuning
from autodiff.ops.declare import Scalar, axis, method, op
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
from autodiff.ops.index.indexing import gather_rows, scatter_sum
from autodiff.ops.index.lookups import add_along, write_along
from autodiff.ops.index.writes import fitted, write
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.shape.joining import cat
from autodiff.ops.shape.views import basic_index, batch_all
from autodiff.ops.tensors.conversion import constant_on_device_of


def _source(src: Operand, x: Tensor, name: str) -> Tensor:
    src = as_operand(src)
    if src.dtype is x.dtype:
        return src
    if not dtypes.can_cast(src.dtype, x.dtype):
        raise TypeError(f"{name}: a {x.dtype} tensor cannot hold {src.dtype} values")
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
        raise ValueError(f"{name}: an index of shape {positions.shape} does not fit in a source of shape {src.shape}")
    return flat(src if have == need else basic_index(src, key=(*map(slice, need), ...))), flat(positions)


def _share_among_ties(g: Tensor, x: Tensor, values: Tensor, rows: Tensor, out: Tensor) -> tuple:
    own, given = (x == out) | (x != x), (values == gather_rows(out, rows)) | (values != values)
    share = g / (own.to(g.dtype) + scatter_sum(given.to(g.dtype), rows, shape=out.shape))
    return where(own, share, 0), where(given, gather_rows(share, rows), 0), None


def _batch_extreme_at(batched: Sequence[bool], *inputs: Tensor, largest: bool) -> Tensor:
    x, values, rows = batch_all(batched, inputs)
    rows = rows + constant_on_device_of(np.arange(len(x))[:, None] * x.shape[1], rows)
    return _extreme_at(x.flatten(0, 1), values.flatten(0, 1), flat(rows), largest=largest).reshape(x.shape)


@primitive(joint=_share_among_ties, batching=_batch_extreme_at)
def _extreme_at(x: np.ndarray, values: np.ndarray, rows: np.ndarray, *, largest: bool) -> np.ndarray:
    result = kernels.copy(x)
    (np.maximum if largest else np.minimum).at(result, rows, values)
    return result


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


def _reduce_rows(x: Tensor, values: Tensor, rows: Tensor, reduce: str, include_self: bool, name: str) -> Tensor:
    """A copy of x with values[i] combined into x[rows[i]]."""
    if reduce not in ("sum", "prod", "mean", "amax", "amin"):
        raise ValueError(f"{name}: reduce is 'sum', 'prod', 'mean', 'amax' or 'amin', not {reduce!r}")
    if reduce == "mean" or not include_self:
        counts = _per_row(scatter_sum(x.new_ones(rows.shape, dtype=np.int64), rows, shape=x.shape[:1]), x)
    if not include_self:
        lowest, highest = dtypes.BOUNDS.get(x.dtype, (-math.inf, math.inf))
        identity = {"prod": 1, "amax": lowest, "amin": highest}.get(reduce, 0)
        x = where(counts > 0, wrap(x.dtype.type(identity)), x)
    if reduce == "prod":
        return _product_at(x, values, rows)
    if reduce in ("amax", "amin"):
        return _extreme_at(x, values, rows, largest=reduce == "amax")
    total = x + scatter_sum(values, rows, shape=x.shape)
    if reduce == "sum":
        return total
    counts = counts + 1 if include_self else counts.clamp(min=1)
    return total / counts if x.dtype in dtypes.INEXACT else (total // counts).to(x.dtype)


def _reduce_elements(
    x: Tensor, dim: int, index: Operand, src: Operand, reduce: str, include_self: bool, name: str
) -> Tensor:
    return _reduce_rows(flat(x), *_elements(x, dim, index, src, name), reduce, include_self, name).reshape(x.shape)


@op(inplace=True)
def scatter_reduce(
    input: Tensor, dim: int, index: Operand, src: Operand, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter`, where all values for one place are combined by "sum", "prod", "mean", "amax" or "amin"."""
    return _reduce_elements(input, dim, index, src, reduce, include_self, "scatter_reduce")


@op(inplace=True)
def scatter_add(input: Tensor, dim: int, index: Operand, src: Operand) -> Tensor:
    """`scatter`, where the values are added: out[index[i, j], j] += src[i, j] for dim 0."""
    index = as_index(index, "scatter_add")
    how = element_lookup(input, dim, index, "scatter_add")
    if how and isinstance(src, Tensor) and src.shape == index.shape:
        return add_along(input, _source(src, input, how.name), index, shape=input.shape, how=how)
    return _reduce_elements(input, dim, index, src, "sum", True, "scatter_add")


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
    if (src is not None and value is not None) or (src := value if src is None else src) is None:
        raise TypeError("scatter: give either src or value")
    if reduce is not None:
        if reduce not in ("add", "multiply"):
            raise ValueError(f"scatter: reduce is 'add' or 'multiply', not {reduce!r}")
        return tensor.scatter_reduce_(dim, index, src, "sum" if reduce == "add" else "prod")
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
    index = as_index(index, "scatter")
    plain = value is None and reduce is None
    native = input.dtype in dtypes.KERNEL_FLOATS and input.numel() >= tuning.NATIVE_LOOKUP_ELEMENTS
    how = element_lookup(input, dim, index, "scatter") if plain and native else None
    if how and isinstance(src, Tensor) and src.shape == index.shape:
        return write_along(input, _source(src, input, "scatter"), index, how=how)
    return scatter_(input.clone(), dim, index, src, value=value, reduce=reduce)


def _slice_indices(x: Tensor, dim: int, index: Operand, name: str, negative: bool = False) -> tuple[Tensor, Tensor]:
    """A view of x with `dim` first, and `index` as a checked vector for that axis."""
    dim = axis(dim, x.ndim, name)
    slices = x.movedim(dim, 0) if dim else x if x.ndim else x.unsqueeze(0)
    return slices, checked_index(index_vector(index, name), len(slices), name, negative)


def _slices(x: Tensor, dim: int, index: Operand, source: Operand, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """x and `source` with `dim` first, and the checked index."""
    (slices, index), source = _slice_indices(x, dim, index, name), _source(source, x, name)
    values = source.movedim(dim, 0) if source.ndim == x.ndim > 0 else source if source.ndim else source.unsqueeze(0)
    if values.shape != (len(index), *slices.shape[1:]):
        raise ValueError(f"{name}: shape {source.shape} is not {len(index)} slices of {x.shape} along dim {dim}")
    return slices, values, index


def _reduce_slices(
    x: Tensor, dim: int, index: Operand, source: Operand, reduce: str, include_self: bool, name: str
) -> Tensor:
    result = _reduce_rows(*_slices(x, dim, index, source, name), reduce, include_self, name)
    return result.movedim(0, dim).clone() if axis(dim, x.ndim, name) else result if x.ndim else result.reshape(())


@op(inplace=True)
def index_add(input: Tensor, dim: int, index: Operand, source: Operand, *, alpha: Scalar = 1) -> Tensor:
    """A copy with slice i of alpha * source added to slice index[i] along `dim`."""
    how, shape = Lookup("index_add", axis(dim, input.ndim, "index_add")), input.shape
    index = index_vector(index, how.name)
    source = _source(source if alpha == 1 else as_operand(source) * alpha, input, how.name)
    if shape and source.shape == (*shape[: how.dim], *index.shape, *shape[how.dim + 1 :]):
        return add_along(input, source, index, shape=shape, how=how)
    return _reduce_slices(input, dim, index, source, "sum", True, how.name)


@op(inplace=True)
def index_reduce(
    input: Tensor, dim: int, index: Operand, source: Operand, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`index_add`, where all slices for one place are combined by "prod", "mean", "amax" or "amin"."""
    return _reduce_slices(input, dim, index, source, reduce, include_self, "index_reduce")


@method
def index_copy_(tensor: Tensor, dim: int, index: Operand, source: Operand) -> Tensor:
    """Slice index[i] along `dim` becomes slice i of `source`."""
    slices, values, index = _slices(tensor, dim, index, source, "index_copy")
    write(slices, values, "index_copy_", [index])
    return tensor


@method
def index_fill_(tensor: Tensor, dim: int, index: Operand, value: Scalar) -> Tensor:
    """The slices along `dim` that the vector `index` names become one number."""
    slices, index = _slice_indices(tensor, dim, index, "index_fill", negative=True)
    write(slices, fitted(value, tensor.dtype, (), "index_fill"), "index_fill_", [index])
    return tensor


@method
def index_put_(tensor: Tensor, indices: Sequence[Any], values: Operand, accumulate: bool = False) -> Tensor:
    """self[indices] = values, for a tuple of index tensors. With `accumulate` the values are added, repeats too."""
    key = tuple(slice(None) if index is None else index for index in indices)
    if not accumulate:
        tensor[key] = values
        return tensor
    positions = constant_on_device_of(np.arange(tensor.numel()).reshape(tensor.shape), tensor)[key]
    values = fitted(values, tensor.dtype, positions.shape, "index_put").to(tensor.dtype).expand(positions.shape)
    return tensor.copy_(tensor + scatter_sum(values, positions, shape=(tensor.numel(),)).reshape(tensor.shape))


@method
def masked_scatter_(tensor: Tensor, mask: Operand, source: Operand) -> Tensor:
    """The places where `mask`, broadcast, is true take the elements of `source` in order."""
    mask, source = checked_mask(mask, "masked_scatter").expand(tensor.shape), _source(source, tensor, "masked_scatter")
    count = int(np.count_nonzero(mask._values("masked_scatter")))
    if count > source.numel():
        raise ValueError(f"masked_scatter: the mask names {count} places, but the source has shape {source.shape}")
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
        raise ValueError(f"fill_diagonal_: expected a matrix or equally long axes, got shape {tensor.shape}")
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
