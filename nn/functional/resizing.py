"""Resizing by interpolation."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from autodiff import Tensor, dtypes
from autodiff.core import as_operand, wrap
from autodiff.errors import InputError
from autodiff.kernels.stencils import Stretch
from autodiff.ops.neural import resampling as ops

from .pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
from .spatial import Size, check_float, hashable, per_axis

__all__ = ["interpolate", "upsample", "upsample_bilinear", "upsample_nearest"]

Scale = float | Sequence[float]
# For each mode: the filter along one axis, and the number of spatial axes if it takes only one number.
_MODES = {
    "nearest": ("nearest", None),
    "nearest-exact": ("nearest-exact", None),
    "area": ("area", None),
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
}


def _scales(scale_factor: Scale, rank: int) -> tuple[float, ...]:
    scales = tuple(map(float, scale_factor)) if isinstance(scale_factor, Sequence) else (float(scale_factor),) * rank
    if len(scales) != rank or not all(0 < scale < math.inf for scale in scales):
        raise InputError(f"interpolate: scale_factor must be a positive number, or {rank} of them; got {scale_factor}")
    return scales


@functools.lru_cache(maxsize=1024)
def _stretches(
    shape: tuple, size: Any, scale_factor: Any, mode: str, align_corners: Any, recompute: Any, antialias: bool
) -> tuple[Stretch, ...]:
    if mode not in _MODES:
        raise InputError(f"interpolate: mode must be one of {list(_MODES)}, got {mode!r}")
    (kind, only_rank), have, rank = _MODES[mode], shape[2:], len(shape) - 2
    if not 1 <= rank <= 3 or only_rank not in (None, rank) or min(have) < 1:
        axes = only_rank or "1 to 3"
        raise InputError(f"interpolate: mode {mode!r} takes (N, C) and {axes} spatial axes, none empty; got {shape}")
    if (size is None) == (scale_factor is None) or (recompute and size is not None):
        raise InputError("interpolate: give either size, or scale_factor and perhaps recompute_scale_factor")
    if align_corners is not None and only_rank is None:
        raise InputError(f"interpolate: mode {mode!r} takes no align_corners")
    if antialias and only_rank != 2:
        raise InputError(f"interpolate: antialias needs mode 'bilinear' or 'bicubic', got {mode!r}")
    if size is None:
        scales = _scales(scale_factor, rank)
        size = tuple(math.floor(n * scale) for n, scale in zip(have, scales, strict=True))
    want = per_axis(size, rank, "interpolate: the output's size", 1)
    if align_corners:
        steps = [(n - 1) / (m - 1) if m > 1 else 0 for n, m in zip(have, want, strict=True)]
    elif scale_factor is None or recompute:
        steps = [n / m for n, m in zip(have, want, strict=True)]
    else:
        steps = [1 / scale for scale in scales]
    return tuple(Stretch(*axis, kind, bool(align_corners), antialias) for axis in zip(have, want, steps, strict=True))


@functools.lru_cache(maxsize=1024)
def _for_levels(stencil: Stretch) -> Stretch:
    return _unchanged(stencil.size) if stencil.size == stencil.length else stencil._replace(fixed_point=True)


def _unchanged(size: int) -> Stretch:
    return Stretch(size, size, 1, "nearest")


def _resized_levels(x: Tensor, down: Stretch, across: Stretch) -> Tensor:
    """A uint8 image, resized across and then down, and rounded after each. Only the CPU has a kernel for that."""
    if x.is_cpu:
        return ops.resample(x, stencils=(down, across), transposed=False)
    levels = x.to(dtypes.float32)
    for stencils in (_unchanged(down.size), across), (down, _unchanged(across.length)):
        levels = (ops.resample(levels, stencils=stencils, transposed=False) + 0.5).floor().clamp(0, 255)
    return levels.to(dtypes.uint8)


def interpolate(
    input: Tensor,
    size: Size | None = None,
    scale_factor: Scale | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize (N, C, *spatial) to (N, C, *size), or by `scale_factor`, rounding the size down.

    `mode` is "nearest", "nearest-exact" (from pixel centres), "area", "linear", "bilinear", "trilinear" or "bicubic".
    `align_corners` matches the centres of the corner pixels rather than their outer edges. `antialias` widens the
    filter when shrinking. The nearest modes take any dtype, so they serve for label maps. "bilinear" and
    "bicubic" also take uint8.
    """
    x, options = as_operand(input), (mode, align_corners, recompute_scale_factor, antialias)
    stencils = _stretches(x.shape, hashable(size), hashable(scale_factor), *options)
    if mode.startswith("nearest") and x.dtype not in dtypes.LAYER_FLOATS:
        for dim, stencil in enumerate(stencils, 2):
            x = x.index_select(dim, wrap(stencil.taps()[0][:, 0]))
        return x
    if x.dtype == dtypes.uint8 and mode in ("bilinear", "bicubic"):
        return _resized_levels(x, *map(_for_levels, stencils))
    check_float(x, "interpolate")
    if mode == "area":
        pool = (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[x.ndim - 3]
        return pool(x, [stencil.length for stencil in stencils])
    return ops.resample(x, stencils=stencils, transposed=False)


upsample = interpolate


def upsample_nearest(input: Tensor, size: Size | None = None, scale_factor: Scale | None = None) -> Tensor:
    """An older spelling of `interpolate`."""
    return interpolate(input, size, scale_factor)


def upsample_bilinear(input: Tensor, size: Size | None = None, scale_factor: Scale | None = None) -> Tensor:
    """An older spelling of `interpolate` with mode="bilinear" and align_corners=True."""
    return interpolate(input, size, scale_factor, "bilinear", True)
