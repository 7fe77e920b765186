"""Convolution: three primitives on one geometry, each differentiated by the other two.

Images of 16-bit floats may meet a float32 weight and bias, and keep their dtype. Their weight's gradient is float32.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from autodiff import kernels
from autodiff.core import Array, Tensor, primitive
from autodiff.kernels import Convolution
from autodiff.ops.neural.kept_weights import packed_for_conv
from autodiff.ops.reduce.reductions import _sum
from autodiff.ops.shape.view_primitives import batch_all


def _bias_gradient(g: Any) -> Any:
    return _sum(g, dims=(-g.ndim, *range(2 - g.ndim, 0)), keepdim=False)


@functools.lru_cache(maxsize=1024)
def _of_gradient(geometry: Convolution) -> Convolution:
    return geometry._replace(of_gradient=True)


def _per_channel(bias: Tensor, geometry: Convolution) -> Tensor:
    return bias.reshape(*bias.shape, *(1,) * len(geometry.kernel))


def _push(op: Callable, tangents: Sequence[Any], x: Tensor, weight: Tensor, geometry: Convolution) -> Tensor:
    dx, dw, db = tangents
    terms = [op(a, b, None, geometry=geometry) for a, b in ((dx, weight), (x, dw)) if a is not None and b is not None]
    terms += [] if db is None else [_per_channel(db, geometry)]
    return sum(terms[1:], terms[0]).to(x.dtype)


def _as_groups(x: Tensor) -> Tensor:
    """(B, N, C, ...) as (N, B * C, ...): each member of a batch becomes a group of channels."""
    return x.movedim(0, 1).flatten(1, 2)


def _batch(
    op: Callable, batched: Sequence[bool], x: Tensor, weight: Tensor, bias: Any, geometry: Convolution
) -> Tensor:
    if batched[2] or (batched[1] and bias is not None):
        if any(batched[:2]):
            y = _batch(op, (*batched[:2], False), x, weight, None, geometry)
        else:
            y = op(x, weight, None, geometry=geometry)
        return (y + _per_channel(bias.unsqueeze(-2), geometry)).to(y.dtype)
    if not batched[1]:
        return op(x.flatten(0, 1), weight, bias, geometry=geometry).unflatten(0, x.shape[:2])
    x, size = batch_all(batched[:2], (x, weight))[0], len(weight)
    y = op(_as_groups(x), weight.flatten(0, 1), None, geometry=geometry._replace(groups=geometry.groups * size))
    return y.unflatten(1, (size, -1)).movedim(1, 0)


@primitive(
    x=lambda g, weight, geometry: conv_transposed(g, weight, None, geometry=_of_gradient(geometry)),
    weight=lambda g, x, geometry: conv_weight(g, x, geometry=geometry),
    bias=_bias_gradient,
    on_arrays=True,
    tangent=lambda tangents, out, x, weight, bias, geometry: _push(conv, tangents, x, weight, geometry),
    batching=lambda *args, **options: _batch(conv, *args, **options),
)
def conv(x: Array, weight: Array, bias: Array | None, *, geometry: Convolution) -> Array:
    return kernels.conv(x, packed_for_conv(x, weight, geometry), bias, geometry=geometry)


@primitive(
    y=lambda g, weight, geometry: conv(g, weight, None, geometry=_of_gradient(geometry)),
    weight=lambda g, y, geometry: conv_weight(y, g, geometry=geometry),
    bias=_bias_gradient,
    on_arrays=True,
    tangent=lambda tangents, out, y, weight, bias, geometry: _push(conv_transposed, tangents, y, weight, geometry),
    batching=lambda *args, **options: _batch(conv_transposed, *args, **options),
)
def conv_transposed(y: Array, weight: Array, bias: Array | None, *, geometry: Convolution) -> Array:
    return kernels.conv_input_gradient(y, weight, bias, geometry=geometry)


def _batch_weight(batched: Sequence[bool], y: Tensor, x: Tensor, geometry: Convolution) -> Tensor:
    y, x = batch_all(batched, (y, x))
    grouped = geometry._replace(groups=geometry.groups * len(y))
    return conv_weight(_as_groups(y), _as_groups(x), geometry=grouped).unflatten(0, (len(y), -1))


@primitive(
    y=lambda g, x, geometry: conv(x, g, None, geometry=geometry),
    x=lambda g, y, geometry: conv_transposed(y, g, None, geometry=geometry),
    on_arrays=True,
    structure="bilinear",
    batching=_batch_weight,
)
def conv_weight(y: Array, x: Array, *, geometry: Convolution) -> Array:
    return kernels.conv_weight_gradient(y, x, geometry=geometry)
