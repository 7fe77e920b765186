"""Elementwise ops: the value and each rule are formulas, which run on NumPy, as generated kernels, or on tensors.

    @elementwise(x=lambda g, out: where(out > 0, g, 0))
    def relu(x):
        return maximum(x, 0)

A formula is made of operators and other elementwise ops. It never calls NumPy or branches on a value, unless the op
is an `atom`, whose body is NumPy code, and which a back end may know by name.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import array, ndarray

from autodiff import dtypes, kernels
from autodiff.coercion import check_unmasked
from autodiff.core import Node, Primitive, Tensor, anywhere, as_operand, mode, tick, wrap
from autodiff.kernels import DeviceArray, Formula, Symbol, tuning
from autodiff.kernels.quiet import quiet
from autodiff.ops.declare import store

_NUMBER_DTYPES = {number: np.dtype(number) for number in (bool, int, float, complex)}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Elementwise(Primitive):
    """An op on broadcast inputs, promoted to one dtype. An input named `condition` stays bool.

    result: "float" if integers become floats first, "same" if they stay, or "bool".
    ordered: the op compares its inputs, so it refuses complex ones, which NumPy would order by their real parts.
    """

    elementwise = True
    # An atom's value as a formula that takes fewer NumPy calls, for small float32 and float64 values.
    cheaply: Formula | None = None

    def __init__(
        self,
        function: Callable,
        rules: dict[str, Callable],
        atom: bool,
        result: str,
        ordered: bool = False,
        built_in: bool = True,
    ) -> None:
        super().__init__(function, rules, on_arrays=True, batching="broadcast", built_in=built_in)
        self.function, self.atom, self.result, self.ordered = function, atom, result, ordered
        # Back ends know atoms by name, so a user's must share its name with no other.
        self.atom_name = self.name if self.built_in else f"user_atom_{tick()}"
        if atom and not self.built_in:
            self.function = functools.partial(self._run_untrusted, function)
        self.formula = Formula(self._trace, len(self.inputs))
        self.forward = self._evaluate
        self.rule_formulas = {i: Formula(rule.function, 1 + len(rule.sources)) for i, rule in self.rules.items()}

    @functools.cached_property
    def is_long(self) -> bool:
        """Whether the value or a rule is a long formula."""
        return any(formula.is_long for formula in (self.formula, *self.rule_formulas.values()))

    def _run_untrusted(self, body: Callable, *values: Any) -> Any:
        """A user's NumPy code, which may write its inputs, widen its result, or return memory that it keeps."""
        result = np.asarray(body(*map(np.array, values)))
        dtype = np.result_type(*values[self.inputs[0] == "condition" :]) if self.result != "bool" else np.bool_
        shape = np.broadcast_shapes(*map(np.shape, values))
        if result.shape != shape or not np.can_cast(result.dtype, dtype, "same_kind"):
            raise RuntimeError(f"{self.name} must give {dtype} of shape {shape}, not {result.dtype} of {result.shape}")
        return result.astype(dtype)[()]

    def _trace(self, *operands: Any) -> Symbol:
        if not self.atom:
            return self.function(*operands)
        symbol = next(operand for operand in operands if isinstance(operand, Symbol))
        return symbol.apply(self.atom_name, self.function, operands, self.result == "bool")

    def _evaluate(self, *values: Any) -> Any:
        try:
            result = kernels.evaluate(self.formula, *values)
        except ValueError:
            check_broadcast(self.name, *(value.shape for value in values))
            raise
        except TypeError as error:
            raise TypeError(f"{self.name} is not defined for {values[-1].dtype} tensors") from error
        if not self.built_in:  # a user's formula may leave an input unread
            shape = check_broadcast(self.name, *(value.shape for value in values))
            result = result if result.shape == shape else kernels.copy(np.broadcast_to(result, shape))
        for value in values:
            if result is value:
                return kernels.copy(result)
        return result

    def promote(self, *operands: Any) -> Any:
        """The op on anything that stands for a tensor."""
        if Symbol in map(type, operands):
            return self._trace(*operands)
        conditions = self.inputs[0] == "condition"
        if not conditions and (alike := _alike(operands)) is not None:
            return self(*alike)
        values = promoted(operands[conditions:], self.result == "float")
        if self.ordered and values[0]._array.dtype in dtypes.COMPLEX:
            raise TypeError(f"{self.name}: complex numbers have no order")
        return self(*map(as_operand, operands[:conditions]), *values)

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        if on_tensors:
            return super().pull(node, g, parents, on_tensors)
        gradients: list = []
        for parent in parents:
            gradients.append(parent and self._pull_array(len(gradients), g, node.saved))
        return gradients

    def _pull_array(self, position: int, g: Any, saved: Sequence) -> Any:
        rule, formula = self.rules.get(position) or self.rule(position), self.rule_formulas[position]
        if g.size < tuning.NATIVE_LONG_ELEMENTS and not isinstance(g, DeviceArray):
            return rule.call(formula.numpy, g, saved, None)
        return g if formula.is_first else kernels.evaluate(formula, g, *map(saved.__getitem__, rule.sources))


def check_broadcast(name: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that `shapes` broadcast to, or an error that names the op."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast together") from None


def check_arithmetic(operand: Any) -> None:
    """Raise if an operand computes by rules of its own, which a tensor would not follow."""
    check_unmasked(operand)
    protocol = getattr(type(operand), "__array_ufunc__", None)
    is_foreign = protocol not in (None, np.ndarray.__array_ufunc__) and not isinstance(operand, Tensor)
    if is_foreign or isinstance(operand, np.matrix):
        raise TypeError(
            f"a {type(operand).__name__} has arithmetic of its own (labels, units, or * as a matrix product), which "
            "a tensor would not follow: pass its plain values, as np.asarray gives them"
        )


def as_term(value: Any) -> Tensor:
    """`as_operand`, where the result is to mean what arithmetic on `value` itself would."""
    if not isinstance(value, Tensor) and type(value) is not np.ndarray:
        check_arithmetic(value)
    return as_operand(value)


def _alike(operands: Sequence) -> list[Tensor] | None:
    """`promoted`, quickly, if the tensors share float32 or float64 and the rest are plain numbers."""
    dtype = None
    for x in operands:
        if isinstance(x, Tensor):
            if dtype is not None and x._array.dtype is not dtype:
                return None
            dtype = x._array.dtype
        elif type(x) not in (float, int) or _LARGEST_FLOAT32 < abs(x) != math.inf:
            return None
    if dtype is None or dtype not in dtypes.KERNEL_FLOATS or (anywhere and dtypes.precision.double):
        return None
    return [x if isinstance(x, Tensor) else wrap(dtype.type(x)) for x in operands]


def promoted(operands: Sequence, to_float: bool = False) -> list[Tensor]:
    """Tensors, arrays and numbers as tensors of their common dtype. No number, NumPy's included, widens a tensor."""
    if (alike := _alike(operands)) is not None:
        return alike
    items = [x.item() if isinstance(x, np.generic) else x for x in operands]
    items = [x if type(x) in _NUMBER_DTYPES else as_term(x) for x in items]
    dtype = dtypes.common_dtype(
        (0 if x._array.ndim else 1, x._array.dtype)
        if isinstance(x, Tensor)
        else (2, dtypes.default_for(_NUMBER_DTYPES[type(x)]))
        for x in items
    )
    if to_float and dtype not in dtypes.INEXACT:
        dtype = dtypes.get_default_dtype()
    if dtypes.precision.double:
        dtype = dtypes.widened(dtype)
    return [
        wrap(quiet().run(dtype.type, x)) if not isinstance(x, Tensor) else x if x._array.dtype is dtype else x.to(dtype)
        for x in items
    ]


class _Direct:
    """An op on small values of one float dtype, as plain NumPy functions. Each is traced on first use."""

    __slots__ = ("constant", "dtype", "one", "op", "rules", "scalars", "value")

    def __init__(self, op: Elementwise, dtype: np.dtype, scalars: bool) -> None:
        self.op, self.dtype, self.scalars, self.one = op, dtype, scalars, dtype.type(1)
        # A number as an array without axes, which NumPy takes faster than a scalar. 0 stays out, as it equals -0.
        self.constant = functools.lru_cache(maxsize=64)(functools.partial(array, dtype=dtype))
        self.value: Callable = op.function if op.atom and not op.cheaply else self._trace_value
        self.rules: list[Callable] = [functools.partial(self._trace_rule, i) for i in range(len(op.inputs))]

    def _trace_value(self, *values: Any) -> Any:
        self.value = (self.op.cheaply or self.op.formula).specialised(self.dtype, self.scalars)
        return self.value(*values)

    def _trace_rule(self, position: int, g: Any, saved: Sequence) -> Any:
        sources = self.op.rule(position).sources
        self.rules[position] = self.op.rule_formulas[position].specialised(self.dtype, self.scalars, sources)
        return self.rules[position](g, saved)


def _direct_forms(op: Elementwise) -> dict[Any, _Direct]:
    """The forms for scalars, by their type, and for arrays, by their dtype."""
    scalars = {dtype.type: _Direct(op, dtype, True) for dtype in dtypes.KERNEL_FLOATS}
    return scalars | {dtype: _Direct(op, dtype, False) for dtype in dtypes.KERNEL_FLOATS}


# The two functions below are `Elementwise.promote`, `wrap` and `Node` for float tensors, written out because scalar
# programs spend their time here. They read an array without axes as a scalar, which is ten times as fast.
_new = object.__new__


def _unary(op: Elementwise) -> Callable:
    forms, keep, recorded = _direct_forms(op), op.keeper((True,)), op.result != "bool"

    def apply(input: Any, *, out: Any = None) -> Any:
        x = input
        if out is not None:
            return store(out, apply(x), op.name)
        if not isinstance(x, Tensor) or (x._storage and not x._storage.plain) or (anywhere and mode.intercepting):
            return op.promote(x)
        a, parent = x._array, x._node
        if type(a) is ndarray and not a.ndim:
            a = a[()]
        scalar = type(a) is not ndarray
        form = forms.get(type(a) if scalar else a.dtype)
        if form is None:
            return op.promote(x)
        direct = scalar or a.size < tuning.NATIVE_LONG_ELEMENTS or (a.size < tuning.NATIVE_ELEMENTS and not op.is_long)
        out = quiet().run(form.value, a) if direct else op.forward(a)
        if out is a and not scalar:
            return op.promote(x)
        result = _new(Tensor)
        result._array, result._node, result._storage = out, None, None
        if parent is not None and recorded and mode.grad:
            node = result._node = _new(Node)
            node.number, node.op, node.parents = tick(), op, (parent,)
            node.saved = (a, out, None) if scalar else keep((a, out, None, None))
            node.shape, node.dtype, node.rules = parent.shape, form.dtype, form.rules if direct else None
            node.params = node.hooks = None
        return result

    return apply


def _binary(op: Elementwise) -> Callable:
    forms, recorded = _direct_forms(op), op.result != "bool"
    keepers = [[op.keeper((p, q)) for q in (True, False)] for p in (True, False)]

    def apply(input: Any, other: Any, *, out: Any = None) -> Any:
        x, y = input, other
        if out is not None:
            return store(out, apply(x, y), op.name)
        if not isinstance(x, Tensor) or (x._storage and not x._storage.plain) or (anywhere and mode.intercepting):
            form = forms.get(y._array.dtype) if type(x) in (float, int) and isinstance(y, Tensor) else None
            return apply(wrap(form.one * x), y) if form and -1e18 < x < 1e18 else op.promote(x, y)
        a, p = x._array, x._node
        shape = a.shape
        if not shape and type(a) is ndarray:
            a = a[()]
        form = forms.get(a.dtype if shape and type(a) is ndarray else type(a))
        if form is None:
            return op.promote(x, y)
        if (type(y) is float or type(y) is int) and -1e18 < y < 1e18:
            b, q, direct = form.constant(y) if shape and y else form.one * y, None, True
        elif isinstance(y, Tensor) and (y._storage is None or y._storage.plain):
            b, q = y._array, y._node
            if not shape and type(b) is ndarray and not b.ndim:
                b = b[()]
            if not shape and type(b) is type(a):
                direct = True
            elif b.dtype is form.dtype and (type(b) is ndarray or type(b) is form.dtype.type):
                direct = b.shape == shape or (q is None and not b.ndim)
            else:
                return op.promote(x, y)
        else:
            return op.promote(x, y)
        if shape and a.size >= tuning.NATIVE_LONG_ELEMENTS and (a.size >= tuning.NATIVE_ELEMENTS or op.is_long):
            direct = False
        out = quiet().run(form.value, a, b) if direct else op.forward(a, b)
        result = _new(Tensor)
        result._array, result._node, result._storage = out, None, None
        if (p is not None or q is not None) and recorded and mode.grad:
            node = result._node = _new(Node)
            node.number, node.op, node.parents = tick(), op, (p, q)
            if not op.saves:
                node.saved = ()
            elif direct and not shape:
                node.saved = a, b, out, None
            else:
                node.saved = keepers[p is None][q is None]((a, b, out, None, None))
            node.shape, node.dtype = shape if direct else out.shape, form.dtype
            node.rules = form.rules if direct else None
            node.params = node.hooks = None
        return result

    return apply


def elementwise(
    *,
    atom: bool = False,
    result: str = "float",
    ordered: bool = False,
    cheaply: Callable | None = None,
    built_in: bool = True,
    **rules: Callable,
) -> Callable[[Callable], Callable]:
    """Declare an elementwise op, with a rule for each differentiable input. Gives a function of tensors and numbers."""

    def declare(function: Callable) -> Callable:
        op = Elementwise(function, rules, atom, result, ordered, built_in)
        op.cheaply = Formula(cheaply, len(op.inputs)) if cheaply else None
        paths = {1: _unary, 2: _binary} if op.built_in else {1: _unary}
        fast = None if op.inputs[0] == "condition" else paths.get(len(op.inputs))
        public: Any = functools.wraps(function)(fast(op) if fast else lambda *operands: op.promote(*operands))
        public.op = op
        return public

    return declare
