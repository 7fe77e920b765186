"""Views by strides: sliding windows, and `as_strided`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from autodiff import kernels
from autodiff.core import Tensor, origin, primitive, refresh, replay, share, storage_of, wrap
from autodiff.core.storage import steps_of
from autodiff.errors import InputError
from autodiff.ops.declare import axis, method, op, sizes
from autodiff.ops.memory import as_if_ordered
from autodiff.ops.shape.view_primitives import MOVES, empty_for
from autodiff.ops.shape.views import along


@primitive(
    x=lambda g, x_shape, dim, step: _add_windows(g, dim=dim, step=step, length=x_shape[dim]),
    batching="broadcast",
    **MOVES,
)
def _windows(x: np.ndarray, *, dim: int, size: int, step: int) -> np.ndarray:
    if step == size and x.size and x.shape[dim] % size == 0:
        at = x.ndim + dim
        tiles = x.reshape(*x.shape[:at], x.shape[at] // size, size, *x.shape[at + 1 :])
        return tiles.transpose(*range(at + 1), *range(at + 2, x.ndim + 1), at + 1)
    # Overlapping windows are read-only, like an expanded tensor.
    apart = step >= size or size + step > x.shape[dim]
    every = sliding_window_view(x, size, dim, writeable=apart and x.flags.writeable)
    return every[along(dim - 1, slice(None, None, step))]


@primitive(
    windows=lambda g, windows_shape, dim, step: _windows(g, dim=dim, size=windows_shape[-1], step=step),
    structure="linear",
    batching="broadcast",
    on_arrays=True,
)
def _add_windows(windows: np.ndarray, *, dim: int, step: int, length: int) -> np.ndarray:
    shape, count, size = list(windows.shape[:-1]), windows.shape[dim - 1], windows.shape[-1]
    shape[dim] = length
    if step == size and count * size == length > 0:
        # The windows tile the axis. It takes the place of theirs in memory, so that the copy moves whole runs.
        total = empty_for(windows.swapaxes(dim - 1, -1)[..., 0], tuple(shape))
        kernels.copy_into(_windows.forward(total, dim=dim, size=size, step=step), windows)
        return total
    total = kernels.zeros(tuple(shape), windows.dtype, like=windows)
    # Add in as few pieces as possible, none of which overlaps itself.
    for i in range(size if size <= count else 0):
        kernels.add_into(total[along(dim, slice(i, i + (count - 1) * step + 1, step))], windows[..., i])
    for i in range(count if size > count else 0):
        kernels.add_into(total[along(dim, slice(i * step, i * step + size))], windows.swapaxes(dim - 1, -1)[..., i])
    return total


@method
def unfold(tensor: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of windows of `size`, `step` apart along an axis, which then counts them. A new last axis spans each."""
    dim, source = axis(dimension, tensor.ndim, "unfold"), tensor if tensor.ndim else tensor.unsqueeze(0)
    if not 0 <= size <= source.shape[dim] or step < 1:
        raise InputError(f"unfold: windows of {size}, {step} apart, do not fit dim {dim} of shape {tensor.shape}")
    windows = _windows(source, dim=dim - source.ndim, size=operator.index(size), step=operator.index(step))
    return windows if tensor.ndim else windows[0]


@method
def stride(tensor: Tensor, dim: int | None = None) -> Any:
    """How many elements apart neighbours lie along each axis, or along one. What is no view counts as in C order."""
    ordered = as_if_ordered(tensor)
    if ordered.flags.c_contiguous:
        lengths = [n or 1 for n in ordered.shape]
        steps = tuple([math.prod(lengths[i + 1 :]) for i in range(len(lengths))])
    else:
        steps = tuple(step // ordered.itemsize for step in ordered.strides)
    return steps if dim is None else steps[axis(dim, tensor.ndim, "stride")]


def _start(x: Tensor) -> int:
    """How many elements of its storage come before a tensor's first, in C order."""
    if x._recipe is None or not x.numel():
        return 0
    whole = np.empty(storage_of(x).array.shape, bool)
    return replay(whole, steps_of(x._recipe)).ctypes.data - whole.ctypes.data


@op
def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """A view of shape `size` on the memory behind `input`, with `stride` elements between neighbours on each axis.

    It starts at element `storage_offset` of that memory: by default, where `input` does.
    """
    refresh(input)
    size, stride, base = sizes((size,), "as_strided"), sizes((stride,), "as_strided"), origin(input)[0]
    if storage_offset is None:
        storage_offset = _start(input)
    if len(size) != len(stride) or min((storage_offset, *size, *stride)) < 0:
        raise InputError(f"as_strided: got size {size}, stride {stride} and storage_offset {storage_offset}")
    if 0 in size:
        return input.reshape(-1)[:0].reshape(size)
    span = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    if base._recipe is not None:  # a detached view, which may be only part of the memory
        if base.is_contiguous() and 0 <= storage_offset - _start(base) <= base.numel() - span:
            storage_offset -= _start(base)
        elif not base.requires_grad and base._trace is None:
            share(base := wrap(storage_of(input).array), input, None)
        else:
            raise RuntimeError("as_strided: gradients cannot reach beyond a detached view; use a clone() of it")
    if not as_if_ordered(base).flags.c_contiguous:
        raise RuntimeError("as_strided: this tensor is on a strided array; use a clone() of it")
    if storage_offset + span > (total := base.numel()):
        raise InputError(f"as_strided: the view needs {storage_offset + span} elements, but there are {total}")
    # Each axis, from the widest stride down, counts windows that are just long enough for the remaining axes.
    view, order = base.reshape(-1)[storage_offset:][:span], sorted(range(len(size)), key=lambda i: -stride[i])
    for i in order:
        span -= (size[i] - 1) * stride[i]
        view = unfold(view, -1, span, stride[i]) if stride[i] and size[i] > 1 else view.unsqueeze(-2)
    view = view[..., 0].permute([order.index(i) for i in range(len(size))])
    return view if view.shape == size else view.expand(size)
