"""PyTorch's way to declare an op, as a class, on top of `ad.primitive`."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from autodiff import devices, dtypes, kernels
from autodiff.conventions import pytorch
from autodiff.core.backward import feeds_on_transform
from autodiff.core.gradients import broadcast_axes, conjugated
from autodiff.core.handlers import Handler
from autodiff.core.modes import anywhere, mode, using
from autodiff.core.op import lift
from autodiff.core.storage import refresh, storage_of
from autodiff.core.tape import Node, Op, tick
from autodiff.core.tensor import Tensor, as_operand, own_attributes, placeholder, wrap
from autodiff.kernels import owner
from autodiff.ops.effects import Inlining, forbid_replay, recorder
from autodiff.ops.index.writes import record_rewritten
from autodiff.ops.memory import last_write
from autodiff.ops.overriding import overrides
from autodiff.ops.shape.view_primitives import zeros_for
from autodiff.ops.tensors.numpy_tensor import NumpyTensor
from autodiff.sparse.tensor import SparseTensor, stored
from autodiff.transforms.boundary import is_differentiable
from autodiff.transforms.custom import UserOp, hidden_input_error, read_only, shown_as_tracked, taken
from autodiff.transforms.forward import has_tangent
from autodiff.trees import leaves, map_leaves

# What a context may hold without hiding a value that depends on the inputs.
_SETTINGS = int | str | slice | np.dtype | dtypes.StandIn | devices.device | None
_NO_CHANGE = contextlib.nullcontext()


class FunctionCtx:
    """What `forward` leaves for `backward`: saved tensors, and any attributes."""

    saved_tensors: tuple = ()
    needs_input_grad: tuple[bool, ...] = ()
    _constant: tuple = ()
    _dirty: tuple = ()
    _materialize = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors as `saved_tensors`. Only inputs and outputs among them allow higher orders."""
        self.saved_tensors = tensors

    @property
    def saved_variables(self) -> tuple:
        """An older name of `saved_tensors`."""
        return self.saved_tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Does nothing: forward mode follows from `backward`, so a static `jvp` is never called."""

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Name the inputs that `forward` writes and returns. Only under the alias; natively it raises."""
        if not pytorch.functions_write_inputs:
            raise RuntimeError("mark_dirty: forward cannot write its inputs; return a new tensor, and use that result")
        forbid_replay("it calls mark_dirty")
        self._dirty += tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """Make these outputs take no gradient."""
        self._constant += outputs

    def set_materialize_grads(self, value: bool) -> None:
        """Whether an output that no gradient reached gives `backward` zeros (the default) or None."""
        self._materialize = value


@dataclass(frozen=True)
class _Place:
    """Stands in a context for the tensor at this position among the inputs and then the outputs."""

    position: int


def _is_array(output: Any) -> bool:
    return isinstance(output, (Tensor, float, np.ndarray, np.generic, complex))


def _is_state(x: Tensor) -> bool:
    """Whether an input is a constant that needs no stand-in, so that a Function may update it as running statistics."""
    is_widened = dtypes.precision.double and x.dtype != dtypes.widened(x.dtype)
    return not (x.requires_grad or is_widened or type(x) is NumpyTensor or (x._storage and x._storage.external))


def _was_written(x: Tensor, before: Any, start: int) -> bool:
    """Whether a tensor that held the array `before` at the time `start` has been written, or has taken new memory."""
    was_viewed_scalar = isinstance(before, np.generic) and x._storage is not None
    return last_write(x._array) > start or not (x._array is before or was_viewed_scalar)


class _HiddenInputs(Handler):
    """Catches the `forward` of the function `name` reading a transform's argument from outside its `inputs`."""

    def __init__(self, name: str, inputs: Sequence[Tensor]) -> None:
        self.name, self.start, self.allowed = name, tick(), {None, *(x._node for x in inputs)}

    def apply(self, op: Op, inputs: Sequence[Any], params: dict, proceed: Callable[..., Any]) -> Any:
        for node in [x._node for x in inputs if isinstance(x, Tensor)]:
            if node not in self.allowed and node is not None and node.number < self.start:
                if feeds_on_transform([node]):
                    raise hidden_input_error(self.name)
                self.allowed.add(node)
        return proceed(op, inputs, params)


class _Call:
    """One `apply`. Under vmap it runs once for each sample, so its op also returns the number of the run."""

    def __init__(self, function: Any, args: tuple) -> None:
        # Loops, and few of them: in a small call, each comprehension costs as much as an op.
        self.function, self.args, needs, is_double = function, [*args], [False] * len(args), dtypes.precision.double
        # For each tensor: its place among the arguments, its node, its user's attributes, and a reference to it.
        self.places: list[int] = []
        self.nodes: list[Node | None] = []
        self.attributes: list[dict] = []
        self.originals: list[weakref.ref | None] = []
        # The position, by id, of each input that both methods use as it is, and may write.
        self.state: dict[int, int] = {}
        is_traced = False
        for place, x in enumerate(args):
            # A sparse tensor without a gradient is passed on as any other object is. With one, the op refuses it.
            if isinstance(x, Tensor) and (type(x) is not SparseTensor or x.requires_grad or has_tangent(x._stored)):
                self.args[place], needs[place] = None, x.requires_grad or has_tangent(x)
                if not needs[place] and _is_state(x):
                    self.state[id(x)] = len(self.places)
                self.places.append(place)
                self.nodes.append(None if is_double else x._node)
                self.attributes.append(own_attributes(x) if vars(x) else {})
                is_traced = is_traced or x._trace is not None
        self.needs, self.given, self.state = tuple(needs), leaves(self.args), {} if is_traced else self.state
        for place in self.places:
            # Inside a transform, `forward` gets other values than the caller's tensors hold, or other methods.
            x = args[place]
            is_itself = id(x) in self.state or not (is_double or x._trace or type(x) is NumpyTensor)
            self.originals.append(weakref.ref(x) if is_itself else None)
        # Until the tape takes them: the context's attributes from each run, and the other tensors that these saved.
        self.runs: list[dict] = []
        self.others: list[Tensor] = []
        # The positions, among the inputs and then the outputs, of what the contexts hold.
        self.wanted: set[int] = set()
        # Whether a `backward` may come, and need a context.
        self.is_kept = bool(mode.handlers or (mode.grad and any(needs)))

    def _input(self, position: int, array: np.ndarray) -> Tensor:
        if (original := self.originals[position]) is not None:
            return original()  # type: ignore[return-value]
        return self._stand_in(position, wrap(read_only(array)))

    def _stand_in(self, position: int, copy: Tensor) -> Tensor:
        """A copy of an input, made to look like it: tracked alike, and with the attributes that the user gave it."""
        copy = shown_as_tracked(copy, self.nodes[position]) if self.needs[self.places[position]] else copy
        if self.attributes[position]:
            forbid_replay(f"{self.function.__name__} may read attributes of its input")
        vars(copy).update(self.attributes[position])
        return copy

    def _replaced(self, attributes: dict, changes: dict[int, Any]) -> dict:
        """A context's attributes, with leaves changed by id. Arguments, and containers without any, stay shared."""
        result = {**attributes}
        for name, value in attributes.items():
            if not (changes.keys().isdisjoint(map(id, leaves(value))) or id(value) in map(id, self.args)):
                result[name] = map_leaves(lambda x: changes.get(id(x), x), value)
        return result

    def _run(self, ctx: FunctionCtx, inputs: list[Tensor]) -> Any:
        args, guarded = [*self.args], mode.read_only
        for position, x in enumerate(inputs):
            args[self.places[position]] = x
            if pytorch.functions_write_inputs and self.originals[position]:  # a write to a stand-in would be lost
                storage_of(x)
            elif id(x) not in self.state:
                guarded += (x,)
        before = mode.grad, mode.read_only
        try:
            mode.grad, mode.read_only = False, guarded
            if not (before[0] and mode.differentiating):
                return self._run_methods(ctx, args)
            with _HiddenInputs(self.function.__name__, inputs):
                return self._run_methods(ctx, args)
        finally:
            mode.grad, mode.read_only = before

    def _run_methods(self, ctx: FunctionCtx, args: list) -> Any:
        if not hasattr(self.function, "setup_context"):
            return self.function.forward(ctx, *args)
        result = self.function.forward(*args)
        self.function.setup_context(ctx, tuple(args), result)
        return result

    def forward(self, *arrays: np.ndarray) -> list:
        """Run the user's method. Gives each output, or None for one that is no value."""
        ctx, inputs = FunctionCtx(), [*map(self._input, range(len(arrays)), arrays)]
        ctx.needs_input_grad = self.needs
        start, before = tick(), self.state and [x._array for x in inputs]
        result = self._run(ctx, inputs)
        # State that `forward` has written may depend on the other inputs.
        self.unwritten = before and {
            key for key, i in self.state.items() if not _was_written(inputs[i], before[i], start)
        }
        self.single, attributes = not isinstance(result, tuple), vars(ctx)
        outputs = [result] if self.single else [*result]
        del ctx.needs_input_grad
        self._sort_outputs(outputs, {*map(id, attributes.pop("_constant", ()))})
        self.rewritten: dict[int, weakref.ref] = {}
        if dirty := {*map(id, attributes.pop("_dirty", ()))}:
            if not dirty <= {*map(id, inputs)} & {*map(id, outputs)}:
                raise RuntimeError(f"mark_dirty: {self.function.__name__}.forward must take and return what it marks")
            self.rewritten = {i: weakref.ref(y) for i, y in enumerate(outputs) if id(y) in dirty}
            self.state = {key: position for key, position in self.state.items() if key not in dirty}
        if self.is_kept:
            self._keep(attributes, inputs, outputs, dirty)
        for i in self.plain_outputs:
            outputs[i] = None
        return outputs

    def _sort_outputs(self, outputs: list, constant: set[int]) -> None:
        """Note, by position, which outputs are no values, which take no gradient, and which are of a user's class."""
        self.plain_outputs: dict[int, Any] = {}
        self.classes: dict[int, tuple[type, dict]] = {}
        self.constant = constant and {i for i, y in enumerate(outputs) if id(y) in constant}
        for i, y in enumerate(outputs):
            if isinstance(y, Tensor):
                refresh(y)
                if y._trace is not None:
                    raise hidden_input_error(self.function.__name__)
                if overrides(type(y)):
                    self.classes[i] = type(y), own_attributes(y)
            elif pytorch.lenient_functions or not _is_array(y):
                self.plain_outputs[i] = y
                if (not pytorch.lenient_functions or any(self.needs)) and any(isinstance(x, Tensor) for x in leaves(y)):
                    raise TypeError(f"{self.function.__name__}.forward must return several tensors as a flat tuple")

    def _keep(self, attributes: dict, inputs: list[Tensor], outputs: list, dirty: set[int]) -> None:
        """Add a context to `runs`, with a `_Place` for each input and output that it holds."""
        held, places, may_hold_any = {id(x): x for x in leaves(attributes)}, {}, False
        for position, x in enumerate([*inputs, *outputs]):
            # What the context holds of a rewritten input is the output, with the new values and their history.
            is_own = id(x) not in self.state and (id(x) not in dirty or position >= len(inputs))
            if is_own and isinstance(x, Tensor) and held.pop(id(x), None) is not None:
                places[id(x)] = _Place(position)
                self.wanted.add(position)
        self.runs.append(run := self._replaced(attributes, places) if places else attributes)
        if held:
            self.others += [stored(x) for x in run.get("saved_tensors", ()) if isinstance(x, Tensor)]
        for key, x in held.items():
            if key in self.state:
                self.others.append(x)
            may_hold_any = may_hold_any or not (_is_array(x) or isinstance(x, _SETTINGS) or key in map(id, self.given))
        if may_hold_any:  # an object, such as a closure
            self.others += inputs
        for x in self.others:
            storage_of(x)  # so that a later write is in place, where the tape sees it

    def saved(self, items: tuple) -> tuple:
        """For the tape, from (*inputs, outputs, None, None): what the context holds, and the shapes of the rest."""
        *inputs, outputs, _, _ = items
        values = [*inputs, *(outputs or ())[:-1]]
        for i, x in () if recorder() else enumerate(values):
            if i not in self.wanted and type(x) is np.ndarray:
                values[i] = placeholder(x.shape, x.dtype)
        outputs = outputs and (*values[len(inputs) :], outputs[-1])
        # In a namespace, which walks over a node's saved values leave alone.
        return *values[: len(inputs)], outputs, (SimpleNamespace(call=self, runs=self.runs), *self.others)

    def _kept(self, attributes: dict) -> list:
        """What a context holds beside inputs, outputs and arguments."""
        given = {*map(id, self.given), *self.unwritten}
        return [x for x in leaves(attributes) if type(x) is not _Place and id(x) not in given]

    def _is_opaque(self, runs: list[dict]) -> bool:
        """Whether the context holds values that depend on the inputs, with no history to say how."""
        kept = self._kept(runs[0])
        plain = all(isinstance(x, _SETTINGS | Tensor) for x in kept)
        if not plain or any(map(is_differentiable, kept)):
            return True
        return len(runs) > 1 and (any(isinstance(x, Tensor) for x in kept) or runs[1:] != runs[:-1])

    def _shown(self, position: int, value: Tensor) -> Tensor:
        """An input or an output as `backward` sees it: a parameter itself, or else a copy that is tracked alike."""
        if position >= len(self.places):
            is_tracked = is_differentiable(value) and position - len(self.places) not in self.constant
            return shown_as_tracked(value.clone(), None) if is_tracked else value.clone()
        original: Any = (reference := self.originals[position]) and reference()
        is_current = original is not None and value._trace is None and owner(original._array) is owner(value._array)
        if is_current and original.is_leaf and original.requires_grad and not recorder():
            return original
        return self._stand_in(position, value.clone())

    def _copies_of_state(self, kept: dict) -> dict[int, Tensor]:
        """By id, stand-ins for the state that a context holds, while `compile` rehearses a rule without its effects."""
        if not ((recording := recorder()) and recording.has_returned):
            return {}
        return {id(x): self._stand_in(self.state[id(x)], x.clone()) for x in leaves(kept) if id(x) in self.state}

    def backward(self, g: tuple, inputs: list, out: tuple, runs: list[dict], is_last_order: bool = False) -> list:
        run = 0
        if (len(runs) > 1 or not is_last_order) and self._is_opaque(runs):
            g = tuple(x if x is None else x.detach() for x in g)
            run = out[-1].item() if len(runs) > 1 else 0
        ctx, known, copies = FunctionCtx(), [*inputs, *out], self._copies_of_state(runs[run])
        changes, seeds = {**copies}, [*g[:-1]]
        for x in leaves(runs[run]) if self.wanted else ():
            if type(x) is _Place and id(x) not in changes:
                changes[id(x)] = self._shown(x.position, known[x.position])
        vars(ctx).update(self._replaced(runs[run], changes) if changes else runs[run], needs_input_grad=self.needs)
        for i, x in enumerate(seeds):
            if x is not None:
                seeds[i] = conjugated(x)
            elif ctx._materialize and out[i] is not None:
                seeds[i] = zeros_for(out[i]).clone()
        with using(read_only=(*mode.read_only, *copies.values())) if copies else _NO_CHANGE:
            found = self.function.backward(ctx, *seeds)
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) != len(self.args) and (
            len(found) < len(self.args) or any(x is not None for x in found[len(self.args) :])
        ):
            raise ValueError(
                f"{self.function.__name__}.backward gave {len(found)} gradients for {len(self.args)} inputs"
            )
        gradients = [None if found[i] is None else conjugated(as_operand(found[i])) for i in self.places]
        return list(map(_summed_to, gradients, inputs)) if pytorch.lenient_functions else gradients


def _summed_to(gradient: Tensor | None, x: Tensor) -> Tensor | None:
    """A gradient in the shape of its input, if that broadcasts to it."""
    if (
        gradient is None
        or gradient._array.shape == x._array.shape
        or broadcast_axes(x._array.shape, gradient._array.shape) is None
    ):
        return gradient
    return gradient.sum_to_size(x.shape)


def _rule(g: tuple, inputs: list, out: tuple, _context: tuple) -> list:
    return _context[0].call.backward(g, inputs, out, _context[0].runs)


# What the ops of all calls have in common. Declaring each afresh would take longer than a small call.
_DECLARED = {**vars(UserOp(lambda *inputs: None, {}, joint=_rule))}
del _DECLARED["forward"]


class _CallOp(UserOp):
    """The op of one call. Its node owns the context, which goes when backward frees that node's values."""

    made_of_ops = copies_saved = True

    def __init__(self, call: _Call) -> None:
        vars(self).update(_DECLARED, name=call.function.__name__.strip("_"), function=call.forward)
        self.invocation = call

    def forward(self, *arrays: np.ndarray) -> tuple:
        call = self.invocation
        return *taken(call.forward(*arrays)), np.int64(len(call.runs) - 1)

    def keeper(self, parents: Sequence) -> Callable:
        return self.invocation.saved

    def _pull_arrays(self, g: Any, saved: Sequence, params: dict, parents: tuple) -> list:
        if mode.handlers:
            return super()._pull_arrays(g, saved, params, parents)
        # `backward` sees only copies of the saved values, so those need no guard.
        seeds, (*inputs, out) = tuple([x if x is None else wrap(kernels.copy(x)) for x in g]), map(lift, saved)
        found = self.invocation.backward(seeds, inputs, out, params["_context"][0].runs, is_last_order=True)
        found = self._checked(found, saved, parents)
        del seeds
        return taken(found)


class Function:
    """Subclass it with static `forward(ctx, *args)` and `backward(ctx, *gradients)`, and call `apply(*args)`.

    With a static `setup_context(ctx, inputs, output)`, `forward` takes no `ctx`.
    """

    forward: Callable[..., Any]

    def _backward(cls: Any, ctx: Any, *gradients: Any) -> Any:
        """A gradient, or None, for each argument of `forward`. A subclass defines this or, by another name, `vjp`."""
        if not hasattr(cls, "vjp"):
            raise NotImplementedError(f"{cls.__name__} defines no backward method")
        return cls.vjp(ctx, *gradients)

    backward: Any = classmethod(_backward)  # untyped, or checkers would refuse a subclass's static method

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, and record it as one op. Keywords need a `setup_context`, which gets them by position."""
        if hasattr(cls, "setup_context"):
            bound = inspect.signature(cls.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, {name: kwargs[name] for name in kwargs.keys() & bound.kwargs.keys()}
        elif kwargs and pytorch.lenient_functions:
            bound = inspect.signature(cls.forward).bind(None, *args, **kwargs)
            if bound.kwargs:
                bound.apply_defaults()
            args, kwargs = bound.args[1:], bound.kwargs
        if kwargs:
            raise TypeError(f"{cls.__name__}.apply takes {', '.join(kwargs)} by position only")
        if anywhere and any(isinstance(handler, Inlining) for handler in mode.intercepting):
            (ctx := FunctionCtx()).needs_input_grad = (False,) * len(args)
            return _Call(cls, args)._run_methods(ctx, [*args])
        call = _Call(cls, args)
        op, tensors = _CallOp(call), map(args.__getitem__, call.places)
        *outputs, _ = op.call(*tensors) if call.places else map(lift, op.forward())
        call.runs, call.others = [], []
        for position in call.constant:
            outputs[position] = None if outputs[position] is None else outputs[position].detach()
        for position, plain in call.plain_outputs.items():
            outputs[position] = plain
        for position, reference in call.rewritten.items():
            given: Any = reference()
            if given is None or not any(given is x for x in args):
                raise RuntimeError(f"mark_dirty: inside a transform, {cls.__name__}.forward cannot write its inputs")
            record_rewritten(given, outputs[position]._node, cls.__name__)
            outputs[position] = given
        for position, (kind, attributes) in call.classes.items():  # as `forward` made these outputs
            outputs[position] = outputs[position].as_subclass(kind)
            vars(outputs[position]).update(attributes)
        return outputs[0] if call.single else tuple(outputs)


class InplaceFunction(Function):
    """An older base class, which adds only an attribute."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


def once_differentiable(backward: Callable) -> Callable:
    """Mark a `backward` as opaque code, so that higher orders raise."""

    @functools.wraps(backward)
    def opaque(ctx: FunctionCtx, *gradients: Any) -> Any:
        with using(grad=False):
            return backward(ctx, *(g if g is None else g.detach() for g in gradients))

    return opaque
