"""x[key]: basic indices give views, and integer and boolean tensors give copies."""

import math
import operator
import warnings
from collections.abc import Iterator, Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from autodiff import dtypes, kernels
from autodiff.conventions import pytorch
from autodiff.core import Operand, Tensor, Total, as_operand, primitive, wrap
from autodiff.kernels import DeviceArray, Lookup, Planned, check_indices, tuning
from autodiff.kernels.lookups import is_within
from autodiff.ops.declare import method
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.index.lookups import gather_along, lookup, selected, true_places
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.routes.records import remembered
from autodiff.ops.shape.view_primitives import Placed, _expand, _permute, _reshape, basic_index, batch_all, with_rank
from autodiff.ops.tensors.conversion import constant_on_device_of

_ROWS = Lookup("index", 0, negative=True)
_WHOLE = slice(None)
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


def _pull_rows(g: Any, indices: Sequence[Any], x_shape: tuple[int, ...]) -> Any:
    is_small = type(g) is np.ndarray and max(g.size, math.prod(x_shape)) <= tuning.UNDEFERRED_ELEMENTS
    if not is_small or g.dtype in dtypes.NARROW_FLOATS:
        return Scattered(g, tuple(indices))
    np.add.at(whole := np.zeros(x_shape, g.dtype), tuple(indices), g)
    return whole


@primitive(x=_pull_rows, structure="linear", batching=_batch_gather, on_arrays=True)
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
    elif all(index.size and is_within(index, length) for index, length in zip(indices, shape, strict=False)):
        positions = indices[0]
        for index, length in zip(indices[1:], shape[1:], strict=False):
            positions = positions * length + index
        return positions.ravel()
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
        kernels.run_widened(lambda total, x: np.add.at(total, tuple(indices), x), (target, values), (), writes=1)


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
    """x[key] is `view`, with the `covered` axes from `start` on replaced by what the key's tensors pick there."""

    view: Tensor
    # The integer and boolean tensors of the key.
    tensors: list[Tensor]
    covered: int
    start: int

    @property
    def mask(self) -> Tensor | None:
        """The key's boolean tensor, if it holds no other tensor."""
        return self.tensors[0] if len(self.tensors) == 1 and self.tensors[0]._array.dtype in dtypes.BOOLEAN else None

    def spread_mask(self) -> Tensor:
        """`mask`, in a shape that broadcasts against `view`."""
        mask, later = self.tensors[0], self.view.ndim - self.start - self.covered
        return _reshape(mask, shape=mask.shape + (1,) * later) if later else mask

    def indices(self) -> tuple[list[Tensor], tuple[int, ...]]:
        """An int64 tensor for each covered axis, and the shape to which they broadcast."""
        if self.covered == 1 and (array := self.tensors[0]._array).dtype is dtypes.int64:
            return self.tensors, array.shape
        found: list[Tensor] = []
        for item in self.tensors:
            is_mask = item._array.dtype in dtypes.BOOLEAN
            found += map(wrap, true_places(item._values("a boolean index"))) if is_mask else [item]
        shapes = [index._array.shape for index in found]
        return found, shapes[0] if len(set(shapes)) == 1 else check_broadcast("index", *shapes)

    def to_front(self, x: Tensor, count: int) -> Tensor:
        """A view of x with its `count` axes from `start` on first."""
        start, stop = self.start, self.start + count
        return _permute(x, order=(*range(start, stop), *range(start), *range(stop, x._array.ndim))) if start else x


def _normalise(item: Any) -> Any:
    """An entry of a key as None, Ellipsis, a slice, an int, or an int64 or bool tensor."""
    if item is None or item is ... or type(item) is int:
        return item
    if type(item) is Tensor and item._array.dtype is dtypes.int64 and item._array.ndim:
        return item
    if isinstance(item, slice):
        start, stop, step = item.start, item.stop, item.step
        if {type(start), type(stop), type(step)} <= _PLAIN_BOUNDS:
            return item
        return slice(*[None if n is None else operator.index(n) for n in (start, stop, step)])
    if isinstance(item, np.integer):
        return int(item)
    if type(item) is list and set(map(type, item)) == {int} and max(map(abs, item)) < 2**63:
        return wrap(np.array(item, np.int64))
    index = as_operand(np.zeros(0, np.int64) if isinstance(item, list | tuple | range) and not item else item)
    if index.dtype not in dtypes.EXACT:
        raise IndexError(f"an index holds integers or booleans, not {index.dtype}")
    if pytorch.older_indices and index._array.dtype == np.uint8:
        warnings.warn("a uint8 index counts as a mask, which is deprecated: use a bool one", stacklevel=5)
        return index.to(dtypes.bool)
    if index.dtype in dtypes.BOOLEAN:
        return index
    return int(index) if not index.ndim and index._trace is None else index.to(dtypes.int64)


def _width(item: Any) -> int:
    """How many axes of x a normalised entry of a key stands for."""
    if isinstance(item, Tensor):
        return item._array.ndim if item._array.dtype in dtypes.BOOLEAN else 1
    return item is not None and item is not ...


def _select_simply(x: Tensor, key: tuple) -> Selection | None:
    """The commonest keys with tensors: whole slices or an Ellipsis, and then int64 tensors or one mask."""
    shape, start, tensors = x._array.shape, 0, []
    for item in key:
        if type(item) is Tensor and item._array.ndim:
            tensors.append(item)
            continue
        is_whole = type(item) is slice and item.start is item.stop is item.step is None
        if tensors or not (is_whole or (item is ... and not start)):
            return None
        start += 1
    is_mask = len(tensors) == 1 and tensors[0]._array.dtype is dtypes.bool
    covered = tensors[0]._array.ndim if is_mask else len(tensors)
    if not covered or start + covered > len(shape):
        return None
    start = len(shape) - covered if key[0] is ... else start
    if is_mask:
        fits = tensors[0]._array.shape == shape[start : start + covered]
    else:
        fits = {index._array.dtype for index in tensors} == {dtypes.int64}
    return Selection(x, tensors, covered, start) if fits else None


def as_tuple(key: Any) -> tuple:
    """A key as a tuple of entries. PyTorch reads some lists as such tuples, as NumPy once did."""
    if pytorch.older_indices and isinstance(key, list) and len(key) < 32:
        kinds = Tensor, np.ndarray, Sequence, slice, EllipsisType, NoneType
        return tuple(key) if any(type(item) is not int and isinstance(item, kinds) for item in key) else (key,)
    return key if isinstance(key, tuple) else (key,)


def select_items(x: Tensor, key: Any) -> Selection:
    """Split a key into its basic part, applied at once, and its tensors."""
    key = as_tuple(key)
    if (simple := _select_simply(x, key)) is not None:
        return simple
    items = [*map(_normalise, key)]
    kinds = [*map(type, items)]
    if EllipsisType not in kinds:
        items.append(...)
    if _BASIC.issuperset(kinds):
        return Selection(basic_index(x, key=tuple(items)), [], 0, 0)
    basic: list[Any] = []
    # The tensors, each with its first axis in the view; and all the axes that they name.
    chosen: dict[int, Tensor] = {}
    named: list[int] = []
    widths = [*map(_width, items)]
    position, hidden = 0, x._array.ndim - sum(widths)
    for item, width in zip(items, widths, strict=True):
        if isinstance(item, Tensor):
            chosen[position] = item
            basic += [_WHOLE] * width or [None]
            named += range(position, position := position + (width or 1))
        else:
            basic.append(item)
            position += hidden if item is ... else type(item) is not int
    view = x if hidden >= 0 and basic.count(_WHOLE) == len(basic) - 1 else basic_index(x, key=tuple(basic))
    for position, item in chosen.items():
        if item._array.dtype in dtypes.BOOLEAN and item.shape != view.shape[position : position + item.ndim]:
            raise IndexError(f"a mask of shape {item.shape} does not match dim {position} on of shape {view.shape}")
    tensors = [item if _width(item) else item.reshape(1) for item in chosen.values()]
    if named[-1] - named[0] < len(named):
        return Selection(view, tensors, len(named), named[0])
    # As in NumPy, the axes of tensors that stand apart come first.
    others = [i for i in range(view.ndim) if i not in named]
    return Selection(_permute(view, order=(*named, *others)), tensors, len(named), 0)


def as_basic(key: tuple) -> tuple | None:
    """The commonest keys, as `basic_index` takes them: those of plain integers and slices, None and Ellipsis."""
    ending: tuple = (...,)
    for item in key:
        if type(item) is slice:
            if not (type(item.start) in _PLAIN_BOUNDS and type(item.stop) in _PLAIN_BOUNDS):
                return None
            if item.step is not None and type(item.step) is not int:
                return None
        elif item is ...:
            ending = ()
        elif item is not None and type(item) is not int:
            return None
    return key + ending


@primitive(batching="broadcast")
def _merged_index(*indices: np.ndarray, lengths: tuple[int, ...]) -> np.ndarray:
    """One index for neighbouring axes, once they are reshaped into one."""
    return _flat_positions(indices, lengths).reshape(np.broadcast_shapes(*[index.shape for index in indices]))


def _picked(selection: Selection) -> Tensor:
    """x[key], for a key that has tensors."""
    view, _, covered, start = selection
    if (mask := selection.mask) is not None:
        return selected(view, mask, start)
    (indices, block), shape, how = selection.indices(), view._array.shape, lookup("index", start, True, True)
    if covered == 1:
        return gather_along(view, indices[0], how=how)
    lengths, array = shape[start : start + covered], view._array
    # Merging the axes lets one native lookup serve. It must not copy a large tensor for the sake of a few elements.
    if array.flags.c_contiguous and (start or (not view.is_cuda and math.prod(block) >= tuning.MERGED_INDICES)):
        merged = _reshape(view, shape=(*shape[:start], math.prod(lengths), *shape[start + covered :]))
        return gather_along(merged, _merged_index(*indices, lengths=lengths), how=how)
    picked = gather_rows(selection.to_front(view, covered), *indices)
    return picked.movedim([*range(len(block))], [*range(start, start + len(block))]).clone() if start else picked


@method
@remembered
def __getitem__(tensor: Tensor, key: Any) -> Tensor:
    if type(key) is int:
        return basic_index.call(tensor, key=(key, ...))
    if isinstance(key, Tensor) and key._array.dtype is dtypes.int64 and key._array.ndim and tensor._array.ndim:
        return gather_along.call(tensor, key, how=_ROWS)
    if (basic := as_basic(key if type(key) is tuple else (key,))) is not None:
        return basic_index.call(tensor, key=basic)
    selection = select_items(tensor, key)
    return _picked(selection) if selection.covered else selection.view


@method
def __iter__(tensor: Tensor) -> Iterator[Tensor]:
    return (tensor[i] for i in range(len(tensor)))


@method
def __contains__(tensor: Tensor, value: Operand) -> bool:
    return bool((tensor == value)._values("`in`").any())
