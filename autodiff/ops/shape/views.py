"""Ops whose result aliases their input: reshapes, permutations, broadcasts and basic indices."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.core import Piece, Tensor, Total, mode, primitive, put_in_order, refresh, replay, using, wrap
from autodiff.devices import MemoryFormat
from autodiff.kernels import DeviceArray, Planned, physical_order, tuning
from autodiff.kernels.arrays import ON_HOST
from autodiff.kernels.buffers import channels_last, dense_strides
from autodiff.ops.aliasing import check_not_leaf
from autodiff.ops.declare import Dims, Sizes, attribute, axes, axis, method, op, sizes, with_method
from autodiff.ops.memory import as_if_ordered, become_view
from autodiff.ops.tensors.conversion import clone, constant_on_device_of

MOVES: dict[str, Any] = {"view": True, "structure": "linear", "on_arrays": True, "carries_mask": True}


def _reshaped_alias(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        return None


@primitive(
    x=lambda g, x_shape: _reshape(g, shape=x_shape),
    batching=lambda batched, x, shape: _reshape(x, shape=(x.shape[0], *shape)),
    **MOVES,
)
def _reshape(x: np.ndarray, *, shape: tuple[int, ...]) -> np.ndarray:
    """An alias if the strides allow one, else a copy."""
    if x.flags.c_contiguous:
        return x.reshape(shape)
    alias = _reshaped_alias(x, shape)
    return kernels.contiguous(x).reshape(shape) if alias is None else alias


@primitive(x=lambda g: g, structure="linear", batching="broadcast", on_arrays=True, carries_mask=True)
def _ordered(x: np.ndarray) -> np.ndarray:
    """A copy in C order."""
    return kernels.copy(x, order=range(x.ndim))


@functools.lru_cache(maxsize=1024)
def _undoing(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


@primitive(
    x=lambda g, order: _permute(g, order=_undoing(order)),
    batching=lambda batched, x, order: _permute(x, order=(0, *(i + 1 for i in order))),
    **MOVES,
)
def _permute(x: np.ndarray, *, order: tuple[int, ...]) -> np.ndarray:
    return x.transpose(order)


def with_rank(x: Tensor, rank: int) -> Tensor:
    """A batch of tensors, with axes of length 1 after the batch axis so that each has `rank` axes."""
    return x if x.ndim > rank else _reshape(x, shape=(x.shape[0], *(1,) * (rank + 1 - x.ndim), *x.shape[1:]))


@functools.lru_cache(maxsize=1024)
def _repeating_strides(shape: tuple[int, ...], rank: int, itemsize: int) -> tuple[int, ...]:
    strides = dense_strides(shape, None, itemsize)
    return (0,) * (rank - len(shape)) + tuple([0 if n == 1 else step for n, step in zip(shape, strides, strict=True)])


@primitive(
    x=lambda g: g,
    batching=lambda batched, x, shape: _expand(with_rank(x, len(shape)), shape=(x.shape[0], *shape)),
    **MOVES,
)
def _expand(x: np.ndarray, *, shape: tuple[int, ...]) -> np.ndarray:
    if shape == (1,) * (len(shape) - x.ndim) + x.shape:  # nothing repeats: it stays writable
        return x[(*(None,) * (len(shape) - x.ndim), ...)]
    if isinstance(x, (Planned, DeviceArray)) or not x.flags.c_contiguous:
        return np.broadcast_to(x, shape)
    # Every sum's gradient comes this way, and broadcast_to takes five times as long.
    spread = np.ndarray(shape, x.dtype, np.asarray(x), 0, _repeating_strides(x.shape, len(shape), x.itemsize))
    spread.setflags(write=False)
    return spread


def _pull_index(g: Any, key: tuple, x_shape: tuple[int, ...]) -> Any:
    if type(g) not in ON_HOST or math.prod(x_shape) > tuning.UNDEFERRED_ELEMENTS:
        return Sliced(g, key)
    whole = np.zeros(x_shape, g.dtype)
    whole[key] = g
    return whole


@primitive(
    x=_pull_index,
    batching=lambda batched, x, key: basic_index(x, key=(slice(None), *key)),
    **MOVES | {"carries_mask": False},
)
def basic_index(x: np.ndarray, *, key: tuple) -> np.ndarray:
    """x[key], for integers, slices, None and one Ellipsis, which keeps NumPy from returning a scalar."""
    return x[key]


def pieces_of(g: Any, keys: Sequence[tuple]) -> list:
    """For rules: a tensor, or an array, at each of several basic indices."""
    return [basic_index(g, key=key) for key in keys] if isinstance(g, Tensor) else [g[key] for key in keys]


@primitive(
    joint=lambda g, keys: pieces_of(g, keys),
    structure="linear",
    batching=lambda batched, *pieces, keys, shape: assemble(
        *(spread := batch_all(batched, pieces)),
        keys=tuple((slice(None), *key) for key in keys),
        shape=(spread[0].shape[0], *shape),
    ),
    on_arrays=True,
)
def assemble(*pieces: np.ndarray, keys: tuple, shape: tuple[int, ...]) -> np.ndarray:
    """Zeros of `shape`, with each piece added at its basic index: the transpose of `basic_index`."""
    total = empty_for(pieces[0], shape)
    kernels.assemble_into(total, [total[key] for key in keys], pieces)
    return total


class Placed(Piece):
    """A gradient that is zero but at the places `where`. Deferring the zeros makes T reads of x[t] cost O(T)."""

    turn = 2
    # The view ops, each with its params, that lead from the node to the tensor in which `where` counts.
    steps: tuple = ()

    def add_into(self, array: Any) -> None:
        """Add the gradient to an array at its places."""
        raise NotImplementedError

    @classmethod
    def add_all(cls, pieces: Sequence, total: Total, on_tensors: bool, cache: dict) -> None:
        if total.dense is None:
            total.dense, total.owned = kernels.zeros(total.node.shape, total.node.dtype, like=pieces[0].gradient), True
        array = _to_add_into(total)
        for piece in pieces:
            piece.add_into(replay(array, piece.steps))

    @classmethod
    def through_view(cls, total: Total) -> Sequence | None:
        """Filling in the zeros at the view would make a loop over `x.T[t]` or `h[layer][t]` cost O(T²)."""
        node, pieces = total.node, total.pieces
        if node.op not in (basic_index, _permute, _reshape):
            return None
        steps, room = tuning.DEFERRED_STEPS, tuning.DEFERRED_SHARE * math.prod(node.shape)
        for piece in pieces:
            # A reshape is sure to alias only an array in C order, so no step may come before one.
            if not isinstance(piece, Placed) or _starts_with_reshape(piece):
                return None
            steps, room = steps - 1 - len(piece.steps), room - piece.gradient.size
            if steps < 0 or room < 0:
                return None
        step = node.op, {name: value for name, value in node.params.items() if name != "x_shape"}
        for piece in pieces:
            piece.steps = (step, *piece.steps)  # type: ignore[attr-defined]
        return pieces


def _starts_with_reshape(piece: Piece) -> bool:
    return isinstance(piece, Placed) and bool(piece.steps) and piece.steps[0][0] is _reshape


def _to_add_into(total: Total) -> Any:
    """The sum so far, as an array that the engine owns and that each piece's steps give a view of."""
    array = total.dense if total.owned else kernels.copy(total.dense)
    total.dense = kernels.contiguous(array) if any(map(_starts_with_reshape, total.pieces)) else array
    total.owned = True
    return total.dense


class Sliced(Placed):
    """`where` is a basic index."""

    turn = 1

    def add_into(self, array: Any) -> None:
        kernels.add_into(array[self.where], self.gradient)

    @classmethod
    def add_all(cls, pieces: Sequence, total: Total, on_tensors: bool, cache: dict) -> None:
        gradients, shape = [piece.gradient for piece in pieces], total.node.shape
        if on_tensors:
            total.add(assemble(*gradients, keys=tuple([piece.where for piece in pieces]), shape=shape))
        elif total.dense is not None:
            super().add_all(pieces, total, on_tensors, cache)
        else:
            is_free = len(pieces) == len(total.pieces) and not any(map(_starts_with_reshape, pieces))
            array = (
                empty_for(gradients[0], shape) if is_free else kernels.empty(shape, total.node.dtype, like=gradients[0])
            )
            kernels.assemble_into(array, [replay(array, piece.steps)[piece.where] for piece in pieces], gradients)
            total.dense, total.owned = array, True


def empty_for(piece: Any, shape: tuple[int, ...]) -> np.ndarray:
    """An uninitialised array of `shape`, laid out as a piece of it is."""
    order = physical_order(piece.shape, piece.strides) if piece.ndim == len(shape) > 1 else None
    return kernels.empty(shape, piece.dtype, order, like=piece)


def batch_all(batched: Sequence[bool], inputs: Sequence[Any]) -> list[Any]:
    """For batching rules: every input with the batch axis, those that lack it expanded."""
    size = next(x.shape[0] for x, flag in zip(inputs, batched, strict=True) if flag)
    return [
        x if flag or x is None else _expand(x, shape=(size, *x.shape)) for x, flag in zip(inputs, batched, strict=True)
    ]


def zeros_for(x: Tensor) -> Tensor:
    """Read-only zeros in the shape and dtype of a tensor, on its device."""
    return _expand(constant_on_device_of(x.dtype.type(0), x), shape=x.shape)


@functools.lru_cache(maxsize=1024)
def _full_shape(have: tuple[int, ...], shape: tuple[int, ...], name: str) -> tuple[int, ...]:
    count, known = math.prod(have), math.prod(shape)
    if known < 0 and shape.count(-1) == 1 and min(shape) == -1 and count % known == 0:
        return tuple([count // -known if n == -1 else n for n in shape])
    if known != count or (shape and min(shape) < 0):
        raise ValueError(f"{name}: a tensor of shape {have} cannot take the shape {shape}")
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
def view(tensor: Tensor, *shape: Sizes, size: Sequence[int] | None = None) -> Tensor:
    """An alias in another shape, where one length may be -1. It raises where only a copy could have that shape."""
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
        raise ValueError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    return reshape(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


@op
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split one axis into several, of which one length may be -1."""
    shape, dim = input.shape, axis(dim, input.ndim, "unflatten")
    if -1 in sizes and (known := -math.prod(sizes)) > 0:
        sizes = [shape[dim] // known if n == -1 else n for n in sizes]
    if math.prod(sizes) != shape[dim]:
        raise ValueError(f"unflatten: {tuple(sizes)} does not multiply to {shape[dim]}, the length of dim {dim}")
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
        raise ValueError(f"permute: {given} is no ordering of the axes of a tensor of shape {input.shape}")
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
        raise ValueError(f"movedim: {source} and {destination} must name equally many distinct axes")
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
        raise ValueError(f"t: expected at most 2 dimensions, got shape {input.shape}; use transpose or mT")
    return T(input)


@attribute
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
        raise ValueError(f"expand: a tensor of shape {have} does not broadcast to {wanted}")
    return shape


@method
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
