"""Softmax and its cross-entropy."""

import numpy as np

from autodiff import dtypes
from autodiff.kernels.arrays import Array

_INITIAL = {dtype: (np.finfo(dtype).min, np.finfo(dtype).tiny) for dtype in dtypes.KERNEL_FLOATS}


def _normalizers(x: Array, axis: int) -> tuple[Array, Array]:
    """The largest value, and log Σ exp(x - largest). Both are 0 where every value is -inf."""
    top = x.max(axis, keepdims=True, initial=-np.inf)
    top = np.where(top == -np.inf, 0, top)
    sums = np.exp(x - top).sum(axis, keepdims=True)
    return top, np.log(np.where(sums == 0, 1, sums))


def softmax(x: Array, *, axis: int, log: bool) -> Array:
    """Softmax along `axis`, or its logarithm. Where every value is -inf, every weight is 0."""
    # Where every value is -inf, the initial values keep the largest finite and the sum above 0. Elsewhere they vanish.
    lowest, tiny = _INITIAL[x.dtype]
    shifted = x - np.maximum.reduce(x, axis, keepdims=True, initial=lowest)
    terms = np.exp(shifted)
    total = np.add.reduce(terms, axis, keepdims=True, initial=tiny)
    return shifted - np.log(total) if log else terms / total


def softmax_backward(g: Array, y: Array, *, axis: int, log: bool) -> Array:
    """The gradient of `softmax`, whose result was `y`."""
    total = np.add.reduce(g if log else g * y, axis, keepdims=True)
    return g - np.exp(y) * total if log else y * (g - total)


def _targets(logits: Array, labels: Array, weight: Array | None, ignore_index: int, smoothing: float) -> Array:
    """The weight of each class's log-probability in the loss, as (N, C, *)."""
    classes = logits.shape[1]
    shares = (labels[..., None] == np.arange(classes)) * (1 - smoothing) + smoothing / max(classes, 1)
    shares = shares * (labels != ignore_index)[..., None] * (1 if weight is None else weight)
    return np.moveaxis(shares, -1, 1).astype(logits.dtype)


def cross_entropy(
    logits: Array, labels: Array, weight: Array | None, *, ignore_index: int, smoothing: float, reduction: str
) -> tuple:
    """(loss, *residuals) for logits (N, C, *), labels (N, *) and weight (C,). A mean of no weight is 0."""
    top, logarithm = _normalizers(logits, 1)
    targets = _targets(logits, labels, weight, ignore_index, smoothing)
    losses = (targets * np.where(targets == 0, 0, top - logits + logarithm)).sum(1)
    divisor = _targets(logits, labels, weight, ignore_index, 0).sum() if reduction == "mean" else 1
    scale = np.array(1 / divisor if divisor else 0, logits.dtype)
    return losses if reduction == "none" else losses.sum() * scale, top[:, 0], logarithm[:, 0], scale


def cross_entropy_backward(
    g: Array,
    logits: Array,
    labels: Array,
    weight: Array | None,
    *residuals: Array,
    ignore_index: int,
    smoothing: float,
    reduction: str,
) -> Array:
    """The gradient of `cross_entropy`'s loss for the logits. `g` has the shape of the loss."""
    top, logarithm, scale = residuals
    targets = _targets(logits, labels, weight, ignore_index, smoothing)
    gains = targets.sum(1, keepdims=True)
    probabilities = np.where(gains == 0, 0, np.exp(logits - top[:, None] - logarithm[:, None]))
    return (probabilities * gains - targets) * (g[:, None] if reduction == "none" else g) * scale
