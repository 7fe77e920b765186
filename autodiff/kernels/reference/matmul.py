"""Matrix products and dense layers."""

import math

import numpy as np

matmul = np.matmul


def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    """x @ weight.T + bias, for (..., k), (n, k) and (n,) or None."""
    return x @ weight.T + (0 if bias is None else bias)


def linear_backward(g: np.ndarray, x: np.ndarray, weight: np.ndarray, *, needs: tuple[bool, bool, bool]) -> tuple:
    """The gradients of `linear` for x, weight and bias; None where `needs` is false."""
    g_rows, x_rows = (array.reshape(math.prod(array.shape[:-1]), array.shape[-1]) for array in (g, x))
    gradients = g @ weight, g_rows.T @ x_rows, g_rows.sum(0)
    return tuple(gradient if need else None for gradient, need in zip(gradients, needs, strict=True))
