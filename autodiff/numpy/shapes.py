"""NumPy's functions that move elements: shapes, joins, splits, picks and padding."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from autodiff import dtypes
from autodiff.core import Tensor
from autodiff.numpy.forms import FUNCTIONS, Unsupported, along, implements, only, operand, operands, values_of
from autodiff.ops import namespace as ops
from autodiff.ops.tensors.numpy_tensor import marked
from autodiff.trees import leaves, refill


def _positions(x: Tensor) -> np.ndarray:
    return np.arange(x.numel()).reshape(x.shape)


def _by_positions(function: Callable) -> Callable:
    """A function that only copies elements of its first argument: NumPy runs it on their positions."""

    def form(*args: Any, **options: Any) -> Tensor:
        if not args:
            raise Unsupported("passing its first argument by keyword")
        x, options = operand(args[0]), {name: values_of(value) for name, value in options.items()}
        return ops.take(x, function(_positions(x), *values_of(args[1:]), **options))

    return form


def _on_placeholders(function: Callable) -> Callable:
    """A function that reads shapes and dtypes alone, which a tensor has under vmap too."""

    def placeholder(x: Any) -> Any:
        return np.broadcast_to(x.dtype.type(0), x.shape) if isinstance(x, Tensor) else x

    return lambda *args, **options: function(*map(placeholder, args), **{k: placeholder(v) for k, v in options.items()})


def _reshaping(function: Callable) -> Callable:
    """A function that only adds or removes axes of length 1."""
    return lambda a, axis=None: a.reshape(_on_placeholders(function)(a, axis).shape)


def _joining(op: Callable) -> Callable:
    return lambda tup: op(operands(tup))


def _splitting(op: Callable) -> Callable:
    return lambda ary, indices_or_sections: list(op(ary, np.asarray(indices_or_sections).tolist()))


def _each(op: Callable) -> Callable:
    return lambda *arys: op(*map(operand, arys))


FUNCTIONS.update({f: _by_positions(f) for f in (np.delete, np.repeat, np.resize, np.rot90)})
FUNCTIONS.update({f: _on_placeholders(f) for f in (np.iscomplexobj, np.isrealobj, np.ndim, np.result_type)})
FUNCTIONS.update({f: _on_placeholders(f) for f in (np.can_cast, np.shape, np.size)})
FUNCTIONS |= {
    np.append: lambda arr, values, axis=None: _concatenate([arr, values], axis),
    np.atleast_1d: _each(ops.atleast_1d),
    np.atleast_2d: _each(ops.atleast_2d),
    np.atleast_3d: _each(ops.atleast_3d),
    np.broadcast_arrays: _each(ops.broadcast_tensors),
    np.broadcast_to: lambda array, shape: array.expand(np.broadcast_shapes(shape)),
    np.column_stack: _joining(ops.column_stack),
    np.diag: lambda v, k=0: ops.diag(v, k),
    np.diagflat: lambda v, k=0: ops.diagflat(v, k),
    np.diagonal: lambda a, offset=0, axis1=0, axis2=1: ops.diagonal(a, offset, axis1, axis2),
    np.dsplit: _splitting(ops.dsplit),
    np.dstack: _joining(ops.dstack),
    np.expand_dims: _reshaping(np.expand_dims),
    np.fliplr: lambda m: _flip(m, 1),
    np.flipud: lambda m: _flip(m, 0),
    np.hsplit: _splitting(ops.hsplit),
    np.hstack: _joining(ops.hstack),
    np.matrix_transpose: lambda x: x.mT,
    np.moveaxis: lambda a, source, destination: ops.movedim(a, source, destination),
    np.ravel: lambda a, order="C": _reshape(a, a.numel(), order),
    np.squeeze: _reshaping(np.squeeze),
    np.stack: lambda arrays, axis=0: ops.stack(operands(arrays), axis),
    np.swapaxes: lambda a, axis1, axis2: ops.transpose(a, axis1, axis2),
    np.tile: lambda A, reps: ops.tile(A, np.ravel(reps).tolist()),
    np.tril: lambda m, k=0: ops.tril(m if m.ndim > 1 else m.expand(len(m), -1), k),
    np.triu: lambda m, k=0: ops.triu(m if m.ndim > 1 else m.expand(len(m), -1), k),
    np.unstack: lambda x, *, axis=0: tuple(ops.unbind(x, axis)),
    np.vsplit: _splitting(ops.vsplit),
    np.vstack: _joining(ops.vstack),
}


@implements(np.transpose)
def _transpose(a: Tensor, axes: Any = None) -> Tensor:
    return a.permute(tuple(range(a.ndim))[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim))


@implements(np.reshape)
def _reshape(a: Tensor, shape: Any, order: str = "C", *, copy: bool | None = None) -> Tensor:
    only("order", order, "C", "F")
    only("copy", copy, None, True)
    a = a.clone() if copy else a
    lengths = np.ravel(shape).tolist()
    return a.reshape(lengths) if order == "C" else _transpose(_transpose(a).reshape(lengths[::-1]))


@implements(np.flip)
def _flip(m: Tensor, axis: Any = None) -> Tensor:
    dims = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in dims else 1) for i in range(m.ndim))]


@implements(np.roll)
def _roll(a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return ops.roll(a, int(np.sum(shift)))
    return ops.roll(a, *(np.ravel(numbers).tolist() for numbers in np.broadcast_arrays(shift, axis)))


@implements(np.concatenate)
def _concatenate(arrays: Any, axis: int | None = 0) -> Tensor:
    return ops.cat([along(x, axis)[0] for x in operands(arrays)], axis or 0)


def assembled(arrange: Callable[[list], Any], parts: list[Tensor]) -> Tensor:
    """What `arrange` makes of a list of arrays, if it only copies their elements: it runs on their positions."""
    starts = np.cumsum([0, *(part.numel() for part in parts)])
    positions = arrange([start + _positions(part) for start, part in zip(starts, parts, strict=False)])
    return ops.take(_concatenate(parts, None), positions)


@implements(np.block)
def _block(arrays: Any) -> Tensor:
    return assembled(lambda places: np.block(refill(arrays, places)), [*map(operand, leaves(arrays))])


@implements(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    x, new = operand(arr), operand(values)
    return assembled(lambda places: np.insert(places[0], values_of(obj), places[1], axis), [x, new.to(x.dtype)])


@implements(np.rollaxis)
def _rollaxis(a: Tensor, axis: int, start: int = 0) -> Tensor:
    # An array whose axis i has the length i shows where each axis goes.
    return a.permute(np.rollaxis(np.empty(range(a.ndim)), axis, start).shape)


@implements(np.array_split)
def _array_split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    return list(ops.tensor_split(ary, np.asarray(indices_or_sections).tolist(), axis))


@implements(np.split)
def _split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    if not np.ndim(indices_or_sections) and ary.shape[axis] % indices_or_sections:
        raise ValueError(f"split: {ary.shape[axis]} elements do not make {indices_or_sections} equal parts")
    return _array_split(ary, indices_or_sections, axis)


@implements(np.take)
def _take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    only("mode", mode, "raise", "wrap", "clip")
    (x, dim), index = along(a, axis), operand(indices)
    dim = normalize_axis_index(dim, x.ndim)
    index = index.long() if index.dtype in dtypes.BOOLEAN or not index.numel() else index
    if mode != "raise":
        index = index % x.shape[dim] if mode == "wrap" else index.clamp(0, x.shape[dim] - 1)
    picked = x[(slice(None),) * dim + (index,)]
    return picked if index.ndim else picked.clone()


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    (x, dim), index = along(arr, axis), operand(indices)
    if index.ndim != x.ndim or index.dtype not in dtypes.INTEGER:
        raise ValueError(f"take_along_axis: expected integers with {x.ndim} axes, got {index.dtype} of {index.shape}")
    key: list[Any] = list(np.indices(x.shape, sparse=True))
    key[dim] = index
    return x[tuple(key)]


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    only("mode", mode, "constant", "edge", "reflect", "symmetric", "wrap")
    array = operand(array)
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if widths.dtype not in dtypes.SIGNED_INTEGER or (widths < 0).any():
        raise ValueError(f"pad: expected whole widths of 0 or more, got {pad_width}")
    fills = operand(constant_values).to(array.dtype).expand(array.ndim, 2)
    for dim, pair in enumerate(widths.tolist()):
        if mode == "constant":
            head, tail = array.shape[:dim], array.shape[dim + 1 :]
            before, after = (fills[dim, side].expand(*head, pair[side], *tail) for side in (0, 1))
            array = ops.cat([before, array, after], dim)
        else:
            array = _take(array, np.pad(np.arange(array.shape[dim]), pair, mode), dim)  # type: ignore[call-overload]
    return array


@implements(sliding_window_view)
def _sliding_window_view(x: Tensor, window_shape: Any, axis: Any = None) -> Tensor:
    dims = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    lengths = np.ravel(window_shape).tolist()
    if len(lengths) != len(dims):
        raise ValueError(f"sliding_window_view: a window of shape {window_shape} does not fit {len(dims)} axes")
    for dim, length in zip(dims, lengths, strict=True):
        x = x.unfold(dim, length, 1)
    return x


@implements(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Tensor, ...]:
    lines = [operand(x) for x in xi]
    outlines = np.meshgrid(*map(_positions, lines), sparse=True, indexing=indexing)  # type: ignore[call-overload]
    grids = [x.reshape(outline.shape) for x, outline in zip(lines, outlines, strict=True)]
    return tuple(grid.clone() if copy else grid for grid in (grids if sparse else ops.broadcast_tensors(*grids)))


@implements(np.apply_along_axis)
def _apply_along_axis(func1d: Callable, axis: int, arr: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    dim = normalize_axis_index(axis, arr.ndim)
    rows = arr.movedim(dim, -1)
    results = operand([func1d(marked(rows[i], ()), *args, **kwargs) for i in np.ndindex(rows.shape[:-1])])
    added = range(results.ndim - 1)
    results = results.reshape(rows.shape[:-1] + results.shape[1:])
    return results.movedim([arr.ndim - 1 + i for i in added], [dim + i for i in added])
