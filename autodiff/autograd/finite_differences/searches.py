"""Two ways to find the elements of a Jacobian that look wrong. The `Judge` then looks closely at those alone."""

import functools
from collections.abc import Callable

import numpy as np

from autodiff.autograd.finite_differences.flattening import random_vector
from autodiff.autograd.finite_differences.slopes import EPSILON, measure_slopes
from autodiff.autograd.finite_differences.verdicts import BACKWARD, FORWARD, RECORDED, Judge

# The first step to try, as a share of the input: where rounding and curvature balance for most functions.
_STEP = EPSILON ** (1 / 3)


def search_elements(judge: Judge, jacobians: dict[str, np.ndarray]) -> None:
    """Compare every element of each method's Jacobian (outputs, inputs)."""
    f = judge.function
    steps = _STEP * f.scales if judge.eps is None else np.full(f.inputs.size, judge.eps)
    numerical = np.array([f.difference(f.inputs.unit(column), step) for column, step in enumerate(steps)]).T
    rounding = f.rounding[:, None]
    for method, claimed in jacobians.items():
        # How far each output moves when each input doubles. Small beside both its row and its column is negligible.
        effects = np.nan_to_num(np.minimum(abs(claimed), abs(numerical))) * f.scales
        floor = 0.01 * judge.rtol * np.minimum(effects.max(0), effects.max(1, keepdims=True)) / f.scales
        excess = abs(claimed - numerical) - judge.rtol * abs(numerical)
        # Agreement proves nothing where rounding could have hidden a difference.
        suspect = ~(excess <= (floor - rounding / steps if judge.atol is None else judge.atol))
        noise = 8 * (f.rounding + EPSILON * effects.sum(1))
        for column in np.flatnonzero(suspect.any(0)).tolist():
            rows, reach = np.flatnonzero(suspect[:, column]), max(f.scales[column], 1)
            # Most of these are zeros, which one long step confirms.
            zero = np.maximum(abs(claimed[rows, column]) * reach, abs(numerical[rows, column]) * steps[column])
            if judge.atol is None and (zero <= noise[rows]).any():
                change = f.change(0.01 * reach * f.inputs.unit(column))[rows]
                rows = rows[~(np.maximum(zero, abs(change)) <= noise[rows])]
            if len(rows):
                judge.require_right(method, column, rows, claimed[rows, column], floor[rows, column])


def search_directions(judge: Judge, forward: bool, rng: np.random.Generator) -> None:
    """Compare the Jacobian between random vectors, for each input apart, so that none hides behind a larger one."""
    f = judge.function
    for span in f.inputs.spans:
        # Once in units of each tensor's typical size, and once in units of each element's own.
        for scales, balanced in (np.maximum(f.scales, f.inputs.typical(f.point)), False), (f.scales, True):
            direction = np.zeros(f.inputs.size)
            direction[span] = scales[span] * random_vector(rng, span.stop - span.start)
            if not direction.any():
                continue
            scale = abs(direction).max()
            direction, step = direction / scale, judge.eps or _STEP * scale
            numerical = f.difference(direction, step)
            # Each output is weighted down by its own size, so that a small one counts too.
            sizes = np.nan_to_num(abs(numerical) + 1e-3 * abs(f.value), posinf=0)
            sizes = np.where(balanced & (sizes > 0), sizes, f.outputs.typical(sizes))
            seed = random_vector(rng, f.outputs.size) / sizes.clip(min=1e-150)
            for method in (BACKWARD, FORWARD) if forward else (BACKWARD,):
                _search_line(judge, method, direction, scale, seed, step, seed @ numerical)


def _search_line(
    judge: Judge, method: str, direction: np.ndarray, scale: float, seed: np.ndarray, step: float, numerical: float
) -> None:
    """If the slope that `method` gives looks wrong, judge the input element that is most to blame.

    That is the slope of the outputs, mixed by `seed`, as inputs of size `scale` move along `direction`. A difference
    over `step` has given `numerical` for it.
    """
    f = judge.function
    terms = seed * f.forward(direction) if method == FORWARD else f.backward([seed])[0] * direction
    claimed = terms.sum()
    rounding = np.linalg.norm(seed * f.rounding)
    # The error of one element must show, so the measure is one term, and not their sum.
    tolerance = min(judge.rtol, 1e-6) * abs(terms).sum() / max(np.count_nonzero(terms), 1)
    if abs(claimed - numerical) + rounding / step <= tolerance:
        return
    if judge.eps is None:
        slopes = measure_slopes(
            lambda t: f.change(t * direction)[None] @ seed,
            np.array([rounding]),
            np.array([claimed]),
            tolerance,
            scale,
            at_zero=not f.point[direction != 0].any(),
        )
        if not slopes.refutes[0]:
            return
        step = step if slopes.jumps[0] or np.isnan(slopes.value[0]) else slopes.step[0]

    def error(part: np.ndarray) -> float:
        share = seed @ f.forward(part) if method == FORWARD else terms[part != 0].sum()
        return share - seed @ f.difference(part, step)

    judge_column(judge, method, _worst(error, direction), seed)


def judge_column(judge: Judge, method: str, column: int, seed: np.ndarray) -> None:
    """Judge the derivative by one input element, for the output where it looks worst when weighted by `seed`."""
    f = judge.function
    unit, unknown = f.inputs.unit(column), np.zeros(f.outputs.size)
    numerical = f.difference(unit, judge.eps or _STEP * f.scales[column])
    if judge.eps is None and f.outputs.size <= 100_000:  # all the steps are held in memory
        numerical = judge.slopes(column, slice(None), unknown, np.inf).value
    if method == FORWARD:
        claimed = f.forward(unit)
        row = int(np.nan_to_num(abs(seed * (claimed - numerical)), nan=np.inf).argmax())
        judge.require_right(method, column, np.array([row]), claimed[[row]])
        return
    backward = functools.partial(f.backward, create_graph=method == RECORDED)
    row = _worst(lambda part: backward([part])[0, column] - part[part != 0] @ numerical[part != 0], seed)
    judge.require_right(method, column, np.array([row]), backward([f.outputs.unit(row)])[:, column])


def _worst(error: Callable[[np.ndarray], float], vector: np.ndarray) -> int:
    """The element of `vector` that a linear `error` comes from, by halving."""
    suspects = np.flatnonzero(vector)

    def badness(half: np.ndarray) -> float:
        part = np.zeros_like(vector)
        part[half] = vector[half]
        return np.nan_to_num(abs(error(part)), nan=np.inf)

    while len(suspects) > 1:
        suspects = max(np.array_split(suspects, 2), key=badness)
    return int(suspects[0])
