"""Max and average pooling, channels-last.

One loop nest visits, for each target pixel, a box of source pixels: its window going forward, and the windows that
hold it going backward. So each target is written once, and threads never meet. Windows that tile the input have a
quicker way back, with the forward loops: each window writes its own box.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from autodiff.dtypes import FALLBACK
from autodiff.kernels import tuning
from autodiff.kernels.buffers import channels_last
from autodiff.kernels.cpu import simd
from autodiff.kernels.cpu.layers.tables import kept_tables
from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer, Vector, lanes, lanewise, load, splat, store, where, widen
from autodiff.kernels.windows import Axis, Windows

POSITION = np.dtype(np.int32)


class Reach(NamedTuple):
    """Along one axis, target i reads the sources in range(spans[2 * i], spans[2 * i + 1], step)."""

    targets: int
    sources: int
    step: int
    spans: Pointer


class Pooling(NamedTuple):
    """The arrays of a launch. `extra` holds the winners' positions, or each window's scale."""

    source: Pointer
    target: Pointer
    extra: Pointer


@kernel
def _visit(
    part: int, parts: int, begin: Callable, include: Callable, finish: Callable, arrays: Pooling, layout: tuple
) -> None:
    """For each vector of channels of each target pixel: `begin`, `include` every source in reach, and `finish`."""
    images, channels, depth, height, width, scratch, most_lines = layout
    lines, rows = scratch + part * most_lines, depth.targets * height.targets
    first, stop = share(images * rows * width.targets, part, parts)
    for row in range(first // width.targets, (stop + width.targets - 1) // width.targets):
        image, d, h = row // rows, row % rows // height.targets, row % height.targets
        origin, line_count = image * depth.sources * height.sources * width.sources, 0
        for i in range(depth.spans[2 * d], depth.spans[2 * d + 1], depth.step):
            for j in range(height.spans[2 * h], height.spans[2 * h + 1], height.step):
                lines[line_count] = (i * height.sources + j) * width.sources
                line_count += 1
        for w in range(max(first - row * width.targets, 0), min(stop - row * width.targets, width.targets)):
            left, right, place = width.spans[2 * w], width.spans[2 * w + 1], row % rows * width.targets + w
            for c in range(0, channels, lanes(arrays.source)):
                at = (row * width.targets + w) * channels + c
                state = begin(arrays, at, channels - c, lines[0] + left, place)
                for line in range(line_count):
                    tap, end = lines[line] + left, lines[line] + right
                    while tap < end:
                        simd.keep_rolled()
                        state = include(state, arrays, (origin + tap) * channels + c, channels - c, tap, place)
                        tap += width.step
                finish(state, arrays, at, channels - c, place)


@lanewise
def _lanes_like(position: Vector, model: Vector) -> Vector:
    """As many lanes of `position` as `model` has."""
    return position.shuffle(position, list(range(model.count)))


@helper
def _begin_max(arrays: Pooling, at: int, count: int, tap: int, place: int) -> tuple:
    best = splat(arrays.source, -np.inf)
    return best, _lanes_like(splat(arrays.extra, tap), best)


@helper
def _include_max(state: tuple, arrays: Pooling, at: int, count: int, tap: int, place: int) -> tuple:
    (best, position), x = state, load(arrays.source + at, count)
    simd.prefetch_ahead(arrays.source + at)
    wins = (x > best) | (x != x)
    return where(wins, x, best), where(wins, _lanes_like(splat(arrays.extra, tap), x), position)


@helper
def _finish_max(state: tuple, arrays: Pooling, at: int, count: int, place: int) -> None:
    simd.prefetch_ahead(arrays.target + at)
    simd.prefetch_ahead(arrays.extra + at)
    store(arrays.target + at, state[0], count)
    store(arrays.extra + at, state[1], count)


@helper
def _begin_sum(arrays: Pooling, at: int, count: int, tap: int, place: int) -> Vector:
    return splat(arrays.source, 0)


@helper
def _include_won(sums: Vector, arrays: Pooling, at: int, count: int, tap: int, place: int) -> Vector:
    simd.prefetch_ahead(arrays.source + at)
    simd.prefetch_ahead(arrays.extra + at)
    won = simd.load_like(arrays.extra + at, arrays.source, count) == _lanes_like(splat(arrays.extra, place), sums)
    return where(won, sums + load(arrays.source + at, count), sums)


@helper
def _include_share(sums: Vector, arrays: Pooling, at: int, count: int, tap: int, place: int) -> Vector:
    return sums + load(arrays.source + at, count) * arrays.extra[tap]


@helper
def _finish_sum(sums: Vector, arrays: Pooling, at: int, count: int, place: int) -> None:
    simd.prefetch_ahead(arrays.target + at)
    store(arrays.target + at, sums, count)


@helper
def _begin_mean(arrays: Pooling, at: int, count: int, tap: int, place: int) -> Vector:
    return widen(splat(arrays.source, 0))


@helper
def _include_mean(sums: Vector, arrays: Pooling, at: int, count: int, tap: int, place: int) -> Vector:
    simd.prefetch_ahead(arrays.source + at)
    return sums + widen(load(arrays.source + at, count))


@helper
def _finish_mean(sums: Vector, arrays: Pooling, at: int, count: int, place: int) -> None:
    store(arrays.target + at, sums * arrays.extra[place], count)


@helper
def _read_prize(arrays: Pooling, at: int, count: int, tap: int, place: int) -> tuple:
    return load(arrays.source + at, count), simd.load_like(arrays.extra + at, arrays.source, count)


@helper
def _write_prize(state: tuple, arrays: Pooling, at: int, count: int, tap: int, place: int) -> tuple:
    g, position = state
    simd.prefetch_ahead(arrays.target + at)
    store(arrays.target + at, where(position == _lanes_like(splat(arrays.extra, tap), g), g, 0), count)
    return state


@helper
def _read_share(arrays: Pooling, at: int, count: int, tap: int, place: int) -> Vector:
    return load(arrays.source + at, count) * arrays.extra[place]


@helper
def _write_share(g: Vector, arrays: Pooling, at: int, count: int, tap: int, place: int) -> Vector:
    simd.prefetch_ahead(arrays.target + at)
    store(arrays.target + at, g, count)
    return g


@helper
def _finish_nothing(state: Any, arrays: Pooling, at: int, count: int, place: int) -> None:
    pass


@kernel
def find_winners(part: int, parts: int, arrays: Pooling, layout: tuple) -> None:
    _visit(part, parts, _begin_max, _include_max, _finish_max, arrays, layout)


@kernel
def pay_winners(part: int, parts: int, arrays: Pooling, layout: tuple) -> None:
    _visit(part, parts, _begin_sum, _include_won, _finish_sum, arrays, layout)


@kernel
def average(part: int, parts: int, arrays: Pooling, layout: tuple) -> None:
    _visit(part, parts, _begin_mean, _include_mean, _finish_mean, arrays, layout)


@kernel
def pay_shares(part: int, parts: int, arrays: Pooling, layout: tuple) -> None:
    _visit(part, parts, _begin_sum, _include_share, _finish_sum, arrays, layout)


@kernel
def fill_winners(part: int, parts: int, arrays: Pooling, layout: tuple) -> None:
    _visit(part, parts, _read_prize, _write_prize, _finish_nothing, arrays, layout)


@kernel
def fill_shares(part: int, parts: int, arrays: Pooling, layout: tuple) -> None:
    _visit(part, parts, _read_share, _write_share, _finish_nothing, arrays, layout)


# One axis has far fewer sizes than images have shapes.
@kept_tables
def _window_of(axis: Axis) -> Reach:
    first, count = axis.taps()
    return Reach(axis.windows, axis.size, axis.dilation, np.stack([first, first + count * axis.dilation], 1))


@kept_tables
def _windows_over(axis: Axis) -> Reach:
    places, (starts, stops) = np.arange(axis.size), axis.bounds()
    first, stop = np.searchsorted(stops, places, "right"), np.searchsorted(starts, places, "right")
    # Of the dilated windows that span a place, one in `step` touches it, or none does.
    step = axis.dilation // math.gcd(axis.dilation, axis.stride)
    for _ in range(step):
        misses = (places + axis.padding - first * axis.stride) % axis.dilation != 0
        first += misses
    return Reach(axis.size, axis.windows, step, np.stack([first, np.where(misses, first, stop)], 1))


_is_tiled = functools.lru_cache(tuning.PLANS_PER_KERNEL)(Axis.is_tiled)


@kept_tables
def _walk(windows: Windows, visit: Callable, fill: Callable | None = None) -> tuple[tuple, dict]:
    """What `_pool` takes after its first two arrays. With `fill`, which serves tiling windows, it goes backward."""
    axes = (Axis(1, 1),) * (3 - len(windows.axes)) + windows.axes
    reach = _windows_over if fill else _window_of
    if fill and all(map(_is_tiled, axes)):
        visit, reach = fill, _window_of
    _, sources, steps, spans = zip(*map(reach, axes), strict=True)
    shape = windows.input_shape if fill else windows.output_shape
    return (np.empty((0, *sources, *shape), np.uint8), *spans), {"visit": visit, "steps": steps}


@planner
def _pool(
    plan: Plan, source: Buffer, extra: Buffer | None, sized: Buffer, *spans: Buffer, visit: Callable, steps: tuple
) -> Buffer | tuple[Buffer, Buffer]:
    """Run one of the kernels. Without `extra`, it gives the winners' positions too.

    All that depends on the images' size comes in arrays, so that a template serves every size. The shape of `sized` is
    0, the sources along three axes, and the result's spatial shape.
    """
    order, shape = channels_last(source.ndim), (*source.shape[:2], *sized.shape[4:])
    target = plan.output(shape, source.dtype, order)
    positions = None if extra else plan.output(shape, POSITION, order)
    if target.size:
        axes = zip(sized.shape[1:4], steps, spans, strict=True)
        reaches = [Reach(span.shape[0], sources, step, span) for sources, step, span in axes]
        # The spare lines keep the lists of two parts in different cache lines.
        parts, most_lines = plan.parts(source.size + target.size), reaches[0].sources * reaches[1].sources + 16
        layout = (*source.shape[:2], *reaches, plan.scratch((parts, most_lines), np.dtype(np.int64)), most_lines)
        extra = dense(plan, extra, order if extra.dtype == POSITION else None) if extra else positions
        plan.launch(visit, parts, Pooling(dense(plan, source, order), target, extra), layout)
    return (target, positions) if positions else target


@kept_tables
def _scales(windows: Windows, dtype: np.dtype) -> np.ndarray:
    return (1 / windows.divisors()).astype(dtype)


def max_pool(x: np.ndarray, *, windows: Windows) -> tuple[np.ndarray, np.ndarray]:
    """Each window's largest value and its flat spatial position, in int32: the first of equals, or the last NaN."""
    if math.prod(x.shape[2:]) >> 31:
        raise ValueError(f"max pooling takes fewer than 2**31 positions in a channel, got {windows.input_shape}")
    arrays, options = _walk(windows, find_winners)
    return _pool(x, None, *arrays, **options)


def max_pool_backward(g: np.ndarray, positions: np.ndarray, *, windows: Windows) -> np.ndarray:
    """`g` added up at the positions that `max_pool` gave."""
    arrays, options = _walk(windows, pay_winners, fill_winners)
    return _pool(g, positions, *arrays, **options)


def avg_pool(x: np.ndarray, *, windows: Windows) -> np.ndarray:
    """Each window's sum over its divisor."""
    arrays, options = _walk(windows, average)
    return _pool(x, _scales(windows, np.dtype(np.float64)), *arrays, **options)


def avg_pool_backward(g: np.ndarray, *, windows: Windows) -> np.ndarray:
    """The transpose of `avg_pool`."""
    arrays, options = _walk(windows, pay_shares, fill_shares)
    return _pool(g, _scales(windows, FALLBACK[g.dtype]), *arrays, **options)
