"""Batch and group normalisation, channels-last.

Each way has two passes over memory: one for sums down the columns, and one elementwise. A small kernel between them
turns the sums into coefficients per column. Batch norm is the case of one sample, and a group per channel.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.buffers import channels_last
from autodiff.kernels.cpu.compiler import helper, kernel, share
from autodiff.kernels.cpu.copying import add_copy, dense
from autodiff.kernels.cpu.elementwise import add_formula
from autodiff.kernels.cpu.plans import Buffer, Plan, planner
from autodiff.kernels.cpu.pointers import Pointer
from autodiff.kernels.cpu.reductions import FLOAT64, add_sum
from autodiff.kernels.cpu.vectors import (
    Vector,
    lanes,
    lanes_of,
    lanewise,
    load,
    load_beside,
    prefetch_each,
    splat,
    store,
    widen,
)
from autodiff.kernels.formula import Formula
from autodiff.kernels.tuning import MOMENT_ROWS, PRODUCT_ROWS

_NORMALIZED = Formula(lambda x, center, slope, offset: (x - center) * slope + offset, 4)
_GRADIENT = Formula(lambda x, center, slope, offset, g, gain: (x - center) * slope + offset + g * gain, 6)


class Grid(NamedTuple):
    """Samples of (rows, width), where a row is some pixels side by side, cut into `down` pieces of rows.

    Tables with a value per column have rows of `padded` elements, a whole number of vectors.
    """

    samples: int
    rows: int
    width: int
    padded: int
    down: int
    piece_rows: int
    channels: int
    group_size: int


class Line(NamedTuple):
    """Tables of (samples, padded), for (x - center) * slope + offset."""

    center: Pointer
    slope: Pointer
    offset: Pointer


@kernel
def _sum_columns(
    part: int, parts: int, include: Callable, height: int, arrays: tuple, sums: Pointer, grid: Grid
) -> None:
    """`include` strip after strip of rows in two running values per column: `sums` is (samples, down, 2, padded)."""
    x = arrays[0]
    first, stop = share(grid.samples * grid.down, part, parts)
    for piece in range(first, stop):
        sample, running = piece // grid.down, sums + piece * 2 * grid.padded
        top = piece % grid.down * grid.piece_rows
        bottom = min(top + grid.piece_rows, grid.rows)
        for j in range(2 * grid.padded):
            running[j] = 0
        # Bottom up: the last rows are still cached from the op before, and the first will be for the pass after.
        for end in range(bottom, top, -height):
            rows = min(height, end - top)
            start = (sample * grid.rows + end - rows) * grid.width
            for j in range(0, grid.width, lanes(x)):
                pair = load_beside(running + j, x), load_beside(running + grid.padded + j, x)
                pair = include(
                    pair, arrays, start + j, rows, bottom - end, sample * grid.padded + j, grid.width - j, grid
                )
                store(running + j, pair[0])
                store(running + grid.padded + j, pair[1])


@lanewise
def _merge_moments(
    moments: tuple, shift: Vector, sums: Vector, squares: Vector, inverse: Vector, part: Vector
) -> tuple:
    """Chan's update of (mean, variance) by a strip that has 1 / `inverse` rows, which are `part` of all so far."""
    mean, variance = moments
    drift = sums * inverse
    gap = shift - mean + drift
    return mean + gap * part, variance + (squares * inverse - drift * drift - variance + gap * gap * (1 - part)) * part


@helper
def _ahead(height: int, count: int, grid: Grid) -> int:
    """Where a column starts to prefetch, so that the columns together fetch the strip after next, front to back."""
    return (grid.width - count) * (height - 1) - 2 * height * grid.width


@helper
def _include_moments(
    moments: tuple, arrays: tuple, at: int, rows: int, seen: int, column: int, count: int, grid: Grid
) -> tuple:
    # Measured from one of its own values, a short strip loses few digits, however far from zero it lies.
    x = arrays[0] + at
    shift, sums, squares = load(x, count), splat(x, 0), splat(x, 0)
    for i in range(rows):
        prefetch_each(x + i * lanes(x), (_ahead(MOMENT_ROWS, count, grid),))
        deviation = load(x + i * grid.width, count) - shift
        sums, squares = sums + deviation, squares + deviation * deviation
    return _merge_moments(moments, widen(shift), widen(sums), widen(squares), 1 / rows, rows / (seen + rows))


@helper
def _include_products(
    pair: tuple, arrays: tuple, at: int, rows: int, seen: int, column: int, count: int, grid: Grid
) -> tuple:
    x, g = arrays[0] + at, arrays[1] + at
    center, sums, products = load(arrays[2] + column, count), pair[0], splat(x, 0)
    for i in range(rows):
        prefetch_each(x + i * lanes(x), (_ahead(PRODUCT_ROWS, count, grid),))
        prefetch_each(g + i * lanes(x), (_ahead(PRODUCT_ROWS, count, grid),))
        gradient = load(g + i * grid.width, count)
        sums, products = sums + widen(gradient), products + gradient * (load(x + i * grid.width, count) - center)
    return sums, pair[1] + widen(products)


@kernel
def column_moments(part: int, parts: int, arrays: tuple, sums: Pointer, grid: Grid) -> None:
    """The mean and variance of each column of each piece of (x,)."""
    _sum_columns(part, parts, _include_moments, MOMENT_ROWS, arrays, sums, grid)


@kernel
def column_products(part: int, parts: int, arrays: tuple, sums: Pointer, grid: Grid) -> None:
    """Σ g and Σ g * (x - center) for each column of each piece of (x, g, center)."""
    _sum_columns(part, parts, _include_products, PRODUCT_ROWS, arrays, sums, grid)


@helper
def _group(index: int, grid: Grid) -> tuple[int, int, int]:
    """The sample of a group, and its range of channels."""
    sample, channel = index * grid.group_size // grid.channels, index * grid.group_size % grid.channels
    return sample, channel, channel + grid.group_size


@helper
def _spread(table: Pointer, sample: int, channel: int, value: float, grid: Grid) -> None:
    """Write `value` in each column of a channel."""
    while channel < grid.width:
        table[sample * grid.padded + channel] = value
        channel += grid.channels


@helper
def _pool_moments(sums: Pointer, left: int, right: int, origin: float, grid: Grid) -> tuple[float, float]:
    """The means of x - origin and of its square, over some channels of the sample whose moments are `sums`."""
    first = second = 0.0
    for piece in range(grid.down):
        rows = min(grid.piece_rows, grid.rows - piece * grid.piece_rows)
        means = sums + piece * 2 * grid.padded
        for channel in range(left, right):
            while channel < grid.width:
                gap = means[channel] - origin
                first += rows * gap
                second += rows * (means[grid.padded + channel] + gap * gap)
                channel += grid.channels
    inverse = grid.channels / (grid.rows * grid.width * grid.group_size)
    return first * inverse, second * inverse


@kernel
def fit_moments(
    part: int, parts: int, sums: Pointer, affine: tuple, moments: tuple, line: Line, grid: Grid, eps: float
) -> None:
    """Write each group's (mean, variance) in `moments`, and the line that normalises it and applies (weight, bias)."""
    first, stop = share(grid.samples * grid.channels // grid.group_size, part, parts)
    for group in range(first, stop):
        sample, left, right = _group(group, grid)
        own = sums + sample * grid.down * 2 * grid.padded
        mean = own[left] + _pool_moments(own, left, right, own[left], grid)[0]
        variance = _pool_moments(own, left, right, mean, grid)[1]
        moments[0][group], moments[1][group] = mean, variance
        rounded, scale = moments[0][group], 1 / math.sqrt(variance + eps)
        for channel in range(left, right):
            slope = scale * affine[0][channel]
            _spread(line.center, sample, channel, rounded, grid)
            _spread(line.slope, sample, channel, slope, grid)
            _spread(line.offset, sample, channel, affine[1][channel] + (rounded - mean) * slope, grid)


@kernel
def spread_moments(
    part: int, parts: int, weight: Pointer, moments: tuple, tables: tuple, grid: Grid, eps: float
) -> None:
    """Fill two tables with each column's mean, and its weight over its standard deviation."""
    first, stop = share(grid.samples * grid.channels // grid.group_size, part, parts)
    for group in range(first, stop):
        sample, left, right = _group(group, grid)
        for channel in range(left, right):
            _spread(tables[0], sample, channel, moments[0][group], grid)
            _spread(tables[1], sample, channel, weight[channel] / math.sqrt(moments[1][group] + eps), grid)


@kernel
def fit_gradient(
    part: int, parts: int, sums: Pointer, given: tuple, gradients: tuple, line: Line, grid: Grid, eps: float
) -> None:
    """From (weight, variance), write each sample's (dweight, dbias), and the line that the moments add to dx."""
    weight, variance = given
    inverse = grid.channels / (grid.rows * grid.width * grid.group_size)
    first, stop = share(grid.samples * grid.channels // grid.group_size, part, parts)
    for group in range(first, stop):
        sample, left, right = _group(group, grid)
        scale, slope, offset = 1 / math.sqrt(variance[group] + eps), 0.0, 0.0
        for channel in range(left, right):
            plain = product = 0.0
            for piece in range(sample * grid.down, (sample + 1) * grid.down):
                column = channel
                while column < grid.width:
                    plain += sums[piece * 2 * grid.padded + column]
                    product += sums[(piece * 2 + 1) * grid.padded + column]
                    column += grid.channels
            at = sample * grid.channels + channel
            gradients[0][at], gradients[1][at] = product * scale, plain
            slope, offset = slope - weight[channel] * product, offset - weight[channel] * plain
        for channel in range(left, right):
            _spread(line.slope, sample, channel, slope * scale * scale * scale * inverse, grid)
            _spread(line.offset, sample, channel, offset * scale * inverse, grid)


def parameter(plan: Plan, values: Buffer | None, default: float, size: int, dtype: np.dtype) -> Buffer:
    """A weight or bias in C order, or `size` times `default` in its absence."""
    return dense(plan, values) if values else plan.table(np.full(size, default), dtype)


def zeroed(plan: Plan, *outputs: Buffer | None) -> tuple:
    """`outputs`, once the plan has filled them with zeros: the sums over an empty input."""
    for output in filter(None, outputs):
        add_copy(plan, output, plan.table(0, output.dtype))
    return outputs


class _Passes:
    """The launches over a non-empty (N, C, *). Without `groups`, each channel has moments over the whole batch."""

    def __init__(self, plan: Plan, x: Buffer, groups: int | None) -> None:
        self.plan, self.dtype, self.order = plan, x.dtype, channels_last(x.ndim)
        samples, channels, step = x.shape[0] if groups else 1, x.shape[1], lanes_of(x.dtype)
        pixels, self.parts = x.size // (samples * channels), plan.parts(x.size)
        down = 1 if samples >= 8 * self.parts else min(pixels, self.parts // math.gcd(self.parts, samples))

        def cost(together: int) -> float:
            # In vectors: those of each row, a few more to start the row, and the scalar work on the tables.
            width = together * channels
            return pixels / together * (-(-width // step) + 2 + (width % step > 0)) + 4 * width * down

        together = min(
            (n for n in range(1, min(pixels // down, tuning.MOST_PIXELS_IN_ROW) + 1) if pixels % n == 0), key=cost
        )
        width, group_size = together * channels, channels // (groups or channels)
        rows, padded = pixels // together, -(-width // step) * step
        piece_rows = -(-rows // down)
        self.grid = Grid(samples, rows, width, padded, -(-rows // piece_rows), piece_rows, channels, group_size)
        self.fitting_parts = plan.parts(16 * samples * down * width)
        self.x = self.rows(x)

    def rows(self, image: Buffer) -> Buffer:
        return dense(self.plan, image, self.order).view(self.grid[:3])

    def table(self) -> Buffer:
        samples, _, width, padded = self.grid[:4]
        return self.plan.scratch((samples, padded), self.dtype).view((samples, 1, width), (padded, 0, 1))

    def parameter(self, values: Buffer | None, default: float) -> Buffer:
        return parameter(self.plan, values, default, self.grid.channels, self.dtype)

    def sum_columns(self, summing: Callable, *others: Buffer) -> Buffer:
        sums = self.plan.scratch((self.grid.samples, self.grid.down, 2, self.grid.padded), FLOAT64)
        self.plan.launch(summing, self.parts, (self.x, *others), sums, self.grid)
        return sums

    def fit(self, fitting: Callable, eps: float, *args: object) -> None:
        self.plan.launch(fitting, self.fitting_parts, *args, self.grid, float(eps))

    def apply(self, formula: Formula, result: Buffer, *others: Buffer) -> None:
        add_formula(self.plan, formula, self.dtype, [self.x, *others], [self.rows(result)])


def _forward(
    plan: Plan, x: Buffer, weight: Buffer | None, bias: Buffer | None, groups: int | None, eps: float
) -> tuple:
    y = plan.output(x.shape, x.dtype, channels_last(x.ndim))
    moments = tuple(plan.output((x.shape[0], groups) if groups else x.shape[1:2], x.dtype) for _ in range(2))
    if not x.size:
        return zeroed(plan, y, *moments)
    passes = _Passes(plan, x, groups)
    line = Line(passes.table(), passes.table(), passes.table())
    affine = passes.parameter(weight, 1), passes.parameter(bias, 0)
    passes.fit(fit_moments, eps, passes.sum_columns(column_moments), affine, moments, line)
    passes.apply(_NORMALIZED, y, *line)
    return y, *moments


def _backward(
    plan: Plan,
    g: Buffer,
    x: Buffer,
    weight: Buffer | None,
    moments: tuple,
    groups: int | None,
    eps: float,
    needs: tuple,
) -> tuple:
    dx = plan.output(x.shape, x.dtype, channels_last(x.ndim)) if needs[0] else None
    gradients = [plan.output(x.shape[1:2], x.dtype) if need else None for need in needs[1:]]
    if not x.size:
        return zeroed(plan, dx, *gradients)
    passes = _Passes(plan, x, groups)
    line, gain = Line(passes.table(), passes.table(), passes.table()), passes.table()
    g, weight, moments = passes.rows(g), passes.parameter(weight, 1), tuple(dense(plan, item) for item in moments)
    # With one sample, its gradients are the whole.
    shape = (passes.grid.samples, x.shape[1])
    shares = tuple(gradient if gradient and shape[0] == 1 else plan.scratch(shape, x.dtype) for gradient in gradients)
    passes.fit(spread_moments, eps, weight, moments, (line.center, gain))
    sums = passes.sum_columns(column_products, g, line.center)
    passes.fit(fit_gradient, eps, sums, (weight, moments[1]), shares, line)
    for gradient, by_sample in zip(gradients, shares, strict=True):
        if gradient and gradient is not by_sample:
            add_sum(plan, gradient, by_sample)
    if dx:
        passes.apply(_GRADIENT, dx, *line, g, gain)
    return dx, *gradients


@planner
def batch_norm(plan: Plan, x: Buffer, weight: Buffer | None, bias: Buffer | None, *, eps: float) -> tuple:
    """(y, mean, biased variance) of (N, C, *), with weight, bias and moments of (C,). An empty x has moments 0."""
    return _forward(plan, x, weight, bias, None, eps)


@planner
def batch_norm_backward(
    plan: Plan, g: Buffer, x: Buffer, weight: Buffer | None, mean: Buffer, variance: Buffer, *, eps: float, needs: tuple
) -> tuple:
    """The gradients of `batch_norm`'s y for x, weight and bias; None where `needs` is false."""
    return _backward(plan, g, x, weight, (mean, variance), None, eps, needs)


@planner
def batch_norm_eval(
    plan: Plan, x: Buffer, weight: Buffer | None, bias: Buffer | None, mean: Buffer, variance: Buffer, *, eps: float
) -> Buffer:
    """(N, C, *) normalised by a given mean and variance of (C,)."""
    y = plan.output(x.shape, x.dtype, channels_last(x.ndim))
    if x.size:
        passes = _Passes(plan, x, None)
        line, moments = Line(passes.table(), passes.table(), passes.table()), (dense(plan, mean), dense(plan, variance))
        passes.fit(spread_moments, eps, passes.parameter(weight, 1), moments, (line.center, line.slope))
        add_copy(plan, line.offset.view((passes.grid.width // mean.size, mean.size)), passes.parameter(bias, 0))
        passes.apply(_NORMALIZED, y, *line)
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
