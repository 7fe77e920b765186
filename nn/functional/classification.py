"""Losses for classes and probabilities. Every loss takes reduction="mean", "sum" or "none"."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor, dtypes, where
from autodiff.core import array_op, as_operand, mode, wrap
from autodiff.errors import DtypeError, InputError
from autodiff.kernels import REGISTRY
from autodiff.ops.casting import is_castable, listed
from autodiff.ops.declare import accumulating, require
from autodiff.ops.neural import losses as ops
from autodiff.ops.neural.channels import along_channels

from ..objective.terms import marked, needs_marks, note_ignored
from .linear import linear
from .reduction import check_reduction, chosen_reduction, fitting, mean_over, paired, reduced

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "dice_loss", "kl_div",
    "linear_cross_entropy", "nll_loss", "sigmoid_focal_loss", "softmax_focal_loss",
]  # fmt: skip
_FUSED = REGISTRY["cross_entropy"].dtypes


def class_operands(name: str, input: Tensor, target: Tensor, weight: Tensor | None, soft: bool = False) -> tuple:
    """Scores (N, C, *) or (C,); labels without the class axis, or if `soft` floats with it; and weights (C,)."""
    x, target = as_operand(input), as_operand(target)
    shape = x._array.shape
    if x._array.dtype not in dtypes.FLOATING:
        raise DtypeError(f"{name}: expected float scores, got {x.dtype}")
    classes = shape[1:2] or shape
    wanted = shape if soft else shape[:1] + shape[2:] if len(shape) > 1 else ()
    if not shape or target._array.shape != wanted:
        kind = "probabilities (floats)" if soft else "labels"
        raise InputError(f"{name}: scores of shape {shape} need {kind} of shape {wanted}, got {target.shape}")
    if weight is not None:
        weight = as_operand(weight).to(dtypes.FALLBACK[x.dtype])
        if weight.shape != classes:
            raise InputError(f"{name}: expected a weight of shape {classes}, one per class, got {weight.shape}")
    return x, target, weight


@array_op("count")
def _count_labels(labels: np.ndarray, *, ignored: int) -> np.ndarray:
    return np.array(np.count_nonzero(labels != ignored))


def _marked_by_labels(loss: Tensor, x: Tensor, labels: Tensor, weight: Any, ignored: int, reduction: str) -> Tensor:
    """A loss of scores `x`, marked with the number of its labels that count, or for a mean with their weight."""
    note_ignored(int(ignored), labels._array.size)
    if weight is not None and reduction == "mean":
        counted = labels != ignored
        count = where(counted, weight.detach().double()[where(counted, labels, 0).long()], 0).sum()
    elif labels.is_cuda:
        count = (labels != ignored).sum()
    else:  # NumPy takes a tenth of the time of the ops, which a small model's step would feel
        count = wrap(_count_labels(labels._array, ignored=ignored))
    return marked("cross_entropy", loss, reduction, count, x)


@accumulating(like="x")
def _soft_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, smoothing: float, reduction: str) -> Tensor:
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
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """-log softmax(input) at the target: logits (N, C, *) or (C,), with labels (N, *) or probabilities (N, C, *).

    `weight` (C,) scales each class. The mean divides by the weights of the labels, and is 0 if all are ignored.
    """
    reduction = chosen_reduction(size_average, reduce, reduction)
    name, target = "cross_entropy", as_operand(target)
    soft = target._array.dtype in dtypes.FLOATING
    x, target, weight = class_operands(name, input, target, weight, soft)
    # Autocast has this function in float32, but its kernel can widen the logits as it reads them.
    dtype = dtypes.float32 if mode.autocast is not None and is_castable(x) else x._array.dtype
    check_reduction(name, reduction)
    if not 0 <= label_smoothing <= 1:
        raise InputError(f"{name}: label_smoothing must lie in [0, 1], got {label_smoothing}")
    unbatched = x._array.ndim == 1
    if unbatched:
        x, target = x[None], target[None]
    if soft:
        loss = _soft_cross_entropy(x.to(dtype), target, weight, label_smoothing, reduction)
    else:
        fused = x._array.dtype in _FUSED and (weight is None or not weight.requires_grad)
        run = ops.cross_entropy if fused else ops.cross_entropy_composite
        (loss,) = run(x, target, weight, ignore_index=ignore_index, smoothing=label_smoothing, reduction=reduction)
        loss = loss if loss._array.dtype is dtype else loss.to(dtype)
        if needs_marks():
            loss = _marked_by_labels(loss, x, target, weight, ignore_index, reduction)
    return loss.squeeze() if unbatched else loss


@dataclasses.dataclass(frozen=True)
class LinearCrossEntropyOptions:
    """Has `linear_cross_entropy` work on `batch_chunk_size` rows at a time. The other fields have no effect."""

    allow_retain_graph: bool = False
    batch_chunk_size: int | None = None
    chunking_method: str | None = "auto"
    acc_policy: str = "auto"
    acc_dtype: dtypes.DType = None


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: LinearCrossEntropyOptions | None = None,
) -> Tensor:
    """`cross_entropy` of the logits (N, C, *) that `linear_weight` (C, *, D) makes of features (N, D) or (D,).

    With `options`, the logits of labelled rows are made a chunk at a time, and again in backward, to save memory.
    """
    check_reduction("linear_cross_entropy", reduction)
    ignored = -100 if ignore_index is None else ignore_index
    loss = functools.partial(cross_entropy, weight=weight, ignore_index=ignored, label_smoothing=label_smoothing)

    def logits(x: Tensor) -> Tensor:
        flat = linear(x, linear_weight.flatten(0, -2), None if linear_bias is None else linear_bias.flatten())
        return flat.unflatten(-1, linear_weight.shape[:-1])

    if options is None or input.ndim != 2 or target.is_floating_point():
        return loss(logits(input), target, reduction=reduction)
    rows = options.batch_chunk_size or input.shape[1]
    chunks = zip(input.split(rows), target.split(rows), strict=True)
    losses = ad.cat([ad.checkpoint(lambda x, y: loss(logits(x), y, reduction="none"), *chunk) for chunk in chunks])
    if reduction != "mean":
        return reduced("linear_cross_entropy", losses, reduction)
    counted = target != ignored
    return mean_over(losses, (counted if weight is None else weight[where(counted, target, 0)] * counted).sum())


@listed
@accumulating(like="input")
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy` with labels, for inputs that are log-probabilities already."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    x, labels, weight = class_operands("nll_loss", input, target, weight)
    check_reduction("nll_loss", reduction)
    if x.ndim == 1:
        return nll_loss(x[None], labels[None], weight, ignore_index=ignore_index, reduction=reduction).squeeze()
    fused = x._array.dtype in dtypes.KERNEL_FLOATS and (weight is None or not weight.requires_grad)
    run = ops.likelihood if fused and not (x.is_cuda or labels.is_cuda) else ops.likelihood_composite
    (loss,) = run(x, labels, weight, ignored=ignore_index, reduction=reduction)
    return _marked_by_labels(loss, x, labels, weight, ignore_index, reduction) if needs_marks() else loss


@listed
@accumulating(like="input")
def softmax_focal_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    gamma: float = 2.0,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """-(1 - p) ** gamma · log p, where p is the label's softmax probability. The shapes are `cross_entropy`'s."""
    x, labels, weight = class_operands("softmax_focal_loss", input, target, weight)
    log_p = x.log_softmax(min(x.ndim - 1, 1))
    focused = _focus(-log_p.expm1(), gamma) * log_p
    return nll_loss(focused, labels, weight, ignore_index=ignore_index, reduction=reduction)


def _focus(miss: Tensor, gamma: float) -> Tensor:
    """miss ** gamma, without the infinite slope that a gamma under 1 has at a perfect prediction."""
    if gamma < 0:
        raise InputError(f"focal loss: gamma cannot be negative, got {gamma}")
    return where(miss == 0, 0.0**gamma, miss**gamma)


@listed
@accumulating
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """-y · log p - (1 - y) · log(1 - p), for probabilities of equal shape. Each logarithm is at least -100."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    name = "binary_cross_entropy"
    p, y = paired(name, input, target)
    for values in (p.detach(), y.detach()):
        require((values >= 0) & (values <= 1), values, f"{name}: inputs and targets must lie in [0, 1]")
    return reduced(name, ops.binary_cross_entropy(p, y), reduction, weight)


@listed
@accumulating
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of sigmoid(input), accurate for any logit. `pos_weight` scales the term of y."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    name = "binary_cross_entropy_with_logits"
    x, y = paired(name, input, target)
    gain = 1.0 if pos_weight is None else fitting(name, pos_weight, x)
    return reduced(name, ops.logistic_loss(x, y, gain), reduction, weight)


@listed
@accumulating
def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2.0, reduction: str = "none"
) -> Tensor:
    """The logistic loss times (1 - p) ** gamma, where p is the probability given to the target.

    Positives weigh `alpha`, and negatives 1 - alpha; a negative `alpha` weighs all alike.
    """
    x, y = paired("sigmoid_focal_loss", inputs, targets)
    if alpha > 1:
        raise InputError(f"sigmoid_focal_loss: alpha cannot exceed 1, got {alpha}")
    losses = ops.logistic_loss(x, y, 1.0) * _focus(ad.lerp(x.sigmoid(), (-x).sigmoid(), y), gamma)
    return reduced("sigmoid_focal_loss", losses, reduction, None if alpha < 0 else 1 - alpha + (2 * alpha - 1) * y)


@listed
@accumulating
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """q · (log q - input), for log-probabilities and probabilities q (or their logarithms) of equal shape.

    The divergence per sample is reduction="batchmean"; "mean" divides by every element.
    """
    reduction = chosen_reduction(size_average, reduce, reduction)
    x, y = paired("kl_div", input, target)
    q, log_q = (y.exp(), y) if log_target else (y, y.log())
    losses = where(q == 0, 0, q * (log_q - x))
    if reduction == "batchmean":
        return reduced("kl_div", losses.sum(tuple(range(1, x.ndim))) if x.ndim > 1 else losses, "mean")
    return reduced("kl_div", losses, reduction)


@listed
@accumulating
def dice_loss(input: Tensor, target: Tensor, smooth: float = 1.0, *, reduction: str = "mean") -> Tensor:
    """1 - (2 Σ p·y + smooth) / (Σ p + Σ y + smooth) for each sample of probabilities and masks, both (N, *)."""
    p, y = paired("dice_loss", input, target)
    if p.ndim < 2 or smooth < 0:
        raise InputError(f"dice_loss: expected a batch of masks and smooth ≥ 0, got shape {p.shape} and {smooth}")
    dims = tuple(range(1, p.ndim))
    overlap, total = 2 * (p * y).sum(dims) + smooth, (p + y).sum(dims) + smooth
    return reduced("dice_loss", where(total == 0, 0, 1 - overlap / total), reduction)
