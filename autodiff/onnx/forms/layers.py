"""Dense layers, convolution, normalisation, attention and the suppression of boxes."""

import math
from typing import Any

import numpy as np

from autodiff.kernels import Convolution
from autodiff.onnx.forms.indexing import padded
from autodiff.onnx.forms.reductions import softmax
from autodiff.onnx.forms.table import form
from autodiff.onnx.graph import INT64, NoForm, Value, concatenate, where
from autodiff.onnx.sizes import combined, example_of, is_size, pinned


def _or_filled(x: Value | None, like: Value, length: Any, number: float) -> Value:
    """A layer's parameter, or what stands for one that it lacks."""
    return like.like(np.full(pinned(length), number) if x is None else x)


@form("linear")
def _linear(x: Value, weight: Value, bias: Value | None) -> Value:
    if x.ndim == 2 and bias is not None and x.is_float:
        return x.op("Gemm", x.like(weight), x.like(bias), transB=1)
    product = x.op("MatMul", x.like(weight).permute(1, 0))
    return product if bias is None else product + bias


def _convolved(kind: str, x: Value, weight: Value, bias: Value | None, geometry: Convolution, **options: Any) -> Value:
    pinned(weight.shape[2:])
    return x.op(
        kind,
        x.like(weight),
        bias and x.like(bias),
        kernel_shape=pinned(geometry.kernel),
        strides=geometry.stride,
        pads=[pair[side] for side in (0, 1) for pair in pinned(geometry.padding)],
        dilations=geometry.dilation,
        group=pinned(geometry.groups),
        **options,
    )


@form("conv")
def _conv(x: Value, weight: Value, bias: Value | None, *, geometry: Convolution) -> Value:
    return _convolved("Conv", x, weight, bias, geometry)


@form("conv_transposed")
def _conv_transposed(y: Value, weight: Value, bias: Value | None, *, geometry: Convolution) -> Value:
    axes = zip(*example_of((*geometry[:5], y.shape[2:])), strict=True)
    extra = [size + sum(pads) - (n - 1) * step - (taps - 1) * gap - 1 for size, taps, step, pads, gap, n in axes]
    return _convolved("ConvTranspose", y, weight, bias, geometry, output_padding=extra)


@form("batch_norm_eval")
def _batch_norm_eval(x: Value, weight: Any, bias: Any, mean: Value, variance: Value, *, eps: float) -> Value:
    affine = _or_filled(weight, x, x.shape[1], 1), _or_filled(bias, x, x.shape[1], 0)
    return x.op("BatchNormalization", *affine, x.like(mean), x.like(variance), epsilon=float(eps))


@form("group_norm")
def _group_norm(x: Value, weight: Any, bias: Any, *, groups: int, eps: float, activation: str | None) -> tuple:
    if activation is not None or x.dtype.itemsize == 8 or is_size(groups):
        raise NoForm
    rows = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    plain = _or_filled(None, x, groups, 1), _or_filled(None, x, groups, 0)
    y = rows.op("InstanceNormalization", *plain, epsilon=float(eps)).reshape(*x.shape)
    per_channel = (x.shape[1], *(1,) * (x.ndim - 2))
    y = y if weight is None else y * weight.reshape(*per_channel)
    y = y if bias is None else y + bias.reshape(*per_channel)
    deviation = rows - rows.reduce("Mean", [2], True)
    return y, rows.reduce("Mean", [2]), (deviation * deviation).reduce("Mean", [2])


@form("layer_norm")
def _layer_norm(x: Value, weight: Any, bias: Any, *, eps: float, rms: bool) -> Value:
    if x.graph.opset < (23 if rms else 17) or (rms and bias is not None) or (weight is None and is_size(x.shape[-1])):
        raise NoForm
    parameters = [_or_filled(weight, x, x.shape[-1], 1), *([] if bias is None else [x.like(bias)])]
    return x.op("RMSNormalization" if rms else "LayerNormalization", *parameters, axis=-1, epsilon=float(eps))


@form("squared_error")
def _squared_error(x: Value, y: Value, *, divisor: int) -> Value:
    gap = x - y
    if divisor == 1 and math.prod(example_of(gap.shape)) == 1:
        pinned(gap.shape)  # a mean cannot be told from a sum
    return (gap * gap).reduce("Sum" if divisor == 1 else "Mean", range(gap.ndim))


@form("window_sums")
def _window_sums(x: Value, *, dim: int, before: int, after: int) -> Value:
    wide = padded(x, widths=[(before, after), *[(0, 0)] * (x.ndim - 1 - dim % x.ndim)])
    return sum((wide.slice(dim, at, at + x.shape[dim]) for at in range(before + after + 1) if at != before), x)


@form("visible_scores")
def _visible_scores(x: Value, y: Value, mask: Value) -> Value:
    return x.op("MatMul", y.moved(-1, -2))


@form("visible_sum")
def _visible_sum(weights: Value, x: Value, mask: Value) -> Value:
    return weights.op("MatMul", x)


@form("attention")
def _attention(q: Value, k: Value, v: Value, mask: Value | None, *, scale: float, causal: bool) -> Value:
    pinned(q.shape[-1])  # the scale may have come from it
    scores, may_hide_all = q.op("MatMul", k.moved(-1, -2)) * scale, mask is not None
    if q.dtype.itemsize == 2:  # the product could overflow before it is scaled
        scores = (q * scale).op("MatMul", k.moved(-1, -2))
    if causal:
        later = q.graph.arange(k.shape[-2]) > q.graph.arange(q.shape[-2]).unsqueeze(1)
        mask = where(later, -math.inf, q.like(mask or 0))
    result = softmax(scores if mask is None else scores + mask, dim=-1).op("MatMul", v)
    if mask is None or not may_hide_all:
        return result
    # A query that sees no key gives 0, where Softmax gives NaN.
    hidden = q.like(mask) if mask.ndim else q.like(mask).unsqueeze(0)
    return where(hidden.reduce("Max", [-1], True) == -math.inf, 0, result)


@form("nms")
def _nms(boxes: Value, groups: Value, counts: Value, *, threshold: float, limit: Any) -> Value:
    rows = [
        _kept(boxes.at(0, image), groups.at(0, image), counts.at(0, image), min(threshold, 1.0), limit)
        for image in range(boxes.shape[0])
    ]
    return concatenate([row.unsqueeze(0) for row in rows], 0)


def _kept(boxes: Value, groups: Value, count: Value, threshold: float, limit: Any) -> Value:
    """`nms` for one image. Each group is one of ONNX's classes, in which its boxes score by their rank."""
    graph, total = boxes.graph, boxes.shape[0]
    # ONNX would put the corners of a reversed box in order, where here it is empty.
    starts = boxes.to(np.float32).slice(1, 0, 2)
    corners = concatenate([starts, starts.op("Max", boxes.to(np.float32).slice(1, 2, 4))], 1)
    ranks = graph.arange(total)
    is_member = (groups.op("Unique").unsqueeze(1) == groups) & (ranks < count)
    scores = where(is_member, (total - ranks).to(np.float32), -1)
    limits = [limit], graph.constant([threshold], np.float32), graph.constant([0], np.float32)
    chosen = corners.unsqueeze(0).op("NonMaxSuppression", scores.unsqueeze(0), *limits).at(1, 2)
    filled = concatenate([chosen, graph.value(total, INT64).expand(combined("max", limit, 1))], 0)
    places = filled.op("TopK", [limit], largest=0, outputs=2, shape=[limit])[0]
    return where(places < total, places, -1)
