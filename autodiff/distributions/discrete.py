"""Distributions over classes. Each takes probabilities or logits, and derives the other on demand."""

import math

from autodiff import dtypes
from autodiff.core import Operand, Tensor, as_operand
from autodiff.distributions.base import Distribution, Shape, broadcast_parameters
from autodiff.ops.casting import widened
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.pointwise.transcendental import logaddexp
from autodiff.random import bernoulli, multinomial


def _one_of(name: str, probs: Operand | None, logits: Operand | None) -> Tensor:
    if (probs is None) == (logits is None):
        raise ValueError(f"{name}: give exactly one of probs and logits")
    return broadcast_parameters(name, logits if probs is None else probs)[0]


def _floored(probs: Tensor, logs: Tensor) -> Tensor:
    """The `logs` of probabilities, where one that has rounded to 0 counts as the dtype's precision."""
    return where(probs == 0, math.log(dtypes.float_info(probs.dtype).eps), logs)


def weighted(weights: Tensor, logs: Tensor) -> Tensor:
    """weights * logs, where an impossible outcome (0 times an infinite logarithm) adds nothing."""
    return weights * where((weights == 0) & ~(abs(logs) < math.inf), 0, logs)


class Bernoulli(Distribution):
    """1 with probability `probs`, or sigmoid(`logits`), and else 0. The parameter's shape is the batch shape."""

    def __init__(
        self, probs: Operand | None = None, logits: Operand | None = None, validate_args: bool | None = None
    ) -> None:
        self._given = given = _one_of("Bernoulli", probs, logits)
        self._from_logits = probs is None
        super().__init__(given.shape, (), validate_args)
        if self._from_logits:
            self._require(given == given, given, "logits must be numbers")
        else:
            self._require((given >= 0) & (given <= 1), given, "probs must lie in [0, 1]")

    @property
    def probs(self) -> Tensor:
        """The probability of 1."""
        return self._given.sigmoid() if self._from_logits else self._given

    @property
    def logits(self) -> Tensor:
        """The log odds of 1."""
        return self._given if self._from_logits else self._log_mass(1) - self._log_mass(0)

    def _mass(self, outcome: int) -> Tensor:
        if outcome:
            return self.probs
        return (-self._given).sigmoid() if self._from_logits else 1 - self._given

    def _log_mass(self, outcome: int) -> Tensor:
        given = widened(self._given)  # to autocast, this is a cross entropy
        if self._from_logits:
            return -logaddexp(-given if outcome else given, 0)
        # 1 - p loses the digits of a small p.
        return _floored(self._mass(outcome), given.log() if outcome else (-given).log1p())

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return where(self.probs == 0.5, math.nan, (self.probs > 0.5).to(self._given.dtype))

    @property
    def variance(self) -> Tensor:
        return self._mass(0) * self._mass(1)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return bernoulli(self.probs.expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Operand) -> Tensor:
        value = self._as_value(value, self._given).to(self._given.dtype)
        self._require((value == 0) | (value == 1), value, "values must be 0 or 1")
        return weighted(value, self._log_mass(1)) + weighted(1 - value, self._log_mass(0))

    def entropy(self) -> Tensor:
        return -weighted(self._mass(0), self._log_mass(0)) - weighted(self._mass(1), self._log_mass(1))


class Categorical(Distribution):
    """Class indices from 0 to C - 1, in proportion to `probs` (..., C) or to exp(`logits`). Both are normalised."""

    def __init__(
        self, probs: Operand | None = None, logits: Operand | None = None, validate_args: bool | None = None
    ) -> None:
        given = _one_of("Categorical", probs, logits)
        if not given.ndim or not given.shape[-1]:
            raise ValueError(f"Categorical: expected parameters of shape (..., classes), got {given.shape}")
        super().__init__(given.shape[:-1], (), validate_args)
        self._from_logits = probs is None
        if self._from_logits:
            largest = given.detach().amax(-1, keepdim=True)
            self._require(abs(largest) < math.inf, largest, "the largest of each row of logits must be finite")
            # Shifted first, or large logits would round the normaliser away.
            shifted = given - largest
            self._given = shifted - shifted.exp().sum(-1, keepdim=True).log()
        else:
            total = given.sum(-1, keepdim=True)
            self._require(given >= 0, given, "probs must not be negative")
            self._require((total > 0) & (total < math.inf), total, "each row of probs needs a finite sum above 0")
            self._given = given / total

    @property
    def probs(self) -> Tensor:
        """The probability (..., C) of each class."""
        return self._given.exp() if self._from_logits else self._given

    @property
    def logits(self) -> Tensor:
        """The log probability (..., C) of each class."""
        return self._given if self._from_logits else _floored(self._given, self._given.log())

    @property
    def mean(self) -> Tensor:
        """NaN: classes are not quantities."""
        return self._given.new_full(self.batch_shape, math.nan)

    variance = mean

    @property
    def mode(self) -> Tensor:
        return self._given.argmax(-1)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        rows, count = self.probs.reshape(math.prod(self.batch_shape), self._given.shape[-1]), math.prod(sample_shape)
        draws = multinomial(rows, max(count, 1), replacement=True)[:, :count]
        return draws.mT.contiguous().reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: Operand) -> Tensor:
        value, classes = self._as_value(as_operand(value), self._given), self._given.shape[-1]
        index = value.to(dtypes.int64)
        known = (index == value) & (index >= 0) & (index < classes)
        self._require(known, value, f"values must be whole numbers from 0 to {classes - 1}")
        shape = check_broadcast("Categorical", value.shape, self.batch_shape)
        # Draws that share a row become its columns, so that no gradient of shape (draws, C) is built.
        batch = shape[len(shape) - len(self.batch_shape) :]
        columns = index.expand(shape).reshape(math.prod(shape[: len(shape) - len(batch)]), *batch).movedim(0, -1)
        return self.logits.expand(*batch, classes).gather(-1, columns).movedim(-1, 0).reshape(shape)

    def entropy(self) -> Tensor:
        return -weighted(self.probs, self.logits).sum(-1)
