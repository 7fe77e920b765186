"""Checking gradients against central differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import autograd, dtypes
from autodiff.core.modes import double_precision, using
from autodiff.core.storage import undoing_writes
from autodiff.core.tensor import Tensor, as_operand, wrap
from autodiff.transforms.trees import leaves

__all__ = ["GradcheckError", "gradcheck"]


class GradcheckError(AssertionError):
    """A gradient differs from finite differences."""


def _outputs(f: Callable, args: Sequence[Any]) -> list[Tensor]:
    return [y for y in leaves(f(*args)) if isinstance(y, Tensor) and dtypes.is_inexact(y.dtype)]


def _flat(tensors: Sequence[Tensor]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(x.numpy().ravel() for x in tensors)])


def gradcheck(
    f: Callable, inputs: Any, order: int = 1, *, eps: float = 1e-6, atol: float = 1e-7, rtol: float = 1e-5
) -> bool:
    """Compare the whole Jacobian of `f(*inputs)`, and its derivatives up to `order`, with central differences.

    Every op inside runs in float64, and whatever `f` writes in place, random state included, is restored after each
    evaluation. Returns True, or raises `GradcheckError` with the input, the position and both values.
    """
    inputs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    points = {
        i: np.array(as_operand(x).numpy(), np.float64)
        for i, x in enumerate(inputs)
        if isinstance(x, Tensor | np.ndarray | float) and as_operand(x).dtype.kind == "f"
    }
    if not points:
        raise ValueError("gradcheck: no input is a float")

    def arguments(tracked: bool) -> list[Any]:
        return [wrap(points[i].copy()).requires_grad_(tracked) if i in points else x for i, x in enumerate(inputs)]

    def evaluate() -> np.ndarray:
        with undoing_writes():
            return _flat(_outputs(f, arguments(order_of(f) > 1)))

    with double_precision(), using(grad=True):
        with undoing_writes():
            args = arguments(True)
            outputs, variables = _outputs(f, args), [args[i] for i in points]
            rows = [_gradients(y.reshape(-1)[k], variables, False) for y in outputs for k in range(y.numel())]
        for column, (i, point) in enumerate(points.items()):
            for position in np.ndindex(point.shape):
                centre = point[position]
                point[position] = centre + eps
                above = evaluate()
                point[position] = centre - eps
                numerical = (above - evaluate()) / (2 * eps)
                point[position] = centre
                analytic = np.array([row[column].numpy()[position] for row in rows])
                for k in np.flatnonzero(~np.isclose(analytic, numerical, rtol, atol)):
                    raise GradcheckError(
                        f"order {order_of(f)}: output element {k}, input {i} at {position}: "
                        f"backward gives {analytic[k]:.8g}, finite differences give {numerical[k]:.8g}"
                    )
    if order == 1:
        return True
    rng = np.random.default_rng(0)
    weights = [wrap(np.asarray(rng.standard_normal(y.shape))) for y in outputs]

    def derivative(*args: Any) -> list[Tensor]:
        outputs = _outputs(f, args[: len(inputs)])
        total = sum((y * w).sum() for y, w in zip(outputs, args[len(inputs) :], strict=True))
        return _gradients(as_operand(total), [args[i] for i in points], True)

    derivative.order = order_of(f) + 1  # type: ignore[attr-defined]
    return gradcheck(derivative, [*inputs, *weights], order - 1, eps=eps, atol=atol, rtol=rtol)


def order_of(f: Callable) -> int:
    return getattr(f, "order", 1)


def _gradients(y: Tensor, xs: Sequence[Tensor], create_graph: bool) -> list[Tensor]:
    if not y.requires_grad:
        return [wrap(np.zeros(x.shape)) for x in xs]
    return list(autograd.grad(y, xs, retain_graph=True, create_graph=create_graph, materialize_grads=True))
