"""Pooling, over sliding or adaptive windows."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import autodiff as ad
from autodiff import dtypes
from autodiff.core import Tensor, as_operand
from autodiff.errors import InputError
from autodiff.graph.deferral import pooled
from autodiff.kernels import Windows
from autodiff.kernels.windows import adaptive_windows, sliding_windows
from autodiff.ops.declare import accumulating, require
from autodiff.ops.neural import pooling as ops

from .spatial import Size, check_float, each_rank, hashable, per_axis

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool1d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool2d_with_indices",
    "adaptive_max_pool3d", "adaptive_max_pool3d_with_indices", "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "fractional_max_pool2d", "fractional_max_pool2d_with_indices", "fractional_max_pool3d",
    "fractional_max_pool3d_with_indices", "lp_pool1d", "lp_pool2d", "lp_pool3d", "max_pool1d",
    "max_pool1d_with_indices", "max_pool2d", "max_pool2d_with_indices", "max_pool3d", "max_pool3d_with_indices",
    "spatial_pyramid_pool", "stochastic_pool1d", "stochastic_pool2d", "stochastic_pool3d",
]  # fmt: skip

# None keeps an axis as it is.
OutputSize = int | Sequence[int | None]


@functools.lru_cache(maxsize=1024)
def _checked_windows(
    name: str, size: tuple, kernel: Size, stride: Size | None, padding: Size, dilation: Size, **options: Any
) -> Windows:
    settings = {
        "kernel_size": kernel,
        "stride": kernel if stride is None or (type(stride) is tuple and not stride) else stride,
        "padding": padding,
        "dilation": dilation,
    }
    return sliding_windows(
        size, *(per_axis(value, len(size), f"{name}: {key}") for key, value in settings.items()), **options
    )


def sliding(name: str, x: Tensor, *settings: Size | None, **options: Any) -> Windows:
    """The windows of (kernel_size, stride, padding, dilation) over x."""
    check_float(x, name)
    return _checked_windows(name, x.shape[2:], *map(hashable, settings), **options)


def _adaptive(name: str, x: Tensor, output_size: OutputSize) -> Windows:
    check_float(x, name)
    size = x.shape[2:]
    if isinstance(output_size, Sequence) and len(output_size) == len(size):
        output_size = [have if want is None else want for have, want in zip(size, output_size, strict=True)]
    return adaptive_windows(size, per_axis(output_size, len(size), f"{name}: output_size"))


def _largest(x: Tensor, windows: Windows, return_indices: bool) -> Any:
    if not return_indices:
        return pooled(x, windows)
    y, positions = ops.max_pool(x, windows=windows)
    return y, positions.long()


def _pool_max(
    name: str,
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest value in each window of (N, C, *size); the stride defaults to the kernel size.

    The first of equals takes the gradient, and NaN wins. `return_indices` adds the winners' flat spatial positions.
    """
    if input._array.dtype in dtypes.INTEGER:
        require(input.double().to(input) == input, input, f"{name}: whole numbers must be exact in float64")
        y, positions = _pool_max(name, input.double(), kernel_size, stride, padding, dilation, ceil_mode, True)
        return (y.to(input), positions) if return_indices else y.to(input)
    windows = sliding(name, input, kernel_size, stride, padding, dilation, ceil_mode=ceil_mode)
    return _largest(input, windows, return_indices)


def _pool_avg(
    name: str,
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of (N, C, *size); the stride defaults to the kernel size."""
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return ops.avg_pool(input, windows=sliding(name, input, kernel_size, stride, padding, 1, **options))


def _pool_adaptive_max(name: str, input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Max pooling of (N, C, *size) to (N, C, *output_size); None keeps an axis as it is."""
    return _largest(input, _adaptive(name, input, output_size), return_indices)


def _pool_adaptive_avg(name: str, input: Tensor, output_size: OutputSize) -> Tensor:
    """Average pooling of (N, C, *size) to (N, C, *output_size); None keeps an axis as it is."""
    rank = input._array.ndim - 2
    is_global = type(output_size) in (int, tuple, list) and hashable(output_size) in (1, (1,) * rank)
    # A mean takes any layout and size as it is, and its gradient is a view.
    if is_global and input._array.size:
        check_float(input, name)
        return input.mean(tuple(range(2, 2 + rank)), True)
    return ops.avg_pool(input, windows=_adaptive(name, input, output_size))


@accumulating
def _pool_power(
    name: str, input: Tensor, norm_type: float, kernel_size: Size, stride: Size | None = None, ceil_mode: bool = False
) -> Tensor:
    """(sum of x ** p) ** (1 / p) over each window of (N, C, *size). Where the sum is 0, so is the gradient."""
    windows = sliding(name, input, kernel_size, stride, 0, 1, ceil_mode=ceil_mode)
    if not norm_type:
        raise InputError(f"{name}: norm_type must not be 0")
    if math.isinf(norm_type):
        sign = math.copysign(1, norm_type)
        return sign * ops.max_pool(sign * input.abs(), windows=windows)[0]
    sums = ops.avg_pool(input**norm_type, windows=windows) * math.prod(axis.kernel or 1 for axis in windows.axes)
    return sums if norm_type == 1 else ad.where(sums == 0, 0, sums ** (1 / norm_type))


@accumulating
def _pool_stochastic(
    name: str, input: Tensor, kernel_size: Size, stride: Size | None = None, padding: Size = 0, training: bool = True
) -> Tensor:
    """From each window of (N, C, *size), one value drawn in proportion to its size; out of training, the expectation.

    Negative values count as 0.
    """
    windows, x = sliding(name, input, kernel_size, stride, padding, 1, divisor_override=1), input.relu()
    if not training:
        sums = ops.avg_pool(x, windows=windows)
        return ops.avg_pool(x * x, windows=windows) / ad.where(sums == 0, 1, sums)
    # Of exponential clocks that run at rates x, each is the first to ring with probability x / sum(x).
    clocks = -(-ad.rand_like(x)).log1p() + ad.finfo(x.dtype).tiny
    return ops.at_positions(x, ops.max_pool(x.detach() / clocks, windows=windows)[1])


def _fractional_starts(size: int, kernel: int, count: int, shift: Tensor) -> Tensor:
    """Where `count` windows start along one axis, as (N, C, count), for a random `shift` (N, C, 1) in [0, 1)."""
    step = (size - kernel) / max(count - 1, 1)
    starts = ((ad.arange(count, device=shift.device) + shift) * step).long() - (shift * step).long()
    starts[..., -1] = size - kernel
    return starts


def _pool_fractional(
    name: str,
    input: Tensor,
    kernel_size: Size,
    output_size: Size | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """Max pooling of (N, C, *size) to `output_size`, or by `output_ratio`, in windows at random uneven steps."""
    size, rank = input.shape[2:], input.ndim - 2
    if output_size is None:
        if output_ratio is None:
            raise InputError(f"{name}: give output_size or output_ratio")
        ratios = output_ratio if isinstance(output_ratio, Sequence) else [output_ratio] * rank
        output_size = [int(length * ratio) for length, ratio in zip(size, ratios, strict=True)]
    kernel, counts = (
        per_axis(kernel_size, rank, f"{name}: kernel_size", 1),
        per_axis(output_size, rank, f"{name}: output_size", 1),
    )
    if any(count + taps - 1 > length for count, taps, length in zip(counts, kernel, size, strict=True)):
        raise InputError(f"{name}: {counts} windows of {kernel} do not fit in {size}")
    shifts = ad.rand(*input.shape[:2], rank, device=input.device) if _random_samples is None else _random_samples
    shifts = shifts.flip(-1) if rank == 2 else shifts  # in two dimensions, PyTorch takes the width's first
    # The flat position of each window's first element (N, C, windows), and of the others relative to it.
    corners, offsets = (
        ad.zeros(1, dtype=ad.int64, device=input.device),
        ad.zeros(1, dtype=ad.int64, device=input.device),
    )
    for length, taps, count, shift in zip(size, kernel, counts, shifts.split(1, -1), strict=True):
        corners = (corners[..., None] * length + _fractional_starts(length, taps, count, shift)[..., None, :]).flatten(
            -2
        )
        offsets = (offsets[:, None] * length + ad.arange(taps, device=input.device)).flatten()
    positions = corners[..., None] + offsets
    y, winners = input.flatten(2).gather(2, positions.flatten(2)).reshape(positions.shape).max(-1)
    y = y.unflatten(2, counts)
    return (y, (corners + offsets[winners]).reshape(y.shape)) if return_indices else y


def _with_indices(pool: Callable) -> Callable[..., tuple[Tensor, Tensor]]:
    signature = inspect.signature(pool)

    @functools.wraps(pool)
    def pool_with_indices(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return pool(**signature.bind(*args, **kwargs).arguments | {"return_indices": True})

    pool_with_indices.__name__ = pool_with_indices.__qualname__ = f"{pool.__name__}_with_indices"
    pool_with_indices.__doc__ = f"`{pool.__name__}`, and the flat positions of the largest values."
    return pool_with_indices


def spatial_pyramid_pool(input: Tensor, levels: Sequence[int] = (1, 2, 4), mode: str = "max") -> Tensor:
    """Pool (N, C, *size) over an n by n grid for each n in `levels`, by "max" or "avg", and join the flat results.

    For images that is (N, C * sum(n * n)), whatever their size.
    """
    name, x = "spatial_pyramid_pool", as_operand(input)
    if not 3 <= x.ndim <= 5 or mode not in ("max", "avg") or not levels:
        raise InputError(
            f"{name}: expected (N, C, *size), levels and 'max' or 'avg'; got {x.shape}, {levels}, {mode!r}"
        )
    grids = [_adaptive(name, x, level) for level in levels]
    pooled = [ops.max_pool(x, windows=grid)[0] if mode == "max" else ops.avg_pool(x, windows=grid) for grid in grids]
    return ad.cat([level.flatten(1) for level in pooled], 1)


max_pool1d, max_pool2d, max_pool3d = each_rank(_pool_max, "max_pool{}d")
avg_pool1d, avg_pool2d, avg_pool3d = each_rank(_pool_avg, "avg_pool{}d")
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = each_rank(_pool_adaptive_max, "adaptive_max_pool{}d")
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = each_rank(_pool_adaptive_avg, "adaptive_avg_pool{}d")
lp_pool1d, lp_pool2d, lp_pool3d = each_rank(_pool_power, "lp_pool{}d")
stochastic_pool1d, stochastic_pool2d, stochastic_pool3d = each_rank(_pool_stochastic, "stochastic_pool{}d")
fractional_max_pool2d, fractional_max_pool3d = each_rank(_pool_fractional, "fractional_max_pool{}d")[1:]
max_pool1d_with_indices = _with_indices(max_pool1d)
max_pool2d_with_indices = _with_indices(max_pool2d)
max_pool3d_with_indices = _with_indices(max_pool3d)
adaptive_max_pool1d_with_indices = _with_indices(adaptive_max_pool1d)
adaptive_max_pool2d_with_indices = _with_indices(adaptive_max_pool2d)
adaptive_max_pool3d_with_indices = _with_indices(adaptive_max_pool3d)
fractional_max_pool2d_with_indices = _with_indices(fractional_max_pool2d)
fractional_max_pool3d_with_indices = _with_indices(fractional_max_pool3d)
