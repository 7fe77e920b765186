"""Declaring an op: its value on arrays, beside its derivative.

    @primitive(x=lambda g, out, dim: out * (g - (g * out).sum(dim, True)), batching="broadcast")
    def softmax(x, *, dim): ...

Positional parameters are tensors (or None), and keyword-only ones are plain options. A rule takes the output's
gradient `g` and then, by name, what else it reads: inputs, options, `out` or `<input>_shape`. The tape keeps nothing
else. The engine undoes broadcasting and casts, so rules need not.

Rules are plain transposes, with no conjugate: the engine conjugates complex gradients as they enter and leave it.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.core.dispatch import dispatch
from autodiff.core.gradients import OfOutput, Partial
from autodiff.core.handlers import copy_array, run_forward, through_handlers
from autodiff.core.levels import pull_through
from autodiff.core.modes import mode
from autodiff.core.storage import link, storage_of
from autodiff.core.tape import OPS, OUT, RESIDUALS, Node, Op
from autodiff.core.tensor import Tensor, wrap
from autodiff.kernels import DeviceArray, owner

_VALUES = (np.ndarray, np.generic, DeviceArray)


class Rule:
    """A derivative, and where each of its arguments comes from: a position in `saved`, or the name of an option."""

    def __init__(self, function: Callable, places: dict[str, Any]) -> None:
        code = function.__code__
        self.function = self.run = function  # an op may wrap what runs
        self.sources = [places.get(name, name) for name in code.co_varnames[1 : code.co_argcount]]

    def __call__(self, g: Any, saved: Sequence, params: dict) -> Any:
        return self.run(g, *[params[at] if type(at) is str else saved[at] for at in self.sources])


class Primitive(Op):
    """An op. On tensors it records itself; on NumPy values alone, as in rules that run `on_arrays`, it only computes.

    rules: a rule for each differentiable input, by the input's name.
    joint: instead, one rule that returns a gradient or None for every input. It may read `needs`, a bool for each.
    on_arrays: the rules use nothing but primitives, so a first-order backward may run them on NumPy values.
    composite: the same function made of other ops. It serves higher orders, jvp and vmap, and needs no rules.
    first_order: a joint rule on arrays, in kernels. It may also read `residuals`.
    outputs: if the function returns a tuple, how many items are outputs (default: all); the rest are residuals.
        Then `g` and `out` are tuples, and `g` has None for outputs that no gradient reached.
    structure: "linear" in all float inputs together, or "bilinear" (in each apart). It gives the forward rule.
    tangent: else the forward rule, (tangents, out, *inputs, **options). By default, the backward rule is transposed.
    batching: "broadcast" or "expand" if the op accepts one more leading axis, on any input or on all at once (so it
        counts axes from the end); or a function (batched, *inputs, **options), where inputs flagged in `batched`,
        and the outputs, have the batch first. By default vmap loops.
    view: the result aliases the first input. Every other op returns fresh memory.
    cpu_only: its kernel has no GPU form, so there `composite` serves.
    built_in: the op is the library's, so it is listed in `OPS`, and its function depends on its arguments alone.
    carries_mask: the op only moves elements, so a mask on its gradient moves with them.
    """

    def __init__(
        self,
        forward: Callable,
        rules: dict[str, Callable],
        *,
        joint: Callable | None = None,
        on_arrays: bool = False,
        composite: Callable | None = None,
        first_order: Callable | None = None,
        outputs: int | None = None,
        structure: str | None = None,
        tangent: Callable | None = None,
        batching: str | Callable | None = None,
        view: bool = False,
        carries_mask: bool = False,
        cpu_only: bool = False,
        built_in: bool = True,
    ) -> None:
        self.forward, self.name, self.__doc__ = forward, forward.__name__.strip("_"), forward.__doc__
        self.on_arrays, self.composite, self.outputs = on_arrays, composite, outputs
        self.structure, self.tangent, self.batching = structure, tangent, batching
        self.view, self.carries_mask, self.cpu_only = view, carries_mask, cpu_only

        code = forward.__code__
        self.inputs = code.co_varnames[: code.co_argcount]
        places: dict[str, Any] = {"out": OUT, "residuals": RESIDUALS} | {name: i for i, name in enumerate(self.inputs)}
        if code.co_flags & inspect.CO_VARARGS:
            places[code.co_varnames[code.co_argcount + code.co_kwonlyargcount]] = slice(len(self.inputs), OUT)
        if unknown := rules.keys() - set(self.inputs):
            raise TypeError(f"{self.name}: there are rules for {sorted(unknown)}, but the inputs are {self.inputs}")
        self.rules = {places[name]: Rule(rule, places) for name, rule in rules.items()}
        self.joint, self.first_order = (Rule(rule, places) if rule else None for rule in (joint, first_order))

        sources = [at for rule in (*self.rules.values(), self.joint, self.first_order) if rule for at in rule.sources]
        self.saves = composite is not None or any(type(at) is not str for at in sources)
        self.shape_reads = [(f"{name}_shape", i) for i, name in enumerate(self.inputs) if f"{name}_shape" in sources]
        self._keepers: dict[tuple, Callable] = {}
        self.built_in = built_in
        # Whether the op has residuals beside one float output, which then needs no node of its own.
        self.has_one_output = self.built_in and outputs == 1
        if self.built_in and OPS.setdefault(self.name, self) is not self:
            raise ValueError(f"two ops are named {self.name}")
        if self.built_in:
            self.shorten()

    def shorten(self) -> None:
        """`ops/routes/short.py` attaches this, to replace `call` by a function that is written for this op alone."""

    def call(self, *inputs: Any, **params: Any) -> Any:
        """What calling the op does."""
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if self.cpu_only and self.composite and any(x.is_cuda for x in tensors):
            return self.composite(*inputs, **params)
        return dispatch(self, inputs, params) if tensors else self.forward(*inputs, **params)

    deferred: Callable[..., Any]  # a call with which later ops may fuse, which `graph/deferral.py` attaches
    # A method that passed the call on would cost a Python frame.
    __call__: Callable[..., Any] = property(attrgetter("call"))  # type: ignore[assignment]

    def apply(self, inputs: Sequence[Any], params: dict) -> Any:
        parents: list = [None] * len(inputs)
        arrays, is_external = list(inputs), False
        for i, x in enumerate(inputs):
            if isinstance(x, Tensor):
                arrays[i], parents[i] = x._array, x._node
                is_external = is_external or (x._storage is not None and x._storage.external)
        recorded = mode.grad and any(parents)
        if recorded and is_external:
            # The tape saves copies of memory that outside code can write.
            for i, kept in enumerate(self.keeper(parents)((*inputs, None, None, None))[:OUT]):
                if isinstance(kept, Tensor) and kept._storage is not None and kept._storage.external:
                    arrays[i] = copy_array(arrays[i])
        if self.view and inputs[0]._storage is None:
            arrays[0] = storage_of(inputs[0]).array
        value = through_handlers("compute", run_forward, self, arrays, params)
        if type(value) is tuple:
            return self.results(arrays, parents, params, value)
        result = wrap(value, self.record(arrays, parents, params, value) if recorded else None)
        if self.view and owner(value) is owner(arrays[0]):
            link(result, inputs[0], self, params)
        return result

    def results(self, arrays: Sequence, parents: Sequence, params: dict, values: tuple) -> tuple:
        """The tensors for a function's several values, recorded."""
        outputs, residuals = values[: self.outputs], values[self.outputs or len(values) :]
        recorded = any(parents) and mode.grad
        nodes = self.record(arrays, parents, params, outputs, residuals) if recorded else [None] * len(outputs)
        return tuple([None if item is None else wrap(item, nodes[i]) for i, item in enumerate(outputs)])

    def keeper(self, parents: Sequence) -> Callable:
        """Picks what the needed rules read from (*inputs, out, residuals, None), with None for the rest."""
        needs = tuple(map(bool, parents))
        if (keeper := self._keepers.get(needs)) is None:
            positions = range(len(needs) + 2)
            kept = set(positions[:OUT] if self.composite else ())
            for rule in (self.joint, self.first_order, *(rule for i, rule in self.rules.items() if needs[i])):
                for at in rule.sources if rule else ():
                    kept.update(() if type(at) is str else positions[at] if type(at) is slice else [positions[at]])
            if len(self._keepers) > 64:  # an op with any number of inputs has any number of patterns
                self._keepers.clear()
            keeper = self._keepers[needs] = itemgetter(*(i if i in kept else -1 for i in positions))
        return keeper

    def record(self, values: Sequence, parents: Sequence, params: dict, out: Any, residuals: Any = None) -> Any:
        """The node for `out`, or None if it has no gradient; a list of them if `out` is a tuple."""
        keep = self.saves and (self._keepers.get(tuple(map(bool, parents))) or self.keeper(parents))
        saved = keep((*values, out, residuals, None)) if keep else ()
        for name, i in self.shape_reads:
            params = {**params, name: values[i].shape}
        if type(out) is tuple and self.has_one_output:
            return [Node(self, tuple(parents), saved, params, out[0].shape, out[0].dtype)]
        if type(out) is tuple:
            return output_nodes(Node(self, tuple(parents), saved, params, len(out), None), out)
        return Node(self, tuple(parents), saved, params, out.shape, out.dtype) if out.dtype in dtypes.INEXACT else None

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        if self.has_one_output:
            g = (g,)
        if not on_tensors and (rule := self.first_order) is not None:
            return rule(g, node.saved, {**node.params, "needs": tuple(map(bool, parents))})
        if self.first_order is not None:
            for handler in mode.intercepting:
                if (found := handler.fused_gradients(node, g, tuple(map(bool, parents)))) is not None:
                    return found
        if not on_tensors and self.on_arrays:
            return self._run_rules(g, node.saved, node.params, parents)
        gradients = self._run_rules(g if on_tensors else lift(g), saved_tensors(node), node.params, parents)
        return gradients if on_tensors else [_lower(gradient) for gradient in gradients]

    def _run_rules(self, g: Any, saved: Sequence, params: dict, parents: tuple) -> Sequence:
        if self.joint is not None:
            return self.joint(g, saved, params | {"needs": tuple(map(bool, parents))})
        if self.composite is not None and not self.rules:
            return pull_through(functools.partial(self.composite, **params), saved[:OUT], parents, g)
        gradients: list = []
        for parent in parents:
            rule = parent and self.rule(len(gradients))
            gradients.append(rule and rule(g, saved, params))
        return gradients

    def rule(self, position: int) -> Rule:
        """The rule for one input."""
        if position not in self.rules:
            name = self.inputs[position] if position < len(self.inputs) else position
            raise NotImplementedError(f"{self.name} has no derivative for its input {name}: detach() that tensor")
        return self.rules[position]


class Output(Op):
    """The op of a node that stands for one of several outputs."""

    def __init__(self, name: str) -> None:
        self.name = name

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        return [OfOutput(g, node.params)]


def output_nodes(node: Node, outputs: tuple) -> list[Node | None]:
    """A node for each differentiable one of an op's several outputs."""
    op, parents = Output(node.op.name), (node,)
    return [
        Node(op, parents, (), i, out.shape, out.dtype) if out is not None and out.dtype in dtypes.INEXACT else None
        for i, out in enumerate(outputs)
    ]


def lift(value: Any, node: Any = None) -> Any:
    """A saved value as a tensor that `node` has made."""
    if type(value) is tuple:
        return tuple(map(lift, value, node or [None] * len(value)))
    return wrap(value, node) if isinstance(value, _VALUES) else value


def _lower(gradient: Any) -> Any:
    if isinstance(gradient, Partial):
        return type(gradient)(_lower(gradient.gradient), _lower(gradient.where))
    if type(gradient) is tuple:
        return tuple(map(_lower, gradient))
    return gradient._untracked_values("backward") if isinstance(gradient, Tensor) else gradient


def saved_tensors(node: Node) -> list:
    """What a node saved, as tensors joined to the graph again, so that rules can be differentiated."""
    if not node.saved:
        return []
    out = node.saved[OUT]
    makers = node if type(out) is not tuple else [node] if node.op.has_one_output else output_nodes(node, out)
    return [*map(lift, node.saved[:OUT], node.parents), lift(out, makers), None]


_OPTIONS = set(inspect.signature(Primitive).parameters) - {"forward", "rules"}


def primitive(**declared: Any) -> Callable[[Callable], Primitive]:
    """Declare an op. Keywords are `Primitive`'s options, and the names of inputs, each with its rule."""
    options = {name: declared.pop(name) for name in _OPTIONS & declared.keys()}
    return lambda forward: Primitive(forward, declared, **options)
