"""Batch and group normalisation, channels-last or in C order.

Each way has two passes over memory: one for sums down the columns, and one elementwise. A small kernel between them
turns the sums into coefficients per column. Batch norm is the case of one sample, and a group per channel.

The second pass can add a `skip` and apply an activation, at no cost in memory traffic. The way back can take the
gradient through an activation, whose input it computes again, bit for bit.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.dtypes import FALLBACK
from autodiff.kernels import tuning
from autodiff.kernels.buffers import channels_last
from autodiff.kernels.cpu.layers import moments
from autodiff.kernels.cpu.layers.moments import Grid, Line
from autodiff.kernels.cpu.loops.copying import add_zeros, dense
from autodiff.kernels.cpu.loops.elementwise import add_formula
from autodiff.kernels.cpu.loops.reductions import FLOAT64, add_sum
from autodiff.kernels.cpu.runtime import Buffer, Plan, planner
from autodiff.kernels.cpu.simd import lanes_of
from autodiff.kernels.cpu.simd.vector_math import lanewise_formula
from autodiff.kernels.formula import IDENTITY, Activation, Formula
from autodiff.kernels.sizes import cheapest, gcd


def _on_line(x: Any, center: Any, slope: Any, offset: Any, *skip: Any) -> Any:
    return sum(skip, (x - center) * slope + offset)


@functools.cache
def _normalized(activation: Activation, skips: int) -> Formula:
    return Formula(lambda *line: activation.value.function(_on_line(*line)), 4 + skips)


@functools.cache
def _input_gradient(activation: Activation) -> Formula:
    through = activation.gradient.function

    def dx(x: Any, center: Any, slope: Any, offset: Any, g: Any, gain: Any, shift: Any) -> Any:
        return _on_line(x, center, slope, offset) + through(g, _on_line(x, center, gain, shift)) * gain

    return Formula(dx, 7)


def parameter(plan: Plan, values: Buffer | None, default: float, size: int, dtype: np.dtype) -> Buffer:
    """A weight or bias in C order, or `size` times `default` in its absence; in what computes for `dtype`."""
    if values:
        return dense(plan, values, dtype=FALLBACK[dtype])
    # A table with room to spare serves many sizes.
    room = next(4**power for power in itertools.count(3) if size <= 4**power)
    return plan.table(np.full(room, default), FALLBACK[dtype]).view((size,))


def parameter_gradients(plan: Plan, x: Buffer, weight: Buffer | None, size: int, needs: tuple) -> list[Buffer | None]:
    """Outputs for the gradients of the weight and the bias, where `needs` asks for them."""
    return [plan.output((size,), weight.dtype if weight else FALLBACK[x.dtype]) if need else None for need in needs]


def zeroed(plan: Plan, *outputs: Buffer | None) -> tuple:
    """`outputs`, once the plan has filled them with zeros: the sums over an empty input."""
    for output in filter(None, outputs):
        add_zeros(plan, output)
    return outputs


def _order(x: Buffer) -> tuple[int, ...]:
    """The physical order to work in: C order if x has it, with planes that fill vectors, and else channels-last."""
    planar = x.is_dense() and math.prod(x.shape[2:]) >= 2 * lanes_of(x.dtype) and x.shape[1] > 1
    return tuple(range(x.ndim)) if planar else channels_last(x.ndim)


def _pixel_grid(samples: int, pixels: int, channels: int, group_size: int, parts: int, step: int) -> Grid:
    down = 1 if samples >= 8 * parts else min(pixels, parts // gcd(parts, samples))

    def cost(together: int) -> float:
        # In vectors: those of each row, a few more to start the row, and the scalar work on the tables.
        width = together * channels
        return pixels / together * (-(-width // step) + 2 + (width % step > 0)) + 4 * width * down

    most, alone = pixels // down, cost(1)
    # Those that leave a rest, or too few rows, are priced out.
    together = cheapest(range(1, tuning.MOST_PIXELS_IN_ROW + 1), lambda n: cost(n) + alone * (pixels % n + (n > most)))
    rows, width = pixels // together, together * channels
    piece_rows, padded = -(-rows // down), -(-width // step) * step
    return Grid(samples, rows, width, padded, -(-rows // piece_rows), piece_rows, channels, group_size)


class _Passes:
    """The launches over a non-empty (N, C, *). Without `groups`, each channel has moments over the whole batch."""

    def __init__(self, plan: Plan, x: Buffer, groups: int | None) -> None:
        self.plan, self.dtype, self.order, self.parts = plan, FALLBACK[x.dtype], _order(x), plan.parts(x.size)
        samples, channels, step = x.shape[0] if groups else 1, x.shape[1], lanes_of(x.dtype)
        pixels, group_size = x.size // (samples * channels), channels // (groups or channels)
        self.planar = self.order[-1] != 1
        if self.planar:
            plane, padded = math.prod(x.shape[2:]), -(-channels // step) * step
            self.grid = Grid(samples, pixels, channels, padded, pixels // plane, plane, channels, group_size)
            self.shape = x.shape[0], channels, plane
        else:
            self.grid = _pixel_grid(samples, pixels, channels, group_size, self.parts, step)
            self.shape = self.grid[:3]
        self.fitting_parts = plan.parts(16 * samples * self.grid.down * self.grid.width)
        self.x = self.rows(x)

    def rows(self, image: Buffer) -> Buffer:
        return dense(self.plan, image, self.order).view(self.shape)

    def statistic(self, values: Buffer) -> Buffer:
        return dense(self.plan, values, dtype=self.dtype)

    def table(self) -> Buffer:
        samples, _, width, padded = self.grid[:4]
        table = self.plan.scratch((samples, padded), self.dtype).view((samples, 1, width), (padded, 0, 1))
        return table.permute(0, 2, 1) if self.planar else table

    def line(self) -> Line:
        return Line(self.table(), self.table(), self.table())

    def affine(self, weight: Buffer | None, bias: Buffer | None) -> tuple[Buffer, Buffer]:
        size = self.grid.channels
        return parameter(self.plan, weight, 1, size, self.dtype), parameter(self.plan, bias, 0, size, self.dtype)

    def given_line(
        self, weight: Buffer | None, offset: Buffer | None, mean: Buffer, variance: Buffer, eps: float
    ) -> Line:
        plan, line, (samples, channels) = self.plan, self.line(), (self.grid.samples, self.grid.channels)
        affine = (
            parameter(plan, weight, 1, channels, self.dtype),
            parameter(plan, offset, 0, samples * channels, self.dtype),
        )
        self.fit(moments.spread_moments, eps, affine, (self.statistic(mean), self.statistic(variance)), line)
        return line

    def sum_columns(self, by_pixel: Callable, by_plane: Callable, *others: object) -> Buffer:
        sums = self.plan.scratch((self.grid.samples, self.grid.down, 2, self.grid.padded), FLOAT64)
        self.plan.launch(by_plane if self.planar else by_pixel, self.parts, (self.x, *others), sums, self.grid)
        return sums

    def fit(self, fitting: Callable, eps: float, *args: object) -> None:
        self.plan.launch(fitting, self.fitting_parts, *args, self.grid, float(eps))

    def apply(self, formula: Formula, result: Buffer, *others: Buffer) -> None:
        add_formula(self.plan, formula, self.dtype, [self.x, *others], [self.rows(result)])

    def normalize(self, y: Buffer, line: Line, skip: Buffer | None, activation: Activation) -> None:
        skips = [self.rows(skip)] if skip else []
        self.apply(_normalized(activation, len(skips)), y, *line, *skips)


def _groups(mean: Buffer) -> int | None:
    return mean.shape[1] if mean.ndim == 2 else None


def _forward(
    plan: Plan, x: Buffer, weight: Buffer | None, bias: Buffer | None, groups: int | None, eps: float, y: Buffer | None
) -> tuple:
    """Gives (mean, variance, offset), and fills y if there is one."""
    shapes = [(x.shape[0], groups)] * 2 + [x.shape[:2]] if groups else [x.shape[1:2]] * 3
    results = tuple(plan.output(shape, FALLBACK[x.dtype]) for shape in shapes)
    if not x.size:
        return zeroed(plan, *results)
    passes = _Passes(plan, x, groups)
    line, sums = passes.line(), passes.sum_columns(moments.column_moments, moments.plane_moments)
    passes.fit(moments.fit_moments, eps, sums, passes.affine(weight, bias), results, line)
    if y:
        passes.normalize(y, line, None, IDENTITY)
    return results


@planner
def norm_moments(
    plan: Plan, x: Buffer, weight: Buffer | None, bias: Buffer | None, *, groups: int | None, eps: float
) -> tuple:
    """The first pass of `norm`, which gives all its results but y. `normalize` is the second."""
    return _forward(plan, x, weight, bias, groups, eps, None)


@planner
def norm(plan: Plan, x: Buffer, weight: Buffer | None, bias: Buffer | None, *, groups: int | None, eps: float) -> tuple:
    """(y, mean, biased variance, offset). The offset is the bias, and makes up for the rounding of the mean."""
    y = plan.output(x.shape, x.dtype, _order(x))
    return y, *_forward(plan, x, weight, bias, groups, eps, y)


@planner
def normalize(
    plan: Plan,
    x: Buffer,
    weight: Buffer | None,
    offset: Buffer | None,
    mean: Buffer,
    variance: Buffer,
    skip: Buffer | None = None,
    *,
    eps: float,
    activation: Activation = IDENTITY,
) -> Buffer:
    """`activation` of x, normalised by given moments, plus `skip`."""
    y = plan.output(x.shape, x.dtype, _order(x))
    if x.size:
        passes = _Passes(plan, x, _groups(mean))
        passes.normalize(y, passes.given_line(weight, offset, mean, variance, eps), skip, activation)
    return y


@planner
def norm_backward(
    plan: Plan,
    g: Buffer,
    x: Buffer,
    weight: Buffer | None,
    mean: Buffer,
    variance: Buffer,
    offset: Buffer | None,
    *,
    eps: float,
    needs: tuple,
    activation: Activation = IDENTITY,
    may_overwrite: bool = False,
) -> tuple:
    """The gradients of `activation` of `norm`'s y for x, weight and bias; None where `needs` is false.

    If it `may_overwrite` g, whose layout suits, it leaves the first in g, and gives None for that.
    """
    in_place = needs[0] and may_overwrite and g.is_dense(_order(x))
    dx = plan.output(x.shape, x.dtype, _order(x)) if needs[0] and not in_place else None
    gradients = parameter_gradients(plan, x, weight, x.shape[1], needs[1:])
    if not x.size:
        return zeroed(plan, dx, *gradients)
    passes = _Passes(plan, x, _groups(mean))
    target, g = dx or (g if in_place else None), passes.rows(g)
    weight, variance = passes.affine(weight, None)[0], passes.statistic(variance)
    forward = passes.given_line(weight, offset, mean, variance, eps)
    line = Line(forward.center, passes.table(), passes.table())
    # With one sample, its gradients are the whole.
    shape = (passes.grid.samples, x.shape[1])
    shares = tuple(each if each and shape[0] == 1 else plan.scratch(shape, passes.dtype) for each in gradients)
    through = lanewise_formula(activation.gradient)
    # A slope that takes an exponential costs more to compute again than to store, where dx is about to go.
    keeps = target and not activation.gradient.atoms.keys() <= {"where", "maximum", "minimum"}
    kept = passes.rows(target) if target and keeps else Buffer.absent(x.dtype)
    sums = passes.sum_columns(moments.column_products, moments.plane_products, g, forward, through, kept)
    g, activation = (kept, IDENTITY) if keeps else (g, activation)
    passes.fit(moments.fit_gradient, eps, sums, (weight, variance), shares, line)
    for gradient, by_sample in zip(gradients, shares, strict=True):
        if gradient and gradient is not by_sample:
            add_sum(plan, gradient, by_sample)
    if target:
        passes.apply(_input_gradient(activation), target, *line, g, forward.slope, forward.offset)
    return dx, *gradients
