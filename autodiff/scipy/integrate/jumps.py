"""Finding a jump of an integrand whose place has a gradient. The integral's derivative would lack that jump's term."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.core import Handler, Op, Tensor
from autodiff.scipy.callbacks import values_of
from autodiff.transforms.programs import is_tracked

_STEP_FUNCTIONS = {"lt", "le", "sign", "floor", "ceil", "round", "trunc", "floor_divide"}
# These are no step functions, but jump where the floor of their quotient does.
_REMAINDERS = {"remainder", "fmod", "frac"}
_SAMPLES, _HALVINGS = 17, 60
# A change of less than this share of the function's size is no jump.
_LEAST_JUMP = 1e-4


class _Decisions(Handler):
    """Notes the result of each step function of a tracked value."""

    def __init__(self) -> None:
        self.results: list[bytes] = []

    def convert(self, op: Op, inputs: Sequence[Any]) -> Sequence[Any]:
        if (op.name in _STEP_FUNCTIONS or op.name in _REMAINDERS) and any(map(is_tracked, inputs)):
            first, *others = [x._innermost()._array for x in inputs]
            steps = np.floor(first / np.prod(others, 0)) if op.name in _REMAINDERS else op.forward(first, *others)
            self.results.append(np.asarray(steps).tobytes())
        return inputs


class _Sample(NamedTuple):
    point: float
    value: np.ndarray
    decisions: list[bytes]


def _sample(f: Callable[[float], Tensor], point: float) -> _Sample:
    with _Decisions() as decisions:
        value = f(point)
    return _Sample(point, values_of(value), decisions.results)


def decides_by_tracked(f: Callable[[float], Tensor], point: float) -> bool:
    """Whether f compares or rounds a tracked value at a point."""
    return bool(_sample(f, point).decisions)


def check_jumps(f: Callable[[float], Tensor], points: np.ndarray) -> None:
    """Raise if, between two of some ordered `points`, f jumps where a decision on a tracked value changes."""
    chosen = points[np.unique(np.linspace(0, len(points) - 1, _SAMPLES).astype(int))].tolist()
    if not any(decides_by_tracked(f, chosen[i]) for i in (0, len(chosen) // 2, -1)):
        return
    samples = [_sample(f, point) for point in chosen]
    least = _LEAST_JUMP * np.max([np.abs(sample.value) for sample in samples], 0) + np.finfo(float).tiny
    for left, right in itertools.pairwise(samples):
        for _ in range(_HALVINGS):
            if left.decisions == right.decisions or not (np.abs(left.value - right.value) > least).any():
                break
            middle = _sample(f, (left.point + right.point) / 2)
            left, right = (middle, right) if middle.decisions == left.decisions else (left, middle)
        else:
            raise RuntimeError(
                f"the function jumps at {left.point:.6g}, a place that depends on a tracked value, and the derivative "
                "would leave that out. Integrate up to that place and on from it, or stop there with an event of "
                "solve_ivp; or detach() the value in the comparison, to hold the place fixed"
            )
