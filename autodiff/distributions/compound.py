"""Mixtures, and the Gaussian on the simplex."""

from typing import Any, Self

from autodiff.core import Operand, Tensor, as_operand
from autodiff.distributions import constraints
from autodiff.distributions.base import Distribution, Shape
from autodiff.distributions.discrete import Categorical
from autodiff.distributions.reals import Normal
from autodiff.distributions.transformed import TransformedDistribution
from autodiff.distributions.transforms import StickBreakingTransform
from autodiff.ops.elementwise import check_broadcast


class MixtureSameFamily(Distribution):
    """A draw from the component that a `Categorical` picks. The components are the last batch axis of the second."""

    _batched = ("_component_distribution",)

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution, validate_args: bool | None = None
    ) -> None:
        weights, parts = mixture_distribution, component_distribution
        if not isinstance(weights, Categorical) or not isinstance(parts, Distribution):
            raise ValueError(f"MixtureSameFamily: expected a Categorical and a Distribution, got {weights}, {parts}")
        if parts.batch_shape[-1:] != (weights._num_events,):
            raise ValueError(f"MixtureSameFamily: {weights._num_events} weights for a batch of {parts.batch_shape}")
        batch = check_broadcast("MixtureSameFamily", weights.batch_shape, parts.batch_shape[:-1])
        if batch != parts.batch_shape[:-1]:
            parts = parts.expand((*batch, weights._num_events))
        self._mixture_distribution, self._component_distribution = weights, parts
        super().__init__(batch, parts.event_shape, validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new = super().expand(batch_shape, _instance)
        new._mixture_distribution = self._mixture_distribution.expand(batch_shape)
        return new

    @property
    def mixture_distribution(self) -> Categorical:
        """The weights."""
        return self._mixture_distribution

    @property
    def component_distribution(self) -> Distribution:
        """The components."""
        return self._component_distribution

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        """The values that every component allows."""
        return constraints.MixtureSameFamilyConstraint(self.component_distribution.support)

    @property
    def _axis(self) -> int:
        """Where the components are, in values that end with an event."""
        return -1 - len(self.event_shape)

    def _pad(self, x: Operand) -> Tensor:
        return as_operand(x).unsqueeze(self._axis)

    def _weighted_sum(self, each: Tensor) -> Tensor:
        weights = self.mixture_distribution.probs
        return (weights.reshape(*weights.shape, *[1] * len(self.event_shape)) * each).sum(self._axis)

    @property
    def mean(self) -> Tensor:
        return self._weighted_sum(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        parts = self.component_distribution
        return self._weighted_sum(parts.variance + (parts.mean - self._pad(self.mean)).square())

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        weights = self.mixture_distribution
        if weights.batch_shape != self.batch_shape:  # each member of the batch picks for itself
            weights = weights.expand(self.batch_shape)
        picks = weights.sample(sample_shape)
        index = picks.reshape(*picks.shape, *[1] * -self._axis).expand(*picks.shape, 1, *self.event_shape)
        return self.component_distribution.sample(sample_shape).gather(self._axis, index).squeeze(self._axis)

    def log_prob(self, value: Operand) -> Tensor:
        if self._validate_args:
            self._validate_sample(as_operand(value))
        return (self.component_distribution.log_prob(self._pad(value)) + self.mixture_distribution.logits).logsumexp(-1)

    def cdf(self, value: Operand) -> Tensor:
        return (self.component_distribution.cdf(self._pad(value)) * self.mixture_distribution.probs).sum(-1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.mixture_distribution}, {self.component_distribution})"


class LogisticNormal(TransformedDistribution):
    """The `StickBreakingTransform` of a `Normal(loc, scale)` (..., n): vectors (..., n + 1) that sum to 1."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support, has_rsample = constraints.simplex, True
    _batched = ()

    def __init__(self, loc: Operand, scale: Operand, validate_args: bool | None = None) -> None:
        base = Normal(loc, scale, False)
        super().__init__(base if base.batch_shape else base.expand((1,)), StickBreakingTransform(), validate_args)

    @property
    def loc(self) -> Tensor:
        """The mean of the Gaussian."""
        return self.base_dist.base_dist.loc

    @property
    def scale(self) -> Tensor:
        """The standard deviation of the Gaussian."""
        return self.base_dist.base_dist.scale
