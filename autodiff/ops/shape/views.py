"""Ops whose result aliases their input: reshapes, permutations, broadcasts and basic indices."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.core import Tensor, mode, refresh, using, wrap
from autodiff.devices import MemoryFormat
from autodiff.dtypes import DType, StandIn
from autodiff.errors import InputError
from autodiff.kernels import physical_order
from autodiff.kernels.buffers import channels_last
from autodiff.ops.aliasing import check_not_leaf
from autodiff.ops.declare import Dims, Sizes, attribute, axes, axis, method, op, sizes, with_method
from autodiff.ops.memory import as_if_ordered, become_view, put_in_order
from autodiff.ops.routes.records import remembered
from autodiff.ops.shape.view_primitives import (
    _expand,
    _ordered,
    _permute,
    _reshape,
    _reshaped_alias,
    basic_index,
)
from autodiff.ops.tensors.conversion import clone


@functools.lru_cache(maxsize=1024)
def _full_shape(have: tuple[int, ...], shape: tuple[int, ...], name: str) -> tuple[int, ...]:
    count, known = math.prod(have), math.prod(shape)
    if known < 0 and shape.count(-1) == 1 and min(shape) == -1 and count % known == 0:
        return tuple([count // -known if n == -1 else n for n in shape])
    if known != count or (shape and min(shape) < 0):
        raise InputError(f"{name}: a tensor of shape {have} cannot take the shape {shape}")
    return shape


def _view_or_none(x: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """The alias that PyTorch would give, whatever order the storage is in now."""
    if x._array.flags.c_contiguous and (x._storage is None or (x._storage.aliases is None and x._trace is None)):
        return _reshape.call(x, shape=shape)
    may_have_gaps = x._recipe is not None or (x._storage is not None and x._storage.external)
    if may_have_gaps and _reshaped_alias(as_if_ordered(x), shape) is None:
        return None
    if x._trace is None and _reshaped_alias(x._array, shape) is None:
        put_in_order(x)
    return _reshape(x, shape=shape)


@op
def reshape(input: Tensor, *lengths: Sizes, shape: Sequence[int] | None = None) -> Tensor:
    """The same elements in another shape, where one length may be -1. An alias if `view` would work, else a copy."""
    shape = _full_shape(input._array.shape, sizes(lengths if shape is None else (shape,), "reshape"), "reshape")
    alias = _view_or_none(input, shape)
    if alias is not None:
        return alias
    # One copy: in the order that the values have now, if that can take the shape.
    keeps_order = input._trace is None and _reshaped_alias(input._array, shape) is not None
    return reshape(clone(input) if keeps_order else _ordered.call(input), shape)


@method
@remembered
def view(tensor: Tensor, *shape: Sizes | DType, size: Sequence[int] | None = None, dtype: DType = None) -> Tensor:
    """An alias in another shape, where one length may be -1. It raises where only a copy could have that shape.

    Given a dtype instead, the same bytes as numbers of that dtype, with no gradient.
    """
    if dtype is not None or (len(shape) == 1 and isinstance(shape[0], (np.dtype, StandIn))):
        return tensor._view_as_dtype(shape[0] if dtype is None else dtype)  # type: ignore[arg-type]
    wanted = _full_shape(tensor._array.shape, sizes(shape if size is None else (size,), "view"), "view")
    alias = _view_or_none(tensor, wanted)
    if alias is None:
        raise RuntimeError(f"view: the strides of this tensor of shape {tensor.shape} do not allow it; use reshape")
    return alias


@method
def view_as(tensor: Tensor, other: Tensor) -> Tensor:
    """`view` in the shape of `other`."""
    return view(tensor, other.shape)


@method
def reshape_as(tensor: Tensor, other: Tensor) -> Tensor:
    """`reshape` to the shape of `other`."""
    return reshape(tensor, other.shape)


@method
def is_contiguous(tensor: Tensor, memory_format: MemoryFormat = None) -> bool:
    """Whether `view` works for every shape: true of all but some views."""
    return tensor._storage is None or as_if_ordered(tensor).flags.c_contiguous


@method
def contiguous(tensor: Tensor, memory_format: MemoryFormat = None) -> Tensor:
    """The tensor itself if it is contiguous, else a copy."""
    if is_contiguous(tensor):
        return tensor
    # A convolution is likely to follow if the channels come last, and otherwise a view, which needs C order.
    array = tensor._array
    keeps_order = array.ndim > 2 and physical_order(array.shape, array.strides) == channels_last(array.ndim)
    return clone(tensor) if keeps_order else _ordered.call(tensor)


@op
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Join the axes from `start_dim` to `end_dim` into one."""
    shape, start, end = input.shape, axis(start_dim, input.ndim, "flatten"), axis(end_dim, input.ndim, "flatten")
    if start > end:
        raise InputError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    return reshape(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


@op
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split one axis into several, of which one length may be -1."""
    shape, dim = input.shape, axis(dim, input.ndim, "unflatten")
    if -1 in sizes and (known := -math.prod(sizes)) > 0:
        sizes = [shape[dim] // known if n == -1 else n for n in sizes]
    if math.prod(sizes) != shape[dim]:
        raise InputError(f"unflatten: {tuple(sizes)} does not multiply to {shape[dim]}, the length of dim {dim}")
    return reshape(input, (*shape[:dim], *sizes, *shape[dim + 1 :]))


@op
def squeeze(input: Tensor, dim: Dims = None, *more: int) -> Tensor:
    """Drop the axes of length 1, or those of them that `dim` names."""
    if type(dim) is int and not more and (shape := input._array.shape):
        dim = axis(dim, len(shape), "squeeze")
        return _reshape.call(input, shape=shape[:dim] + shape[dim + 1 :] if shape[dim] == 1 else shape)
    dims: Any = (dim, *more) if more else dim
    named = () if isinstance(dims, Sequence) and not dims else axes(dims, input.ndim, "squeeze")
    return _reshape(input, shape=tuple([n for i, n in enumerate(input.shape) if n != 1 or i not in named]))


@op
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert an axis of length 1 at `dim`."""
    shape = input._array.shape
    dim = axis(dim, len(shape) + 1, "unsqueeze")
    return _reshape.call(input, shape=(*shape[:dim], 1, *shape[dim:]))


@functools.lru_cache(maxsize=1024)
def _ordering(ndim: int, dims: tuple[int, ...]) -> tuple[int, ...] | None:
    order = tuple([axis(dim, ndim, "permute") for dim in dims])
    return order if sorted(order) == list(range(ndim)) else None


@op
def permute(input: Tensor, *order: Sizes, dims: Sequence[int] | None = None) -> Tensor:
    """Reorder the axes: axis i of the result is axis dims[i] of the input."""
    given = sizes(order if dims is None else (dims,), "permute")
    if (ordering := _ordering(input._array.ndim, given)) is None:
        raise InputError(f"permute: {given} is no ordering of the axes of a tensor of shape {input.shape}")
    return _permute.call(input, order=ordering)


@functools.lru_cache(maxsize=1024)
def _swapping(ndim: int, dim0: int, dim1: int) -> tuple[int, ...]:
    first, second = axis(dim0, ndim, "transpose"), axis(dim1, ndim, "transpose")
    return tuple([second if i == first else first if i == second else i for i in range(ndim)])


def swap_last(x: Any) -> Any:
    """Transpose each matrix of a tensor or, in a rule, of an array."""
    return x.mT if type(x) is np.ndarray else _permute.call(x, order=_swapping(x.ndim, -2, -1))


@op
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two axes."""
    return _permute.call(input, order=_swapping(input._array.ndim, operator.index(dim0), operator.index(dim1)))


@functools.lru_cache(maxsize=1024)
def _moved(ndim: int, source: tuple[int, ...], destination: tuple[int, ...]) -> tuple[int, ...]:
    moved, places = ([axis(i, ndim, "movedim") for i in dims] for dims in (source, destination))
    if not len(set(moved)) == len(moved) == len(set(places)) == len(places):
        raise InputError(f"movedim: {source} and {destination} must name equally many distinct axes")
    rest = (i for i in range(ndim) if i not in moved)
    return tuple([moved[places.index(i)] if i in places else next(rest) for i in range(ndim)])


@op
def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Move axes to new places; the others keep their order."""
    return _permute(input, order=_moved(input.ndim, sizes((source,), "movedim"), sizes((destination,), "movedim")))


@op
def t(input: Tensor) -> Tensor:
    """The transpose of a matrix; vectors and scalars are unchanged."""
    if input.ndim > 2:
        raise InputError(f"t: expected at most 2 dimensions, got shape {input.shape}; use transpose or mT")
    return T(input)


@attribute
@remembered
def T(tensor: Tensor) -> Tensor:
    """The tensor with its axes reversed."""
    return _permute.call(tensor, order=tuple(range(tensor._array.ndim - 1, -1, -1)))


@attribute
def mT(tensor: Tensor) -> Tensor:
    """(..., m, n) as (..., n, m)."""
    return transpose(tensor, -2, -1)


@functools.lru_cache(maxsize=1024)
def _expanded(have: tuple[int, ...], wanted: tuple[int, ...]) -> tuple[int, ...]:
    extra = len(wanted) - len(have)
    shape = tuple([have[i - extra] if n == -1 and i >= extra >= 0 else n for i, n in enumerate(wanted)])
    if extra < 0 or min(shape, default=0) < 0 or any(n not in (1, m) for n, m in zip(have, shape[extra:], strict=True)):
        raise InputError(f"expand: a tensor of shape {have} does not broadcast to {wanted}")
    return shape


@method
@remembered
def expand(tensor: Tensor, *shape: Sizes, size: Sequence[int] | None = None) -> Tensor:
    """A read-only alias, repeated along new leading axes and axes of length 1. A length of -1 stays as it is."""
    return _expand(tensor, shape=_expanded(tensor._array.shape, sizes(shape if size is None else (size,), "expand")))


@method
def expand_as(tensor: Tensor, other: Tensor) -> Tensor:
    """`expand` to the shape of `other`."""
    return expand(tensor, other.shape)


@op
def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """`expand` to `size`."""
    return expand(input, size)


def along(dim: int, key: Any) -> tuple:
    """The basic index that applies `key` to axis `dim`, counted from the start or (if negative) from the end."""
    return (*(slice(None),) * dim, key, ...) if dim >= 0 else (..., key, *(slice(None),) * (-dim - 1))


@op
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """The slice at `index` along `dim`, without that axis."""
    return input[along(axis(dim, input.ndim, "select"), index)]


@op
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`length` slices along `dim`, from `start` on."""
    dim = axis(dim, input.ndim, "narrow")
    first = int(start + input.shape[dim] if start < 0 else start)
    if not 0 <= first <= first + length <= input.shape[dim]:
        raise IndexError(f"narrow: {length} items from {start} do not fit dim {dim} of shape {input.shape}")
    return basic_index(input, key=along(dim, slice(first, first + int(length))))


@op
def ravel(input: Tensor) -> Tensor:
    """All elements as a contiguous vector: an alias if the tensor is contiguous."""
    return input.contiguous().view(-1)


@op
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """`transpose`, under NumPy's name."""
    return transpose(input, axis0, axis1)


swapdims, moveaxis = with_method(transpose, "swapdims"), with_method(movedim, "moveaxis")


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
        raise InputError(f"H: expected a matrix, got shape {tensor.shape}; use mH for a stack of them")
    return adjoint(tensor)


def change_view(tensor: Tensor, view: Callable, name: str, /, *args: Any, **kwargs: Any) -> Tensor:
    """Make a tensor `view(tensor, *args, **kwargs)`, for the op `name`, and return it."""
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


def _define_in_place(view: Callable, name: str) -> None:
    def change_shape(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return change_view(tensor, view, name, *args, **kwargs)

    change_shape.__name__, change_shape.__doc__ = name, f"Make this tensor its own `{name[:-1]}`, and return it."
    method(change_shape)


for _name, _view in {"squeeze_": squeeze, "unsqueeze_": unsqueeze, "t_": t, "transpose_": transpose}.items():
    _define_in_place(_view, _name)
method(Tensor.transpose_, "swapaxes_", "swapdims_")
