"""What the laws of one real number share, and laws that are made from others."""

import math
from typing import Any

from autodiff.core import Tensor
from autodiff.laws import draws
from autodiff.laws.draws import Shape
from autodiff.ops.pointwise.conditional import where

# A tensor, or a number where the answer depends on no parameter.
Value = Any
EULER = 0.5772156649015329
LOG_TWO, LOG_PI, LOG_TWO_PI = math.log(2), math.log(math.pi), math.log(2 * math.pi)


def log_one_minus_exp(x: Tensor) -> Tensor:
    """log(1 - exp(x)) for x ≤ 0, accurate at both ends."""
    return where(x < -LOG_TWO, (-x.exp()).log1p(), (-x.expm1()).log())


class Law:
    """A distribution of one number, whose shape parameters are tensors. Arguments lie between `low` and `high`.

    `sf` is the survival function 1 - cdf, and `ppf` and `isf` are the inverses of the two. A moment is infinite where
    its integral diverges, and NaN where that has no value.
    """

    low: Value = -math.inf
    high: Value = math.inf
    # Whether the formula of the density fails at `low`, where its limit is 0.
    excludes_low = False

    def _missing(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"there is no {name} for the {type(self).__name__} distribution")

    def log_density(self, x: Tensor) -> Tensor:
        raise self._missing("density")

    def cdf(self, x: Tensor) -> Tensor:
        raise self._missing("cdf")

    def sf(self, x: Tensor) -> Tensor:
        raise self._missing("sf")

    def log_cdf(self, x: Tensor) -> Tensor:
        below = self.cdf(x)
        return where(below < 0.5, below.log(), (-self.sf(x)).log1p())

    def log_sf(self, x: Tensor) -> Tensor:
        above = self.sf(x)
        return where(above < 0.5, above.log(), (-self.cdf(x)).log1p())

    def ppf(self, p: Tensor) -> Tensor:
        raise self._missing("inverse cdf")

    def isf(self, p: Tensor) -> Tensor:
        raise self._missing("inverse sf")

    def mean(self) -> Value:
        raise self._missing("mean")

    def mode(self) -> Value:
        raise self._missing("mode")

    def variance(self) -> Value:
        raise self._missing("variance")

    def entropy(self) -> Value:
        raise self._missing("entropy")

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        """Draws in the dtype and on the device of `like`."""
        return self.ppf(draws.uniforms(shape, like))


class Symmetric(Law):
    """A law that is symmetric about its mode, 0."""

    def sf(self, x: Tensor) -> Tensor:
        return self.cdf(-x)

    def log_sf(self, x: Tensor) -> Tensor:
        return self.log_cdf(-x)

    def isf(self, p: Tensor) -> Tensor:
        return -self.ppf(p)

    def mean(self) -> Value:
        return 0.0

    def mode(self) -> Value:
        return 0.0


class ByHazard(Law):
    """A law whose cumulative hazard -log sf(x), and the inverse of that, have closed forms."""

    low = 0.0

    def hazard(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def at_hazard(self, hazard: Tensor) -> Tensor:
        raise NotImplementedError

    def cdf(self, x: Tensor) -> Tensor:
        return -(-self.hazard(x)).expm1()

    def sf(self, x: Tensor) -> Tensor:
        return (-self.hazard(x)).exp()

    def log_sf(self, x: Tensor) -> Tensor:
        return -self.hazard(x)

    def ppf(self, p: Tensor) -> Tensor:
        return self.at_hazard(-(-p).log1p())

    def isf(self, p: Tensor) -> Tensor:
        return self.at_hazard(-p.log())

    def draw(self, shape: Shape, like: Tensor) -> Tensor:
        return self.at_hazard(draws.exponentials(shape, like))


class Mirrored(Law):
    """The law of -x, for an x that ranges over all numbers."""

    def __init__(self, law: Law) -> None:
        self.law = law

    def log_density(self, x: Tensor) -> Tensor:
        return self.law.log_density(-x)

    def cdf(self, x: Tensor) -> Tensor:
        return self.law.sf(-x)

    def sf(self, x: Tensor) -> Tensor:
        return self.law.cdf(-x)

    def log_cdf(self, x: Tensor) -> Tensor:
        return self.law.log_sf(-x)

    def log_sf(self, x: Tensor) -> Tensor:
        return self.law.log_cdf(-x)

    def ppf(self, p: Tensor) -> Tensor:
        return -self.law.isf(p)

    def isf(self, p: Tensor) -> Tensor:
        return -self.law.ppf(p)

    def mean(self) -> Value:
        return -self.law.mean()

    def variance(self) -> Value:
        return self.law.variance()

    def entropy(self) -> Value:
        return self.law.entropy()


class Placed:
    """loc + scale · z, where z follows `law`. None stands for a location of 0 or a scale of 1, and costs no op."""

    def __init__(self, law: Law, loc: Tensor | None = None, scale: Tensor | None = None) -> None:
        self.law, self.loc, self.scale = law, loc, scale

    def standardized(self, x: Tensor) -> Tensor:
        """The z of a value x."""
        x = x if self.loc is None else x - self.loc
        return x if self.scale is None else x / self.scale

    def at(self, z: Value) -> Value:
        """The x of a standard value z."""
        if self.loc is not None and type(z) is float and z == 0:
            return self.loc
        z = z if self.scale is None else self.scale * z
        return z if self.loc is None else self.loc + z

    def log_density_at(self, z: Tensor) -> Tensor:
        """The log density of x, given its z."""
        return self.law.log_density(z) if self.scale is None else self.law.log_density(z) - self.scale.log()

    def variance(self) -> Value:
        return self.law.variance() if self.scale is None else self.scale.square() * self.law.variance()

    def entropy(self) -> Value:
        return self.law.entropy() if self.scale is None else self.scale.log() + self.law.entropy()
