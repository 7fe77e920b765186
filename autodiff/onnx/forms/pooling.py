"""Pooling and resizing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.kernels import Shuffle, Windows
from autodiff.kernels.stencils import Stretch
from autodiff.onnx.forms.indexing import padded
from autodiff.onnx.forms.table import form
from autodiff.onnx.graph import INT64, Value, where
from autodiff.onnx.sizes import has_sizes, is_size, pinned, same


def _sliding(x: Value, windows: Windows, lengths: Sequence[Any] | None, ceil_mode: bool | None) -> dict | None:
    """The attributes of ONNX's pooling, or None if the windows are adaptive and unlike each other."""
    axes = windows.axes
    if axes[0].kernel is None:
        if has_sizes((x.shape[2:], lengths)) or any(not axis.windows or axis.size % axis.windows for axis in axes):
            return None
        steps = [axis.size // axis.windows for axis in axes]
        return {"kernel_shape": steps, "strides": steps}
    _, _, kernel, strides, padding, dilations = zip(*(axes := pinned(axes)), strict=True)
    if ceil_mode is None:
        ceil_mode = any(axis.bounds()[1][-1] > axis.size + axis.padding for axis in axes)
    ends = padding
    if ceil_mode and not has_sizes(x.shape[2:]):
        # ONNX's checker counts a last window that would start in the padding, so leave none that is unread.
        reaches = [int(axis.bounds()[1][-1]) - axis.size for axis in axes]
        ends = tuple(min(max(reach, 0), width) for reach, width in zip(reaches, padding, strict=True))
        ceil_mode = any(reach > width for reach, width in zip(reaches, padding, strict=True))
    found = {"kernel_shape": kernel, "strides": strides, "pads": padding + ends, "ceil_mode": int(ceil_mode)}
    return found | {"dilations": dilations} if max(dilations) > 1 else found


def _pooled_shape(x: Value, windows: Windows) -> list[Any]:
    """ONNX's inference counts a last window that would start in the padding, unlike its runtimes."""
    return [
        *x.shape[:2],
        *(None if is_size(n) else axis.windows for n, axis in zip(x.shape[2:], windows.axes, strict=True)),
    ]


def _adaptive_bounds(x: Value, dim: int, count: Any) -> tuple[Value, Value]:
    """Where each of `count` windows starts and stops, as columns."""
    index, size = x.graph.arange(count).unsqueeze(1), x.shape[dim]
    return index * size / count, ((index + 1) * size + (count - 1)) / count


@form("avg_pool")
def _avg_pool(x: Value, *, windows: Windows, lengths: Any = None, ceil_mode: bool | None = None) -> Value:
    lengths = lengths or windows.output_shape
    if windows.axes[0].kernel is None and all(same(n, 1) for n in lengths):
        return x.op("GlobalAveragePool")
    if (attributes := _sliding(x, windows, lengths, ceil_mode)) is not None:
        counts = {"count_include_pad": int(windows.count_include_pad), "shape": _pooled_shape(x, windows)}
        means = x.op("AveragePool", **attributes, **counts)
        if windows.divisor_override is None:
            return means
        pinned(x.shape[2:])
        return means * (windows._replace(divisor_override=None).divisors() / windows.divisor_override)
    for dim, count in enumerate(lengths, 2):
        if not same(count, x.shape[dim]):
            (start, stop), places = _adaptive_bounds(x, dim, count), x.graph.arange(x.shape[dim])
            shares = x.like((places >= start) & (places < stop)) / (stop - start)
            x = x.moved(dim, -1).op("MatMul", shares.permute(1, 0)).moved(-1, dim)
    return x


@form("max_pool")
def _max_pool(x: Value, *, windows: Windows, lengths: Any = None, ceil_mode: bool | None = None) -> tuple:
    lengths, area = lengths or windows.output_shape, math.prod(x.shape[2:])
    if windows.axes[0].kernel is None and all(same(n, 1) for n in lengths):
        places = x.reshape(*x.shape[:2], area).op("ArgMax", axis=2)
        return x.op("GlobalMaxPool"), places.reshape(*x.shape[:2], *lengths)
    if (attributes := _sliding(x, windows, lengths, ceil_mode)) is not None:
        # Two nodes, since the one without positions is much faster, and the other is mostly unused.
        y = x.op("MaxPool", **attributes, shape=_pooled_shape(x, windows))
        return y, x.op("MaxPool", **attributes, outputs=2, shape=y.shape)[1].op("Mod", area)
    places = x.graph.arange(area).reshape(*x.shape[2:]).expand(*x.shape)
    for dim, count in reversed([*enumerate(lengths, 2)]):
        start, stop = _adaptive_bounds(x, dim, count)
        taps = start + x.graph.arange(x.shape[dim] // count + 2)
        x, places = (y.at(dim, where(taps < stop, taps, start)) for y in (x, places))
        best = x.op("ArgMax", axis=dim + 1)
        x, places = (y.op("GatherElements", best, axis=dim + 1).op("Squeeze", axes=[dim + 1]) for y in (x, places))
    return x, places


def _by_taps(x: Value, dim: int, stencil: Any, transposed: bool) -> Value:
    """A stencil of the example's sizes along one axis."""
    pinned(x.shape[dim])
    sources, weights = stencil.taps()
    sources = sources.clip(0, stencil.size - 1)
    if transposed:
        matrix = np.zeros((stencil.length, stencil.size))
        np.add.at(matrix, (np.arange(stencil.length)[:, None], sources), weights)
        return x.moved(dim, -1).op("MatMul", x.like(matrix)).moved(-1, dim)
    if sources.shape[1] == 1 and np.isin(weights, (0, 1)).all():
        wide = x if weights.all() else padded(x, widths=[(0, 1), *[(0, 0)] * (x.ndim - 1 - dim)])
        return wide.at(dim, np.where(weights, sources, stencil.size)[:, 0])
    return (x.at(dim, sources) * weights.reshape(weights.shape + (1,) * (x.ndim - 1 - dim))).reduce("Sum", [dim + 1])


def _nearest(x: Value, dim: int, stencil: Stretch, length: Any, scale: float | None) -> Value:
    """`Stretch.taps` for any sizes. ONNX's Resize rounds otherwise where a target lies on the edge of a pixel."""
    half, size = 0.5 if stencil.mode == "nearest-exact" else 0, x.shape[dim]
    step = x.graph.value(size / length if scale is None else 1 / scale, np.float32).to(np.float64)
    places = (((x.graph.arange(length).to(np.float64) + half) * step - half).to(np.float32) + half).to(INT64)
    return x.at(dim, where(places < size, places, size - 1))


@form("resample")
def _resample(x: Value, *, stencils: tuple, transposed: bool, lengths: Any = None, scales: Any = None) -> Value:
    first, sizes = stencils[0], x.shape[2:]
    is_plain = not transposed and all(type(s) is Stretch and not s.antialias and not s.fixed_point for s in stencils)
    if not is_plain or lengths is None or x.dtype.itemsize == 8:
        pinned(lengths)
        for dim, stencil in enumerate(pinned(stencils), 2):
            x = _by_taps(x, dim, stencil, transposed)
        return x
    if same(lengths, sizes) and not any(k != 1 for k in scales or ()):
        return x
    factors = [m // n for m, n in zip(lengths, sizes, strict=True)]
    is_whole = all(type(k) is int and same(k * n, m) for k, m, n in zip(factors, lengths, sizes, strict=True))
    is_whole = is_whole and list(scales or factors) == factors
    if first.mode.startswith("nearest"):
        if not is_whole:
            for dim, (stencil, length) in enumerate(zip(stencils, lengths, strict=True), 2):
                x = _nearest(x, dim, stencil, length, scales and scales[dim - 2])
            return x
        options = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    else:
        corners = "align_corners" if first.align_corners else "half_pixel"
        options = {"mode": first.mode, "coordinate_transformation_mode": corners}
    shape, nothing = [*x.shape[:2], *lengths], None if x.graph.opset >= 13 else x.graph.constant([], np.float32)
    if is_whole or (scales and not first.align_corners):
        by = x.graph.constant([1, 1, *(scales or factors)], np.float32)
        return x.op("Resize", nothing, by, shape=shape, **options)
    return x.op("Resize", nothing, nothing, shape, shape=shape, **options)


@form("shuffle")
def _shuffle(x: Value, *, moves: Shuffle) -> Value:
    (batch, channels, *sizes), (wanted, *after) = x.shape, moves.after
    if len(moves.block) == 2:
        return x.reshape(batch, *moves.block, *sizes).moved(1, 2).reshape(*x.shape)
    r = math.isqrt(max(channels, wanted) // min(channels, wanted))
    if wanted <= channels and x.is_float:
        return x.op("DepthToSpace", blocksize=r, mode="CRD", shape=[batch, wanted, *after])
    if wanted <= channels:
        return x.reshape(batch, wanted, r, r, *sizes).permute(0, 1, 4, 2, 5, 3).reshape(batch, wanted, *after)
    return x.reshape(batch, channels, after[0], r, after[1], r).permute(0, 1, 3, 5, 2, 4).reshape(batch, wanted, *after)
