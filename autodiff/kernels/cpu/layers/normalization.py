"""Batch and group normalisation, channels-last or in C order.

Each way has two passes over memory: one for sums down the columns, and one elementwise. A small kernel between them
turns the sums into coefficients per column. Batch norm is the case of one sample, and a group per channel.

Batch norm can add a `skip` and apply an activation in its second pass, at no cost in memory traffic. The way back
then computes the activation's input again, bit for bit.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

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
def _gradients(activation: Activation) -> tuple[Formula, Formula]:
    """The elementwise passes for the gradient of the skip, and for that of x."""
    through = activation.gradient.function
    dskip = Formula(lambda x, center, slope, offset, skip, g: through(g, _on_line(x, center, slope, offset, skip)), 6)

    def dx(x: Any, center: Any, slope: Any, offset: Any, g: Any, gain: Any, shift: Any) -> Any:
        return _on_line(x, center, slope, offset) + through(g, _on_line(x, center, gain, shift)) * gain

    return dskip, Formula(dx, 7)


def parameter(plan: Plan, values: Buffer | None, default: float, size: int, dtype: np.dtype) -> Buffer:
    """A weight or bias in C order, or `size` times `default` in its absence."""
    if values:
        return dense(plan, values)
    # A table with room to spare serves many sizes.
    room = next(4**power for power in itertools.count(3) if size <= 4**power)
    return plan.table(np.full(room, default), dtype).view((size,))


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
        self.plan, self.dtype, self.order, self.parts = plan, x.dtype, _order(x), plan.parts(x.size)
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

    def table(self) -> Buffer:
        samples, _, width, padded = self.grid[:4]
        table = self.plan.scratch((samples, padded), self.dtype).view((samples, 1, width), (padded, 0, 1))
        return table.permute(0, 2, 1) if self.planar else table

    def line(self) -> Line:
        return Line(self.table(), self.table(), self.table())

    def affine(self, weight: Buffer | None, bias: Buffer | None) -> tuple[Buffer, Buffer]:
        size = self.grid.channels
        return parameter(self.plan, weight, 1, size, self.dtype), parameter(self.plan, bias, 0, size, self.dtype)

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


def _forward(
    plan: Plan,
    x: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    groups: int | None,
    eps: float,
    skip: Buffer | None = None,
    activation: Activation = IDENTITY,
) -> tuple:
    y, shape = plan.output(x.shape, x.dtype, _order(x)), (x.shape[0], groups) if groups else x.shape[1:2]
    residuals = [plan.output(shape, x.dtype) for _ in range(2 if activation is IDENTITY else 3)]
    if not x.size:
        return zeroed(plan, y, *residuals)
    passes = _Passes(plan, x, groups)
    line, sums = passes.line(), passes.sum_columns(moments.column_moments, moments.plane_moments)
    written = (*residuals, Buffer.absent(x.dtype))[:3]
    passes.fit(moments.fit_moments, eps, sums, passes.affine(weight, bias), written, line)
    passes.normalize(y, line, skip, activation)
    return y, *residuals


def _backward(
    plan: Plan,
    g: Buffer,
    x: Buffer,
    weight: Buffer | None,
    residuals: tuple,
    groups: int | None,
    eps: float,
    needs: tuple,
    activation: Activation = IDENTITY,
) -> tuple:
    dx = plan.output(x.shape, x.dtype, _order(x)) if needs[0] else None
    gradients = [plan.output(x.shape[1:2], x.dtype) if need else None for need in needs[1:3]]
    dskip = [plan.output(x.shape, x.dtype, _order(x)) for _ in residuals[3:]]
    if not x.size:
        return zeroed(plan, dx, *gradients, *dskip)
    passes = _Passes(plan, x, groups)
    forward = passes.line()
    line = Line(forward.center, passes.table(), passes.table())
    g, mean, variance = passes.rows(g), dense(plan, residuals[0]), dense(plan, residuals[1])
    affine = passes.affine(weight, None if activation is IDENTITY else residuals[2])
    # With one sample, its gradients are the whole.
    shape = (passes.grid.samples, x.shape[1])
    shares = tuple(gradient if gradient and shape[0] == 1 else plan.scratch(shape, x.dtype) for gradient in gradients)
    passes.fit(moments.spread_moments, eps, affine, (mean, variance), forward)
    if dskip:
        passes.apply(_gradients(activation)[0], dskip[0], *forward, passes.rows(residuals[3]), g)
        g, activation = passes.rows(dskip[0]), IDENTITY
    through = lanewise_formula(activation.gradient)
    sums = passes.sum_columns(moments.column_products, moments.plane_products, g, forward, through)
    passes.fit(moments.fit_gradient, eps, sums, (affine[0], variance), shares, line)
    for gradient, by_sample in zip(gradients, shares, strict=True):
        if gradient and gradient is not by_sample:
            add_sum(plan, gradient, by_sample)
    if dx:
        passes.apply(_gradients(activation)[1], dx, *line, g, forward.slope, forward.offset)
    return dx, *gradients, *dskip


@planner
def batch_norm(
    plan: Plan,
    x: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    skip: Buffer | None = None,
    *,
    eps: float,
    activation: Activation = IDENTITY,
) -> tuple:
    """(y, mean, biased variance) of (N, C, *), with weight, bias and moments of (C,). An empty x has moments 0.

    y is `activation` of the normalised x plus `skip`, which has its shape. With an activation, a fourth result is the
    bias as it was applied: it makes up for the rounding of the mean.
    """
    return _forward(plan, x, weight, bias, None, eps, skip, activation)


@planner
def batch_norm_backward(
    plan: Plan,
    g: Buffer,
    x: Buffer,
    weight: Buffer | None,
    *residuals: Buffer,
    eps: float,
    needs: tuple,
    activation: Activation = IDENTITY,
) -> tuple:
    """The gradients of `batch_norm`'s y for x, weight and bias, given its other results; None where not needed.

    With an activation, the `skip` may follow those results, and its gradient then follows the three.
    """
    return _backward(plan, g, x, weight, residuals, None, eps, needs, activation)


@planner
def batch_norm_eval(
    plan: Plan,
    x: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    mean: Buffer,
    variance: Buffer,
    skip: Buffer | None = None,
    *,
    eps: float,
    activation: Activation = IDENTITY,
) -> Buffer:
    """`batch_norm`'s y for a given mean and variance of (C,)."""
    y = plan.output(x.shape, x.dtype, _order(x))
    if x.size:
        passes = _Passes(plan, x, None)
        line, affine = passes.line(), passes.affine(weight, bias)
        passes.fit(moments.spread_moments, eps, affine, (dense(plan, mean), dense(plan, variance)), line)
        passes.normalize(y, line, skip, activation)
    return y


@planner
def group_norm(plan: Plan, x: Buffer, weight: Buffer | None, bias: Buffer | None, *, groups: int, eps: float) -> tuple:
    """(y, mean, biased variance) of (N, C, *), with weight and bias of (C,), and moments of (N, groups)."""
    return _forward(plan, x, weight, bias, groups, eps)


@planner
def group_norm_backward(
    plan: Plan, g: Buffer, x: Buffer, weight: Buffer | None, mean: Buffer, variance: Buffer, *, eps: float, needs: tuple
) -> tuple:
    """The gradients of `group_norm`'s y for x, weight and bias; None where `needs` is false."""
    return _backward(plan, g, x, weight, (mean, variance), mean.shape[1], eps, needs)
