"""Sums, means and extremes over axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core.primitive import primitive
from autodiff.core.tensor import Tensor
from autodiff.ops.conversion import as_inexact
from autodiff.ops.declare import Dims, axes, axis, op
from autodiff.ops.selection import where
from autodiff.ops.views import _expand, _reshape

__all__ = ["amax", "amin", "argmax", "argmin", "logsumexp", "mean", "nanmean", "nansum", "sum"]

# These primitives count `dims` from the end, so that a batch axis in front changes nothing.


@functools.lru_cache(maxsize=1024)
def _kept_shape(shape: tuple[int, ...], dims: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([1 if i in dims else n for i, n in enumerate(shape, -len(shape))])


def _reduce(kernel: Callable, x: Any, dims: tuple[int, ...], keepdim: bool) -> Any:
    if not dims:
        return kernels.copy(x)
    result = kernel(x, tuple([dim + x.ndim for dim in dims]))
    return result if keepdim else result.squeeze(dims)


def spread(g: Any, shape: tuple[int, ...], dims: tuple[int, ...]) -> Any:
    """The result of a reduction over `dims`, with or without those axes, broadcast back to `shape`."""
    return _expand(_reshape(g, shape=_kept_shape(shape, dims)) if g.shape else g, shape=shape)


@primitive(x=lambda g, x_shape, dims: spread(g, x_shape, dims), structure="linear", batching="expand", on_arrays=True)
def _sum(x: Any, *, dims: tuple[int, ...], keepdim: bool) -> Any:
    return _reduce(kernels.reduce_sum, x, dims, keepdim)


@functools.lru_cache(maxsize=1024)
def _broadcast_axes(shape: tuple[int, ...], larger: tuple[int, ...]) -> tuple[int, ...]:
    padded = (1,) * (len(larger) - len(shape)) + shape
    return tuple([i for i in range(len(larger)) if padded[i] != larger[i]])


def sum_to(x: Any, shape: tuple[int, ...]) -> Any:
    """Undo the broadcast of `shape` to that of x, a tensor or (in the engine) an array."""
    summed = _broadcast_axes(shape, x.shape)
    if summed and type(x) is np.ndarray:
        return kernels.reduce_sum(x, summed).reshape(shape)
    return _reshape(_sum(x, dims=tuple([i - x.ndim for i in summed]), keepdim=True) if summed else x, shape=shape)


def from_end(dim: Dims, x: Tensor, name: str) -> tuple[int, ...]:
    """A user's `dim` as sorted negative axes of x."""
    ndim = x._data.ndim
    return tuple(range(-ndim, 0) if dim is None else [i - ndim for i in axes(dim, ndim, name)])


def accumulable(x: Tensor, dtype: Any) -> Tensor:
    """x in the dtype of its sums and products: `dtype` if given, else int64 for integers and bools."""
    return x if dtype is None and dtypes.is_inexact(x.dtype) else x.to(dtypes.int64 if dtype is None else dtype)


@op
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The sum over `dim` (default: all axes), accumulated in float64. Integers and bools give int64."""
    total = _sum(accumulable(input, dtype), dims=from_end(dim, input, "sum"), keepdim=keepdim)
    return total if dtype is None else total.to(dtype)


@op
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The mean over `dim` (default: all axes). Integers and bools give the default float dtype."""
    if dtype is not None or not dtypes.is_inexact(input.dtype):
        input = input.to(dtypes.as_dtype(dtype))
    if input.dtype == dtypes.float16:  # its sum would overflow
        return mean(input.float(), dim, keepdim).half()
    dims = from_end(dim, input, "mean")
    return _sum(input, dims=dims, keepdim=keepdim) / math.prod([input.shape[i] for i in dims])


@op
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """`sum` of the elements that are not NaN."""
    return sum(where(input == input, input, False), dim, keepdim, dtype=dtype)


@op
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """`mean` of the elements that are not NaN."""
    if input.dtype == dtypes.float16 and dtype is None:  # its sum would overflow
        return nanmean(input.float(), dim, keepdim).half()
    return nansum(input, dim, keepdim, dtype=dtype) / sum(input == input, dim, keepdim)


def _share_among_ties(g: Tensor, x: Tensor, out: Tensor, dims: tuple[int, ...]) -> Tensor:
    ties = (x == spread(out, x.shape, dims)) | (x != x)
    return where(ties, spread(g, x.shape, dims) / _sum(ties.to(x.dtype), dims=dims, keepdim=True), 0)


@primitive(x=_share_among_ties, batching="expand")
def _extreme(x: Any, *, dims: tuple[int, ...], keepdim: bool, largest: bool) -> Any:
    return _reduce(kernels.reduce_max if largest else kernels.reduce_min, x, dims, keepdim)


def nonempty_dims(x: Tensor, dim: Dims, name: str) -> tuple[int, ...]:
    """`from_end`, for ops that pick an element by its order."""
    if x.dtype.kind == "c":
        raise TypeError(f"{name}: complex numbers have no order")
    dims = from_end(dim, x, name)
    if not all(x.shape[i] for i in dims):
        raise ValueError(f"{name}: a tensor of shape {x.shape} has no elements along dim {dim}")
    return dims


@op
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest value over `dim` (default: all axes). Ties share the gradient equally."""
    return _extreme(input, dims=nonempty_dims(input, dim, "amax"), keepdim=keepdim, largest=True)


@op
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest value over `dim` (default: all axes). Ties share the gradient equally."""
    return _extreme(input, dims=nonempty_dims(input, dim, "amin"), keepdim=keepdim, largest=False)


@primitive(batching="expand")
def _position_of_extreme(x: np.ndarray, *, dim: int, keepdim: bool, largest: bool) -> np.ndarray:
    return (np.argmax if largest else np.argmin)(x, dim, keepdims=keepdim)


def _find_extreme(x: Tensor, dim: int | None, keepdim: bool, largest: bool) -> Tensor:
    name = "argmax" if largest else "argmin"
    nonempty_dims(x, dim, name)
    if dim is None or not x.ndim:
        found = _position_of_extreme(_reshape(x, shape=(x.numel(),)), dim=-1, keepdim=False, largest=largest)
        return found.reshape((1,) * x.ndim) if keepdim else found
    return _position_of_extreme(x, dim=axis(dim, x.ndim, name) - x.ndim, keepdim=keepdim, largest=largest)


@op
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first largest value along `dim`, or in the flattened tensor."""
    return _find_extreme(input, dim, keepdim, largest=True)


@op
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first smallest value along `dim`, or in the flattened tensor."""
    return _find_extreme(input, dim, keepdim, largest=False)


@op
def logsumexp(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """log(sum(exp(input))) over `dim`, without overflow. Where every term is -inf, so is it, with a zero gradient."""
    input = as_inexact(input)
    shift: Any = 0
    if input.numel():
        shift = amax(input.detach().real, dim, keepdim=True)
        shift = where(abs(shift) < math.inf, shift, 0)
    total = sum((input - shift).exp(), dim, keepdim=True)
    result = where(total == 0, -math.inf, where(total == 0, 1, total).log() + shift)
    return result if keepdim else result.squeeze(axes(dim, input.ndim, "logsumexp"))
