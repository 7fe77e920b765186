"""Copies with the elements reversed, rotated or repeated."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from autodiff import kernels
from autodiff.core import Tensor, primitive
from autodiff.ops.declare import Sizes, axes, axis, method, op, sizes
from autodiff.ops.shape.views import _expand, _reshape, along


@functools.lru_cache(maxsize=256)
def _from_end(dims: tuple[int, ...], ndim: int) -> tuple[int, ...]:
    return tuple([dim - ndim for dim in axes(dims, ndim, "flip")]) if dims else ()


@primitive(
    x=lambda g, dims: _flip(g, dims=dims), structure="linear", batching="broadcast", on_arrays=True, carries_mask=True
)
def _flip(x: np.ndarray, *, dims: tuple[int, ...]) -> np.ndarray:
    return kernels.flip(x, dims=dims)


@op
def flip(input: Tensor, *dims_: Sizes, dims: int | Sequence[int] | None = None) -> Tensor:
    """A copy with the given axes reversed."""
    given = sizes(dims_ if dims is None else (dims,), "flip")
    return _flip(input, dims=_from_end(given, input._array.ndim))


@op
def fliplr(input: Tensor) -> Tensor:
    """A copy with axis 1 reversed."""
    return flip(input, axis(1, input.ndim, "fliplr"))


@op
def flipud(input: Tensor) -> Tensor:
    """A copy with axis 0 reversed."""
    return flip(input, 0)


@op
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """A copy turned k quarter turns, from the first of two axes towards the second."""
    if len(axes(dims, input.ndim, "rot90")) != 2 or len(dims) != 2:
        raise ValueError(f"rot90: expected two axes of shape {input.shape}, got {dims}")
    reversed_dims = ((), dims[:1], dims, dims[1:])[k % 4]
    return flip(input.transpose(*dims) if k % 2 else input, reversed_dims)


@primitive(
    x=lambda g, shift, dim: _roll(g, shift=-shift, dim=dim), structure="linear", batching="broadcast", on_arrays=True
)
def _roll(x: np.ndarray, *, shift: int, dim: int) -> np.ndarray:
    cut = -shift % (x.shape[dim] or 1)
    return kernels.join(x[along(dim, slice(cut, None))], x[along(dim, slice(cut))], dim=dim)


@op
def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Tensor:
    """A copy with the elements moved along `dims` (default: flattened), those that leave one end entering the other."""
    steps, named = sizes((shifts,), "roll"), () if dims is None else sizes((dims,), "roll")
    if len(steps) != (len(named) or 1):
        raise ValueError(f"roll: expected one shift for each dim, got shifts {shifts} and dims {dims}")
    if not named or not input.ndim:
        return roll(input.flatten(), steps, named or 0).reshape(input.shape)
    for step, dim in zip(steps, named, strict=True):
        input = _roll(input, shift=step, dim=axis(dim, input.ndim, "roll") - input.ndim)
    return input


def repeated(x: Tensor, before: Sequence[int], expanded: Sequence[int], after: Sequence[int]) -> Tensor:
    """A copy of x reshaped to `before`, expanded, and reshaped to `after`."""
    result = _reshape(_expand(_reshape(x, shape=tuple(before)), shape=tuple(expanded)), shape=tuple(after))
    return result if result._base is None else result.clone()


@method
def repeat(tensor: Tensor, *counts: Sizes, repeats: Sequence[int] | None = None) -> Tensor:
    """Copies of the whole tensor side by side, so many along each axis. Further counts add leading axes."""
    counts = sizes(counts if repeats is None else (repeats,), "repeat")
    if len(counts) < tensor.ndim or min(counts, default=0) < 0:
        raise ValueError(f"repeat: expected a count of 0 or more for each axis of shape {tensor.shape}, got {counts}")
    pairs = list(zip(counts, (1,) * (len(counts) - tensor.ndim) + tensor.shape, strict=True))
    before = [n for _, length in pairs for n in (1, length)]
    return repeated(tensor, before, [n for pair in pairs for n in pair], [math.prod(pair) for pair in pairs])


@op
def tile(input: Tensor, *counts: Sizes, dims: Sequence[int] | None = None) -> Tensor:
    """`repeat`, where missing leading counts are 1."""
    counts = sizes(counts if dims is None else (dims,), "tile")
    return repeat(input, (1,) * (input.ndim - len(counts)) + counts)
