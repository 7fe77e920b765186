"""Copies with the elements reversed, rotated or repeated."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.core import Tensor, primitive, sum_to
from autodiff.errors import InputError
from autodiff.ops.declare import Sizes, axes, axis, method, op, sizes
from autodiff.ops.routes.records import remembered
from autodiff.ops.shape.view_primitives import _reshape, empty_for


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
        raise InputError(f"rot90: expected two axes of shape {input.shape}, got {dims}")
    reversed_dims = ((), dims[:1], dims, dims[1:])[k % 4]
    return flip(input.transpose(*dims) if k % 2 else input, reversed_dims)


@functools.lru_cache(maxsize=256)
def _rolled_blocks(shape: tuple[int, ...], shifts: tuple[int, ...]) -> tuple[list[tuple[tuple, tuple]], list[int]]:
    """For shifts of the last axes: where each block goes and where it comes from; and the axes that move."""
    moves = []
    for length, shift in zip(shape, shifts, strict=True):
        cut = shift % (length or 1)
        moves.append([(slice(cut, None), slice(length - cut)), *[(slice(cut), slice(-cut, None))] * (cut > 0)])
    blocks = [((..., *(to for to, _ in block)), (..., *(of for _, of in block))) for block in itertools.product(*moves)]
    return blocks, [dim for dim, cuts in enumerate(moves, -len(moves)) if len(cuts) > 1]


@primitive(
    x=lambda g, shifts: _roll(g, shifts=tuple([-shift for shift in shifts])),
    structure="linear",
    batching="broadcast",
    on_arrays=True,
)
def _roll(x: np.ndarray, *, shifts: tuple[int, ...]) -> np.ndarray:
    blocks, dims = _rolled_blocks(x.shape[-len(shifts) :], shifts)
    if len(dims) == 1:
        return kernels.join(x[blocks[1][1]], x[blocks[0][1]], dim=dims[0])
    result = empty_for(x, x.shape)
    for target, source in blocks:
        kernels.copy_into(result[target], x[source])
    return result


@op
def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Tensor:
    """A copy with the elements moved along `dims` (default: flattened), those that leave one end entering the other."""
    steps, named, ndim = sizes((shifts,), "roll"), () if dims is None else sizes((dims,), "roll"), input.ndim
    if len(steps) != (len(named) or 1):
        raise InputError(f"roll: expected one shift for each dim, got shifts {shifts} and dims {dims}")
    if not named or not ndim:
        return roll(input.flatten(), steps, named or 0).reshape(input.shape)
    totals = [0] * ndim
    for step, dim in zip(steps, named, strict=True):
        totals[axis(dim, ndim, "roll")] += step
    return _roll(input, shifts=tuple(totals))


def _add_repeats(g: Any, x_shape: tuple[int, ...], before: tuple[int, ...], expanded: tuple[int, ...]) -> Any:
    return _reshape(sum_to(_reshape(g, shape=expanded), before), shape=x_shape)


@primitive(
    x=_add_repeats,
    structure="linear",
    batching=lambda batched, x, **shapes: repeated(x, **{name: (len(x), *shape) for name, shape in shapes.items()}),
    on_arrays=True,
    carries_mask=True,
)
def repeated(
    x: np.ndarray, *, before: tuple[int, ...], expanded: tuple[int, ...], after: tuple[int, ...]
) -> np.ndarray:
    """A copy of x reshaped to `before`, expanded, and reshaped to `after`."""
    result = kernels.empty(expanded, x.dtype, like=x)
    kernels.copy_into(result, x.reshape(before))
    return result.reshape(after)


@method
@remembered
def repeat(tensor: Tensor, *counts: Sizes, repeats: Sequence[int] | None = None) -> Tensor:
    """Copies of the whole tensor side by side, so many along each axis. Further counts add leading axes."""
    counts = sizes(counts if repeats is None else (repeats,), "repeat")
    if len(counts) < tensor.ndim or min(counts, default=0) < 0:
        raise InputError(f"repeat: expected a count of 0 or more for each axis of shape {tensor.shape}, got {counts}")
    pairs = list(zip(counts, (1,) * (len(counts) - tensor.ndim) + tensor.shape, strict=True))
    before, expanded = tuple([n for _, length in pairs for n in (1, length)]), tuple(itertools.chain(*pairs))
    return repeated(tensor, before=before, expanded=expanded, after=tuple(map(math.prod, pairs)))


@op
def tile(input: Tensor, *counts: Sizes, dims: Sequence[int] | None = None) -> Tensor:
    """`repeat`, where missing leading counts are 1."""
    counts = sizes(counts if dims is None else (dims,), "tile")
    return repeat(input, (1,) * (input.ndim - len(counts)) + counts)
