"""Distances, and the losses that keep a margin between classes or embeddings."""

import functools
import math
from collections.abc import Callable

import autodiff as ad
from autodiff import Tensor, where
from autodiff.conventions import pytorch
from autodiff.core import as_operand
from autodiff.errors import InputError
from autodiff.ops.casting import listed
from autodiff.ops.declare import accumulating, require
from autodiff.ops.neural.losses import checked_labels, logistic_loss
from autodiff.ops.routes.records import remembered

from .activation import logsigmoid
from .classification import class_operands, cross_entropy
from .embeddings import one_hot
from .linear import linear
from .normalization import normalize
from .reduction import chosen_reduction, fitting, paired, reduced

__all__ = [
    "center_loss", "cosine_embedding_loss", "cosine_similarity", "hinge_embedding_loss", "large_margin_softmax_loss",
    "margin_ranking_loss", "multi_margin_loss", "multilabel_margin_loss", "multilabel_soft_margin_loss",
    "pairwise_distance", "soft_margin_loss", "triplet_margin_loss", "triplet_margin_with_distance_loss",
]  # fmt: skip


@remembered
@accumulating
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`, broadcast. Each norm counts as at least `eps`."""
    first, second = ad.broadcast_tensors(as_operand(x1), as_operand(x2))
    return (normalize(first, 2, dim, eps) * normalize(second, 2, dim, eps)).sum(dim)


@accumulating
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The p-norm of x1 - x2 + eps along the last axis."""
    return (as_operand(x1) - x2 + eps).norm(p, -1, keepdim)


def _signs(name: str, target: Tensor, scores: Tensor) -> Tensor:
    """Targets that broadcast to `scores`. Labels of 0 and 1, an easy slip, would silently give another loss."""
    signs = fitting(name, target, scores, "a target")
    if not pytorch.lenient_losses:
        require(abs(signs) == 1, signs, f"{name}: targets must be 1 or -1")
    return signs


@listed
@accumulating
def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """log(1 + exp(-target · input)), for targets of ±1 in the input's shape."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    x, y = paired("soft_margin_loss", input, target)
    return reduced("soft_margin_loss", -logsigmoid(x * y), reduction)


@listed
@accumulating(like="input")
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The distance `input` where the target is 1, and max(margin - input, 0) where it is -1."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    name, x = "hinge_embedding_loss", as_operand(input)
    signs = _signs(name, target, x)
    return reduced(name, where(signs != -1, x, 0) + where(signs != 1, (margin - x).clamp(min=0), 0), reduction)


@listed
@accumulating
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """max(margin - target · (input1 - input2), 0): a target of 1 ranks the first higher, and -1 the second."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    name = "margin_ranking_loss"
    lead = ad.sub(*paired(name, input1, input2))
    return reduced(name, (margin - fitting(name, target, lead, "a target") * lead).clamp(min=0), reduction)


@listed
@accumulating
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For (N, D) or (D,) pairs: 1 - cosine where the target (N,) is 1, and max(cosine - margin, 0) where it is -1."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    name = "cosine_embedding_loss"
    lengths = [as_operand(x).square().sum(-1) + 1e-12 for x in (input1, input2)]
    cosine = (as_operand(input1) * input2).sum(-1) * lengths[0].rsqrt() * lengths[1].rsqrt()
    signs = _signs(name, target, cosine)
    return reduced(
        name, where(signs == 1, 1 - cosine, where(signs == -1, (cosine - margin).clamp(min=0), 0)), reduction
    )


@listed
@accumulating(like="input")
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The hinge loss Σ max(margin - x[label] + x[other], 0) ** p / C, for scores (N, C) and labels (N,)."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    name = "multi_margin_loss"
    x, labels, weight = class_operands(name, input, target, weight)
    if x.ndim > 2 or p not in (1, 2):
        raise InputError(f"{name}: expected scores (N, C) or (C,) and a p of 1 or 2, got {x.shape} and {p}")
    labels = checked_labels(labels, count=x.shape[-1], name=name)
    hinges = (margin - x.gather(-1, labels[..., None]) + x).relu() ** p
    losses = where(one_hot(labels, x.shape[-1]) == 1, 0, hinges).mean(-1)
    return reduced(name, losses, reduction, None if weight is None else weight[labels])


@listed
@accumulating(like="input")
def multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """Σ max(1 - x[label] + x[other], 0) / C, for scores (N, C) or (C,).

    The target has their shape, and lists each sample's labels, up to the first -1.
    """
    name, x, labels = "multilabel_margin_loss", as_operand(input), as_operand(target)
    if x.ndim not in (1, 2) or labels.shape != x.shape:
        raise InputError(f"{name}: expected scores and labels of one shape (N, C), got {x.shape} and {labels.shape}")
    is_listed = (labels < 0).cumsum(-1) == 0
    labels = checked_labels(where(is_listed, labels, 0), count=x.shape[-1], name=name)
    times = ad.zeros_like(x).scatter_add(-1, labels, is_listed.to(x.dtype))
    hinges = (1 - x[..., None] + x[..., None, :]).relu() * times[..., None] * (times == 0)[..., None, :]
    return reduced(name, hinges.sum((-2, -1)) / x.shape[-1], chosen_reduction(size_average, reduce, reduction))


@accumulating
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The mean over the classes of the logistic loss, for logits and targets (N, C). `weight` (C,) scales each."""
    name = "multilabel_soft_margin_loss"
    losses = reduced(name, logistic_loss(*paired(name, input, target), 1.0), "none", weight)
    return reduced(name, losses.mean(-1), chosen_reduction(size_average, reduce, reduction))


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """max(d(anchor, positive) - d(anchor, negative) + margin, 0). With `swap`, d(positive, negative) if nearer."""
    name, distance = "triplet_margin_loss", distance_function or pairwise_distance
    if not anchor.ndim == positive.ndim == negative.ndim:
        raise InputError(f"{name}: shapes {anchor.shape}, {positive.shape} and {negative.shape} differ in length")
    if margin <= 0:
        raise InputError(f"{name}: the margin must be positive, got {margin}")
    far = distance(anchor, negative)
    if swap:
        far = ad.minimum(far, distance(positive, negative))
    return reduced(name, (distance(anchor, positive) - far + margin).clamp(min=0), reduction)


@listed
@accumulating
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-06,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_with_distance_loss` of (N, D) or (D,) embeddings, by `pairwise_distance`."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    distance = functools.partial(pairwise_distance, p=p, eps=eps)
    return triplet_margin_with_distance_loss(
        anchor, positive, negative, distance_function=distance, margin=margin, swap=swap, reduction=reduction
    )


def _labels_of_rows(name: str, features: Tensor, target: Tensor, table: Tensor) -> Tensor:
    labels = as_operand(target)
    if table.ndim != 2 or labels.ndim != 1 or features.shape != labels.shape + table.shape[1:]:
        shapes = f"{features.shape}, {labels.shape} and {table.shape}"
        raise InputError(f"{name}: expected features (N, D), labels (N,) and a row per class (C, D), got {shapes}")
    return checked_labels(labels, count=len(table), name=name)


@listed
@accumulating
def center_loss(features: Tensor, target: Tensor, centers: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared distance of features (N, D) from the centres (C, D) of their classes (N,)."""
    labels = _labels_of_rows("center_loss", features, target, centers)
    return reduced("center_loss", (features - centers[labels]).square().sum(1), reduction)


def _falling_cosine(cosine: Tensor, margin: int) -> Tensor:
    """(-1)ᵏ cos(mθ) - 2k for θ in [kπ/m, (k + 1)π/m], which falls all the way from 0 to π."""
    previous: Tensor | int = 1
    multiple = cosine
    for _ in range(margin - 1):  # Chebyshev's recurrence
        previous, multiple = multiple, 2 * cosine * multiple - previous
    k = (cosine.detach().clamp(-1, 1).acos() * (margin / math.pi)).floor().clamp(max=margin - 1)
    return (1 - 2 * (k % 2)) * multiple - 2 * k


@accumulating
def large_margin_softmax_loss(
    features: Tensor, target: Tensor, weight: Tensor, margin: int = 2, blend: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    """L-Softmax (Liu et al., 2016): the cross-entropy of features (N, D) @ weight (C, D).T at labels (N,).

    The angle to the label's row counts `margin` times. `blend` mixes in so many parts of the plain logit: start it
    high and lower it, to ease training.
    """
    name = "large_margin_softmax_loss"
    labels = _labels_of_rows(name, features, target, weight)
    if margin < 1 or blend < 0:
        raise InputError(f"{name}: expected margin ≥ 1 and blend ≥ 0, got {margin} and {blend}")
    logits = linear(features, weight)
    plain = logits.gather(1, labels[:, None])
    lengths = features.norm(2, 1, True) * weight[labels].norm(2, 1, True)
    strict = lengths * _falling_cosine(plain / lengths.clamp(min=1e-12), margin)
    logits = where(one_hot(labels, len(weight)) == 1, (strict + blend * plain) / (1 + blend), logits)
    return cross_entropy(logits, labels, reduction=reduction)
