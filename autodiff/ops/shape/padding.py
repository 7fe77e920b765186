"""Padding the last axes of a tensor, with a constant or with its own elements."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.coercion import to_array
from autodiff.core import Tensor, primitive
from autodiff.kernels.reference.joining import interior
from autodiff.ops.declare import Scalar, function, sizes
from autodiff.ops.shape.joining import cat
from autodiff.ops.shape.views import along, basic_index

# (before, after) for each of the last axes, in their order.
Widths = tuple[tuple[int, int], ...]


@primitive(
    x=lambda g, widths: basic_index(g, key=interior(widths)),
    tangent=lambda tangents, out, x, widths, value: _pad_constant(tangents[0], widths=widths, value=0),
    batching="broadcast",
    on_arrays=True,
)
def _pad_constant(x: np.ndarray, *, widths: Widths, value: Any) -> np.ndarray:
    return kernels.pad(x, x.dtype.type(value), widths=widths)


def _extend(x: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    """Pad one axis with the tensor's own elements."""
    length, widest = x.shape[dim], max(before, after)
    if not length or (mode != "replicate" and widest > length - (mode == "reflect")):
        raise ValueError(f"pad: dim {dim} of shape {x.shape} is too short for {mode} padding of {widest}")

    def margin(width: int, at_start: bool) -> Tensor:
        if mode == "circular":
            return x.narrow(dim, length - width if at_start else 0, width)
        if mode == "reflect":
            return x.narrow(dim, 1 if at_start else length - 1 - width, width)[along(dim, slice(None, None, -1))]
        shape = list(x.shape)
        shape[dim] = width
        return x.narrow(dim, 0 if at_start else -1, 1).expand(shape)

    return cat([margin(before, True), x, margin(after, False)], dim)


@functools.lru_cache(maxsize=256)
def _added_and_cut(given: tuple[int, ...]) -> tuple[Widths, Widths]:
    """What the positive widths add; and what the negative ones remove, which is () if there are none."""
    widths = list(zip(given[::2], given[1::2], strict=True))[::-1]
    added, cuts = (tuple((max(sign * before, 0), max(sign * after, 0)) for before, after in widths) for sign in (1, -1))
    return added, cuts if any(map(any, cuts)) else ()


def _crop(x: Tensor, cuts: Widths) -> Tensor:
    if not cuts:
        return x
    if any(sum(cut) > x.shape[dim] for dim, cut in enumerate(cuts, -len(cuts))):
        raise ValueError(f"pad: cannot remove {list(cuts)} from the last axes of shape {x.shape}")
    return basic_index(x, key=interior(cuts))


@function
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Scalar | None = None) -> Tensor:
    """Lengthen the last axes: `pad` is (before, after) for the last axis, then for the one before it, and so on.

    A negative width removes elements. `mode` is "constant" (`value`, default 0), "reflect" (a mirror image that leaves
    out the edge), "replicate" (the edge, repeated) or "circular" (the far end).
    """
    given = sizes((pad,), "pad")
    if len(given) % 2 or len(given) > 2 * input.ndim:
        raise ValueError(f"pad: expected two widths for each of the last axes of shape {input.shape}, got {given}")
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise ValueError(f"pad: mode is 'constant', 'reflect', 'replicate' or 'circular', not {mode!r}")
    added, cuts = _added_and_cut(given)
    if mode == "constant":
        number = 0 if value is None else to_array(value or 0, input.dtype).item()
        return _pad_constant(_crop(input, cuts) if cuts else input, widths=added, value=number)
    if value:
        raise ValueError(f"pad: {mode} padding takes no value, got {value}")
    # As in PyTorch, circular padding wraps what is left after cropping, and the other two crop last.
    result = _crop(input, cuts) if mode == "circular" else input
    for dim, (before, after) in enumerate(added, -len(added)):
        if before or after:
            result = _extend(result, dim, before, after, mode)
    result = result if mode == "circular" else _crop(result, cuts)
    return result.clone() if result is input or cuts else result
