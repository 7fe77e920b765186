"""Laws over all real numbers, at location 0 and scale 1."""

import math
from typing import Any

import numpy as np

from autodiff.core import Tensor, primitive
from autodiff.laws import draws
from autodiff.laws.base import EULER, LOG_PI, LOG_TWO, LOG_TWO_PI, Law, Symmetric, Value, log_one_minus_exp
from autodiff.laws.draws import Shape
from autodiff.ops.elementwise import elementwise
from autodiff.ops.pointwise.arithmetic import log
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.pointwise.incomplete import beta_shape_slope
from autodiff.ops.pointwise.special_functions import digamma, i0e, i1e, lgamma, log_ndtr, ndtr, ndtri
from autodiff.ops.pointwise.transcendental import atan2, from_scipy, logaddexp


@elementwise(x=lambda g, x: -g * x)
def _normal_log_density(x: Any) -> Any:
    return -0.5 * (x * x + LOG_TWO_PI)


class Normal(Symmetric):
    def log_density(self, x: Tensor) -> Tensor:
        return _normal_log_density(x)

    def cdf(self, x: Tensor) -> Tensor:
        return ndtr(x)

    def log_cdf(self, x: Tensor) -> Tensor:
        return log_ndtr(x)

    def ppf(self, p: Tensor) -> Tensor:
        return ndtri(p)

    def variance(self) -> Value:
        return 1.0

    def entropy(self) -> Value:
        return (1 + LOG_TWO_PI) / 2

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        return draws.normals(shape, like)


class Laplace(Symmetric):
    def log_density(self, x: Tensor) -> Tensor:
        return -LOG_TWO - abs(x)

    def cdf(self, x: Tensor) -> Tensor:
        return where(x < 0, x.exp() / 2, 1 - (-x).exp() / 2)

    def log_cdf(self, x: Tensor) -> Tensor:
        return where(x < 0, x - LOG_TWO, ((-x).exp() / -2).log1p())

    def ppf(self, p: Tensor) -> Tensor:
        return where(p < 0.5, (2 * p).log(), -(2 - 2 * p).log())

    def variance(self) -> Value:
        return 2.0

    def entropy(self) -> Value:
        return 1 + LOG_TWO


class Cauchy(Symmetric):
    def log_density(self, x: Tensor) -> Tensor:
        return -LOG_PI - x.square().log1p()

    def cdf(self, x: Tensor) -> Tensor:
        return atan2(1, -x) / math.pi

    def ppf(self, p: Tensor) -> Tensor:
        # Each form has an exact argument near its own end, or near the middle.
        tail = where(p < 0.5, -1 / (math.pi * p).tan(), 1 / (math.pi * (1 - p)).tan())
        return where(abs(p - 0.5) < 0.25, (math.pi * (p - 0.5)).tan(), tail)

    def mean(self) -> Value:
        return math.nan

    variance = mean

    def entropy(self) -> Value:
        return 2 * LOG_TWO + LOG_PI

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        return like.new_empty(shape).cauchy_()


class Logistic(Symmetric):
    def log_density(self, x: Tensor) -> Tensor:
        return self.log_cdf(x) + self.log_sf(x)

    def cdf(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def log_cdf(self, x: Tensor) -> Tensor:
        return -logaddexp(-x, 0)

    def log_sf(self, x: Tensor) -> Tensor:
        return -logaddexp(x, 0)

    def ppf(self, p: Tensor) -> Tensor:
        return p.logit()

    def variance(self) -> Value:
        return math.pi**2 / 3

    def entropy(self) -> Value:
        return 2.0


class Gumbel(Law):
    """The law of a maximum, with its long tail to the right."""

    def log_density(self, x: Tensor) -> Tensor:
        return where(x == -math.inf, x, self.log_cdf(x) - x)

    def cdf(self, x: Tensor) -> Tensor:
        # Below the bound it is 0 in any dtype, and its logarithm would overflow into a gradient of NaN.
        return self.log_cdf(x.clamp(min=-10)).exp()

    def sf(self, x: Tensor) -> Tensor:
        return -self.log_cdf(x.clamp(min=-10)).expm1()

    def log_cdf(self, x: Tensor) -> Tensor:
        return -(-x).exp()

    def log_sf(self, x: Tensor) -> Tensor:
        return where(x > 50, -x, log_one_minus_exp(self.log_cdf(x.clamp(min=-10))))

    def ppf(self, p: Tensor) -> Tensor:
        return -(-p.log()).log()

    def isf(self, p: Tensor) -> Tensor:
        return -(-(-p).log1p()).log()

    def mean(self) -> Value:
        return EULER

    def mode(self) -> Value:
        return 0.0

    def variance(self) -> Value:
        return math.pi**2 / 6

    def entropy(self) -> Value:
        return 1 + EULER


# The series of `_log_half_step` in the odd powers of 1 / h, and the h from which it is used.
_HALF_STEP_TERMS, _HALF_STEP_FAR = (-1 / 8, 1 / 192, -1 / 640, 17 / 14336, -31 / 18432), 16


def _half_step_slope(h: Any) -> Any:
    series = 0
    for k, term in reversed([*enumerate(_HALF_STEP_TERMS)]):
        series = (series - (2 * k + 1) * term) / (h * h)
    return where(h < _HALF_STEP_FAR, digamma(h + 0.5) - digamma(h) - 0.5 / h, series)


@elementwise(h=lambda g, h: g * _half_step_slope(h))
def _log_half_step(h: Any) -> Any:
    """log(Γ(h + 1/2) / (Γ(h) √h)). For a large h the logarithms of Γ would cancel."""
    series = 0
    for term in reversed(_HALF_STEP_TERMS):
        series = series / (h * h) + term
    return where(h < _HALF_STEP_FAR, lgamma(h + 0.5) - lgamma(h) - 0.5 * log(h), series / h)


def _student_slope(df: Tensor, x: Tensor) -> Tensor:
    """The derivative of Student's cdf in `df`. A tail of it is I(df / 2, 1 / 2, df / (df + x²)) / 2."""
    is_finite = abs(x) != math.inf
    x = where(is_finite, x, 1)
    total, density = df + x * x, Student(df).log_density(x).exp()
    by_shape = beta_shape_slope(df / 2, df.new_full((), 0.5), df / total, x * x / total, True) / 4
    slope = where(x < 0, by_shape, -by_shape) - density * x / (2 * df)
    # At 0 that form has the right value, but not the right derivative in x.
    return where(is_finite, where(x == 0, x * density * _half_step_slope(df / 2) / 2, slope), 0)


@primitive(
    df=lambda g, df, x: g * _student_slope(df, x),
    x=lambda g, df, x: g * Student(df).log_density(x).exp(),
    batching="broadcast",
)
def _student_cdf(df: np.ndarray, x: np.ndarray) -> np.ndarray:
    return from_scipy("stdtr", df, x)


@primitive(
    df=lambda g, df, out: -g * _student_slope(df, out) / Student(df).log_density(out).exp(),
    p=lambda g, df, out: g / Student(df).log_density(out).exp(),
    batching="broadcast",
)
def _student_quantile(df: np.ndarray, p: np.ndarray) -> np.ndarray:
    return from_scipy("stdtrit", df, p)


class Student(Symmetric):
    def __init__(self, df: Tensor) -> None:
        self.df = df

    def log_density(self, x: Tensor) -> Tensor:
        half = self.df / 2
        return (_log_half_step(half) - LOG_TWO_PI / 2) - (half + 0.5) * (x.square() / self.df).log1p()

    def cdf(self, x: Tensor) -> Tensor:
        return _student_cdf(self.df, x)

    def ppf(self, p: Tensor) -> Tensor:
        # SciPy's gives +inf at both ends.
        return where(p == 0, -math.inf, _student_quantile(self.df, where(p == 0, 0.5, p)))

    def mean(self) -> Value:
        return self.df.new_zeros(()).where(self.df > 1, math.nan)

    def variance(self) -> Value:
        return where(self.df > 1, where(self.df > 2, self.df / (self.df - 2), math.inf), math.nan)

    def entropy(self) -> Value:
        half = self.df / 2
        return (half + 0.5) * (_half_step_slope(half) + 0.5 / half) - _log_half_step(half) + LOG_TWO_PI / 2

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        half = self.df / 2
        return draws.normals(shape, like) * (half / draws.gammas(shape, half)).sqrt()


class VonMises(Symmetric):
    """The law of an angle. Its density repeats after a whole turn."""

    def __init__(self, concentration: Tensor) -> None:
        self.concentration = concentration

    def _log_norm(self) -> Tensor:
        return i0e(self.concentration).log() + LOG_TWO_PI

    def log_density(self, x: Tensor) -> Tensor:
        return -2 * self.concentration * (x / 2).sin().square() - self._log_norm()

    def circular_variance(self) -> Tensor:
        return 1 - i1e(self.concentration) / i0e(self.concentration)

    def entropy(self) -> Value:
        return self.concentration * self.circular_variance() + self._log_norm()

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        return draws.sampled(_von_mises_draws, shape, self.concentration)


def _von_mises_draws(rng: np.random.Generator, concentration: np.ndarray) -> Any:
    return rng.vonmises(0, concentration)
