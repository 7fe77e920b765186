"""Batch, group and layer normalisation."""

import math
from typing import Any

import numpy as np

from autodiff.kernels.arrays import Array
from autodiff.kernels.formula import IDENTITY, Activation

Parameter = Array | None


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    return x.sum(axes, keepdims=True) / max(math.prod(x.shape[axis] for axis in axes), 1)


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    mean = _mean(x, axes)
    return mean, _mean((x - mean) ** 2, axes)


def _along_channels(values: Parameter, x: Array, default: float = 0) -> Any:
    return default if values is None else values.reshape(values.shape + (1,) * (x.ndim - 2))


def _other_axes(x: Array) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def _by_channel(moment: Array, x: Array) -> Array:
    return np.repeat(moment, x.shape[1] // moment.shape[1], 1)


def _by_group(x: Array, groups: int) -> Array:
    return x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)


def _needed(gradients: tuple, needs: tuple) -> tuple:
    return tuple(gradient if need else None for gradient, need in zip(gradients, needs, strict=True))


def batch_norm_eval(
    x: Array,
    weight: Parameter,
    bias: Parameter,
    mean: Array,
    variance: Array,
    skip: Parameter = None,
    *,
    eps: float,
    activation: Activation = IDENTITY,
) -> Array:
    """`batch_norm`'s y for a given mean and variance of (C,)."""
    unit = (x - _along_channels(mean, x)) / np.sqrt(_along_channels(variance, x) + eps)
    y = unit * _along_channels(weight, x, 1) + _along_channels(bias, x)
    return activation.value.numpy(y if skip is None else y + skip)


def batch_norm(
    x: Array,
    weight: Parameter,
    bias: Parameter,
    skip: Parameter = None,
    *,
    eps: float,
    activation: Activation = IDENTITY,
) -> tuple:
    """(activation(normalised x + skip), mean, biased variance) of (N, C, *); with an activation, the bias too."""
    mean, variance = (moment.ravel() for moment in _moments(x, _other_axes(x)))
    y = batch_norm_eval(x, weight, bias, mean, variance, skip, eps=eps, activation=activation)
    return y, mean, variance, *([] if activation is IDENTITY else [0 * mean if bias is None else bias])


def batch_norm_backward(
    g: Array,
    x: Array,
    weight: Parameter,
    mean: Array,
    variance: Array,
    bias: Parameter = None,
    skip: Parameter = None,
    *,
    eps: float,
    needs: tuple,
    activation: Activation = IDENTITY,
) -> tuple:
    """The gradients of `batch_norm`'s y for x, weight and bias, or None where not needed; then that of any `skip`."""
    g = activation.gradient.numpy(g, batch_norm_eval(x, weight, bias, mean, variance, skip, eps=eps))
    axes, unit = _other_axes(x), batch_norm_eval(x, None, None, mean, variance, eps=eps)
    gain = _along_channels(weight, x, 1) / np.sqrt(_along_channels(variance, x) + eps)
    dx = (g - _mean(g, axes) - unit * _mean(g * unit, axes)) * gain
    return *_needed((dx, (g * unit).sum(axes), g.sum(axes)), needs[:3]), *([] if skip is None else [g])


def group_norm(x: Array, weight: Parameter, bias: Parameter, *, groups: int, eps: float) -> tuple:
    """(y, mean, biased variance) of (N, C, *), with weight and bias of (C,), and moments of (N, groups)."""
    mean, variance = (moment[..., 0] for moment in _moments(_by_group(x, groups), (2,)))
    return batch_norm_eval(x, weight, bias, _by_channel(mean, x), _by_channel(variance, x), eps=eps), mean, variance


def group_norm_backward(
    g: Array, x: Array, weight: Parameter, mean: Array, variance: Array, *, eps: float, needs: tuple
) -> tuple:
    """The gradients of `group_norm`'s y for x, weight and bias; None where `needs` is false."""
    groups, axes = mean.shape[1], _other_axes(x)
    weighted, rows = _by_group(g * _along_channels(weight, x, 1), groups), _by_group(x, groups)
    dx = layer_norm_backward(weighted, rows, None, mean, variance, eps=eps, rms=False, needs=(True,) * 3)[0]
    unit = batch_norm_eval(x, None, None, _by_channel(mean, x), _by_channel(variance, x), eps=eps)
    return _needed((dx.reshape(x.shape), (g * unit).sum(axes), g.sum(axes)), needs)


def layer_norm(x: Array, weight: Parameter, bias: Parameter, *, eps: float, rms: bool) -> tuple:
    """(y, mean, biased variance) over the last axis of (*, D). With `rms`, the mean is taken to be 0."""
    mean = _mean(x, (-1,)) * (not rms)
    variance = _mean((x - mean) ** 2, (-1,))
    y = (x - mean) / np.sqrt(variance + eps) * (1 if weight is None else weight) + (0 if bias is None else bias)
    return y, mean[..., 0], variance[..., 0]


def layer_norm_backward(
    g: Array, x: Array, weight: Parameter, mean: Array, variance: Array, *, eps: float, rms: bool, needs: tuple
) -> tuple:
    """The gradients of `layer_norm`'s y for x, weight and bias; None where `needs` is false."""
    scale, leading = 1 / np.sqrt(variance[..., None] + eps), tuple(range(x.ndim - 1))
    unit, weighted = (x - mean[..., None]) * scale, g if weight is None else g * weight
    dx = (weighted - _mean(weighted, (-1,)) * (not rms) - unit * _mean(weighted * unit, (-1,))) * scale
    return _needed((dx, (g * unit).sum(leading), g.sum(leading)), needs)
