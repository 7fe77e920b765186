"""Sums and softmax over the entries of a sparse tensor."""

import numpy as np

from autodiff import dtypes
from autodiff.core import Tensor
from autodiff.dtypes import DType
from autodiff.errors import DtypeError, InputError
from autodiff.ops.declare import Dims, axes, axis, in_fallback
from autodiff.ops.product.sparsity import Pattern
from autodiff.sparse.construction import in_layout
from autodiff.sparse.tensor import SparseTensor, summed_at


def _sparse(input: Tensor, name: str) -> SparseTensor:
    if not isinstance(input, SparseTensor):
        raise InputError(f"sparse.{name}: expected a sparse tensor; use {name} for a dense one")
    return input


def _without(pattern: Pattern, dims: tuple[int, ...]) -> Pattern:
    """The same entries, on the other axes alone."""
    kept = [dim for dim in range(len(pattern.shape)) if dim not in dims]
    return Pattern(pattern.indices[kept], tuple(pattern.shape[dim] for dim in kept))


def sum(input: Tensor, dim: Dims = None, dtype: DType = None, *, keepdim: bool = False) -> Tensor:
    """The sum of a sparse tensor along `dim`, or of all of it. It is dense only if no sparse dimension is left."""
    pattern, values = _sparse(input, "sum")._entries()
    dims, count = axes(dim, input.ndim, "sum"), len(pattern.shape)
    # The axis of length 1 gives the dtype of a sum even where no dense axis is summed.
    values = values.unsqueeze(-1).sum([*(dim - count + 1 for dim in dims if dim >= count), -1], dtype=dtype)
    rest = _without(pattern, dims)
    result = SparseTensor(rest, values).coalesce() if rest.shape else values.sum(0, dtype=values.dtype)
    for place in dims if keepdim else ():
        result = result.unsqueeze(place)
    if keepdim and isinstance(result, SparseTensor) and result.sparse_dim() == 2:
        return in_layout(result, input.layout)
    return result


def _shifted(input: Tensor, dim: int, dtype: DType, name: str) -> tuple[SparseTensor, Tensor, Tensor]:
    """The coalesced tensor; its values less the largest along `dim`; and the sum of their exponentials along it."""
    if dtypes.as_dtype(input.dtype if dtype is None else dtype) not in dtypes.FLOATING:
        raise DtypeError(f"sparse.{name}: expected floats, got {input.dtype}")
    tensor = in_fallback(_sparse(input, name).to(dtype)).coalesce()
    (pattern, values), dim = tensor._entries(), axis(dim, input.ndim, name)
    if dim >= len(pattern.shape):
        dim -= len(pattern.shape) - 1
        shifted = values - values.detach().amax(dim, keepdim=True)
        return tensor, shifted, shifted.exp().sum(dim, keepdim=True)
    rest = _without(pattern, (dim,))
    if (count := np.prod(rest.shape, dtype=np.int64)) <= pattern.size:
        slots = rest.positions()
    else:  # memory must follow the entries
        count, slots = rest.merged[0].size, rest.merged[1]
    index = tensor._constant(slots)
    spread = index.reshape(-1, *[1] * (values.ndim - 1)).expand_as(values)
    zeros = values.new_zeros(int(count), *values.shape[1:])
    shifted = values - zeros.scatter_reduce(0, spread, values.detach(), "amax", include_self=False)[index]
    return tensor, shifted, summed_at(shifted.exp(), slots, int(count))[index]


def softmax(input: Tensor, dim: int, *, dtype: DType = None) -> Tensor:
    """The softmax of a sparse tensor's entries along `dim`. Absent elements count as -inf, and stay absent."""
    tensor, shifted, totals = _shifted(input, dim, dtype, "softmax")
    return in_layout(tensor._with((shifted.exp() / totals).to(input.dtype if dtype is None else dtype)), input.layout)


def log_softmax(input: Tensor, dim: int, *, dtype: DType = None) -> Tensor:
    """The logarithm of `softmax`, at the entries."""
    tensor, shifted, totals = _shifted(input, dim, dtype, "log_softmax")
    return in_layout(tensor._with((shifted - totals.log()).to(input.dtype if dtype is None else dtype)), input.layout)
