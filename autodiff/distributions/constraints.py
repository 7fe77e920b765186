"""Sets of values, such as the positive numbers. `check(value)` says of each event whether it is in the set."""

import math
from collections.abc import Callable

from autodiff import linalg
from autodiff.core import Operand, Tensor
from autodiff.ops.tensors.creation import eye


class Constraint:
    """A set whose members have `event_dim` axes."""

    is_discrete, event_dim = False, 0

    def check(self, value: Tensor) -> Tensor:
        """For (*batch, *event), booleans of shape (*batch)."""
        raise NotImplementedError


class _Tested(Constraint):
    def __init__(self, test: Callable[[Tensor], Tensor], event_dim: int = 0, is_discrete: bool = False) -> None:
        self._test, self.event_dim, self.is_discrete = test, event_dim, is_discrete

    def check(self, value: Tensor) -> Tensor:
        return self._test(value)


def greater_than(lower_bound: Operand) -> Constraint:
    """The numbers above a bound."""
    return _Tested(lambda x: x > lower_bound)


def less_than(upper_bound: Operand) -> Constraint:
    """The numbers below a bound."""
    return _Tested(lambda x: x < upper_bound)


def interval(lower_bound: Operand, upper_bound: Operand) -> Constraint:
    """The numbers between two bounds, both included."""
    return _Tested(lambda x: (x >= lower_bound) & (x <= upper_bound))


def _is_positive_definite(x: Tensor) -> Tensor:
    x, identity = x.detach(), eye(x.shape[-1], dtype=x.dtype, device=x.device)
    is_symmetric = (x.isclose(x.mT, atol=1e-6) & x.isfinite()).all((-2, -1))
    # By the factorisation that `MultivariateNormal` makes, so that the two agree on nearly singular matrices.
    return is_symmetric & (linalg.cholesky_ex(x.where(is_symmetric[..., None, None], identity))[1] == 0)


real, unit_interval = interval(-math.inf, math.inf), interval(0, 1)
positive, nonnegative = greater_than(0), interval(0, math.inf)
boolean = _Tested(lambda x: (x == 0) | (x == 1), is_discrete=True)
real_vector = _Tested(lambda x: real.check(x).all(-1), 1)
simplex = _Tested(lambda x: (x >= 0).all(-1) & ((x.sum(-1) - 1).abs() < 1e-6), 1)
positive_definite = _Tested(_is_positive_definite, 2)
