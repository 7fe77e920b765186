"""What Python's and NumPy's functions of numbers mean in a kernel, and the operators of pointers and vectors.

Numba's own forms of these functions would each start its whole compiler.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.kernels.cpu.simd.codegen import INT64, Lanes, call_llvm
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, emitter
from autodiff.kernels.cpu.simd.vectors import lanewise


def _min(x: Any, y: Any) -> Any:
    return y if y < x else x


def _max(x: Any, y: Any) -> Any:
    return y if y > x else x


def _maximum(x: Any, y: Any) -> Any:
    return y if y > x or y != y else x


def _isnan(x: float) -> bool:
    return x != x


def _of_float(name: str) -> Callable:
    return emitter(lambda builder, x: call_llvm(builder, f"llvm.{name}.{x.type.intrinsic_name}", x.type, x))


@emitter
def _abs(builder: Builder, x: Any) -> Any:
    if isinstance(x, Int):
        return (x < 0).pick(x * -1, x)
    return abs(x) if isinstance(x, Lanes) else _of_float("fabs")(builder, x)


@emitter
def _int(builder: Builder, x: Any) -> Int:
    return x if isinstance(x, Int) else Int(builder, builder.fptosi(x, INT64))


SCALAR_FUNCTIONS: dict[Callable, Callable] = {
    abs: _abs,
    int: _int,
    min: _min,
    max: _max,
    np.maximum: _maximum,
    np.isnan: _isnan,
    np.floor: _of_float("floor"),
    math.sqrt: _of_float("sqrt"),
}


@emitter
def _forward(builder: Builder, pointer: Address, distance: Int) -> Address:
    return pointer + distance


@emitter
def _back(builder: Builder, pointer: Address, distance: Int) -> Address:
    return pointer + distance * -1


POINTER_OPERATORS = {operator.add: _forward, operator.iadd: _forward, operator.sub: _back, operator.isub: _back}


@emitter
def _get(builder: Builder, pointer: Address, index: Int) -> Any:
    return (pointer + index).get()


@emitter
def _set(builder: Builder, pointer: Address, index: Int, number: Any) -> None:
    (pointer + index).set(number.value if isinstance(number, Int) else number)


# Numba indexes the other pointers itself.
NARROW_POINTER_OPERATORS = POINTER_OPERATORS | {operator.getitem: _get, operator.setitem: _set}


def _on_lanes(symbol: Callable) -> Callable:
    return lanewise(lambda *vectors: symbol(*vectors))


VECTOR_OPERATORS: dict[Callable, Callable] = {}
for _name in ("add", "sub", "mul", "truediv", "and", "or", "lt", "le", "gt", "ge", "eq", "ne", "neg", "invert"):
    _plain = getattr(operator, f"__{_name}__")
    VECTOR_OPERATORS |= dict.fromkeys([_plain, getattr(operator, f"i{_name}", _plain)], _on_lanes(_plain))
