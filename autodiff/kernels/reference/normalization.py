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
    return moment if moment.ndim == 1 else np.repeat(moment, x.shape[1] // moment.shape[1], 1)


def _by_group(x: Array, groups: int) -> Array:
    return x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)


def _needed(gradients: tuple, needs: tuple) -> tuple:
    return tuple(gradient if need else None for gradient, need in zip(gradients, needs, strict=True))


def norm_moments(x: Array, weight: Parameter, bias: Parameter, *, groups: int | None, eps: float) -> tuple:
    """The mean and the biased variance of (N, C, *), and the bias as `normalize` is to apply it. No values give 0.

    All three are (C,), over the whole batch; or with `groups`, the moments are (N, groups) and the offset is (N, C).
    """
    offset = np.zeros(x.shape[:2] if groups else x.shape[1], x.dtype) + (0 if bias is None else bias)
    if groups:
        return *(moment[..., 0] for moment in _moments(_by_group(x, groups), (2,))), offset
    return *(moment.ravel() for moment in _moments(x, _other_axes(x))), offset


def normalize(
    x: Array,
    weight: Parameter,
    offset: Parameter,
    mean: Array,
    variance: Array,
    skip: Parameter = None,
    *,
    eps: float,
    activation: Activation = IDENTITY,
) -> Array:
    """activation(normalised x * weight + offset + skip), for a weight of (C,) and what `norm_moments` gives."""
    mean, variance = (_along_channels(_by_channel(moment, x), x) for moment in (mean, variance))
    y = (x - mean) / np.sqrt(variance + eps) * _along_channels(weight, x, 1) + _along_channels(offset, x)
    return epilogue(y, skip, eps=eps, activation=activation)


def epilogue(y: Array, skip: Parameter, *norm: Any, eps: float = 0.0, activation: Activation) -> Array:
    """activation(y + skip), after `normalize` if `norm` has its four operands. Without those, `skip` may be a bias."""
    if norm:
        weight, offset, mean, variance = norm
        return normalize(y, weight, offset, mean, variance, skip, eps=eps, activation=activation)
    return activation.value.numpy(y if skip is None else y + skip)


def norm(x: Array, weight: Parameter, bias: Parameter, *, groups: int | None, eps: float) -> tuple:
    """Batch norm, or with `groups` group norm: y, and then the results of `norm_moments`."""
    mean, variance, offset = norm_moments(x, weight, bias, groups=groups, eps=eps)
    return normalize(x, weight, offset, mean, variance, eps=eps), mean, variance, offset


def norm_backward(
    g: Array,
    x: Array,
    weight: Parameter,
    mean: Array,
    variance: Array,
    offset: Parameter,
    *,
    eps: float,
    needs: tuple,
    activation: Activation = IDENTITY,
) -> tuple:
    """The gradients of `activation` of `norm`'s y for x, weight and bias; None where `needs` is false."""
    g = activation.gradient.numpy(g, normalize(x, weight, offset, mean, variance, eps=eps))
    axes, unit = _other_axes(x), normalize(x, None, None, mean, variance, eps=eps)
    weighted = g * _along_channels(weight, x, 1)
    if mean.ndim == 1:
        dx = (weighted - _mean(weighted, axes) - unit * _mean(weighted * unit, axes)) / np.sqrt(
            _along_channels(variance, x) + eps
        )
    else:
        weighted, rows = (_by_group(values, mean.shape[1]) for values in (weighted, x))
        dx = layer_norm_backward(weighted, rows, None, mean, variance, eps=eps, rms=False, needs=(True,) * 3)[0]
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
