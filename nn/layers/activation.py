"""Activations as layers. `nn.functional` has the formula of each."""

from collections.abc import Callable, Sequence

import autodiff as ad
from autodiff import Tensor
from autodiff.devices import Device
from autodiff.dtypes import DType

from .. import functional as F
from ..init import constant_, new_parameter, ones_
from ..module import Module
from .linear import Linear

__all__ = [
    "ActivationEnsemble", "CELU", "CosMinusX", "ELU", "GELU", "GLU", "Hardshrink", "Hardsigmoid", "Hardswish",
    "Hardtanh", "LeakyReLU", "LogSigmoid", "LogSoftmax", "MaxSigmoid", "Maxout", "MinSin", "Mish", "PReLU", "RReLU",
    "ReLU", "ReLU6", "SELU", "SiLU", "Sigmoid", "Sine", "Softmax", "Softmax2d", "Softmin", "Softplus", "Softshrink",
    "Softsign", "Swish", "Tanh", "Tanhshrink", "Threshold", "XPlusSinc",
]  # fmt: skip


class _Plain(Module):
    """An activation without settings."""

    _function: Callable[..., Tensor]

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input)


class _MayOverwrite(Module):
    """An activation whose only setting is whether it writes into its input."""

    _function: Callable[..., Tensor]

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.inplace)


class Sigmoid(_Plain):
    """1 / (1 + exp(-x))."""

    _function = F.sigmoid


class Tanh(_Plain):
    """The hyperbolic tangent."""

    _function = F.tanh


class LogSigmoid(_Plain):
    """log(sigmoid(x))."""

    _function = F.logsigmoid


class Softsign(_Plain):
    """x / (1 + |x|)."""

    _function = F.softsign


class Tanhshrink(_Plain):
    """x - tanh(x)."""

    _function = F.tanhshrink


class Sine(_Plain):
    """sin(x)."""

    _function = ad.sin


class CosMinusX(_Plain):
    """cos(x) - x."""

    _function = F.cos_minus_x


class MinSin(_Plain):
    """min(x, sin(x))."""

    _function = F.min_sin


class MaxSigmoid(_Plain):
    """max(x, sigmoid(x))."""

    _function = F.max_sigmoid


class XPlusSinc(_Plain):
    """x + sin(x) / x."""

    _function = F.x_plus_sinc


class ReLU(_MayOverwrite):
    """max(x, 0)."""

    _function = F.relu


class ReLU6(_MayOverwrite):
    """x limited to [0, 6]."""

    _function = F.relu6


class SELU(_MayOverwrite):
    """`ELU`, with the two constants that keep the mean 0 and the variance 1."""

    _function = F.selu


class SiLU(_MayOverwrite):
    """x · sigmoid(x)."""

    _function = F.silu


class Mish(_MayOverwrite):
    """x · tanh(softplus(x))."""

    _function = F.mish


class Hardsigmoid(_MayOverwrite):
    """relu6(x + 3) / 6."""

    _function = F.hardsigmoid


class Hardswish(_MayOverwrite):
    """x · relu6(x + 3) / 6."""

    _function = F.hardswish


class Hardtanh(Module):
    """x limited to [min_val, max_val]."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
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


class _OverClasses(Module):
    _function: Callable[..., Tensor]

    def __init__(self, dim: int | None = None, temperature: float = 1.0) -> None:
        super().__init__()
        self.dim, self.temperature = dim, temperature

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.dim, temperature=self.temperature)


class Softmax(_OverClasses):
    """exp(x / temperature), scaled to sum to 1 along `dim`."""

    _function = F.softmax


class Softmin(_OverClasses):
    """`Softmax` of -x."""

    _function = F.softmin


class LogSoftmax(_OverClasses):
    """The logarithm of `Softmax`."""

    _function = F.log_softmax


class Softmax2d(Module):
    """`Softmax` over the channels of (N, C, H, W) or (C, H, W)."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in (3, 4):
            raise ValueError(f"Softmax2d: expected an input of shape (N, C, H, W) or (C, H, W), got {input.shape}")
        return F.softmax(input, -3)


class _Learned(Module):
    """An activation with a learned `weight`: one in all, or one for each channel of (N, C, *)."""

    _function: Callable[..., Tensor]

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


class PReLU(_Learned):
    """`LeakyReLU` of (N, C, *) with 1 or C learned slopes."""

    _function = F.prelu


class Swish(_Learned):
    """x · sigmoid(β · x) of (N, C, *), where `weight` holds 1 or C learned values of β."""

    _function = F.swish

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
