"""Sets of values, such as the positive numbers. `check(value)` says of each event whether it is in the set.

Other libraries register and subclass these classes under PyTorch's names, which begin with an underscore.
"""

from collections.abc import Callable, Sequence
from typing import Any

from autodiff import dtypes, linalg
from autodiff.core import Operand, Tensor, as_operand
from autodiff.errors import InputError
from autodiff.linalg.common import diagonal_of, epsilon, identity_like
from autodiff.ops.effects import recorder
from autodiff.ops.shape.joining import cat as _cat
from autodiff.ops.shape.joining import stack as _stack

__all__ = [
    "Constraint", "MixtureSameFamilyConstraint", "boolean", "cat", "corr_cholesky", "dependent", "dependent_property",
    "greater_than", "greater_than_eq", "half_open_interval", "independent", "integer_interval", "interval",
    "is_dependent", "less_than", "lower_cholesky", "lower_triangular", "multinomial", "nonnegative",
    "nonnegative_integer", "one_hot", "positive", "positive_definite", "positive_integer", "positive_semidefinite",
    "real", "real_vector", "simplex", "square", "stack", "symmetric", "unit_interval",
]  # fmt: skip


class Constraint:
    """A set whose members have `event_dim` axes."""

    is_discrete: Any = False
    event_dim: Any = 0

    def check(self, value: Tensor) -> Tensor:
        """For (*batch, *event), booleans of shape (*batch)."""
        raise NotImplementedError(f"{type(self).__name__} has no check")

    def _demand(self) -> str:
        """What an error says that values must do. It reads no tensor, which would stop `compile`."""
        return f"satisfy the constraint {type(self).__name__.lstrip('_')}"

    def __repr__(self) -> str:
        bounds = ", ".join(f"{name}={value}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__.lstrip('_')}({bounds})"


class _Dependent(Constraint):
    """Stands for a set that depends on other parameters, and so cannot be checked. Call it to state what is known."""

    def __init__(self, *, is_discrete: Any = NotImplemented, event_dim: Any = NotImplemented) -> None:
        self._is_discrete, self._event_dim = is_discrete, event_dim

    def _known(self, name: str) -> Any:
        if (value := getattr(self, f"_{name}")) is NotImplemented:
            raise NotImplementedError(f"the {name} of this dependent constraint is known only for an instance")
        return value

    is_discrete = property(lambda self: self._known("is_discrete"))
    event_dim = property(lambda self: self._known("event_dim"))

    def __call__(self, **known: Any) -> Any:
        return _Dependent(**{"is_discrete": self._is_discrete, "event_dim": self._event_dim} | known)

    def check(self, value: Tensor) -> Tensor:
        raise ValueError("a dependent constraint cannot be checked: ask an instance of the distribution for its own")


class _DependentProperty(property, _Dependent):
    """A decorator that gives a property on instances, and a `dependent` constraint on the class."""

    def __init__(self, fn: Callable | None = None, **known: Any) -> None:
        property.__init__(self, fn)
        _Dependent.__init__(self, **known)

    def __call__(self, fn: Callable) -> Any:  # type: ignore[override]
        return _DependentProperty(fn, is_discrete=self._is_discrete, event_dim=self._event_dim)


def is_dependent(constraint: Constraint) -> bool:
    """Whether a constraint only stands for one that depends on other parameters."""
    return isinstance(constraint, _Dependent)


def _all_of_last(holds: Tensor, count: int) -> Tensor:
    return holds.all(tuple(range(-count, 0))) if count else holds


class _Wrapping(Constraint):
    base_constraint: Constraint
    is_discrete = property(lambda self: self.base_constraint.is_discrete)

    def _demand(self) -> str:
        return self.base_constraint._demand()


class _IndependentConstraint(_Wrapping):
    """Events with `reinterpreted_batch_ndims` more axes, all of whose parts meet `base_constraint`."""

    event_dim = property(lambda self: self.base_constraint.event_dim + self.reinterpreted_batch_ndims)

    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        if not isinstance(base_constraint, Constraint) or reinterpreted_batch_ndims < 0:
            raise InputError(f"independent: cannot give {reinterpreted_batch_ndims} more axes to {base_constraint!r}")
        self.base_constraint, self.reinterpreted_batch_ndims = base_constraint, reinterpreted_batch_ndims

    def check(self, value: Tensor) -> Tensor:
        holds = self.base_constraint.check(value)
        if holds.ndim < self.reinterpreted_batch_ndims:
            raise InputError(f"independent: expected at least {self.event_dim} dimensions, got shape {value.shape}")
        return _all_of_last(holds, self.reinterpreted_batch_ndims)

    def __repr__(self) -> str:
        return f"IndependentConstraint({self.base_constraint}, {self.reinterpreted_batch_ndims})"


class MixtureSameFamilyConstraint(_Wrapping):
    """The values that every component of a mixture allows. The last batch axis of `base_constraint` counts those."""

    event_dim = property(lambda self: self.base_constraint.event_dim)

    def __init__(self, base_constraint: Constraint) -> None:
        self.base_constraint = base_constraint

    def check(self, value: Tensor) -> Tensor:
        return self.base_constraint.check(value.unsqueeze(-1 - self.event_dim)).all(-1)


class _Real(Constraint):
    def check(self, value: Tensor) -> Tensor:
        return value == value

    def _demand(self) -> str:
        return "not be NaN"


class _Boolean(Constraint):
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return (value == 0) | (value == 1)

    def _demand(self) -> str:
        return "be 0 or 1"


def _spelled(bound: Operand, side: str) -> str:
    return f"{bound:g}" if isinstance(bound, int | float) else f"the {side} bound"


class _Above(Constraint):
    def __init__(self, lower_bound: Operand) -> None:
        self.lower_bound = lower_bound


class _Below(Constraint):
    def __init__(self, upper_bound: Operand) -> None:
        self.upper_bound = upper_bound


class _Between(Constraint):
    def __init__(self, lower_bound: Operand, upper_bound: Operand) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def _ends(self, joint: str) -> str:
        return _spelled(self.lower_bound, "lower") + joint + _spelled(self.upper_bound, "upper")


class _GreaterThan(_Above):
    """The numbers above a bound."""

    def check(self, value: Tensor) -> Tensor:
        return value > self.lower_bound

    def _demand(self) -> str:
        bound = _spelled(self.lower_bound, "lower")
        return "be positive" if bound == "0" else f"exceed {bound}"


class _GreaterThanEq(_Above):
    """The numbers from a bound upwards."""

    def check(self, value: Tensor) -> Tensor:
        return value >= self.lower_bound

    def _demand(self) -> str:
        return f"be at least {_spelled(self.lower_bound, 'lower')}"


class _LessThan(_Below):
    """The numbers below a bound."""

    def check(self, value: Tensor) -> Tensor:
        return value < self.upper_bound

    def _demand(self) -> str:
        return f"be below {_spelled(self.upper_bound, 'upper')}"


class _Interval(_Between):
    """The numbers between two bounds, both included."""

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value <= self.upper_bound)

    def _demand(self) -> str:
        return f"lie in [{self._ends(', ')}]"


class _HalfOpenInterval(_Between):
    """The numbers between two bounds, of which the lower is included."""

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value < self.upper_bound)

    def _demand(self) -> str:
        return f"lie in [{self._ends(', ')})"


def _whole_and(value: Tensor, holds: Tensor) -> Tensor:
    return holds if getattr(value, "dtype", None) in dtypes.EXACT else holds & (as_operand(value).detach().frac() == 0)


class _IntegerInterval(_Between):
    """The whole numbers between two bounds, both included."""

    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return _whole_and(value, (value >= self.lower_bound) & (value <= self.upper_bound))

    def _demand(self) -> str:
        return f"be whole numbers from {self._ends(' to ')}"


class _IntegerGreaterThan(_Above):
    """The whole numbers from a bound upwards."""

    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return _whole_and(value, value >= self.lower_bound)

    def _demand(self) -> str:
        return f"be whole numbers of at least {_spelled(self.lower_bound, 'lower')}"


class _IntegerLessThan(_Below):
    """The whole numbers from a bound downwards."""

    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return _whole_and(value, value <= self.upper_bound)


class _OneHot(Constraint):
    is_discrete, event_dim = True, 1

    def check(self, value: Tensor) -> Tensor:
        return boolean.check(value).all(-1) & (value.sum(-1) == 1)

    def _demand(self) -> str:
        return "be one-hot vectors"


def _rounding(value: Tensor) -> float:
    """How far from 1 rounding may take a sum of the elements along the last axis."""
    return max(1e-6, 8 * epsilon(value)) if value.dtype in dtypes.FLOATING else 1e-6


class _Simplex(Constraint):
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & (abs(value.detach().sum(-1) - 1) < _rounding(value))

    def _demand(self) -> str:
        return "be vectors that sum to 1 and have no negative element"


class _Multinomial(_Below):
    """Vectors of counts whose sum is at most a bound."""

    is_discrete, event_dim = True, 1

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & (value.sum(-1) <= self.upper_bound)

    def _demand(self) -> str:
        return f"be counts that sum to at most {_spelled(self.upper_bound, 'upper')}"


class _LowerTriangular(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return (value == value.detach().tril()).all((-2, -1))


class _LowerCholesky(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return lower_triangular.check(value) & (diagonal_of(value) > 0).all(-1)

    def _demand(self) -> str:
        return "be lower triangular with a positive diagonal"


class _CorrCholesky(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        error = abs(value.detach().square().sum(-1).sqrt() - 1)
        return lower_cholesky.check(value) & (error <= 10 * value.shape[-1] * epsilon(value)).all(-1)

    def _demand(self) -> str:
        return "be lower triangular with a positive diagonal and rows of length 1"


class _Square(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return value.new_full(value.shape[:-2], value.shape[-2] == value.shape[-1], dtype=dtypes.bool)


class _Symmetric(_Square):
    def check(self, value: Tensor) -> Tensor:
        return linalg.is_symmetric(value)


def _symmetric_and(value: Tensor, test: Callable[[Tensor], Tensor]) -> Tensor:
    is_symmetric = symmetric.check(value)
    if value.shape[-2] != value.shape[-1]:
        return is_symmetric
    return is_symmetric & test(value.detach().where(is_symmetric[..., None, None], identity_like(value)))


def _has_no_negative_eigenvalue(x: Tensor) -> Tensor:
    values = linalg.eigvalsh(x)
    return (values >= -x.shape[-1] * epsilon(values) * values[..., -1:]).all(-1)


class _PositiveSemidefinite(_Symmetric):
    def check(self, value: Tensor) -> Tensor:
        return _symmetric_and(value, _has_no_negative_eigenvalue)


class _PositiveDefinite(_Symmetric):
    def check(self, value: Tensor) -> Tensor:
        if recorder():  # which cannot replay a factorisation that may fail
            return _symmetric_and(value, lambda x: (linalg.eigvalsh(x) > 0).all(-1))
        # By the factorisation that `MultivariateNormal` makes, so that the two agree on nearly singular matrices.
        return _symmetric_and(value, lambda x: linalg.cholesky_ex(x)[1] == 0)

    def _demand(self) -> str:
        return "be symmetric and positive definite"


class _Joined(Constraint):
    cseq: list[Constraint]
    is_discrete = property(lambda self: any(part.is_discrete for part in self.cseq))


class _Cat(_Joined):
    """Values whose consecutive pieces along `dim`, of the given `lengths`, each meet one constraint of `cseq`."""

    event_dim = property(lambda self: max(part.event_dim for part in self.cseq))

    def __init__(self, cseq: Sequence[Constraint], dim: int = 0, lengths: Sequence[int] | None = None) -> None:
        self.cseq, self.dim = list(cseq), dim
        self.lengths = [1] * len(self.cseq) if lengths is None else list(lengths)

    def check(self, value: Tensor) -> Tensor:
        pieces = value.split(self.lengths, self.dim)
        return _cat([part.check(x) for part, x in zip(self.cseq, pieces, strict=True)], self.dim)


class _Stack(_Joined):
    """Values whose slices along `dim` each meet one constraint of `cseq`."""

    def __init__(self, cseq: Sequence[Constraint], dim: int = 0) -> None:
        self.cseq, self.dim = list(cseq), dim

    @property
    def event_dim(self) -> int:
        """That of the parts, and one more if the slices are within an event."""
        inner = max(part.event_dim for part in self.cseq)
        return inner + (self.dim + inner < 0)

    def check(self, value: Tensor) -> Tensor:
        return _stack([part.check(x) for part, x in zip(self.cseq, value.unbind(self.dim), strict=True)], self.dim)


dependent = _Dependent()
dependent_property: Any = _DependentProperty
independent, cat, stack = _IndependentConstraint, _Cat, _Stack
greater_than, greater_than_eq, less_than = _GreaterThan, _GreaterThanEq, _LessThan
interval, half_open_interval, integer_interval = _Interval, _HalfOpenInterval, _IntegerInterval
real, positive, nonnegative, unit_interval = _Real(), _GreaterThan(0.0), _GreaterThanEq(0.0), _Interval(0.0, 1.0)
boolean, nonnegative_integer, positive_integer = _Boolean(), _IntegerGreaterThan(0), _IntegerGreaterThan(1)
real_vector, simplex, one_hot, multinomial = independent(real, 1), _Simplex(), _OneHot(), _Multinomial
lower_triangular, lower_cholesky, corr_cholesky = _LowerTriangular(), _LowerCholesky(), _CorrCholesky()
square, symmetric = _Square(), _Symmetric()
positive_semidefinite, positive_definite = _PositiveSemidefinite(), _PositiveDefinite()
