"""NumPy's differences, integrals, interpolation, convolution and polynomials."""

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from autodiff.core import Tensor
from autodiff.kernels import tuning
from autodiff.numpy.forms import implements, only, operand, operands
from autodiff.ops import namespace as ops
from autodiff.ops.shape.padding import pad
from autodiff.ops.tensors.conversion import as_inexact


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    edge = list(np.shape(a))
    edge[axis] = 1
    parts = operands([part for part in (prepend, a, append) if part is not None] if n else [a])
    return ops.diff(ops.cat([part if part.ndim else part.expand(edge) for part in parts], axis), n, axis)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    heights = operand(y).movedim(axis, -1)
    widths = dx
    if x is not None:
        points = operand(x)
        widths = ops.diff(points if points.ndim == 1 else points.movedim(axis, -1))
    elif np.ndim(dx):
        widths = operand(dx)[(None,) * (heights.ndim - np.ndim(dx))].movedim(axis, -1)
    return ((heights[..., 1:] + heights[..., :-1]) * widths / 2).sum(-1)


@implements(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    only("edge_order", edge_order, 1, 2)
    y = as_inexact(operand(f))
    dims = range(y.ndim) if axis is None else normalize_axis_tuple(axis, y.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(dims)
    if len(spacings) != len(dims):
        raise TypeError(f"gradient: got {len(spacings)} spacings for {len(dims)} axes")
    slopes: Any = ops.gradient(y, spacing=[*map(operand, spacings)], dim=dims, edge_order=edge_order) if dims else ()
    return slopes[0] if len(slopes) == 1 else slopes


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Tensor:
    at, knots, values = operand(x).double(), operand(xp).double(), operand(fp)
    if knots.ndim != 1 or knots.shape != values.shape or not len(knots):
        raise ValueError(f"interp: xp and fp must be vectors of one length, got {knots.shape} and {values.shape}")
    values = values.to(np.promote_types(values.dtype, np.float64))
    # The last knot counts to the last interval, so that it has that interval's slope.
    lower = (ops.searchsorted(knots, at, right=True) - 1).clamp(0, max(len(knots) - 2, 0))
    upper = (lower + 1).clamp(max=len(knots) - 1)
    width = knots[upper] - knots[lower]
    share = ops.where(width == 0, 1, (at - knots[lower]) / width)
    inside = values[lower] + share * (values[upper] - values[lower])
    inside = ops.where(at < knots[0], values[0] if left is None else left, inside)
    return ops.where(at > knots[-1], values[-1] if right is None else right, inside)


def _vectors(name: str, *given: Any) -> list[Tensor]:
    vectors = [ops.atleast_1d(x) for x in operands(given)]
    if any(x.ndim != 1 or not len(x) for x in vectors):
        raise ValueError(f"{name}: expected vectors with elements, got shapes {[x.shape for x in vectors]}")
    return vectors


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    only("mode", mode, "full", "same", "valid")
    kernel, signal = sorted(_vectors("convolve", a, v), key=len)
    margin = len(kernel) - 1
    before, after = {"full": (margin, margin), "same": (margin - margin // 2, margin // 2), "valid": (0, 0)}[mode]
    padded, step = pad(signal, (before, after)), tuning.CONVOLVE_TAPS
    terms = (
        padded[i * step : i * step + len(padded) - margin + len(taps) - 1].unfold(0, len(taps), 1) @ taps
        for i, taps in enumerate(kernel.flip(0).split(step))
    )
    return functools.reduce(ops.add, terms)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    first, second = _vectors("correlate", a, v)
    if len(first) < len(second):  # NumPy swaps them, which moves the centre of "same"
        return _convolve(second.conj(), first.flip(0), mode).flip(0)
    return _convolve(first, second.conj().flip(0), mode)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Tensor:
    at = operand(x)
    total = ops.zeros_like(at)
    for coefficient in operand(p):
        total = total * at + coefficient
    return total


@implements(np.vander)
def _vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    (points,) = _vectors("vander", x)
    powers = np.arange(len(points) if N is None else N)
    return points[:, None] ** (powers if increasing else powers[::-1])
