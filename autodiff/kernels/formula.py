"""Elementwise formulas: a Python function is called once on symbols, and becomes source that any back end can run."""

import math
import operator
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autodiff.kernels import tuning

# How `_spell` writes a finite one.
_REAL_NUMBER = r"(?:\(|float\(')(-?\d[\d.e+-]*|-?inf|nan)'?\)"
# NumPy's own functions make arrays of scalars first, which takes ten times as long.
_SCALAR_ATOMS: dict[str, Callable] = {
    "where": lambda condition, x, y: x if condition else y,
    "maximum": lambda x, y: x if x > y or x != x else y,
    "minimum": lambda x, y: x if x < y or x != x else y,
}

# A formula that is one operator needs no Python frame.
_ONE_OPERATOR = re.compile(r"def formula\(x0, x1\):\n    t0 = x0 ([-+*/]) x1\n    return t0\n")
_OPERATORS: dict[str, Callable] = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


class Symbol:
    """One value in a formula being traced. Operators and `apply` add a line to the formula."""

    __array_ufunc__ = None

    def __init__(self, name: str, lines: list[str], atoms: dict[str, Callable], is_bool: bool = False) -> None:
        self.name, self.lines, self.atoms, self.is_bool = name, lines, atoms, is_bool

    def _line(self, template: str, operands: tuple, is_bool: bool) -> "Symbol":
        expression = template.format(*map(_spell, operands))
        if expression not in self.lines:
            self.lines.append(expression)
        return Symbol(f"t{self.lines.index(expression)}", self.lines, self.atoms, is_bool)

    def apply(self, name: str, function: Callable, operands: tuple, is_bool: bool = False) -> "Symbol":
        """Call an atom: `function` on NumPy values, and whatever another back end knows as `name`."""
        self.atoms[name] = function
        return self._line(f"{name}({', '.join(['{}'] * len(operands))})", operands, is_bool)

    def __neg__(self) -> "Symbol":
        return self._line("-{}", (self,), False)

    def __invert__(self) -> "Symbol":
        return self._line("~{}", (self,), True)

    def __abs__(self) -> "Symbol":
        return self._line("abs({})", (self,), False)

    def __pow__(self, exponent: Any) -> "Symbol":
        if isinstance(exponent, int) and exponent in (2, 3):
            return self * self if exponent == 2 else self * self * self  # type: ignore[operator]
        return self.apply("pow", np.power, (self, exponent))

    def __rpow__(self, base: Any) -> "Symbol":
        return self.apply("pow", np.power, (base, self))

    def __bool__(self) -> bool:
        raise TypeError("an elementwise formula cannot branch on a value: use where(condition, a, b)")


def _spell(operand: Any) -> str:
    if isinstance(operand, Symbol):
        return operand.name
    value = operand.item() if isinstance(operand, np.generic) else operand
    if not isinstance(value, int | float | complex):
        raise TypeError(f"an elementwise formula can hold numbers only: pass this {type(value).__name__} as an input")
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else f"({value!r})"


def _define_operator(name: str, sign: str, is_bool: bool) -> None:
    template = f"{{}} {sign} {{}}"
    setattr(Symbol, f"__{name}__", lambda x, y: x._line(template, (x, y), is_bool))
    setattr(Symbol, f"__r{name}__", lambda x, y: x._line(template, (y, x), is_bool))


for _name, _sign in {"add": "+", "sub": "-", "mul": "*", "truediv": "/"}.items():
    _define_operator(_name, _sign, False)
for _name, _sign in (COMPARISONS | {"and": "&", "or": "|"}).items():
    _define_operator(_name, _sign, True)


class Formula:
    """`function` of `arity` values, giving one value or a tuple. It is traced on first use."""

    def __init__(self, function: Callable, arity: int) -> None:
        self.function, self.arity = function, arity

    def __repr__(self) -> str:
        *lines, result = (line.strip() for line in self.source.splitlines()[1:])
        return f"<{'; '.join([*lines, result.removeprefix('return ')])}>"

    @cached_property
    def _traced(self) -> tuple[str, dict[str, Callable], Any]:
        lines: list[str] = []
        atoms: dict[str, Callable] = {}
        inputs = [Symbol(f"x{i}", lines, atoms) for i in range(self.arity)]
        result = self.function(*inputs)
        returned = "".join(f"{_spell(value)}, " for value in result) if isinstance(result, tuple) else _spell(result)
        body = "".join(f"    t{i} = {line}\n" for i, line in enumerate(lines))
        return f"def formula({', '.join(x.name for x in inputs)}):\n{body}    return {returned}\n", atoms, result

    @property
    def source(self) -> str:
        """The definition of a function named `formula`, in operators and atoms."""
        return self._traced[0]

    @property
    def atoms(self) -> dict[str, Callable]:
        """The NumPy form of each function that the source calls."""
        return self._traced[1]

    @property
    def result(self) -> Any:
        """The symbol, or the tuple of symbols, that the function returned."""
        return self._traced[2]

    @property
    def results(self) -> tuple:
        """`result`, as a tuple even if it is one symbol."""
        return self.result if isinstance(self.result, tuple) else (self.result,)

    @cached_property
    def is_first(self) -> bool:
        """Whether the result is the first value itself."""
        return getattr(self.result, "name", None) == "x0"

    @cached_property
    def is_long(self) -> bool:
        """Whether a launch costs less than NumPy's calls do."""
        extra = sum(self.source.count(f" {atom}(") * (calls - 1) for atom, calls in tuning.ATOM_CALLS.items())
        return self.source.count(" = ") + extra >= tuning.LONG_FORMULA

    @cached_property
    def numpy(self) -> Callable:
        """The formula as a function of NumPy values."""
        return self._compiled(self.source)

    def specialised(self, dtype: np.dtype, scalars: bool) -> Callable:
        """`numpy`, faster, for values of one float dtype that are all scalars, or else for arrays."""
        if found := _ONE_OPERATOR.fullmatch(self.source):
            return _OPERATORS[found[1]]
        names: dict[str, Any] = dict(_SCALAR_ATOMS if scalars else {})

        def typed(number: re.Match) -> str:
            # NumPy takes longer to convert a Python number than to compute with it.
            with np.errstate(over="ignore"):
                constant = np.array(float(number[1]), dtype)
            constant.flags.writeable = False
            names[name := f"constant{len(names)}"] = constant[()] if scalars else constant
            return name

        return self._compiled(re.sub(_REAL_NUMBER, typed, self.source), **names)

    def _compiled(self, source: str, **names: Any) -> Callable:
        namespace = self.atoms | names
        exec(source, namespace)
        return namespace["formula"]


class Activation(NamedTuple):
    """What a kernel applies on its way out: formulas of the input, and of the output's gradient and the input."""

    value: Formula
    gradient: Formula


IDENTITY = Activation(Formula(lambda x: x, 1), Formula(lambda g, x: g, 2))
COPY = Formula(lambda x: x, 1)
ADD = Formula(lambda x, y: x + y, 2)
MULTIPLY = Formula(lambda x, y: x * y, 2)
ADD_IN_PLACE = Formula(lambda x, y: (x + y,), 2)
