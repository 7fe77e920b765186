"""Elementwise ops. Each is its own formula, run on values, so only the atoms need forms.

A few activations have forms all the same, since runtimes fuse those nodes with their neighbours.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.core import OPS
from autodiff.onnx.forms.table import FORMS, form
from autodiff.onnx.graph import BOOL, INT64, NoForm, Value, floor_divide, remainder, where


def extreme(x: Value, y: Value, largest: bool) -> Value:
    """The larger or the smaller of two values."""
    if x.is_float:
        return x.op("Max" if largest else "Min", y)
    return where(x > y if largest else x < y, x, y)


def _log1p(x: Value) -> Value:
    # Dividing by what 1 + x was rounded to gives back the digits that it lost.
    total = x + 1
    return where((total == 1) | (total == math.inf), x, total.op("Log") * (x / (total - 1)))


def _expm1(x: Value) -> Value:
    half = (x * 0.5).op("Tanh")
    return where(abs(x) < 1, 2 * half / (1 - half), x.op("Exp") - 1)


def _signbit(x: Value) -> Value:
    return (x < 0) | (1 / x < 0) if x.is_float else x < 0


def _atan2(y: Value, x: Value) -> Value:
    angle = where((y == 0) & (x == 0), 0, (y / x).op("Atan"))
    return where(_signbit(x), angle + where(_signbit(y), -math.pi, math.pi, x.dtype), angle)


def _hypot(x: Value, y: Value) -> Value:
    large, small = abs(x).op("Max", abs(y)), abs(x).op("Min", abs(y))
    ratio = where(large == small, 1, small / large)
    return large * (1 + ratio * ratio).op("Sqrt")


def _as_node(kind: str) -> Callable[..., Value]:
    return lambda x, *others: x.op(kind, *others)


def _rounded(kind: str) -> Callable[[Value], Value]:
    return lambda x: x.op(kind) if x.is_float else x


def _truncated(x: Value) -> Value:
    return where(x < 0, x.op("Ceil"), x.op("Floor")) if x.is_float else x


_SAME_NAME = "sqrt exp log sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh sigmoid erf sign pow"
_ATOMS: dict[str, Callable[..., Value]] = {
    **{name: _as_node(name.title()) for name in _SAME_NAME.split()},
    **{name: _rounded(name.title()) for name in ("floor", "ceil", "round")},
    "where": where,
    "maximum": functools.partial(extreme, largest=True),
    "minimum": functools.partial(extreme, largest=False),
    "zero": lambda x: x.like(0).expand(*x.shape),
    "conj": lambda x: x,
    "isreal": lambda x: x.graph.constant(True).expand(*x.shape),
    "floor_divide": floor_divide,
    "truncated_divide": lambda x, y: _truncated(x / y),
    "remainder": remainder,
    "fmod": lambda x, y: x.op("Mod", y, fmod=1) if x.is_float else x - x / y * y,
    "bitwise_xor": lambda x, y: x ^ y,
    "bitwise_left_shift": lambda x, y: x * x.like(2).op("Pow", y),
    "bitwise_right_shift": lambda x, y: floor_divide(x, x.like(2).op("Pow", y)),
    "copysign": lambda x, y: abs(x) * where(_signbit(y), -1, 1, x.dtype),
    "signbit": _signbit,
    "isinf": lambda x: abs(x) == math.inf if x.is_float else x != x,
    "log2": lambda x: x.op("Log") / math.log(2),
    "log10": lambda x: x.op("Log") / math.log(10),
    "exp2": lambda x: x.like(2).op("Pow", x),
    "log1p": _log1p,
    "expm1": _expm1,
    "erfc": lambda x: 1 - x.op("Erf"),
    "atan2": _atan2,
    "hypot": _hypot,
}


def _atom(name: str, like: Value, *operands: Any) -> Value:
    if name not in _ATOMS:
        raise NoForm
    return _ATOMS[name](*[x if type(x) is Value else like.like(x) for x in operands])


def formula_form(op: Any) -> Callable[..., Value]:
    """The form that an elementwise op's own formula gives."""

    def run(*values: Value, dtype: Any = None) -> Value:
        conditions = op.inputs[0] == "condition"
        # Beside 16-bit floats, numbers are float32.
        like = min(values[conditions:], key=lambda x: (not x.shape, x.dtype.itemsize))
        namespace: dict[str, Any] = {name: functools.partial(_atom, name, like) for name in op.formula.atoms}
        exec(op.formula.source, namespace)
        return namespace["formula"](*values[:conditions], *map(like.like, values[conditions:]))

    return run


def _node_for(name: str, make: Callable[..., Value], since: int = 0) -> None:
    """Let `make` serve for floats from an opset on, where it is given the op's other inputs as numbers."""

    def run(x: Value, *others: Value) -> Value:
        numbers = [y.scalar for y in others]
        if x.is_float and x.dtype.itemsize < 8 and x.graph.opset >= since and None not in numbers:
            return make(x, *numbers)
        return formula_form(OPS[name])(x, *others)

    FORMS[name] = run


def _gelu(x: Value) -> Value:
    return x.op("Gelu") if x.graph.opset >= 20 else x * ((x / math.sqrt(2)).op("Erf") + 1) * 0.5


def _clip(x: Value, low: float, high: float) -> Value:
    return x.op("Clip", low, high)


_node_for("relu", lambda x: x.op("Relu"))
_node_for("relu6", lambda x: _clip(x, 0, 6))
_node_for("clamp", _clip)
_node_for("hardtanh", _clip)
_node_for("leaky_relu", lambda x, slope: x.op("LeakyRelu", alpha=float(slope)))
_node_for("elu", lambda x, alpha: x.op("Elu", alpha=float(alpha)))
_node_for("selu", lambda x: x.op("Selu"))
_node_for("gelu", _gelu)
_node_for("gelu_tanh", lambda x: x.op("Gelu", approximate="tanh"), since=20)
_node_for("hardsigmoid", lambda x: x.op("HardSigmoid", alpha=1 / 6))
_node_for("hardswish", lambda x: x.op("HardSwish"), since=14)
_node_for("mish", lambda x: x.op("Mish"), since=18)


@form("cast")
def _cast(x: Value, *, dtype: np.dtype) -> Value:
    return x.to(dtype)


@form("ordered", "transfer", "watched")
def _unchanged(x: Value, **_: Any) -> Value:
    return x


@form("checked_labels")
def _labels(labels: Value, **_: Any) -> Value:
    return labels.to(INT64)


@form("one_hot")
def _one_hot(labels: Value, *, count: Any) -> Value:
    return (labels.to(INT64).unsqueeze(-1) == labels.graph.arange(count)).to(INT64)


@form("any_or_all")
def _any_or_all(x: Value, *, dims: tuple[int, ...], keepdim: bool, every: bool) -> Value:
    hits = (~x.to(BOOL) if every else x.to(BOOL)).to(INT64).reduce("Sum", dims, keepdim)
    return hits == 0 if every else hits > 0
