"""Fusion outside `compile`: a large convolution, product or normalisation waits for the ops that follow it.

    y = conv(x)      checks its arguments and records its node; y holds a `Deferred` in place of an array
    y += x           matches a pattern, so it records its node and waits too
    y = relu(y)      likewise
    y.sum()          needs the values: one kernel computes them

Only values wait. The tape has the nodes that it would have had, and a fused kernel gives the bits of the separate ones,
except that it rounds 16-bit floats only once.
A value that some tensor still holds when its successor is needed is computed by itself, so none is computed twice.
Work is done before any write to what it reads, and never waits on memory that outside code can write.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.conventions import pytorch
from autodiff.core import ArrayOp, Node, Op, Primitive, Tensor, anywhere, mode, refresh, snapshot, wrap, writes
from autodiff.dtypes import LAYER_FLOATS
from autodiff.graph.folding import FOLDABLE, RELU, fold_into_norm, fold_into_pool
from autodiff.graph.patterns import ACTIVATION, FUSED_FORMS, STAGES, SUM, Link, follows, fused
from autodiff.kernels import DeviceArray, Windows, cores, owner, tuning
from autodiff.kernels.arrays import ON_HOST
from autodiff.ops.effects import Timer
from autodiff.ops.neural.convolution import conv
from autodiff.ops.neural.normalization import batch_norm_eval
from autodiff.ops.neural.pooling import max_pool

# The last work of each chain, oldest first, with the thread that deferred it.
_waiting: dict[Any, int] = writes.readers
cores.before_change.append(writes.finish_readers)
_moments = ArrayOp("norm_moments", lambda *arrays, **options: kernels.norm_moments(*arrays, **options))
_new = object.__new__
# `Link` of a tuple, without the Python call that its constructor makes.
_link = partial(tuple.__new__, Link)


class Deferred:
    """Stands in for an array until it is computed. Any use of it but a look at its shape or dtype computes that."""

    __slots__ = ("__weakref__", "dtype", "node", "shape", "work")
    device = "cpu"
    shape: tuple[int, ...]
    dtype: np.dtype
    work: "Work"
    # The node of the op that gives it.
    node: Node | None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, key: Any) -> Any:
        return self.work.compute()[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.work.compute(), dtype, copy=copy)


def _of_array(name: str) -> property:
    return property(lambda value: getattr(value.work.compute(), name))


# Not `__getattr__`, which would slow down the other attributes.
for _name in {*dir(np.ndarray), *DeviceArray.__annotations__} - {*dir(Deferred)}:
    if not _name.startswith("_"):
        setattr(Deferred, _name, _of_array(_name))


class _DeferredOnGpu(Deferred, DeviceArray):
    __slots__ = ()
    device = "cuda"


class Work:
    """One deferred op, on arrays. If it follows other work, that is its first input.

    It refers to its stand-in weakly, and so knows whether anything but its successor can still ask for its value.
    """

    __slots__ = ("folds", "link", "results", "stand_in", "timer")
    # None once it is done.
    link: Link | None
    # Threads take no lock: several may compute it, and all take the first result.
    results: list
    stand_in: weakref.ref
    # Whether it is an activation whose node can be folded into that of its input.
    folds: bool
    timer: Callable | None

    def reads(self) -> list:
        """The arrays that its value depends on, among which may be None."""
        if (link := self.link) is None:
            return self.results
        inputs = link.inputs
        return inputs[0].reads() + inputs[1:] if type(inputs[0]) is Work else inputs

    def compute(self) -> Any:
        """Its value. Work that fails, as for lack of memory, is given up, so that it cannot hold up other ops."""
        if (link := self.link) is not None:
            try:
                self._run(link)
            except Exception:
                self.link = None
                _waiting.pop(self, None)
                raise
            self.link = None
        _waiting.pop(self, None)
        if not self.results:
            raise RuntimeError("this tensor has no values, since the op that was to compute them raised an error")
        return self.results[0]

    def _run(self, link: Link) -> None:
        """One kernel, with as much of the work before this as nothing else can ask for."""
        chain, first, x = [link], self, link.inputs[0]
        while type(x) is Work and x.stand_in() is None and (earlier := x.link) is not None:
            chain.insert(0, earlier)
            first, x = x, earlier.inputs[0]
        if first is not self and chain[0].op not in FUSED_FORMS:
            chain, first, x = [link], self, link.inputs[0]
        if type(x) is Work:
            chain[0] = Link(chain[0].op, chain[0].options, [x.compute(), *chain[0].inputs[1:]])
        op, options, arrays = chain[0] if first is self else fused(chain)
        if first.timer is None:
            self.results.append(op.forward(*arrays, **options))
        else:
            self.results.append(first.timer(arrays, partial(op.forward, *arrays, **options)))
        del self.results[1:]
        if link.op.elementwise and (value := self.stand_in()) is not None and value.node is not None:
            self._complete(value.node, link.op, link.inputs[0])

    def _complete(self, node: Node, op: Any, x: "Work") -> None:
        """Give the node of an activation what its rule reads. That is not x, if x has not been computed."""
        if self.folds and not x.results:
            fold_into_norm(node)
        else:
            node.saved = op.record(x.results or self.results, node.parents, {}, self.results[0]).saved


class _Pooling(Work):
    """Max pooling of a ReLU's result. If nothing else can ask for that, the two swap, and the ReLU has less to do."""

    __slots__ = ()

    def _run(self, link: Link) -> None:
        (relu,) = link.inputs
        first = relu.link if relu.stand_in() is None else None
        x = (relu if first is None else first.inputs[0]).compute()
        run = partial(max_pool.forward, x, **link.options)
        y, positions = run() if self.timer is None else self.timer([x], run)
        self.results.append(y if first is None else RELU.forward(y))
        del self.results[1:]
        if (value := self.stand_in()) is not None and (node := value.node) is not None:
            output, _ = max_pool.record([x], node.parents, link.options, (self.results[0], positions))
            node.saved = output.parents[0].saved
            if first is not None:
                fold_into_pool(node)


def _defer(value: Deferred, op: Op, link: Link, node: Node | None, folds: bool = False) -> Tensor:
    """The tensor for a call of `op`, whose values `link` is to give."""
    value.work = work = _new(_Pooling if op is max_pool else Work)
    work.link, work.results, work.stand_in, work.folds = link, [], weakref.ref(value), folds
    work.timer = mode.handlers[0].on_deferred(op, node) if anywhere and mode.handlers else None
    _waiting[work] = get_ident()
    tensor = wrap(value, node)
    tensor._storage = _NO_STORAGE
    return tensor


def _append(value: Deferred, link: Link, node: Node | None, folds: bool = False) -> Tensor | None:
    """`_defer` at the end of a chain; or None, if another thread has just taken that place."""
    result = _defer(value, link.op, link, node, folds)
    if _waiting.pop(link.inputs[0], None) is None:
        _waiting.pop(value.work, None)
        return None
    return result


def stand_in_for(shape: tuple[int, ...], model: Any) -> Deferred:
    """For an array with the dtype and the device of `model`."""
    value = _new(_DeferredOnGpu if isinstance(model, DeviceArray) else Deferred)
    value.shape, value.dtype, value.node = shape, model.dtype, None
    return value


def _is_watched() -> bool:
    """Whether a transform, a recording or an observer needs to see each op run, or a journal may undo writes."""
    if handlers := mode.handlers:
        return len(handlers) > 1 or not isinstance(handlers[0], Timer) or mode.journal is not None
    return mode.journal is not None


def _steady_arrays(tensors: Sequence[Any], model: Any, most_copied: int = -1) -> list | None:
    """Their arrays, unless one is traced, not on the device of `model`, or open to unseen writes and large."""
    arrays, is_on_gpu = [], isinstance(model, DeviceArray)
    may_be_lent, known = pytorch.writable_numpy, writes.by_owner.get
    for x in tensors:
        if x is not None:
            if x._storage is not None and not x._storage.plain:
                refresh(x)
                is_external = x._storage is not None and x._storage.external
                if x._trace is not None or (is_external and x._array.size > most_copied):
                    return None
                x = snapshot(x) if is_external else x
            if (type(x := x._array) in ON_HOST) is is_on_gpu:
                return None
            # Whether outside code has been given its memory.
            if may_be_lent and (memory := known(id(x if x.base is None else owner(x)))) and memory.exposed:
                if x.size > most_copied:
                    return None
                x = x.copy()
        arrays.append(x)
    return arrays


def _parents(inputs: Sequence[Any]) -> Any:
    """The inputs' nodes, or None if none has one."""
    parents = [x if x is None else x._node for x in inputs]
    return parents if any(parents) else None


class NoStorage:
    """The storage of a tensor that holds a `Deferred`. It is not plain, so all ops on them reach `dispatch`."""

    __slots__ = ()
    deferred, plain, external, aliases = True, False, False, None
    # Whether a write in place may simply give the tensor another value.
    is_replaceable = True

    @staticmethod
    def settle(tensor: Tensor) -> None:
        """Give a tensor its array."""
        if isinstance(value := tensor._array, Deferred):
            array = value.work.compute()
            if tensor._array is value:  # or else another thread has done so
                tensor._array, tensor._storage = array, None

    @staticmethod
    def extend(x: Tensor, op: Any, inputs: Sequence[Any], params: dict) -> Tensor | None:
        """The deferred result of an op whose `inputs` include x, if it can join the chain that gives x."""
        if (stage := STAGES.get(op)) is None or not isinstance(given := x._array, Deferred) or _is_watched():
            return None
        earlier = given.work
        operands = inputs[::-1] if stage == SUM and x is not inputs[0] else inputs
        if operands[0] is not x or earlier not in _waiting or (link := earlier.link) is None:
            return None
        if not follows(op, link.op, given, operands[1]._array if stage == SUM else None):
            return None
        arrays = () if stage == ACTIVATION else _steady_arrays(operands[1:], given)
        if arrays is None or x._array is not given:  # x may be its own other operand
            return None
        value, node, folds = stand_in_for(given.shape, given), None, False
        if mode.grad and (parents := _parents(inputs)):
            node = op.record([y if y is None else y._array for y in inputs], parents, params, value)
            folds = op in FOLDABLE and parents[0] is given.node
            if not folds and any(saved is given for saved in node.saved):
                return None
            if op.saves:
                value.node, node.saved = node, None
        return _append(value, _link((op, params, [earlier, *arrays])), node, folds)


_NO_STORAGE: Any = NoStorage()


def _begin(shape: tuple[int, ...], inputs: Sequence[Any]) -> list | None:
    """The arrays of an op whose result has this shape, if it is to start a chain.

    Of this thread's other chains only the latest goes on waiting, since that may be the other side of a sum. Work whose
    result was dropped is done too, so that a loop which times an op does time it.
    """
    x, size = inputs[0]._array, math.prod(shape)
    if not tuning.FUSED_ELEMENTS <= size <= tuning.MOST_FUSED_ELEMENTS or x.dtype not in LAYER_FLOATS:
        return None
    if x.device == "meta" or _is_watched() or (arrays := _steady_arrays(inputs, x, size // 4)) is None:
        return None
    if _waiting:
        this_thread, kept = get_ident(), 0
        for work, thread in reversed(_waiting.copy().items()):
            if work.stand_in() is None or (thread == this_thread and (kept := kept + 1) > 1):
                work.compute()
    return arrays


def deferred(op: Primitive, shape: tuple[int, ...], *inputs: Any, **params: Any) -> Tensor:
    """`op(*inputs, **params)`, which has this shape. The inputs are checked tensors, or None."""
    if op is batch_norm_eval and (result := _NO_STORAGE.extend(inputs[0], op, inputs, params)) is not None:
        return result
    if (arrays := _begin(shape, inputs)) is None:
        return op(*inputs, **params)
    value = stand_in_for(shape, arrays[0])
    node = op.record(arrays, parents, params, value) if mode.grad and (parents := _parents(inputs)) else None
    return _defer(value, op, _link((op, params, arrays)), node)


Primitive.deferred = deferred


def measured(op: Primitive, x: Tensor, weight: Any, bias: Any, **params: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm` or `group_norm`. The moments are found at once, and only their application is deferred."""
    inputs, shape, eps = (x, weight, bias), x._array.shape, params["eps"]
    if (arrays := _begin(shape, inputs)) is None:
        return op(*inputs, **params)
    mean, variance, offset = residuals = _moments(*arrays, groups=params.get("groups"), eps=eps)
    value, nodes = stand_in_for(shape, arrays[0]), [None] * 3
    if mode.grad and (parents := _parents(inputs)):
        nodes = op.record(arrays, parents, params, (value, mean, variance), residuals)
    value.node = nodes[0]
    y = _defer(value, op, Link(batch_norm_eval, {"eps": eps}, [*arrays[:2], offset, mean, variance]), nodes[0])
    return y, wrap(mean, nodes[1]), wrap(variance, nodes[2])


def pooled(x: Tensor, windows: Windows) -> Tensor:
    """The values of `max_pool`, which wait if x is the deferred ReLU of a convolution."""
    given = x._array
    link = given.work.link if isinstance(given, Deferred) and given.work in _waiting else None
    follows_conv = link and link.op is RELU and (earlier := link.inputs[0].link) and earlier.op is conv
    # After a write under no_grad, x has another's node.
    if follows_conv and x._node is given.node and not _is_watched():
        value, params, node = stand_in_for((*given.shape[:2], *windows.output_shape), given), {"windows": windows}, None
        if mode.grad and x._node is not None:
            node = max_pool.record([given], [x._node], params, (value, None))[0]
            value.node = node.parents[0]
            value.node.saved = None
        if (result := _append(value, Link(max_pool, params, [given.work]), node)) is not None:
            return result
    return max_pool(x, windows=windows)[0]
