"""Matrix products, plain and masked, and dense layers."""

import math
from typing import Any

import numpy as np

from autodiff.kernels.reference.normalization import epilogue

matmul = unrounded_matmul = np.matmul


def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    """x @ weight.T + bias, for (..., k), (n, k) and (n,) or None."""
    return x @ weight.T + (0 if bias is None else bias)


def in_panels(weight: np.ndarray, *, precision: np.dtype) -> np.ndarray | None:
    """A copy of (n, *depth) as (panels, width, *depth), laid out as a back end's products read it, or else None.

    That back end's `linear`, and its `conv` without groups, take the copy in the weight's place if their input has the
    dtype `precision`. The copy may have a dtype of its own, and hold two numbers of depth[0] in each element.
    """
    return None


def fused_linear(x: np.ndarray, weight: np.ndarray, bias: Any, *after: Any, **options: Any) -> np.ndarray:
    """`linear`, and then `epilogue` with the operands `after`. Only a matrix takes a normalisation."""
    return epilogue(linear(x, weight, bias), *after, **options)


def linear_backward(g: np.ndarray, x: np.ndarray, weight: np.ndarray, *, needs: tuple[bool, bool, bool]) -> tuple:
    """The gradients of `linear` for x, weight and bias; None where `needs` is false."""
    g_rows, x_rows = (array.reshape(math.prod(array.shape[:-1]), array.shape[-1]) for array in (g, x))
    gradients = g @ weight, g_rows.T @ x_rows, g_rows.sum(0)
    return tuple(gradient if need else None for gradient, need in zip(gradients, needs, strict=True))


def masked_matmul(a: np.ndarray, b: np.ndarray, mask: np.ndarray, *, hides_results: bool) -> np.ndarray:
    """a @ b, with 0 for the results or else without the elements of a at which `mask` is -inf.

    A visible infinity gives NaN.
    """
    visible, zero = mask != -np.inf, a.dtype.type(0)
    if hides_results:
        return np.where(visible, np.matmul(a, b), zero)
    is_finite, visible = np.isfinite(b), np.broadcast_to(visible, (*mask.shape[:-1], a.shape[-1]))
    reached = np.matmul(visible.astype(a.dtype), np.logical_not(is_finite).astype(a.dtype)) > 0
    return np.where(reached, a.dtype.type(np.nan), np.matmul(np.where(visible, a, zero), np.where(is_finite, b, zero)))
