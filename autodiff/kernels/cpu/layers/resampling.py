"""Table-driven reads of channels-last images: weighted sums of pixels, and shuffles of elements."""

import math
from typing import NamedTuple

import numpy as np

from autodiff.dtypes import FALLBACK
from autodiff.kernels.buffers import channels_last, repeated_zero
from autodiff.kernels.cpu.layers.tables import kept_tables
from autodiff.kernels.cpu.loops.copying import dense, move
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer, is_narrow, keep_rolled, lanes, load, splat, store, total
from autodiff.kernels.cpu.simd.pointers import typed_like
from autodiff.kernels.stencils import Shuffle, Stencil, sparse_rows

# So many spare elements keep the scratch space of two parts in different cache lines.
_SPARE = 64


class Sparse(NamedTuple):
    """Target i is the sum of weights[t] times source places[t], for t in range(starts[i], starts[i + 1])."""

    targets: int
    sources: int
    starts: Pointer
    places: Pointer
    weights: Pointer


@helper
def mix(out: Pointer, x: Pointer, width: int, places: Pointer, weights: Pointer, taps: int) -> None:
    """Write the weighted sum of `taps` rows of x, each of `width` elements."""
    if width == 1:
        value = 0.0
        for t in range(taps):
            keep_rolled()
            value += x[places[t]] * weights[t]
        out[0] = value
        return
    step, c = lanes(x), 0
    # Two vectors at a time share the look-up of a tap, and do not wait for each other's sums.
    while c + step < width:
        low, high = splat(x, 0), splat(x, 0)
        for t in range(taps):
            keep_rolled()
            row = x + (places[t] * width + c)
            low, high = low + load(row) * weights[t], high + load(row + step, width - c - step) * weights[t]
        store(out + c, low)
        store(out + (c + step), high, width - c - step)
        c += 2 * step
    if c < width:
        low = splat(x, 0)
        for t in range(taps):
            keep_rolled()
            low += load(x + (places[t] * width + c), width - c) * weights[t]
        store(out + c, low, width - c)


@helper
def _same_taps(axis: Sparse, a: int, b: int) -> bool:
    return axis.places[a] == axis.places[b] and axis.weights[a] == axis.weights[b]


@kernel
def _resample(
    part: int, parts: int, y: Pointer, x: Pointer, lines: Pointer, shape: tuple, down: Sparse, across: Sparse
) -> None:
    """For each target line: mix whole source lines into one that stays in the cache, then mix its pixels."""
    images, channels, line_room = shape
    width = across.sources * channels
    first, stop = share(images * down.targets, part, parts)
    for row in range(first, stop):
        image, i = x + row // down.targets * down.sources * width, row % down.targets
        t, taps, line = down.starts[i], down.starts[i + 1] - down.starts[i], lines + part * line_room
        is_copy = taps == 1 and down.weights[t] == 1
        # Nearest upsampling repeats whole lines.
        if is_copy and row > first and i and down.starts[i - 1] == t - 1 and _same_taps(down, t - 1, t):
            length = across.targets * channels
            for c in range(0, length, lanes(y)):
                store(y + (row * length + c), load(y + ((row - 1) * length + c), length - c), length - c)
            continue
        if is_copy and not is_narrow(x):
            line = typed_like(image + down.places[t] * width, lines)
        else:
            mix(line, image, width, down.places + t, down.weights + t, taps)
        for j in range(across.targets):
            t, out = across.starts[j], y + (row * across.targets + j) * channels
            mix(out, line, channels, across.places + t, across.weights + t, across.starts[j + 1] - t)


# One axis has far fewer sizes than images have shapes.
@kept_tables
def sparse_tables(stencils: tuple[Stencil, ...], transposed: bool, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """The three arrays of a `Sparse`."""
    _, starts, places, weights = sparse_rows(stencils, transposed)
    return starts, places, weights.astype(dtype)


@planner
def _mix_axes(plan: Plan, x: Buffer, sized: Buffer, *tables: Buffer) -> Buffer:
    """`resample`. All that depends on the images' size comes in arrays, so that a template serves every size."""
    order, (images, channels) = channels_last(x.ndim), x.shape[:2]
    y = plan.output((images, channels, *sized.shape), x.dtype, order)
    if y.size:
        down = Sparse(math.prod(y.shape[2:-1]), math.prod(x.shape[2:-1]), *tables[:3])
        across = Sparse(y.shape[-1], x.shape[-1], *tables[3:])
        parts, room = plan.parts(x.size + y.size, most=images * down.targets), across.sources * channels + _SPARE
        lines = plan.scratch((parts, room), FALLBACK[x.dtype])
        plan.launch(_resample, parts, y, dense(plan, x, order), lines, (images, channels, room), down, across)
    return y


def resample(x: np.ndarray, *, stencils: tuple[Stencil, ...], transposed: bool) -> np.ndarray:
    """Apply a stencil, or its transpose, along each of the 1 to 3 spatial axes of (N, C, *size)."""
    shape, wide = tuple([s.size if transposed else s.length for s in stencils]), FALLBACK[x.dtype]
    down, across = sparse_tables(stencils[:-1], transposed, wide), sparse_tables(stencils[-1:], transposed, wide)
    return _mix_axes(x, repeated_zero(shape, wide), *down, *across)


@kernel
def _blend(part: int, parts: int, y: Pointer, x: Pointer, weights: Pointer, places: Pointer, shape: tuple) -> None:
    images, pixels, channels, points, taps = shape
    first, stop = share(images * points, part, parts)
    for image in range(first // points, (stop + points - 1) // points):
        source = x + image * pixels * channels
        for p in range(max(first, image * points), min(stop, (image + 1) * points)):
            mix(y + p * channels, source, channels, places + p * taps, weights + p * taps, taps)


def _blend_arguments(plan: Plan, x: Buffer, weights: Buffer, places: Buffer) -> tuple[tuple, tuple]:
    """The inputs channels-last, and the numbers of images, pixels, channels, points and taps."""
    inputs = tuple(dense(plan, buffer, channels_last(buffer.ndim)) for buffer in (x, weights, places))
    return inputs, (x.shape[0], math.prod(x.shape[2:]), x.shape[1], math.prod(places.shape[2:]), places.shape[1])


@planner
def blend(plan: Plan, x: Buffer, weights: Buffer, places: Buffer) -> Buffer:
    """(N, C, *points) sums of the pixels of x (N, C, *size) at flat `places`, by `weights`: both (N, taps, *points)."""
    y = plan.output((*x.shape[:2], *places.shape[2:]), x.dtype, channels_last(places.ndim))
    if y.size:
        inputs, shape = _blend_arguments(plan, x, weights, places)
        plan.launch(_blend, plan.parts(y.size * places.shape[1]), y, *inputs, shape)
    return y


@helper
def _pull(dx: Pointer, x: Pointer, g: Pointer, channels: int, weight: float) -> float:
    """Backward through one tap: add weight * g to the pixel's gradient, and return the weight's."""
    if channels == 1:
        dx[0] += g[0] * weight
        return g[0] * x[0]
    products = splat(x, 0)
    for c in range(0, channels, lanes(x)):
        keep_rolled()
        slope = load(g + c, channels - c)
        products += slope * load(x + c, channels - c)
        store(dx + c, load(dx + c, channels - c) + slope * weight, channels - c)
    return total(products)


@kernel
def _blend_backward(part: int, parts: int, dx: Pointer, dweights: Pointer, inputs: tuple, shape: tuple) -> None:
    (g, x, weights, places), (images, pixels, channels, points, taps) = inputs, shape
    first, stop = share(images, part, parts)
    for image in range(first, stop):
        origin = image * pixels * channels
        for at in range(origin, origin + pixels * channels):
            dx[at] = 0
        for p in range(image * points, (image + 1) * points):
            for t in range(p * taps, (p + 1) * taps):
                at = origin + places[t] * channels
                dweights[t] = _pull(dx + at, x + at, g + p * channels, channels, weights[t])


@planner
def blend_backward(plan: Plan, g: Buffer, x: Buffer, weights: Buffer, places: Buffer) -> tuple[Buffer, Buffer]:
    """The gradients of `blend` for x and the weights."""
    dx, dweights = (plan.output(like.shape, x.dtype, channels_last(like.ndim)) for like in (x, weights))
    inputs, shape = _blend_arguments(plan, x, weights, places)
    parts = plan.parts(g.size * places.shape[1], most=x.shape[0])
    plan.launch(_blend_backward, parts, dx, dweights, (dense(plan, g, channels_last(g.ndim)), *inputs), shape)
    return dx, dweights


@helper
def _corner(i: int, j: int, row: float, column: float, height: int, width: int) -> tuple:
    """Of the 2 x 2 pixels around a point: the flat place of pixel (i, j), or -1 outside, and its two weights."""
    top, left = np.floor(row), np.floor(column)
    inside = (top >= -i) & (top < height - i) & (left >= -j) & (left < width - j)
    place = (int(top) + i) * width + int(left) + j if inside else -1
    return place, row - top if i else 1 - (row - top), column - left if j else 1 - (column - left)


@kernel
def _read_between(part: int, parts: int, y: Pointer, inputs: tuple, shape: tuple, lists: tuple, room: int) -> None:
    (x, rows, columns), (images, channels, height, width, points) = inputs, shape
    places, weights = lists[0] + part * room, lists[1] + part * room
    first, stop = share(images * points, part, parts)
    for image in range(first // points, (stop + points - 1) // points):
        for p in range(max(first, image * points), min(stop, (image + 1) * points)):
            row, column, taps = rows[p], columns[p], 0
            for t in range(4):
                place, down, across = _corner(t // 2, t % 2, row, column, height, width)
                places[taps], weights[taps] = max(place, 0), down * across
                # A point that is not finite has NaN weights, which must reach the result.
                taps += (place >= 0) | np.isnan(down * across)
            mix(y + p * channels, x + image * height * width * channels, channels, places, weights, taps)


def _between_arguments(plan: Plan, x: Buffer, rows: Buffer, columns: Buffer) -> tuple[tuple, tuple]:
    inputs = dense(plan, x, channels_last(4)), dense(plan, rows), dense(plan, columns)
    return inputs, (*x.shape, math.prod(rows.shape[1:]))


@planner
def read_between(plan: Plan, x: Buffer, rows: Buffer, columns: Buffer) -> Buffer:
    """(N, C, *points) bilinear values of x (N, C, H, W), which is zero outside, at positions (N, *points) in pixels."""
    y = plan.output((*x.shape[:2], *rows.shape[1:]), x.dtype, channels_last(rows.ndim + 1))
    if y.size:
        parts = plan.parts(4 * y.size)
        lists = tuple(plan.scratch((parts, _SPARE), dtype) for dtype in (np.dtype(np.int64), x.dtype))
        plan.launch(_read_between, parts, y, *_between_arguments(plan, x, rows, columns), lists, _SPARE)
    return y


@kernel
def _read_between_backward(part: int, parts: int, outputs: tuple, g: Pointer, inputs: tuple, shape: tuple) -> None:
    (dx, drows, dcolumns), (x, rows, columns), (images, channels, height, width, points) = outputs, inputs, shape
    first, stop = share(images, part, parts)
    for image in range(first, stop):
        origin = image * height * width * channels
        for at in range(origin, origin + height * width * channels):
            dx[at] = 0
        for p in range(image * points, (image + 1) * points):
            row, column, drow, dcolumn = rows[p], columns[p], 0.0, 0.0
            for t in range(4):
                place, down, across = _corner(t // 2, t % 2, row, column, height, width)
                if place >= 0:
                    at = origin + place * channels
                    slope = _pull(dx + at, x + at, g + p * channels, channels, down * across)
                    drow += slope * (across if t // 2 else -across)
                    dcolumn += slope * (down if t % 2 else -down)
            drows[p], dcolumns[p] = drow, dcolumn


@planner
def read_between_backward(plan: Plan, g: Buffer, x: Buffer, rows: Buffer, columns: Buffer) -> tuple:
    """The gradients of `read_between` for its three inputs."""
    outputs = plan.output(x.shape, x.dtype, channels_last(4)), *(plan.output(rows.shape, x.dtype) for _ in range(2))
    parts, g = plan.parts(4 * g.size, most=x.shape[0]), dense(plan, g, channels_last(g.ndim))
    plan.launch(_read_between_backward, parts, outputs, g, *_between_arguments(plan, x, rows, columns))
    return outputs


@kernel
def _shuffle(part: int, parts: int, y: Pointer, x: Pointer, places: Pointer, rows: int, width: int) -> None:
    first, stop = share(rows, part, parts)
    for row in range(first, stop):
        out, line = y + row * width, x + row * width
        for i in range(width):
            move(line + places[i], out + i)


@planner
def shuffle(plan: Plan, x: Buffer, *, moves: Shuffle) -> Buffer:
    """(N, *moves.before) to (N, *moves.after)."""
    order, width = channels_last(x.ndim), math.prod(moves.block)
    y = plan.output((x.shape[0], *moves.after), x.dtype, order)
    if y.size:
        places, rows = plan.table(moves.places()), x.size // width
        plan.launch(_shuffle, plan.parts(x.size, most=rows), y, dense(plan, x, order), places, rows, width)
    return y
