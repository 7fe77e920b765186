"""The sums that normalisations need, and the small kernels that turn them into coefficients per column."""

import math
from collections.abc import Callable
from typing import NamedTuple

from autodiff.kernels.cpu import simd
from autodiff.kernels.cpu.runtime import helper, kernel, share
from autodiff.kernels.cpu.simd import (
    Pointer,
    Vector,
    address_of,
    lanes,
    lanewise,
    load,
    splat,
    store,
    total,
    where,
    widen,
)
from autodiff.kernels.tuning import MOMENT_ROWS, PRODUCT_ROWS


class Grid(NamedTuple):
    """Samples of (rows, width), where a row is some pixels side by side, cut into `down` pieces of rows.

    Tables with a value per column have rows of `padded` elements, a whole number of vectors.
    Images in C order have a piece for each image, whose columns are its planes.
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
                pair = simd.load_like(running + j, x), simd.load_like(running + grid.padded + j, x)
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
        simd.prefetch_each(x + i * lanes(x), (_ahead(MOMENT_ROWS, count, grid),))
        deviation = load(x + i * grid.width, count) - shift
        sums, squares = sums + deviation, squares + deviation * deviation
    return _merge_moments(moments, widen(shift), widen(sums), widen(squares), 1 / rows, rows / (seen + rows))


@helper
def _include_products(
    pair: tuple, arrays: tuple, at: int, rows: int, seen: int, column: int, count: int, grid: Grid
) -> tuple:
    x, g, line, through = arrays[0] + at, arrays[1] + at, arrays[2], arrays[3]
    kept = arrays[4]
    center = load(line.center + column, count)
    slope, offset = load(line.slope + column, count), load(line.offset + column, count)
    sums, strip, products = pair[0], splat(x, 0), splat(x, 0)
    for i in range(rows):
        simd.prefetch_each(x + i * lanes(x), (_ahead(PRODUCT_ROWS, count, grid),))
        simd.prefetch_each(g + i * lanes(x), (_ahead(PRODUCT_ROWS, count, grid),))
        deviation = load(x + i * grid.width, count) - center
        gradient = through(load(g + i * grid.width, count), deviation * slope + offset)
        products += gradient * deviation
        if simd.is_narrow(x):  # float32 has digits to spare for a few 16-bit terms
            strip += gradient
        else:
            sums += widen(gradient)
        if address_of(kept):
            store(kept + (at + i * grid.width), gradient, count)
    return sums + widen(strip) if simd.is_narrow(x) else sums, pair[1] + widen(products)


@kernel
def column_moments(part: int, parts: int, arrays: tuple, sums: Pointer, grid: Grid) -> None:
    """The mean and variance of each column of each piece of (x,)."""
    _sum_columns(part, parts, _include_moments, MOMENT_ROWS, arrays, sums, grid)


@kernel
def column_products(part: int, parts: int, arrays: tuple, sums: Pointer, grid: Grid) -> None:
    """Σ g and Σ g * (x - center) for each column of each piece of (x, g, the output's line, `through`, `kept`).

    The gradient that counts is `through(g, the line's value)`. It is stored in `kept`, unless that is null.
    """
    _sum_columns(part, parts, _include_products, PRODUCT_ROWS, arrays, sums, grid)


@helper
def row_moments(row: Pointer, n: int, centred: bool) -> tuple[float, float]:
    """The mean and variance of `n` adjacent values. Unless `centred`, the mean is taken to be 0."""
    step, inverse, guess = lanes(row), 1 / n, splat(row, 0)
    # Four whole vectors at a time shorten the chains of dependent steps, and turn to float64 together.
    whole = n - n % (4 * step)
    for j in range(0, whole if centred else 0, 4 * step):
        simd.keep_rolled()
        a, b, c, d = simd.load_each(row + j, (0, step, 2 * step, 3 * step), step)
        guess += (a * inverse + b * inverse) + (c * inverse + d * inverse)
    for j in range(whole, n if centred else 0, step):
        simd.keep_rolled()
        guess += load(row + j, n - j) * inverse
    guess = splat(row, total(guess))
    sums = squares = widen(splat(row, 0))
    for j in range(0, whole, 4 * step):
        simd.keep_rolled()
        a, b, c, d = simd.load_each(row + j, (0, step, 2 * step, 3 * step), step)
        a, b, c, d = a - guess, b - guess, c - guess, d - guess
        sums, squares = sums + widen((a + b) + (c + d)), squares + widen(a * a + b * b + c * c + d * d)
    for j in range(whole, n, step):
        simd.keep_rolled()
        a = where(simd.in_range(row, n - j), load(row + j, n - j) - guess, 0)
        sums, squares = sums + widen(a), squares + widen(a * a)
    drift = total(sums) * inverse if centred else 0.0
    variance = total(squares) * inverse - drift * drift
    return simd.first_lane(guess) + drift, 0.0 if variance < 0 else variance


@kernel
def plane_moments(part: int, parts: int, arrays: tuple, sums: Pointer, grid: Grid) -> None:
    """`column_moments` for images in C order."""
    first, stop = share(grid.samples * grid.down * grid.channels, part, parts)
    for plane in range(first, stop):
        own = sums + plane // grid.channels * 2 * grid.padded + plane % grid.channels
        own[0], own[grid.padded] = row_moments(arrays[0] + plane * grid.piece_rows, grid.piece_rows, True)


@kernel
def plane_products(part: int, parts: int, arrays: tuple, sums: Pointer, grid: Grid) -> None:
    """`column_products` for images in C order."""
    (x, g, line, through, kept), n = arrays, grid.piece_rows
    first, stop = share(grid.samples * grid.down * grid.channels, part, parts)
    for plane in range(first, stop):
        image, channel = plane // grid.channels, plane % grid.channels
        column = image // grid.down * grid.padded + channel
        plain = products = widen(splat(x, 0))
        for at in range(plane * n, (plane + 1) * n, lanes(x)):
            simd.keep_rolled()
            count = (plane + 1) * n - at
            simd.prefetch_ahead(x + at)
            simd.prefetch_ahead(g + at)
            deviation = load(x + at, count) - line.center[column]
            gradient = through(load(g + at, count), deviation * line.slope[column] + line.offset[column])
            if address_of(kept):
                store(kept + at, gradient, count)
            gradient = where(simd.in_range(x, count), gradient, 0)
            plain, products = plain + widen(gradient), products + widen(gradient * deviation)
        own = sums + image * 2 * grid.padded + channel
        own[0], own[grid.padded] = total(plain), total(products)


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
    """Write the line that normalises each group and applies (weight, bias); and its (mean, variance, offsets)."""
    first, stop = share(grid.samples * grid.channels // grid.group_size, part, parts)
    for group in range(first, stop):
        sample, left, right = _group(group, grid)
        own = sums + sample * grid.down * 2 * grid.padded
        mean = own[left] + _pool_moments(own, left, right, own[left], grid)[0]
        variance = _pool_moments(own, left, right, mean, grid)[1]
        moments[0][group], moments[1][group] = mean, variance
        rounded, scale = moments[0][group], 1 / math.sqrt(moments[1][group] + eps)
        for channel in range(left, right):
            slope = scale * affine[0][channel]
            offset = affine[1][channel] + (rounded - mean) * slope
            moments[2][sample * grid.channels + channel] = offset
            _spread(line.center, sample, channel, rounded, grid)
            _spread(line.slope, sample, channel, slope, grid)
            _spread(line.offset, sample, channel, offset, grid)


@kernel
def spread_moments(part: int, parts: int, affine: tuple, moments: tuple, line: Line, grid: Grid, eps: float) -> None:
    """Write the line for a given (mean, variance) and (weight, offset). Its slope has the bits of `fit_moments`'s."""
    first, stop = share(grid.samples * grid.channels // grid.group_size, part, parts)
    for group in range(first, stop):
        sample, left, right = _group(group, grid)
        scale = 1 / math.sqrt(moments[1][group] + eps)
        for channel in range(left, right):
            _spread(line.center, sample, channel, moments[0][group], grid)
            _spread(line.slope, sample, channel, scale * affine[0][channel], grid)
            _spread(line.offset, sample, channel, affine[1][sample * grid.channels + channel], grid)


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
