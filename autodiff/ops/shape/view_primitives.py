"""The primitives behind every view, and the gradients that are zero but in the part that a view has read."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.core import Node, Piece, Tensor, Total, primitive, replay
from autodiff.dtypes import NARROW_FLOATS
from autodiff.kernels import DeviceArray, Planned, physical_order, tuning
from autodiff.kernels.arrays import ON_HOST
from autodiff.kernels.buffers import dense_strides
from autodiff.ops.tensors.conversion import constant_on_device_of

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
        total.expect(len(pieces))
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
        elif total.dense is not None or (total.node.dtype in NARROW_FLOATS and len(pieces) >= tuning.NARROW_TERMS):
            super().add_all(pieces, total, on_tensors, cache)
        else:
            is_free = len(pieces) == len(total.pieces) and not any(map(_starts_with_reshape, pieces))
            array = _room_for(total.node, gradients[0], is_free)
            kernels.assemble_into(array, [replay(array, piece.steps)[piece.where] for piece in pieces], gradients)
            total.dense, total.owned = array, True


def _room_for(node: Node, piece: Any, is_free: bool) -> np.ndarray:
    """An uninitialised gradient for `node`: in C order, unless its layout `is_free`."""
    if not is_free:
        return kernels.empty(node.shape, node.dtype, like=piece)
    if node.op is _permute and piece.ndim < len(node.shape):
        # In the order of the axes before they were permuted, a reshape behind that needs no copy.
        return kernels.empty(node.shape, piece.dtype, _undoing(node.params["order"]), like=piece)
    return empty_for(piece, node.shape)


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
