"""Batch, group and layer normalisation: a reduction for the moments, and a loop that `compile` can fuse."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from autodiff.kernels.cuda.loops import add_copy, add_loop, atom, dense
from autodiff.kernels.cuda.plans import Plan, planner
from autodiff.kernels.cuda.reductions import FLOAT64, add_reduction
from autodiff.kernels.formula import IDENTITY, Activation, Formula
from autodiff.kernels.strided import Buffer, reduced_shape

Optional = Buffer | None

# Sums count from the first of the values, so that a large mean does not swamp the variance. They are taken in
# float64, since that value may be an outlier.
_POWERS = Formula(lambda x, origin: (x - origin, (x - origin) * (x - origin)), 2)


def _moments(first: Any, second: Any, origin: Any, count: Any) -> tuple:
    gap = first / count
    return origin + gap, atom("maximum", second / count - gap * gap, 0)


_MOMENTS = Formula(_moments, 4)
_MEAN_SQUARE = Formula(lambda first, second, zero, count: (zero, second / count), 4)


def _unit(x: Any, mean: Any, variance: Any, eps: Any) -> Any:
    return (x - mean) * atom("rsqrt", variance + eps)


def _affine(x: Any, mean: Any, variance: Any, eps: Any, weight: Any, bias: Any, *skip: Any) -> Any:
    return sum(skip, _unit(x, mean, variance, eps) * weight + bias)


@functools.cache
def _normalized(activation: Activation, skips: int) -> Formula:
    return Formula(lambda *line: activation.value.function(_affine(*line)), 6 + skips)


@functools.cache
def _finished(activation: Activation, skips: int) -> Formula:
    return Formula(lambda y, *skip: activation.value.function(sum(skip, y)), 1 + skips)


@functools.cache
def _gradients(activation: Activation) -> tuple[Formula, Formula, Formula]:
    """Formulas of g and `_affine`'s inputs: g before the activation, its terms for the parameters, and that of x."""

    def before(g: Any, *line: Any) -> Any:
        return activation.gradient.function(g, _affine(*line))

    def of_x(dweight: Any, dbias: Any, share: Any, g: Any, *line: Any) -> Any:
        centred = before(g, *line) - dbias * share - _unit(*line[:4]) * (dweight * share)
        return centred * (atom("rsqrt", line[2] + line[3]) * line[4])

    terms = Formula(lambda g, *line: (before(g, *line) * _unit(*line[:4]), before(g, *line)), 7)
    return Formula(before, 7), terms, Formula(of_x, 10)


# With a weight that varies among the values that share their moments.
_WEIGHTED_TERMS = Formula(lambda g, *line: (g * line[4] * _unit(*line[:4]), g * line[4]), 6)
_WEIGHTED_GRADIENT = Formula(
    lambda slope, level, share, g, *line: (
        (g * line[4] - level * share - _unit(*line[:4]) * (slope * share)) * atom("rsqrt", line[2] + line[3])
    ),
    9,
)


def along_channels(values: Buffer, x: Buffer) -> Buffer:
    """(C,) as (1, C, 1, ...), for x of (N, C, *)."""
    return values.view((1, values.size, *(1,) * (x.ndim - 2)), (0, values.strides[0], *(0,) * (x.ndim - 2)))


class _Line:
    """How x, its moments and its parameters meet: all as views with the axes of x."""

    def __init__(self, plan: Plan, x: Buffer, groups: int | None = None, features: bool = False) -> None:
        self.plan, self.groups, self.whole = plan, groups, x
        self.x = x = self.split(x)
        axes = range(x.ndim)
        # The axes over which the moments are taken, and those along which the parameters are the same.
        self.axes = [x.ndim - 1] if features else axes[2:] if groups else [0, *axes[2:]]
        shared = axes[:-1] if features else [0, *axes[3 if groups else 2 :]]
        self.moment_shape, self.parameter_shape = reduced_shape(x.shape, self.axes), reduced_shape(x.shape, shared)
        self.count = math.prod(x.shape[axis] for axis in self.axes)

    def split(self, x: Buffer) -> Buffer:
        """(N, C, *) as (N, groups, C / groups, *), if there are groups."""
        if not self.groups:
            return x
        images, rest, size = x.shape[0], x.shape[2:], x.shape[1] // self.groups
        return x.view((images, self.groups, size, *rest), (x.strides[0], x.strides[1] * size, *x.strides[1:]))

    def number(self, value: float) -> Buffer:
        return self.plan.table(value, self.x.dtype)

    def like_x(self) -> Buffer:
        return self.plan.output(self.whole.shape, self.x.dtype, self.whole.order)

    def operands(self, moments: Sequence[Buffer], eps: float, weight: Optional, bias: Optional) -> list[Buffer]:
        """The first inputs of `_affine`."""
        shape = self.parameter_shape
        # Group norm's offset has a row for each sample.
        parameters = [
            self.number(default)
            if values is None
            else dense(self.plan, values).view((values.shape[0], *shape[1:]) if values.ndim == 2 else shape)
            for values, default in ((weight, 1), (bias, 0))
        ]
        return [self.x, *(dense(self.plan, m).view(self.moment_shape) for m in moments), self.number(eps), *parameters]

    def moments(self, shape: Sequence[int], centred: bool = True) -> list[Buffer]:
        """Outputs of `shape` with the mean and the biased variance. Those of no values are 0."""
        plan, x = self.plan, self.x
        moments = [plan.output(shape, x.dtype) for _ in range(2)]
        origin = x.view(self.moment_shape, x.strides) if centred and x.size else self.number(0)
        extras = origin, plan.table(max(self.count, 1), float)
        outputs = [moment.view(self.moment_shape) for moment in moments]
        finish = _MOMENTS if centred else _MEAN_SQUARE
        add_reduction(plan, "sum", _POWERS, [x, origin], outputs, finish, extras, dtype=FLOAT64)
        return moments

    def normalized(self, line: list[Buffer], activation: Activation = IDENTITY) -> Buffer:
        y = self.like_x()
        add_loop(self.plan, _normalized(activation, len(line) - 6), line, [self.split(y)])
        return y

    def parameter_gradients(self, terms: Formula, inputs: list[Buffer]) -> list[Buffer]:
        sums = [self.plan.output((math.prod(self.parameter_shape),), self.x.dtype) for _ in range(2)]
        add_reduction(self.plan, "sum", terms, inputs, [total.view(self.parameter_shape) for total in sums])
        return sums

    def weighted_gradients(self, g: Buffer, line: list[Buffer], needs: tuple, centred: bool = True) -> tuple:
        """The gradients of group or layer norm for x, weight and bias."""
        plan, g, dx = self.plan, self.split(g), None
        sums: Sequence[Optional] = (None, None)
        if needs[0]:
            slope, level = (plan.scratch(self.moment_shape, g.dtype) for _ in range(2))
            add_reduction(plan, "sum", _WEIGHTED_TERMS, [g, *line[:5]], [slope, level])
            inputs = [slope, level if centred else self.number(0), self.number(1 / max(self.count, 1)), g, *line[:5]]
            add_loop(plan, _WEIGHTED_GRADIENT, inputs, [self.split(dx := self.like_x())])
        if any(needs[1:]):
            sums = self.parameter_gradients(_gradients(IDENTITY)[1], [g, *line])
        return dx, *(total if need else None for total, need in zip(sums, needs[1:3], strict=True))


def _line_for(plan: Plan, x: Buffer, mean: Buffer) -> _Line:
    return _Line(plan, x, mean.shape[1] if mean.ndim == 2 else None)


def _measured(line: _Line, bias: Optional) -> tuple:
    x = line.whole
    offset = line.plan.output(x.shape[:2] if line.groups else x.shape[1:2], x.dtype)
    add_copy(line.plan, offset, bias or line.number(0))
    return *line.moments((x.shape[0], line.groups) if line.groups else x.shape[1:2]), offset


@planner
def norm_moments(plan: Plan, x: Buffer, weight: Optional, bias: Optional, *, groups: int | None, eps: float) -> tuple:
    return _measured(_Line(plan, x, groups), bias)


@planner
def norm(plan: Plan, x: Buffer, weight: Optional, bias: Optional, *, groups: int | None, eps: float) -> tuple:
    line = _Line(plan, x, groups)
    measured = _measured(line, bias)
    return line.normalized(line.operands(measured[:2], eps, weight, bias)), *measured


@planner
def normalize(
    plan: Plan,
    x: Buffer,
    weight: Optional,
    offset: Optional,
    mean: Buffer,
    variance: Buffer,
    skip: Optional = None,
    *,
    eps: float,
    activation: Activation = IDENTITY,
) -> Buffer:
    line = _line_for(plan, x, mean)
    operands = line.operands((mean, variance), eps, weight, offset)
    return line.normalized(operands + ([line.split(skip)] if skip else []), activation)


@planner
def _finish(plan: Plan, y: Buffer, skip: Optional, *, activation: Activation) -> Buffer:
    result = plan.output(y.shape, y.dtype, y.order)
    add_loop(plan, _finished(activation, bool(skip)), [y, skip] if skip else [y], [result])
    return result


def epilogue(y: Any, skip: Any, *norm: Any, eps: float = 0.0, activation: Activation) -> Any:
    """What follows a product or a convolution, as one loop."""
    if norm:
        return normalize(y, *norm, skip, eps=eps, activation=activation)
    return _finish(y, skip, activation=activation)


@planner
def norm_backward(
    plan: Plan,
    g: Buffer,
    x: Buffer,
    weight: Optional,
    mean: Buffer,
    variance: Buffer,
    offset: Optional,
    *,
    eps: float,
    needs: tuple,
    activation: Activation = IDENTITY,
) -> tuple:
    line, dx = _line_for(plan, x, mean), None
    operands = line.operands((mean, variance), eps, weight, offset)
    before, terms, of_x = _gradients(activation)
    if line.groups:
        if activation is not IDENTITY:
            add_loop(plan, before, [line.split(g), *operands], [line.split(g := line.like_x())])
        return line.weighted_gradients(g, operands, needs)
    sums = line.parameter_gradients(terms, [g, *operands])
    if needs[0]:
        inputs = [*(total.view(line.parameter_shape) for total in sums), line.number(1 / max(line.count, 1))]
        add_loop(plan, of_x, [*inputs, g, *operands], [dx := line.like_x()])
    return dx, *(total if need else None for total, need in zip(sums, needs[1:], strict=True))


@planner
def layer_norm(plan: Plan, x: Buffer, weight: Optional, bias: Optional, *, eps: float, rms: bool) -> tuple:
    line = _Line(plan, x, features=True)
    moments = line.moments(x.shape[:-1], centred=not rms)
    return line.normalized(line.operands(moments, eps, weight, bias)), *moments


@planner
def layer_norm_backward(
    plan: Plan, g: Buffer, x: Buffer, weight: Optional, *moments: Buffer, eps: float, rms: bool, needs: tuple
) -> tuple:
    line = _Line(plan, x, features=True)
    return line.weighted_gradients(g, line.operands(moments, eps, weight, None), needs, centred=not rms)
