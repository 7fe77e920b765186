"""Slopes by central differences, each with a bound on its error, whatever the units.

No one step suits every function: rounding spoils a short one, and curvature a long one. So steps of all lengths are
tried, and the disagreement between neighbouring lengths measures the error. A long step counts only while it agrees
with all the shorter ones, since from far away any wiggle looks flat (Lepski's method).
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

EPSILON = float(np.finfo(float).eps)
# Each step is this much longer than the last. It is irrational, so that no grid or period lines up with the steps.
_GROWTH = np.e
# An error bound is this many times the error that was seen.
_SAFETY = 3
# How many of the shortest steps sample the noise before any is trusted.
_NOISE_SAMPLES = 5


@dataclasses.dataclass
class Slopes:
    """The derivatives of some outputs along one line. Each field has an element for each output."""

    value: np.ndarray  # NaN if the function is not finite on both sides
    error: np.ndarray
    step: np.ndarray
    left: np.ndarray
    right: np.ndarray
    # Whether `left` and `right` stay apart as the step shrinks.
    kinked: np.ndarray
    # Whether the differences grow without bound as the step shrinks.
    jumps: np.ndarray
    # Whether the value that was claimed lies further from the slope than its error explains.
    refutes: np.ndarray


def measure_slopes(
    change: Callable[[float], np.ndarray],
    rounding: np.ndarray,
    claimed: np.ndarray,
    tolerance: Any,
    scale: float,
    at_zero: bool,
) -> Slopes:
    """The slopes at 0 of `change`, which gives how far M outputs move for a step of an input of size `scale`.

    `rounding` (M,) is the spacing of floats at the outputs. `claimed` (M,) may be off by `tolerance` (M,).
    """
    shortest = scale * EPSILON * (EPSILON if at_zero else 4)
    steps = np.exp(np.arange(np.log(shortest), np.log(12 * max(scale, 1)), np.log(_GROWTH)))

    def best(moves: np.ndarray) -> Slopes:
        # The outputs are rounded, and so is the sum of the input and the step.
        floors = rounding + EPSILON * abs(moves).max(1) * (1 + (not at_zero) * scale / steps[: len(moves), None])
        return _best(steps[: len(moves), None], moves, floors, claimed, tolerance, scale)

    # Steps that change the input's sign may leave the domain, so they are taken only if the others settle nothing.
    moves = [(change(-step), change(step)) for step in steps[steps < scale]]
    slopes = best(np.array(moves))
    # A tiny input may be what rounding left of a zero, and then says nothing of the function's scale.
    if (~(slopes.error < 1e-4 * abs(slopes.value)) | (slopes.refutes & (scale < 1e-8))).any():
        moves += [(change(-step), change(step)) for step in steps[len(moves) :]]
        slopes = best(np.array(moves))
    return slopes


def _best(
    steps: np.ndarray, moves: np.ndarray, rounding: np.ndarray, claimed: np.ndarray, tolerance: Any, scale: float
) -> Slopes:
    """The most precise slopes that `moves` (steps, 2, M), to the left and to the right, support."""
    left, right, sizes = -moves[:, 0] / steps, moves[:, 1] / steps, abs(moves).max(1)
    slopes = (left + right) / 2
    coarsest = _coarsest_rounding(steps, sizes, claimed, scale)
    errors = _errors(steps, left, right, rounding, coarsest, scale)
    errors[np.isnan(errors) | ((steps > scale) & (sizes <= _SAFETY * rounding))] = np.inf
    consistent = ~(np.fmax.accumulate(slopes - errors) > np.fmin.accumulate(slopes + errors))
    best = np.where(consistent, errors, np.inf).argmin(0), np.arange(len(claimed))
    value, step = np.where(np.isfinite(errors[best]), slopes[best], np.nan), steps[best[0], 0]

    shrinking = slopes[1 : 2 * _NOISE_SAMPLES] / slopes[: 2 * _NOISE_SAMPLES - 1]
    jumps = ((shrinking > 0.9 / _GROWTH) & (shrinking < 0.9)).all(0) & (sizes > _SAFETY * rounding)[0]
    bend, shorter_bend = abs(right - left)[best], abs(right - left)[np.maximum(best[0] - 2, 0), best[1]]
    kinked = (bend > 100 * errors[best]) & (shorter_bend > bend / 2)
    miss = abs(claimed - value)
    # Rounding inside the function can hide a term from short steps. Longer ones then bear the claim out.
    borne_out = (miss * step <= coarsest) & (abs(claimed - slopes) + errors < miss / 2).any(0)
    refutes = jumps | ~((miss <= tolerance + errors[best]) | borne_out)
    return Slopes(value, errors[best], step, left[best], right[best], kinked, jumps, refutes)


def _coarsest_rounding(steps: np.ndarray, sizes: np.ndarray, claimed: np.ndarray, scale: float) -> np.ndarray:
    """The largest stair in each output that could be rounding inside the function, as in `exp(x) - 1` or float32."""
    sizes = np.nan_to_num(sizes, posinf=0)
    near = sizes[steps[:, 0] < 12 * scale].max(0)
    return np.maximum(1e-6 * near, EPSILON * sizes.max(0) * (claimed != 0))


def _errors(
    steps: np.ndarray, left: np.ndarray, right: np.ndarray, rounding: np.ndarray, coarsest: np.ndarray, scale: float
) -> np.ndarray:
    """A bound (steps, M) on the error of each central difference."""
    slopes, bends = (left + right) / 2, right - left
    # What each step disagrees with the next by, in the outputs' units. Noise at one step is there at longer ones too.
    roughness = abs(np.diff(slopes, axis=0, append=np.nan)) * steps
    noise = np.fmax.accumulate(roughness)
    noise[:_NOISE_SAMPLES] = noise[_NOISE_SAMPLES]

    # A line that is straight and then suddenly rough has met a stair, which was hidden from the shorter steps.
    before = np.fmax(noise, rounding)[:-1]
    straight = before <= np.maximum(_SAFETY * rounding, 1e-9 * abs(slopes) * steps)[:-1]
    # A kink is sudden too, but the bend that it leaves is the same for all longer steps.
    steady = abs(np.diff(bends, axis=0, append=np.nan)) < 0.2 * abs(bends)
    is_kink = (np.roll(steady, -3, 0) & np.roll(steady, -4, 0))[1:]
    stairs = np.where(straight & (roughness[1:] > 100 * before) & ~is_kink, _GROWTH * roughness[1:], 0)
    stairs = np.where(steps[1:] < 1e-7 * scale, stairs, np.minimum(stairs, coarsest)).max(0)

    # A smooth function bends in proportion to the step. The rest is a kink that a long step has crossed.
    kinks = abs(bends - np.roll(bends, -1, 0) / _GROWTH) * (steps > 1e-4 * scale)
    return np.where(np.isnan(roughness), np.inf, _SAFETY * (np.maximum(noise, stairs) + rounding) / steps + kinks)
