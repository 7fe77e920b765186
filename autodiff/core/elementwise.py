"""Elementwise ops: the value and each rule are formulas, which run on NumPy, as generated kernels, or on tensors.

    @elementwise(x=lambda g, out: where(out > 0, g, 0))
    def relu(x):
        return maximum(x, 0)

A formula is made of operators and other elementwise ops. It never calls NumPy or branches on a value, unless the op
is an `atom`, whose body is NumPy code, and which a back end may know by name.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core.modes import intercepted, mode
from autodiff.core.primitive import Primitive
from autodiff.core.tape import DIRECT, Node, tick
from autodiff.core.tensor import Tensor, as_operand, wrap
from autodiff.kernels import tuning
from autodiff.kernels.formula import Formula, Symbol
from autodiff.kernels.general import quiet
from autodiff.ops.declare import store

_NUMBER_KINDS = {bool: "b", int: "i", float: "f", complex: "c"}


class Elementwise(Primitive):
    """An op on broadcast inputs, promoted to one dtype. An input named `condition` stays bool.

    result: "float" if integers become floats first, "same" if they stay, or "bool".
    ordered: the op compares its inputs, so it refuses complex ones, which NumPy would order by their real parts.
    """

    elementwise = True

    def __init__(
        self, function: Callable, rules: dict[str, Callable], atom: bool, result: str, ordered: bool = False
    ) -> None:
        super().__init__(function, rules, on_arrays=True, batching="broadcast")
        self.function, self.atom, self.result, self.ordered = function, atom, result, ordered
        self.formula = Formula(self._trace, len(self.inputs))
        self.forward = self._evaluate
        self.rule_formulas = {i: Formula(rule.function, 1 + len(rule.sources)) for i, rule in self.rules.items()}
        # For small NumPy values: the value, and each rule as a function of (g, saved). Each is traced on first use.
        self.on_numpy: Callable = function if atom else self._compile_value
        self.rules_on_numpy: list[Callable] = [
            functools.partial(self._compile_rule, i) for i in range(len(self.inputs))
        ]

    def _trace(self, *operands: Any) -> Symbol:
        if not self.atom:
            return self.function(*operands)
        symbol = next(operand for operand in operands if isinstance(operand, Symbol))
        return symbol.apply(self.name, self.function, operands, self.result == "bool")

    def _evaluate(self, *values: Any) -> Any:
        try:
            result = kernels.evaluate(self.formula, *values)
        except ValueError:
            check_broadcast(self.name, *(value.shape for value in values))
            raise
        except TypeError as error:
            raise TypeError(f"{self.name} is not defined for {values[-1].dtype} tensors") from error
        return kernels.copy(result) if any(result is value for value in values) else result

    def _compile_value(self, *values: Any) -> Any:
        self.on_numpy = self.formula.numpy
        return self.on_numpy(*values)

    def _compile_rule(self, position: int, g: Any, saved: Sequence) -> Any:
        rule = self.rule(position)
        self.rules_on_numpy[position] = self.rule_formulas[position].picking(rule.sources)
        return self.rules_on_numpy[position](g, saved)

    def promote(self, *operands: Any) -> Any:
        """The op on anything that stands for a tensor."""
        if any(isinstance(operand, Symbol) for operand in operands):
            return self._trace(*operands)
        conditions = self.inputs[0] == "condition"
        values = promoted(operands[conditions:], self.result == "float")
        if self.ordered and values[0]._data.dtype.kind == "c":
            raise TypeError(f"{self.name}: complex numbers have no order")
        return self(*map(as_operand, operands[:conditions]), *values)

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        if on_tensors:
            return super().pull(node, g, parents, on_tensors)
        if g.size >= tuning.NATIVE_ELEMENTS:
            return [parent and self._pull_large(i, g, node.saved) for i, parent in enumerate(parents)]
        return [parent and rule(g, node.saved) for parent, rule in zip(parents, self.rules_on_numpy, strict=True)]

    def _pull_large(self, position: int, g: Any, saved: Sequence) -> Any:
        sources, formula = self.rule(position).sources, self.rule_formulas[position]
        return g if formula.result.name == "x0" else kernels.evaluate(formula, g, *[saved[at] for at in sources])


def check_broadcast(name: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that `shapes` broadcast to, or an error that names the op."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast together") from None


def promoted(operands: Sequence, to_float: bool = False) -> list[Tensor]:
    """Tensors, arrays and numbers as tensors of their common dtype. No number, NumPy's included, widens a tensor."""
    items = [x.item() if isinstance(x, np.generic) else x for x in operands]
    items = [x if type(x) in _NUMBER_KINDS else as_operand(x) for x in items]
    dtype = dtypes.common_dtype(
        (0 if x._data.ndim else 1, x._data.dtype)
        if isinstance(x, Tensor)
        else (2, dtypes.default_for(_NUMBER_KINDS[type(x)]))
        for x in items
    )
    if to_float and not dtypes.is_inexact(dtype):
        dtype = dtypes.get_default_dtype()
    if mode.double:
        dtype = dtypes.widened(dtype)
    return [
        wrap(quiet().run(dtype.type, x)) if not isinstance(x, Tensor) else x if x._data.dtype is dtype else x.to(dtype)
        for x in items
    ]


# The two functions below are `Elementwise.promote`, `wrap` and `Node` for float tensors, written out because scalar
# programs spend their time here. A node whose params are DIRECT is small and has no broadcast to undo.
_ONES: dict[type, Any] = {np.float32: np.float32(1), np.float64: np.float64(1)}
_FLOAT32, _FLOAT64 = dtypes.float32, dtypes.float64
_new = object.__new__


def _unary(op: Elementwise) -> Callable:
    keep, recorded = op.keeper((True,)), op.result != "bool"

    def apply(input: Any, *, out: Any = None) -> Any:
        x = input
        if out is not None:
            return store(out, apply(x), op.name)
        if not isinstance(x, Tensor) or (x._storage is not None and not x._storage.plain) or intercepted:
            return op.promote(x)
        a, parent = x._data, x._node
        dtype = a.dtype
        if dtype is not _FLOAT32 and dtype is not _FLOAT64:
            return op.promote(x)
        small = a.size < tuning.NATIVE_ELEMENTS
        out = quiet().run(op.on_numpy, a) if small else op.forward(a)
        if out is a:
            return op.promote(x)
        result = _new(Tensor)
        result._data, result._node, result._storage = out, None, None
        if parent is not None and recorded and mode.grad:
            node = result._node = _new(Node)
            node.number, node.op, node.parents = tick(), op, (parent,)
            node.saved, node.params = keep((a, out, None, None)), DIRECT if small else None
            node.shape, node.dtype, node.hooks = parent.shape, dtype, None
        return result

    return apply


def _binary(op: Elementwise) -> Callable:
    keepers, recorded = [[op.keeper((p, q)) for q in (True, False)] for p in (True, False)], op.result != "bool"

    def apply(input: Any, other: Any, *, out: Any = None) -> Any:
        x, y = input, other
        if out is not None:
            return store(out, apply(x, y), op.name)
        if not isinstance(x, Tensor) or (x._storage is not None and not x._storage.plain) or intercepted:
            one = _ONES.get(y._data.dtype.type) if type(x) in (float, int) and isinstance(y, Tensor) else None
            return apply(wrap(one * x), y) if one and -1e18 < x < 1e18 else op.promote(x, y)
        a, p = x._data, x._node
        b: Any
        dtype = a.dtype
        if dtype is not _FLOAT32 and dtype is not _FLOAT64:
            return op.promote(x, y)
        if (type(y) is float or type(y) is int) and -1e18 < y < 1e18:
            b, q = _ONES[dtype.type] * y, None
        elif isinstance(y, Tensor) and (y._storage is None or y._storage.plain) and y._data.dtype is dtype:
            b, q = y._data, y._node
        else:
            return op.promote(x, y)
        shape = a.shape
        direct = (not shape or a.size < tuning.NATIVE_ELEMENTS) and (b.shape == shape or (q is None and not b.shape))
        out = quiet().run(op.on_numpy, a, b) if direct else op.forward(a, b)
        result = _new(Tensor)
        result._data, result._node, result._storage = out, None, None
        if (p is not None or q is not None) and recorded and mode.grad:
            node = result._node = _new(Node)
            node.number, node.op, node.parents = tick(), op, (p, q)
            node.saved, node.params = keepers[p is None][q is None]((a, b, out, None, None)), DIRECT if direct else None
            node.shape, node.dtype, node.hooks = shape if direct else out.shape, dtype, None
        return result

    return apply


def elementwise(
    *, atom: bool = False, result: str = "float", ordered: bool = False, **rules: Callable
) -> Callable[[Callable], Callable]:
    """Declare an elementwise op, with a rule for each differentiable input. Gives a function of tensors and numbers."""

    def declare(function: Callable) -> Callable:
        op = Elementwise(function, rules, atom, result, ordered)
        fast = None if op.inputs[0] == "condition" else {1: _unary, 2: _binary}.get(len(op.inputs))
        return functools.wraps(function)(fast(op) if fast else lambda *operands: op.promote(*operands))

    return declare
