"""Writing a call's record: hear which primitives it runs, and turn what their short routes did into a script."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from autodiff import dtypes, marks
from autodiff.core import Node, Op, Primitive, Storage, Tensor, tick, without
from autodiff.core.storage import link
from autodiff.kernels import tuning
from autodiff.kernels.arrays import ON_HOST
from autodiff.kernels.cpu.runtime.scripts import Register, Script
from autodiff.kernels.quiet import quiet
from autodiff.ops.effects import Replaying, Timer
from autodiff.ops.routes.elementwise import Computation, computation_of

_UNCHANGING = (int, float, complex, str, type(None), type(...), np.dtype, dtypes.StandIn, np.generic)
_UNSHARED = {"_storage": None, "_recipe": None, "_base": None, "_version": 0, "_trace": None}


class _Unfit(Exception):
    """A call does something that a script cannot repeat."""


class _Call(NamedTuple):
    """A primitive's call, and whether its first input had a storage before it."""

    op: Any
    inputs: Sequence[Any]
    params: dict
    result: Any
    had_storage: bool


class _Listener(Replaying, Timer):
    """Lists the primitives that run, unless anything else happens. Each takes its short route, as it would unheard."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.calls: list[_Call] = []
        self.is_fit = True
        # Each tensor that was given or made, with the array and the node that it had then.
        self.states = [(x, x._array, x._node) for x in tensors]

    def apply(self, op: Op, inputs: Sequence[Any], params: dict, proceed: Callable[..., Any]) -> Any:
        if not (isinstance(op, Primitive) and op.built_in and type(op).apply is Primitive.apply):
            self.is_fit = False
            return proceed(op, inputs, params)
        had_storage = op.view and inputs[0]._storage is not None
        with without([self]):
            # The short route of an elementwise op takes no options.
            result = op.apply(inputs, params) if op.elementwise and params else op.call(*inputs, **params)
        if self.is_fit:
            self.calls.append(_Call(op, inputs, params, result, had_storage))
            self.states += [(y, y._array, y._node) for y in _leaves(result) if y is not None]
        return result

    def compute(self, op: Op, arrays: Sequence[Any], params: dict, proceed: Callable[..., Any]) -> Any:
        self.is_fit = False
        return proceed(op, arrays, params)

    def _give_up(self, *heard: Any, **more: Any) -> Any:
        self.is_fit = False

    asked = on_deferred = on_values = on_gradient = on_reorder = _give_up


def _leaves(value: Any) -> Iterator[Any]:
    """The things in plain tuples and lists, into which a key looks."""
    if type(value) in (tuple, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _never_changes(value: Any) -> bool:
    if type(value) is slice:
        value = value.start, value.stop, value.step
    return all(map(_never_changes, value)) if isinstance(value, tuple) else isinstance(value, _UNCHANGING)


def _suits_a_key(value: Any) -> bool:
    """NumPy's smaller scalars count by identity, but most are made for one call, and would fill the table."""
    return type(value) in (np.int64, np.float64) if isinstance(value, np.generic) else _never_changes(value)


def _is_ordinary(x: Tensor) -> bool:
    """Whether a tensor is on the CPU, and has no method of a user's."""
    return type(x._array) in ON_HOST and marks.is_library(marks.namespace_of(type(x)))


class _Held(NamedTuple):
    """Where a script holds a tensor and its parts. For a constant, these are the objects themselves."""

    tensor: Any
    array: Any
    node: Any


class _Writer:
    """Writes the script for a list of calls. It is given each tensor, its array and its node."""

    def __init__(self, tensors: Sequence[Tensor], arrays: set[int]) -> None:
        self.script = script = Script(3 * len(tensors))
        self.held = {id(x): _Held(*script.given[3 * i : 3 * i + 3]) for i, x in enumerate(tensors)}
        # The ids of the arrays whose values differ from call to call.
        self.arrays = arrays

    def find(self, x: Tensor | None) -> _Held:
        """An op's input: one that the script holds, None, or a number that the call has made into a tensor."""
        if x is None:
            return _Held(None, None, None)
        if not isinstance(x, Tensor):
            raise _Unfit
        if id(x) in self.held:
            return self.held[id(x)]
        if x._array.ndim or x._node or x._storage or id(x._array) in self.arrays or not _is_ordinary(x):
            raise _Unfit
        return _Held(x, x._array, None)

    def add(self, call: _Call) -> None:
        """Add the steps of a call."""
        script, op, inputs = self.script, call.op, [self.find(x) for x in call.inputs]
        if not all(map(_never_changes, call.params.values())):
            raise _Unfit
        if op.view and call.result._base is not None:
            self._add_view(call, inputs[0])
            return
        y, arrays = call.result[0] if op.has_one_output else call.result, [x.array for x in inputs]
        if op.elementwise:
            values = [x._array for x in call.inputs]
            how = computation_of(op, values, y._array, y._node, bool(call.params))
            arrays = self._with_scalars(arrays, values, y.ndim) if how.takes_scalars else arrays
        else:
            how = Computation(op.forward, None if type(y) is tuple else y._node and y._node.pull)
        value = script.call(Context.run, script.call(quiet), how.forward, *arrays, **call.params)
        if type(y) is tuple:
            nodes = script.tuple(*[x.node for x in inputs]) if any(z is not None and z._node for z in y) else ()
            self._add_outputs(y, script.call(op.results, script.tuple(*arrays), nodes, call.params, value))
            return
        out, savable = value, [*arrays, value, None]
        if op.has_one_output:
            out, residuals = (script.call(operator.getitem, value, key) for key in (0, slice(1, None)))
            savable = [*arrays, script.tuple(out), residuals]
        script.expect_like(out, y._array)
        self._add_tensor(y, out, self._add_node(y._node, inputs, savable, how.pull))

    def _with_scalars(self, arrays: list, values: list, rank: int) -> list:
        """The operands of an elementwise op. Beside arrays, NumPy takes a constant faster if that is an array too."""
        for i, (array, value) in enumerate(zip(arrays, values, strict=True)):
            if type(array) is not Register:
                arrays[i] = np.array(value) if rank else value[()]
            elif type(value) is np.ndarray and not value.ndim:
                arrays[i] = self.script.call(operator.getitem, array, ())
        return arrays

    def _add_node(self, model: Node | None, inputs: list[_Held], savable: list, pull: Callable | None) -> Any:
        """Make a node like `model`, which picks what to save from (*inputs, output, residuals)."""
        if model is None:
            return None
        script, op = self.script, model.op
        return script.new(
            Node,
            number=script.call(next, tick.__self__),  # type: ignore[attr-defined]
            parents=script.tuple(*[x.node for x in inputs]),
            saved=script.tuple(*op.keeper(model.parents)((*savable, None))) if op.saves else (),
            pull=pull,
            **{name: getattr(model, name) for name in ("op", "params", "shape", "dtype", "hooks")},
        )

    def _add_tensor(self, y: Tensor, array: Register, node: Any, **sharing: Any) -> Register:
        """Make the tensor that stands for y."""
        tensor = self.script.new(Tensor, _array=array, _node=node, **_UNSHARED | sharing)
        self.held[id(y)] = _Held(tensor, array, node)
        return tensor

    def _add_outputs(self, outputs: tuple, made: Register) -> None:
        script = self.script
        for i, y in enumerate(outputs):
            if y is not None:
                tensor = script.call(operator.getitem, made, i)
                array = script.expect_like(script.slot(tensor, Tensor, "_array"), y._array)
                self.held[id(y)] = _Held(tensor, array, script.slot(tensor, Tensor, "_node"))

    def _add_view(self, call: _Call, source: _Held) -> None:
        """Make a view, and do what `link` does."""
        script, x, y = self.script, call.inputs[0], call.result
        if type(source.array) is not Register:
            raise _Unfit
        out = script.view(source.array, y._array, of=x._array)
        node = self._add_node(y._node, [source], [source.array, out, None], y._node and y._node.pull)
        step = y._recipe[1:]
        if y._storage.aliases is not None:
            script.call(link, self._add_tensor(y, out, node), source.tensor, *step)
            return
        storage = script.slot(source.tensor, Tensor, "_storage")
        if not call.had_storage:
            fresh = script.new(Storage, array=source.array, plain=True, external=False, aliases=None)
            storage = script.either(storage, fresh)  # another thread may have come first
            script.call(setattr, source.tensor, "_storage", storage)
        base = script.either(script.slot(source.tensor, Tensor, "_base"), source.tensor)
        recipe = script.tuple(script.slot(source.tensor, Tensor, "_recipe"), *step)
        version = script.slot(base, Tensor, "_version")
        self._add_tensor(y, out, node, _storage=storage, _recipe=recipe, _base=base, _version=version)

    def result(self, value: Any) -> Any:
        """The register of what the call returned: a tensor that it has made, or a tuple of such."""
        if isinstance(value, tuple):
            members = self.script.tuple(*map(self.result, value))
            return members if type(value) is tuple else self.script.call(tuple.__new__, type(value), members)
        if id(value) not in self.held:
            raise _Unfit
        return self.held[id(value)].tensor


def _is_unchanged(x: Tensor, array: Any, node: Node | None) -> bool:
    return x._array is array and x._node is node and (x._storage is None or x._storage.plain)


def _is_as_made(y: Tensor) -> bool:
    """Whether an op's result is one that a script can make, and the call has added nothing to it."""
    # A script holds all its values to the end, and saves too little time on large ones to be worth that.
    is_small = y._base is not None or y._array.size <= tuning.RECORDED_ELEMENTS
    return is_small and type(y) is Tensor and _is_ordinary(y) and not (vars(y) or (y._node and y._node.hooks))


def _script_of(listener: _Listener, tensors: Sequence[Tensor], result: Any, may_view: bool) -> Any:
    calls, states = listener.calls, listener.states
    if not (listener.is_fit and calls and (may_view or not any(call.op.view for call in calls))):
        raise _Unfit
    if not all(starmap(_is_unchanged, states)) or not all(_is_as_made(y) for y, _, _ in states[len(tensors) :]):
        raise _Unfit
    writer = _Writer(tensors, {id(array) for _, array, _ in states})
    for call in calls:
        writer.add(call)
    return writer.script.finish(writer.result(result))


def listen(function: Callable, args: tuple, kwargs: dict, tensors: Sequence[Tensor]) -> tuple[Any, Any, list]:
    """A call's result, its script, and the objects that its key names by identity.

    The script is None if the call can have none. If its arguments show that, it is not made, and the result is `...`.
    """
    named = [x for x in _leaves([args, *kwargs.items()]) if not isinstance(x, Tensor)]
    if not all(map(_suits_a_key, named)) or not all(map(_is_ordinary, tensors)):
        return ..., None, []
    named += [(type(x), x._array.dtype) for x in tensors]
    # While a storage is out of order, which views it allows depends on their recipes, and those are not in the key.
    may_view = all(x._storage is None or x._storage.aliases is None for x in tensors)
    with _Listener(tensors) as listener:
        result = function(*args, **kwargs)
    try:
        return result, _script_of(listener, tensors, result, may_view), named
    except _Unfit:
        return result, None, []
