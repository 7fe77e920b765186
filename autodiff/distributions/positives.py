"""Distributions over the numbers above a bound, most often 0. Their parameters broadcast to the batch shape."""

import math

from autodiff.core import Operand, Tensor
from autodiff.distributions import constraints
from autodiff.distributions.base import ExponentialFamily, Shape, as_float
from autodiff.distributions.constraints import Constraint, nonnegative, positive, real
from autodiff.distributions.reals import Cauchy, Normal
from autodiff.distributions.transformed import TransformedDistribution
from autodiff.distributions.transforms import AbsTransform, AffineTransform, ExpTransform, PowerTransform
from autodiff.distributions.univariate import Reparameterized
from autodiff.distributions.utils import broadcast_parameters, derived
from autodiff.laws import bounded as laws
from autodiff.laws.base import Placed
from autodiff.laws.draws import above_zero
from autodiff.ops.pointwise.conditional import where


class Exponential(Reparameterized, ExponentialFamily):
    """The waiting time for an event that comes at `rate`."""

    arg_constraints = {"rate": positive}
    support = nonnegative
    _batched = ("rate",)
    _mean_carrier_measure = 0

    def __init__(self, rate: Operand, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_parameters("Exponential", rate)
        super().__init__(self.rate.shape, (), validate_args)

    def _placed(self) -> Placed:
        return Placed(laws.Exponential(), None, 1 / self.rate)

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (-self.rate,)

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        return -(-natural_params[0]).log()


class Gamma(Reparameterized, ExponentialFamily):
    """A density in proportion to x ** (concentration - 1) · exp(-rate · x). Draws have a gradient for both."""

    arg_constraints = {"concentration": positive, "rate": positive}
    support = nonnegative
    _batched = ("concentration", "rate")
    _mean_carrier_measure = 0

    def __init__(self, concentration: Operand, rate: Operand, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = broadcast_parameters(type(self).__name__, concentration, rate)
        super().__init__(self.rate.shape, (), validate_args)

    def _placed(self) -> Placed:
        return Placed(laws.Gamma(self.concentration), None, 1 / self.rate)

    def _draw(self, sample_shape: Shape) -> Tensor:
        return above_zero(super()._draw(sample_shape))

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return self.concentration - 1, -self.rate

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        power, slope = natural_params
        return (power + 1).lgamma() - (power + 1) * (-slope).log()


class Chi2(Gamma):
    """The sum of the squares of `df` standard Gaussians."""

    arg_constraints = {"df": positive}
    _batched = Gamma._batched

    def __init__(self, df: Operand, validate_args: bool | None = None) -> None:
        super().__init__(broadcast_parameters("Chi2", df)[0] / 2, 0.5, validate_args)

    @property
    def df(self) -> Tensor:
        """The degrees of freedom."""
        return 2 * self.concentration


class InverseGamma(Reparameterized, TransformedDistribution):
    """The reciprocal of a `Gamma(concentration, rate)`."""

    arg_constraints = {"concentration": positive, "rate": positive}
    support = positive
    _batched = ("concentration",)

    def __init__(self, concentration: Operand, rate: Operand, validate_args: bool | None = None) -> None:
        base = Gamma(concentration, rate, False)
        super().__init__(base, PowerTransform(base.rate.new_full((), -1)), validate_args)

    @property
    def concentration(self) -> Tensor:
        """The shape parameter."""
        return self.base_dist.concentration

    @property
    def rate(self) -> Tensor:
        """The rate of the reciprocal, which is the scale of this distribution."""
        return self.base_dist.rate

    def _placed(self) -> Placed:
        return Placed(laws.InverseGamma(self.concentration), None, self.rate)


class FisherSnedecor(Reparameterized):
    """The F distribution: the ratio of two `Chi2`s, each divided by its degrees of freedom."""

    arg_constraints = {"df1": positive, "df2": positive}
    support = positive
    _batched = ("df1", "df2")

    def __init__(self, df1: Operand, df2: Operand, validate_args: bool | None = None) -> None:
        self.df1, self.df2 = broadcast_parameters("FisherSnedecor", df1, df2)
        super().__init__(self.df1.shape, (), validate_args)

    def _placed(self) -> Placed:
        return Placed(laws.Fisher(self.df1, self.df2))

    @property
    def mean(self) -> Tensor:
        return where(self.df2 > 2, super().mean, math.nan)

    @property
    def variance(self) -> Tensor:
        return where(self.df2 > 4, super().variance, math.nan)


class LogNormal(TransformedDistribution):
    """exp of a `Normal(loc, scale)`."""

    arg_constraints = {"loc": real, "scale": positive}
    support, has_rsample = positive, True
    _batched = ()

    def __init__(self, loc: Operand, scale: Operand, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, False), ExpTransform(), validate_args)

    @property
    def loc(self) -> Tensor:
        """The mean of the logarithm."""
        return self.base_dist.loc

    @property
    def scale(self) -> Tensor:
        """The standard deviation of the logarithm."""
        return self.base_dist.scale

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale.square() / 2).exp()

    @property
    def mode(self) -> Tensor:
        return (self.loc - self.scale.square()).exp()

    @property
    def variance(self) -> Tensor:
        return self.scale.square().expm1() * self.mean.square()

    def cdf(self, value: Operand) -> Tensor:
        return super().cdf(self._as_value(value, self.loc))

    def log_prob(self, value: Operand) -> Tensor:
        return super().log_prob(as_float(value, self.loc))

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc


class _Half(Reparameterized, TransformedDistribution):
    arg_constraints = {"scale": positive}
    support = nonnegative

    @property
    def scale(self) -> Tensor:
        """The scale of the distribution that is folded."""
        return self.base_dist.scale

    def log_prob(self, value: Operand) -> Tensor:
        density = super().log_prob(value)
        return density if self._validate_args else where(as_float(value, self.scale) < 0, -math.inf, density)


class HalfNormal(_Half):
    """The absolute value of a `Normal(0, scale)`."""

    _batched = ("scale",)

    def __init__(self, scale: Operand, validate_args: bool | None = None) -> None:
        super().__init__(Normal(0, scale, False), AbsTransform(), validate_args)

    def _placed(self) -> Placed:
        return Placed(laws.HalfNormal(), None, self.scale)


class HalfCauchy(_Half):
    """The absolute value of a `Cauchy(0, scale)`."""

    _batched = ("scale",)

    def __init__(self, scale: Operand, validate_args: bool | None = None) -> None:
        super().__init__(Cauchy(0, scale, False), AbsTransform(), validate_args)

    def _placed(self) -> Placed:
        return Placed(laws.HalfCauchy(), None, self.scale)


class Weibull(Reparameterized, TransformedDistribution):
    """A lifetime that exceeds x with probability exp(-(x / scale) ** concentration)."""

    arg_constraints = {"scale": positive, "concentration": positive}
    support = positive
    _batched = ("scale", "concentration")
    concentration_reciprocal = derived(lambda self: 1 / self.concentration)

    def __init__(self, scale: Operand, concentration: Operand, validate_args: bool | None = None) -> None:
        self.scale, self.concentration = broadcast_parameters("Weibull", scale, concentration)
        steps = [PowerTransform(self.concentration_reciprocal), AffineTransform(0, self.scale)]
        super().__init__(Exponential(self.scale.new_ones(()).expand(self.scale.shape), False), steps, validate_args)

    def _placed(self) -> Placed:
        return Placed(laws.Weibull(self.concentration), None, self.scale)

    def _draw(self, sample_shape: Shape) -> Tensor:
        return above_zero(super()._draw(sample_shape))


class Pareto(Reparameterized, TransformedDistribution):
    """A value from `scale` upwards that exceeds x with probability (scale / x) ** alpha."""

    arg_constraints = {"alpha": positive, "scale": positive}
    _batched = ("scale", "alpha")

    def __init__(self, scale: Operand, alpha: Operand, validate_args: bool | None = None) -> None:
        self.scale, self.alpha = broadcast_parameters("Pareto", scale, alpha)
        steps = [ExpTransform(), AffineTransform(0, self.scale)]
        super().__init__(Exponential(self.alpha, False), steps, validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Constraint:
        """The numbers from `scale` upwards."""
        return constraints.greater_than_eq(self.scale)

    def _placed(self) -> Placed:
        return Placed(laws.Pareto(self.alpha), None, self.scale)


class GeneralizedPareto(Reparameterized):
    """The excess over a threshold `loc`. Its tail is heavy for a `concentration` above 0, and ends for one below."""

    arg_constraints = {"loc": real, "scale": positive, "concentration": real}
    _batched = ("loc", "scale", "concentration")

    def __init__(self, loc: Operand, scale: Operand, concentration: Operand, validate_args: bool | None = None) -> None:
        self.loc, self.scale, self.concentration = broadcast_parameters("GeneralizedPareto", loc, scale, concentration)
        super().__init__(self.loc.shape, (), validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Constraint:
        """The numbers from `loc` to the end of the tail."""
        tail = self.concentration
        return constraints.interval(self.loc, where(tail < 0, self.loc - self.scale / tail, math.inf))

    def _placed(self) -> Placed:
        return Placed(laws.GeneralizedPareto(self.concentration), self.loc, self.scale)

    @property
    def mean(self) -> Tensor:
        return where(self.concentration < 1, super().mean, math.nan)

    def log_survival_function(self, value: Operand) -> Tensor:
        """The log probability of a draw above `value`."""
        placed = self._placed()
        return placed.law.log_sf(placed.standardized(self._as_value(value, self.loc)))

    def log_cdf(self, value: Operand) -> Tensor:
        """The logarithm of `cdf`."""
        placed = self._placed()
        return placed.law.log_cdf(placed.standardized(self._as_value(value, self.loc)))
