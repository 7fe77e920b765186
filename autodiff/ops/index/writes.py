"""Writing in place. A write changes the memory, and records the new history on the tensor that owns it."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy import ndarray

from autodiff import dtypes, kernels
from autodiff.coercion import to_array
from autodiff.conventions import pytorch
from autodiff.core.dispatch import dispatch
from autodiff.core.gradients import Partial, Total, conjugated
from autodiff.core.handlers import array_op, copy_array, run_forward, through_handlers
from autodiff.core.levels import with_history
from autodiff.core.modes import anywhere, mode, using
from autodiff.core.storage import become, origin, refresh, replay, set_history, writable
from autodiff.core.tape import Node, Op, writes
from autodiff.core.tensor import Operand, Tensor, as_operand, snapshot, wrap
from autodiff.errors import DtypeError, InputError
from autodiff.kernels import check_indices, owner, tuning
from autodiff.kernels.arrays import ON_HOST
from autodiff.ops.aliasing import check_no_source, check_not_leaf, prepare_write
from autodiff.ops.declare import Scalar, method
from autodiff.ops.effects import forbid_replay, recorder
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.index.indexing import (
    as_basic,
    as_tuple,
    gather_rows,
    last_writes,
    replaced_rows,
    select_items,
    winners,
)
from autodiff.ops.memory import as_if_ordered, before_unnoted_write, last_write, note_patch
from autodiff.ops.pointwise.complex_numbers import INVERSE_VIEWS
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.shape.view_primitives import _expand, _reshape, basic_index
from autodiff.ops.tensors.conversion import constant_on_device_of

_WHOLE, _ALL = slice(None), (...,)
# The Python numbers that a dtype takes without a check, up to a size.
_PLAIN_NUMBERS = dict.fromkeys(dtypes.KERNEL_FLOATS, (float, int)) | {dtypes.int64: (int,), dtypes.bool: (bool,)}


class Owned(Partial):
    """A whole array that nothing else refers to, so that the engine may add to it in place."""

    def for_node(self, node: Node, source: Node | None) -> Total:
        return Total(node).add(self.gradient, owned=True)


def _overwritten(base: Tensor, steps: Sequence, indices: Sequence[Tensor], value: Tensor) -> Tensor:
    """What a write would make of `base`, from ops that write nothing."""
    if not steps and not indices:
        return _expand(value.to(base.device), shape=base.shape).clone()
    for i, (view, _) in enumerate(steps):
        if view in INVERSE_VIEWS:  # positions mean nothing across a change of dtype
            region = _overwritten(view(replay(base, steps[:i])), steps[i + 1 :], indices, value)
            return _overwritten(base, steps[:i], (), INVERSE_VIEWS[view](region))
    size = math.prod(base.shape)
    positions = replay(constant_on_device_of(np.arange(size).reshape(base.shape), base), steps)
    positions = gather_rows(positions, *indices) if indices else positions
    flat = (math.prod(positions.shape),)
    value = value.to(base.device)
    value, positions = _reshape(_expand(value, shape=positions.shape), shape=flat), _reshape(positions, shape=flat)
    return _reshape(replaced_rows(_reshape(base, shape=(size,)), value, [positions]), shape=base.shape)


@array_op("checking indices")
def _check_key(*key: Any, shape: tuple[int, ...], name: str) -> tuple:
    check_indices(key, shape, name)
    return ()


class Write(Op):
    """target[indices] = value, on the inputs (target, value, *indices). It is named as its caller is, such as "copy_".

    The parents of its node are the target's base before the write, and the value; the node's params say where.
    """

    writes = consumes = True

    def __init__(self, name: str) -> None:
        self.name = name

    @staticmethod
    def forward(target: Any, values: Any, *key: Any) -> None:
        if not key:
            kernels.copy_into(target, values)
            return
        values = kernels.copy(values, target.dtype)
        target[key] = values if kernels.is_on_gpu(target) else kernels.to_host(values)

    def apply(self, inputs: Sequence[Any], params: dict) -> Tensor:
        """Gives the base, whose history has changed."""
        target, value, *indices = inputs
        if value._node is not None and value.device is not target.device:
            value = value.to(target.device)  # so that its gradient finds the way back
        key = indices and [*map(copy_array, map(_array_of, indices))]
        if key:
            _check_key(*key, shape=target.shape, name=self.name)
        before = pytorch.writes_beside_saved and last_write(target._array)
        arrays = writable(target, self.name), value._array, *key
        if pytorch.writes_beside_saved:
            note_patch(target, arrays[0], before)
        if mode.intercepting:
            through_handlers("compute", run_forward, self, arrays, params)
        else:
            self.forward(*arrays)
        base, steps = origin(target)
        if (base._node or target._node or value._node) and mode.grad and base.dtype in dtypes.INEXACT:
            _record(base, value._node, steps, [*map(wrap, key)])
        return base

    def composite(self, target: Tensor, value: Tensor, *indices: Tensor) -> Tensor:
        """Inside a transform: give the base a new value, and leave its memory alone."""
        base, steps = origin(target)
        if not as_if_ordered(target).flags.writeable and steps:
            raise RuntimeError(f"{self.name}: an expanded tensor is read-only; write to a clone() of it")
        new = _overwritten(snapshot(base), steps, indices, value.to(base.dtype))
        if not mode.grad:
            with using(grad=True):
                new = with_history(new, base)
        prepare_write(base, self.name)
        become(base, new)
        _outdate_views(base)
        return base

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool, owned: bool = False) -> Sequence:
        steps, indices = node.params
        if not steps and not indices:
            return None, g
        crosses = any(view in INVERSE_VIEWS for view, _ in steps)
        if not on_tensors and not crosses:
            g = g if owned else kernels.copy(g, order=range(g.ndim))
            region = replay(g, steps)
            if region.base is g or owner(region) is owner(g):
                key = indices and tuple(map(_array_of, indices))
                taken = parents[1] and (gather_rows.forward(region, *key) if key else kernels.copy(region))
                if parents[1] and key and not last_writes.forward(*key, shape=region.shape).all():
                    taken = winners(wrap(taken), indices, region.shape)._array
                region[key or ...] = 0
                # Owning it, the next write clears its region in place, so that T writes of y[t] cost O(T).
                return Owned(g) if g.size > tuning.UNDEFERRED_ELEMENTS else g, taken
        g = g if on_tensors else wrap(g)
        # Only in PyTorch's convention are the parts of a complex gradient the gradients of the parts.
        region = conjugated(replay(conjugated(g), steps)) if crosses else replay(g, steps)
        zero = wrap(region._array.dtype.type(0))
        gradients = _overwritten(g, steps, indices, zero), self._taken(region, indices)
        return gradients if on_tensors else [gradient._array for gradient in gradients]

    @staticmethod
    def _taken(region: Tensor, indices: Sequence[Tensor]) -> Tensor:
        return winners(gather_rows(region, *indices), indices, region.shape) if indices else region


_write_named = functools.cache(Write)
_WRITE = _write_named("write")
_array_of = attrgetter("_array")


def _record(base: Tensor, value: Node | None, steps: Sequence, indices: Sequence[Tensor]) -> None:
    """Give `base` the history of a write to the view that `steps` lead to."""
    array = base._array
    set_history(base, Node(_WRITE, (base._node, value), (), (steps, indices), array.shape, array.dtype))
    _outdate_views(base)


def record_rewritten(target: Tensor, node: Node | None, name: str) -> None:
    """Give `target` the history `node`, for values that are already in its memory."""
    base, steps = origin(target)
    if mode.grad and (node or base._node):
        _check_recordable(target, base, name)
        _record(base, node, steps, ())


def _check_recordable(target: Tensor, base: Tensor, name: str) -> None:
    check_not_leaf(target, name)
    if base is not target:
        check_not_leaf(base, name)
        if base._node is not None and target._node is None:
            raise RuntimeError(f"{name}: this view was made under no_grad, so a write to it cannot be recorded")


def _outdate_views(base: Tensor) -> None:
    """Make a tensor's views take up its new history when they are next used."""
    if base._storage is not None:
        base._version += 1
        base._storage.plain = False


def _as_values(value: Any, dtype: np.dtype, name: str) -> Tensor:
    value = as_operand(value) if isinstance(value, (Tensor, np.ndarray)) else wrap(to_array(value, dtype))
    if value._array.dtype in dtypes.COMPLEX and dtype not in dtypes.COMPLEX:
        raise DtypeError(f"{name}: cannot write complex values into a {dtype} tensor")
    return value


def fitted(value: Operand, dtype: np.dtype, shape: tuple[int, ...], name: str) -> Tensor:
    """`value` as a tensor that broadcasts to `shape`."""
    value = _as_values(value, dtype, name)
    given = value.shape
    if (extra := len(given) - len(shape)) > 0 and math.prod(given[:extra]) == 1:
        value = _reshape(value, shape=given[extra:])
    if value.shape not in (shape, ()) and check_broadcast(name, shape, value.shape) != shape:
        raise InputError(f"{name}: cannot write values of shape {given} into shape {shape}")
    refresh(value)
    return value


def _is_untraced(x: Tensor) -> bool:
    """For a tensor whose storage is not plain: bring it up to date, and say whether no transform has a hand in it."""
    refresh(x)
    return x._trace is None and not (x._storage and x._storage.sources)


def _wrote_directly(target: Tensor, key: tuple, vectors: tuple, value: Any, name: str) -> bool:
    """The short route of a write: NumPy's own target[key][vectors] = value, for a basic `key`.

    False, with nothing changed, if the case is not a plain one or NumPy refuses it.
    """
    if (anywhere and mode.intercepting) or mode.journal is not None or mode.read_only:
        return False
    if (storage := target._storage) is not None and not storage.plain and not _is_untraced(target):
        return False
    if isinstance(value, Tensor):
        if (storage := value._storage) is not None and not storage.plain and not _is_untraced(value):
            return False
        array, values, source = target._array, value._array, value._node
    else:
        array = target._array
        if type(value) not in _PLAIN_NUMBERS.get(array.dtype, ()) or 1e18 < abs(value) != math.inf:
            return False
        values, source = array.dtype.type(value), None
    if type(array) is not ndarray or type(values) not in ON_HOST or values.dtype is not array.dtype:
        return False
    base = target if target._base is None else target._base
    is_recorded = (source or target._node or base._node) and mode.grad
    if is_recorded:
        base, steps = origin(target)
        _check_recordable(target, base, name)
    try:
        region = array[key]
    except (IndexError, TypeError, ValueError):
        return False
    if not array.flags.writeable or (is_recorded and (vectors or values.ndim > region.ndim)):
        return False
    entry = writes.entry(array)
    before = entry.when, entry.op_name
    writes.stamp((entry,), name)
    try:
        if vectors:
            region[vectors] = values
        else:
            kernels.copy_into(region, values)
    except (IndexError, ValueError):
        entry.when, entry.op_name = before
        return False
    if pytorch.writes_beside_saved:
        note_patch(target, region, before[0])
    if is_recorded and (source or base._node):
        _record(base, source, steps if key is _ALL else [*steps, (basic_index, {"key": key})], ())
    return True


def write(target: Tensor, value: Any, name: str, indices: Sequence[Tensor] = ()) -> None:
    """target[indices] = value, for no indices or for int64 vectors of one length."""
    if not indices and _wrote_directly(target, _ALL, (), value, name):
        return
    refresh(target)
    shape, dtype = target._array.shape, target._array.dtype
    shape = (*indices[0]._array.shape, *shape[len(indices) :]) if indices else shape
    if not (isinstance(value, Tensor) and value._array.shape == shape and value._array.dtype is dtype):
        value = fitted(value, dtype, shape, name)
        if value._array.dtype == dtypes.bfloat16 and target.is_cuda:  # which cannot hold it on the way
            value = value.float()
    if indices and any(map(kernels.is_on_gpu, map(_array_of, indices))) and target.is_cpu:
        raise RuntimeError(f"{name}: expected a tensor on the cpu and its indices on one device; move them with .cpu()")
    base = origin(target)[0]
    if mode.grad:
        _check_recordable(target, base, name)
    check_no_source(base._storage, name)
    dispatch(_write_named(name), (target, value, *indices), {})


def _may_move(tensor: Tensor) -> bool:
    """Whether nothing else sees a tensor's memory: no alias, no journal of writes, and no replay."""
    storage: Any = tensor._storage
    # A deferred value may owe its node what that saves, so the two must be replaced together.
    if storage is not None and not (storage.deferred and storage.is_replaceable and (mode.grad or not tensor._node)):
        return False
    if mode.read_only and id(tensor) in map(id, mode.read_only):
        return False
    return mode.journal is None or ((recording := recorder()) is not None and not recording.is_outside(tensor))


def _check_cast(result: Tensor, target: Tensor, name: str) -> None:
    if not dtypes.can_cast(result.dtype, target.dtype):
        raise DtypeError(f"{name}: the result is {result.dtype}, which a {target.dtype} tensor cannot hold")


def assign(target: Tensor, result: Tensor, name: str) -> Tensor:
    """Make `target` hold `result`, the fresh output of op `name`, and return it."""
    if result._array.shape != target._array.shape:
        raise InputError(f"{name}: the result has shape {result.shape}, which does not fit the shape {target.shape}")
    if type(result._array) is not type(target._array) and result.device is not target.device:
        result = result.to(target.device)  # a tensor without axes may meet one on the GPU
    if result._array.dtype != target._array.dtype:
        _check_cast(result, target, name)
    elif (result._storage is None or result._storage.deferred) and _may_move(target):
        # The tensor takes the new values where they lie, and the tape keeps the old ones.
        if mode.grad:
            check_not_leaf(target, name)
            set_history(target, result._node)
        target._array, target._storage = result._array, result._storage
        return target
    write(target, result, name)
    return target


method(assign, "_assign")


@method
def _update(tensor: Tensor, function: Callable, name: str, args: tuple, kwargs: dict) -> Tensor:
    """tensor[...] = function(tensor, *args, **kwargs)."""
    source = tensor
    for x in (tensor, *args, *kwargs.values()) if mode.grad and not _may_move(tensor) else ():
        if isinstance(x, Tensor) and x.requires_grad:
            # The op may save its input, which is about to be overwritten.
            source = tensor.clone()
            args = tuple([source if arg is tensor else arg for arg in args])
            break
    was_alone = source is tensor and tensor._storage is None and mode.grad and _may_move(tensor)
    result = function(source, *args, **kwargs)
    if was_alone and result._node is not None and result._trace is None and _may_be_saved(tensor, result):
        # Only views inside the op see the old values, and the tape may need them. So the tensor moves to new memory.
        _check_cast(result, tensor, name)
        result, tensor._storage = result.to(tensor._array.dtype, copy=True), None
    return assign(tensor, result, name)


def _may_be_saved(tensor: Tensor, result: Tensor) -> bool:
    """Whether `assign` would copy the result over the tensor's values, and not take it where it lies."""
    is_viewed = tensor._storage is not None or (result._storage is not None and not result._storage.deferred)
    return is_viewed or result._array.dtype != tensor._array.dtype


def _split_key(key: tuple, target: Tensor) -> tuple[tuple, tuple] | None:
    """A key whose tensors are all int64 vectors, as a basic key and then one of arrays; else None.

    In one step NumPy would count the integers as arrays too, and so might order the axes otherwise.
    """
    basic: list = []
    arrays: list = []
    for item in key:
        if type(item) is Tensor:
            index, storage = item._array, item._storage
            # NumPy may write in the order in which an index lies in memory, but of repeats the last must hold.
            if type(index) is not ndarray or index.ndim != 1 or index.dtype is not dtypes.int64 or index.strides[0] < 0:
                return None
            if item is target or (storage is not None and (not storage.plain or storage is target._storage)):
                return None
            basic.append(_WHOLE)
            arrays.append(index)
        elif type(item) is slice or item is None or item is ...:
            basic.append(item)
            arrays.append(item if item is ... else _WHOLE)
        elif type(item) is int:
            basic.append(item)
        else:
            return None
    return tuple(basic), tuple(arrays)


def _is_already_at(value: Any, tensor: Tensor, key: tuple) -> bool:
    """Whether a value is the view tensor[key] and has just been written, as at the end of `tensor[key] += x`."""
    if not isinstance(value, Tensor) or (base := value._base) is None or value._version == base._version:
        return False
    is_same = value._storage is tensor._storage and value._recipe == (tensor._recipe, basic_index, {"key": key})
    return is_same and base is origin(tensor)[0] and base._trace is None and base.grad_fn is not None


def write_at(tensor: Tensor, key: Any, value: Operand, name: str) -> None:
    """tensor[key] = value, for any key."""
    key = key if type(key) is tuple else as_tuple(key)
    if (basic := as_basic(key)) is not None:
        if not (_is_already_at(value, tensor, basic) or _wrote_directly(tensor, basic, (), value, name)):
            write(basic_index.call(tensor, key=basic), value, name)
        return
    if Tensor in map(type, key) and (split := _split_key(key, tensor)) and _wrote_directly(tensor, *split, value, name):
        return
    selection = select_items(tensor, key)
    view, mask = selection.view, selection.mask
    if not selection.covered:
        write(view, value, name)
        return
    value = _as_values(value, tensor._array.dtype, name)
    if mask is not None and value.numel() == 1:
        # This needs no positions, so it also works where each sample of a vmap has its own mask.
        mask = selection.spread_mask() if view.is_cpu else selection.spread_mask().to(view.device)
        assign(view, where(mask, fitted(value, view.dtype, (), name).to(view), view), name)
        return
    (indices, block), start = selection.indices(), selection.start
    before, after, count = view._array.shape[:start], view._array.shape[start + len(indices) :], math.prod(block)
    if value._array.shape != (shape := (*before, *block, *after)):
        value = fitted(value, tensor.dtype, shape, name)
        value = _expand(value, shape=shape) if value.ndim else value
    if value._array.ndim:
        value = selection.to_front(value, len(block))
        value = value if len(block) == 1 else _reshape(value, shape=(count, *before, *after))
    if len(block) != 1 or len(indices) > 1:
        indices = [_reshape(x if x.shape == block else _expand(x, shape=block), shape=(count,)) for x in indices]
    write(selection.to_front(view, len(indices)), value, name, indices)


@method
def __setitem__(tensor: Tensor, key: Any, value: Operand) -> None:
    write_at(tensor, key, value, "item assignment")


@method
def copy_(tensor: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Overwrite this tensor with `src`, broadcast and cast, and return it."""
    write(tensor, src, "copy_")
    return tensor


@method
def fill_(tensor: Tensor, value: Scalar) -> Tensor:
    """Set every element to one number, and return the tensor."""
    if np.ndim(value) if not isinstance(value, Tensor) else value.ndim:
        raise InputError("fill_: expected one number; use copy_ for more")
    write(tensor, value, "fill_")
    return tensor


@method
def zero_(tensor: Tensor) -> Tensor:
    """Set every element to 0, and return the tensor."""
    write(tensor, 0, "zero_")
    return tensor


@contextlib.contextmanager
def undoing_writes() -> Iterator[None]:
    """On leaving, restore every value written in place inside, running statistics and random state included."""
    journal: list[tuple[Tensor, np.ndarray]] = []
    forbid_replay("it undoes writes, as checkpoint and gradcheck do")
    try:
        with using(journal=journal):
            yield
    finally:
        undo(journal)


def undo(journal: list[tuple[Tensor, np.ndarray]]) -> None:
    """Put back the old values that each write has left in `mode.journal`."""
    before_unnoted_write(tensor._array for tensor, _ in journal if tensor._trace is None)
    for tensor, values in reversed(journal):
        if tensor._trace is None:
            tensor._array[...] = values
