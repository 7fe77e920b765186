"""Python's arithmetic and bitwise operators, and their named forms."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.core.elementwise import elementwise
from autodiff.core.tensor import Tensor
from autodiff.ops.declare import in_place, method, op
from autodiff.ops.selection import where

__all__ = [
    *("abs", "add", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "conj", "div", "exp", "log", "mul"),
    *("neg", "pow", "reciprocal", "sign", "sqrt", "square", "sub"),
]


def bind_operator(name: str, function: Callable) -> None:
    """Make a function of two tensors the operator `name`, its reflection and its in-place form."""
    method(function, f"__{name}__")
    method(lambda y, x: function(x, y), f"__r{name}__")
    in_place(function, f"__i{name}__")


@elementwise(x=lambda g: zero(g), atom=True, result="same")
def zero(x: Any) -> Any:
    """0 for each element: the rule of a step function."""
    return np.zeros_like(x)


@elementwise(x=lambda g: g, y=lambda g: g, result="same")
def _add(x: Any, y: Any) -> Any:
    return x + y


@elementwise(x=lambda g: g, y=lambda g: -g, result="same")
def _sub(x: Any, y: Any) -> Any:
    return x - y


@elementwise(x=lambda g, y: g * y, y=lambda g, x: g * x, result="same")
def _mul(x: Any, y: Any) -> Any:
    return x * y


@elementwise(x=lambda g, y: g / y, y=lambda g, x, y: -g * (x / y / y))
def _div(x: Any, y: Any) -> Any:
    return x / y


@in_place
@op
def add(input: Tensor, other: Any, *, alpha: Any = 1) -> Tensor:
    """input + alpha * other, broadcast."""
    return _add(input, other if type(alpha) is int and alpha == 1 else other * alpha)


@in_place
@op
def sub(input: Tensor, other: Any, *, alpha: Any = 1) -> Tensor:
    """input - alpha * other, broadcast."""
    return _sub(input, other if type(alpha) is int and alpha == 1 else other * alpha)


@in_place
@op
def mul(input: Tensor, other: Any) -> Tensor:
    """input * other, broadcast."""
    return _mul(input, other)


@in_place
@op
def div(input: Tensor, other: Any) -> Tensor:
    """input / other, broadcast; integers give floats."""
    return _div(input, other)


@in_place
@method
@elementwise(x=lambda g: -g, result="same")
def neg(x: Any) -> Any:
    """-x."""
    return -x


@method
@elementwise(x=lambda g: conj(g), atom=True, result="same")
def conj(x: Any) -> Any:
    """The complex conjugate of each element."""
    return np.conjugate(x)


@in_place
@method
@elementwise(x=lambda g: zero(g), atom=True, result="same")
def sign(x: Any) -> Any:
    """-1, 0 or 1 for each element."""
    return np.sign(x)


@in_place
@method
@elementwise(x=lambda g, x: g * conj(sign(x)), result="same")
def abs(x: Any) -> Any:
    """The magnitude of each element; its slope at 0 is 0."""
    return x.__abs__()


@in_place
@method
@elementwise(x=lambda g, x: g * (2 * x), result="same")
def square(x: Any) -> Any:
    """x * x."""
    return x * x


@in_place
@method
@elementwise(x=lambda g, out: -g * out * out)
def reciprocal(x: Any) -> Any:
    """1 / x."""
    return 1 / x


@in_place
@method
@elementwise(x=lambda g, out: g / (2 * out), atom=True)
def sqrt(x: Any) -> Any:
    """The square root of each element."""
    return np.sqrt(x)


@in_place
@method
@elementwise(x=lambda g, out: g * out, atom=True)
def exp(x: Any) -> Any:
    """e to the power of each element."""
    return np.exp(x)


@in_place
@method
@elementwise(x=lambda g, x: g / x, atom=True)
def log(x: Any) -> Any:
    """The natural logarithm of each element."""
    return np.log(x)


@elementwise(
    x=lambda g, x, y: where((y == 0) & (x == 0), 0, g * y * x ** (y - 1)),
    y=lambda g, x, y, out: where((x == 0) & (y >= 0), 0, g * out * log(x)),
    atom=True,
    result="same",
)
def _pow(x: Any, y: Any) -> Any:
    return np.power(x, y)


_SIMPLE_POWERS: dict[float, Callable] = {2: square, 3: lambda x: square(x) * x, 0.5: sqrt, -1: reciprocal}


@in_place
@method
def pow(input: Any, exponent: Any) -> Tensor:
    """input ** exponent, broadcast."""
    simple = type(exponent) in (int, float) and exponent in _SIMPLE_POWERS
    if simple and isinstance(input, Tensor) and input._data.dtype.kind == "f":
        return _SIMPLE_POWERS[exponent](input)
    return _pow(input, exponent)


@method
@elementwise(result="same")
def bitwise_and(x: Any, y: Any) -> Any:
    """x & y, for bool and integer tensors."""
    return x & y


@method
@elementwise(result="same")
def bitwise_or(x: Any, y: Any) -> Any:
    """x | y, for bool and integer tensors."""
    return x | y


@method
@elementwise(atom=True, result="same")
def bitwise_xor(x: Any, y: Any) -> Any:
    """x ^ y, for bool and integer tensors."""
    return x ^ y


@method
@elementwise(result="same")
def bitwise_not(x: Any) -> Any:
    """~x, for bool and integer tensors."""
    return ~x


for _name, _function in {"add": _add, "sub": _sub, "mul": _mul, "truediv": _div, "pow": pow}.items():
    bind_operator(_name, _function)
for _name, _function in {"and": bitwise_and, "or": bitwise_or, "xor": bitwise_xor}.items():
    bind_operator(_name, _function)
method(neg, "__neg__")
method(abs, "__abs__")
method(bitwise_not, "__invert__")
method(lambda x: x, "__pos__")
# So that `array * tensor` comes to the reflected operators.
Tensor.__array_ufunc__ = None  # type: ignore[attr-defined]
