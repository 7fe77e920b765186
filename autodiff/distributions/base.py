"""What all distributions share: shapes, checks and `expand`. And grouping batch axes into events."""

import warnings
from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar

from autodiff import dtypes
from autodiff.core import Operand, Tensor, as_operand
from autodiff.distributions import constraints
from autodiff.distributions.constraints import Constraint
from autodiff.distributions.utils import _sum_rightmost, derived, lazy_property
from autodiff.grad_mode import no_grad
from autodiff.ops.declare import require
from autodiff.ops.elementwise import check_broadcast, promoted
from autodiff.ops.tensors.properties import Size
from autodiff.transforms.reverse import vjp

Shape = Sequence[int]


class Distribution:
    """A batch (`batch_shape`) of independent distributions over tensors of `event_shape`.

    Unless `validate_args` is false, parameters are checked against `arg_constraints`, and values against `support`.
    A subclass defines `log_prob`, and `rsample` if gradients can flow through its draws, or else `sample`.
    """

    has_rsample: Any = False
    has_enumerate_support: Any = False
    arg_constraints: Any = {}
    _validate_args = True
    # For `expand`: the attributes that begin with the batch's axes, and those that it passes on as they are.
    _batched: tuple[str, ...] = ()
    _shared: tuple[str, ...] = ()

    def __init__(self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            self._validate_parameters()
        super().__init__()

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Switch the checks on or off for distributions that do not pass `validate_args`."""
        if value not in (True, False):
            raise ValueError(f"set_default_validate_args: expected True or False, got {value!r}")
        Distribution._validate_args = value

    def _missing(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {name}")

    @derived
    def batch_shape(self) -> Size:
        """The shape of the batch of distributions."""
        return self._batch_shape

    @derived
    def event_shape(self) -> Size:
        """The shape of one draw from one of them."""
        return self._event_shape

    def _no_support(self) -> Constraint:
        """The set of the values that can be drawn."""
        raise self._missing("support")

    support: Any = derived(_no_support)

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

    def sample_n(self, n: int) -> Tensor:
        """An older spelling of `sample((n,))`."""
        return self.sample((n,))

    def log_prob(self, value: Operand) -> Tensor:
        """The log density or mass (...) of values (..., *event_shape), broadcast with the batch."""
        raise self._missing("log_prob")

    def cdf(self, value: Operand) -> Tensor:
        """The probability of a draw of at most `value`."""
        raise self._missing("cdf")

    def icdf(self, value: Operand) -> Tensor:
        """The inverse of `cdf`."""
        raise self._missing("icdf")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every possible value, along a new first axis. Without `expand`, the batch's axes have length 1."""
        raise self._missing("enumerate_support")

    def entropy(self) -> Tensor:
        """The expected -log_prob, of shape batch_shape."""
        raise self._missing("entropy")

    def perplexity(self) -> Tensor:
        """exp(entropy)."""
        return self.entropy().exp()

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        """This distribution with its parameters expanded, not copied, to a larger batch.

        A subclass with its own `__init__` overrides this, and passes the instance that it has begun as `_instance`.
        """
        owner: Any = next(cls for cls in type(self).__mro__ if "_batched" in vars(cls))
        if owner is Distribution:
            raise self._missing("expand")
        new, shape, own = self._get_checked_instance(owner, _instance), Size(batch_shape), vars(self)
        for name in owner._batched:
            if (part := own.get(name)) is not None:
                whole = part.shape if isinstance(part, Tensor) else part.batch_shape
                setattr(new, name, part.expand(shape + tuple(whole[len(self.batch_shape) :])))
        for name in owner._shared:
            if name in own:
                setattr(new, name, own[name])
        Distribution.__init__(new, shape, self.event_shape, False)
        new._validate_args = self._validate_args
        return new

    def _get_checked_instance(self, cls: Any, _instance: Any = None) -> Any:
        """`_instance`, or a blank one of this class, if that has no attributes beyond those of `cls`."""
        if _instance is None and type(self).__init__ is not cls.__init__:
            raise self._missing(f"expand: it has an __init__ of its own, so that of {cls.__name__} cannot serve")
        return self.__new__(type(self)) if _instance is None else _instance

    def __repr__(self) -> str:
        given = {name: vars(self)[name] for name in self.arg_constraints if name in vars(self)}
        shown = [f"{name}: {x.shape if isinstance(x, Tensor) and x.numel() != 1 else x}" for name, x in given.items()]
        return f"{type(self).__name__}({', '.join(shown) or f'batch_shape: {self.batch_shape}'})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.1 had other names for these.
        older = {"_factor": "_unbroadcasted_scale_tril", "_given": "logits" if state.get("_from_logits") else "probs"}
        vars(self).update(state, **{new: state[old] for old, new in older.items() if old in state})

    def _extended_shape(self, sample_shape: Shape = ()) -> Size:
        return Size((*sample_shape, *self.batch_shape, *self.event_shape))

    def _require(self, holds: Tensor, values: Tensor, demand: str) -> None:
        if self._validate_args:
            require(holds, values, f"{type(self).__name__}: {demand}")

    def _check(self, name: str, value: Any, constraint: Constraint) -> None:
        holds = as_operand(constraint.check(value))
        shown = value if isinstance(value, Tensor) else holds if hasattr(value, "shape") else as_operand(value)
        require(holds, shown, f"{type(self).__name__}: {name} must {constraint._demand()}")

    def _validate_parameters(self) -> None:
        for name, constraint in self.arg_constraints.items():
            is_given = name in vars(self) or not isinstance(getattr(type(self), name, None), lazy_property)
            if is_given and not constraints.is_dependent(constraint):
                self._check(name, getattr(self, name), constraint)

    def _validate_sample(self, value: Tensor) -> None:
        """Raise unless `value` holds events that broadcast with the batch, and lie in the support."""
        name, batch, event = type(self).__name__, self.batch_shape, self.event_shape
        if not isinstance(value, Tensor):
            raise ValueError(f"{name}: values must be a tensor, not a {type(value).__name__}")
        start = value.ndim - len(event)
        if start < 0 or value.shape[start:] != event:
            raise ValueError(f"{name}: values of shape {value.shape} do not end in the event shape {event}")
        if batch and value.shape[:start] != batch:
            check_broadcast(name, value.shape[:start], batch)
        try:
            support = self.support
        except NotImplementedError:
            warnings.warn(f"{name} has no support, so values are not checked: define it", stacklevel=3)
        else:
            self._check("values", value, support)

    def _as_value(self, value: Operand, like: Tensor) -> Tensor:
        """A checked tensor of events. Numbers and integers take the dtype of the parameter `like`."""
        value = as_float(value, like)
        if self._validate_args:
            self._validate_sample(value)
        return value


def as_float(value: Operand, like: Tensor) -> Tensor:
    """A tensor of floats as it is, and anything else in the dtype in which it meets `like`."""
    return value if isinstance(value, Tensor) and value.dtype in dtypes.FLOATING else promoted((value, like))[0]


def along_first_axis(values: Tensor, batch_shape: Shape, expand: bool) -> Tensor:
    """Events (count, *event) as `enumerate_support` gives them."""
    count, *event = values.shape
    values = values.reshape(count, *[1] * len(batch_shape), *event)
    return values.expand(count, *batch_shape, *event) if expand else values


class ExponentialFamily(Distribution):
    """A density exp(θ · t(x) - F(θ) + k(x)), whose entropy and divergence follow from the gradient of F.

    A subclass gives θ as `_natural_params`, F as `_log_normalizer`, and the mean of k as `_mean_carrier_measure`.
    """

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        raise self._missing("_natural_params")

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        raise self._missing("_log_normalizer")

    _mean_carrier_measure: Any = None

    def _tangent_at(self, others: Sequence[Any]) -> Tensor:
        """The tangent plane of F at θ, evaluated at other natural parameters."""
        own = self._natural_params
        value, pullback = vjp(self._log_normalizer, *own)
        for slope, start, end in zip(pullback(value.new_ones(value.shape)), own, others, strict=True):
            value = value + _sum_rightmost(slope * (end - start), start.ndim - len(self.batch_shape))
        return value

    def entropy(self) -> Tensor:
        if self._mean_carrier_measure is None:
            raise self._missing("entropy")
        return self._tangent_at([0] * len(self._natural_params)) - self._mean_carrier_measure


Base = TypeVar("Base", bound=Distribution)


class Independent(Distribution, Generic[Base]):
    """A distribution whose last `reinterpreted_batch_ndims` batch axes belong to the event: `log_prob` sums them."""

    _batched, _shared = ("base_dist",), ("reinterpreted_batch_ndims",)

    def __init__(
        self, base_distribution: Base, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        base, count = base_distribution, reinterpreted_batch_ndims
        if not 0 <= count <= len(base.batch_shape):
            raise ValueError(f"Independent: cannot take {count} axes from the batch shape {base.batch_shape}")
        self.base_dist, self.reinterpreted_batch_ndims = base, count
        kept = len(base.batch_shape) - count
        super().__init__(base.batch_shape[:kept], (*base.batch_shape[kept:], *base.event_shape), validate_args)

    has_rsample = derived(lambda self: self.base_dist.has_rsample)
    has_enumerate_support = derived(
        lambda self: self.base_dist.has_enumerate_support and not self.reinterpreted_batch_ndims
    )

    @constraints.dependent_property
    def support(self) -> Constraint:
        """That of the base, with more axes to an event."""
        base, count = self.base_dist.support, self.reinterpreted_batch_ndims
        return constraints.independent(base, count) if count else base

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
        return _sum_rightmost(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return _sum_rightmost(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if self.reinterpreted_batch_ndims:
            raise self._missing("enumerate_support: it would have to list every combination of the parts' values")
        return self.base_dist.enumerate_support(expand)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist}, {self.reinterpreted_batch_ndims})"
