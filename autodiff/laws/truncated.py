"""The standard normal law between two bounds, in logarithms, so that they may lie far out in a tail."""

import math

from autodiff.core import Tensor
from autodiff.laws.base import Law, Value, log_one_minus_exp
from autodiff.laws.reals import Normal
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.pointwise.special_functions import log_ndtr, ndtri_exp
from autodiff.ops.pointwise.transcendental import logaddexp

_NORMAL = Normal()


def _log_normal_mass(low: Tensor, high: Tensor) -> Tensor:
    """The log probability that a standard normal value lies between two bounds. Either may be infinite."""
    # On the left, where the cdf keeps its digits.
    low, high = where(low > 0, -high, low), where(low > 0, -low, high)
    upper = where(high == math.inf, 0, log_ndtr(high))
    wide = upper + where(low == -math.inf, 0, log_one_minus_exp(log_ndtr(low) - upper))
    # Near 0 the cdf is close to 1/2, and only erf keeps the digits of a narrow interval.
    central = (((high / math.sqrt(2)).erf() - (low / math.sqrt(2)).erf()) / 2).log()
    return where((low > -1) & (high < 1), central, wide)


class TruncatedNormal(Law):
    def __init__(self, low: Tensor, high: Tensor) -> None:
        self.low, self.high, self.log_mass = low, high, _log_normal_mass(low, high)

    def log_density(self, x: Tensor) -> Tensor:
        return _NORMAL.log_density(x) - self.log_mass

    def _log_shares(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _log_normal_mass(self.low, x) - self.log_mass, _log_normal_mass(x, self.high) - self.log_mass

    def cdf(self, x: Tensor) -> Tensor:
        return self._log_shares(x)[0].exp()

    def sf(self, x: Tensor) -> Tensor:
        return self._log_shares(x)[1].exp()

    def log_cdf(self, x: Tensor) -> Tensor:
        below, above = self._log_shares(x)
        return where(below < above, below, log_one_minus_exp(above))

    def log_sf(self, x: Tensor) -> Tensor:
        below, above = self._log_shares(x)
        return where(above < below, above, log_one_minus_exp(below))

    def _quantile(self, log_below: Tensor, log_above: Tensor) -> Tensor:
        def beyond(end: Tensor, share: Tensor) -> Tensor:
            return where(end == -math.inf, share + self.log_mass, logaddexp(log_ndtr(end), share + self.log_mass))

        left, right = beyond(self.low, log_below), beyond(-self.high, log_above)
        x = ndtri_exp(where(left < right, left, right))
        return where(left < right, x, -x)

    def ppf(self, p: Tensor) -> Tensor:
        return self._quantile(p.log(), (-p).log1p())

    def isf(self, p: Tensor) -> Tensor:
        return self._quantile((-p).log1p(), p.log())

    def _across(self, power: int) -> Tensor:
        """x ** power times the density, at the lower end less at the upper."""
        low, high = (where(x.isinf(), 0, x**power * self.log_density(x).exp()) for x in (self.low, self.high))
        return low - high

    def mean(self) -> Value:
        return self._across(0)

    def variance(self) -> Value:
        return 1 + self._across(1) - self._across(0).square()

    def entropy(self) -> Value:
        return _NORMAL.entropy() + self.log_mass + self._across(1) / 2
