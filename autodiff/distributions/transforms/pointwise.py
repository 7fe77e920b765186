"""Transforms of each element apart."""

import math
from typing import Any

from autodiff.core import Operand, Tensor, as_operand
from autodiff.distributions import constraints
from autodiff.distributions.base import Distribution
from autodiff.distributions.transforms.base import Fixed, Shape, Transform, with_more_axes
from autodiff.distributions.utils import _sum_rightmost, broadcast_all
from autodiff.dtypes import float_info
from autodiff.laws.base import LOG_TWO, log_one_minus_exp
from autodiff.laws.reals import Logistic
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.pointwise.transcendental import logaddexp
from autodiff.ops.tensors.properties import Size


def _are_equal(first: Any, second: Any) -> bool:
    return first is second or bool(as_operand(first == second).all())


class ExpTransform(Fixed):
    """y = exp(x)."""

    domain, codomain, bijective, sign = constraints.real, constraints.positive, True, 1

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class PowerTransform(Transform):
    """y = x ** exponent, for positive x."""

    domain, codomain, bijective = constraints.positive, constraints.positive, True

    def __init__(self, exponent: Operand, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        (self.exponent,) = broadcast_all(exponent)

    @property
    def sign(self) -> Tensor:
        return self.exponent.sign()

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent.to(y.dtype))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return abs(self.exponent * y / x).log()

    def forward_shape(self, shape: Shape) -> Shape:
        return Size(check_broadcast("PowerTransform", tuple(shape), self.exponent.shape))

    inverse_shape = forward_shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PowerTransform) and _are_equal(self.exponent, other.exponent)


def _clipped(p: Tensor) -> Tensor:
    info = float_info(p.dtype)
    return p.clamp(float(info.tiny), 1 - float(info.eps))


def _clipped_sigmoid(x: Tensor) -> Tensor:
    return _clipped(x.sigmoid())


class SigmoidTransform(Fixed):
    """y = sigmoid(x), kept from rounding to 0 or 1."""

    domain, codomain, bijective, sign = constraints.real, constraints.unit_interval, True, 1

    def _call(self, x: Tensor) -> Tensor:
        return _clipped_sigmoid(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return _clipped(y).logit()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return Logistic().log_density(x)


class SoftplusTransform(Fixed):
    """y = log(1 + exp(x))."""

    domain, codomain, bijective, sign = constraints.real, constraints.positive, True, 1

    def _call(self, x: Tensor) -> Tensor:
        return logaddexp(x, 0)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + log_one_minus_exp(-y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -logaddexp(-x, 0)


def log_tanh_slope(x: Tensor) -> Tensor:
    """log(1 - tanh(x)²), which stays finite where tanh rounds to 1."""
    return 2 * (LOG_TWO - logaddexp(x, -x))


class TanhTransform(Fixed):
    """y = tanh(x). A y that has rounded to ±1 has no finite inverse, so give this a `cache_size` of 1."""

    domain, codomain, bijective, sign = constraints.real, constraints.interval(-1.0, 1.0), True, 1

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return log_tanh_slope(x)


class AbsTransform(Fixed):
    """y = |x|, whose inverse is taken to be y."""

    domain, codomain = constraints.real, constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return abs(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class AffineTransform(Transform):
    """y = loc + scale * x, where the last `event_dim` axes count as one event."""

    bijective = True
    domain = constraints.dependent_property(
        lambda self: with_more_axes(constraints.real, self._event_dim), is_discrete=False
    )
    codomain = domain

    def __init__(self, loc: Any, scale: Any, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale, self._event_dim = loc, scale, event_dim

    @property
    def sign(self) -> Any:
        return self.scale.sign() if isinstance(self.scale, Tensor) else int(self.scale > 0) - int(self.scale < 0)

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + self.scale * x

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        scale = self.scale
        each = abs(scale).log() if isinstance(scale, Tensor) else x.new_full((), math.log(abs(scale)))
        # Expanded first, since a scale that an event shares counts once for each of its elements.
        return _sum_rightmost(each.expand(self.forward_shape(x.shape)), self._event_dim)

    def forward_shape(self, shape: Shape) -> Shape:
        shapes = [x.shape for x in (self.loc, self.scale) if getattr(x, "shape", ()) not in ((), shape)]
        return Size(check_broadcast("AffineTransform", tuple(shape), *shapes) if shapes else shape)

    inverse_shape = forward_shape

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, AffineTransform)
        return is_alike and all(_are_equal(getattr(self, name), getattr(other, name)) for name in ("loc", "scale"))


class CumulativeDistributionTransform(Transform):
    """y = distribution.cdf(x), as in a copula."""

    codomain, bijective, sign = constraints.unit_interval, True, 1
    domain = property(lambda self: self.distribution.support)

    def __init__(self, distribution: Distribution, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.distribution = distribution

    def _call(self, x: Tensor) -> Tensor:
        return self.distribution.cdf(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.distribution.icdf(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.distribution.log_prob(x)
