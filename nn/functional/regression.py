"""Losses for real values. Every loss takes reduction="mean", "sum" or "none"."""

import math
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor, kernels, where
from autodiff.core.op import primitive
from autodiff.core.tensor import as_operand
from autodiff.kernels import tuning
from autodiff.kernels.formula import Formula
from autodiff.kernels.general import FLOATS
from autodiff.ops.declare import require
from autodiff.ops.elementwise import elementwise

from .reduction import fitting, mean_over, paired, reduced
from .terms import marked, needs_marks

__all__ = ["gaussian_nll_loss", "huber_loss", "l1_loss", "mse_loss", "poisson_nll_loss", "smooth_l1_loss"]

_SQUARED_GAP = Formula(lambda x, y: (x - y) * (x - y), 2)
_SCALED_GAP = Formula(lambda x, y, g, scale: (x - y) * (g * scale), 4)
_QUOTIENT = Formula(lambda x, y: x / y, 2)


def _squared_error_gradients(g: Any, x: Any, y: Any, divisor: int, needs: tuple) -> tuple:
    scale = g, g.dtype.type(2 / divisor)
    dx = kernels.evaluate(_SCALED_GAP, x, y, *scale) if needs[0] else None
    return dx, kernels.evaluate(_SCALED_GAP, y, x, *scale) if needs[1] else None


@primitive(composite=lambda x, y, *, divisor: (x - y).square().sum() / divisor, first_order=_squared_error_gradients)
def _squared_error(x: np.ndarray, y: np.ndarray, *, divisor: int) -> Any:
    """Σ (x - y)² / divisor as one node, because tiny models spend their time on nodes."""
    if type(x) is np.ndarray and x.size < tuning.NATIVE_ELEMENTS:
        gap = x - y
        return x.dtype.type(np.add.reduce(gap * gap, None, np.float64)) / divisor
    squares = kernels.evaluate(_SQUARED_GAP, x, y)
    total = kernels.reduce_sum(squares, tuple(range(x.ndim))).reshape(()) if x.ndim else squares
    return kernels.evaluate(_QUOTIENT, total, x.dtype.type(divisor))


def _averaged_by_weight(name: str, losses: Tensor, reduction: str, weight: Any) -> Tensor:
    if weight is None or reduction != "mean":
        return reduced(name, losses, reduction, weight)
    weight = fitting(name, weight, losses).expand(losses.shape)
    return mean_over(losses * weight, weight.sum())


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """(input - target)², for equal shapes. With `weight`, the mean divides by the sum of the weights."""
    x, y = paired("mse_loss", input, target)
    if weight is None and reduction in ("mean", "sum") and x._array.size and x._array.dtype in FLOATS:
        loss = _squared_error(x, y, divisor=x._array.size if reduction == "mean" else 1)
        return marked("mse_loss", loss, reduction, x._array.size, x, y) if needs_marks() else loss
    return _averaged_by_weight("mse_loss", (x - y).square(), reduction, weight)


@elementwise(x=lambda g, x, y: g * ad.sign(x - y), y=lambda g, x, y: g * ad.sign(y - x))
def _absolute_error(x: Any, y: Any) -> Any:
    return abs(x - y)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """|input - target|, for equal shapes. With `weight`, the mean divides by the sum of the weights."""
    return _averaged_by_weight("l1_loss", _absolute_error(*paired("l1_loss", input, target)), reduction, weight)


@elementwise(
    x=lambda g, x, y, delta, gain: g * gain * ad.minimum(ad.maximum(x - y, -delta), delta),
    y=lambda g, x, y, delta, gain: g * gain * ad.minimum(ad.maximum(y - x, -delta), delta),
)
def _huber(x: Any, y: Any, delta: Any, gain: Any) -> Any:
    inner = ad.minimum(abs(x - y), delta)
    return gain * inner * (abs(x - y) - 0.5 * inner)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Half the squared error up to an error of `delta`, and from there a line of slope `delta`."""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, got {delta}")
    return reduced("huber_loss", _huber(*paired("huber_loss", input, target), delta, 1.0), reduction, weight)


def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """`huber_loss` divided by its delta, `beta`, so that the line has slope 1. At 0 it is `l1_loss`."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta cannot be negative, got {beta}")
    x, y = paired("smooth_l1_loss", input, target)
    return reduced("smooth_l1_loss", _huber(x, y, beta, 1 / beta) if beta else _absolute_error(x, y), reduction)


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    """-log p(target) under Poisson rates `input`, or exp(input) if `log_input`. `full` adds Stirling's log(target!)."""
    x, count = paired("poisson_nll_loss", input, target)
    losses = x.exp() - count * x if log_input else x - count * (x + eps).log()
    if full:
        losses = losses + where(count > 1, count * count.log() - count + 0.5 * (2 * math.pi * count).log(), 0)
    return reduced("poisson_nll_loss", losses, reduction)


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
        raise ValueError(f"{name}: variances of shape {variance.shape} do not fit an input of shape {x.shape}")
    variance = fitting(name, variance, x, "a variance")
    require(~(variance < 0), variance.detach(), f"{name}: variances cannot be negative")
    # The floor changes the value and lets the gradient through.
    variance = where(variance < eps, variance - variance.detach() + eps, variance)
    losses = 0.5 * (variance.log() + (x - y).square() / variance)
    return reduced(name, losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction)
