"""Losses for classes and probabilities. Every loss takes reduction="mean", "sum" or "none"."""

import math
from typing import Any

import numpy as np

from autodiff import Tensor, kernels, where
from autodiff.core.primitive import primitive
from autodiff.core.tensor import as_operand
from autodiff.kernels.general import FLOATS
from nn.functional.linear import checked_labels
from nn.functional.reduction import check_reduction, reduced, weighted_mean
from nn.functional.spatial import along_channels

__all__ = ["cross_entropy", "nll_loss"]


def class_operands(name: str, input: Any, target: Any, weight: Any, soft: bool = False) -> tuple[Tensor, Tensor, Any]:
    """Scores (N, C, *) or (C,); labels without the class axis, or if `soft` floats with it; and weights (C,)."""
    x, target = as_operand(input), as_operand(target)
    shape = x._data.shape
    if x._data.dtype.kind != "f":
        raise TypeError(f"{name}: expected float scores, got {x.dtype}")
    classes = shape[1:2] or shape
    wanted = shape if soft else shape[:1] + shape[2:] if len(shape) > 1 else ()
    if not shape or target._data.shape != wanted:
        kind = "probabilities (floats)" if soft else "labels"
        raise ValueError(f"{name}: scores of shape {shape} need {kind} of shape {wanted}, got {target.shape}")
    if weight is not None:
        weight = as_operand(weight).to(x.dtype)
        if weight.shape != classes:
            raise ValueError(f"{name}: expected a weight of shape {classes}, one per class, got {weight.shape}")
    return x, target, weight


def _surprise(log_p: Tensor, labels: Tensor, weight: Any, ignored: int, smoothing: float, reduction: str) -> Tensor:
    """The loss of log-probabilities (N, C, *) at checked labels (N, *)."""
    counted = labels != ignored
    labels = where(counted, labels, 0)
    gains = counted.to(log_p.dtype) if weight is None else where(counted, weight[labels], 0)
    losses = log_p.gather(1, labels.unsqueeze(1)).squeeze(1) * gains * (smoothing - 1)
    if smoothing:
        losses = losses - smoothing * (log_p if weight is None else log_p * along_channels(weight, log_p)).mean(1)
    losses = where(counted, losses, 0)
    return weighted_mean(losses, gains) if reduction == "mean" else reduced("nll_loss", losses, reduction)


def _cross_entropy_composite(
    logits: Tensor, labels: Tensor, weight: Any, *, ignore_index: int, smoothing: float, reduction: str
) -> tuple:
    labels = checked_labels(labels, count=logits.shape[1], name="cross_entropy", ignored=ignore_index)
    # An ignored position has no gradient, even if its logits are NaN.
    log_p = where((labels != ignore_index).unsqueeze(1), logits, 0).log_softmax(1)
    return (_surprise(log_p, labels, weight, ignore_index, smoothing, reduction),)


def _cross_entropy_gradients(
    g: Any, logits: Any, weight: Any, residuals: tuple, ignore_index: int, smoothing: float, reduction: str
) -> tuple:
    labels, *others = residuals
    options: Any = {"ignore_index": ignore_index, "smoothing": smoothing, "reduction": reduction}
    return kernels.cross_entropy_backward(g[0], logits, labels, weight, *others, **options), None, None


@primitive(composite=_cross_entropy_composite, first_order=_cross_entropy_gradients, outputs=1)
def _cross_entropy(logits: np.ndarray, labels: np.ndarray, weight: Any, **options: Any) -> tuple:
    labels = checked_labels.forward(
        labels, count=logits.shape[1], name="cross_entropy", ignored=options["ignore_index"]
    )
    loss, *residuals = kernels.cross_entropy(logits, labels, weight, **options)
    return loss, labels, *residuals


def _soft_cross_entropy(x: Tensor, target: Tensor, weight: Any, smoothing: float, reduction: str) -> Tensor:
    shares = target.to(x.dtype)
    if smoothing:
        shares = shares * (1 - smoothing) + smoothing / x.shape[1]
    if weight is not None:
        shares = shares * along_channels(weight, x)
    log_p = x.log_softmax(1)
    # A class that is masked with -inf and has no share adds nothing.
    log_p = where((log_p == -math.inf) & (shares == 0), 0, log_p)
    return reduced("cross_entropy", -(log_p * shares).sum(1), reduction)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """-log softmax(input) at the target: logits (N, C, *) or (C,), with labels (N, *) or probabilities (N, C, *).

    `weight` (C,) scales each class. The mean divides by the weights of the labels, and is 0 if all are ignored.
    """
    name, target = "cross_entropy", as_operand(target)
    soft = target._data.dtype.kind == "f"
    x, target, weight = class_operands(name, input, target, weight, soft)
    check_reduction(name, reduction)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{name}: label_smoothing must lie in [0, 1], got {label_smoothing}")
    unbatched = x._data.ndim == 1
    if unbatched:
        x, target = x[None], target[None]
    if soft:
        loss = _soft_cross_entropy(x, target, weight, label_smoothing, reduction)
    else:
        fused = x._data.dtype in FLOATS and (weight is None or not weight.requires_grad)
        run = _cross_entropy if fused else _cross_entropy_composite
        (loss,) = run(x, target, weight, ignore_index=ignore_index, smoothing=label_smoothing, reduction=reduction)
    return loss.squeeze() if unbatched else loss


def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`cross_entropy` with labels, for inputs that are log-probabilities already."""
    x, labels, weight = class_operands("nll_loss", input, target, weight)
    if x.ndim == 1:
        return nll_loss(x[None], labels[None], weight, ignore_index=ignore_index, reduction=reduction).squeeze()
    labels = checked_labels(labels, count=x.shape[1], name="nll_loss", ignored=ignore_index)
    return _surprise(x, labels, weight, ignore_index, 0.0, reduction)
