"""Normalisation over the batch, over groups of channels, over features, and over neighbouring channels."""

import functools
import math
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.core import Array, Tensor, primitive
from autodiff.core.op import OPS
from autodiff.kernels import Formula
from autodiff.kernels.formula import IDENTITY, Activation
from autodiff.ops.elementwise import elementwise
from autodiff.ops.neural.activation import hardswish, relu6, silu
from autodiff.ops.neural.channels import along_channels
from autodiff.ops.pointwise.arithmetic import exp, log
from autodiff.ops.pointwise.conditional import relu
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


ACTIVATIONS = {function.__name__: function for function in (relu, relu6, silu, hardswish)}


@functools.cache
def kernel_activation(activation: str | None) -> Activation:
    """An activation, from its op's own declaration, for a kernel to apply."""
    if activation is None:
        return IDENTITY
    op: Any = OPS[activation]
    return Activation(op.formula, Formula(lambda g, x: op.rule(0)(g, (x, op.function(x), None), {}), 2))


def epilogue(y: Tensor, skip: Tensor | None, activation: str | None) -> Tensor:
    y = y if skip is None else y + skip
    return y if activation is None else ACTIVATIONS[activation](y)


def _batch_composite(x: Tensor, weight: Any, bias: Any, skip: Any, *, eps: float, activation: str | None) -> tuple:
    unit, mean, variance = _standardized(x, (0, *range(2, x.ndim)), eps)
    return epilogue(channel_affine(unit, weight, bias), skip, activation), mean.flatten(), variance.flatten()


def _batch_gradients(
    g: tuple, x: Array, weight: Any, skip: Any, residuals: tuple, eps: float, activation: str | None, needs: tuple
) -> tuple:
    given = residuals if skip is None else (*residuals, skip)
    found = kernels.batch_norm_backward(
        g[0], x, weight, *given, eps=eps, activation=kernel_activation(activation), needs=needs
    )
    return (*found, None) if skip is None else found


# The moments are outputs for running statistics, which detach them, and residuals so that the tape need not keep y.
@primitive(composite=_batch_composite, first_order=_batch_gradients, outputs=3)
def batch_norm(x: Array, weight: Any, bias: Any, skip: Any, *, eps: float, activation: str | None) -> tuple:
    """A `skip` comes only with an activation."""
    y, *residuals = kernels.batch_norm(x, weight, bias, skip, eps=eps, activation=kernel_activation(activation))
    return y, *residuals[:2], *residuals


def _group_composite(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, groups: int, eps: float) -> tuple:
    unit, mean, variance = _standardized(x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups), -1, eps)
    return channel_affine(unit.reshape(x.shape), weight, bias), mean[..., 0], variance[..., 0]


@primitive(
    composite=_group_composite,
    first_order=lambda g, x, weight, residuals, eps, needs: kernels.group_norm_backward(
        g[0], x, weight, *residuals, eps=eps, needs=needs
    ),
    outputs=3,
)
def group_norm(x: Array, weight: Array | None, bias: Array | None, *, groups: int, eps: float) -> tuple:
    y, *moments = kernels.group_norm(x, weight, bias, groups=groups, eps=eps)
    return y, *moments, *moments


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


def eval_composite(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, skip: Any, *, eps: float, activation: str | None
) -> Tensor:
    """Batch norm by given moments, in plain ops."""
    y = channel_affine(x - along_channels(mean, x), affine((variance + eps).rsqrt(), weight, None), bias)
    return epilogue(y, skip, activation)


def _eval_gradients(g: Array, x: Array, weight: Any, mean: Array, variance: Array, eps: float, needs: tuple) -> tuple:
    dx = None
    if needs[0]:
        centre = kernels.zeros(mean.shape, mean.dtype, like=mean)
        dx = kernels.batch_norm_eval(g, weight, None, centre, variance, eps=eps)
    if not any(needs[1:]):
        return dx, None, None, None, None, None
    _, dweight, dbias = kernels.batch_norm_backward(g, x, weight, mean, variance, eps=eps, needs=(False, True, True))
    if not any(needs[3:]):
        return dx, dweight, dbias, None, None, None
    gain, spread = 1 if weight is None else weight, variance + eps
    return dx, dweight, dbias, -dbias * gain / np.sqrt(spread), -dweight * gain / (2 * spread), None


@primitive(composite=eval_composite, first_order=_eval_gradients)
def batch_norm_eval(
    x: Array, weight: Any, bias: Any, mean: Array, variance: Array, skip: Any, *, eps: float, activation: str | None
) -> Any:
    """Its gradient knows of no `skip` or `activation`, so those are for when nothing is recorded."""
    after = kernel_activation(activation)
    return kernels.batch_norm_eval(x, weight, bias, mean, variance, skip, eps=eps, activation=after)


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
