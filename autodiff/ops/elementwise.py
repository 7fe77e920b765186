"""Elementwise ops: the value and each rule are formulas, which run on NumPy, as generated kernels, or on tensors.

    @elementwise(x=lambda g, out: where(out > 0, g, 0))
    def relu(x):
        return maximum(x, 0)

A formula is made of operators and other elementwise ops. It never calls NumPy or branches on a value, unless the op
is an `atom`, whose body is NumPy code, and which a back end may know by name.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import dtypes, kernels
from autodiff.coercion import check_unmasked
from autodiff.conventions import pytorch
from autodiff.core import ArrayOp, Node, Primitive, Tensor, anywhere, as_operand, mode, tick, wrap
from autodiff.core.dispatch import dispatch
from autodiff.core.gradients import broadcast_axes, fit_all
from autodiff.core.levels import levels
from autodiff.errors import DtypeError, InputError
from autodiff.kernels import Formula, Symbol
from autodiff.kernels.quiet import quiet
from autodiff.ops.declare import accumulating, store
from autodiff.ops.effects import Replaying
from autodiff.ops.overriding import has_missed_override
from autodiff.ops.routes.elementwise import Form, short_route

_NUMBER_DTYPES = {number: np.dtype(number) for number in (bool, int, float, complex)}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class RuleOp(ArrayOp):
    """The rule for one input of an elementwise op, as one op on the gradient and the saved arrays."""

    def __init__(self, name: str, formula: Formula) -> None:
        super().__init__(f"{name} backward", functools.partial(kernels.evaluate, formula))
        self.formula = formula


class Elementwise(Primitive):
    """An op on broadcast inputs, promoted to one dtype. An input named `condition` stays bool.

    result: "float" if integers become floats first, "same" if they stay, or "bool".
    ordered: the op compares its inputs, so it refuses complex ones, which NumPy would order by their real parts.
    """

    elementwise = True
    # An atom's value as a formula that takes fewer NumPy calls, for scalars. Small arrays then go to a native loop.
    cheaply: Formula | None = None
    # Whether a 16-bit input needs no cast beside a float32 one, since no rule computes on it alone.
    mixes = False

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
        # For its short routes, by dtype, and for scalars by their type.
        self.forms: dict[Any, Form] = {}
        self.rule_formulas = {i: Formula(rule.function, 1 + len(rule.sources)) for i, rule in self.rules.items()}
        for rule in self.rules.values():
            # On tensors a formula is several ops.
            rule.run = accumulating(rule.function) if rule.sources else rule.function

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

    def _evaluate(self, *values: Any, dtype: np.dtype | None = None) -> Any:
        try:
            if dtype is not None:
                return kernels.evaluate_as(dtype, self.formula, *values)
            result = kernels.evaluate(self.formula, *values)
        except ValueError:
            check_broadcast(self.name, *(value.shape for value in values))
            raise
        except TypeError as error:
            raise DtypeError(f"{self.name} is not defined for {values[-1].dtype} tensors") from error
        if not self.built_in:  # a user's formula may leave an input unread
            shape = check_broadcast(self.name, *(value.shape for value in values))
            result = result if result.shape == shape else kernels.copy(np.broadcast_to(result, shape))
        for value in values:
            if result is value:
                return kernels.copy(result)
        return result

    public: Callable  # the function of tensors and numbers

    def promote(self, *operands: Any) -> Any:
        """The op on anything that stands for a tensor."""
        if Symbol in map(type, operands):
            return self._trace(*operands)
        conditions = self.inputs[0] == "condition"
        if not conditions and (alike := _alike(operands)) is not None:
            return dispatch(self, alike, {})
        if self.mixes and _are_mixed(operands):
            return dispatch(self, operands, {"dtype": dtypes.float32})
        if pytorch.sequences_are_no_operands and self.name == "mul" and (repeated := _repeated(*operands)) is not None:
            return repeated
        # As in PyTorch, a comparison rounds a number first, so that a 16-bit 0.1 equals 0.1.
        try:
            values = promoted(operands[conditions:], self.result == "float", wide_numbers=self.result != "bool")
        except TypeError:
            if not has_missed_override(self.public, operands, {}):
                raise
            return self.public(*operands)
        if self.ordered and values[0]._array.dtype in dtypes.COMPLEX:
            raise DtypeError(f"{self.name}: complex numbers have no order")
        return self(*map(as_operand, operands[:conditions]), *values)

    @property
    def pulls_by_rules(self) -> bool:
        """Whether `pull` does nothing but evaluate the rules, so that a short route may stand for it."""
        return type(self).pull is Elementwise.pull

    def store(self, out: Any, result: Tensor) -> Any:
        """Write a result of this op into its `out=` argument."""
        return store(out, result, self.name)

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        if on_tensors:
            return self._pull_recorded(node, g, parents) or super().pull(node, g, parents, on_tensors)
        gradients: list = []
        for parent in parents:
            gradients.append(parent and self._pull_array(len(gradients), g, node))
        return gradients

    def _pull_recorded(self, node: Node, g: Tensor, parents: tuple) -> list | None:
        """While `compile` records a plain backward pass, a long rule is one op, as it is one kernel outside."""
        if mode.grad or node.params or not self.built_in or g._trace is not None or g.dtype not in dtypes.KERNEL_FLOATS:
            return None
        formulas = [parent and self.rule_formulas.get(i) for i, parent in enumerate(parents)]
        if not all(formula and formula.is_long for formula in itertools.compress(formulas, parents)):
            return None
        if not any(isinstance(x, Replaying) for x in mode.handlers) or any(isinstance(x, Tensor) for x in node.saved):
            return None
        gradients: list = [None] * len(parents)
        for i, formula in enumerate(formulas):
            if formula:
                saved = map(node.saved.__getitem__, self.rules[i].sources)
                gradients[i] = wrap(RuleOp(self.name, formula)(g._array, *saved))
        return gradients

    def pull_summing(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        """`pull` and `fit`, where the gradient of an input that was broadcast is summed as it is computed."""
        if on_tensors:
            return fit_all(self.pull(node, g, parents, on_tensors), parents, node)
        gradients: list = []
        for i, parent in enumerate(parents):
            if parent and parent.shape != g.shape and i in self.rules and not self.rule_formulas[i].is_first:
                values, axes = map(node.saved.__getitem__, self.rules[i].sources), broadcast_axes(parent.shape, g.shape)
                assert axes is not None
                gradients.append(kernels.sum_of(self.rule_formulas[i], g, *values, axes=axes).reshape(parent.shape))
            else:
                gradients.append(parent and self._pull_array(i, g, node))
        return fit_all(gradients, parents, node)

    def _pull_array(self, position: int, g: Any, node: Node) -> Any:
        rule, formula = self.rules.get(position) or self.rule(position), self.rule_formulas[position]
        if formula.is_first:
            return g
        values, parent = map(node.saved.__getitem__, rule.sources), node.parents[position]
        if node.params:  # the inputs are mixed, and a gradient that is yet to be summed stays wide
            return kernels.evaluate_as(parent.dtype if parent.shape == g.shape else g.dtype, formula, g, *values)
        return kernels.evaluate(formula, g, *values)


def check_broadcast(name: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that `shapes` broadcast to, or an error that names the op."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InputError(f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast together") from None


def check_arithmetic(operand: Any) -> None:
    """Raise if an operand computes by rules of its own, which a tensor would not follow."""
    check_unmasked(operand)
    if type(operand).__module__.startswith("scipy.sparse._"):
        raise TypeError("a SciPy sparse matrix meets a tensor only in `@`: convert it with ad.sparse.from_scipy")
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


def _repeated(first: Any, second: Any) -> Any:
    """Python's own product of a sequence and a tensor that holds one whole number; None for other operands."""
    count, items = (first, second) if isinstance(first, Tensor) else (second, first)
    if isinstance(items, list | tuple | str | bytes) and isinstance(count, Tensor) and count.numel() == 1:
        return items * int(count) if count._array.dtype in dtypes.EXACT else None
    return None


def _alike(operands: Sequence) -> list[Tensor] | None:
    """`promoted`, quickly, if the tensors share float32 or float64 and the rest are plain numbers."""
    dtype, has_numbers = None, False
    for x in operands:
        if isinstance(x, Tensor):
            if dtype is not None and x._array.dtype is not dtype:
                return None
            dtype = x._array.dtype
        elif type(x) not in (float, int) or _LARGEST_FLOAT32 < abs(x) != math.inf:
            return None
        else:
            has_numbers = True
    if dtype is None or dtype not in dtypes.KERNEL_FLOATS or (anywhere and dtypes.precision.double):
        return None
    return [x if isinstance(x, Tensor) else wrap(dtype.type(x)) for x in operands] if has_numbers else list(operands)


def _are_mixed(operands: Sequence) -> bool:
    """Whether two tensors with axes have float32 and 16-bit floats, and no handler needs to see a cast."""
    x, y = operands
    if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x._array.ndim and y._array.ndim):
        return False
    pair = {x._array.dtype, y._array.dtype}
    return dtypes.float32 in pair and not (pair.isdisjoint(dtypes.NARROW_FLOATS) or mode.intercepting or levels())


def promoted(operands: Sequence, to_float: bool = False, wide_numbers: bool = False) -> list[Tensor]:
    """Tensors, arrays and numbers as tensors of their common dtype. No number, NumPy's included, widens a tensor.

    wide_numbers: beside 16-bit tensors, numbers and other tensors without axes become float32, as formulas take them.
    """
    if (alike := _alike(operands)) is not None:
        return alike
    items, ranked = [], set()
    for x in operands:
        if not isinstance(x, Tensor):
            x = x.item() if isinstance(x, np.generic) else x
            x = x if type(x) in _NUMBER_DTYPES else as_term(x)
        items.append(x)
        if isinstance(x, Tensor):
            ranked.add((0 if x._array.ndim else 1, x._array.dtype))
        else:
            ranked.add((2, dtypes.default_for(_NUMBER_DTYPES[type(x)])))
    dtype = dtypes.common_dtype(frozenset(ranked))
    if to_float and dtype not in dtypes.INEXACT:
        dtype = dtypes.get_default_dtype()
    if dtypes.precision.double:
        dtype = dtypes.widened(dtype)
    is_mixed = wide_numbers and dtype in dtypes.NARROW_FLOATS and ((0, dtype) in ranked or (1, dtype) in ranked)
    single = dtypes.FALLBACK[dtype] if is_mixed else dtype
    for i, x in enumerate(items):
        if not isinstance(x, Tensor):
            wraps_around = pytorch.wrapping_integers and single in dtypes.INTEGER and single != dtypes.uint64
            items[i] = wrap(np.int64(x).astype(single) if wraps_around else quiet().run(single.type, x))
        elif x._array.dtype is not dtype:
            items[i] = x.to(dtype if x._array.ndim else single)
    return items


def elementwise(
    *,
    atom: bool = False,
    result: str = "float",
    ordered: bool = False,
    cheaply: Callable | None = None,
    mixes: bool = False,
    built_in: bool = True,
    **rules: Callable,
) -> Callable[[Callable], Callable]:
    """Declare an elementwise op, with a rule for each differentiable input. Gives a function of tensors and numbers."""

    def declare(function: Callable) -> Callable:
        op = Elementwise(function, rules, atom, result, ordered, built_in)
        op.cheaply = Formula(cheaply, len(op.inputs)) if cheaply else None
        op.mixes = mixes
        route = short_route(op) if op.built_in or len(op.inputs) == 1 else lambda *operands: op.promote(*operands)
        public: Any = functools.wraps(function)(route)
        public.op, op.public = op, public
        return public

    return declare
