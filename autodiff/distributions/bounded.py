"""Distributions over an interval. Their parameters broadcast to the batch shape."""

import math
from typing import Any

from autodiff.core import Operand, Tensor
from autodiff.distributions import constraints
from autodiff.distributions.base import ExponentialFamily, Shape
from autodiff.distributions.constraints import Constraint, positive, real, unit_interval
from autodiff.distributions.multivariate import Dirichlet
from autodiff.distributions.transformed import TransformedDistribution
from autodiff.distributions.transforms import AffineTransform, PowerTransform
from autodiff.distributions.trials import OfTrials
from autodiff.distributions.univariate import Reparameterized
from autodiff.distributions.utils import broadcast_parameters, derived
from autodiff.laws import bounded as laws
from autodiff.laws.base import Law, Placed, Value, log_one_minus_exp
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.pointwise.incomplete import log_beta
from autodiff.ops.shape.joining import stack
from autodiff.random import rand


class Uniform(Reparameterized):
    """Equal density on [low, high)."""

    _batched = ("low", "high")

    def __init__(self, low: Operand, high: Operand, validate_args: bool | None = None) -> None:
        self.low, self.high = broadcast_parameters("Uniform", low, high)
        super().__init__(self.low.shape, (), validate_args)

    @derived
    def arg_constraints(self) -> dict[str, Constraint]:
        """Each bound limits the other."""
        return {"low": constraints.less_than(self.high), "high": constraints.greater_than(self.low)}

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Constraint:
        """The numbers from `low` to `high`."""
        return constraints.interval(self.low, self.high)

    def _placed(self) -> Placed:
        return Placed(laws.Uniform(), self.low, self.high - self.low)

    def _draw(self, sample_shape: Shape) -> Tensor:
        shares = rand(self._extended_shape(sample_shape), dtype=self.low.dtype, device=self.low.device)
        draws = self._placed().at(shares)
        # Rounding can reach `high`, which has no density.
        return where(draws < self.high, draws, self.low)

    def log_prob(self, value: Operand) -> Tensor:
        value = self._as_value(value, self.low)
        return where((self.low <= value) & (value < self.high), -self._placed().entropy(), -math.inf)

    def cdf(self, value: Operand) -> Tensor:
        return super().cdf(value).clamp(0, 1)


class Beta(Reparameterized, ExponentialFamily):
    """A density in proportion to x ** (concentration1 - 1) · (1 - x) ** (concentration0 - 1) on [0, 1]."""

    arg_constraints = {"concentration1": positive, "concentration0": positive}
    support = unit_interval
    _batched = ("concentration1", "concentration0")
    _dirichlet = derived(lambda self: Dirichlet(stack([self.concentration1, self.concentration0], -1), False))

    def __init__(self, concentration1: Operand, concentration0: Operand, validate_args: bool | None = None) -> None:
        self.concentration1, self.concentration0 = broadcast_parameters("Beta", concentration1, concentration0)
        super().__init__(self.concentration1.shape, (), validate_args)

    def _placed(self) -> Placed:
        return Placed(laws.Beta(self.concentration1, self.concentration0))

    @property
    def mode(self) -> Tensor:
        return self._dirichlet.mode[..., 0]

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return self.concentration1, self.concentration0

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        return log_beta(*natural_params)


class Kumaraswamy(Reparameterized, TransformedDistribution):
    """Much like `Beta`, with the cdf 1 - (1 - x ** concentration1) ** concentration0."""

    arg_constraints = {"concentration1": positive, "concentration0": positive}
    support = unit_interval
    _batched = ("concentration1", "concentration0")

    def __init__(self, concentration1: Operand, concentration0: Operand, validate_args: bool | None = None) -> None:
        a, b = self.concentration1, self.concentration0 = broadcast_parameters(
            "Kumaraswamy", concentration1, concentration0
        )
        steps = [PowerTransform(1 / b), AffineTransform(1.0, -1.0), PowerTransform(1 / a)]
        super().__init__(Uniform(a.new_zeros(()).expand(a.shape), 1, False), steps, validate_args)

    def _placed(self) -> Placed:
        return Placed(laws.Kumaraswamy(self.concentration1, self.concentration0))


# The series of log(sinh(h) / h) / h² in h².
_SINH_TERMS = [1 / 6, -1 / 180, 1 / 2835, -1 / 37800, 1 / 467775, -691 / 3831077250, 2 / 127702575]


def _log_mean_exp(slope: Tensor) -> Tensor:
    """The logarithm of (exp(slope) - 1) / slope, the integral of exp(slope · x) over [0, 1]."""
    half, size = slope / 2, abs(slope)
    near = half + half.square() * laws.power_series(half.square(), _SINH_TERMS)
    return where(size < 0.5, near, slope.clamp(min=0) + log_one_minus_exp(-size) - size.log())


class _Tilted(Law):
    """A density in proportion to exp(slope · x) on [0, 1]. Near a slope of 0, series replace the closed forms."""

    def __init__(self, slope: Tensor) -> None:
        self.slope = slope

    def log_density(self, x: Tensor) -> Tensor:
        return self.slope * x - _log_mean_exp(self.slope)

    def cdf(self, x: Tensor) -> Tensor:
        return x * (_log_mean_exp(self.slope * x) - _log_mean_exp(self.slope)).exp()

    def ppf(self, p: Tensor) -> Tensor:
        # A rising density is mirrored, so that nothing overflows.
        rises = self.slope > 0
        slope, p = where(rises, -self.slope, self.slope), where(rises, 1 - p, p)
        x = laws.GeneralizedPareto(slope).hazard(p * _log_mean_exp(slope).exp()).clamp(max=1)
        return where(rises, 1 - x, x)

    def mean(self) -> Value:
        half = self.slope / 2
        series = half * laws.power_series(half.square(), [2 * k * term for k, term in enumerate(_SINH_TERMS, 1)])
        return 0.5 + where(abs(half) < 0.25, series, 1 / half.tanh() - 1 / half) / 2

    def variance(self) -> Value:
        half, terms = self.slope / 2, [2 * k * (2 * k - 1) * term for k, term in enumerate(_SINH_TERMS, 1)]
        closed = 1 / half.square() - 1 / half.clamp(-40, 40).sinh().square()
        return where(abs(half) < 0.25, laws.power_series(half.square(), terms), closed) / 4

    def entropy(self) -> Value:
        return _log_mean_exp(self.slope) - self.slope * self.mean()


class ContinuousBernoulli(Reparameterized, OfTrials, ExponentialFamily):
    """A density on [0, 1] in proportion to probs ** x · (1 - probs) ** (1 - x).

    `lims` says where PyTorch changes to a series around 1/2. The series here is exact to rounding, and needs none.
    """

    arg_constraints = {"probs": unit_interval, "logits": real}
    support = unit_interval
    _batched = ("_param", "probs", "logits")
    _mean_carrier_measure = 0

    def __init__(
        self,
        probs: Operand | None = None,
        logits: Operand | None = None,
        lims: Any = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:
        (given,) = self._one_of(probs, logits)
        self._keep(given, probs is None)
        super().__init__(given.shape, (), validate_args)

    def _placed(self) -> Placed:
        return Placed(_Tilted(self.logits))

    def cdf(self, value: Operand) -> Tensor:
        return _Tilted(self.logits).cdf(self._as_value(value, self._param).clamp(0, 1))

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.logits,)

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        return _log_mean_exp(*natural_params)
