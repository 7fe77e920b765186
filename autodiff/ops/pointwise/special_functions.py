"""The gamma, Gaussian and Bessel families, and sinc. `autodiff.special` presents them."""

import math
from typing import Any

import numpy as np

from autodiff.core import Operand, Tensor, primitive
from autodiff.errors import InputError
from autodiff.kernels import DeviceArray
from autodiff.ops.declare import accumulating, function, in_place, op
from autodiff.ops.elementwise import elementwise
from autodiff.ops.pointwise.arithmetic import exp, log
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.pointwise.transcendental import cos, erfc, from_scipy, sin
from autodiff.ops.tensors.conversion import as_inexact

_ROOT_PI, _ROOT_TWO = math.sqrt(math.pi), math.sqrt(2)


@elementwise(x=lambda g, n, x: g * _polygamma(n + 1, x), atom=True)
def _polygamma(n: np.ndarray, x: np.ndarray) -> np.ndarray:
    # CuPy takes the order only as an array. Its factorial would overflow float32.
    return from_scipy("polygamma", (n if isinstance(n, DeviceArray) else np.asarray(n)).astype(np.float64), x)


@elementwise(x=lambda g, x: g * _polygamma(2, x), atom=True)
def _trigamma(x: np.ndarray) -> np.ndarray:
    return from_scipy("zeta", 2, x)


@in_place
@elementwise(x=lambda g, x: g * _trigamma(x), atom=True)
def digamma(x: np.ndarray) -> np.ndarray:
    """The derivative of `lgamma`."""
    return from_scipy("digamma", x)


@in_place
@elementwise(x=lambda g, x: g * digamma(x), atom=True)
def lgamma(x: np.ndarray) -> np.ndarray:
    """log |Γ(x)| for each element."""
    return from_scipy("gammaln", np.where(x == -np.inf, np.inf, x))


@function
@accumulating
def polygamma(n: int, input: Operand) -> Tensor:
    """The n-th derivative of `digamma`."""
    if not isinstance(n, int | np.integer) or n < 0:
        raise InputError(f"polygamma: n must be a whole number that is not negative, got {n}")
    x = as_inexact(input)
    return _polygamma(int(n), x) if n > 1 else _trigamma(x) if n else digamma(x)


def _polygamma_method(tensor: Tensor, n: int) -> Tensor:
    """The n-th derivative of `digamma`."""
    return polygamma(n, tensor)


_polygamma_method.__name__ = "polygamma"
in_place(_polygamma_method)


@op(inplace=True, accumulates=True)
def mvlgamma(input: Tensor, p: int) -> Tensor:
    """The logarithm of the p-variate gamma function."""
    if p < 1:
        raise InputError(f"mvlgamma: p must be at least 1, got {p}")
    return sum((lgamma(input - i / 2) for i in range(1, p)), lgamma(input)) + p * (p - 1) / 4 * math.log(math.pi)


@in_place
@elementwise(x=lambda g, out: g * (_ROOT_PI / 2) * exp(out * out), atom=True)
def erfinv(x: np.ndarray) -> np.ndarray:
    """The inverse of `erf`."""
    return from_scipy("erfinv", x)


@elementwise(x=lambda g, x, out: g * (2 * x * out - 2 / _ROOT_PI), atom=True)
def erfcx(x: np.ndarray) -> np.ndarray:
    """exp(input²) · erfc(input), without overflow for large input."""
    return from_scipy("erfcx", x)


def _normal_density(x: Any) -> Any:
    return exp(-0.5 * x * x) / (_ROOT_PI * _ROOT_TWO)


@elementwise(x=lambda g, x: g * _normal_density(x))
def ndtr(x: Any) -> Any:
    """The probability that a standard normal value is below input."""
    return 0.5 * erfc(x / -_ROOT_TWO)


@elementwise(x=lambda g, out: g / _normal_density(out), atom=True)
def ndtri(x: np.ndarray) -> np.ndarray:
    """The inverse of `ndtr`."""
    return from_scipy("ndtri", x)


@elementwise(
    x=lambda g, x: g * where(x < 0, _ROOT_TWO / _ROOT_PI / erfcx(x / -_ROOT_TWO), _normal_density(x) / ndtr(x)),
    atom=True,
)
def log_ndtr(x: np.ndarray) -> np.ndarray:
    """log(ndtr(input)), accurate in both tails."""
    return from_scipy("log_ndtr", x)


@elementwise(y=lambda g, y, out: g * (_ROOT_PI * _ROOT_TWO) * exp(y + 0.5 * out * out), atom=True)
def ndtri_exp(y: np.ndarray) -> np.ndarray:
    """The inverse of `log_ndtr`."""
    return from_scipy("ndtri_exp", y)


@elementwise(x=lambda g, x: -g * (1 + log(x)), ordered=True)
def entr(x: Any) -> Any:
    """-input · log(input); 0 at 0, and -inf below."""
    return where(x < 0, -math.inf, where(x == 0, 0, -x * log(x)))


def _bessel_gradient(g: Tensor, x: Tensor, out: Tensor, order: int, scaled: bool) -> Tensor:
    slope = _bessel(x, order=order + 1, scaled=scaled)
    if order:
        slope = (slope + _bessel(x, order=order - 1, scaled=scaled)) / 2
    return g * (slope - x.sign() * out if scaled else slope)


@primitive(x=_bessel_gradient, batching="broadcast")
def _bessel(x: np.ndarray, *, order: int, scaled: bool) -> np.ndarray:
    """The modified Bessel function of the first kind, times exp(-|x|) if `scaled`."""
    suffix = "e" if scaled else ""
    return from_scipy(f"i{order}{suffix}", x) if order < 2 else from_scipy(f"iv{suffix}", order, x)


@op(inplace=True, accumulates=True)
def i0(input: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, of order 0."""
    return _bessel(as_inexact(input), order=0, scaled=False)


@function(accumulates=True)
def i1(input: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, of order 1."""
    return _bessel(as_inexact(input), order=1, scaled=False)


@function(accumulates=True)
def i0e(input: Tensor) -> Tensor:
    """exp(-|x|) · i0(x), without overflow."""
    return _bessel(as_inexact(input), order=0, scaled=True)


@function(accumulates=True)
def i1e(input: Tensor) -> Tensor:
    """exp(-|x|) · i1(x), without overflow."""
    return _bessel(as_inexact(input), order=1, scaled=True)


def _sinc_slope(x: Any, out: Any) -> Any:
    """Near 0 the closed form cancels to 0 / 0, so the Taylor series takes over."""
    angle, series = math.pi * x, 0
    for k in range(9, 0, -1):
        series = series * angle * angle + (-1) ** k * 2 * k / math.factorial(2 * k + 1)
    return where(abs(angle) < 1, math.pi * angle * series, (cos(angle) - out) / x)


@in_place
@elementwise(x=lambda g, x, out: g * _sinc_slope(x, out))
def sinc(x: Any) -> Any:
    """sin(π · input) / (π · input), and 1 at 0."""
    return where(x == 0, 1, sin(math.pi * x) / (math.pi * x))
