"""What all distributions share: shapes, checks, and grouping batch axes into events."""

from collections.abc import Sequence
from typing import Any

from autodiff.core import Operand, Tensor
from autodiff.grad_mode import no_grad
from autodiff.ops.declare import require
from autodiff.ops.elementwise import check_broadcast, promoted

Shape = Sequence[int]


def broadcast_parameters(name: str, *values: Any) -> list[Tensor]:
    """Numbers and tensors as float tensors of one shape and dtype."""
    tensors = promoted(values, to_float=True)
    shape = check_broadcast(name, *(x.shape for x in tensors))
    if on_gpu := [x for x in tensors if x.is_cuda]:
        tensors = [x if x.ndim else x.to(on_gpu[0]) for x in tensors]
    return [x if x.shape == shape else x.expand(shape) for x in tensors]


def sum_last(x: Tensor, count: int) -> Tensor:
    """The sum over the last `count` axes, which may be none."""
    return x.sum(tuple(range(-count, 0))) if count else x


class Distribution:
    """A batch (`batch_shape`) of independent distributions over tensors of `event_shape`.

    Parameters and values are checked unless `validate_args` is false. A subclass defines `log_prob`, and `rsample` if
    gradients can flow through its draws, or else `sample`.
    """

    has_rsample = False
    _validate_args = True

    def __init__(self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None) -> None:
        self.batch_shape, self.event_shape = tuple(batch_shape), tuple(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Switch the checks on or off for distributions that do not pass `validate_args`."""
        Distribution._validate_args = value

    def _missing(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {name}")

    @property
    def mean(self) -> Tensor:
        """The expected value, of shape batch_shape + event_shape."""
        raise self._missing("mean")

    @property
    def mode(self) -> Tensor:
        """The most likely value."""
        raise self._missing("mode")

    @property
    def variance(self) -> Tensor:
        """The variance of each element."""
        raise self._missing("variance")

    @property
    def stddev(self) -> Tensor:
        """The standard deviation of each element."""
        return self.variance.sqrt()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws of shape sample_shape + batch_shape + event_shape, without a gradient."""
        with no_grad():
            return self.rsample(sample_shape).detach()

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws that are a differentiable function of the parameters."""
        raise self._missing("rsample: its draws have no gradient; use sample")

    def log_prob(self, value: Operand) -> Tensor:
        """The log density or mass (...) of values (..., *event_shape), broadcast with the batch."""
        raise self._missing("log_prob")

    def cdf(self, value: Operand) -> Tensor:
        """The probability of a draw of at most `value`."""
        raise self._missing("cdf")

    def icdf(self, value: Operand) -> Tensor:
        """The inverse of `cdf`."""
        raise self._missing("icdf")

    def entropy(self) -> Tensor:
        """The expected -log_prob, of shape batch_shape."""
        raise self._missing("entropy")

    def perplexity(self) -> Tensor:
        """exp(entropy)."""
        return self.entropy().exp()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={self.batch_shape}, event_shape={self.event_shape})"

    def _extended_shape(self, sample_shape: Shape = ()) -> tuple[int, ...]:
        return (*sample_shape, *self.batch_shape, *self.event_shape)

    def _require(self, holds: Tensor, values: Tensor, demand: str) -> None:
        if self._validate_args:
            require(holds, values, f"{type(self).__name__}: {demand}")

    def _as_value(self, value: Operand, like: Tensor) -> Tensor:
        """A tensor of events that broadcast with the batch. Numbers take the dtype of the parameter `like`."""
        value = value if isinstance(value, Tensor) else promoted((value, like))[0]
        name, start = type(self).__name__, value.ndim - len(self.event_shape)
        if start < 0 or value.shape[start:] != self.event_shape:
            raise ValueError(f"{name}: values of shape {value.shape} do not end in the event shape {self.event_shape}")
        check_broadcast(name, value.shape[:start], self.batch_shape)
        self._require(value == value, value, "values must be numbers")
        return value


class Independent(Distribution):
    """A distribution whose last `reinterpreted_batch_ndims` batch axes belong to the event: `log_prob` sums them."""

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        base, count = base_distribution, reinterpreted_batch_ndims
        if not 0 <= count <= len(base.batch_shape):
            raise ValueError(f"Independent: cannot take {count} axes from the batch shape {base.batch_shape}")
        self.base_dist, self.reinterpreted_batch_ndims, self.has_rsample = base, count, base.has_rsample
        kept = len(base.batch_shape) - count
        super().__init__(base.batch_shape[:kept], base.batch_shape[kept:] + base.event_shape, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Operand) -> Tensor:
        return sum_last(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return sum_last(self.base_dist.entropy(), self.reinterpreted_batch_ndims)
