"""Newton's method, and the quasi-Newton methods that learn the curvature from gradients."""

import functools
from collections.abc import Callable
from typing import ClassVar

import numpy as np

import autodiff as ad
from autodiff.core import Tensor, wrap
from autodiff.kernels import tuning
from autodiff.transforms.jacobians import _over_basis

from .descent import DescentOptimizer
from .line_search import SEARCHES, Point, Sample, strong_wolfe
from .optimizer import Group, Params


def _secant(gradient: np.ndarray, state: dict) -> tuple[np.ndarray, np.ndarray]:
    """s and y: the last change of the parameters, and that of the gradient."""
    return float(state["t"]) * state["d"]._array, gradient - state["prev_flat_grad"]._array


def _curves_up(s: np.ndarray, y: np.ndarray) -> bool:
    """Whether sᵀy is above 0 by more than rounding. Only such a step keeps an estimate positive definite."""
    return bool(s @ y > np.finfo(y.dtype).eps * np.linalg.norm(s) * np.linalg.norm(y))


class LBFGS(DescentOptimizer):
    """BFGS from the last `history_size` steps alone, in memory proportional to the number of parameters.

    Unless the line search is "armijo" or "exact", `max_eval` defaults to 1.25 `max_iter`. See `DescentOptimizer`.
    """

    _remembered = (*DescentOptimizer._remembered, "old_stps", "old_dirs", "ro", "H_diag")

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        if max_eval is None and line_search_fn in (None, "strong_wolfe"):
            max_eval = max_iter * 5 // 4
        limits = max_iter, max_eval, tolerance_grad, tolerance_change
        super().__init__(params, lr, *limits, line_search_fn, history_size=history_size)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if not isinstance(size := group["history_size"], int | np.integer) or size < 1:
            raise ValueError(f"{self._name}: history_size must be a whole number of 1 or more, got {size!r}")

    def _learns_from(self, s: np.ndarray, y: np.ndarray) -> bool:
        return bool(s @ y > 1e-10)  # PyTorch's threshold

    def _direction(self, here: Sample, state: dict) -> np.ndarray:
        gradient = here.gradient
        if not state["n_iter"]:
            state.update(old_stps=[], old_dirs=[], ro=[], H_diag=1.0)
            return -gradient
        s, y = _secant(gradient, state)
        if self._learns_from(s, y):
            curvature = s @ y
            for key, item in {"old_stps": wrap(s), "old_dirs": wrap(y), "ro": float(1 / curvature)}.items():
                state[key] = [*state[key], item][-self.param_groups[0]["history_size"] :]
            state["H_diag"] = float(curvature / (y @ y))
        history = zip(state["old_stps"], state["old_dirs"], state["ro"], strict=True)
        pairs = [(s._array, y._array, float(rho)) for s, y, rho in history]
        # The two-loop recursion applies the updates to one vector, and never forms their matrix.
        direction, weights = -gradient, []
        for s, y, rho in reversed(pairs):
            weights.append(rho * (s @ direction))
            direction -= weights[-1] * y
        direction *= float(state["H_diag"])
        for s, y, rho in pairs:
            direction += (weights.pop() - rho * (y @ direction)) * s
        return direction


class ScaleFreeLBFGS(LBFGS):
    """L-BFGS that goes on learning from steps of any size, as tight tolerances need."""

    _learns_from = staticmethod(_curves_up)


class _QuasiNewton(DescentOptimizer):
    """Keeps "inverse_hessian", an (n, n) estimate H that each `_correction` makes obey the secant condition Hy = s."""

    def _correction(self, s: np.ndarray, y: np.ndarray, hy: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _direction(self, here: Sample, state: dict) -> np.ndarray:
        gradient = here.gradient
        if state["n_iter"]:
            s, y = (change.astype(np.float64) for change in _secant(gradient, state))
            if _curves_up(s, y):
                known = state.get("inverse_hessian")
                inverse = np.eye(len(s)) * (s @ y / (y @ y)) if known is None else known._array
                state["inverse_hessian"] = wrap(inverse + self._correction(s, y, inverse @ y))
        return -(state["inverse_hessian"]._array @ gradient) if "inverse_hessian" in state else -gradient


class BFGS(_QuasiNewton):
    """H ← (I − ρsyᵀ)H(I − ρysᵀ) + ρssᵀ with ρ = 1/sᵀy, in n² memory. See `DescentOptimizer` for the options."""

    def _correction(self, s: np.ndarray, y: np.ndarray, hy: np.ndarray) -> np.ndarray:
        rho = 1 / (s @ y)
        half = np.outer(rho * s, (1 + rho * (y @ hy)) / 2 * s - hy)
        return half + half.T


class DFP(_QuasiNewton):
    """H ← H + ssᵀ/sᵀy − HyyᵀH/yᵀHy, in n² memory; slow with "armijo". See `DescentOptimizer` for the options."""

    # DFP is slow to recover from a poor estimate, so it needs a closer search than BFGS does.
    _searches: ClassVar = SEARCHES | {"strong_wolfe": functools.partial(strong_wolfe, curvature=0.1)}

    def _correction(self, s: np.ndarray, y: np.ndarray, hy: np.ndarray) -> np.ndarray:
        return np.outer(s, s) / (s @ y) - np.outer(hy, hy) / (y @ hy)


class Newton(DescentOptimizer):
    """θ ← θ − H⁻¹g with the exact Hessian, whose eigenvalues count by magnitude, so that each step goes downhill.

    It differentiates the loss itself: the closure returns it without calling `backward`, or after
    `backward(retain_graph=True)`. An iteration takes n² memory and n³ time. See `DescentOptimizer` for the options.
    """

    def _first_step(self, gradient: np.ndarray) -> float:
        return 1.0

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if any(parameter.is_complex() for parameter in group["params"]):
            raise TypeError(f"{self._name} takes real parameters only: split complex ones into their two parts")

    def _gradients(self, loss: Tensor | float) -> list[Tensor | None]:
        if not (isinstance(loss, Tensor) and loss.requires_grad):
            raise RuntimeError(f"{self._name}: the closure must return a loss that requires grad, got {loss!r}")
        try:
            return self._derivatives(loss, None)
        except RuntimeError as error:
            error.add_note(f"{self._name} differentiates the loss itself: its closure need not call backward().")
            raise

    def _search(self, evaluate: Callable, start: Point, direction: np.ndarray, step: float, tries: int) -> Point:
        # Moving the parameters makes the graphs of the search stale, and the Hessian needs one.
        return super()._search(evaluate, start, direction, step, tries)._replace(sample=evaluate())

    def _derivatives(self, output: Tensor, weights: Tensor | None, create_graph: bool = False) -> list[Tensor | None]:
        free = [parameter for parameter in self._parameters if parameter.requires_grad]
        found = iter(ad.autograd.grad(output, free, weights, True, create_graph, materialize_grads=True))
        return [next(found) if parameter.requires_grad else None for parameter in self._parameters]

    def _hessian(self, loss: Tensor) -> np.ndarray:
        def joined(gradients: list[Tensor | None]) -> Tensor:
            pairs = zip(gradients, self._parameters, strict=True)
            return ad.cat([(ad.zeros_like(p) if gradient is None else gradient).reshape(-1) for gradient, p in pairs])

        with ad.enable_grad():
            gradient = joined(self._derivatives(loss, None, create_graph=True))
        if not gradient.requires_grad:
            return np.zeros(gradient.shape * 2)
        (rows,) = _over_basis(lambda unit: [joined(self._derivatives(gradient, unit))], gradient, tuning.HESSIAN_ROWS)
        return rows.numpy().astype(np.float64)

    def _direction(self, here: Sample, state: dict) -> np.ndarray:
        hessian = self._hessian(here.loss)
        if not np.isfinite(hessian).all():
            raise FloatingPointError(f"{self._name}: the Hessian is not finite at a loss of {here.value}")
        curvatures, axes = np.linalg.eigh(hessian)
        sizes = np.abs(curvatures)
        # Along an axis without curvature, Newton's step is infinite: take a gradient step there.
        sizes[sizes <= np.finfo(here.gradient.dtype).eps * sizes.max()] = sizes.max() or 1
        return -axes @ (here.gradient @ axes / sizes)
