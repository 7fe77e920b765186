"""Distributions over counts and classes."""

import math
from typing import Any

from autodiff import dtypes
from autodiff.core import Operand, Tensor, as_operand
from autodiff.distributions import constraints
from autodiff.distributions.base import Distribution, ExponentialFamily, Shape, along_first_axis
from autodiff.distributions.constraints import Constraint, nonnegative, nonnegative_integer, real, unit_interval
from autodiff.distributions.trials import OfTrials, ProbsOrLogits, floored
from autodiff.distributions.univariate import Univariate
from autodiff.distributions.utils import broadcast_parameters, derived
from autodiff.grad_mode import no_grad
from autodiff.laws import counts as laws
from autodiff.laws.base import Placed
from autodiff.laws.counts import weighted
from autodiff.laws.draws import sampled
from autodiff.laws.multivariate import multinomial_entropy, multinomial_log_mass
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.pointwise.transcendental import logaddexp
from autodiff.ops.tensors.creation import arange, eye
from autodiff.random import multinomial


def _counting(stop: int, like: Tensor) -> Tensor:
    return arange(stop, dtype=like.dtype, device=like.device)


class Bernoulli(Univariate, OfTrials, ExponentialFamily):
    """1 with probability `probs`, or sigmoid(`logits`), and else 0. The parameter's shape is the batch shape."""

    arg_constraints = {"probs": unit_interval, "logits": real}
    support, has_enumerate_support = constraints.boolean, True
    _batched = ("_param", "probs", "logits")
    _mean_carrier_measure = 0

    def __init__(
        self, probs: Operand | None = None, logits: Operand | None = None, validate_args: bool | None = None
    ) -> None:
        (given,) = self._one_of(probs, logits)
        self._keep(given, probs is None)
        super().__init__(given.shape, (), validate_args)

    def _placed(self) -> Placed:
        return Placed(laws.Bernoulli(self._trial))

    def _draw(self, sample_shape: Shape) -> Tensor:
        return self.probs.expand(self._extended_shape(sample_shape)).bernoulli()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return along_first_axis(_counting(2, self._param), self.batch_shape, expand)

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.logits,)

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        return logaddexp(natural_params[0], 0)


class Binomial(Univariate, OfTrials):
    """The successes in `total_count` trials, each with probability `probs` or log odds `logits`."""

    arg_constraints = {"total_count": nonnegative_integer, "probs": unit_interval, "logits": real}
    has_enumerate_support = True
    _batched = ("total_count", "probs", "logits")

    def __init__(
        self,
        total_count: Operand = 1,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given, self.total_count = self._one_of(probs, logits, total_count)
        self._keep(given, probs is None)
        super().__init__(given.shape, (), validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> Constraint:
        """The whole numbers from 0 to `total_count`."""
        return constraints.integer_interval(0, self.total_count)

    def _placed(self) -> Placed:
        return Placed(laws.Binomial(self.total_count, self._trial))

    def enumerate_support(self, expand: bool = True) -> Tensor:
        most = int(self.total_count.max())
        if self.total_count.min() != most:
            raise self._missing("enumerate_support where total_count differs within the batch")
        return along_first_axis(_counting(most + 1, self.total_count), self.batch_shape, expand)


class NegativeBinomial(Univariate, OfTrials):
    """The successes before `total_count` trials have failed. A success has probability `probs` or log odds `logits`."""

    arg_constraints = {"total_count": nonnegative, "probs": constraints.half_open_interval(0.0, 1.0), "logits": real}
    support = nonnegative_integer
    _batched = ("total_count", "probs", "logits")

    def __init__(
        self,
        total_count: Operand,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given, self.total_count = self._one_of(probs, logits, total_count)
        self._keep(given, probs is None)
        super().__init__(given.shape, (), validate_args)

    def _placed(self) -> Placed:
        return Placed(laws.NegativeBinomial(self.total_count, self._trial, of_successes=True))


class Geometric(Univariate, OfTrials):
    """The failures before the first success, which has probability `probs` or log odds `logits`."""

    arg_constraints = {"probs": unit_interval, "logits": real}
    support = nonnegative_integer
    _batched = ("_param", "probs", "logits")

    def __init__(
        self, probs: Operand | None = None, logits: Operand | None = None, validate_args: bool | None = None
    ) -> None:
        (given,) = self._one_of(probs, logits)
        self._keep(given, probs is None)
        super().__init__(given.shape, (), validate_args)
        if probs is not None:
            self._require(given > 0, given, "probs must be positive")

    def _placed(self) -> Placed:
        return Placed(laws.Geometric(self._trial if self._is_logits else laws.Trial(self.probs)))


class Poisson(Univariate, ExponentialFamily):
    """The number of events in a span in which `rate` of them are expected."""

    arg_constraints = {"rate": nonnegative}
    support = nonnegative_integer
    _batched = ("rate",)

    def __init__(self, rate: Operand, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_parameters("Poisson", rate)
        super().__init__(self.rate.shape, (), validate_args)

    def _placed(self) -> Placed:
        return Placed(laws.Poisson(self.rate))

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.rate.log(),)

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        return natural_params[0].exp()


_OF_CLASSES = {"probs": constraints.simplex, "logits": constraints.real_vector}


class Categorical(ProbsOrLogits):
    """Class indices from 0 to C - 1, in proportion to `probs` (..., C) or to exp(`logits`). Both are normalised."""

    arg_constraints = _OF_CLASSES
    has_enumerate_support = True
    _batched = ("probs", "logits")
    _num_events = derived(lambda self: self._param.shape[-1])

    def __init__(
        self, probs: Operand | None = None, logits: Operand | None = None, validate_args: bool | None = None
    ) -> None:
        (given,) = self._one_of(probs, logits)
        if not given.ndim or not given.shape[-1]:
            raise ValueError(f"Categorical: expected parameters of shape (..., classes), got {given.shape}")
        if validate_args is not None:
            self._validate_args = validate_args
        if probs is not None:
            self._require(given >= 0, given, "probs must not be negative")
        self._keep(given.log_softmax(-1) if probs is None else _shares(given), probs is None)
        super().__init__(given.shape[:-1], (), validate_args)

    def _validate_parameters(self) -> None:
        # Normalising leaves a bad row with a NaN, or with nothing above -inf.
        largest = self._param.detach().amax(-1)
        need = "logits needs a finite maximum" if self._is_logits else "probs needs a finite sum above 0"
        self._require(largest > -math.inf, largest, f"each row of {need}")
        if self.arg_constraints is not _OF_CLASSES:
            super()._validate_parameters()

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> Constraint:
        """The class indices."""
        return constraints.integer_interval(0, self._num_events - 1)

    @derived
    def probs(self) -> Tensor:
        """The probability (..., C) of each class."""
        return self.logits.softmax(-1)

    @derived
    def logits(self) -> Tensor:
        """The log probability (..., C) of each class."""
        return floored(self.probs, self.probs.log())

    @property
    def mean(self) -> Tensor:
        """NaN: classes are not quantities."""
        return self._param.new_full(self.batch_shape, math.nan)

    variance = mean

    @property
    def mode(self) -> Tensor:
        return self._param.argmax(-1)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with no_grad():
            rows, count = self.probs.reshape(math.prod(self.batch_shape), self._num_events), math.prod(sample_shape)
        draws = multinomial(rows, max(count, 1), replacement=True)
        if count != 1:
            draws = draws[:, :count].mT.contiguous()
        return draws.reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: Operand) -> Tensor:
        value = as_operand(value)
        if self._validate_args:
            self._validate_sample(value)
        index, logits = value.to(dtypes.int64), self.logits
        if index.shape == logits.shape[:-1]:
            return logits.gather(-1, index.unsqueeze(-1)).squeeze(-1)
        shape = check_broadcast("Categorical", value.shape, self.batch_shape)
        # Draws that share a row become its columns, so that no gradient of shape (draws, C) is built.
        batch = shape[len(shape) - len(self.batch_shape) :]
        columns = index.expand(shape).reshape(math.prod(shape[: len(shape) - len(batch)]), *batch).movedim(0, -1)
        return logits.expand(*batch, -1).gather(-1, columns).movedim(-1, 0).reshape(shape)

    def entropy(self) -> Tensor:
        return -weighted(self.probs, self.logits).sum(-1)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return along_first_axis(arange(self._num_events, device=self._param.device), self.batch_shape, expand)


def _shares(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True)


class OverClasses(Distribution):
    """A distribution over vectors (..., C), whose `probs` and `logits` are those of a `Categorical`."""

    arg_constraints = _OF_CLASSES
    _param = property(lambda self: self._categorical._param)

    def __init__(
        self, probs: Operand | None = None, logits: Operand | None = None, validate_args: bool | None = None
    ) -> None:
        self._categorical = inner = Categorical(probs, logits, validate_args)
        super().__init__(inner.batch_shape, inner.param_shape[-1:], validate_args)

    def _validate_parameters(self) -> None:
        if self.arg_constraints is not _OF_CLASSES:
            super()._validate_parameters()

    @property
    def probs(self) -> Tensor:
        """The probability (..., C) of each class."""
        return self._categorical.probs

    @property
    def logits(self) -> Tensor:
        """The log probability (..., C) of each class."""
        return self._categorical.logits

    @property
    def param_shape(self) -> tuple[int, ...]:
        """The shape of `probs` and of `logits`."""
        return self._categorical.param_shape

    def _one_hot(self, index: Tensor) -> Tensor:
        return (index.unsqueeze(-1) == arange(self.event_shape[0], device=index.device)).to(self._param.dtype)


class OneHotCategorical(OverClasses):
    """A `Categorical` whose draws are one-hot vectors (..., C)."""

    support, has_enumerate_support = constraints.one_hot, True
    _batched = ("_categorical",)

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return self._one_hot(self._categorical.mode)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self._one_hot(self._categorical.sample(sample_shape))

    def log_prob(self, value: Operand) -> Tensor:
        return self._categorical.log_prob(self._as_value(value, self._param).argmax(-1))

    def entropy(self) -> Tensor:
        return self._categorical.entropy()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        vectors = eye(self.event_shape[0], dtype=self._param.dtype, device=self._param.device)
        return along_first_axis(vectors, self.batch_shape, expand)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """A `OneHotCategorical` whose `rsample` has the gradient of `probs`."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        probs = self.probs
        return self.sample(sample_shape) + (probs - probs.detach())


class Multinomial(OverClasses):
    """The counts (..., C) of the classes among `total_count` draws of a `Categorical`.

    `log_prob` takes the total from each vector of counts.
    """

    _batched, _shared = ("_categorical",), ("total_count",)

    def __init__(
        self,
        total_count: int = 1,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(total_count, int):
            raise NotImplementedError(f"Multinomial: total_count must be one int, not a {type(total_count).__name__}")
        self.total_count = total_count
        super().__init__(probs, logits, validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> Constraint:
        """Counts that sum to at most `total_count`."""
        return constraints.multinomial(self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        total = self._param.new_full((), self.total_count, dtype=dtypes.float64)
        return sampled(_multinomial_draws, self._extended_shape(sample_shape), self.probs, total)

    def log_prob(self, value: Operand) -> Tensor:
        return multinomial_log_mass(self._as_value(value, self._param), self.logits)

    def entropy(self) -> Tensor:
        return multinomial_entropy(self._param.new_full((), self.total_count), self.probs, self.logits)


def _multinomial_draws(rng: Any, probs: Any, total: Any) -> Any:
    shares = probs.astype(float)
    return rng.multinomial(total[..., 0].astype(int), shares / shares.sum(-1, keepdims=True))
