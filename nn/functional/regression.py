"""Losses for real values. Every loss takes reduction="mean", "sum" or "none"."""

import math

import numpy as np

from autodiff import Tensor, dtypes, where
from autodiff.core import as_operand
from autodiff.errors import InputError
from autodiff.ops.casting import listed
from autodiff.ops.declare import accumulating, require
from autodiff.ops.neural import losses as ops

from ..objective.terms import marked, needs_marks
from .reduction import chosen_reduction, fitting, mean_over, paired, reduced

__all__ = ["gaussian_nll_loss", "huber_loss", "l1_loss", "mse_loss", "poisson_nll_loss", "smooth_l1_loss"]


def _averaged_by_weight(name: str, losses: Tensor, reduction: str, weight: Tensor | None) -> Tensor:
    if weight is None or reduction != "mean":
        return reduced(name, losses, reduction, weight)
    weight = fitting(name, weight, losses).expand(losses.shape)
    return mean_over(losses * weight, weight.sum())


@listed
@accumulating
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """(input - target)², for equal shapes. With `weight`, the mean divides by the sum of the weights."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    x, y = paired("mse_loss", input, target)
    if weight is None and reduction in ("mean", "sum") and x._array.size and x._array.dtype in dtypes.KERNEL_FLOATS:
        loss = ops.squared_error(x, y, divisor=x._array.size if reduction == "mean" else 1)
        return marked("mse_loss", loss, reduction, x._array.size, x, y) if needs_marks() else loss
    return _averaged_by_weight("mse_loss", (x - y).square(), reduction, weight)


@listed
@accumulating
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """|input - target|, for equal shapes. With `weight`, the mean divides by the sum of the weights."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    return _averaged_by_weight("l1_loss", ops.absolute_error(*paired("l1_loss", input, target)), reduction, weight)


@listed
@accumulating
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Half the squared error up to an error of `delta`, and from there a line of slope `delta`."""
    if not delta > 0:
        raise InputError(f"huber_loss: delta must be positive, got {delta}")
    return reduced("huber_loss", ops.huber(*paired("huber_loss", input, target), delta, 1.0), reduction, weight)


@listed
@accumulating
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """`huber_loss` divided by its delta, `beta`, so that the line has slope 1. At 0 it is `l1_loss`."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    if not beta >= 0:
        raise InputError(f"smooth_l1_loss: beta cannot be negative, got {beta}")
    x, y = paired("smooth_l1_loss", input, target)
    return reduced("smooth_l1_loss", ops.huber(x, y, beta, 1 / beta) if beta else ops.absolute_error(x, y), reduction)


@listed
@accumulating
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-08,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """-log p(target) under Poisson rates `input`, or exp(input) if `log_input`. `full` adds Stirling's log(target!)."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    x, count = paired("poisson_nll_loss", input, target)
    losses = x.exp() - count * x if log_input else x - count * (x + eps).log()
    if full:
        losses = losses + where(count > 1, count * count.log() - count + 0.5 * (2 * math.pi * count).log(), 0)
    return reduced("poisson_nll_loss", losses, reduction)


@listed
@accumulating
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """-log p(target) under normal means `input` and variances `var`, at least `eps`. `full` adds the constant.

    `var` is a number, or has the input's shape, in which axes may be 1 and the last may be missing.
    """
    name = "gaussian_nll_loss"
    x, y = paired(name, input, target)
    variance = as_operand(var) if isinstance(var, Tensor | np.ndarray) else x.new_full((), var)
    if variance.ndim and variance.shape == x.shape[:-1]:
        variance = variance[..., None]
    if variance.ndim not in (0, x.ndim):
        raise InputError(f"{name}: variances of shape {variance.shape} do not fit an input of shape {x.shape}")
    variance = fitting(name, variance, x, "a variance")
    require(~(variance < 0), variance.detach(), f"{name}: variances cannot be negative")
    # The floor changes the value and lets the gradient through.
    variance = where(variance < eps, variance - variance.detach() + eps, variance)
    losses = 0.5 * (variance.log() + (x - y).square() / variance)
    return reduced(name, losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction)
