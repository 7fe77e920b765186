"""Reading, adding and writing by an index along one axis, and reading by a mask."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.core import Node, Partial, Tensor, Total, primitive, wrap
from autodiff.kernels import Lookup, tuning
from autodiff.ops.declare import one_pass
from autodiff.ops.pointwise.conditional import Masked, takes_mask, where
from autodiff.ops.shape.view_primitives import Placed, _expand, _reshape, batch_all
from autodiff.ops.tensors.conversion import constant_on_device_of

# Finding a lookup again is faster than making it.
lookup = functools.cache(Lookup)


class _LookedUp(Placed):
    """`where` is an index and its `Lookup`."""

    def add_into(self, array: Any) -> None:
        kernels.add_at(array, self.gradient, *self.where)

    @classmethod
    def add_all(cls, pieces: Sequence, total: Total, on_tensors: bool, cache: dict) -> None:
        if not (first := pieces[0]).steps and (total.dense is None or not _is_own_and_ordered(total)):
            # One kernel makes a sum in C order, to which the other pieces can be added natively.
            index, how = first.where
            total.dense = kernels.added_at(total.dense, first.gradient, index, total.node.shape, how)
            total.owned, pieces = True, pieces[1:]
        if pieces:
            super().add_all(pieces, total, on_tensors, cache)


def _is_own_and_ordered(total: Total) -> bool:
    return total.owned and total.dense.flags.c_contiguous


def _waits(g: Any, x_shape: tuple[int, ...]) -> bool:
    """Whether a lookup's gradient had better be added to others where it lies than be written out with its zeros."""
    size = math.prod(x_shape)
    return not isinstance(g, Tensor) and size >= tuning.DEFERRED_LOOKUP_ELEMENTS and g.size < size * tuning.LOOKUP_SHARE


def _pull_lookup(g: Any, index: Any, x_shape: tuple[int, ...], how: Lookup) -> Any:
    return _LookedUp(g, (index, how)) if _waits(g, x_shape) else add_along(None, g, index, shape=x_shape, how=how)


def for_elements(index: Tensor, shape: tuple[int, ...], how: Lookup) -> tuple[Tensor, Lookup]:
    """For a batch of tensors of `shape` that each have their own index: one lookup of elements."""
    size, dim, count = shape[0], how.dim + 1, math.prod(index.shape[1:])
    if how.slices:
        lines = _reshape(index, shape=(size, *(1,) * (dim - 1), count, *(1,) * (len(shape) - dim - 1)))
        index = _expand(lines, shape=(*shape[:dim], count, *shape[dim + 1 :]))
    return index, how._replace(dim=dim, slices=False)


def _batch_gather_along(batched: Sequence[bool], x: Tensor, index: Tensor, *, how: Lookup) -> Tensor:
    if how.slices and not batched[1]:
        return gather_along(x, index, how=how._replace(dim=how.dim + 1))
    if how.slices and not batched[0]:
        return gather_along(x, index, how=how).movedim(how.dim, 0).contiguous()
    x, index = batch_all(batched, (x, index))
    entries, each = for_elements(index, x.shape, how)
    shape = (*x.shape[: each.dim], *index.shape[1:], *x.shape[each.dim + 1 :]) if how.slices else index.shape
    return _reshape(gather_along(x, entries, how=each), shape=shape)


@primitive(x=_pull_lookup, structure="linear", batching=_batch_gather_along, on_arrays=True)
def gather_along(x: np.ndarray, index: np.ndarray, *, how: Lookup) -> np.ndarray:
    """The slices or the elements of x that an int64 index names, or an error if it is out of range."""
    return kernels.take(x, index, how)


_unless = one_pass(lambda g, is_left_out: where(is_left_out, 0, g))


def _batch_embed(batched: Sequence[bool], x: Tensor, index: Tensor, *, how: Lookup, frozen: int) -> Tensor:
    rows = _batch_gather_along(batched, x, index, how=how)
    return where((index == frozen)[..., None], rows.detach(), rows)


def _pull_embedded(g: Any, index: Any, x_shape: tuple[int, ...], how: Lookup, frozen: int) -> Any:
    return _pull_lookup(_unless(g, (index == frozen)[..., None]), index, x_shape, how)


@primitive(x=_pull_embedded, batching=_batch_embed, on_arrays=True)
def embed(x: np.ndarray, index: np.ndarray, *, how: Lookup, frozen: int) -> np.ndarray:
    """`gather_along` of the rows of a matrix, where the row `frozen` gets no gradient."""
    return kernels.take(x, index, how)


def _batch_add_along(batched: Sequence[bool], *inputs: Any, shape: tuple[int, ...], how: Lookup) -> Tensor:
    base, values, index = batch_all(batched, inputs)
    shape = (len(values), *shape)
    if how.slices and not batched[2]:
        return add_along(base, values, inputs[2], shape=shape, how=how._replace(dim=how.dim + 1))
    entries, each = for_elements(index, shape, how)
    return add_along(base, _reshape(values, shape=entries.shape), entries, shape=shape, how=each)


@primitive(
    base=lambda g: g,
    values=lambda g, index, how: gather_along(g, index, how=how),
    structure="linear",
    batching=_batch_add_along,
    on_arrays=True,
)
def add_along(base: Any, values: np.ndarray, index: np.ndarray, *, shape: tuple[int, ...], how: Lookup) -> np.ndarray:
    """`base` (None: zeros) of `shape`, with each of `values` added where `gather_along` would read it."""
    return kernels.added_at(base, values, index, shape, how)


def _pull_written(g: Tensor, index: Tensor, how: Lookup) -> tuple:
    """Of the values that name one place, only the last gets its gradient."""
    along_dim = np.indices(index.shape, np.float64, sparse=True)[how.dim]
    turns = _expand(constant_on_device_of(along_dim, g), shape=index.shape)
    latest = write_along(g.new_zeros(g.shape, dtype=np.float64), turns, index, how=how)
    last = gather_along(latest, index, how=how) == turns
    cleared = write_along(g, _expand(wrap(g.dtype.type(0)), shape=index.shape), index, how=how)
    return cleared, where(last, gather_along(g, index, how=how), 0), None


def _pull_written_arrays(g: np.ndarray, index: np.ndarray, how: Lookup) -> tuple:
    return *kernels.written_at_backward(g, index, how), None


@primitive(
    joint=_pull_written,
    first_order=_pull_written_arrays,
    structure="linear",
    batching=lambda batched, *inputs, how: write_along(*batch_all(batched, inputs), how=how._replace(dim=how.dim + 1)),
)
def write_along(base: np.ndarray, values: np.ndarray, index: np.ndarray, *, how: Lookup) -> np.ndarray:
    """`base`, with single `values` where `gather_along` would read them. Of repeats, the last holds."""
    return kernels.written_at(base, values, index, how)


def true_places(values: Any) -> tuple:
    """`np.nonzero`, with a vector in C order for each axis, or one for an array without axes."""
    if type(values) is not np.ndarray or not values.ndim:
        return tuple(map(kernels.contiguous, np.nonzero(np.atleast_1d(values))))
    # NumPy searches a vector of bools many times as fast as anything else.
    rest, places = (values if values.dtype == bool else values != 0).ravel().nonzero()[0], []
    for length in values.shape[:0:-1]:
        rest, flat = rest // (length or 1), rest
        places.append(flat - rest * length)
    return rest, *places[::-1]


def _as_slices(shape: tuple[int, ...], mask_shape: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return *shape[:dim], math.prod(mask_shape), *shape[dim + len(mask_shape) :]


class _Selected(Partial):
    """`where` is a mask, the places at which it is true, and their `Lookup`."""

    def for_node(self, node: Node, source: Node | None) -> Any:
        g, (mask, places, how), shape = self.gradient, self.where, node.shape
        slices = _as_slices(shape, mask.shape, how.dim)
        if _waits(g, shape) and not takes_mask(node, tuning.MASK_REACH):
            piece = _LookedUp(g, (places, how))
            piece.steps = () if slices == shape else ((_reshape, {"shape": slices}),)
            return piece.for_node(node, source)
        total = _reshape(add_along(None, g, places, shape=slices, how=how), shape=shape)
        # The mask goes along, so that the positions left out bring no NaN from the ops before.
        spread = mask.shape + (1,) * (len(shape) - how.dim - mask.ndim)
        return Masked(total, mask if spread == mask.shape else _reshape(mask, shape=spread)).for_node(node, source)


@primitive(
    x=lambda g, mask, places, how: _Selected(g, (mask, places, how)),
    structure="linear",
    batching=lambda batched, *inputs, how: _selected(*inputs, how=how._replace(dim=how.dim + 1)),
    on_arrays=True,
)
def _selected(x: np.ndarray, mask: np.ndarray, places: np.ndarray, *, how: Lookup) -> np.ndarray:
    return kernels.take(_reshape.forward(x, shape=_as_slices(x.shape, mask.shape, how.dim)), places, how)


def selected(x: Tensor, mask: Tensor, dim: int) -> Tensor:
    """The slices of x that a mask picks, which has the shape of the axes from `dim` on."""
    how = lookup("a boolean index", dim)
    return _selected(x, mask, wrap(mask._values(how.name).ravel().nonzero()[0]), how=how)
