"""The regularised incomplete gamma and beta functions, and their inverses.

Their derivatives in the shapes a and b have no closed form. Each is an integral over the smaller tail, which a fixed
quadrature rule gives to near the dtype's precision. Higher orders differentiate that rule.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import Operand, Tensor, primitive
from autodiff.kernels import Formula
from autodiff.ops.declare import accumulating, function, in_place, method
from autodiff.ops.elementwise import promoted
from autodiff.ops.pointwise.arithmetic import exp, sqrt
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.pointwise.special_functions import digamma, lgamma
from autodiff.ops.pointwise.transcendental import expm1, from_scipy, log1p, xlog1py, xlogy
from autodiff.ops.tensors.conversion import constant_on_device_of


@functools.cache
def _rule(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for a decaying function of u > 0: equal steps in t, where u = exp(t - exp(-t))."""
    t, step = np.linspace(*((-3.6, 4.2, 80) if dtype == dtypes.float64 else (-2.8, 3.3, 32)), retstep=True)
    nodes = np.exp(t - np.exp(-t))
    return nodes.astype(dtype), (step * nodes * (1 + np.exp(-t))).astype(dtype)


@primitive(composite=lambda *values, term: term.function(*values).sum(-1), batching="broadcast")
def _sum_of_terms(*values: np.ndarray, term: Formula) -> np.ndarray:
    return kernels.sum_of(term, *values, axes=(max(x.ndim for x in values) - 1,))[..., 0]


def _integrator(term: Callable) -> Callable[..., Tensor]:
    """A function of tensors that sums the formula `term(node, weight, *tensors)` over the rule, in one kernel."""
    formula = Formula(term, term.__code__.co_argcount)

    @accumulating
    @functools.wraps(term)
    def integrate(*parameters: Tensor) -> Tensor:
        like = parameters[-1]
        rule = [constant_on_device_of(x, like) for x in _rule(like._array.dtype)]
        return _sum_of_terms(*rule, *[x.unsqueeze(-1) for x in parameters], term=formula)

    return integrate


@_integrator
def gamma_quantile_slope(node: Any, weight: Any, a: Any, log_x: Any) -> Any:
    """Of (a, log x): the derivative of log x in a, where x moves so that P(a, x) stays the same."""
    x = exp(log_x)
    is_low = x < a + 1
    # The lower tail decays slowly for a small a, so it is taken from P(a, x) = P(a + 1, x) + xᵃ e⁻ˣ / Γ(a + 1).
    raised = where(is_low, a + 1, a)
    # The density of log x falls by about 1/e over `width`. `score + u` is its logarithm's derivative in the shape.
    score, width = log_x - digamma(raised), 1 / (abs(raised - x) + sqrt(x))
    width = where(is_low, -width, width)
    u = node * width
    tail = width * (score + u) * exp(raised * u - x * expm1(u))
    # The rule integrates exp(-node) to 1, which brings the recurrence's own term under the sum.
    return weight * where(is_low, (x * tail - score * exp(-node)) / a, tail)


def gamma_log_density(a: Tensor, x: Tensor) -> Tensor:
    """The logarithm of the derivative of P(a, x) in x."""
    return xlogy(a - 1, x) - x - lgamma(a)


def _gamma_shift(a: Tensor, x: Tensor, weigh: Callable[[Tensor], Any]) -> Tensor:
    """`weigh(x)` times the derivative of the quantile x in a. The ends of the range do not move."""
    inside = (x != 0) & (x != math.inf)
    x = where(inside, x, 1)
    return where(inside, weigh(x) * x * gamma_quantile_slope(a, x.log()), 0)


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    return where(x == math.inf, 0, gamma_log_density(a, x).exp())


@primitive(
    a=lambda g, a, x, upper: (g if upper else -g) * _gamma_shift(a, x, functools.partial(_gamma_density, a)),
    x=lambda g, a, x, upper: (-g if upper else g) * _gamma_density(a, x),
    batching="broadcast",
)
def incomplete_gamma(a: np.ndarray, x: np.ndarray, *, upper: bool) -> np.ndarray:
    """P(a, x), or 1 - P(a, x) if `upper`."""
    return from_scipy("gammaincc" if upper else "gammainc", a, x)


@primitive(
    a=lambda g, a, out: g * _gamma_shift(a, out, lambda x: 1),
    p=lambda g, a, out, upper: (-g if upper else g) / _gamma_density(a, out),
    batching="broadcast",
)
def gamma_quantile(a: np.ndarray, p: np.ndarray, *, upper: bool) -> np.ndarray:
    """The x at which `incomplete_gamma` is p."""
    return from_scipy("gammainccinv" if upper else "gammaincinv", a, p)


@function(accumulates=True)
def gammainc(input: Tensor, other: Operand) -> Tensor:
    """The regularised lower incomplete gamma function P(input, other)."""
    return incomplete_gamma(*promoted([input, other], to_float=True), upper=False)


@function(accumulates=True)
def gammaincc(input: Tensor, other: Operand) -> Tensor:
    """1 - `gammainc`, accurate where it is small."""
    return incomplete_gamma(*promoted([input, other], to_float=True), upper=True)


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    """The logarithm of the complete beta function."""
    return lgamma(a) + lgamma(b) - lgamma(a + b)


def beta_log_density(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """The logarithm of the derivative of I(a, b, x) in x."""
    return xlogy(a - 1, x) + xlog1py(b - 1, -x) - log_beta(a, b)


@_integrator
def _beta_tail(node: Any, weight: Any, width: Any, a: Any, b: Any, x: Any, score: Any, in_a: Any) -> Any:
    """The derivative of I(a, b, x) over the density of logit x: in a where `in_a` is 1, and else in b."""
    u = -node * width
    growth = log1p(x * expm1(u))
    return weight * width * (score + in_a * u - growth) * exp(a * u - (a + b) * growth)


def beta_shape_slope(a: Tensor, b: Tensor, x: Tensor, y: Tensor, in_a: bool) -> Tensor:
    """The derivative of I(a, b, x) in a, or else in b. y is 1 - x, which the caller may know more exactly."""
    inside = (x != 0) & (y != 0)
    x, y = where(inside, x, 0.5), where(inside, y, 0.5)
    # The upper tail is the lower one of 1 - x, with the shapes exchanged.
    is_low = x * (b + 1) < y * (a + 1)
    a, b, x, y = where(is_low, a, b), where(is_low, b, a), where(is_low, x, y), where(is_low, y, x)
    is_first = is_low if in_a else ~is_low
    # As for the gamma function, I(a, b, x) = I(a + 1, b, x) + step.
    log_x, log_y = where(x < 0.5, x.log(), (-y).log1p()), where(x < 0.5, (-x).log1p(), y.log())
    step = (a * log_x + b * log_y - log_beta(a, b)).exp() / a
    score = where(is_first, log_x, log_y) - digamma(where(is_first, a + 1, b)) + digamma(a + b)
    width = 1 / (abs((a + 1) * y - b * x) + ((a + b + 1) * x * y).sqrt())
    tail = _beta_tail(width.detach(), a + 1, b, x, score + 1 / (a + b), is_first.to(x.dtype))
    slope = step * (score + x * (a + b) * tail)
    return where(inside, where(is_low, slope, -slope), 0)


def _beta_density(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    return beta_log_density(a, b, x).exp()


@primitive(
    a=lambda g, a, b, x, upper: (-g if upper else g) * beta_shape_slope(a, b, x, 1 - x, True),
    b=lambda g, a, b, x, upper: (-g if upper else g) * beta_shape_slope(a, b, x, 1 - x, False),
    x=lambda g, a, b, x, upper: (-g if upper else g) * _beta_density(a, b, x),
    batching="broadcast",
)
def incomplete_beta(a: np.ndarray, b: np.ndarray, x: np.ndarray, *, upper: bool) -> np.ndarray:
    """I(a, b, x), or 1 - I(a, b, x) if `upper`."""
    return from_scipy("betaincc" if upper else "betainc", a, b, x)


def _beta_shift(a: Tensor, b: Tensor, x: Tensor, in_a: bool) -> Tensor:
    """The derivative of the quantile x in a, or else in b."""
    return where((x == 0) | (x == 1), 0, -beta_shape_slope(a, b, x, 1 - x, in_a) / _beta_density(a, b, x))


@primitive(
    a=lambda g, a, b, out: g * _beta_shift(a, b, out, True),
    b=lambda g, a, b, out: g * _beta_shift(a, b, out, False),
    p=lambda g, a, b, out, upper: (-g if upper else g) / _beta_density(a, b, out),
    batching="broadcast",
)
def beta_quantile(a: np.ndarray, b: np.ndarray, p: np.ndarray, *, upper: bool) -> np.ndarray:
    """The x at which `incomplete_beta` is p."""
    return from_scipy("betainccinv" if upper else "betaincinv", a, b, p)


igamma, igammac = gammainc, gammaincc
for _name, _function in (("igamma", igamma), ("igammac", igammac)):
    in_place(method(_function, _name), f"{_name}_")
