"""Distributions of one number, whose mathematics is a law of `autodiff.laws`."""

from autodiff.core import Operand, Tensor
from autodiff.distributions.base import Distribution, Shape, as_float
from autodiff.grad_mode import no_grad
from autodiff.laws.base import Placed, Value


class Univariate(Distribution):
    """A family says in `_placed` which law its parameters stand for. The first of `_batched` gives the dtype."""

    def _placed(self) -> Placed:
        raise NotImplementedError

    @property
    def _like(self) -> Tensor:
        return getattr(self, self._batched[0])

    def _for_batch(self, value: Value) -> Tensor:
        if not isinstance(value, Tensor):
            return self._like.new_full(self.batch_shape, value)
        return value.expand(self.batch_shape) if value.ndim < len(self.batch_shape) else value

    @property
    def mean(self) -> Tensor:
        placed = self._placed()
        return self._for_batch(placed.at(placed.law.mean()))

    @property
    def mode(self) -> Tensor:
        placed = self._placed()
        return self._for_batch(placed.at(placed.law.mode()))

    @property
    def variance(self) -> Tensor:
        return self._for_batch(self._placed().variance())

    def _draw(self, sample_shape: Shape) -> Tensor:
        placed = self._placed()
        return placed.at(placed.law.draw(self._extended_shape(sample_shape), self._like))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with no_grad():
            return (self.rsample(sample_shape) if self.has_rsample else self._draw(sample_shape)).detach()

    def log_prob(self, value: Operand) -> Tensor:
        placed = self._placed()
        return placed.log_density_at(placed.standardized(self._as_value(value, self._like)))

    def cdf(self, value: Operand) -> Tensor:
        placed = self._placed()
        return placed.law.cdf(placed.standardized(self._as_value(value, self._like)))

    def icdf(self, value: Operand) -> Tensor:
        placed = self._placed()
        return placed.at(placed.law.ppf(as_float(value, self._like)))

    def entropy(self) -> Tensor:
        return self._for_batch(self._placed().entropy())


class Reparameterized(Univariate):
    """A family whose draws are differentiable."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._draw(sample_shape)
