"""Whether a derivative that looks wrong is wrong, and why."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from autodiff.autograd.finite_differences.flattening import FlatFunction, random_vector
from autodiff.autograd.finite_differences.slopes import EPSILON, Slopes, measure_slopes

# The methods that find a derivative, as messages name them.
BACKWARD, RECORDED, FORWARD = "backward", "backward with create_graph=True", "forward mode"
# PyTorch's default, which excuses the error of a step that the caller chose.
_ATOL_OF_A_GIVEN_STEP = 1e-5
# What the outputs' gradient is multiplied by. Powers of two change no rounding, so a linear rule follows exactly.
_FACTORS = (0, -1, 2, 2**40, 2**-20)


class GradcheckError(AssertionError, RuntimeError):
    """A derivative differs from finite differences."""


def _apart(a: float, b: float) -> tuple[str, str]:
    """Two numbers, with enough digits to tell them apart."""
    digits = next((n for n in range(6, 17) if f"{a:.{n - 2}g}" != f"{b:.{n - 2}g}"), 17)
    return f"{a + 0:.{digits}g}", f"{b + 0:.{digits}g}"


@dataclasses.dataclass
class Judge:
    """The tests of one function's derivative. An `eps` or `atol` of None is found from the function itself."""

    function: FlatFunction
    eps: float | None
    atol: float | None
    rtol: float

    def fail(self, message: str) -> NoReturn:
        """Raise, naming the order."""
        raise GradcheckError(f"gradcheck, order {self.function.order}: {message}")

    def require_repeatable(self) -> None:
        """Randomness would pass for rounding, and excuse any derivative."""
        f = self.function
        change = f.change(np.zeros(f.inputs.size))
        sizes = np.maximum(abs(f.value), f.outputs.typical(f.value))
        for row in np.flatnonzero(abs(change) > 1e-9 * sizes).tolist():
            first, second = _apart(f.value[row], f.value[row] + change[row])
            self.fail(
                f"{f.outputs.describe(row)} is {first}, and then {second}. "
                "The function gives different values for the same input: draw random numbers with autodiff."
            )

    def require_visible(self, seed: np.ndarray, gradient: np.ndarray, direction: np.ndarray) -> None:
        """A check in which rounding hides every change of the outputs would pass any rule."""
        f = self.function
        if self.atol is None and gradient.any() and not any(f.change(far * direction).any() for far in (0.01, 4, -4)):
            hidden = abs(gradient @ direction) < abs(seed) @ f.rounding
            if hidden and (abs(gradient) > _rounding(f.backward, seed)).any():
                self.fail(
                    f"no change of the inputs shows in the outputs, which reach {abs(f.value).max():.3g}, though the "
                    "gradient is not 0. Their rounding leaves nothing to check: subtract the constant part."
                )

    def require_proportional(self, seed: np.ndarray) -> np.ndarray:
        """Backward must follow a multiple of the outputs' gradient `seed`. Returns what it gives for `seed`."""
        gradient, *multiples = self.function.backward(factor * seed for factor in (1, *_FACTORS))
        for factor, found in zip(_FACTORS, multiples, strict=True):
            expected = factor * gradient
            # Generous, for rules that iterate to a tolerance: these factors make any real fault enormous.
            allowed = max(self.rtol, 0.01) * abs(expected) + (self.atol or 0) * max(abs(factor), 1)
            # In large units, a right rule may overflow on its way to a finite result.
            overflows = ~np.isfinite(expected) | (np.isinf(found) & (factor > 2))
            if (suspect := ~overflows & (abs(found - expected) > allowed + 1e-290)).any():
                suspect &= abs(found - expected) > abs(factor) * _rounding(self.function.backward, seed, 1e-6)
            for column in np.flatnonzero(suspect).tolist():
                given, wanted = _apart(found[column], expected[column])
                self._not_linear(
                    column,
                    f"backward gives {gradient[column]:.6g} for a random output gradient g, so it should give {wanted} "
                    f"for {factor:.7g} * g, but it gives {given}",
                    "ignores g" if found[column] == gradient[column] and factor == 0 else "is not linear in g",
                )
        return gradient

    def require_additive(self, seed: np.ndarray, other: np.ndarray) -> None:
        """What backward gives for a sum of two gradients of the outputs must be the sum of what it gives for each."""
        seeds = seed, other, seed + other
        first, second, both = self.function.backward(seeds)
        excess = abs(first + second - both) - max(self.rtol, 1e-6) * (abs(first) + abs(second)) - (self.atol or 0)
        if (excess > 0).any():
            rounding = sum(_rounding(self.function.backward, seed) for seed in seeds)
            for column in np.flatnonzero(excess > rounding).tolist():
                given, wanted = _apart(both[column], first[column] + second[column])
                self._not_linear(
                    column,
                    f"backward gives {first[column]:.6g} and {second[column]:.6g} for two random output gradients, "
                    f"so it should give {wanted} for their sum, but it gives {given}",
                )

    def _not_linear(self, column: int, evidence: str, fault: str = "is not linear in g") -> NoReturn:
        self.fail(
            f"for {self.function.inputs.describe(column)}, {evidence}. "
            f"A rule {fault}: it must multiply g by a derivative that does not depend on g."
        )

    def slopes(self, column: int, rows: Any, claimed: np.ndarray, tolerance: Any) -> Slopes:
        """The derivatives of the outputs `rows` by one input element."""
        f, unit = self.function, self.function.inputs.unit(column)
        rounding, scale = f.rounding[rows], f.scales[column]
        return measure_slopes(
            lambda t: f.change(t * unit)[rows], rounding, claimed, tolerance, scale, not f.point[column]
        )

    def require_right(self, method: str, column: int, rows: np.ndarray, claimed: np.ndarray, floor: Any = 0) -> None:
        """Raise if `method` is wrong to claim these elements of the Jacobian. An error under `floor` is negligible."""
        f = self.function
        slopes = self.slopes(column, rows, claimed, self.rtol * abs(claimed) + floor)
        numerical = slopes.value if self.eps is None else f.difference(f.inputs.unit(column), self.eps)[rows]
        excess = np.nan_to_num(abs(claimed - numerical) - self.rtol * abs(numerical), nan=np.inf)
        if self.atol is not None:
            wrong = excess > self.atol
        elif self.eps is not None:
            wrong = excess > np.where(slopes.refutes, 0, _ATOL_OF_A_GIVEN_STEP)
        else:
            wrong = slopes.refutes
            # The slope's error and the claim's own rounding add up.
            excess -= np.where(np.isfinite(slopes.error) & ~slopes.jumps, slopes.error, 0)
        for i in np.flatnonzero(wrong).tolist():
            if self.atol is None and excess[i] <= self._rounding_of(method, rows[i], column, numerical[i] == 0):
                continue
            if slopes.jumps[i] and self.eps is None:
                found = f"{claimed[i] + 0:.6g}, but finite differences grow without bound"
            else:
                found = "{}, but finite differences give {}".format(*_apart(claimed[i], numerical[i]))
            self.fail(
                f"for {f.outputs.describe(rows[i])} and {f.inputs.describe(column)}, {method} gives {found}. "
                + self._cause(claimed[i], slopes, i)
            )

    def _rounding_of(self, method: str, row: int, column: int, constant: bool) -> float:
        """How far rounding may move an element of the Jacobian, as `method` finds it."""
        f = self.function
        if method == FORWARD:
            own = _rounding(lambda directions: np.array([*map(f.forward, directions)]), f.inputs.unit(column))[row]
        else:
            own = _rounding(lambda seeds: f.backward(seeds, method == RECORDED), f.outputs.unit(row))[column]
        if not constant:
            return own
        # A constant has no size of its own, so its derivative is small only beside the other outputs'.
        (others,) = f.backward([random_vector(np.random.default_rng(0), f.outputs.size)])
        return own + 100 * EPSILON * abs(others[column])

    def _cause(self, claimed: float, slopes: Slopes, i: int) -> str:
        value, error, left, right = slopes.value[i], slopes.error[i], slopes.left[i], slopes.right[i]
        if np.isnan(value):
            return (
                "The function is not finite, or not defined, at that point or just beside it: check at another point."
            )
        if slopes.jumps[i]:
            return "The function jumps there, or is infinitely steep: check at another point."
        if not np.isfinite(claimed):
            return "The function is finite there, so a rule has overflowed or has met 0 / 0 or 0 * inf."
        if not slopes.refutes[i]:
            if self.eps is None or abs(claimed - value) > (self.atol or 0) + self.rtol * abs(value) + error:
                return f"Finite differences are only good to {error:.1g} here: raise atol, or leave it out."
            return f"The step is at fault: one of {slopes.step[i]:.1g} gives {value:.6g} ± {error:.1g}. Leave eps out."
        if slopes.kinked[i]:
            slope = "the slope is {} on the left and {} on the right".format(*_apart(left, right))
            if min(left, right) - 4 * error <= claimed <= max(left, right) + 4 * error:
                return f"A kink explains this: {slope}. Check at another point."
            return f"There is a kink, where {slope}, but that does not explain this: the derivative is wrong."
        return "No kink explains this: the derivative is wrong."


def _rounding(linear: Callable[[Any], np.ndarray], vector: np.ndarray, spread: float = 1) -> np.ndarray:
    """The rounding error of a linear map at `vector`, which shows in how it follows factors from 1 to 1 + `spread`."""
    factors = np.random.default_rng(0).uniform(1, 1 + spread, (16, 1))
    return 8 * np.ptp(linear(factor * vector for factor in factors) / factors, axis=0)
