"""Reading images between their pixels: grids and deformable convolution."""

import operator
from collections.abc import Sequence

import numpy as np

from autodiff.core import Tensor, as_operand
from autodiff.errors import InputError
from autodiff.ops.casting import listed
from autodiff.ops.declare import accumulating
from autodiff.ops.neural import resampling as ops
from autodiff.ops.shape.view_primitives import _reshape
from autodiff.ops.tensors.conversion import constant_on_device_of, operands_like

from .convolution import conv2d
from .spatial import Size, check_float, per_axis
from .unfolding import patches

__all__ = ["affine_grid", "deform_conv2d", "grid_sample"]


@listed
@accumulating(like="input")
def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """Read (N, C, H, W) at the (x, y) points of a grid (N, H', W', 2), giving (N, C, H', W'); likewise in 3-D.

    -1 and 1 are the outer edges of the image or, with `align_corners`, the centres of its outer pixels. `mode` is
    "bilinear", "nearest" or "bicubic"; `padding_mode` is "zeros", "border" or "reflection".
    """
    x = as_operand(input)
    check_float(x, "grid_sample")
    (grid,), sizes = operands_like(x, grid), x.shape[2:]
    has_pixels = len(sizes) in (2, 3) and 0 not in sizes
    if not has_pixels or grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (len(x), len(sizes)):
        raise InputError(
            f"grid_sample: expected (N, C, H, W) with a grid (N, H', W', 2), or (N, C, D, H, W) with a grid "
            f"(N, D', H', W', 3); got {x.shape} and {grid.shape}"
        )
    if mode not in ("bilinear", "nearest", "bicubic"):
        raise InputError(f"grid_sample: mode is 'bilinear', 'nearest' or 'bicubic', not {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise InputError(f"grid_sample: padding_mode is 'zeros', 'border' or 'reflection', not {padding_mode!r}")
    places = [
        (along + 1) * ((size - 1) / 2) if align_corners else (along + 1) * (size / 2) - 0.5
        for along, size in zip(grid.unbind(-1)[::-1], sizes, strict=True)
    ]
    corners = bool(align_corners)
    if mode == "bilinear" and len(sizes) == 2:
        rows, columns = (ops.apply_padding(*axis, padding_mode, corners) for axis in zip(places, sizes, strict=True))
        return ops.read_between(x, rows, columns)
    return ops.sample(x, places, mode, padding_mode, corners)


@listed
@accumulating
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid that has `grid_sample` apply the maps (N, 2, 3) to an output of `size` (N, C, H, W); likewise in 3-D."""
    theta, rank = as_operand(theta), len(size) - 2
    check_float(theta, "affine_grid")
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1):
        raise InputError(f"affine_grid: theta of shape {theta.shape} does not suit an output of size {tuple(size)}")
    sizes = per_axis(size[2:], rank, "affine_grid: size", 1)
    lines = [(2 * np.arange(n) + 1 - n) / (max(n - 1, 1) if align_corners else n) for n in sizes]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sizes)], -1, dtype=theta.dtype)
    return (constant_on_device_of(points.reshape(-1, rank + 1), theta) @ theta.mT).unflatten(1, sizes)


@accumulating(like="weight")
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = (1, 1),
    padding: Size = (0, 0),
    dilation: Size = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """`conv2d` of (N, C, H, W) with each tap moved by an offset (N, G * kH * kW * 2, H', W') of (dy, dx) pairs.

    Each of G groups of channels has its own offsets. A `mask` (N, G * kH * kW, H', W') scales the taps (version 2).
    """
    name, weight = "deform_conv2d", as_operand(weight)
    check_float(weight, name)
    x, offset, scales = operands_like(weight, input, offset, mask)
    if (x.ndim, offset.ndim, weight.ndim) != (4, 4, 4) or 0 in weight.shape or x.shape[1] % weight.shape[1]:
        raise InputError(
            f"{name}: input {x.shape}, offset {offset.shape} and weight {weight.shape} do not fit together"
        )
    down, across = patches(name, x.shape[2:], weight.shape[2:], dilation, padding, stride)
    (images, channels), taps, size = x.shape[:2], down.kernel * across.kernel, (down.windows, across.windows)
    sets = offset.shape[1] // (2 * taps)
    if not sets or channels % sets or offset.shape != (images, sets * taps * 2, *size):
        wanted = f"({images}, G * {2 * taps}, {size[0]}, {size[1]}), where G divides {channels}"
        raise InputError(f"{name}: expected an offset of shape {wanted}; got {offset.shape}")
    if scales is not None and scales.shape != (images, sets * taps, *size):
        raise InputError(f"{name}: expected a mask of shape {(images, sets * taps, *size)}, got {scales.shape}")

    # Points are numbered (N * G, H', W', kH, kW).
    moves = offset.reshape(images * sets, down.kernel, across.kernel, 2, *size).permute(3, 0, 4, 5, 1, 2)
    rest = operands_like(x, down.places()[:, None, :, None], across.places()[:, None, :])
    parts = _reshape(x, shape=(images * sets, channels // sets, *x.shape[2:]))
    values = ops.read_between(parts, *map(operator.add, moves, rest)).movedim(1, -1)
    values = _reshape(values, shape=(images, sets, *size, taps, channels // sets))
    if scales is not None:
        values = values * scales.unflatten(1, (sets, taps)).movedim(2, -1).unsqueeze(-1)
    # With each window's taps side by side, a plain convolution that strides over them does the rest.
    lines = _reshape(values.movedim(1, -2), shape=(images, size[0], size[1] * taps, channels)).movedim(-1, 1)
    return conv2d(lines, weight.flatten(2).unsqueeze(2), bias, (1, taps), groups=channels // weight.shape[1])
