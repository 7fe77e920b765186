"""Initialisers. Each fills a tensor in place, unrecorded, and returns it. Weights are (out, in, *kernel)."""

import math
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Generator, Tensor
from autodiff.conventions import pytorch
from autodiff.core import Operand
from autodiff.devices import Device
from autodiff.dtypes import FALLBACK, DType
from autodiff.ops.overriding import overridable

from .parameter import Parameter, arranged

_GAINS = {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4, "linear": 1.0, "sigmoid": 1.0}
_GAINS |= {f"conv{kind}{rank}d": 1.0 for kind in ("", "_transpose") for rank in (1, 2, 3)}


def new_parameter(*shape: int, device: Device = None, dtype: DType = None) -> Parameter:
    """A parameter of zeros, for a layer's `reset_parameters` to fill."""
    return Parameter(arranged(ad.zeros(shape, dtype=dtype, device=device)))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance through a nonlinearity; `param` is leaky_relu's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"calculate_gain: expected leaky_relu or one of {sorted(_GAINS)}, got {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    if tensor.ndim < 2:
        raise ValueError(f"fan-in and fan-out need a weight with at least 2 dimensions, got shape {tensor.shape}")
    outputs, inputs, *kernel = tensor.shape
    return inputs * math.prod(kernel), outputs * math.prod(kernel)


@ad.no_grad()
def _fill(tensor: Tensor, values: Operand) -> Tensor:
    return tensor.copy_(values)


@ad.no_grad()
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform on [a, b)."""
    return tensor.uniform_(a, b, generator=generator)


@ad.no_grad()
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal."""
    return tensor.normal_(mean, std, generator=generator)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal, given that the value lies in [a, b]."""
    if std <= 0 or a >= b:
        raise ValueError(f"trunc_normal_: expected std > 0 and a < b, got std={std}, a={a}, b={b}")
    if tensor.is_meta:
        return tensor
    share = (math.erf((b - mean) / std / math.sqrt(2)) - math.erf((a - mean) / std / math.sqrt(2))) / 2
    if pytorch.mersenne_twister and share > 0.3:  # where PyTorch draws again for the values outside
        normal_(tensor, mean, std, generator)
        while (outside := (tensor < a) | (tensor > b)).any():
            _fill(tensor, ad.where(outside, normal_(ad.empty_like(tensor), mean, std, generator), tensor.detach()))
        return tensor
    from scipy.special import ndtr, ndtri

    # Probabilities are precise in the lower tail, so an upper one is mirrored.
    scale = -std if a > mean else std
    low, high = ndtr((a - mean) / scale), ndtr((b - mean) / scale)
    shares = ad.rand(tensor.shape, dtype=ad.float64, generator=generator, device="cpu").numpy()
    return _fill(tensor, np.clip(mean + scale * ndtri(low + shares * (high - low)), a, b))


def constant_(tensor: Tensor, val: float) -> Tensor:
    """One value."""
    return _fill(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    """Zeros."""
    return _fill(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Ones."""
    return _fill(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """The identity, for a matrix."""
    if tensor.ndim != 2:
        raise ValueError(f"eye_: expected a matrix, got shape {tensor.shape}")
    return _fill(tensor, ad.eye(*tensor.shape, device=tensor.device))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """The kernel under which a convolution passes its input on, in each group."""
    if tensor.ndim not in (3, 4, 5) or tensor.shape[0] % groups:
        raise ValueError(f"dirac_: expected the weight of a convolution with {groups} groups, got shape {tensor.shape}")
    outputs, inputs, *kernel = tensor.shape
    values = np.zeros(tensor.shape)
    centre: Any = (..., *(n // 2 for n in kernel))
    values[centre] = np.tile(np.eye(outputs // groups, inputs), (groups, 1))
    return _fill(tensor, values)


def _with_deviation(tensor: Tensor, gain: float, fan: float, normal: bool, generator: Generator | None) -> Tensor:
    std = gain / math.sqrt(fan or 1)
    return normal_(tensor, 0, std, generator) if normal else uniform_(tensor, -std * 3**0.5, std * 3**0.5, generator)


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    if (mode := mode.lower()) not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', got {mode!r}")
    return _calculate_fan_in_and_fan_out(tensor)[mode == "fan_out"]


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform, with variance gain² · 2 / (fan_in + fan_out)."""
    return _with_deviation(tensor, gain, sum(_calculate_fan_in_and_fan_out(tensor)) / 2, False, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal, with variance gain² · 2 / (fan_in + fan_out)."""
    return _with_deviation(tensor, gain, sum(_calculate_fan_in_and_fan_out(tensor)) / 2, True, generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform, with variance gain² / fan: He's 2 / fan_in by default."""
    return _with_deviation(
        tensor, calculate_gain(nonlinearity, a), _calculate_correct_fan(tensor, mode), False, generator
    )


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal, with variance gain² / fan: He's 2 / fan_in by default."""
    return _with_deviation(
        tensor, calculate_gain(nonlinearity, a), _calculate_correct_fan(tensor, mode), True, generator
    )


def lecun_uniform_(tensor: Tensor, generator: Generator | None = None) -> Tensor:
    """Uniform, with variance 1 / fan_in."""
    return _with_deviation(tensor, 1, _calculate_correct_fan(tensor, "fan_in"), False, generator)


def lecun_normal_(tensor: Tensor, generator: Generator | None = None) -> Tensor:
    """Normal, with variance 1 / fan_in."""
    return _with_deviation(tensor, 1, _calculate_correct_fan(tensor, "fan_in"), True, generator)


def default_(weight: Tensor, bias: Tensor | None) -> None:
    """What dense and convolution layers start from: both uniform within ±1 / sqrt(fan_in)."""
    fan = _calculate_correct_fan(weight, "fan_in")
    bound = 1 / math.sqrt(fan) if fan else 0.0
    for tensor in (weight, bias):
        if tensor is not None:
            uniform_(tensor, -bound, bound)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Orthonormal rows or columns, whichever are fewer, times `gain`; later axes count as columns. Complex: unitary."""
    rows, columns = tensor.shape[0], _calculate_correct_fan(tensor, "fan_in")
    if tensor.is_meta:
        return tensor
    if pytorch.mersenne_twister:
        normal = ad.randn(rows, columns, dtype=FALLBACK[tensor.dtype], generator=generator, device="cpu").numpy()
        tall = normal if rows >= columns else normal.T
    else:
        shape = 2, max(rows, columns), min(rows, columns)
        real, imaginary = ad.randn(shape, dtype=ad.float64, generator=generator, device="cpu").numpy()
        tall = real + 1j * imaginary if tensor.is_complex() else real
    q, r = np.linalg.qr(tall)
    # Without these signs the draw is not uniform over the group.
    q = q * np.sign(np.diagonal(r))
    return _fill(tensor, gain * (q if rows >= columns else q.T).reshape(tensor.shape))


def unitary_(tensor: Tensor, generator: Generator | None = None) -> Tensor:
    """A random unitary matrix, for a complex tensor."""
    if not tensor.is_complex():
        raise TypeError(f"unitary_: expected a complex tensor, got {tensor.dtype}; use orthogonal_")
    return orthogonal_(tensor, generator=generator)


def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> Tensor:
    """A normal matrix, with a share `sparsity` of each column set to 0."""
    if tensor.ndim != 2:
        raise ValueError(f"sparse_: expected a matrix, got shape {tensor.shape}")
    if tensor.is_meta:
        return tensor
    values, keys = ad.randn(
        2, *tensor.shape, dtype=FALLBACK[ad.get_default_dtype()], generator=generator, device="cpu"
    ).numpy()
    return _fill(tensor, np.where(keys.argsort(0) < math.ceil(sparsity * tensor.shape[0]), 0, std * values))


overridable({name: value for name, value in globals().items() if name.endswith("_") and name[0] != "_"})

_no_grad_uniform_, _no_grad_normal_, _no_grad_trunc_normal_ = uniform_, normal_, trunc_normal_

constant = constant_
"""The older name of `constant_`, which fills in place too."""
dirac = dirac_
"""The older name of `dirac_`, which fills in place too."""
eye = eye_
"""The older name of `eye_`, which fills in place too."""
kaiming_normal = kaiming_normal_
"""The older name of `kaiming_normal_`, which fills in place too."""
kaiming_uniform = kaiming_uniform_
"""The older name of `kaiming_uniform_`, which fills in place too."""
normal = normal_
"""The older name of `normal_`, which fills in place too."""
orthogonal = orthogonal_
"""The older name of `orthogonal_`, which fills in place too."""
sparse = sparse_
"""The older name of `sparse_`, which fills in place too."""
uniform = uniform_
"""The older name of `uniform_`, which fills in place too."""
xavier_normal = xavier_normal_
"""The older name of `xavier_normal_`, which fills in place too."""
xavier_uniform = xavier_uniform_
"""The older name of `xavier_uniform_`, which fills in place too."""
