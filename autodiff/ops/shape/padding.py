"""Padding the last axes of a tensor, with a constant or with its own elements."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.coercion import to_array
from autodiff.core import Tensor, primitive, sum_to
from autodiff.errors import InputError
from autodiff.kernels.reference.joining import interior
from autodiff.kernels.strided import padded_shape
from autodiff.ops.casting import widened
from autodiff.ops.declare import Scalar, function, sizes
from autodiff.ops.shape.view_primitives import basic_index, empty_for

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


@functools.lru_cache(maxsize=256)
def _margins(shape: tuple[int, ...], widths: Widths, mode: str) -> list[tuple]:
    """For last axes of `shape`, once padded: each margin, and the part that it repeats, in the order of filling."""
    found, inside = [], interior(widths)[1:]
    for at, (length, (before, after)) in enumerate(zip(shape, widths, strict=True)):
        end, dim = before + length, at - len(widths)
        room = math.inf if length and mode == "replicate" else max(length - (mode == "reflect"), 0)
        if (widest := max(before, after)) > room:
            raise InputError(f"pad: dim {dim}, of length {length}, is too short for {mode} padding of {widest}")
        sources = {
            "circular": (slice(length, end), slice(before, before + after)),
            "reflect": (slice(2 * before, before, -1), slice(-after - 2, -2 * after - 2, -1)),
            "replicate": (slice(before, before + 1), slice(end - 1, end)),
        }[mode]
        for width, *pair in zip((before, after), (slice(before), slice(end, None)), sources, strict=True):
            found += [tuple((..., part, *inside[at + 1 :]) for part in pair)] * (width > 0)
    return found


@primitive(
    x=lambda g, widths, mode: _fold_margins(g, widths=widths, mode=mode),
    structure="linear",
    batching="broadcast",
    on_arrays=True,
)
def _pad_with_own(x: np.ndarray, *, widths: Widths, mode: str) -> np.ndarray:
    margins, result = _margins(x.shape[-len(widths) :], widths, mode), empty_for(x, padded_shape(x, widths))
    kernels.copy_into(result[interior(widths)], x)
    for margin, source in margins:
        kernels.copy_into(result[margin], kernels.copy(result[source]))
    return result


@primitive(
    x=lambda g, widths, mode: _pad_with_own(g, widths=widths, mode=mode),
    structure="linear",
    batching="broadcast",
    on_arrays=True,
)
def _fold_margins(x: np.ndarray, *, widths: Widths, mode: str) -> np.ndarray:
    """The transpose of `_pad_with_own`: each margin is added to the part that it repeats, and dropped."""
    total = kernels.copy(x)
    inside = total[interior(widths)]
    for margin, source in reversed(_margins(inside.shape[-len(widths) :], widths, mode)):
        target, values = total[source], total[margin]
        kernels.add_into(target, kernels.copy(values) if values.shape == target.shape else sum_to(values, target.shape))
    return kernels.copy(inside)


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
        raise InputError(f"pad: cannot remove {list(cuts)} from the last axes of shape {x.shape}")
    return basic_index(x, key=interior(cuts))


@function
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Scalar | None = None) -> Tensor:
    """Lengthen the last axes: `pad` is (before, after) for the last axis, then for the one before it, and so on.

    A negative width removes elements. `mode` is "constant" (`value`, default 0), "reflect" (a mirror image that leaves
    out the edge), "replicate" (the edge, repeated) or "circular" (the far end).
    """
    given = sizes((pad,), "pad")
    if len(given) % 2 or len(given) > 2 * input.ndim:
        raise InputError(f"pad: expected two widths for each of the last axes of shape {input.shape}, got {given}")
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise InputError(f"pad: mode is 'constant', 'reflect', 'replicate' or 'circular', not {mode!r}")
    added, cuts = _added_and_cut(given)
    if mode == "constant":
        number = 0 if value is None else to_array(value or 0, input.dtype).item()
        return _pad_constant(_crop(input, cuts) if cuts else input, widths=added, value=number)
    if value:
        raise InputError(f"pad: {mode} padding takes no value, got {value}")
    if mode == "replicate" or (mode == "reflect" and len(given) < 6):
        input = widened(input)
    # As in PyTorch, circular padding wraps what is left after cropping, and the other two crop last.
    result = _crop(input, cuts) if mode == "circular" else input
    result = _pad_with_own(result, widths=added, mode=mode) if added else result.clone()
    return _crop(result, cuts).clone() if cuts and mode != "circular" else result
