"""Convolution and its transpose."""

import functools
import math
import operator
from collections.abc import Sequence

from autodiff import Tensor, backends
from autodiff.core import as_operand, mode
from autodiff.dtypes import LAYER_FLOATS
from autodiff.errors import InputError
from autodiff.kernels import Convolution, tuning
from autodiff.ops.neural import convolution as ops
from autodiff.ops.shape.padding import pad
from autodiff.ops.tensors.conversion import layer_operands

from .spatial import Size, check_float, each_rank, hashable, per_axis

__all__ = ["conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]


def padding_pairs(
    padding: Size | str, kernel: Sequence[int], dilation: Sequence[int], name: str
) -> tuple[tuple[int, int], ...]:
    """The (before, after) padding of each axis. "same" and "causal" pad d(k - 1) in all; "causal" all before."""
    spans = [gap * (taps - 1) for taps, gap in zip(kernel, dilation, strict=True)]
    if not isinstance(padding, str):
        return tuple((n, n) for n in per_axis(padding, len(kernel), f"{name}: padding"))
    if padding in ("same", "causal"):
        return tuple((span, 0) if padding == "causal" else (span // 2, span - span // 2) for span in spans)
    if padding != "valid":
        raise InputError(f"{name}: padding must be numbers, 'valid', 'same' or 'causal'; got {padding!r}")
    return ((0, 0),) * len(kernel)


@functools.lru_cache(maxsize=1024)
def _layer(name: str, rank: int, weight: tuple, bias: tuple | None, settings: tuple, groups: int) -> tuple:
    """Check the shapes of weight and bias against (stride, padding, dilation[, output_padding]).

    Gives the channels in and out; the geometry's fields from `kernel` to `groups`; and for a transposed layer, the size
    of the result of one position.
    """
    (stride, padding, dilation, *transposed), kernel, groups = settings, weight[2:], operator.index(groups)
    if len(kernel) != rank or min(weight) < 1 or groups < 1 or weight[0] % groups:
        raise InputError(f"{name}: a weight of shape {weight} does not suit {rank} spatial axes and {groups} groups")
    inputs, outputs = (weight[0], weight[1] * groups) if transposed else (weight[1] * groups, weight[0])
    if bias not in (None, (outputs,)):
        raise InputError(f"{name}: expected a bias of shape ({outputs},), got {bias}")
    stride, dilation = per_axis(stride, rank, f"{name}: stride", 1), per_axis(dilation, rank, f"{name}: dilation", 1)
    pairs, smallest = padding_pairs(padding, kernel, dilation, name), None
    if transposed:
        extra = per_axis(transposed[0], rank, f"{name}: output_padding")
        if any(n >= max(step, gap) for n, step, gap in zip(extra, stride, dilation, strict=True)):
            raise InputError(f"{name}: output_padding {extra} must be less than the stride or the dilation")
        extra = tuple(step - 1 for step in stride) if padding in ("same", "causal") else extra
        axes = zip(pairs, dilation, kernel, extra, strict=True)
        smallest = [gap * (taps - 1) - sum(pads) + more + 1 for pads, gap, taps, more in axes]
        # A transposed window looks the other way.
        pairs = tuple(pair[::-1] for pair in pairs) if padding == "causal" else pairs
    return inputs, outputs, (kernel, stride, pairs, dilation, groups), smallest


@functools.lru_cache(maxsize=1024)
def _geometry(name: str, shapes: tuple, settings: tuple, groups: int, winograd: bool) -> tuple[Convolution, tuple]:
    """Check the shapes of input, weight and bias, and give the geometry and the shape of the result."""
    (x, weight, bias), padding = shapes, settings[1]
    inputs, outputs, window, smallest = _layer(name, len(x) - 2, weight, bias, settings, groups)
    if x[1] != inputs:
        raise InputError(f"{name}: a weight of shape {weight} takes {inputs} channels, but the input has shape {x}")
    size = x[2:]
    if smallest:
        size = tuple((n - 1) * step + first for n, step, first in zip(size, window[1], smallest, strict=True))
    geometry = Convolution._make((size, *window, winograd and padding != "causal", False))
    if min(*x[2:], *size, *(windows := geometry.output_size)) < 1:
        raise InputError(f"{name}: an input of shape {x} is too small for kernel {weight[2:]} with padding {padding!r}")
    return geometry, (x[0], outputs, *(size if smallest else windows))


def _prepare(name: str, x: Tensor, weight: Tensor, bias: Tensor | None, settings: tuple, groups: int) -> tuple:
    dtype = x._array.dtype
    is_alike = isinstance(weight, Tensor) and weight._array.dtype is dtype and dtype in LAYER_FLOATS
    is_alike = is_alike and (bias is None or (isinstance(bias, Tensor) and bias._array.dtype is dtype))
    if not is_alike or mode.autocast is not None:
        check_float(weight := as_operand(weight), name)
        x, weight, bias = layer_operands((x,), weight, bias)
    shapes = x._array.shape, weight._array.shape, None if bias is None else bias._array.shape
    settings = tuple(map(hashable, settings)) if list in map(type, settings) else settings
    return x, weight, bias, *_geometry(name, shapes, settings, groups, backends.cpu.winograd)


def _convolve(
    name: str,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate (N, C, *size) with a weight (K, C / groups, *kernel) and add a bias (K,), giving (N, K, *output).

    Along each axis the output has (size + 2 padding - dilation (kernel - 1) - 1) // stride + 1 positions. With padding
    "same" or "causal" it has ceil(size / stride); a causal output sees no later input.
    """
    x, weight, bias, geometry, shape = _prepare(name, input, weight, bias, (stride, padding, dilation), groups)
    if mode.grad and math.prod(shape) <= tuning.FUSED_PRODUCT_ELEMENTS:
        return ops.conv(x, weight, bias, geometry=geometry)
    return ops.conv.deferred(shape, x, weight, bias, geometry=geometry)


def _convolve_transposed(
    name: str,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """Transposed convolution: (N, C, *size), a weight (C, K / groups, *kernel) and a bias (K,) give (N, K, *output).

    Along each axis the output has (size - 1) stride - 2 padding + dilation (kernel - 1) + output_padding + 1
    positions, or size * stride with padding "same" or "causal".
    """
    settings = stride, padding, dilation, output_padding
    x, weight, bias, geometry, _ = _prepare(name, input, weight, bias, settings, groups)
    if geometry.output_size != x.shape[2:]:
        # An output_padding of a stride or more makes room for windows that have no input.
        sizes = zip(x.shape[:1:-1], geometry.output_size[::-1], strict=True)
        x = pad(x, [n for have, want in sizes for n in (0, want - have)])
    return ops.conv_transposed(x, weight, bias, geometry=geometry)


conv1d, conv2d, conv3d = each_rank(_convolve, "conv{}d")
conv_transpose1d, conv_transpose2d, conv_transpose3d = each_rank(_convolve_transposed, "conv_transpose{}d")


def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """`conv1d` of (time, batch, channels) with a weight (width, channels in, channels out), in the input's order."""
    return conv1d(input.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad).permute(2, 0, 1).contiguous()
