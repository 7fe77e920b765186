"""Derivatives of sampled functions, by finite differences."""

from collections.abc import Sequence
from typing import Any

from autodiff.core import Tensor, as_operand
from autodiff.errors import InputError
from autodiff.ops.declare import Dims, axes, axis, function
from autodiff.ops.reduce.scans import diff
from autodiff.ops.shape.joining import cat
from autodiff.ops.tensors.conversion import as_inexact


def _slopes(y: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """Along the last axis, the slope of the parabola through each point and its neighbours."""
    length = y.shape[-1]
    given = y.new_tensor(spacing) if isinstance(spacing, int | float) else as_operand(spacing)
    if length <= edge_order or given.shape not in ((), (length,)):
        raise InputError(f"gradient: {length} points are too few, or do not fit a spacing of shape {given.shape}")
    steps = (diff(given) if given.ndim else given.expand(length - 1)).to(y)
    chords = diff(y) / steps
    bends = diff(chords) / (steps[:-1] + steps[1:])
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * steps[0], last + bends[..., -1:] * steps[-1]
    return cat([first, chords[..., :-1] + bends * steps[:-1], last], -1)


@function(accumulates=True)
def gradient(input: Tensor, *, spacing: Any = None, dim: Dims = None, edge_order: int = 1) -> tuple[Tensor, ...]:
    """The slope along each axis `dim` (default: all) of a function sampled on a grid, each in the shape of `input`.

    `spacing` is one step (default: 1), or lists a step or the coordinates for each axis. Differences are central, and
    at the edges one-sided, of order 1 or 2.
    """
    y = as_inexact(input)
    axes(dim, y.ndim, "gradient")
    dims = range(y.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    dims = [axis(each, y.ndim, "gradient") for each in dims]
    spacings = spacing if isinstance(spacing, Sequence) else [1 if spacing is None else spacing] * len(dims)
    if len(spacings) != len(dims) or edge_order not in (1, 2):
        raise InputError(f"gradient: expected {len(dims)} spacings and edge_order 1 or 2, got {spacing}, {edge_order}")
    return tuple(_slopes(y.movedim(i, -1), h, edge_order).movedim(-1, i) for i, h in zip(dims, spacings, strict=True))
