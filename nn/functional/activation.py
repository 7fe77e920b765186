"""Activations. Each elementwise one is a single formula, so a large input takes one kernel each way."""

import math
from collections.abc import Callable
from typing import Any

import autodiff as ad
from autodiff import Tensor, erfc, exp, expm1, log1p, maximum, minimum, sigmoid, tanh, where
from autodiff.core.tensor import as_operand
from autodiff.ops.declare import axis
from autodiff.ops.elementwise import elementwise
from autodiff.ops.tensors.conversion import operands_like

from .spatial import along_channels

__all__ = [
    "celu", "celu_", "cos_minus_x", "elu", "elu_", "gelu", "glu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh",
    "hardtanh_", "leaky_relu", "leaky_relu_", "logsigmoid", "max_sigmoid", "maxout", "min_sin", "mish", "prelu", "relu",
    "relu6", "relu_", "rrelu", "rrelu_", "selu", "selu_", "sigmoid", "silu", "softplus", "softshrink", "softsign",
    "swish", "tanh", "tanhshrink", "threshold", "threshold_", "x_plus_sinc",
]  # fmt: skip

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def applied(function: Callable, input: Tensor, inplace: bool, *args: Any) -> Tensor:
    """function(input, *args), written into `input` if `inplace`."""
    if inplace:
        return as_operand(input)._update(function, f"{function.__name__.strip('_')}_", args, {})
    return function(input, *args)


def _writing(function: Any) -> Callable[..., Tensor]:
    def overwrite(*args: Any, **kwargs: Any) -> Tensor:
        return function(*args, **kwargs, inplace=True)

    overwrite.__name__, overwrite.__doc__ = f"{function.__name__}_", f"`{function.__name__}`, written into its input."
    return overwrite


def _between(x: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(x, low), high)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0)."""
    return applied(ad.relu, input, True) if inplace else ad.relu(input)


@elementwise(x=lambda g, out: where((out <= 0) | (out >= 6), 0, g), result="same")
def _relu6(x: Any) -> Any:
    return _between(x, 0, 6)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """x limited to [0, 6]."""
    return applied(_relu6, input, inplace)


@elementwise(x=lambda g, out, low, high: where((out <= low) | (out >= high), 0, g), result="same")
def _hardtanh(x: Any, low: Any, high: Any) -> Any:
    return _between(x, low, high)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """x limited to [min_val, max_val]."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val {min_val} exceeds max_val {max_val}")
    return applied(_hardtanh, input, inplace, min_val, max_val)


@elementwise(x=lambda g, x, limit: where(x <= limit, 0, g), result="same")
def _threshold(x: Any, limit: Any, value: Any) -> Any:
    return where(x <= limit, value, x)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """x where it exceeds `threshold`, and `value` elsewhere."""
    return applied(_threshold, input, inplace, threshold, value)


@elementwise(x=lambda g, x, slope: where(x > 0, g, g * slope), slope=lambda g, x: where(x > 0, 0, g * x))
def _leaky_relu(x: Any, slope: Any) -> Any:
    return where(x > 0, x, x * slope)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x where it is positive, and negative_slope · x elsewhere."""
    return applied(_leaky_relu, input, inplace, negative_slope)


def _shared_or_per_channel(input: Tensor, values: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """The input, and one value or (C,) of them, ready to broadcast with it."""
    values = as_operand(values)
    (x,) = operands_like(values, input)
    if values.shape in ((), (1,)):
        return x, values.reshape(())
    if values.shape != x.shape[1:2]:
        raise ValueError(f"{name}: expected one parameter or one per channel of {x.shape}, got shape {values.shape}")
    return x, along_channels(values, x)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` of (N, C, *) with learned slopes: one in all, or (C,)."""
    return _leaky_relu(*_shared_or_per_channel(input, weight, "prelu"))


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """`leaky_relu` with slopes drawn uniformly from [lower, upper) in training, and their mean otherwise."""
    if lower > upper:
        raise ValueError(f"rrelu: lower {lower} exceeds upper {upper}")
    slope = ad.rand_like(input) * (upper - lower) + lower if training else (lower + upper) / 2
    return applied(_leaky_relu, input, inplace, slope)


@elementwise(x=lambda g, x, alpha: where(x > 0, g, g * alpha * exp(x)))
def _elu(x: Any, alpha: Any) -> Any:
    return where(x > 0, x, alpha * expm1(x))


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where it is positive, and alpha · (exp(x) - 1) elsewhere."""
    return applied(_elu, input, inplace, alpha)


@elementwise(x=lambda g, x: SELU_SCALE * where(x > 0, g, g * SELU_ALPHA * exp(x)))
def _selu(x: Any) -> Any:
    return SELU_SCALE * _elu(x, SELU_ALPHA)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, with the two constants that keep the mean 0 and the variance 1."""
    return applied(_selu, input, inplace)


@elementwise(x=lambda g, x, alpha: where(x > 0, g, g * exp(x / alpha)))
def _celu(x: Any, alpha: Any) -> Any:
    return where(x > 0, x, alpha * expm1(x / alpha))


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where it is positive, and alpha · (exp(x / alpha) - 1) elsewhere: its slope is continuous."""
    if alpha == 0:
        raise ValueError("celu: alpha cannot be 0")
    return applied(_celu, input, inplace, alpha)


def _gelu_slope(x: Any, out: Any) -> Any:
    """Φ(x) + x · φ(x). Φ is out / x, far cheaper than a second erfc; near 0 the slope's series stands in."""
    peak, square = (2 * math.pi) ** -0.5, x * x
    series = 0.5 + peak * x * (2 - square * (2 / 3 - square * (3 / 20 - square * (1 / 42))))
    return where(abs(x) < 0.03, series, out / x + peak * x * exp(-0.5 * square))


@elementwise(x=lambda g, x, out: g * _gelu_slope(x, out))
def _gelu(x: Any) -> Any:
    # 1 + erf would cancel in the negative tail.
    return x * (0.5 * erfc(x * -math.sqrt(0.5)))


_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _gelu_gate(x: Any) -> Any:
    """(1 + tanh(u)) / 2 as sigmoid(2u), which does not cancel."""
    return sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))


def _gelu_tanh_slope(x: Any) -> Any:
    x = _between(x, -30, 30)  # the gate is saturated beyond, where x² could overflow
    gate = _gelu_gate(x)
    return gate + gate * (1 - gate) * x * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x)


@elementwise(x=lambda g, x: g * _gelu_tanh_slope(x))
def _gelu_tanh(x: Any) -> Any:
    return x * _gelu_gate(x)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x · Φ(x), where Φ is the normal distribution function or, with `approximate="tanh"`, a fit to it."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    return _gelu(input) if approximate == "none" else _gelu_tanh(input)


def _silu_slope(x: Any) -> Any:
    gate = sigmoid(x)
    return gate * (1 + x * (1 - gate))


@elementwise(x=lambda g, x: g * _silu_slope(x))
def _silu(x: Any) -> Any:
    return x * sigmoid(x)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x · sigmoid(x)."""
    return applied(_silu, input, inplace)


@elementwise(
    x=lambda g, x, beta: g * _silu_slope(beta * x),
    beta=lambda g, x, beta: g * (x * sigmoid(beta * x)) * (x * sigmoid(-beta * x)),
)
def _swish(x: Any, beta: Any) -> Any:
    return x * sigmoid(beta * x)


def swish(input: Tensor, beta: Tensor | float = 1.0) -> Tensor:
    """x · sigmoid(beta · x) of (N, C, *). `beta` is a number, or a tensor with one value or (C,) of them."""
    return _swish(*_shared_or_per_channel(input, beta, "swish")) if isinstance(beta, Tensor) else _swish(input, beta)


def _mish_gate(x: Any) -> Any:
    """tanh(softplus(x)), from one exponential."""
    rise = sigmoid(x) * (2 - sigmoid(x))
    return rise / (2 - rise)


def _mish_slope(x: Any) -> Any:
    gate = _mish_gate(x)
    return gate + x * sigmoid(x) * (1 - gate * gate)


@elementwise(x=lambda g, x: g * _mish_slope(x))
def _mish(x: Any) -> Any:
    return x * _mish_gate(x)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x · tanh(softplus(x))."""
    return applied(_mish, input, inplace)


@elementwise(x=lambda g, x: where(abs(x) >= 3, 0, g / 6))
def _hardsigmoid(x: Any) -> Any:
    return _between(x + 3, 0, 6) * (1 / 6)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """relu6(x + 3) / 6."""
    return applied(_hardsigmoid, input, inplace)


@elementwise(x=lambda g, x: where(x <= -3, 0, where(x >= 3, g, g * (x * (1 / 3) + 0.5))))
def _hardswish(x: Any) -> Any:
    return x * _hardsigmoid(x)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x · relu6(x + 3) / 6."""
    return applied(_hardswish, input, inplace)


@elementwise(x=lambda g, x: g * sigmoid(-x))
def logsigmoid(x: Any) -> Any:
    """log(sigmoid(x)), accurate for either sign."""
    return minimum(x, 0) - log1p(exp(-abs(x)))


@elementwise(x=lambda g, x, beta, limit: where(beta * x > limit, g, g * sigmoid(beta * x)))
def _softplus(x: Any, beta: Any, limit: Any) -> Any:
    return where(beta * x > limit, x, -logsigmoid(-beta * x) / beta)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta · x)) / beta, and x itself where beta · x exceeds `threshold`."""
    if beta == 0:
        raise ValueError("softplus: beta cannot be 0")
    return _softplus(input, beta, threshold)


@elementwise(x=lambda g, x: g / (1 + abs(x)) / (1 + abs(x)))
def softsign(x: Any) -> Any:
    """x / (1 + |x|)."""
    return x / (1 + abs(x))


@elementwise(x=lambda g, x: g * tanh(x) * tanh(x))
def tanhshrink(x: Any) -> Any:
    """x - tanh(x), accurate near 0."""
    # Lambert's continued fraction for x / tanh(x) - 1.
    excess: Any = 0
    for odd in (13, 11, 9, 7, 5, 3):
        excess = x * x / (odd + excess)
    return where(abs(x) < 0.25, excess * tanh(x), x - tanh(x))


@elementwise(x=lambda g, x, width: where(abs(x) <= width, 0, g))
def _hardshrink(x: Any, width: Any) -> Any:
    return where(abs(x) <= width, 0, x)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """0 where |x| ≤ lambd, and x elsewhere."""
    return _hardshrink(input, lambd)


@elementwise(x=lambda g, x, width: where(abs(x) <= width, 0, g))
def _softshrink(x: Any, width: Any) -> Any:
    return x - _between(x, -width, width)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """x moved towards 0 by `lambd`, and no further than 0."""
    if lambd < 0:
        raise ValueError(f"softshrink: lambd cannot be negative, got {lambd}")
    return _softshrink(input, lambd)


def cos_minus_x(input: Tensor) -> Tensor:
    """cos(x) - x. It and the next three come from the search of Ramachandran, Zoph and Le (2017)."""
    return ad.cos(input) - input


def min_sin(input: Tensor) -> Tensor:
    """min(x, sin(x))."""
    return where(as_operand(input) < 0, input, ad.sin(input))


def max_sigmoid(input: Tensor) -> Tensor:
    """max(x, sigmoid(x))."""
    return maximum(input, sigmoid(input))


def x_plus_sinc(input: Tensor) -> Tensor:
    """x + sin(x) / x, which is 1 at 0."""
    x = as_operand(input)
    # Near 0 the quotient's slope cancels, so its series stands in.
    series = 1 - x * x / 6 * (1 - x * x / 20 * (1 - x * x / 42 * (1 - x * x / 72)))
    return x + where(abs(x) < 0.1, series, ad.sin(x) / x)


@elementwise(x=lambda g, gate: g * sigmoid(gate), gate=lambda g, x, gate: g * x * sigmoid(gate) * sigmoid(-gate))
def _gated(x: Any, gate: Any) -> Any:
    return x * sigmoid(gate)


def _check_divides(x: Tensor, dim: int, pieces: int, name: str) -> int:
    dim = axis(dim, x.ndim, name)
    if not x.ndim or pieces < 1 or x.shape[dim] % pieces:
        raise ValueError(f"{name}: dim {dim} of shape {x.shape} does not divide by {pieces}")
    return dim


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of `dim`, times the sigmoid of the second."""
    x = as_operand(input)
    dim = _check_divides(x, dim, 2, "glu")
    half = x.shape[dim] // 2
    return _gated(x.narrow(dim, 0, half), x.narrow(dim, half, half))


def maxout(input: Tensor, pieces: int, dim: int = -1) -> Tensor:
    """The largest of each run of `pieces` values along `dim`, which shrinks by that factor."""
    x = as_operand(input)
    dim = _check_divides(x, dim, pieces, "maxout")
    return x.unflatten(dim, (x.shape[dim] // pieces, pieces)).amax(dim + 1)


relu_, hardtanh_, threshold_, leaky_relu_ = map(_writing, (relu, hardtanh, threshold, leaky_relu))
rrelu_, elu_, selu_, celu_ = map(_writing, (rrelu, elu, selu, celu))
