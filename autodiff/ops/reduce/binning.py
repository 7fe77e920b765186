"""Reductions over the bins of a histogram, and over consecutive segments."""

import builtins
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from autodiff import dtypes
from autodiff.core import Operand, Tensor, as_operand
from autodiff.errors import InputError
from autodiff.ops import declare
from autodiff.ops.declare import export, function, op, require
from autodiff.ops.index.searching import searchsorted
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.shape.padding import pad
from autodiff.ops.tensors.conversion import as_inexact
from autodiff.ops.tensors.creation import arange, linspace


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Any


def _edges(values: Tensor, bins: Any, bounds: Sequence[float] | None) -> Tensor:
    """The edges of the bins for a vector of values: `bins` itself, or those of so many equal bins."""
    if not isinstance(bins, Sequence) and not getattr(bins, "ndim", 0):
        low, high = bounds or ((values.min().item(), values.max().item()) if len(values) else (0, 1))
        low, high = (low - 0.5, high + 0.5) if low == high else (low, high)
        if bins < 1 or not -math.inf < low < high < math.inf:
            raise InputError(f"histogram: cannot divide [{low}, {high}] into {bins} bins")
        return linspace(low, high, bins + 1, dtype=values.dtype, device=values.device)
    edges = as_operand(bins).detach().to(values, copy=True)
    if edges.ndim != 1 or len(edges) < 2 or bounds:
        raise InputError(f"histogram: expected a vector of two or more edges and no range, got shape {edges.shape}")
    require(edges[1:] >= edges[:-1], edges[1:], "histogram: the edges must not fall")
    return edges


@function
def histogramdd(
    input: Tensor,
    bins: int | Sequence[Any],
    *,
    range: Sequence[float] | None = None,
    weight: Operand | None = None,
    density: bool = False,
) -> Histogram:
    """The counts of points (..., D) in a grid of D axes, and the edges along each. Only `weight` has a gradient.

    `bins` has a count or the edges for each axis, or is one count for all. `range` lists (low, high) for each in turn.
    """
    if input.ndim < 2:
        raise InputError(f"histogramdd: expected points of shape (..., D), got {input.shape}")
    points = as_inexact(input.detach()).flatten(0, -2)
    count, rank = points.shape
    bins = bins if isinstance(bins, Sequence) else [bins] * rank
    weight = points.new_ones(input.shape[:-1], dtype=dtypes.int64) if weight is None else as_operand(weight)
    if len(bins) != rank or weight.shape != input.shape[:-1] or (range is not None and len(range) != 2 * rank):
        raise InputError(f"histogram: bins, range or weights {weight.shape} do not fit points of shape {input.shape}")
    edges = [_edges(points[:, i], bins[i], range and range[2 * i : 2 * i + 2]) for i in builtins.range(rank)]
    cells, volumes = points.new_zeros(count, dtype=dtypes.int64), points.new_ones(())
    is_inside = cells == 0
    for values, cuts in zip(points.unbind(1), edges, strict=True):
        # The last bin includes its upper edge.
        cells = cells * (len(cuts) - 1) + searchsorted(cuts[1:-1], values, right=True)
        is_inside = (values >= cuts[0]) & (values <= cuts[-1]) & is_inside
        volumes = volumes[..., None] * (cuts[1:] - cuts[:-1])
    counts = weight.new_zeros(volumes.numel()).index_add(0, cells, where(is_inside, weight.reshape(-1), 0))
    counts = counts.to(points.dtype).reshape(volumes.shape)
    return Histogram(counts / counts.sum() / volumes if density else counts, tuple(edges))


@op
def histogram(
    input: Tensor,
    bins: Operand = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Operand | None = None,
    density: bool = False,
) -> Histogram:
    """The counts (n,) of the elements in n bins, and the n + 1 edges. Only `weight` has a gradient.

    `bins` is the edges, or the number of equal parts of `range`, which by default spans the elements.
    """
    weight = None if weight is None else as_operand(weight).reshape(-1)
    counts, (edges,) = histogramdd(input.reshape(-1, 1), [bins], range=range, weight=weight, density=density)
    return Histogram(counts, edges)


_EMPTY_SEGMENT = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}


@export
def segment_reduce(
    data: Operand,
    reduce: str,
    *,
    lengths: Operand | None = None,
    offsets: Operand | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    """The "sum", "mean", "prod", "max" or "min" of each of S consecutive segments along `axis`, starting at `initial`.

    Give their `lengths` (..., S) or their `offsets` (..., S + 1), whose leading axes are those of `data` before `axis`.
    """
    data = as_inexact(data)
    dim = declare.axis(axis, data.ndim, "segment_reduce")
    reduce = {"amax": "max", "amin": "min"}.get(reduce, reduce)
    if reduce not in _EMPTY_SEGMENT or (lengths is None) == (offsets is None):
        raise InputError(f"segment_reduce: expected one of {list(_EMPTY_SEGMENT)}, and either lengths or offsets")
    cuts = pad(as_operand(lengths).cumsum(-1), (1, 0)) if offsets is None else as_operand(offsets)
    if cuts.shape[:-1] != data.shape[:dim] or not cuts.ndim:
        raise InputError(f"segment_reduce: segments of shape {cuts.shape} do not fit axis {axis} of {data.shape}")
    counts, size = cuts[..., 1:] - cuts[..., :-1], data.shape[dim]
    require(counts >= 0, counts, "segment_reduce: a segment cannot have a negative length")
    fits = cuts[..., -1] == size if offsets is None and not unsafe else cuts[..., -1] <= size
    require(fits, cuts[..., -1], f"segment_reduce: the segments must end at {size}")
    # Two more segments, the first and the last, take what lies outside the offsets.
    segments = searchsorted(cuts, arange(size, device=data.device).expand(data.shape[: dim + 1]), right=True)
    trailing = (..., *[None] * (data.ndim - dim - 1))
    shape = (*data.shape[:dim], counts.shape[-1] + 2, *data.shape[dim + 1 :])
    start = data.new_full(shape, _EMPTY_SEGMENT[reduce] if initial is None else initial)
    how = {"mean": "sum", "max": "amax", "min": "amin"}.get(reduce, reduce)
    result = start.scatter_reduce(dim, segments[trailing].expand(data.shape), data, how).narrow(dim, 1, shape[dim] - 2)
    return result / counts[trailing].clamp(min=int(initial is not None)) if reduce == "mean" else result.clone()
