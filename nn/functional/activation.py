"""Activations."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import autodiff as ad
from autodiff import Tensor, maximum, sigmoid, tanh, where
from autodiff.conventions import pytorch
from autodiff.core import as_operand
from autodiff.dtypes import DType
from autodiff.errors import InputError
from autodiff.ops.casting import listed
from autodiff.ops.declare import accumulating, axis
from autodiff.ops.neural import activation as ops
from autodiff.ops.neural.activation import logsigmoid, softsign, tanhshrink
from autodiff.ops.neural.channels import along_channels
from autodiff.ops.neural.softmax import normalized
from autodiff.ops.routes.records import remembered
from autodiff.ops.tensors.conversion import operands_like
from autodiff.random import draw

__all__ = [
    "celu", "celu_", "cos_minus_x", "elu", "elu_", "gelu", "glu", "gumbel_softmax", "hardshrink", "hardsigmoid",
    "hardswish", "hardtanh", "hardtanh_", "leaky_relu", "leaky_relu_", "log_softmax", "logsigmoid", "max_sigmoid",
    "maxout", "min_sin", "mish", "prelu", "relu", "relu6", "relu_", "rrelu", "rrelu_", "selu", "selu_", "sigmoid",
    "silu", "softmax", "softmin", "softplus", "softshrink", "softsign", "swish", "tanh", "tanhshrink", "threshold",
    "threshold_", "x_plus_sinc",
]  # fmt: skip


def applied(function: Callable, input: Tensor, inplace: bool, *args: Any) -> Tensor:
    """function(input, *args), written into `input` if `inplace`."""
    if inplace:
        return as_operand(input)._update(function, f"{function.__name__.strip('_')}_", args, {})
    return function(input, *args)


def _writing(function: Any) -> Callable[..., Tensor]:
    def overwrite(*args: Any, **kwargs: Any) -> Tensor:
        return function(*args, **kwargs, inplace=True)

    overwrite.__name__, overwrite.__doc__ = f"{function.__name__}_", f"`{function.__name__}`, written into its input."
    signature = inspect.signature(function)
    vars(overwrite)["__signature__"] = signature.replace(parameters=list(signature.parameters.values())[:-1])
    return overwrite


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0)."""
    return applied(ad.relu, input, True) if inplace else ad.relu(input)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """x limited to [0, 6]."""
    return applied(ops.relu6, input, inplace)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """x limited to [min_val, max_val]."""
    if min_val > max_val:
        raise InputError(f"hardtanh: min_val {min_val} exceeds max_val {max_val}")
    return applied(ops.hardtanh, input, inplace, min_val, max_val)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """x where it exceeds `threshold`, and `value` elsewhere."""
    return applied(ops.threshold, input, inplace, threshold, value)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x where it is positive, and negative_slope · x elsewhere."""
    return applied(ops.leaky_relu, input, inplace, negative_slope)


def _shared_or_per_channel(input: Tensor, values: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """The input, and one value or (C,) of them, ready to broadcast with it."""
    values = as_operand(values)
    (x,) = operands_like(values, input)
    if values.shape in ((), (1,)):
        return x, values.reshape(())
    if values.shape != x.shape[1:2]:
        raise InputError(f"{name}: expected one parameter or one per channel of {x.shape}, got shape {values.shape}")
    return x, along_channels(values, x)


@listed
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` of (N, C, *) with learned slopes: one in all, or (C,)."""
    return ops.leaky_relu(*_shared_or_per_channel(input, weight, "prelu"))


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """`leaky_relu` with slopes drawn uniformly from [lower, upper) in training, and their mean otherwise."""
    if lower > upper:
        raise InputError(f"rrelu: lower {lower} exceeds upper {upper}")
    slope = ad.rand_like(input) * (upper - lower) + lower if training else (lower + upper) / 2
    return applied(ops.leaky_relu, input, inplace, slope)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where it is positive, and alpha · (exp(x) - 1) elsewhere."""
    return applied(ops.elu, input, inplace, alpha)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, with the two constants that keep the mean 0 and the variance 1."""
    return applied(ops.selu, input, inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where it is positive, and alpha · (exp(x / alpha) - 1) elsewhere: its slope is continuous."""
    if alpha == 0:
        raise InputError("celu: alpha cannot be 0")
    return applied(ops.celu, input, inplace, alpha)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x · Φ(x), where Φ is the normal distribution function or, with `approximate="tanh"`, a fit to it."""
    if approximate not in ("none", "tanh"):
        raise InputError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    return ops.gelu(input) if approximate == "none" else ops.gelu_tanh(input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x · sigmoid(x)."""
    return applied(ops.silu, input, True) if inplace else ops.silu(input)


def swish(input: Tensor, beta: Tensor | float = 1.0) -> Tensor:
    """x · sigmoid(beta · x) of (N, C, *). `beta` is a number, or a tensor with one value or (C,) of them."""
    operands = _shared_or_per_channel(input, beta, "swish") if isinstance(beta, Tensor) else (input, beta)
    return ops.swish(*operands)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x · tanh(softplus(x))."""
    return applied(ops.mish, input, inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """relu6(x + 3) / 6."""
    return applied(ops.hardsigmoid, input, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x · relu6(x + 3) / 6."""
    return applied(ops.hardswish, input, inplace)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta · x)) / beta, and x itself where beta · x exceeds `threshold`."""
    if beta == 0:
        raise InputError("softplus: beta cannot be 0")
    return ops.softplus(input, beta, threshold)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """0 where |x| ≤ lambd, and x elsewhere."""
    return ops.hardshrink(input, lambd)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """x moved towards 0 by `lambd`, and no further than 0."""
    if lambd < 0:
        raise InputError(f"softshrink: lambd cannot be negative, got {lambd}")
    return ops.softshrink(input, lambd)


@accumulating
def cos_minus_x(input: Tensor) -> Tensor:
    """cos(x) - x. It and the next three come from the search of Ramachandran, Zoph and Le (2017)."""
    return ad.cos(input) - input


def min_sin(input: Tensor) -> Tensor:
    """min(x, sin(x))."""
    return where(as_operand(input) < 0, input, ad.sin(input))


def max_sigmoid(input: Tensor) -> Tensor:
    """max(x, sigmoid(x))."""
    return maximum(input, sigmoid(input))


@accumulating
def x_plus_sinc(input: Tensor) -> Tensor:
    """x + sin(x) / x, which is 1 at 0."""
    x = as_operand(input)
    # Near 0 the quotient's slope cancels, so its series stands in.
    series = 1 - x * x / 6 * (1 - x * x / 20 * (1 - x * x / 42 * (1 - x * x / 72)))
    return x + where(abs(x) < 0.1, series, ad.sin(x) / x)


def _check_divides(x: Tensor, dim: int, pieces: int, name: str) -> int:
    dim = axis(dim, x.ndim, name)
    if not x.ndim or pieces < 1 or x.shape[dim] % pieces:
        raise InputError(f"{name}: dim {dim} of shape {x.shape} does not divide by {pieces}")
    return dim


@remembered
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of `dim`, times the sigmoid of the second."""
    x = as_operand(input)
    dim = _check_divides(x, dim, 2, "glu")
    half = x.shape[dim] // 2
    return ops.glu(x.narrow(dim, 0, half), x.narrow(dim, half, half))


def maxout(input: Tensor, pieces: int, dim: int = -1) -> Tensor:
    """The largest of each run of `pieces` values along `dim`, which shrinks by that factor."""
    x = as_operand(input)
    dim = _check_divides(x, dim, pieces, "maxout")
    return x.unflatten(dim, (x.shape[dim] // pieces, pieces)).amax(dim + 1)


def _softmax(x: Tensor, dim: int | None, stacklevel: int, dtype: DType, temperature: float, name: str) -> Tensor:
    if not isinstance(stacklevel, int):
        raise TypeError(f"{name}: pass the dtype by keyword")
    if not temperature > 0:
        raise InputError(f"{name}: the temperature must be positive, got {temperature}")
    x = x if isinstance(x, Tensor) else as_operand(x)
    # PyTorch guesses an axis, which is taken where it is the last one or the channels.
    if dim is None and x.ndim == 3:
        if not pytorch.lenient_layers:
            raise InputError(f"{name}: say which dim of shape {x.shape} holds the classes")
        warnings.warn(f"{name} has no dim, so it takes axis 0 of shape {x.shape}", stacklevel=stacklevel)
        dim = 0
    x = x if dtype is None else x.to(dtype)
    x = x if temperature == 1 else x / temperature
    x = x * -1.0 if name == "softmin" else x
    return normalized(x, min(x.ndim - 1, 1) if dim is None else dim, name == "log_softmax")


@remembered
def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType = None, *, temperature: float = 1.0
) -> Tensor:
    """exp(x / temperature), scaled to sum to 1 along `dim`."""
    return _softmax(input, dim, _stacklevel, dtype, temperature, "softmax")


def softmin(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType = None, *, temperature: float = 1.0
) -> Tensor:
    """`softmax` of -x: the Gibbs distribution of energies x."""
    return _softmax(input, dim, _stacklevel, dtype, temperature, "softmin")


@remembered
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType = None, *, temperature: float = 1.0
) -> Tensor:
    """The logarithm of `softmax`, accurate where that underflows."""
    return _softmax(input, dim, _stacklevel, dtype, temperature, "log_softmax")


@accumulating
def gumbel_softmax(logits: Tensor, tau: float = 1.0, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """A draw from softmax(logits), relaxed at temperature `tau`. `eps` has no effect.

    If `hard`, the value is one-hot, and the gradient is that of the relaxed draw.
    """
    x = as_operand(logits)
    (noise,) = operands_like(x, draw(lambda rng, shape: rng.gumbel(size=shape), x.shape, device=x.device))
    soft = softmax(x + noise, dim, temperature=tau)
    if not hard:
        return soft
    return ad.zeros_like(soft).scatter(dim, soft.argmax(dim, True), 1.0) + (soft - soft.detach())


relu_, hardtanh_, threshold_, leaky_relu_ = map(_writing, (relu, hardtanh, threshold, leaky_relu))
rrelu_, elu_, selu_, celu_ = map(_writing, (rrelu, elu, selu, celu))
