"""Continuous stand-ins for discrete distributions, which approach them as `temperature` falls to 0."""

import math

from autodiff.core import Operand, Tensor
from autodiff.distributions import constraints
from autodiff.distributions.base import Shape, as_float
from autodiff.distributions.discrete import OverClasses
from autodiff.distributions.transformed import TransformedDistribution
from autodiff.distributions.transforms import ExpTransform, SigmoidTransform
from autodiff.distributions.trials import OfTrials
from autodiff.distributions.univariate import Reparameterized
from autodiff.laws.base import Placed
from autodiff.laws.reals import Gumbel, Logistic


class LogitRelaxedBernoulli(Reparameterized, OfTrials):
    """The logit of a `RelaxedBernoulli`: logistic noise plus `logits`, over `temperature`."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}
    support = constraints.real
    _batched, _shared = ("_param", "probs", "logits"), ("temperature",)

    def __init__(
        self,
        temperature: Operand,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        (given,) = self._one_of(probs, logits)
        self._keep(given, probs is None)
        self.temperature = as_float(temperature, given)
        super().__init__(given.shape, (), validate_args)

    def _placed(self) -> Placed:
        return Placed(Logistic(), self.logits / self.temperature, 1 / self.temperature)


class ExpRelaxedCategorical(OverClasses):
    """The logarithm of a `RelaxedOneHotCategorical`, which keeps the digits of its small elements."""

    support, has_rsample = constraints.real_vector, True
    _batched, _shared = ("_categorical",), ("temperature",)

    def __init__(
        self,
        temperature: Operand,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self.temperature = as_float(temperature, self._param)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = Gumbel().draw(self._extended_shape(sample_shape), self._param)
        return ((self.logits + noise) / self.temperature).log_softmax(-1)

    def log_prob(self, value: Operand) -> Tensor:
        classes, scores = self.event_shape[0], self.logits - self._as_value(value, self._param) * self.temperature
        return scores.log_softmax(-1).sum(-1) + (classes - 1) * self.temperature.log() + math.lgamma(classes)


class _Relaxed(TransformedDistribution):
    has_rsample = True

    def _validate_parameters(self) -> None:
        """The base has checked them."""

    @property
    def temperature(self) -> Tensor:
        """The lower it is, the closer draws are to discrete ones."""
        return self.base_dist.temperature

    @property
    def probs(self) -> Tensor:
        """Those of the discrete distribution."""
        return self.base_dist.probs

    @property
    def logits(self) -> Tensor:
        """Those of the discrete distribution."""
        return self.base_dist.logits


class RelaxedBernoulli(_Relaxed):
    """Differentiable draws in (0, 1), which exceed 1/2 with probability `probs`, or sigmoid(`logits`)."""

    arg_constraints, support = LogitRelaxedBernoulli.arg_constraints, constraints.unit_interval
    _batched = ()

    def __init__(
        self,
        temperature: Operand,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = LogitRelaxedBernoulli(temperature, probs, logits, validate_args)
        super().__init__(base, SigmoidTransform(), validate_args)


class RelaxedOneHotCategorical(_Relaxed):
    """The Gumbel softmax: differentiable draws (..., C) on the simplex, whose largest element is a `Categorical`."""

    arg_constraints, support = ExpRelaxedCategorical.arg_constraints, constraints.simplex
    _batched = ()

    def __init__(
        self,
        temperature: Operand,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = ExpRelaxedCategorical(temperature, probs, logits, validate_args)
        super().__init__(base, ExpTransform(), validate_args)
