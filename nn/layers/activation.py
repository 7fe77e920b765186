"""Activations as layers. `nn.functional` has the formula of each."""

from collections.abc import Callable, Sequence

import autodiff as ad
from autodiff import Tensor
from autodiff.devices import Device
from autodiff.dtypes import DType

from .. import functional as F
from ..init import constant_, new_parameter, ones_
from ..module import Module
from .base import FunctionLayer
from .linear import Linear

__all__ = [
    "ActivationEnsemble", "CELU", "CosMinusX", "ELU", "GELU", "GLU", "Hardshrink", "Hardsigmoid", "Hardswish",
    "Hardtanh", "LeakyReLU", "LogSigmoid", "LogSoftmax", "MaxSigmoid", "Maxout", "MinSin", "Mish", "PReLU", "RReLU",
    "ReLU", "ReLU6", "SELU", "SiLU", "Sigmoid", "Sine", "Softmax", "Softmax2d", "Softmin", "Softplus", "Softshrink",
    "Softsign", "Swish", "Tanh", "Tanhshrink", "Threshold", "XPlusSinc",
]  # fmt: skip


class _Plain(FunctionLayer):
    """An activation without settings."""

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input)


class _MayOverwrite(FunctionLayer):
    """An activation whose only setting is whether it writes into its input."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.inplace)


class Sigmoid(_Plain, function=F.sigmoid):
    """1 / (1 + exp(-x))."""


class Tanh(_Plain, function=F.tanh):
    """The hyperbolic tangent."""


class LogSigmoid(_Plain, function=F.logsigmoid):
    """log(sigmoid(x))."""


class Softsign(_Plain, function=F.softsign):
    """x / (1 + |x|)."""


class Tanhshrink(_Plain, function=F.tanhshrink):
    """x - tanh(x)."""


class Sine(_Plain, function=ad.sin):
    """sin(x)."""


class CosMinusX(_Plain, function=F.cos_minus_x):
    """cos(x) - x."""


class MinSin(_Plain, function=F.min_sin):
    """min(x, sin(x))."""


class MaxSigmoid(_Plain, function=F.max_sigmoid):
    """max(x, sigmoid(x))."""


class XPlusSinc(_Plain, function=F.x_plus_sinc):
    """x + sin(x) / x."""


class ReLU(_MayOverwrite, function=F.relu):
    """max(x, 0)."""


class ReLU6(_MayOverwrite, function=F.relu6):
    """x limited to [0, 6]."""

    min_val, max_val = 0.0, 6.0


class SELU(_MayOverwrite, function=F.selu):
    """`ELU`, with the two constants that keep the mean 0 and the variance 1."""


class SiLU(_MayOverwrite, function=F.silu):
    """x · sigmoid(x)."""


class Mish(_MayOverwrite, function=F.mish):
    """x · tanh(softplus(x))."""


class Hardsigmoid(_MayOverwrite, function=F.hardsigmoid):
    """relu6(x + 3) / 6."""


class Hardswish(_MayOverwrite, function=F.hardswish):
    """x · relu6(x + 3) / 6."""


class Hardtanh(Module):
    """x limited to [min_val, max_val]. `min_value` and `max_value` are their older names."""

    def __init__(
        self,
        min_val: float = -1.0,
        max_val: float = 1.0,
        inplace: bool = False,
        min_value: float | None = None,
        max_value: float | None = None,
    ) -> None:
        super().__init__()
        min_val, max_val = min_val if min_value is None else min_value, max_val if max_value is None else max_value
        self.min_val, self.max_val, self.inplace = min_val, max_val, inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.hardtanh(input, self.min_val, self.max_val, self.inplace)


class Threshold(Module):
    """x where it exceeds `threshold`, and `value` elsewhere."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__()
        self.threshold, self.value, self.inplace = threshold, value, inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.threshold(input, self.threshold, self.value, self.inplace)


class LeakyReLU(Module):
    """x where it is positive, and negative_slope · x elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__()
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.leaky_relu(input, self.negative_slope, self.inplace)


class RReLU(Module):
    """`LeakyReLU` with slopes drawn from [lower, upper) in training, and their mean in evaluation."""

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False) -> None:
        super().__init__()
        self.lower, self.upper, self.inplace = lower, upper, inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.rrelu(input, self.lower, self.upper, self.training, self.inplace)


class ELU(Module):
    """x where it is positive, and alpha · (exp(x) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.elu(input, self.alpha, self.inplace)


class CELU(Module):
    """x where it is positive, and alpha · (exp(x / alpha) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.celu(input, self.alpha, self.inplace)


class GELU(Module):
    """x · Φ(x), where Φ is the normal distribution function or, with `approximate="tanh"`, a fit to it."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, self.approximate)


class Softplus(Module):
    """log(1 + exp(beta · x)) / beta, and x itself where beta · x exceeds `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Tensor) -> Tensor:
        return F.softplus(input, self.beta, self.threshold)


class Hardshrink(Module):
    """0 where |x| ≤ lambd, and x elsewhere."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = lambd

    def forward(self, input: Tensor) -> Tensor:
        return F.hardshrink(input, self.lambd)


class Softshrink(Module):
    """x moved towards 0 by `lambd`, and no further than 0."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = lambd

    def forward(self, input: Tensor) -> Tensor:
        return F.softshrink(input, self.lambd)


class GLU(Module):
    """The first half of `dim`, times the sigmoid of the second."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return F.glu(input, self.dim)


class _OverClasses(FunctionLayer):
    temperature = 1.0  # for a layer that PyTorch has pickled

    def __init__(self, dim: int | None = None, temperature: float = 1.0) -> None:
        super().__init__()
        self.dim, self.temperature = dim, temperature

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.dim, temperature=self.temperature)


class Softmax(_OverClasses, function=F.softmax):
    """exp(x / temperature), scaled to sum to 1 along `dim`."""


class Softmin(_OverClasses, function=F.softmin):
    """`Softmax` of -x."""


class LogSoftmax(_OverClasses, function=F.log_softmax):
    """The logarithm of `Softmax`."""


class Softmax2d(Module):
    """`Softmax` over the channels of (N, C, H, W) or (C, H, W)."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in (3, 4):
            raise ValueError(f"Softmax2d: expected an input of shape (N, C, H, W) or (C, H, W), got {input.shape}")
        return F.softmax(input, -3)


class _Learned(FunctionLayer):
    """An activation with a learned `weight`: one in all, or one for each channel of (N, C, *)."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25, device: Device = None, dtype: DType = None) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = new_parameter(num_parameters, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the weight to `init`."""
        constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.weight)


class PReLU(_Learned, function=F.prelu):
    """`LeakyReLU` of (N, C, *) with 1 or C learned slopes."""


class Swish(_Learned, function=F.swish):
    """x · sigmoid(β · x) of (N, C, *), where `weight` holds 1 or C learned values of β."""

    def __init__(self, num_parameters: int = 1, init: float = 1.0, device: Device = None, dtype: DType = None) -> None:
        super().__init__(num_parameters, init, device, dtype)


class Maxout(Module):
    """The largest of `pieces` affine functions for each output, from (..., in_features) to (..., out_features)."""

    def __init__(
        self, in_features: int, out_features: int, pieces: int = 2, device: Device = None, dtype: DType = None
    ) -> None:
        self.in_features, self.out_features, self.pieces = in_features, out_features, pieces
        self.linear = Linear(in_features, out_features * pieces, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.maxout(self.linear(input), self.pieces)


class ActivationEnsemble(Module):
    """A learned mix of activations: Σ shareᵢ · (scaleᵢ · fᵢ(x) + shiftᵢ), where the shares are softmax(logits).

    Each activation has its own learned rescaling, which starts as the identity; the shares start equal.
    """

    def __init__(self, activations: Sequence[Callable], device: Device = None, dtype: DType = None) -> None:
        self.activations = list(activations)
        if not self.activations:
            raise ValueError("ActivationEnsemble: expected at least one activation")
        count = len(self.activations)
        self.logits, self.scale, self.shift = (new_parameter(count, device=device, dtype=dtype) for _ in range(3))
        ones_(self.scale)

    def shares(self) -> Tensor:
        """The share of each activation. They sum to 1."""
        return self.logits.softmax(0)

    def forward(self, input: Tensor) -> Tensor:
        shares = self.shares()
        mix = (shares * self.shift).sum()
        for activation, gain in zip(self.activations, shares * self.scale, strict=True):
            mix = mix + gain * activation(input.clone() if getattr(activation, "inplace", False) else input)
        return mix
