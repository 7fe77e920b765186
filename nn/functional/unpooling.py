"""Unpooling: back to the size from before max or average pooling."""

import math
from collections.abc import Sequence

import autodiff as ad
from autodiff.core import Tensor, as_operand
from autodiff.errors import InputError
from autodiff.kernels import Windows
from autodiff.ops.neural import pooling as ops

from .pooling import sliding
from .spatial import Size, check_float, each_rank, per_axis

__all__ = ["avg_unpool1d", "avg_unpool2d", "avg_unpool3d", "max_unpool1d", "max_unpool2d", "max_unpool3d"]


def _unpooled_size(
    name: str, x: Tensor, kernel: Size, stride: Size | None, padding: Size, wanted: Size | None
) -> tuple:
    rank = x.ndim - 2
    kernel, padding = per_axis(kernel, rank, f"{name}: kernel_size", 1), per_axis(padding, rank, f"{name}: padding")
    stride = per_axis(kernel if stride is None else stride, rank, f"{name}: stride", 1)
    axes = zip(x.shape[2:], kernel, stride, padding, strict=True)
    usual = tuple((n - 1) * step + taps - 2 * margin for n, taps, step, margin in axes)
    wanted = wanted[-rank:] if isinstance(wanted, Sequence) else wanted
    size = per_axis(usual if wanted is None else wanted, rank, f"{name}: output_size", 1)
    if any(abs(n - m) >= step for n, m, step in zip(size, usual, stride, strict=True)):
        raise InputError(f"{name}: output_size {size} must differ from {usual} by less than the stride {stride}")
    return size


def _unpool_max(
    name: str,
    input: Tensor,
    indices: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Size | None = None,
) -> Tensor:
    """Put each value of (N, C, *size) at the position that max pooling returned in `indices`, with zeros elsewhere."""
    size, indices = _unpooled_size(name, input, kernel_size, stride, padding, output_size), as_operand(indices)
    if input.shape not in (indices.shape, (1, *indices.shape)):
        raise InputError(f"{name}: the indices have shape {indices.shape}, but the input has {input.shape}")
    blank = input.new_zeros(*input.shape[:2], math.prod(size))
    return blank.scatter(2, indices.reshape(input.shape).flatten(2), input.flatten(2)).unflatten(2, size)


def _unpool_avg(
    name: str,
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Size | None = None,
) -> Tensor:
    """Copy each value of (N, C, *size) across the window that it was pooled from. Overlapping windows add up."""
    check_float(input, name)
    size = _unpooled_size(name, input, kernel_size, stride, padding, output_size)
    model = ad.zeros(0, 0, *size, dtype=input.dtype)
    axes = sliding(name, model, kernel_size, stride, padding, 1, ceil_mode=True).axes
    counted = tuple(axis._replace(windows=n) for axis, n in zip(axes, input.shape[2:], strict=True))
    if any(axis.taps()[1].min(initial=1) < 1 for axis in counted):
        raise InputError(f"{name}: pooling a size of {size} cannot give {input.shape[2:]}")
    return ops.avg_pool_transposed(input, windows=Windows(counted, divisor_override=1))


max_unpool1d, max_unpool2d, max_unpool3d = each_rank(_unpool_max, "max_unpool{}d")
avg_unpool1d, avg_unpool2d, avg_unpool3d = each_rank(_unpool_avg, "avg_unpool{}d")
