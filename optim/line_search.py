"""Choosing how far to go along a direction of descent (Nocedal and Wright, Numerical Optimization, chapter 3).

A search takes a `Line`, a first step to try, and how many more it may try. It returns a point no higher than the start.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# The share of the fall that the first slope predicts, which a step must achieve.
_DECREASE = 1e-4
# The share of an interval at each end in which an interpolated step counts as poor progress.
_MARGIN = 0.1
_ROUNDING = 100 * sys.float_info.epsilon


class Sample(NamedTuple):
    """A function at one place: its value, its gradient, and the loss as the closure returned it."""

    value: float
    gradient: np.ndarray
    loss: Any


class Point(NamedTuple):
    """The function at one step along a line. `rise` is how far its value lies above the start's."""

    step: float
    rise: float
    slope: float
    sample: Sample


class Line:
    """A function along `direction`: `evaluate(step)` gives its `Sample`.

    Steps that differ by less than `resolution` are not worth telling apart.
    """

    def __init__(self, evaluate: Callable, start: Point, direction: np.ndarray, resolution: float) -> None:
        self.evaluate, self.start, self.direction, self.resolution = evaluate, start, direction, resolution

    def at(self, step: float) -> Point:
        """The point at `step`. One where the function is not finite is infinitely high, so that searches back away."""
        sample = self.evaluate(step)
        rise, slope = sample.value - self.start.sample.value, float(sample.gradient @ self.direction)
        if not (math.isfinite(rise) and math.isfinite(slope)):
            return Point(step, math.inf, math.nan, sample)
        # Close to a minimum the values differ by rounding alone, but the slopes still show the way.
        by_slopes = step * (self.start.slope + slope) / 2
        blurred = max(abs(rise), abs(by_slopes)) < _ROUNDING * abs(sample.value)
        return Point(step, by_slopes if blurred else rise, slope, sample)

    def falls_enough(self, point: Point) -> bool:
        """Armijo's condition."""
        return point.rise <= _DECREASE * point.step * self.start.slope


def _cubic_minimum(a: Point, b: Point, least: float, most: float) -> float:
    """Where the cubic with the heights and slopes of two points has its minimum, clamped; with none, the middle."""
    a, b = (a, b) if a.step < b.step else (b, a)
    width = b.step - a.step
    bend = a.slope + b.slope - 3 * (b.rise - a.rise) / width if width else math.nan
    discriminant = bend * bend - a.slope * b.slope
    if 0 <= discriminant < math.inf:
        root = math.sqrt(discriminant)
        if divisor := b.slope - a.slope + 2 * root:
            return min(max(b.step - width * (b.slope + root - bend) / divisor, least), most)
    return (least + most) / 2


def armijo(line: Line, step: float, tries: int) -> Point:
    """Backtracking: shorten the step, each time to between a tenth and a half, until the function falls enough."""
    for _ in range(1 + tries):
        point = line.at(step)
        if line.falls_enough(point):
            return point
        step = _cubic_minimum(line.start, point, step / 10, step / 2)
        if step < line.resolution:
            break
    return line.start


def strong_wolfe(line: Line, step: float, tries: int, curvature: float = 0.9) -> Point:
    """A step at which the function has fallen enough, and its slope has shrunk to `curvature` times the first."""
    level = -curvature * line.start.slope
    previous, point = line.start, line.at(step)
    for used in range(tries):
        too_far = not line.falls_enough(point) or (used > 1 and point.rise >= previous.rise)
        if not too_far and abs(point.slope) <= level:
            return point
        if too_far or point.slope >= 0:
            return _zoom(line, previous, point, level, tries - used)
        least = point.step + (point.step - previous.step) / 100
        previous, point = point, line.at(_cubic_minimum(previous, point, least, 10 * point.step))
    return point if point.rise < 0 else line.start


def _zoom(line: Line, near: Point, far: Point, level: float, tries: int) -> Point:
    """Narrow an interval that holds a point of enough fall and of a slope within ±`level`."""
    low, high = (near, far) if near.rise <= far.rise else (far, near)
    crept = False
    for _ in range(tries):
        left, right = sorted((low.step, high.step))
        if right - left < max(line.resolution, _ROUNDING * right):
            break
        step, margin = _cubic_minimum(low, high, left, right), _MARGIN * (right - left)
        inner = min(max(step, left + margin), right - margin)
        # A step close to an end is allowed, but not twice in a row.
        crept = step != inner and not crept and left < step < right
        point = line.at(step if crept else inner)
        if not line.falls_enough(point) or point.rise >= low.rise:
            low, high = (low, point) if low.rise <= point.rise else (point, low)
        elif abs(point.slope) <= level:
            return point
        else:
            low, high = point, low if point.slope * (high.step - low.step) >= 0 else high
    return low


# A minimum along the line: exact for a quadratic, and else where the slope is a millionth of the first.
exact = functools.partial(strong_wolfe, curvature=1e-6)
SEARCHES: dict[str, Callable[..., Point]] = {"armijo": armijo, "strong_wolfe": strong_wolfe, "exact": exact}
