"""The loop that the second-order optimizers share: take all parameters as one vector, pick a direction, go along it."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from autodiff.core import Tensor, wrap, writable
from autodiff.extending import refuse_overrides
from autodiff.grad_mode import enable_grad
from autodiff.trees import leaves

from .line_search import SEARCHES, Line, Point, Sample
from .optimizer import Group, Optimizer, Params, copied, is_number

_EVALUATIONS_PER_ITERATION = 50
# A line search narrows its interval to at least this, in units of the parameters.
_RESOLUTION = 1e-9
# The parts of PyTorch's LBFGS, whose work is done on arrays here.
_PYTORCH_STEPS = "_gather_flat_grad", "_add_grad", "_clone_param", "_set_param", "_directional_evaluate"


def _width(parameter: Tensor) -> int:
    """How many real numbers a parameter holds."""
    return parameter.numel() * (2 if parameter.is_complex() else 1)


def _largest(vector: np.ndarray) -> float:
    return float(np.abs(vector).max(initial=0))


class DescentOptimizer(Optimizer):
    """An optimizer that is given by `_direction`. It takes one group, and keeps its state with the first parameter.

    A `step` runs up to `max_iter` iterations, or about `max_eval` calls of the closure (default: 50 per iteration).
    It ends early once no element of the gradient exceeds `tolerance_grad`, or the loss or the parameters change by
    less than `tolerance_change`. `line_search_fn` is "armijo", "strong_wolfe", "exact", or None for steps of `lr`.
    """

    _searches: ClassVar = SEARCHES
    # The entries of the state that an iteration needs of the one before.
    _remembered: ClassVar[tuple[str, ...]] = ("d", "t", "prev_flat_grad")

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        line_search_fn: str | None = "strong_wolfe",
        **options: Any,
    ) -> None:
        max_eval = max_iter * _EVALUATIONS_PER_ITERATION if max_eval is None else max_eval
        limits = {"max_iter": max_iter, "max_eval": max_eval}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        super().__init__(params, {"lr": lr, **limits, **tolerances, **options, "line_search_fn": line_search_fn})

    def _direction(self, here: Sample, state: dict) -> np.ndarray:
        """Where to go from here. `state` holds the last direction "d", its step "t" and "prev_flat_grad", if any."""
        raise NotImplementedError

    def _first_step(self, gradient: np.ndarray) -> float:
        """What multiplies `lr` in the first iteration, when nothing is known of the curvature."""
        return min(1.0, 1 / float(np.abs(gradient).sum()))

    def _gradients(self, loss: Tensor | float) -> list[Tensor | None]:
        """Each parameter's gradient, after the closure has returned `loss`."""
        gradients = [parameter.grad for parameter in self._parameters]
        if all(gradient is None for gradient in gradients):
            raise RuntimeError(f"{self._name}: no parameter has a gradient; the closure must call loss.backward()")
        return gradients

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Run some iterations, and return the loss before them. `closure` computes the loss and its gradients."""
        if closure is None:
            raise TypeError(f"{self._name}.step needs a closure that computes the loss and returns it")
        refuse_overrides(self, "step", *_PYTORCH_STEPS)
        self._check_group(self.param_groups[0])
        state = self.state[self._parameters[0]]
        state.setdefault("func_evals", 0)
        state.setdefault("n_iter", 0)

        def evaluate() -> Sample:
            loss = enable_grad()(closure)()
            if not is_number(loss):
                raise TypeError(f"{self._name}: the closure must return the loss, one number; got {loss!r}")
            state["func_evals"] += 1
            value = float(loss.item() if isinstance(loss, Tensor) else loss)
            return Sample(value, self._flat(self._gradients(loss)), loss)

        first = evaluate()
        with np.errstate(all="ignore"):
            self._iterate(evaluate, first, state)
        return first.loss

    def _iterate(self, evaluate: Callable, here: Sample, state: dict) -> None:
        group = self.param_groups[0]
        tolerance, last_evaluation = group["tolerance_change"], state["func_evals"] - 1 + group["max_eval"]
        for remaining in reversed(range(int(group["max_iter"]))):
            value, gradient, _ = here
            steepest = _largest(gradient)
            if not (math.isfinite(value) and math.isfinite(steepest)):
                raise FloatingPointError(f"{self._name}: the loss is {value}, and its gradient reaches {steepest}")
            if steepest <= group["tolerance_grad"]:
                return
            direction = self._direction(here, state)
            for parameter, piece in self._pieces(direction):
                if not parameter.requires_grad:
                    piece[...] = 0
            step = float(group["lr"]) * (1 if state["n_iter"] else self._first_step(gradient))
            state["n_iter"] += 1
            state.update(d=wrap(direction), t=step, prev_flat_grad=wrap(gradient), prev_loss=value)
            start = Point(0.0, 0.0, float(gradient @ direction), here)
            if not start.slope < -tolerance:
                return
            if group["line_search_fn"] is None:
                self._move_to(self._flat(self._parameters) + step * direction)
                # The next call of `step` evaluates here anyway, perhaps on another batch.
                if not remaining:
                    return
                here = evaluate()
            else:
                tries = max(0, int(last_evaluation - state["func_evals"]))
                state["t"], _, _, here = self._search(evaluate, start, direction, step, tries)
            stalled = state["t"] * _largest(direction) <= tolerance or abs(here.value - value) < tolerance
            if stalled or state["func_evals"] >= last_evaluation:
                return

    def _search(self, evaluate: Callable, start: Point, direction: np.ndarray, step: float, tries: int) -> Point:
        """Move to the point that the line search picks. If the closure raises, move back to the start."""
        group, origin = self.param_groups[0], self._flat(self._parameters)

        def evaluate_at(step: float) -> Sample:
            self._move_to(origin + step * direction)
            return evaluate()

        finest = max(min(_RESOLUTION, group["tolerance_change"]), sys.float_info.epsilon * _largest(origin))
        line, point = Line(evaluate_at, start, direction, finest / _largest(direction)), start
        try:
            point = self._searches[group["line_search_fn"]](line, step, tries)
        finally:
            self._move_to(origin + point.step * direction if point.step else origin)
        return point

    @property
    def _parameters(self) -> list[Tensor]:
        return self.param_groups[0]["params"]

    def _flat(self, tensors: Iterable[Tensor | None]) -> np.ndarray:
        """A tensor like each parameter (None for zeros) as one new real vector, of at least single precision."""
        pieces = [np.empty(0, np.float32)]
        for parameter, tensor in zip(self._parameters, tensors, strict=True):
            values = np.zeros(parameter.shape, parameter.dtype) if tensor is None else tensor._values(self._name)
            pieces.append(np.asarray(values).ravel().view(values.real.dtype))
        return np.concatenate(pieces)

    def _pieces(self, vector: np.ndarray) -> Iterable[tuple[Tensor, np.ndarray]]:
        """Each parameter, with its part of a flat vector."""
        start = 0
        for parameter in self._parameters:
            stop = start + _width(parameter)
            yield parameter, vector[start:stop]
            start = stop

    def _move_to(self, vector: np.ndarray) -> None:
        for parameter, piece in self._pieces(vector):
            if parameter.requires_grad:
                values = piece[::2] + 1j * piece[1::2] if parameter.is_complex() else piece
                writable(parameter, "an optimizer step")[...] = values.reshape(parameter.shape)

    def add_param_group(self, param_group: Group) -> None:
        """Add the one group."""
        if self.param_groups:
            raise ValueError(f"{self._name} moves all parameters as one vector, so it takes only one parameter group")
        super().add_param_group(param_group)

    def _check_group(self, group: Group) -> None:
        self._check_range(group, "lr", "max_iter", "max_eval", "tolerance_grad", "tolerance_change")
        if (search := group["line_search_fn"]) not in (None, *SEARCHES):
            raise ValueError(f"{self._name}: line_search_fn must be None or one of {list(SEARCHES)}, got {search!r}")
        if not group["params"]:
            raise ValueError(f"{self._name} got an empty parameter list")

    def _positions(self, group: Group, saved: Group) -> list[int]:
        if super()._positions(group, saved) != saved["params"]:
            raise ValueError(f"{self._name}: the state is of one vector, in the order {saved['param_names']}; keep it")
        return saved["params"]

    def _loaded_state(self, parameter: Tensor, saved: Any, position: int, group: Group) -> Any:
        needed = self._remembered if isinstance(saved, Mapping) and saved.get("n_iter") else ()
        if not isinstance(saved, Mapping) or not saved.keys() >= {"n_iter", *needed}:
            raise ValueError(f"{self._name}: the state must hold {['n_iter', *needed]}; is it another optimizer's?")
        loaded, size = copied(dict(saved)), sum(map(_width, self._parameters))
        for key, entry in loaded.items():
            for leaf in leaves(entry):
                if isinstance(leaf, Tensor) and set(leaf.shape) - {size}:
                    raise ValueError(f"{self._name}: {key} has shape {leaf.shape}, for parameters of {size} numbers")
        return loaded
