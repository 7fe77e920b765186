"""Laws whose support has an end, at location 0 and scale 1."""

import math

from autodiff.core import Tensor
from autodiff.laws import draws
from autodiff.laws.base import EULER, LOG_TWO, ByHazard, Law, Value, log_one_minus_exp
from autodiff.laws.draws import Shape
from autodiff.laws.reals import Cauchy, Normal
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.pointwise.incomplete import (
    beta_log_density,
    beta_quantile,
    gamma_log_density,
    gamma_quantile,
    incomplete_beta,
    incomplete_gamma,
    log_beta,
)
from autodiff.ops.pointwise.transcendental import xlog1py, xlogy

_NORMAL = Normal()


class Exponential(ByHazard):
    def log_density(self, x: Tensor) -> Tensor:
        return -x

    def hazard(self, x: Tensor) -> Tensor:
        return x

    def at_hazard(self, hazard: Tensor) -> Tensor:
        return hazard

    def mean(self) -> Value:
        return 1.0

    variance = entropy = mean

    def mode(self) -> Value:
        return 0.0


class Weibull(ByHazard):
    def __init__(self, power: Tensor) -> None:
        self.power = power

    def log_density(self, x: Tensor) -> Tensor:
        return self.power.log() + xlogy(self.power - 1, x) - self.hazard(x)

    def hazard(self, x: Tensor) -> Tensor:
        return x**self.power

    def at_hazard(self, hazard: Tensor) -> Tensor:
        return hazard ** (1 / self.power)

    def mean(self) -> Value:
        return (1 + 1 / self.power).lgamma().exp()

    def mode(self) -> Value:
        return where(self.power > 1, self.at_hazard(1 - 1 / self.power), 0)

    def variance(self) -> Value:
        return (1 + 2 / self.power).lgamma().exp() - self.mean().square()

    def entropy(self) -> Value:
        return EULER * (1 - 1 / self.power) - self.power.log() + 1


class Pareto(ByHazard):
    low = 1.0

    def __init__(self, alpha: Tensor) -> None:
        self.alpha = alpha

    def log_density(self, x: Tensor) -> Tensor:
        return self.alpha.log() - (self.alpha + 1) * x.log()

    def hazard(self, x: Tensor) -> Tensor:
        return self.alpha * x.log()

    def at_hazard(self, hazard: Tensor) -> Tensor:
        return (hazard / self.alpha).exp()

    def mean(self) -> Value:
        return where(self.alpha > 1, self.alpha / (self.alpha - 1), math.inf)

    def mode(self) -> Value:
        return 1.0

    def variance(self) -> Value:
        return where(self.alpha > 2, self.alpha / ((self.alpha - 1).square() * (self.alpha - 2)), math.inf)

    def entropy(self) -> Value:
        return 1 + 1 / self.alpha - self.alpha.log()


def power_series(x: Tensor, terms: list[float]) -> Tensor:
    """The polynomial with these terms, the constant one first."""
    total = terms[-1] * x
    for term in terms[-2:0:-1]:
        total = (total + term) * x
    return total + terms[0]


class GeneralizedPareto(ByHazard):
    """At a `tail` of 0 it is the exponential law. Series keep the derivatives right on the way through."""

    def __init__(self, tail: Tensor) -> None:
        self.tail, self.high = tail, where(tail < 0, -1 / tail, math.inf)

    def log_density(self, x: Tensor) -> Tensor:
        hazard = self.hazard(x)
        return where((self.tail == -1) & (hazard == math.inf), 0, -(1 + self.tail) * hazard)

    def hazard(self, x: Tensor) -> Tensor:
        y = self.tail * x
        series = x * power_series(-y, [1 / k for k in range(1, 9)])
        return where(x == math.inf, x, where(abs(y) < 0.01, series, y.log1p() / self.tail))

    def at_hazard(self, hazard: Tensor) -> Tensor:
        y = self.tail * hazard
        series = hazard * power_series(y, [1 / math.factorial(k) for k in range(1, 8)])
        return where(hazard == math.inf, self.high, where(abs(y) < 0.01, series, y.expm1() / self.tail))

    def mean(self) -> Value:
        return where(self.tail < 1, 1 / (1 - self.tail), math.inf)

    def mode(self) -> Value:
        return where(self.tail < -1, self.high, 0)

    def variance(self) -> Value:
        return where(self.tail < 0.5, 1 / ((1 - self.tail).square() * (1 - 2 * self.tail)), math.nan)

    def entropy(self) -> Value:
        return self.tail + 1

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        return self.ppf(draws.uniforms(shape, like))


class Gamma(Law):
    low = 0.0

    def __init__(self, a: Tensor) -> None:
        self.a = a

    def log_density(self, x: Tensor) -> Tensor:
        return gamma_log_density(self.a, x)

    def cdf(self, x: Tensor) -> Tensor:
        return incomplete_gamma(self.a, x, upper=False)

    def sf(self, x: Tensor) -> Tensor:
        return incomplete_gamma(self.a, x, upper=True)

    def ppf(self, p: Tensor) -> Tensor:
        return gamma_quantile(self.a, p, upper=False)

    def isf(self, p: Tensor) -> Tensor:
        return gamma_quantile(self.a, p, upper=True)

    def mean(self) -> Value:
        return self.a

    variance = mean

    def mode(self) -> Value:
        return (self.a - 1).clamp(min=0)

    def entropy(self) -> Value:
        return self.a + self.a.lgamma() + (1 - self.a) * self.a.digamma()

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        return draws.gammas(shape, self.a)


class InverseGamma(Law):
    low, excludes_low = 0.0, True

    def __init__(self, a: Tensor) -> None:
        self.a, self.inverse = a, Gamma(a)

    def log_density(self, x: Tensor) -> Tensor:
        return self.inverse.log_density(1 / x) - 2 * x.log()

    def cdf(self, x: Tensor) -> Tensor:
        return self.inverse.sf(1 / x)

    def sf(self, x: Tensor) -> Tensor:
        return self.inverse.cdf(1 / x)

    def ppf(self, p: Tensor) -> Tensor:
        return 1 / self.inverse.isf(p)

    def isf(self, p: Tensor) -> Tensor:
        return 1 / self.inverse.ppf(p)

    def mean(self) -> Value:
        return where(self.a > 1, 1 / (self.a - 1), math.inf)

    def mode(self) -> Value:
        return 1 / (self.a + 1)

    def variance(self) -> Value:
        return where(self.a > 2, 1 / ((self.a - 1).square() * (self.a - 2)), math.inf)

    def entropy(self) -> Value:
        return self.inverse.entropy() - 2 * self.a.digamma()

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        return 1 / self.inverse.draw(shape, like)


class LogNormal(Law):
    low, excludes_low = 0.0, True

    def __init__(self, spread: Tensor) -> None:
        self.spread = spread

    def log_density(self, x: Tensor) -> Tensor:
        logarithm = x.log()
        return _NORMAL.log_density(logarithm / self.spread) - logarithm - self.spread.log()

    def cdf(self, x: Tensor) -> Tensor:
        return _NORMAL.cdf(x.log() / self.spread)

    def sf(self, x: Tensor) -> Tensor:
        return _NORMAL.sf(x.log() / self.spread)

    def log_cdf(self, x: Tensor) -> Tensor:
        return _NORMAL.log_cdf(x.log() / self.spread)

    def log_sf(self, x: Tensor) -> Tensor:
        return _NORMAL.log_sf(x.log() / self.spread)

    def ppf(self, p: Tensor) -> Tensor:
        return (self.spread * _NORMAL.ppf(p)).exp()

    def isf(self, p: Tensor) -> Tensor:
        return (self.spread * _NORMAL.isf(p)).exp()

    def mean(self) -> Value:
        return (self.spread.square() / 2).exp()

    def variance(self) -> Value:
        return self.spread.square().expm1() * self.spread.square().exp()

    def entropy(self) -> Value:
        return _NORMAL.entropy() + self.spread.log()


class _Half(Law):
    """The law of |x|, where x follows the symmetric law `whole`."""

    low, whole = 0.0, Law()

    def log_density(self, x: Tensor) -> Tensor:
        return self.whole.log_density(x) + LOG_TWO

    def sf(self, x: Tensor) -> Tensor:
        return 2 * self.whole.sf(x)

    def isf(self, p: Tensor) -> Tensor:
        return self.whole.isf(p / 2)

    def mode(self) -> Value:
        return 0.0

    def entropy(self) -> Value:
        return self.whole.entropy() - LOG_TWO

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        return abs(self.whole.draw(shape, like))


class HalfNormal(_Half):
    whole = _NORMAL

    def cdf(self, x: Tensor) -> Tensor:
        return (x / math.sqrt(2)).erf()

    def log_sf(self, x: Tensor) -> Tensor:
        return where(x < 1, (-self.cdf(x)).log1p(), _NORMAL.log_sf(x) + LOG_TWO)

    def ppf(self, p: Tensor) -> Tensor:
        return math.sqrt(2) * p.erfinv()

    def mean(self) -> Value:
        return math.sqrt(2 / math.pi)

    def variance(self) -> Value:
        return 1 - 2 / math.pi


class HalfCauchy(_Half):
    whole = Cauchy()

    def cdf(self, x: Tensor) -> Tensor:
        return x.atan() * (2 / math.pi)

    def ppf(self, p: Tensor) -> Tensor:
        return where(p < 0.5, (p * (math.pi / 2)).tan(), self.isf(1 - p))

    def mean(self) -> Value:
        return math.inf

    variance = mean


class Uniform(Law):
    low, high = 0.0, 1.0

    def log_density(self, x: Tensor) -> Tensor:
        return 0 * x

    def cdf(self, x: Tensor) -> Tensor:
        return x

    def sf(self, x: Tensor) -> Tensor:
        return 1 - x

    def ppf(self, p: Tensor) -> Tensor:
        return p

    def isf(self, p: Tensor) -> Tensor:
        return 1 - p

    def mean(self) -> Value:
        return 0.5

    def mode(self) -> Value:
        return math.nan

    def variance(self) -> Value:
        return 1 / 12

    def entropy(self) -> Value:
        return 0.0


class Beta(Law):
    low, high = 0.0, 1.0

    def __init__(self, a: Tensor, b: Tensor) -> None:
        self.a, self.b = a, b

    def log_density(self, x: Tensor) -> Tensor:
        return beta_log_density(self.a, self.b, x)

    def cdf(self, x: Tensor) -> Tensor:
        return incomplete_beta(self.a, self.b, x, upper=False)

    def sf(self, x: Tensor) -> Tensor:
        return incomplete_beta(self.a, self.b, x, upper=True)

    def ppf(self, p: Tensor) -> Tensor:
        return beta_quantile(self.a, self.b, p, upper=False)

    def isf(self, p: Tensor) -> Tensor:
        return beta_quantile(self.a, self.b, p, upper=True)

    def mean(self) -> Value:
        return self.a / (self.a + self.b)

    def variance(self) -> Value:
        total = self.a + self.b
        return self.a * self.b / (total.square() * (total + 1))

    def entropy(self) -> Value:
        a, b = self.a, self.b
        return log_beta(a, b) - (a - 1) * a.digamma() - (b - 1) * b.digamma() + (a + b - 2) * (a + b).digamma()

    def draw_logits(self, shape: Shape) -> Tensor:
        """Draws of log(x / (1 - x))."""
        return draws.log_gammas(shape, self.a) - draws.log_gammas(shape, self.b)

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        return draws.inside_unit_interval(self.draw_logits(shape).sigmoid().to(like.dtype))


class Fisher(Law):
    """The F distribution. With r = x · df1 / df2, r / (1 + r) follows a beta law, and 1 / (1 + r) its mirror image."""

    low = 0.0

    def __init__(self, df1: Tensor, df2: Tensor) -> None:
        self.a, self.b, self.ratio = df1 / 2, df2 / 2, df1 / df2
        self.share, self.rest = Beta(self.a, self.b), Beta(self.b, self.a)

    def log_density(self, x: Tensor) -> Tensor:
        a, b, r = self.a, self.b, self.ratio * x
        return xlogy(a - 1, r) - (a + b) * r.log1p() + (self.ratio.log() - log_beta(a, b))

    def cdf(self, x: Tensor) -> Tensor:
        return self.share.cdf(1 / (1 + 1 / (self.ratio * x)))

    def sf(self, x: Tensor) -> Tensor:
        return self.rest.cdf(1 / (1 + self.ratio * x))

    def ppf(self, p: Tensor) -> Tensor:
        return self.share.ppf(p) / (self.ratio * self.rest.isf(p))

    def isf(self, p: Tensor) -> Tensor:
        return self.share.isf(p) / (self.ratio * self.rest.ppf(p))

    def mean(self) -> Value:
        return where(self.b > 1, self.b / (self.b - 1), math.inf)

    def mode(self) -> Value:
        return where(self.a > 1, (self.a - 1) / ((self.b + 1) * self.ratio), math.nan)

    def variance(self) -> Value:
        return where(self.b > 2, self.mean().square() * (self.a + self.b - 1) / (self.a * (self.b - 2)), math.inf)

    def entropy(self) -> Value:
        return self.share.entropy() - 2 * (self.b.digamma() - (self.a + self.b).digamma()) - self.ratio.log()

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        return draws.above_zero((self.share.draw_logits(shape).exp() / self.ratio).to(like.dtype))


class Kumaraswamy(ByHazard):
    high = 1.0

    def __init__(self, a: Tensor, b: Tensor) -> None:
        self.a, self.b = a, b

    def log_density(self, x: Tensor) -> Tensor:
        return (self.a * self.b).log() + xlogy(self.a - 1, x) + xlogy(self.b - 1, -(self.a * x.log()).expm1())

    def hazard(self, x: Tensor) -> Tensor:
        return -xlog1py(self.b, -(x**self.a))

    def at_hazard(self, hazard: Tensor) -> Tensor:
        return (log_one_minus_exp(-hazard / self.b) / self.a).exp()

    def _moment(self, power: int) -> Tensor:
        return self.b * log_beta(1 + power / self.a, self.b).exp()

    def mean(self) -> Value:
        return self._moment(1)

    def mode(self) -> Value:
        return where((self.a < 1) | (self.b < 1), math.nan, ((self.a - 1) / (self.a * self.b - 1)) ** (1 / self.a))

    def variance(self) -> Value:
        return self._moment(2) - self._moment(1).square()

    def entropy(self) -> Value:
        return 1 - 1 / self.b + (1 - 1 / self.a) * ((self.b + 1).digamma() + EULER) - (self.a * self.b).log()

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        return draws.inside_unit_interval(self.isf(draws.uniforms(shape, like)))
