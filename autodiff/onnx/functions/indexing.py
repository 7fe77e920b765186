"""Indices, which may hold sizes, and masks, which give them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.core import Tensor, as_operand
from autodiff.onnx.functions.table import as_numbers, as_tensor, made, takes
from autodiff.onnx.graph import BOOL, INT64
from autodiff.onnx.sizes import example_of, has_sizes, is_size, same
from autodiff.onnx.tracer import Tracer
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.index.indexing import as_tuple, gather_rows, select_items
from autodiff.ops.index.lookups import gather_along, lookup
from autodiff.ops.index.writes import write
from autodiff.ops.shape.joining import cat
from autodiff.ops.shape.view_primitives import basic_index
from autodiff.ops.tensors.creation import tensor
from autodiff.trees import leaves


@takes("nonzero")
def _nonzero(tracer: Tracer, plain: Callable, input: Tensor, *, as_tuple: bool = False) -> Any:
    if not tracer.is_traced(input) or not input.ndim:
        return NotImplemented
    places = made(tracer, tracer.value_of(input).to(BOOL).op("NonZero").permute(1, 0), plain, input)
    return places.unbind(1) if as_tuple else places


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or (isinstance(item, slice | int) and not isinstance(item, bool))


def _split_key(tracer: Tracer, x: Tensor, key: Any) -> tuple[Tensor, tuple]:
    """The view that the basic part of a key gives, and the rest of the key, which is empty if it has no tensors."""
    items = []
    for item in as_tuple(key):
        is_number = isinstance(item, Tensor) and not item.ndim and item._array.dtype in dtypes.INTEGER
        item = as_numbers(item) if isinstance(item, slice | np.integer) or (is_number and item._trace is None) else item
        items.append(tensor(item) if isinstance(item, list) and has_sizes(item) else item)
    basic: list[Any] = []
    rest: list[Any] = []
    for item in items:
        is_mask = not _is_basic(item) and as_operand(item)._array.dtype in dtypes.BOOLEAN
        basic += [item] if _is_basic(item) else [slice(None)] * (as_operand(item).ndim if is_mask else 1)
        rest += [item] if item is ... or not _is_basic(item) else [] if isinstance(item, int) else [slice(None)]
    view = basic_index(x, key=tuple(basic if any(item is ... for item in basic) else [*basic, ...]))
    return view, () if all(map(_is_basic, items)) else tuple(rest)


@takes("unique")
def _unique(
    tracer: Tracer,
    plain: Callable,
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    if dim is not None or not tracer.is_traced(input):
        return NotImplemented
    x = tracer.value_of(input)
    values, _, inverse, counts = (x if x.is_float else x.to(INT64)).flat().op("Unique", outputs=4)
    wanted = [values, *[inverse.reshape(*x.shape)] * return_inverse, *[counts] * return_counts]
    with tracer.paused():
        results = plain(input, sorted, return_inverse, return_counts)
    for result, value in zip(leaves(results), wanted, strict=True):
        tracer.bind(result, value)
    return results


def _indices(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [y for x in tensors for y in (x.nonzero(as_tuple=True) if x._array.dtype in dtypes.BOOLEAN else [x])]


@takes("__getitem__")
def _getitem(tracer: Tracer, plain: Callable, x: Tensor, key: Any) -> Any:
    view, rest = _split_key(tracer, x, key)
    if not rest:
        return view
    selection = select_items(view, rest)
    indices, start = _indices(selection.tensors), selection.start
    if len(indices) == 1:
        return gather_along(selection.view, indices[0], how=lookup("index", start, True, True))
    picked, count = (
        gather_rows(selection.to_front(selection.view, len(indices)), *indices),
        max(x.ndim for x in indices),
    )
    return picked.movedim([*range(count)], [*range(start, start + count)]).clone() if start else picked


@takes("__setitem__")
def _setitem(tracer: Tracer, plain: Callable, x: Tensor, key: Any, value: Any) -> Any:
    (view, rest), name = _split_key(tracer, x, key), "item assignment"
    value = as_tensor(tracer, value, x) if is_size(value) else value
    if not rest:
        return write(view, value, name)
    selection = select_items(view, rest)
    value, view, start = (
        x.new_tensor(value) if not isinstance(value, Tensor) else value,
        selection.view,
        selection.start,
    )
    if (mask := selection.mask) is not None and all(same(n, 1) for n in value.shape):
        spread = mask[(..., *[None] * (view.ndim - start - selection.covered))]
        return write(view, value.reshape(()).to(view).where(spread, view), name)
    indices = _indices(selection.tensors)
    block = broadcast_shape(name, *(index.shape for index in indices))
    shape = (*view.shape[:start], *block, *view.shape[start + len(indices) :])
    value = value[(0,) * max(value.ndim - len(shape), 0)].expand(shape)
    rows = selection.to_front(value, len(block)).flatten(0, len(block) - 1)
    return write(selection.to_front(view, len(indices)), rows, name, [i.expand(block).flatten() for i in indices])


def broadcast_shape(name: str, *shapes: Sequence[Any]) -> tuple:
    """`check_broadcast` for shapes that hold sizes."""
    example = check_broadcast(name, *(tuple(example_of(shape)) for shape in shapes))
    columns = zip(*((1,) * (len(example) - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(
        next((n for n in column if is_size(n) and n.example == length), length)
        if all(is_size(n) or n == 1 for n in column)
        else length
        for length, column in zip(example, columns, strict=True)
    )


@takes("masked_scatter")
def _masked_scatter(tracer: Tracer, plain: Callable, input: Tensor, mask: Tensor, source: Tensor) -> Any:
    with tracer.paused():
        plain(input, mask, source)  # for its checks
    shape = broadcast_shape("masked_scatter", input.shape, mask.shape)
    flags = mask.expand(shape).reshape(-1)
    values = cat([source.new_zeros(1), source.reshape(-1)])[flags.cumsum(0)]
    return values.view(shape).to(input).where(mask, input)


@takes("gather")
def _gather(tracer: Tracer, plain: Callable, input: Tensor, dim: int, index: Any, **options: Any) -> Any:
    if not input.ndim or not isinstance(index, Tensor) or not has_sizes((input.shape, index.shape)):
        return NotImplemented
    value = tracer.value_of(input).op("GatherElements", tracer.value_of(index).to(INT64), axis=dim)
    return made(tracer, value, plain, input, dim, index, **options)


@takes("take_along_dim")
def _take_along_dim(tracer: Tracer, plain: Callable, input: Tensor, indices: Any, dim: int | None = None) -> Any:
    if dim is None or not isinstance(indices, Tensor) or not input.ndim == indices.ndim > 0:
        return NotImplemented
    dim, shapes = dim % input.ndim, [list(x.shape) for x in (input, indices)]
    shape = broadcast_shape("take_along_dim", *([*own[:dim], 1, *own[dim + 1 :]] for own in shapes))
    x, index = (y.expand(*shape[:dim], -1, *shape[dim + 1 :]) for y in (input, indices))
    return gather_along(x, index.long(), how=lookup("take_along_dim", dim, False, True))
