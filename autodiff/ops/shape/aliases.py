"""More views, built on those of `views`: windows, grids, other names, and changes of shape in place."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from autodiff import kernels
from autodiff.core.modes import mode, using
from autodiff.core.op import primitive
from autodiff.core.storage import as_if_ordered, become_view, origin, refresh, replay
from autodiff.core.tensor import Tensor, as_operand, wrap
from autodiff.ops.declare import attribute, axis, function, method, op, sizes
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.index.writes import check_not_leaf
from autodiff.ops.shape.views import MOVES, along, movedim, squeeze, t, transpose, unsqueeze

__all__ = [
    "adjoint", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_shapes", "broadcast_tensors", "meshgrid",
    "as_strided", "moveaxis", "ravel", "swapaxes", "swapdims",
]  # fmt: skip


@primitive(
    x=lambda g, x_shape, dim, step: _add_windows(g, dim=dim, step=step, length=x_shape[dim]),
    batching="broadcast",
    **MOVES,
)
def _windows(x: np.ndarray, *, dim: int, size: int, step: int) -> np.ndarray:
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
    total = kernels.zeros(tuple(shape), windows.dtype, like=windows)
    target = sliding_window_view(total, size, dim, writeable=True)[along(dim - 1, slice(None, None, step))]
    # Add in as few pieces as possible, none of which overlaps itself.
    for key in [(..., i) for i in range(size)] if size <= count else [along(dim - 1, i) for i in range(count)]:
        target[key] += windows[key]
    return total


@method
def unfold(tensor: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of windows of `size`, `step` apart along an axis, which then counts them. A new last axis spans each."""
    dim, source = axis(dimension, tensor.ndim, "unfold"), tensor if tensor.ndim else tensor.unsqueeze(0)
    if not 0 <= size <= source.shape[dim] or step < 1:
        raise ValueError(f"unfold: windows of {size}, {step} apart, do not fit dim {dim} of shape {tensor.shape}")
    windows = _windows(source, dim=dim - source.ndim, size=operator.index(size), step=operator.index(step))
    return windows if tensor.ndim else windows[0]


@method
def stride(tensor: Tensor, dim: int | None = None) -> Any:
    """How many elements apart neighbours lie along each axis, or along one. What is no view counts as in C order."""
    ordered = as_if_ordered(tensor)
    if ordered.flags.c_contiguous:
        steps = tuple(int(np.prod([n or 1 for n in tensor.shape[i + 1 :]])) for i in range(tensor.ndim))
    else:
        steps = tuple(step // ordered.itemsize for step in ordered.strides)
    return steps if dim is None else steps[axis(dim, tensor.ndim, "stride")]


@op
def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """A view of shape `size` on the memory behind `input`, with `stride` elements between neighbours on each axis.

    It starts at element `storage_offset` of that memory: by default, where `input` does.
    """
    refresh(input)
    base, steps = origin(input)
    if base._recipe is not None or not as_if_ordered(base).flags.c_contiguous:
        raise RuntimeError("as_strided: this tensor is a detached view, or on a strided array; use a clone() of it")
    size, stride, total = sizes((size,), "as_strided"), sizes((stride,), "as_strided"), base.numel()
    if storage_offset is None:
        storage_offset = int(replay(np.arange(total).reshape(base.shape), steps).flat[0]) if input.numel() else 0
    if len(size) != len(stride) or min((storage_offset, *size, *stride)) < 0:
        raise ValueError(f"as_strided: got size {size}, stride {stride} and storage_offset {storage_offset}")
    if 0 in size:
        return base.reshape(-1)[:0].reshape(size)
    span = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    if storage_offset + span > total:
        raise ValueError(f"as_strided: the view needs {storage_offset + span} elements, but there are {total}")
    # Each axis, from the widest stride down, counts windows that are just long enough for the remaining axes.
    view, order = base.reshape(-1)[storage_offset:][:span], sorted(range(len(size)), key=lambda i: -stride[i])
    for i in order:
        span -= (size[i] - 1) * stride[i]
        view = unfold(view, -1, span, stride[i]) if stride[i] and size[i] > 1 else view.unsqueeze(-2)
    view = view[..., 0].permute([order.index(i) for i in range(len(size))])
    return view if view.shape == size else view.expand(size)


@op
def ravel(input: Tensor) -> Tensor:
    """All elements as a contiguous vector: an alias if the tensor is contiguous."""
    return input.contiguous().view(-1)


@op
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """`transpose`, under NumPy's name."""
    return transpose(input, axis0, axis1)


swapdims, moveaxis = method(transpose, "swapdims"), method(movedim, "moveaxis")


@op
def adjoint(input: Tensor) -> Tensor:
    """The conjugate transpose of each matrix: a view if real, a copy if complex."""
    return input.mT.conj() if input.is_complex() else input.mT


@attribute
def mH(tensor: Tensor) -> Tensor:
    """`adjoint()`."""
    return adjoint(tensor)


@attribute
def H(tensor: Tensor) -> Tensor:
    """The conjugate transpose of a matrix."""
    if tensor.ndim != 2:
        raise ValueError(f"H: expected a matrix, got shape {tensor.shape}; use mH for a stack of them")
    return adjoint(tensor)


def _define_in_place(view: Callable, name: str) -> None:
    def change_shape(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        refresh(tensor)
        if mode.grad:
            check_not_leaf(tensor, name)
        if tensor._node is not None and tensor._node.op is None:
            tensor.data = view(tensor.detach(), *args, **kwargs)
            return tensor
        # The history must have the tensor's shape, so this is recorded even under no_grad.
        with using(grad=True):
            become_view(tensor, wrap(None), lambda source: view(source, *args, **kwargs))
        return tensor

    change_shape.__name__, change_shape.__doc__ = name, f"Make this tensor its own `{name[:-1]}`, and return it."
    method(change_shape)


for _name, _view in {"squeeze_": squeeze, "unsqueeze_": unsqueeze, "t_": t, "transpose_": transpose}.items():
    _define_in_place(_view, _name)


def listed(tensors: Sequence[Any]) -> list[Tensor]:
    """Tensors passed one by one or as one sequence."""
    return [as_operand(x) for x in (tensors[0] if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors)]


def _at_least(tensors: Sequence[Any], keys: Sequence[Any]) -> Any:
    """Each tensor indexed by the key for its number of axes, if there is one."""
    results = tuple(x[keys[x.ndim]] if x.ndim < len(keys) else x for x in listed(tensors))
    return results[0] if len(tensors) == 1 and not isinstance(tensors[0], Sequence) else results


def atleast_1d(*tensors: Any) -> Any:
    """Each tensor with at least one axis: () becomes (1,). Several tensors give a tuple."""
    return _at_least(tensors, [None])


def atleast_2d(*tensors: Any) -> Any:
    """Each tensor with at least two axes: (n,) becomes (1, n). Several tensors give a tuple."""
    return _at_least(tensors, [(None, None), None])


def atleast_3d(*tensors: Any) -> Any:
    """Each tensor with at least three axes: (n,) becomes (1, n, 1), and (m, n) becomes (m, n, 1)."""
    return _at_least(tensors, [(None, None, None), (None, ..., None), (..., None)])


def broadcast_shapes(*shapes: Any) -> tuple[int, ...]:
    """The shape that all `shapes` broadcast to."""
    return check_broadcast("broadcast_shapes", *(sizes((shape,), "broadcast_shapes") for shape in shapes))


def broadcast_tensors(*tensors: Any) -> tuple[Tensor, ...]:
    """Each tensor expanded to the shape that all broadcast to."""
    members = [as_operand(x) for x in tensors]
    shape = check_broadcast("broadcast_tensors", *(x.shape for x in members))
    return tuple(x.expand(shape) for x in members)


@function
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Each of k vectors expanded to the grid of all. "ij" gives vector i axis i, and "xy" swaps the first two."""
    vectors = listed(tensors)
    if indexing not in (None, "ij", "xy") or not vectors or any(x.ndim > 1 for x in vectors):
        raise ValueError(
            f"meshgrid: expected vectors, and 'ij' or 'xy'; got {[x.shape for x in vectors]}, {indexing!r}"
        )
    dims = list(range(len(vectors)))
    if indexing == "xy":
        dims[:2] = dims[1::-1]
    lines = [
        x.reshape([x.numel() if i == dim else 1 for i in range(len(dims))])
        for x, dim in zip(vectors, dims, strict=True)
    ]
    return broadcast_tensors(*lines)
