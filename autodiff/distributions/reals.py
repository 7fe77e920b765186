"""Distributions over all real numbers. Their parameters broadcast to the batch shape."""

import math

from autodiff.core import Operand, Tensor
from autodiff.distributions.base import ExponentialFamily, Shape
from autodiff.distributions.bounded import Uniform
from autodiff.distributions.constraints import positive, real
from autodiff.distributions.transformed import TransformedDistribution
from autodiff.distributions.transforms import AffineTransform, ExpTransform
from autodiff.distributions.univariate import Reparameterized, Univariate
from autodiff.distributions.utils import broadcast_parameters
from autodiff.grad_mode import no_grad
from autodiff.laws import reals as laws
from autodiff.laws.base import Placed
from autodiff.laws.draws import inside_unit_interval


class _LocationScale(Reparameterized):
    arg_constraints = {"loc": real, "scale": positive}
    support = real
    _batched = ("loc", "scale")

    def __init__(self, loc: Operand, scale: Operand, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_parameters(type(self).__name__, loc, scale)
        super().__init__(self.loc.shape, (), validate_args)


class Normal(_LocationScale, ExponentialFamily):
    """The Gaussian with mean `loc` and standard deviation `scale`."""

    _mean_carrier_measure = 0

    def _placed(self) -> Placed:
        return Placed(laws.Normal(), self.loc, self.scale)

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        # Not through `rsample`. Subclasses that squash their draws override each of the two, and call ours from it.
        with no_grad():
            return self._draw(sample_shape).detach()

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return self.loc / self.scale.square(), -0.5 / self.scale.square()

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        linear, quadratic = natural_params
        return 0.5 * (-math.pi / quadratic).log() - linear.square() / (4 * quadratic)


class Laplace(_LocationScale):
    """The density exp(-|x - loc| / scale) / (2 scale)."""

    def _placed(self) -> Placed:
        return Placed(laws.Laplace(), self.loc, self.scale)


class Cauchy(_LocationScale):
    """The ratio of two Gaussians, with median `loc`, and half its mass within `scale` of that. It has no mean."""

    def _placed(self) -> Placed:
        return Placed(laws.Cauchy(), self.loc, self.scale)

    @property
    def variance(self) -> Tensor:
        return self._for_batch(math.inf)


class Gumbel(Reparameterized, TransformedDistribution):
    """The distribution of a maximum: its cdf is exp(-exp(-(x - loc) / scale))."""

    arg_constraints = {"loc": real, "scale": positive}
    support = real
    _batched = ("loc", "scale")

    def __init__(self, loc: Operand, scale: Operand, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_parameters("Gumbel", loc, scale)
        ends = [inside_unit_interval(self.loc.new_full((), end)).expand(self.loc.shape) for end in (0, 1)]
        log = ExpTransform().inv
        steps = [log, AffineTransform(0, -1), log, AffineTransform(self.loc, -self.scale)]
        super().__init__(Uniform(ends[0], ends[1], False), steps, validate_args)

    def _placed(self) -> Placed:
        return Placed(laws.Gumbel(), self.loc, self.scale)


class StudentT(Reparameterized):
    """Student's t with `df` degrees of freedom, scaled by `scale` and moved to `loc`."""

    arg_constraints = {"df": positive, "loc": real, "scale": positive}
    support = real
    _batched = ("df", "loc", "scale")

    def __init__(
        self, df: Operand, loc: Operand = 0.0, scale: Operand = 1.0, validate_args: bool | None = None
    ) -> None:
        self.df, self.loc, self.scale = broadcast_parameters("StudentT", df, loc, scale)
        super().__init__(self.df.shape, (), validate_args)

    def _placed(self) -> Placed:
        return Placed(laws.Student(self.df), self.loc, self.scale)


class VonMises(Univariate):
    """An angle around `loc`, with a density in proportion to exp(concentration · cos(x - loc)).

    Draws lie in [-π, π). The mean and the variance are the circular ones.
    """

    arg_constraints = {"loc": real, "concentration": positive}
    support = real
    _batched = ("loc", "concentration")

    def __init__(self, loc: Operand, concentration: Operand, validate_args: bool | None = None) -> None:
        self.loc, self.concentration = broadcast_parameters("VonMises", loc, concentration)
        super().__init__(self.loc.shape, (), validate_args)

    def _placed(self) -> Placed:
        return Placed(laws.VonMises(self.concentration), self.loc)

    @property
    def variance(self) -> Tensor:
        return laws.VonMises(self.concentration).circular_variance()

    def _draw(self, sample_shape: Shape) -> Tensor:
        return (super()._draw(sample_shape) + math.pi) % (2 * math.pi) - math.pi
