"""Numbers that are known only when the file runs, such as the length of a dynamic axis.

The model's Python gets a `Size` where it would get an int. Arithmetic on it gives another, which the graph can compute.
Whatever else Python learns of it, by a comparison or by using it as a plain number, is an `Assumption`.

Whole sizes are kept as polynomials, so that `B * T * C // (B * T)` is the plain number C.
"""

import enum
import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from autodiff import marks
from autodiff.onnx.lines import ExportError, is_check, model_frames, users_line

_OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
_FUNCTIONS: dict[str, Callable] = {"min": min, "max": max, "floor": math.floor, "ceil": math.ceil, "round": round}
_numbers = itertools.count()


@dataclass(eq=False)
class Unknown:
    """A factor of a polynomial: an "axis" of a value, one "item" of a value, the "turn" of a loop, or an operator."""

    kind: str
    operands: tuple
    # What it comes to for the example. For an axis, this is None until a tensor shows it.
    example: Any
    from_data: bool = False
    is_natural: bool = False
    number: int = field(default_factory=_numbers.__next__)


class Doubt(enum.IntEnum):
    """What the check does about an assumption that has failed in a trial, and has changed no result there."""

    # The library only chooses between ways to the same result.
    NONE = 0
    TRY_LONGER = 1
    # A branch has two sides, and both have been tried. A plain number may matter at any length, as in `int(T) // 100`.
    WARN = 2


class Assumption(NamedTuple):
    """`left` compared with `right` as `comparison` says, at the model's `line`."""

    comparison: str
    left: Any
    right: Any
    line: str
    # The file of the code that has made it, and whether that has taken a size as a plain number.
    file: str
    is_pin: bool

    @property
    def doubt(self) -> "Doubt":
        if marks.trust_in(self.file) is not None:
            return Doubt.NONE
        return Doubt.WARN if self.is_pin and not marks.is_third_party(self.file) else Doubt.TRY_LONGER


class Scope:
    """The sizes of one trace. Once it is closed, any that the model has kept act as plain numbers."""

    def __init__(self) -> None:
        self.is_open = True
        self.assumptions: dict[tuple, Assumption] = {}
        self._unknowns: dict[tuple, Unknown] = {}
        # The model may catch an error, and go on by a way that it does not usually take.
        self.refusals: list[ExportError] = []

    def unknown(self, kind: str, operands: tuple, example: Any, from_data: bool, is_natural: bool) -> "Size":
        """The size that is one `Unknown`."""
        made = Unknown(kind, operands, example, from_data, is_natural)
        return Size(self, {(self._unknowns.setdefault((kind, *map(key_of, operands)), made),): 1})

    def refuse(self, problem: str, advice: str = "") -> ExportError:
        """The error to raise for what the model's current line does."""
        self.refusals.append(ExportError(f"onnx.export: {problem}, at {users_line()}. {advice}".strip()))
        return self.refusals[-1]

    def assume(self, comparison: str, left: Any, right: Any, line: str = "", is_pin: bool = False) -> None:
        """Note a comparison that holds for the example, on which the trace depends from the current or another line."""
        frames = model_frames()
        is_only_check = not line and any(map(is_check, frames[:3]))
        if is_only_check and marks.is_library(frames[0].f_globals) and is_check(frames[0]):
            return  # ONNX's operators check their own operands
        if loops := {*_loops_of(left), *_loops_of(right)}:
            # The first turns may differ from the others, and stay outside the loop.
            is_at_start = type(right) is int and right <= 1 and type(left) is Size and _is_a_turn(left)
            for loop in () if is_at_start else loops:
                loop.pin()
            return
        if not is_only_check and not line and (is_from_data(left) or is_from_data(right)):
            raise self.refuse(
                "Python decides by a number that depends on the input's values",
                "The file would decide as for the example every time: use tensor ops such as where",
            )
        file = frames[0].f_code.co_filename if frames else __file__
        made = Assumption(comparison, left, right, line, file, is_pin and not is_only_check)
        known = self.assumptions.get(key := (comparison, key_of(left), key_of(right)))
        if known is None or made.doubt > known.doubt:
            self.assumptions[key] = made._replace(line=line or users_line())

    def close(self) -> None:
        """End the trace. Caches may still hold its sizes, which must not keep the graph alive."""
        self.is_open = False
        for unknown in self._unknowns.values():
            unknown.operands = ()
        self.assumptions, self._unknowns, self.refusals = {}, {}, []


class Size:
    """A sum of `terms`, each a product of unknowns with its whole coefficient. A float is always one unknown."""

    __slots__ = ("scope", "terms")

    def __init__(self, scope: Scope, terms: dict[tuple[Unknown, ...], int]) -> None:
        self.scope, self.terms = scope, terms

    @property
    def example(self) -> Any:
        """What it comes to for the example, or None if that is not known."""
        if any(x.example is None for x in self.unknowns):
            return None
        return sum(count * math.prod(x.example for x in factors) for factors, count in self.terms.items())

    @property
    def unknowns(self) -> list[Unknown]:
        return [x for factors in self.terms for x in factors]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Code that asks `isinstance(n, int)` must go the way that it goes for a number."""
        return float if _is_float(self) else int

    def pinned(self) -> Any:
        """The example's number, to which the trace is limited from here on."""
        if self.scope.is_open:
            self.scope.assume("eq", self, self.example, is_pin=True)
        return self.example

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(pinned(math.trunc(self)))

    def __float__(self) -> float:
        return float(self.pinned())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.pinned(), dtype)

    def __reduce__(self) -> tuple:
        return type(self.example), (self.pinned(),)

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        if not marks.is_library(sys._getframe(1).f_globals):
            self.pinned()  # it is looked up, as in `T in {7, 33}`
        # Unlike the example's hash, this keeps what a cache holds for a size from serving a plain number.
        return hash(key_of(self) if self.scope.is_open else self.example)

    def __repr__(self) -> str:
        return repr(self.example)

    def __format__(self, spec: str) -> str:
        return format(self.example, spec)

    def __neg__(self) -> Any:
        return combined("mul", self, -1)

    def __pos__(self) -> "Size":
        return self

    def __abs__(self) -> Any:
        return combined("max", self, -self)

    def __floor__(self) -> Any:
        return combined("floor", self) if _is_float(self) else self

    def __ceil__(self) -> Any:
        return combined("ceil", self) if _is_float(self) else self

    def __trunc__(self) -> Any:
        return combined("max", self.__floor__(), 0) + combined("min", self.__ceil__(), 0) if _is_float(self) else self

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:
            return round(self.pinned(), digits)
        return combined("round", self) if _is_float(self) else self

    def __divmod__(self, other: Any) -> tuple:
        return combined("floordiv", self, other), combined("mod", self, other)


def is_size(x: Any) -> bool:
    """Whether this is a `Size` of a running trace."""
    return type(x) is Size and x.scope.is_open


def key_of(x: Any) -> Any:
    """Equal for two sizes only if they are equal for every input. Comparing keys assumes nothing."""
    return frozenset(x.terms.items()) if type(x) is Size else (x, float) if type(x) is float else x


def same(x: Any, y: Any) -> bool:
    """Whether two sizes, or two shapes, are equal for every input."""
    if isinstance(x, tuple | list):
        return isinstance(y, tuple | list) and [*map(key_of, x)] == [*map(key_of, y)]
    return key_of(x) == key_of(y)


def is_from_data(x: Any) -> bool:
    """Whether a size depends on the inputs' values, and not only on their shapes."""
    return type(x) is Size and any(unknown.from_data for unknown in x.unknowns)


def is_natural(x: Any) -> bool:
    """Whether a number is sure not to be negative."""
    if type(x) is not Size:
        return x >= 0
    for (first, *others), count in [term for term in x.terms.items() if term[0]]:
        if first.kind == "turn" and not others and count < 0:  # it is least in the last turn
            return is_natural(x + count * (first.operands[0].count - 1 - Size(x.scope, {(first,): 1})))
    return min(x.terms.values()) >= 0 and all(unknown.is_natural for unknown in x.unknowns)


def _loops_of(x: Any) -> list[Any]:
    """The loops on whose turns a size depends."""
    unknowns = x.unknowns if type(x) is Size else []
    inner = [loop for unknown in unknowns for operand in unknown.operands for loop in _loops_of(operand)]
    return inner + [unknown.operands[0] for unknown in unknowns if unknown.kind == "turn"]


def _is_a_turn(x: Size) -> bool:
    return x.unknowns[0].kind == "turn" and x.terms == {(x.unknowns[0],): 1}


def _is_float(x: Any) -> bool:
    return any(type(y.example) is float for y in x.unknowns) if type(x) is Size else type(x) is float


def map_sizes(function: Callable[[Size], Any], x: Any) -> Any:
    """Arguments with `function` applied to each size among them. A container that holds none stays the same object."""
    if type(x) is Size:
        return function(x)
    if not isinstance(x, tuple | list | dict | slice):
        return x
    old = [x.start, x.stop, x.step] if isinstance(x, slice) else list(x.values() if isinstance(x, dict) else x)
    new = [map_sizes(function, item) for item in old]
    if all(map(operator.is_, old, new)):
        return x
    if isinstance(x, dict):
        return dict(zip(x, new, strict=True))
    if isinstance(x, slice) or hasattr(x, "_fields"):
        return type(x)(*new)
    return new if isinstance(x, list) else tuple(new)


def example_of(x: Any) -> Any:
    """Arguments with the example's number for each size. This assumes nothing."""
    return map_sizes(operator.attrgetter("example"), x)


def pinned(x: Any) -> Any:
    """Arguments with each size pinned."""
    return map_sizes(Size.pinned, x)


def has_sizes(x: Any) -> bool:
    """Whether there is a size among these arguments."""
    return map_sizes(lambda _: None, x) is not x


def _terms(x: Any) -> dict:
    return x.terms if type(x) is Size else {(): x}


def _polynomial(scope: Scope, terms: Iterable[tuple[Iterable[Unknown], int]]) -> Any:
    total: dict = {}
    for factors, count in terms:
        ordered = tuple(sorted(factors, key=operator.attrgetter("number")))
        total[ordered] = total.get(ordered, 0) + count
    total = {factors: count for factors, count in total.items() if count}
    return Size(scope, total) if any(total) else total.get((), 0)


def _exact_quotient(scope: Scope, x: Any, y: Any) -> Any:
    """x / y if y is one term that divides each of those of x, or else None."""
    (divisors, by), *others = _terms(y).items()
    terms = []
    for factors, count in _terms(x).items():
        rest = list(factors)
        if others or count % by or any(factors.count(d) < divisors.count(d) for d in divisors):
            return 1 if same(x, y) else None
        for divisor in divisors:
            rest.remove(divisor)
        terms.append((rest, count // by))
    return _polynomial(scope, terms)


def _simplified(scope: Scope, kind: str, x: Any, y: Any) -> Any:
    """An operator of two whole numbers as a polynomial, or None."""
    if kind in ("add", "sub"):
        sign = 1 if kind == "add" else -1
        return _polynomial(scope, [*_terms(x).items(), *((f, sign * count) for f, count in _terms(y).items())])
    if kind == "mul":
        return _polynomial(scope, [(f + g, m * n) for f, m in _terms(x).items() for g, n in _terms(y).items()])
    if kind in ("floordiv", "mod") and not same(y, 0) and (quotient := _exact_quotient(scope, x, y)) is not None:
        return quotient if kind == "floordiv" else 0
    if kind == "pow" and type(y) is int and 0 <= y <= 4:
        return math.prod([x] * y)
    if kind in ("min", "max"):
        for low, high in ((x, y), (y, x)):
            if is_natural(high - low):
                return low if kind == "min" else high
    return None


def _plain_or_size(x: Any) -> Any:
    if type(x) is Size:
        return x if x.scope.is_open else x.example
    x = x.item() if isinstance(x, np.generic) else x
    return int(x) if isinstance(x, int) else x if isinstance(x, float) else NotImplemented


def combined(kind: str, *given: Any) -> Any:
    """The operator or the function `kind` of numbers and sizes."""
    operands, function = tuple(map(_plain_or_size, given)), _FUNCTIONS.get(kind) or getattr(operator, kind)
    if any(x is NotImplemented for x in operands):
        return NotImplemented
    if not (scopes := [x.scope for x in operands if type(x) is Size]):
        return function(*operands)
    are_whole = len(operands) == 2 and not any(map(_is_float, operands))
    if are_whole and (simple := _simplified(scopes[0], kind, *operands)) is not None:
        return simple
    example = None if None in (examples := example_of(operands)) else function(*examples)
    if kind in ("min", "max") and example is not None and any(map(_is_float, operands)):
        example = float(example)
    natural = kind != "sub" and (any if kind == "max" else all)(map(is_natural, operands))
    return scopes[0].unknown(kind, operands, example, any(map(is_from_data, operands)), natural)


def _compared(kind: str, *given: Any) -> Any:
    x, y = map(_plain_or_size, given)
    if y is NotImplemented:
        return y
    holds = getattr(operator, kind)(example_of(x), example_of(y))
    if type(x) is not Size and type(y) is not Size:
        return holds
    found = kind if holds else _OPPOSITE[kind]
    if not _is_float(x) and not _is_float(y):
        low, high = (y, x) if example_of(x) > example_of(y) or found == "ge" else (x, y)
        if same(x, y) or (found != "eq" and is_natural(high - low - (found in ("lt", "gt", "ne")))):
            return holds
    # The library takes short cuts for empty tensors, which change no result.
    if not (same(y, 0) and found in ("ne", "gt") and is_natural(x) and _is_in_library()):
        (x if type(x) is Size else y).scope.assume(found, x, y)
    return holds


def _is_in_library() -> bool:
    return all(marks.is_library(frame.f_globals) for frame in model_frames()[:1])


for _kind in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Size, f"__{_kind}__", lambda x, y, kind=_kind: combined(kind, x, y))
    setattr(Size, f"__r{_kind}__", lambda x, y, kind=_kind: combined(kind, y, x))
for _kind in _OPPOSITE:
    setattr(Size, f"__{_kind}__", lambda x, y, kind=_kind: _compared(kind, x, y))


def extreme_of(kind: str, *numbers: Any) -> Any:
    """`min` or `max` of numbers and sizes, which assumes nothing about which is the larger."""
    is_symbolic = any(map(is_size, numbers)) and all(isinstance(x, int | float) for x in numbers)
    return functools.reduce(functools.partial(combined, kind), numbers) if is_symbolic else _FUNCTIONS[kind](numbers)


def whole(x: Any) -> Any:
    """`int(x)`, which Python lets give no size."""
    return math.trunc(x) if is_size(x) else int(x)
