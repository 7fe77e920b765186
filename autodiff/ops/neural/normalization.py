"""Normalisation over the batch, over groups of channels, over features, and over neighbouring channels."""

import math
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.core import Array, Tensor, anywhere, mode, primitive
from autodiff.kernels.buffers import pool
from autodiff.ops.declare import accumulating
from autodiff.ops.elementwise import elementwise
from autodiff.ops.neural.channels import along_channels
from autodiff.ops.neural.epilogues import activated, kernel_activation
from autodiff.ops.pointwise.arithmetic import exp, log
from autodiff.ops.shape.views import along


def _standardized(
    x: Tensor, dims: int | tuple[int, ...], eps: float, centred: bool = True
) -> tuple[Tensor, Any, Tensor]:
    """x with mean 0 and variance 1 over `dims`, and the two moments that it had, with those axes kept."""
    mean = x.mean(dims, True) if centred else 0
    deviation = x - mean
    variance = deviation.square().mean(dims, True)
    return deviation * (variance + eps).rsqrt(), mean, variance


def affine(unit: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = unit if weight is None else unit * weight
    return scaled if bias is None else scaled + bias


def channel_affine(unit: Tensor, *parameters: Tensor | None) -> Tensor:
    return affine(unit, *(None if values is None else along_channels(values, unit) for values in parameters))


@accumulating(like="x")
def _batch_composite(x: Tensor, weight: Any, bias: Any, *, eps: float, activation: str | None) -> tuple:
    unit, mean, variance = _standardized(x, (0, *range(2, x.ndim)), eps)
    return activated(channel_affine(unit, weight, bias), activation), mean.flatten(), variance.flatten()


@accumulating(like="x")
def _group_composite(x: Tensor, weight: Any, bias: Any, *, groups: int, eps: float, activation: str | None) -> tuple:
    unit, mean, variance = _standardized(x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups), -1, eps)
    return activated(channel_affine(unit.reshape(x.shape), weight, bias), activation), mean[..., 0], variance[..., 0]


def _gradients(
    g: tuple, x: Array, weight: Any, residuals: tuple, eps: float, activation: str | None, needs: tuple
) -> tuple:
    options = {"eps": eps, "needs": needs, "activation": kernel_activation(activation)}
    # Writing over a gradient that nothing else can see saves up to a quarter of the time. A handler may hold the tuple.
    if needs[0] and not (anywhere and mode.intercepting) and pool.is_spare(g):
        dx, *others = kernels.norm_backward(g[0], x, weight, *residuals, may_overwrite=True, **options)
        return g[0] if dx is None else dx, *others
    return kernels.norm_backward(g[0], x, weight, *residuals, **options)


def _normalized(x: Array, weight: Any, bias: Any, groups: int | None, eps: float, activation: str | None) -> tuple:
    y, *residuals = kernels.norm(x, weight, bias, groups=groups, eps=eps)
    y = y if activation is None else kernels.evaluate(kernel_activation(activation).value, y)
    return y, *residuals[:2], *residuals


# The moments are outputs for running statistics, which detach them, and residuals so that the tape need not keep y.
# A node of either op gets an `activation` when that of a later node is folded into it.
@primitive(composite=_batch_composite, first_order=_gradients, outputs=3)
def batch_norm(x: Array, weight: Any, bias: Any, *, eps: float, activation: str | None) -> tuple:
    return _normalized(x, weight, bias, None, eps, activation)


@primitive(composite=_group_composite, first_order=_gradients, outputs=3)
def group_norm(x: Array, weight: Any, bias: Any, *, groups: int, eps: float, activation: str | None) -> tuple:
    return _normalized(x, weight, bias, groups, eps, activation)


@accumulating(like="x")
def _layer_composite(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, eps: float, rms: bool) -> tuple:
    return (affine(_standardized(x, -1, eps, centred=not rms)[0], weight, bias),)


@primitive(
    composite=_layer_composite,
    first_order=lambda g, x, weight, residuals, eps, rms, needs: kernels.layer_norm_backward(
        g[0], x, weight, *residuals, eps=eps, rms=rms, needs=needs
    ),
    outputs=1,
)
def layer_norm(x: Array, weight: Array | None, bias: Array | None, *, eps: float, rms: bool) -> tuple:
    return kernels.layer_norm(x, weight, bias, eps=eps, rms=rms)


@accumulating(like="x")
def _eval_composite(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *, eps: float) -> Tensor:
    return channel_affine(x - along_channels(mean, x), affine((variance + eps).rsqrt(), weight, None), bias)


def _eval_gradients(g: Array, x: Array, weight: Any, mean: Array, variance: Array, eps: float, needs: tuple) -> tuple:
    dx = None
    if needs[0]:
        centre = kernels.zeros(mean.shape, mean.dtype, like=mean)
        dx = kernels.normalize(g, weight, None, centre, variance, eps=eps)
    if not any(needs[1:]):
        return dx, None, None, None, None
    _, dweight, dbias = kernels.norm_backward(g, x, weight, mean, variance, None, eps=eps, needs=(False, True, True))
    if not any(needs[3:]):
        return dx, dweight, dbias, None, None
    gain, spread = 1 if weight is None else weight, variance + eps
    return dx, dweight, dbias, -dbias * gain / np.sqrt(spread), -dweight * gain / (2 * spread)


@primitive(composite=_eval_composite, first_order=_eval_gradients)
def batch_norm_eval(x: Array, weight: Any, bias: Any, mean: Array, variance: Array, *, eps: float) -> Array:
    return kernels.normalize(x, weight, bias, mean, variance, eps=eps)


@primitive(
    x=lambda g, dim, before, after: window_sums(g, dim=dim, before=after, after=before),
    structure="linear",
    batching="broadcast",
    on_arrays=True,
)
def window_sums(x: Array, *, dim: int, before: int, after: int) -> Array:
    """Each element plus its neighbours along `dim`, so many before and after it."""
    sums, length = kernels.copy(x), x.shape[dim]
    for shift in range(1, min(max(before, after) + 1, length)):
        earlier, later = along(dim, slice(-shift)), along(dim, slice(shift, None))
        if shift <= before:
            kernels.add_into(sums[later], x[earlier])
        if shift <= after:
            kernels.add_into(sums[earlier], x[later])
    return sums


def _inverse_power(base: Any, exponent: Any) -> Any:
    return exp(-exponent * log(base))


@elementwise(
    x=lambda g, base, exponent: g * _inverse_power(base, exponent),
    base=lambda g, out, base, exponent: -g * out * exponent / base,
)
def divide_by_power(x: Any, base: Any, exponent: Any) -> Any:
    return x * _inverse_power(base, exponent)
