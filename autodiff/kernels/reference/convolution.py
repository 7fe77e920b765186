"""Convolution and its two gradients, one tap of the kernel at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from autodiff.kernels.arrays import Array
from autodiff.kernels.reference.normalization import epilogue
from autodiff.kernels.windows import Convolution


def _taps(geometry: Convolution) -> Iterator[tuple[tuple, tuple]]:
    """For each tap: its index in the weight, and the index of the positions that it reads in the padded input."""
    for tap in np.ndindex(geometry.kernel):
        axes = zip(tap, geometry.dilation, geometry.stride, geometry.output_size, strict=True)
        yield (..., *tap), (..., *(slice(at * gap, at * gap + count * step, step) for at, gap, step, count in axes))


def _padded(x: Array, geometry: Convolution) -> Array:
    return np.pad(x, ((0, 0), (0, 0), *geometry.padding))


def _grouped(array: Array, axis: int, groups: int) -> Array:
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :])


def _with_bias(grouped: Array, bias: Array | None) -> Array:
    images, groups, channels, *size = grouped.shape
    result = grouped.reshape(images, groups * channels, *size)
    return result if bias is None else result + bias.reshape(-1, *[1] * len(size))


def conv(x: Array, weight: Array, bias: Array | None, *, geometry: Convolution) -> Array:
    """(N, C, *input_size), (K, C / groups, *kernel) and (K,) or None give (N, K, *output_size)."""
    x, weight = _grouped(_padded(x, geometry), 1, geometry.groups), _grouped(weight, 0, geometry.groups)
    y = np.zeros((len(x), *weight.shape[:2], *geometry.output_size), x.dtype)
    for tap, seen in _taps(geometry):
        y += np.einsum("ngc...,gkc->ngk...", x[seen], weight[tap])
    return _with_bias(y, bias)


def fused_conv(x: Array, weight: Array, bias: Any, *after: Any, geometry: Convolution, **options: Any) -> Array:
    """`conv`, and then `epilogue` with the operands `after`."""
    return epilogue(conv(x, weight, bias, geometry=geometry), *after, **options)


def conv_input_gradient(g: Array, weight: Array, bias: Array | None, *, geometry: Convolution) -> Array:
    """(N, K, *output_size), (K, C / groups, *kernel) and (C,) or None give (N, C, *input_size)."""
    g, weight = _grouped(g, 1, geometry.groups), _grouped(weight, 0, geometry.groups)
    axes = list(zip(geometry.input_size, geometry.padding, strict=True))
    dx = np.zeros((len(g), geometry.groups, weight.shape[2], *(size + sum(pads) for size, pads in axes)), g.dtype)
    for tap, seen in _taps(geometry):
        dx[seen] += np.einsum("ngk...,gkc->ngc...", g, weight[tap])
    inside: tuple = (..., *(slice(before, before + size) for size, (before, _) in axes))
    return _with_bias(dx[inside], bias)


def conv_weight_gradient(g: Array, x: Array, *, geometry: Convolution) -> Array:
    """(N, K, *output_size) and (N, C, *input_size) give (K, C / groups, *kernel)."""
    g, x = _grouped(g, 1, geometry.groups), _grouped(_padded(x, geometry), 1, geometry.groups)
    dw = np.zeros((*g.shape[1:3], x.shape[2], *geometry.kernel), g.dtype)
    space = "xyz"[: len(geometry.kernel)]
    for tap, seen in _taps(geometry):
        dw[tap] = np.einsum(f"ngk{space},ngc{space}->gkc", g, x[seen])
    return dw.reshape(geometry.groups * g.shape[2], *dw.shape[2:])
