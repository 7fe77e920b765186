"""`quad`. Its derivatives are those of a Gaussian rule, on intervals that are fine enough for them too."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.integrate

from autodiff.core import Operand, Tensor, wrap
from autodiff.scipy.callbacks import Run, as_one_tensor, at_each, values_of
from autodiff.scipy.integrate.collocation import unchanged
from autodiff.scipy.integrate.jumps import check_jumps, decides_by_tracked, once_differentiable
from autodiff.transforms.implicit_function import implicit
from autodiff.transforms.programs import Program, constant, is_tracked
from autodiff.trees import leaves

# Gauss's rule on the interval from 0 to 1.
_NODES, _WEIGHTS = (np.polynomial.legendre.leggauss(15) + np.array([[1], [0]])) / 2
_MOST_HALVINGS, _MOST_INTERVALS = 200, 5000


def _halves(intervals: np.ndarray) -> np.ndarray:
    """The (2 m, 2) halves of (m, 2) intervals."""
    return np.column_stack([intervals[:, 0], *[intervals.mean(1)] * 2, intervals[:, 1]]).reshape(-1, 2)


class _Integral:
    """That of f from `low` to a higher `high`. As in QUADPACK, an infinite range is mapped onto (0, 1]."""

    def __init__(self, f: Callable, low: float, high: float) -> None:
        self.f, self.low, self.high = f, low, high

    def rule(self, intervals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points and the weights, with a row for each interval."""
        widths = np.diff(intervals)
        points, weights = intervals[:, :1] + widths * _NODES, widths * _WEIGHTS
        if np.isfinite([self.low, self.high]).all():
            return points, weights
        distances, weights = (1 - points) / points, weights / points**2
        if np.isinf([self.low, self.high]).all():
            return np.hstack([distances, -distances]), np.hstack([weights, weights])
        return self.low + distances if np.isfinite(self.low) else self.high - distances, weights

    def at(self, points: Tensor, are_tracked: bool = False) -> Tensor:
        """f at points of any shape."""
        return at_each(self.f, points.reshape(-1), are_tracked=are_tracked).reshape(points.shape)

    def _estimates(self, intervals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each interval, (m, 2): the integrals of f and of one arbitrary derivative of it; and their errors."""
        points, weights = self.rule(np.vstack([intervals, _halves(intervals)]))
        program = Program(self.at, wrap(points))
        sums = (np.stack([program.result.numpy(), program.drift()]) * weights).sum(-1).T
        finer = sums[len(intervals) :].reshape(-1, 2, 2).sum(1)
        return finer, np.abs(finer - sums[: len(intervals)])

    def refined(self, intervals: np.ndarray, epsabs: float, epsrel: float) -> np.ndarray:
        """Halve the worst intervals until the errors are within the tolerances."""
        sums, errors = self._estimates(intervals)
        for _ in range(_MOST_HALVINGS):
            allowed = np.maximum(epsabs, max(epsrel, 1e-13) * np.abs(sums).sum(0))
            is_wide = np.diff(intervals)[:, 0] > 1e-12 * np.abs(intervals).max(1)
            is_split = (errors > np.maximum(allowed / len(errors), errors[is_wide].max(0, initial=0) / 100)).any(
                1
            ) & is_wide
            if (errors.sum(0) <= allowed).all() or not is_split.any() or len(intervals) > _MOST_INTERVALS:
                break
            halves = _halves(intervals[is_split])
            pairs = zip((intervals, sums, errors), (halves, *self._estimates(halves)), strict=True)
            intervals, sums, errors = (np.vstack([old[~is_split], new]) for old, new in pairs)
        if not (errors.sum(0) <= 10 * allowed).all():
            message = f"quad: the derivatives have not converged, and may be off by {errors.sum(0).max():.1g} or more"
            warnings.warn(message, scipy.integrate.IntegrationWarning, stacklevel=3)
        return _halves(intervals)

    def beyond(self, limit: Tensor) -> Tensor | int:
        """The integral from a limit's value to the limit itself, which is 0, but has derivatives."""
        if not is_tracked(limit) or np.isinf(values_of(limit)):
            return 0
        width = limit - constant(limit)
        return width * (self.at(constant(limit) + width * wrap(_NODES), True) @ wrap(_WEIGHTS))


def _inside(low: float, high: float) -> np.ndarray:
    """Points of a range, away from the ends and the middle, where integrands tend to be singular."""
    low = low if np.isfinite(low) else min(high, 0) - 1
    return low + np.linspace(0.0382, 0.971, 8) * (high - low if np.isfinite(high) else 1)


def quad(
    func: Callable,
    a: Operand,
    b: Operand,
    args: Any = (),
    full_output: int = 0,
    epsabs: float = 1.49e-8,
    epsrel: float = 1.49e-8,
    limit: int = 50,
    points: Operand | None = None,
    **options: Any,
) -> tuple:
    """The integral of `func(x, *args)` from a to b, either of which may be infinite, and an estimate of its error.

    The integral has derivatives for a, for b, and for all that `func` uses, unless an option such as `weight` is given.
    If `func` jumps at a place that has a gradient, integrate up to that place and on from it.
    """
    run, args = Run(a, b, args), args if isinstance(args, tuple) else (args,)
    if any(map(is_tracked, leaves((points, options)))):
        raise TypeError("quad: only the limits may have gradients; split the integral at the points that move")
    ends, breaks = (run.values(a), run.values(b)), None if points is None else values_of(points)
    value, error, facts, *trouble = scipy.integrate.quad(
        run.on_arrays(func, args), *ends, (), 1, epsabs, epsrel, limit, breaks, **options
    )
    if trouble and not full_output:
        warnings.warn(trouble[0], scipy.integrate.IntegrationWarning, stacklevel=2)
    f = run.on_tensors(func, args)

    def at(x: float) -> Tensor:
        return f(as_one_tensor(x))

    if run.is_tracked or (ends[0] != ends[1] and decides_by_tracked(at, _inside(*sorted(ends)))):
        if options.get("weight") or options.get("complex_func"):
            raise NotImplementedError("quad has no derivatives with weight or complex_func: write those into func")
        integral = _Integral(f, min(ends), max(ends))
        total = integral.beyond(as_one_tensor(b)) - integral.beyond(as_one_tensor(a))
        if ends[0] != ends[1]:
            intervals = np.column_stack([facts["alist"], facts["blist"]])[: facts["last"]]
            nodes, weights = integral.rule(integral.refined(intervals, epsabs, epsrel))
            has_kink = check_jumps(at, np.sort(nodes, None))
            total = total + (integral.at(wrap(nodes)) * wrap(weights if ends[0] < ends[1] else -weights)).sum()
            total = once_differentiable(total) if has_kink else total
        value = implicit(lambda x: x - total, as_one_tensor(value), solve=unchanged)
    return run.answer(value), error, *((facts, *trouble) if full_output else ())
