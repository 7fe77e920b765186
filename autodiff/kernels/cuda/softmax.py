"""Softmax and its cross-entropy, from reductions and loops."""

import functools
import math
from typing import Any

import numpy as np

from autodiff.kernels.cuda.loops import add_loop, atom, dense
from autodiff.kernels.cuda.plans import Plan, planner
from autodiff.kernels.cuda.reductions import add_reduction
from autodiff.kernels.formula import COPY, MULTIPLY, Formula
from autodiff.kernels.strided import Buffer, reduced_shape

_where, _exp = functools.partial(atom, "where"), functools.partial(atom, "exp")


def _positive(total: Any) -> Any:
    return _where(total == 0, 1, total)


# Where every value is -inf, the largest counts as 0 and the total as 1.
_FINITE_TOP = Formula(lambda top: _where(top == -math.inf, 0, top), 1)
_TERM = Formula(lambda x, top: _exp(x - top), 2)
_DIVISORS = {False: Formula(_positive, 1), True: Formula(lambda total: atom("log", _positive(total)), 1)}
_WEIGHTS = {
    False: Formula(lambda x, top, total: _exp(x - top) / total, 3),
    True: Formula(lambda x, top, logarithm: x - top - logarithm, 3),
}
_PULLED = {False: MULTIPLY, True: Formula(lambda g, y: g, 2)}
_GRADIENTS = {
    False: Formula(lambda g, y, total: y * (g - total), 3),
    True: Formula(lambda g, y, total: g - _exp(y) * total, 3),
}


def add_softmax(plan: Plan, y: Buffer, x: Buffer, axis: int, log: bool) -> Buffer:
    """Add the softmax of x, or its logarithm, to the plan. It goes to y, which may be x, and which is returned."""
    top, total = (plan.scratch(reduced_shape(x.shape, [axis]), x.dtype, x.order) for _ in range(2))
    add_reduction(plan, "max", COPY, [x], [top], _FINITE_TOP)
    add_reduction(plan, "sum", _TERM, [x, top], [total], _DIVISORS[log])
    add_loop(plan, _WEIGHTS[log], [x, top, total], [y])
    return y


def add_softmax_backward(plan: Plan, dx: Buffer, g: Buffer, y: Buffer, axis: int, log: bool) -> Buffer:
    """Add the gradient of `add_softmax` to the plan. It goes to dx, which may be g, and which is returned."""
    total = plan.scratch(reduced_shape(y.shape, [axis]), y.dtype, y.order)
    add_reduction(plan, "sum", _PULLED[log], [g, y], [total])
    add_loop(plan, _GRADIENTS[log], [g, y, total], [dx])
    return dx


@planner
def softmax(plan: Plan, x: Buffer, *, axis: int, log: bool) -> Buffer:
    return add_softmax(plan, plan.output(x.shape, x.dtype, x.order), x, axis, log)


@planner
def softmax_backward(plan: Plan, g: Buffer, y: Buffer, *, axis: int, log: bool) -> Buffer:
    return add_softmax_backward(plan, plan.output(y.shape, y.dtype, y.order), g, y, axis, log)


def _target(label: Any, number: Any, weight: Any, ignored: Any, kept: Any, spread: Any) -> Any:
    """The weight of the log-probability of class `number` in the loss."""
    return _where(label == ignored, 0, _where(label == number, kept + spread, spread) * weight)


def _loss_terms(x: Any, top: Any, *labelling: Any) -> tuple:
    target, (label, number, weight, ignored, *_) = _target(*labelling), labelling
    own_weight = _where((label == number) & (label != ignored), weight, 0)
    return _exp(x - top), _where(target == 0, 0, target * (top - x)), target, own_weight


def _loss(total: Any, gaps: Any, gain: Any, own_weight: Any) -> tuple:
    logarithm = atom("log", _positive(total))
    return _where(gain == 0, gaps, gaps + gain * logarithm), logarithm, gain, own_weight


def _logit_gradient(g: Any, x: Any, top: Any, logarithm: Any, gain: Any, scale: Any, *labelling: Any) -> Any:
    label, _, _, ignored, *_ = labelling
    slope = _where(gain == 0, 0, _exp(x - top - logarithm) * gain) - _target(*labelling)
    return _where(label == ignored, 0, slope * (g * scale))


_LOSS_TERMS, _LOSS, _LOGIT_GRADIENT = Formula(_loss_terms, 8), Formula(_loss, 4), Formula(_logit_gradient, 12)
_BOTH = Formula(lambda losses, weights: (losses, weights), 2)
_MEAN = Formula(lambda total, weight: (total * (scale := _where(weight == 0, 0, 1 / weight)), scale), 2)


def _with_class_axis(x: Buffer) -> Buffer:
    return x.view((x.shape[0], 1, *x.shape[1:]), (x.strides[0], 0, *x.strides[1:])) if x.ndim else x


def _labelling(plan: Plan, x: Buffer, labels: Buffer, weight: Buffer | None, ignored: int, smoothing: float) -> list:
    """The inputs of `_target`."""
    classes = x.shape[1]
    if classes > 2 ** (np.finfo(x.dtype).nmant + 1):
        raise NotImplementedError(f"cross_entropy: on the GPU, {classes} classes need float64 scores")
    by_class = (classes, *(1,) * (x.ndim - 2))
    weight = plan.table(1, x.dtype) if weight is None else dense(plan, weight).view(by_class)
    numbers = [plan.table(value, x.dtype) for value in (ignored, 1 - smoothing, smoothing / max(classes, 1))]
    return [_with_class_axis(labels), plan.table(np.arange(classes), x.dtype).view(by_class), weight, *numbers]


@planner
def cross_entropy(
    plan: Plan, x: Buffer, labels: Buffer, weight: Buffer | None, *, ignore_index: int, smoothing: float, reduction: str
) -> tuple:
    top, logarithm, gain = (plan.output(labels.shape, x.dtype) for _ in range(3))
    losses = (plan.output if reduction == "none" else plan.scratch)(labels.shape, x.dtype)
    weights, scale = plan.scratch(labels.shape, x.dtype), plan.output((), x.dtype)
    add_reduction(plan, "max", COPY, [x], [_with_class_axis(top)], _FINITE_TOP)
    inputs = [x, _with_class_axis(top), *_labelling(plan, x, labels, weight, ignore_index, smoothing)]
    add_reduction(plan, "sum", _LOSS_TERMS, inputs, [*map(_with_class_axis, (losses, logarithm, gain, weights))], _LOSS)
    loss, ones = losses if reduction == "none" else plan.output((), x.dtype), (1,) * labels.ndim
    if reduction == "mean":
        add_reduction(plan, "sum", _BOTH, [losses, weights], [loss.view(ones), scale.view(ones)], _MEAN)
    else:
        add_loop(plan, COPY, [plan.table(1, x.dtype)], [scale])
    if reduction == "sum":
        add_reduction(plan, "sum", COPY, [losses], [loss.view(ones)])
    return loss, top, logarithm, gain, scale


@planner
def cross_entropy_backward(
    plan: Plan,
    g: Buffer,
    x: Buffer,
    labels: Buffer,
    weight: Buffer | None,
    *residuals: Buffer,
    ignore_index: int,
    smoothing: float,
    reduction: str,
) -> Buffer:
    dx, labelling = plan.output(x.shape, x.dtype, x.order), _labelling(plan, x, labels, weight, ignore_index, smoothing)
    add_loop(plan, _LOGIT_GRADIENT, [_with_class_axis(g), x, *map(_with_class_axis, residuals), *labelling], [dx])
    return dx
