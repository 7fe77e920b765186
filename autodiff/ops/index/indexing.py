"""x[key]: basic indices give views, and integer and boolean tensors give copies."""

import math
import operator
from collections.abc import Iterator, Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import Operand, Tensor, Total, as_operand, primitive, wrap
from autodiff.kernels import DeviceArray, Lookup, Planned, check_indices
from autodiff.ops.declare import method
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.index.lookups import gather_along, selected
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.shape.views import Placed, _expand, _permute, _reshape, basic_index, batch_all, with_rank
from autodiff.ops.tensors.conversion import constant_on_device_of

_ROWS = Lookup("index", 0, negative=True)
_PLAIN_BOUNDS = {int, NoneType}
_BASIC = {int, NoneType, slice, EllipsisType}


def _batch_indices(batched: Sequence[bool], indices: Sequence[Any], size: int) -> list[Any]:
    """Indices for a tensor whose first axis is a batch: the sample's number, then each index."""
    rank = max(index.ndim - flag for index, flag in zip(indices, batched, strict=True))
    numbers = constant_on_device_of(np.arange(size).reshape(size, *(1,) * rank), indices[0])
    return [numbers, *(with_rank(index, rank) if flag else index for index, flag in zip(indices, batched, strict=True))]


def _batch_gather(batched: Sequence[bool], x: Tensor, *indices: Tensor) -> Tensor:
    size = next(item.shape[0] for item, flag in zip((x, *indices), batched, strict=True) if flag)
    return gather_rows(x, *_batch_indices(batched[1:], indices, size)[0 if batched[0] else 1 :])


@primitive(
    x=lambda g, indices: Scattered(g, tuple(indices)), structure="linear", batching=_batch_gather, on_arrays=True
)
def gather_rows(x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    """x[indices], for int64 arrays that broadcast together and index the leading axes."""
    if len(indices) == 1:
        return kernels.take(x, indices[0], _ROWS)
    if type(x) is Planned and x.dtype in dtypes.KERNEL_FLOATS and x.flags.c_contiguous:
        shape = np.broadcast_shapes(*(index.shape for index in indices)) + x.shape[len(indices) :]
        return kernels.take(*_as_rows(x, indices), _ROWS).reshape(shape)
    try:
        picked = x[indices]
    except IndexError:
        check_indices(indices, x.shape)
        raise
    # NumPy treats indices without axes as integers, and gives a view.
    return picked if any(index.ndim for index in indices) else picked.copy()


def _flat_positions(indices: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    if model := [index for index in indices if isinstance(index, DeviceArray)]:
        indices = [x if isinstance(x, DeviceArray) else kernels.on_device_of(x, model[0]) for x in indices]
    # Seen as unsigned, negative numbers are huge, so one pass shows that the indices can serve as they are.
    elif len(indices) == 1 and indices[0].size and indices[0].view(np.uint64).max() < shape[0]:
        return np.ravel(indices[0])
    check_indices(indices, shape)
    if not math.prod(shape[: len(indices)]):
        return np.ravel(indices[0])[:0]
    return np.ravel(np.ravel_multi_index(tuple(indices), shape[: len(indices)], mode="wrap"))


def _as_rows(x: np.ndarray, indices: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """An array in C order as a matrix whose rows the indices pick, and the checked number of each row picked."""
    shape, count = x.shape, len(indices)
    positions = kernels.in_python("checking indices", lambda *arrays: _flat_positions(arrays, shape), *indices)
    return x.reshape(math.prod(shape[:count]), math.prod(shape[count:])), positions


def add_scattered(target: np.ndarray, values: np.ndarray, indices: Sequence[np.ndarray]) -> None:
    """target[indices] += values, where repeats add up."""
    if target.flags.c_contiguous:
        rows, positions = _as_rows(target, indices)
        kernels.add_at(rows, values.reshape(positions.size, rows.shape[1]), positions, _ROWS)
    else:
        np.add.at(target, tuple(indices), values)


class Scattered(Placed):
    """`where` is a tuple of integer arrays for the leading axes; repeats add up."""

    def add_into(self, array: Any) -> None:
        add_scattered(array, self.gradient, self.where)

    @classmethod
    def add_all(cls, pieces: Sequence, total: Total, on_tensors: bool, cache: dict) -> None:
        if not on_tensors:
            super().add_all(pieces, total, on_tensors, cache)
        for piece in pieces if on_tensors else ():
            total.add(scatter_sum(piece.gradient, *piece.where, shape=total.node.shape))


def _batch_scatter(batched: Sequence[bool], values: Tensor, *indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    values = batch_all(batched, (values, *indices))[0]
    return scatter_sum(values, *_batch_indices(batched[1:], indices, len(values)), shape=(len(values), *shape))


@primitive(
    values=lambda g, indices: gather_rows(g, *indices), structure="linear", batching=_batch_scatter, on_arrays=True
)
def scatter_sum(values: np.ndarray, *indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Zeros of `shape`, with `values` added at `indices`: the transpose of `gather_rows`."""
    total = kernels.zeros(shape, values.dtype, like=values)
    add_scattered(total, values, indices)
    return total


@primitive(batching=lambda batched, *indices, shape: _batch_last_writes(batch_all(batched, indices), shape))
def last_writes(*indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """For index vectors of one length, whether each entry is the last to name its position."""
    positions = _flat_positions(indices, shape)
    turns = kernels.on_device_of(np.arange(positions.size), positions)
    # Only the entries that are named are touched, so the cost does not grow with `shape`.
    latest = np.empty_like(positions, np.int64, shape=math.prod(shape[: len(indices)]))
    latest[positions] = turns
    return latest[positions] == turns


def _batch_last_writes(indices: list[Tensor], shape: tuple[int, ...]) -> Tensor:
    size, count = indices[0].shape
    samples = constant_on_device_of(np.repeat(np.arange(size), count), indices[0])
    flat = [samples, *(_reshape(index, shape=(size * count,)) for index in indices)]
    return _reshape(last_writes(*flat, shape=(size, *shape)), shape=(size, count))


def winners(values: Tensor, indices: Sequence[Any], shape: tuple[int, ...]) -> Tensor:
    """The rows of `values` that writing them at index vectors leaves standing, and zeros for the others."""
    last = last_writes(*indices, shape=shape).to(values.device)
    per_row = (-1, *(1,) * (values.ndim - 1)) if last.shape[0] else (0,) * values.ndim
    return where(_reshape(last, shape=per_row), values, 0)


def replaced_rows(x: Tensor, values: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """A copy of x after x[indices] = values, for index vectors of one length. Of repeats, the last holds."""
    values = _expand(values, shape=(*indices[0].shape, *x.shape[len(indices) :]))
    hits = scatter_sum(x.new_ones(indices[0].shape, dtype=np.int64), *indices, shape=x.shape[: len(indices)])
    written = _reshape(hits > 0, shape=hits.shape + (1,) * (x.ndim - hits.ndim))
    return where(written, scatter_sum(winners(values, indices, x.shape), *indices, shape=x.shape), x)


class Selection(NamedTuple):
    """x[key] is `gather_rows(view, *indices())`, with the axes of the indices then moved to position `place`."""

    view: Tensor
    # The integer and boolean tensors of the key, which cover the first `covered` axes of `view`.
    tensors: list[Tensor]
    covered: int
    place: int

    @property
    def mask(self) -> Tensor | None:
        """The key's boolean tensor, if it holds no other tensor."""
        return self.tensors[0] if len(self.tensors) == 1 and self.tensors[0].dtype in dtypes.BOOLEAN else None

    def spread_mask(self) -> Tensor:
        """`mask`, in a shape that broadcasts against `view`."""
        return _reshape(self.tensors[0], shape=self.tensors[0].shape + (1,) * (self.view.ndim - self.covered))

    def indices(self) -> list[Tensor]:
        """An int64 tensor for each of the first `covered` axes."""
        found: list[Tensor] = []
        for item in self.tensors:
            found += map(wrap, np.nonzero(item._values("a boolean index"))) if item.dtype in dtypes.BOOLEAN else [item]
        if len(self.tensors) > 1:
            check_broadcast("index", *(index.shape for index in found))
        return found

    def order(self, rank: int) -> tuple[int, ...]:
        """The permutation from the gathered axes to those of x[key]."""
        count = rank - self.view.ndim + self.covered
        return (*range(count, count + self.place), *range(count), *range(count + self.place, rank))


def _normalise(item: Any) -> Any:
    """An entry of a key as None, Ellipsis, a slice, an int, or an int64 or bool tensor."""
    if item is None or item is ... or type(item) is int:
        return item
    if isinstance(item, slice):
        start, stop, step = item.start, item.stop, item.step
        if {type(start), type(stop), type(step)} <= _PLAIN_BOUNDS:
            return item
        return slice(*[None if n is None else operator.index(n) for n in (start, stop, step)])
    if isinstance(item, np.integer):
        return int(item)
    index = as_operand(np.zeros(0, np.int64) if isinstance(item, list | tuple | range) and not item else item)
    if index.dtype not in dtypes.EXACT:
        raise IndexError(f"an index holds integers or booleans, not {index.dtype}")
    if index.dtype in dtypes.BOOLEAN:
        return index
    return int(index) if not index.ndim and index._trace is None else index.to(dtypes.int64)


def select_items(x: Tensor, key: Any) -> Selection:
    """Split a key into its basic part, applied at once, and its tensors."""
    items = [*map(_normalise, key if isinstance(key, tuple) else (key,))]
    kinds = set(map(type, items))
    if EllipsisType not in kinds:
        items.append(...)
    if kinds <= _BASIC:
        return Selection(basic_index(x, key=tuple(items)), [], 0, 0)

    def width(item: Any) -> int:
        is_mask = isinstance(item, Tensor) and item.dtype in dtypes.BOOLEAN
        return item.ndim if is_mask else int(item is not None and item is not ...)

    basic: list[Any] = []
    chosen: dict[int, Tensor] = {}
    position, hidden = 0, x.ndim - sum(map(width, items))
    for item in items:
        if isinstance(item, Tensor):
            chosen[position] = item
            basic += [slice(None)] * width(item) or [None]
            position += max(width(item), 1)
        else:
            basic.append(item)
            position += hidden if item is ... else type(item) is not int
    whole = hidden >= 0 and all(item is ... or item == slice(None) for item in basic) and basic.count(...) == 1
    view = x if whole else basic_index(x, key=tuple(basic))

    named = [position + i for position, item in chosen.items() for i in range(width(item) or 1)]
    for position, item in chosen.items():
        if item.dtype in dtypes.BOOLEAN and item.shape != view.shape[position : position + item.ndim]:
            raise IndexError(f"a mask of shape {item.shape} does not match dim {position} on of shape {view.shape}")
    if named != list(range(len(named))):
        view = _permute(view, order=(*named, *(i for i in range(view.ndim) if i not in named)))
    tensors = [item if width(item) else item.reshape(1) for item in chosen.values()]
    adjacent = named[-1] - named[0] == len(named) - 1
    return Selection(view, tensors, len(named), named[0] if adjacent else 0)


def _as_basic(key: tuple) -> tuple | None:
    """The commonest keys, as `basic_index` takes them: those of plain integers and slices, None and Ellipsis."""
    ending: tuple = (...,)
    for item in key:
        if type(item) is slice:
            if not {type(item.start), type(item.stop), type(item.step)} <= _PLAIN_BOUNDS:
                return None
        elif item is ...:
            ending = ()
        elif item is not None and type(item) is not int:
            return None
    return key + ending


def _by_one_tensor(x: Tensor, key: Any) -> Tensor | None:
    """x[key] for the commonest keys with a tensor: one int64 tensor after whole slices, or one mask."""
    *before, index = key if type(key) is tuple and key else (key,)
    if not isinstance(index, Tensor) or not index._array.ndim or len(before) >= x._array.ndim:
        return None
    for item in before:
        if type(item) is not slice or not item.start is item.stop is item.step is None:
            return None
    if index._array.dtype is dtypes.int64:
        return gather_along(x, index, how=Lookup("index", len(before), True, True) if before else _ROWS)
    if index._array.dtype in dtypes.BOOLEAN and not before and index.shape == x.shape[: index.ndim]:
        return selected(x, index)
    return None


@method
def __getitem__(tensor: Tensor, key: Any) -> Tensor:
    if type(key) is int:
        return basic_index(tensor, key=(key, ...))
    if (basic := _as_basic(key if type(key) is tuple else (key,))) is not None:
        return basic_index(tensor, key=basic)
    if (picked := _by_one_tensor(tensor, key)) is not None:
        return picked
    selection = select_items(tensor, key)
    view = selection.view
    if not selection.covered:
        return view
    picked = gather_rows(view, *selection.indices()) if (mask := selection.mask) is None else selected(view, mask)
    return _permute(picked, order=selection.order(picked.ndim)).clone() if selection.place else picked


@method
def __iter__(tensor: Tensor) -> Iterator[Tensor]:
    return (tensor[i] for i in range(len(tensor)))


@method
def __contains__(tensor: Tensor, value: Operand) -> bool:
    return bool((tensor == value)._values("`in`").any())
