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

from autodiff import devices, dtypes
from autodiff.conventions import pytorch
from autodiff.core.backward import feeds_on_transform
from autodiff.core.gradients import broadcast_axes, conjugated
from autodiff.core.handlers import Handler
from autodiff.core.modes import mode, using
from autodiff.core.storage import storage_of
from autodiff.core.tape import Op, tick
from autodiff.core.tensor import Tensor, as_operand, own_attributes, placeholder, snapshot, wrap
from autodiff.kernels import owner
from autodiff.ops.effects import forbid_replay, recorder
from autodiff.ops.index.writes import record_rewritten
from autodiff.ops.memory import last_write
from autodiff.ops.overriding import overrides
from autodiff.ops.shape.view_primitives import zeros_for
from autodiff.ops.tensors.numpy_tensor import NumpyTensor
from autodiff.transforms.boundary import is_differentiable
from autodiff.transforms.custom import UserOp, hidden_input_error, shown_as_tracked
from autodiff.transforms.forward import has_tangent
from autodiff.trees import leaves, map_leaves

# What a context may hold without hiding a value that depends on the inputs.
_SETTINGS = int | str | slice | np.dtype | dtypes.StandIn | devices.device | None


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
    return isinstance(output, Tensor | np.ndarray | np.generic | float | complex)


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
        self.function, self.places = function, [i for i, x in enumerate(args) if isinstance(x, Tensor)]
        self.args = [None if isinstance(x, Tensor) else x for x in args]
        self.given = leaves(self.args)
        self.needs = tuple(isinstance(x, Tensor) and (x.requires_grad or has_tangent(x)) for x in args)
        tensors = [args[i] for i in self.places]
        self.nodes = [None if dtypes.precision.double else x._node for x in tensors]
        is_traced = any(x._trace is not None for x in tensors)
        # The position, by id, of each input that both methods use as it is, and may write.
        self.state = {id(x): position for position, x in enumerate(tensors) if not is_traced and _is_state(x)}
        # Inside a transform, `forward` gets other values than the caller's tensors hold, or other methods.
        self.originals = [
            weakref.ref(x)
            if id(x) in self.state or not (dtypes.precision.double or x._trace or type(x) is NumpyTensor)
            else None
            for x in tensors
        ]
        self.attributes = [own_attributes(x) for x in tensors]
        # Until the tape takes them: the context's attributes from each run, and the other tensors that these saved.
        self.runs: list[dict] = []
        self.others: list[Tensor] = []

    def _input(self, position: int, array: np.ndarray) -> Tensor:
        if (original := self.originals[position]) is not None:
            return original()  # type: ignore[return-value]
        return self._stand_in(position, wrap(array))

    def _stand_in(self, position: int, copy: Tensor) -> Tensor:
        """A copy of an input, made to look like it: tracked alike, and with the attributes that the user gave it."""
        copy = shown_as_tracked(copy, self.nodes[position]) if self.needs[self.places[position]] else copy
        if self.attributes[position]:
            forbid_replay(f"{self.function.__name__} may read attributes of its input")
        vars(copy).update(self.attributes[position])
        return copy

    def _replaced(self, attributes: dict, is_wanted: Callable[[Any], bool], change: Callable) -> dict:
        """A context's attributes with some leaves changed. Arguments, and containers with no such leaf, stay shared."""
        return {
            name: map_leaves(lambda x: change(x) if is_wanted(x) else x, value)
            if any(map(is_wanted, leaves(value))) and id(value) not in map(id, self.args)
            else value
            for name, value in attributes.items()
        }

    def _run(self, ctx: FunctionCtx, inputs: list[Tensor]) -> Any:
        args = list(self.args)
        guarded = [x for x in inputs if id(x) not in self.state]
        if pytorch.functions_write_inputs:  # a write to a stand-in would be lost, so those stay guarded
            own = {id(x): storage_of(x) for x, original in zip(inputs, self.originals, strict=True) if original}
            guarded = [x for x in guarded if id(x) not in own]
        block = using(grad=False, read_only=(*mode.read_only, *guarded))
        for place, x in zip(self.places, inputs, strict=True):
            args[place] = x
        may_hide = mode.differentiating and mode.grad
        with _HiddenInputs(self.function.__name__, inputs) if may_hide else contextlib.nullcontext(), block:
            if not hasattr(self.function, "setup_context"):
                return self.function.forward(ctx, *args)
            result = self.function.forward(*args)
            self.function.setup_context(ctx, tuple(args), result)
            return result

    def forward(self, *arrays: np.ndarray) -> tuple:
        ctx, inputs = FunctionCtx(), [self._input(*pair) for pair in enumerate(arrays)]
        ctx.needs_input_grad = self.needs
        start, before = tick(), [x._array for x in inputs]
        result = self._run(ctx, inputs)
        # State that `forward` has written may depend on the other inputs.
        self.unwritten = {key for key, i in self.state.items() if not _was_written(inputs[i], before[i], start)}
        self.single = not isinstance(result, tuple)
        outputs = [result] if self.single else list(result)
        self.classes = [
            (type(y), own_attributes(y)) if isinstance(y, Tensor) and overrides(type(y)) else None for y in outputs
        ]
        is_value = (lambda y: isinstance(y, Tensor)) if pytorch.lenient_functions else _is_array
        self.plain_outputs = [None if is_value(y) else y for y in outputs]
        may_hide = not pytorch.lenient_functions or any(self.needs)
        if may_hide and any(isinstance(y, Tensor) for y in leaves(self.plain_outputs)):
            raise TypeError(f"{self.function.__name__}.forward must return several tensors as a flat tuple")
        constant = vars(ctx).pop("_constant", ())
        self.constant = [any(y is x for x in constant) for y in outputs]
        del ctx.needs_input_grad
        dirty = {id(x) for x in vars(ctx).pop("_dirty", ())}
        if not dirty <= {*map(id, inputs)} & {*map(id, outputs)}:
            raise RuntimeError(f"mark_dirty: {self.function.__name__}.forward must take and return what it marks")
        self.rewritten = {i: weakref.ref(y) for i, y in enumerate(outputs) if id(y) in dirty}
        # What the context holds of a rewritten input is the output, with the new values and their history.
        self.state = {key: position for key, position in self.state.items() if key not in dirty}
        known = reversed([*enumerate([*(None if id(x) in dirty else x for x in inputs), *outputs])])
        places = {id(x): _Place(position) for position, x in known if isinstance(x, Tensor) and id(x) not in self.state}
        self.runs.append(run := self._replaced(vars(ctx), lambda x: id(x) in places, lambda x: places[id(x)]))
        self.others += [x for x in run.get("saved_tensors", ()) if isinstance(x, Tensor)]
        self.others += [x for x in leaves(run) if id(x) in self.state]
        if not all(_is_array(x) or isinstance(x, _SETTINGS) for x in self._kept(run)):
            self.others += inputs  # an object, such as a closure, may hold any of them
        for x in self.others:
            storage_of(x)  # so that a later write is in place, where the tape sees it
        values = [_without_history(y) if isinstance(y, Tensor) else y if is_value(y) else None for y in outputs]
        return *values, np.int64(len(self.runs) - 1)

    def saved(self, items: tuple) -> tuple:
        """For the tape, from (*inputs, outputs, None, None): what the context holds, and the shapes of the rest."""
        *inputs, outputs, _, _ = items
        wanted, is_recording = {x.position for x in leaves(self.runs) if type(x) is _Place}, recorder()
        values = [
            x if i in wanted or type(x) is not np.ndarray or is_recording else placeholder(x.shape, x.dtype)
            for i, x in enumerate([*inputs, *(outputs or ())[:-1]])
        ]
        outputs = outputs and (*values[len(inputs) :], outputs[-1])
        # In a namespace, which walks over a node's saved values leave alone.
        return *values[: len(inputs)], outputs, (SimpleNamespace(runs=self.runs), *self.others)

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
            is_tracked = is_differentiable(value) and not self.constant[position - len(self.places)]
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

    def backward(self, g: tuple, inputs: list, out: tuple, runs: list[dict]) -> list:
        run = 0
        if self._is_opaque(runs):
            g = tuple(x if x is None else x.detach() for x in g)
            run = out[-1].item() if len(runs) > 1 else 0
        ctx, known = FunctionCtx(), [*inputs, *out]
        kept, copies = runs[run], self._copies_of_state(runs[run])
        if copies:
            kept = self._replaced(kept, lambda x: id(x) in copies, lambda x: copies[id(x)])
        if places := dict.fromkeys([x for x in leaves(kept) if type(x) is _Place]):
            shown = {place: self._shown(place.position, known[place.position]) for place in places}
            kept = self._replaced(kept, lambda x: type(x) is _Place, shown.__getitem__)
        vars(ctx).update(kept, needs_input_grad=self.needs)
        seeds = [
            conjugated(x) if x is not None else zeros_for(y).clone() if ctx._materialize and y is not None else None
            for x, y in zip(g[:-1], out, strict=False)
        ]
        with using(read_only=(*mode.read_only, *copies.values())):
            found = self.function.backward(ctx, *seeds)
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) < len(self.args) or any(x is not None for x in found[len(self.args) :]):
            raise ValueError(
                f"{self.function.__name__}.backward gave {len(found)} gradients for {len(self.args)} inputs"
            )
        gradients = [None if found[i] is None else conjugated(as_operand(found[i])) for i in self.places]
        return list(map(_summed_to, gradients, inputs)) if pytorch.lenient_functions else gradients


def _summed_to(gradient: Tensor | None, x: Tensor) -> Tensor | None:
    """A gradient in the shape of its input, if that broadcasts to it."""
    if gradient is None or gradient.shape == x.shape or broadcast_axes(x._array.shape, gradient._array.shape) is None:
        return gradient
    return gradient.sum_to_size(x.shape)


def _without_history(y: Tensor) -> Tensor:
    value = snapshot(y)
    value._node = None
    return value


class _CallOp(UserOp):
    """The op of one call. Its node owns the context, which goes when backward frees that node's values."""

    made_of_ops = copies_saved = True

    def __init__(self, call: _Call) -> None:
        def run(*inputs: np.ndarray) -> tuple:
            return call.forward(*inputs)

        def rule(g: tuple, inputs: list, out: tuple, _context: tuple) -> list:
            return call.backward(g, inputs, out, _context[0].runs)

        run.__name__ = call.function.__name__
        super().__init__(run, {}, joint=rule)
        self.invocation = call

    def keeper(self, parents: Sequence) -> Callable:
        return self.invocation.saved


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
        call = _Call(cls, args)
        op = _CallOp(call)
        *values, _ = (
            op.call(*[args[i] for i in call.places])
            if call.places
            else (y if y is None else wrap(y) for y in op.forward())
        )
        call.runs, call.others = [], []
        outputs: list[Any] = [
            plain if y is None else y.detach() if constant else y
            for y, plain, constant in zip(values, call.plain_outputs, call.constant, strict=True)
        ]
        for position, reference in call.rewritten.items():
            given: Any = reference()
            if given is None or not any(given is x for x in args):
                raise RuntimeError(f"mark_dirty: inside a transform, {cls.__name__}.forward cannot write its inputs")
            record_rewritten(given, outputs[position]._node, cls.__name__)
            outputs[position] = given
        for i, kept in enumerate(call.classes):
            if kept is not None:  # the class and the attributes that `forward` gave this output
                outputs[i] = outputs[i].as_subclass(kept[0])
                vars(outputs[i]).update(kept[1])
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
