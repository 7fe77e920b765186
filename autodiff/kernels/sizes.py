"""Sizes that remember how they were computed, so that one run of a planner serves a whole class of shapes.

Arithmetic on a `Size` gives another. Whatever else a planner learns of one becomes a guard in the running `Trace`: a
branch notes which way it went, and a use as a plain number, such as in `range` or a hash, pins the value. So the trace
holds for all sizes that pass its guards, whatever the planner does. It is more general if the planner pins nothing,
and uses the functions here, which take plain numbers too, in place of branches that can go many ways.
"""

import functools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

ADD, SUBTRACT, MULTIPLY, DIVIDE, FLOOR_DIVIDE, MIN, MAX, GCD, LESS, AT_MOST, EQUAL, UNEQUAL, GIVEN = range(13)
_COMMUTING = {ADD, MULTIPLY, MIN, MAX, GCD, EQUAL, UNEQUAL}
# What holds of (right, left) if a comparison of (left, right) fails.
_OPPOSITE = {LESS: AT_MOST, AT_MOST: LESS, EQUAL: UNEQUAL, UNEQUAL: EQUAL}
_NUMBERS, _NUMPY_NUMBERS = {bool, int, float}, (np.bool_, np.integer, np.float64)
# A trace is replayed in float64, which below this size gives just what Python's numbers do.
EXACT_BELOW = float(1 << 52)
Choice = TypeVar("Choice")


class Untraceable(TypeError):
    """A planner does with its sizes what a trace cannot hold."""


class _Running(threading.local):
    trace: "Trace | None" = None


_running = _Running()


class Size:
    """`operation` of `left` and `right`, which came to `value` this time. A comparison's value is a bool."""

    __slots__ = ("left", "operation", "right", "value")
    __array_ufunc__ = None

    def __init__(self, operation: int, left: Any, right: Any, value: Any) -> None:
        self.operation, self.left, self.right, self.value = operation, left, right, value

    def pinned(self) -> Any:
        """The value, to which the trace is limited from here on."""
        if trace := _running.trace:
            trace.guard(EQUAL, trace.register(self), trace.register(self.value))
        return self.value

    def __bool__(self) -> bool:
        if trace := _running.trace:
            test, x, y = (self.operation, self.left, self.right) if self.operation in _OPPOSITE else (UNEQUAL, self, 0)
            left, right = trace.register(x), trace.register(y)
            trace.guard(test, left, right) if self.value else trace.guard(_OPPOSITE[test], right, left)
        return bool(self.value)

    def __index__(self) -> int:
        return int(operator.index(self.pinned()))

    def __float__(self) -> float:
        return float(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __array__(self, *args: Any, **options: Any) -> Any:
        if _running.trace:
            raise Untraceable("NumPy was given a size")
        # It has outlived its trace in a cache.
        return np.array(self.value, *args, **options)

    def __repr__(self) -> str:
        return repr(self.pinned())

    def __neg__(self) -> "Size":
        return Size(SUBTRACT, 0, self, -self.value)

    def __abs__(self) -> "Size":
        return Size(MAX, self, -self, abs(self.value))

    def __floor__(self) -> "Size":
        return Size(FLOOR_DIVIDE, self, 1, math.floor(self.value))

    def __ceil__(self) -> "Size":
        return -(-self).__floor__()


def _recorded(operation: int, function: Callable) -> Callable:
    """`function` of two numbers, of which one at least is a size."""

    def apply(left: Any, right: Any) -> Any:
        x, y = left.value if type(left) is Size else left, right.value if type(right) is Size else right
        if type(x) not in _NUMBERS or type(y) not in _NUMBERS:
            numbers = [number.item() if isinstance(number, _NUMPY_NUMBERS) else number for number in (left, right)]
            return apply(*numbers) if {Size, *_NUMBERS}.issuperset(map(type, numbers)) else NotImplemented
        if operation == FLOOR_DIVIDE and (isinstance(x, float) or isinstance(y, float)):
            return float(left) // float(right)
        return Size(operation, left, right, function(x, y))

    return apply


def _define(name: str, reflection: str, function: Callable) -> None:
    setattr(Size, f"__{reflection}__", lambda x, y: function(y, x))
    setattr(Size, f"__{name}__", function)


for _name, _reflection, _operation in [
    ("add", "radd", ADD),
    ("sub", "rsub", SUBTRACT),
    ("mul", "rmul", MULTIPLY),
    ("truediv", "rtruediv", DIVIDE),
    ("floordiv", "rfloordiv", FLOOR_DIVIDE),
    ("lt", "gt", LESS),
    ("le", "ge", AT_MOST),
    ("eq", "eq", EQUAL),
    ("ne", "ne", UNEQUAL),
]:
    _define(_name, _reflection, _recorded(_operation, getattr(operator, _name)))


def _remainder(x: Any, y: Any) -> Any:
    quotient = x // y
    return x - quotient * y if type(quotient) is Size else float(x) % float(y)


_define("mod", "rmod", _remainder)


def _without_branches(operation: int, function: Callable) -> Callable[..., Any]:
    recorded = _recorded(operation, function)
    return lambda *numbers: functools.reduce(recorded, numbers) if Size in map(type, numbers) else function(*numbers)


# `min`, `max` and `math.gcd` of two or more numbers.
least, greatest, gcd = _without_branches(MIN, min), _without_branches(MAX, max), _without_branches(GCD, math.gcd)


def cheapest(choices: Iterable[int], cost: Callable[[int], Any]) -> int:
    """`min(choices, key=cost)` of whole numbers."""
    best, *others = choices
    lowest: Any = cost(best)
    for choice in others:
        price = cost(choice)
        best, lowest = best + (price < lowest) * (choice - best), least(price, lowest)
    return best


def cheapest_of(choices: Sequence[Choice], cost: Callable[[Choice], Any]) -> Choice:
    """`min(choices, key=cost)`. A trace learns only which one that is, and not how the others compare."""
    return choices[cheapest(range(len(choices)), lambda number: cost(choices[number]))]


def _ordered(operation: int, left: int, right: int) -> tuple[int, int, int]:
    return (operation, right, left) if right < left and operation in _COMMUTING else (operation, left, right)


class Trace:
    """The guards that a `with` block has met, and what they and the sizes asked for later are computed from.

    Each of `rows` is (operation, register, register, whether it is a guard). The first `given` registers hold what the
    trace starts from, and each row fills the next. Constants count down from -1, as numbered in `constants`.
    """

    def __init__(self, given: int, constants: dict[float, int]) -> None:
        self.given, self.constants = given, constants
        self.rows: list[tuple[int, int, int, bool]] = []
        self._numbers: dict[tuple, int] = {}
        # By a size's id: its register, and itself, which keeps that id taken.
        self._registers: dict[int, tuple[int, Size]] = {}
        # Earlier registers that guards have shown these to equal.
        self._equals: dict[int, int] = {}
        self._zero, self._one = self.register(0), self.register(1)

    def __enter__(self) -> "Trace":
        self._outer, _running.trace = _running.trace, self
        return self

    def __exit__(self, *error: object) -> None:
        _running.trace = self._outer

    def start(self, register: int, value: int) -> Any:
        """The size that is given in a register."""
        size = Size(GIVEN, None, None, value)
        self._registers[id(size)] = register, size
        return size

    def register(self, x: Any) -> int:
        """Where a size or a number is found. Rows are added only now, so that none is unused."""
        if type(x) is not Size:
            return self.constants.get(x) or self._new_constant(x)
        if (known := self._registers.get(id(x))) is None:
            known = self._registers[id(x)] = self._compute(x), x
        register = known[0]
        while register in self._equals:
            register = self._equals[register]
        return register

    def _new_constant(self, x: Any) -> int:
        if not abs(x) < EXACT_BELOW:
            raise Untraceable(f"{x} is too large")
        return self.constants.setdefault(x, -1 - len(self.constants))

    def _compute(self, x: Size) -> int:
        # A size from an earlier trace comes out of a cache, whose key has pinned all that it depends on.
        if x.operation == GIVEN:
            return self.register(x.value)
        operation, left, right = _ordered(x.operation, self.register(x.left), self.register(x.right))
        if (left < 0 and right < 0) or (left == right and operation in _OPPOSITE):
            return self.register(x.value)
        if (operation == ADD and left == self._zero) or (operation == MULTIPLY and left == self._one):
            return right
        if operation == MULTIPLY and left == self._zero:
            return left
        return self._row(operation, left, right, False)

    def _row(self, *row: Any) -> int:
        if row not in self._numbers:
            self._numbers[row] = self.given + len(self.rows)
            self.rows.append(row)
        return self._numbers[row]

    def guard(self, comparison: int, left: int, right: int) -> None:
        """Limit the trace to sizes for which a comparison of two registers holds, as it does now."""
        comparison, left, right = _ordered(comparison, left, right)
        if left != right and (left >= 0 or right >= 0):
            self._row(comparison, left, right, True)
            if comparison == EQUAL:
                self._equals[right] = left
