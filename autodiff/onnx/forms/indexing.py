"""Views, joins, lookups by index, and writes."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.kernels import Lookup
from autodiff.onnx.forms.table import FORMS, form
from autodiff.onnx.graph import BOOL, INT64, NoForm, Value, concatenate, where
from autodiff.onnx.loops import joined
from autodiff.onnx.sizes import combined, example_of, has_sizes, is_size, pinned, same


def _regrouped(before: Sequence[Any], after: Sequence[int]) -> list[Any]:
    """The shape `after`, which the library has computed from the example's, in terms of the sizes `before`.

    Axes that are kept or merged are clear. Where one is split, or a size is 1 or 0, they are not, and it is pinned.
    """
    left, shape = [n for n in before if example_of(n) != 1 or pinned(n) != 1], list(after)
    right = [axis for axis, n in enumerate(after) if n != 1]
    if 0 in after:
        return pinned(left) and shape
    while left:
        taken, axes = [left.pop(0)], [right.pop(0)]
        while (have := math.prod(example_of(taken))) != (want := math.prod(after[axis] for axis in axes)):
            taken.append(left.pop(0)) if have < want else axes.append(right.pop(0))
        if len(axes) == 1:
            shape[axes[0]] = math.prod(taken)
        else:
            pinned(taken)
    return shape


@form("reshape")
def _reshape(x: Value, *, shape: tuple, is_exact: bool = False) -> Value:
    return x.reshape(*(shape if is_exact or has_sizes(shape) or not has_sizes(x.shape) else _regrouped(x.shape, shape)))


@form("permute")
def _permute(x: Value, *, order: tuple[int, ...]) -> Value:
    return x.permute(*order)


@form("expand")
def _expand(x: Value, *, shape: tuple, is_exact: bool = False) -> Value:
    if not is_exact:
        had = (1,) * (len(shape) - x.ndim) + x.shape
        shape = tuple(
            m if is_size(m) and not is_size(n) and example_of(m) == n else n for m, n in zip(had, shape, strict=True)
        )
    return x.expand(*shape)


def _entries(key: tuple, ndim: int) -> list[Any]:
    """A basic index without its Ellipsis."""
    hidden = ndim - sum(item is not None and item is not ... for item in key)
    return [entry for item in key for entry in ([slice(None)] * hidden if item is ... else [item])]


@form("basic_index")
def _basic_index(x: Value, *, key: tuple) -> Value:
    axis, added = 0, list[int]()
    for item in _entries(key, x.ndim):
        if item is None:
            added.append(axis + len(added))
        elif isinstance(item, slice):
            x, axis = x.slice(axis, item.start, item.stop, pinned(item.step) or 1), axis + 1
        else:
            x = x.at(axis, item)
    return x.unsqueeze(*added)


@form("diagonal")
def _diagonal(x: Value, *, offset: int) -> Value:
    square = x.slice(-2, max(-offset, 0) or None).slice(-1, max(offset, 0) or None)
    *stack, rows, columns = square.shape
    return square.reshape(*stack, rows * columns).at(-1, x.graph.arange(combined("min", rows, columns)) * (columns + 1))


@form("windows")
def _windows(x: Value, *, dim: int, size: int, step: int) -> Value:
    starts = x.graph.arange((x.shape[dim] - size) // step + 1) * step
    return x.at(dim, starts.unsqueeze(1) + x.graph.arange(size)).moved(dim, -1)


@form("concatenate")
def _concatenate(*values: Value, dim: int, lengths: tuple) -> Value:
    return joined(values, dim, is_stack=False)


@form("stack")
def _stack(*values: Value, dim: int) -> Value:
    return joined(values, dim, is_stack=True)


@form("flip")
def _flip(x: Value, *, dims: tuple[int, ...]) -> Value:
    return functools.reduce(lambda y, dim: y.slice(dim, step=-1), dims, x)


@form("roll")
def _roll(x: Value, *, shifts: tuple) -> Value:
    for dim, shift in enumerate(shifts, -len(shifts)):
        if not same(shift, 0) and not same(x.shape[dim], 0):
            cut = -shift % x.shape[dim]
            x = x.slice(dim, cut).op("Concat", x.slice(dim, None, cut), axis=dim, shape=x.shape)
    return x


@form("repeated")
def _repeated(x: Value, *, before: tuple, expanded: tuple, after: tuple) -> Value:
    return x.reshape(*before).expand(*expanded).reshape(*after)


@form("pad_constant", "pad_with_own")
def padded(x: Value, *, widths: Sequence[tuple], value: Any = 0, mode: str = "constant") -> Value:
    """A value with (before, after) more elements along each of its last axes, or fewer if these are negative."""
    widths = [(0, 0)] * (x.ndim - len(widths)) + list(widths)
    if mode == "circular":
        for dim, (before, after) in enumerate(widths):
            if not same((before, after), (0, 0)):
                x = concatenate([x.slice(dim, x.shape[dim] - before), x, x.slice(dim, None, after)], dim)
        return x
    if x.dtype == BOOL:
        return padded(x.to(INT64), widths=widths, value=value, mode=mode).to(BOOL)
    pads = [width[side] for side in (0, 1) for width in widths]
    shape = [n + sum(width) for n, width in zip(x.shape, widths, strict=True)]
    kind = {"replicate": "edge"}.get(mode, mode)
    return x if all(same(n, 0) for n in pads) else x.op("Pad", pads, value, mode=kind, shape=shape)


@form("gather_along", "embed")
def _gather_along(x: Value, index: Value, *, how: Lookup, frozen: int = -1) -> Value:
    return x.at(how.dim, index) if how.slices else x.op("GatherElements", index, axis=how.dim)


@form("pick")
def _pick(x: Value, indices: Value, *, dim: int, keepdim: bool) -> Value:
    picked = x.op("GatherElements", indices if keepdim else indices.unsqueeze(dim), axis=dim)
    return picked if keepdim else picked.op("Squeeze", axes=[dim])


def _as_coordinates(indices: Sequence[Value]) -> Value:
    """Indices that broadcast together, side by side along a new last axis."""
    zeros = functools.reduce(operator.add, indices) * 0 if len(indices) > 1 else None
    return _stack(*[index if zeros is None else index + zeros for index in indices], dim=-1)


@form("gather_rows")
def _gather_rows(x: Value, *indices: Value) -> Value:
    return x.at(0, indices[0]) if len(indices) == 1 else x.op("GatherND", _as_coordinates(indices))


@form("in_range")
def _in_range(index: Value, **_: Any) -> Value:
    return index


@form("positions")
def _positions(index: Value, *, shape: tuple, dim: int, name: str) -> Value:
    total = index * math.prod(shape[dim + 1 :])
    for axis, length in enumerate(index.shape):
        if axis != dim:
            line = index.graph.arange(length) * math.prod(shape[axis + 1 :])
            total = total + line.unsqueeze(*range(1, index.ndim - axis))
    return total


def _scattered(base: Value, values: Value, index: Value, how: Lookup, **options: str) -> Value:
    if how.slices:
        index, around = index.flat(), (base.shape[: how.dim], base.shape[how.dim + 1 :])
        values = values.reshape(*around[0], *index.shape, *around[1])
        index = index.unsqueeze(*range(1, base.ndim - how.dim)).expand(*values.shape)
    return base.op("ScatterElements", index, values, axis=how.dim, **options)


@form("write_along")
def _write_along(base: Value, values: Value, index: Value, *, how: Lookup) -> Value:
    return _scattered(base, values, index, how)


@form("add_along")
def _add_along(base: Value | None, values: Value, index: Value, *, shape: tuple, how: Lookup) -> Value:
    return _scattered(base or values.like(0).expand(*shape), values, index, how, reduction="add")


@form("extreme_at")
def _extreme_at(x: Value, values: Value, index: Value, *, how: Lookup, largest: bool) -> Value:
    if x.graph.opset < 18:
        raise NoForm("before opset 18")
    return _scattered(x, values, index, how, reduction="max" if largest else "min")


@form("merged_index")
def _merged_index(*indices: Value, lengths: tuple) -> Value:
    total = indices[0].like(0)
    for index, length in zip(indices, lengths, strict=True):
        total = where(index < 0, index + length, index) + total * length
    return total


@form("scatter_sum")
def _scatter_sum(values: Value, *indices: Value, shape: tuple) -> Value:
    lengths, rest = shape[: len(indices)], shape[len(indices) :]
    rows = _merged_index(*indices, lengths=lengths)
    return _add_along(None, values, rows, shape=(math.prod(lengths), *rest), how=Lookup("", 0)).reshape(*shape)


def _positions_in(x: Value) -> Value:
    return x.graph.arange(math.prod(x.shape)).reshape(*x.shape)


@form("on_diagonal")
def _on_diagonal(x: Value, *, offset: int, shape: tuple) -> Value:
    return _placed(x.like(0).expand(*x.shape[:-1], *shape), x, "diagonal", {"offset": offset})


@form("assemble")
def _assemble(*pieces: Value, keys: tuple, shape: tuple) -> Value:
    zeros = pieces[0].like(0).expand(*shape)
    parts = [_placed(zeros, piece, "basic_index", {"key": key}) for piece, key in zip(pieces, keys, strict=True)]
    return functools.reduce(operator.add, parts)


def _placed(whole: Value, part: Value, view: str, options: dict) -> Value:
    """`whole`, with `part` where the view op of this name reads."""
    if view == "reshape":
        return part.reshape(*whole.shape)
    if view == "permute":
        return part.permute(*map(int, np.argsort(options["order"])))
    if view == "basic_index" and not any(item is None for item in options["key"]):
        cuts = [(axis, x) for axis, x in enumerate(_entries(options["key"], whole.ndim)) if not _is_whole(x)]
        if len(cuts) == 1:  # whole slices along one axis
            axis, item = cuts[0]
            rows = _basic_index(whole.graph.arange(whole.shape[axis]), key=(item,))
            return _scattered(whole, part, rows, Lookup("", axis))
    if view not in FORMS:
        raise NoForm(f"through {view}")
    places = FORMS[view](_positions_in(whole), **options)
    return whole.flat().op("ScatterElements", places.flat(), part.flat(), axis=0).reshape(*whole.shape)


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def written(target: Value, value: Value, indices: Sequence[Value], views: Sequence[tuple[Value, tuple]]) -> Value:
    """A storage's value after target[indices] = value.

    `views` lead back from the target: each is the value that was viewed, with the view op's name and options.
    """
    new = value.to(target.dtype)
    if indices:
        rows = new.expand(*indices[0].shape, *target.shape[len(indices) :])
        new = target.op("ScatterND", _as_coordinates(indices), rows)
    elif not same(new.shape, target.shape):
        new = new.expand(*target.shape)
    for whole, (view, options) in views:
        new = _placed(whole, new, view, options)
    return new
