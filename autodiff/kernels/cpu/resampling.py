"""Table-driven reads of channels-last images: weighted sums of pixels, and shuffles of elements."""

import math
from typing import NamedTuple

import numpy as np

from autodiff.kernels.buffers import channels_last
from autodiff.kernels.cpu.compiler import helper, kernel, share
from autodiff.kernels.cpu.copying import dense
from autodiff.kernels.cpu.plans import Buffer, Plan, planner
from autodiff.kernels.cpu.pointers import Pointer, keep_rolled
from autodiff.kernels.cpu.vectors import lanes, load, splat, store, total
from autodiff.kernels.stencils import Shuffle, Stencil, Stretch


class Sparse(NamedTuple):
    """Target i is the sum of weights[t] times source places[t], for t in range(starts[i], starts[i + 1])."""

    targets: int
    sources: int
    starts: Pointer
    places: Pointer
    weights: Pointer


@helper
def _mix(out: Pointer, x: Pointer, width: int, places: Pointer, weights: Pointer, taps: int) -> None:
    """Write the weighted sum of `taps` rows of x, each of `width` elements."""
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
        if taps == 1 and down.weights[t] == 1:
            line = image + down.places[t] * width
        else:
            _mix(line, image, width, down.places + t, down.weights + t, taps)
        for j in range(across.targets):
            t, out = across.starts[j], y + (row * across.targets + j) * channels
            _mix(out, line, channels, across.places + t, across.weights + t, across.starts[j + 1] - t)


def _sparse(plan: Plan, stencils: tuple[Stencil, ...], transposed: bool, dtype: np.dtype) -> Sparse:
    """The map of one or two axes, flattened."""
    outer, inner = (Stretch(1, 1, 1, "nearest"), Stretch(1, 1, 1, "nearest"), *stencils)[-2:]
    (outer_places, outer_weights), (inner_places, inner_weights) = outer.taps(), inner.taps()
    weights = outer_weights[:, None, :, None] * inner_weights[:, None]
    i, j, outer_tap, inner_tap = used = np.nonzero(weights)
    targets = i * inner.length + j
    sources = outer_places[i, outer_tap] * inner.size + inner_places[j, inner_tap]
    counts = outer.length * inner.length, outer.size * inner.size
    if transposed:
        targets, sources, counts = sources, targets, counts[::-1]
    order = np.argsort(targets, kind="stable")
    starts = np.searchsorted(targets[order], np.arange(counts[0] + 1))
    return Sparse(*counts, plan.table(starts), plan.table(sources[order]), plan.table(weights[used][order], dtype))


@planner
def resample(plan: Plan, x: Buffer, *, stencils: tuple[Stencil, ...], transposed: bool) -> Buffer:
    """Apply a stencil, or its transpose, along each of the 1 to 3 spatial axes of (N, C, *size)."""
    order, (images, channels) = channels_last(x.ndim), x.shape[:2]
    y = plan.output((images, channels, *(s.size if transposed else s.length for s in stencils)), x.dtype, order)
    if y.size:
        down, across = (_sparse(plan, some, transposed, x.dtype) for some in (stencils[:-1], stencils[-1:]))
        # The spare room keeps the lines of two parts in different cache lines.
        parts, room = plan.parts(x.size + y.size, most=images * down.targets), across.sources * channels + 64
        lines = plan.scratch((parts, room), x.dtype)
        plan.launch(_resample, parts, y, dense(plan, x, order), lines, (images, channels, room), down, across)
    return y


@kernel
def _blend(part: int, parts: int, y: Pointer, x: Pointer, weights: Pointer, places: Pointer, shape: tuple) -> None:
    images, pixels, channels, points, taps = shape
    first, stop = share(images * points, part, parts)
    for image in range(first // points, (stop + points - 1) // points):
        source = x + image * pixels * channels
        for p in range(max(first, image * points), min(stop, (image + 1) * points)):
            _mix(y + p * channels, source, channels, places + p * taps, weights + p * taps, taps)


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
                at, products = origin + places[t] * channels, splat(x, 0)
                for c in range(0, channels, lanes(x)):
                    keep_rolled()
                    slope = load(g + (p * channels + c), channels - c)
                    products += slope * load(x + (at + c), channels - c)
                    store(dx + (at + c), load(dx + (at + c), channels - c) + slope * weights[t], channels - c)
                dweights[t] = total(products)


@planner
def blend_backward(plan: Plan, g: Buffer, x: Buffer, weights: Buffer, places: Buffer) -> tuple[Buffer, Buffer]:
    """The gradients of `blend` for x and the weights."""
    dx, dweights = (plan.output(like.shape, x.dtype, channels_last(like.ndim)) for like in (x, weights))
    inputs, shape = _blend_arguments(plan, x, weights, places)
    parts = plan.parts(g.size * places.shape[1], most=x.shape[0])
    plan.launch(_blend_backward, parts, dx, dweights, (dense(plan, g, channels_last(g.ndim)), *inputs), shape)
    return dx, dweights


@kernel
def _shuffle(part: int, parts: int, y: Pointer, x: Pointer, places: Pointer, rows: int, width: int) -> None:
    first, stop = share(rows, part, parts)
    for row in range(first, stop):
        out, line = y + row * width, x + row * width
        for i in range(width):
            out[i] = line[places[i]]


@planner
def shuffle(plan: Plan, x: Buffer, *, moves: Shuffle) -> Buffer:
    """(N, *moves.before) to (N, *moves.after)."""
    order, width = channels_last(x.ndim), math.prod(moves.block)
    y = plan.output((x.shape[0], *moves.after), x.dtype, order)
    if y.size:
        places, rows = plan.table(moves.places()), x.size // width
        plan.launch(_shuffle, plan.parts(x.size, most=rows), y, dense(plan, x, order), places, rows, width)
    return y
