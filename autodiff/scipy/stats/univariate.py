"""SciPy's families of one number, on the laws that `autodiff.distributions` also uses.

As in SciPy, invalid parameters give NaN, and a point outside the support has a density of 0. It has a gradient of 0.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

from autodiff.core import Operand, Tensor
from autodiff.laws.base import Law, Placed, Value
from autodiff.ops.declare import in_fallback, require
from autodiff.ops.elementwise import check_broadcast, promoted
from autodiff.ops.pointwise.conditional import where
from autodiff.scipy.calls import like_scipy, taking_lists
from autodiff.scipy.stats.frozen import Family

F = TypeVar("F", bound=Callable)


def _method(body: F) -> F:
    """Make a method public. Where the law has no formula for it, SciPy's serves."""
    ours = like_scipy(taking_lists(body))

    @functools.wraps(body)
    def method(self: Family, *args: Any, **kwds: Any) -> Any:
        try:
            return ours(self, *args, **kwds)
        except NotImplementedError:
            return getattr(self._theirs, body.__name__)(*args, **kwds)

    return method  # type: ignore[return-value]


def all_positive(*shapes: Any) -> Any:
    """The usual condition on shape parameters, which are numbers or tensors."""
    return functools.reduce(_both, [shape > 0 for shape in shapes], True)


def _both(first: Any, second: Any) -> Any:
    """`first & second`, with no op for what is known to be true."""
    return second if first is True else first if second is True else first & second


class Univariate(Family):
    """A family whose methods take a point if they need one, then its shape parameters, then `loc` and `scale`.

    law: makes the law from the shapes. holds: whether those are valid.
    unit, origin: the scale and the location of SciPy's standard form, where those are not the law's.
    """

    _placing = "loc scale"

    def __init__(
        self,
        name: str,
        shapes: str,
        law: Callable[..., Law],
        holds: Callable[..., Any] = all_positive,
        unit: float = 1,
        origin: float = 0,
    ) -> None:
        super().__init__(name, f"{shapes} {self._placing}")
        self._shapes, self._law, self._holds, self._unit, self._origin = shapes.split(), law, holds, unit, origin

    def _evaluate(self, formula: Callable[..., Value], args: tuple, kwds: dict[str, Any], *points: Operand) -> Any:
        """`formula(placed law, *points)`, in the shape and dtype in which all the arguments meet."""
        given = self._named(args, kwds)
        if lacking := [name for name in self._shapes if name not in given]:
            raise TypeError(f"{self.name} needs its shape parameters {', '.join(lacking)}")
        if self._unit != 1:
            given.setdefault("scale", 1.0)
        if self._origin or not (points or given):
            given.setdefault("loc", 0.0)
        tensors = promoted([*given.values(), *points], to_float=True)
        dtype, tensors = tensors[0].dtype, [*map(in_fallback, tensors)]
        named = dict(zip(given, tensors, strict=False))
        # Numbers are checked in Python, which costs no op.
        checked = {name: value if type(value) in (int, float) else named[name] for name, value in given.items()}
        is_valid = _both(self._holds(*[checked[name] for name in self._shapes]), checked.get("scale", 1) > 0)
        loc = named["loc"] + self._origin if self._origin else named.get("loc")
        scale = named["scale"] * self._unit if self._unit != 1 else named.get("scale")
        result = formula(Placed(self._law(*[named[name] for name in self._shapes]), loc, scale), *tensors[len(given) :])
        if not points:
            shape = check_broadcast(self.name, *(x.shape for x in tensors))
            result = tensors[0].new_zeros(shape) + result
        return (result if is_valid is True else where(is_valid, result, math.nan)).to(dtype)

    def _standardized(self, placed: Placed, x: Tensor) -> Tensor:
        return placed.standardized(x)

    def _tail(self, name: str, before: float, after: float, x: Operand, args: tuple, kwds: dict[str, Any]) -> Any:
        """The law's function `name`, which has the values `before` and `after` on the two sides of the support."""

        def formula(placed: Placed, x: Tensor) -> Tensor:
            z, law, is_discrete = self._standardized(placed, x), placed.law, isinstance(self, Discrete)
            is_before, is_after = (z < law.low if is_discrete else z <= law.low), z >= law.high
            # A harmless point stands in for those outside, so that no NaN reaches a parameter's gradient.
            inner = 0 if is_discrete or type(law.low) is not float or law.low == -math.inf else law.low + 0.5
            inside = getattr(law, name)(where(is_before | is_after, inner, z))
            inside = where(z == z, inside, math.nan) if is_discrete else inside
            return where(is_before, before, where(is_after, after, inside))

        return self._evaluate(formula, args, kwds, x)

    @_method
    def cdf(self, x: Operand, *args: Operand, **kwds: Operand) -> Any:
        """The probability of a draw of at most x."""
        return self._tail("cdf", 0, 1, x, args, kwds)

    @_method
    def sf(self, x: Operand, *args: Operand, **kwds: Operand) -> Any:
        """1 - `cdf`, accurate where it is small."""
        return self._tail("sf", 1, 0, x, args, kwds)

    @_method
    def logcdf(self, x: Operand, *args: Operand, **kwds: Operand) -> Any:
        """The logarithm of `cdf`."""
        return self._tail("log_cdf", -math.inf, 0, x, args, kwds)

    @_method
    def logsf(self, x: Operand, *args: Operand, **kwds: Operand) -> Any:
        """The logarithm of `sf`."""
        return self._tail("log_sf", 0, -math.inf, x, args, kwds)

    @_method
    def mean(self, *args: Operand, **kwds: Operand) -> Any:
        """The expected value."""
        return self._evaluate(lambda placed: placed.at(placed.law.mean()), args, kwds)

    @_method
    def var(self, *args: Operand, **kwds: Operand) -> Any:
        """The variance."""
        return self._evaluate(Placed.variance, args, kwds)

    @_method
    def std(self, *args: Operand, **kwds: Operand) -> Any:
        """The standard deviation."""
        return self._evaluate(lambda placed: placed.variance() ** 0.5, args, kwds)

    @_method
    def entropy(self, *args: Operand, **kwds: Operand) -> Any:
        """The expected negative log density."""
        return self._evaluate(Placed.entropy, args, kwds)


def _log_density(placed: Placed, x: Tensor) -> Tensor:
    z, law = placed.standardized(x), placed.law
    if type(law.low) is float and law.low == -math.inf:
        return placed.log_density_at(z)
    beyond = z == math.inf if type(law.high) is float and law.high == math.inf else (z > law.high) | (z == math.inf)
    return where((z <= law.low if law.excludes_low else z < law.low) | beyond, -math.inf, placed.log_density_at(z))


def _density(logarithm: Tensor) -> Tensor:
    """Where the density is 0, the slopes of its logarithm may be infinite, and must not reach a parameter."""
    return where(logarithm == -math.inf, 0, logarithm.exp())


class Continuous(Univariate):
    """A family with a density. Its methods take a point if they need one, then its shapes, then `loc` and `scale`."""

    @_method
    def logpdf(self, x: Operand, *args: Operand, **kwds: Operand) -> Any:
        """The logarithm of the density."""
        return self._evaluate(_log_density, args, kwds, x)

    @_method
    def pdf(self, x: Operand, *args: Operand, **kwds: Operand) -> Any:
        """The density."""
        return self._evaluate(lambda placed, x: _density(_log_density(placed, x)), args, kwds, x)

    def _quantile(self, name: str, q: Operand, args: tuple, kwds: dict[str, Any]) -> Any:
        def formula(placed: Placed, q: Tensor) -> Tensor:
            law, is_inner = placed.law, (q > 0) & (q < 1)
            first, last = (law.low, law.high) if name == "ppf" else (law.high, law.low)
            end = where(q == 0, first, where(q == 1, last, q.new_full((), math.nan)))
            return placed.at(where(is_inner, getattr(law, name)(where(is_inner, q, 0.5)), end))

        return self._evaluate(formula, args, kwds, q)

    @_method
    def ppf(self, q: Operand, *args: Operand, **kwds: Operand) -> Any:
        """The inverse of `cdf`."""
        return self._quantile("ppf", q, args, kwds)

    @_method
    def isf(self, q: Operand, *args: Operand, **kwds: Operand) -> Any:
        """The inverse of `sf`."""
        return self._quantile("isf", q, args, kwds)

    @_method
    def median(self, *args: Operand, **kwds: Operand) -> Any:
        """The value at which `cdf` is 1/2."""
        return self._quantile("ppf", 0.5, args, kwds)

    @_method
    def interval(self, confidence: Any, *args: Operand, **kwds: Operand) -> tuple[Any, Any]:
        """The bounds that hold this share of the probability, with equal shares on either side."""
        tail = (1 - confidence) / 2
        (share,) = promoted([confidence], to_float=True)
        require(~((share < 0) | (share > 1)), share, f"{self.name}.interval: confidence must lie in [0, 1]")
        return self._quantile("ppf", tail, args, kwds), self._quantile("isf", tail, args, kwds)


def _log_mass(placed: Placed, k: Tensor) -> Tensor:
    z, law = placed.standardized(k), placed.law
    return where((z < law.low) | (z > law.high) | (z > z.floor()) | (z == math.inf), -math.inf, law.log_density(z))


class Discrete(Univariate):
    """A family of whole numbers. Its methods take a point if they need one, then its shapes, then `loc`."""

    _placing = "loc"

    def _standardized(self, placed: Placed, x: Tensor) -> Tensor:
        return placed.standardized(x).detach().floor()

    @_method
    def logpmf(self, k: Operand, *args: Operand, **kwds: Operand) -> Any:
        """The log probability of a draw of k."""
        return self._evaluate(_log_mass, args, kwds, k)

    @_method
    def pmf(self, k: Operand, *args: Operand, **kwds: Operand) -> Any:
        """The probability of a draw of k."""
        return self._evaluate(lambda placed, k: _log_mass(placed, k).exp(), args, kwds, k)
