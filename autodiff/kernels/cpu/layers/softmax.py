"""Softmax and its cross-entropy.

An array is (outer, classes, inner). If inner is 1, vectors run along the classes, and their lanes are combined at
the end. Otherwise each lane serves one position. Either way, what one sweep over the classes covers is a line.
Each stage goes through a block of lines before the next begins, so that the latencies of short lines overlap.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from autodiff.dtypes import FALLBACK, NARROW_FLOATS
from autodiff.kernels.cpu import blocking, simd
from autodiff.kernels.cpu.layers.normalization import parameter
from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.loops.reductions import FLOAT64
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer, Vector, lanes, lanewise, load, splat, store, total, where, widen


class Lines(NamedTuple):
    """`lines` lines, `across` of them to each outer index, taken `block` at a time. A vector holds `step` classes."""

    lines: int
    across: int
    block: int
    classes: int
    inner: int
    step: int
    by_lane: bool | None  # None if inner is 1: unlike False, that is known when a kernel compiles


class Labels(NamedTuple):
    """The class of each position, and how it counts."""

    classes: Pointer
    weight: Pointer
    ignore_index: int
    smoothing: float


@helper
def _locate(line: int, x: Pointer, s: Lines) -> tuple[int, int, int]:
    """A line's first element, its first position, and how many positions it has."""
    if s.by_lane is None:
        return line * s.classes, line, 1
    outer, j = line // s.across, line % s.across * lanes(x)
    return outer * s.classes * s.inner + j, outer * s.inner + j, min(lanes(x), s.inner - j)


@helper
def _filled(c: int, positions: int, s: Lines) -> int:
    """How many lanes the vector that starts at class `c` fills."""
    return s.classes - c if s.by_lane is None else positions


@helper
def _per_class(values: Pointer, c: int, s: Lines) -> Vector:
    return load(values + c, s.classes - c) if s.by_lane is None else splat(values, values[c])


@helper
def _per_position(values: Pointer, positions: int, s: Lines) -> Vector:
    return splat(values, values[0]) if s.by_lane is None else load(values, positions)


@helper
def _line_total(sums: Vector, x: Pointer, s: Lines) -> Vector:
    return splat(x, total(sums)) if s.by_lane is None else simd.cast_like(sums, splat(x, 0))


@lanewise
def _higher(top: Vector, x: Vector) -> Vector:
    """Cheaper than `maximum`. A NaN reaches the result through the sum."""
    return where(x > top, x, top)


@lanewise
def _highest(top: Vector) -> Vector:
    return simd.fold(top, _higher)


@helper
def _put(values: Pointer, vector: Vector, positions: int, s: Lines) -> None:
    """The reverse of `_per_position`."""
    if s.by_lane is None:
        values[0] = simd.first_lane(vector)
    else:
        store(values, vector, positions)


@kernel
def _exponentiate(x: Pointer, powers: Pointer, tops: Pointer, logs: Pointer, first: int, stop: int, s: Lines) -> None:
    """Write each position's largest value, and log Σ exp(x - largest); both are 0 if every value is -inf.

    If `powers` is present, it gets the terms of the sum, and `logs` gets the sum's reciprocal instead.
    """
    ahead = s.block * (s.classes if s.by_lane is None else lanes(x))
    for line in range(first, stop):
        (start, position, positions), top = _locate(line, x, s), splat(x, -np.inf)
        for c in range(0, s.classes, s.step):
            simd.keep_rolled()
            count = _filled(c, positions, s)
            top = _higher(top, where(simd.in_range(x, count), load(x + start + c * s.inner, count), -np.inf))
        top = splat(x, _highest(top)) if s.by_lane is None else top
        _put(tops + position, where(top == -np.inf, 0, top), positions, s)
    for line in range(first, stop):
        (start, position, positions), sums = _locate(line, x, s), widen(splat(x, 0))
        top = _per_position(tops + position, positions, s)
        for c in range(0, s.classes, s.step):
            simd.keep_rolled()
            at, count = start + c * s.inner, _filled(c, positions, s)
            # The next block arrives while this one waits on arithmetic.
            simd.prefetch_each(x + at, (ahead,))
            power = simd.exp(where(simd.in_range(x, count), load(x + at, count) - top, 0))
            sums += widen(where(simd.in_range(x, count), power, 0))
            if simd.address_of(powers):
                simd.prefetch_each(powers + at, (ahead,))
                store(powers + at, power, count)
        _put(logs + position, _line_total(sums, x, s), positions, s)
    end = _locate(stop, x, s)[1]
    for at in range(_locate(first, x, s)[1], end, lanes(x)):
        whole = load(logs + at, end - at)
        whole = where(whole == 0, 1, whole)
        store(logs + at, 1 / whole if simd.address_of(powers) else simd.log(whole), end - at)


@kernel
def normalize_lines(part: int, parts: int, x: Pointer, y: Pointer, scratch: tuple, s: Lines, logarithm: bool) -> None:
    """y = softmax(x), or its logarithm.

    `scratch` has two arrays with a value per position, and one for the terms of the sums. That is laid out as y is,
    unless it has a `room` for each part, which holds one block.
    """
    (first, stop), (tops, changes, terms, room) = share(s.lines, part, parts), scratch
    for block in range(first, stop, s.block):
        end, powers = min(block + s.block, stop), terms + (part * room - block * s.classes if room else 0)
        _exponentiate(x, simd.null(powers) if logarithm else powers, tops, changes, block, end, s)
        for line in range(block, end):
            start, position, positions = _locate(line, x, s)
            top, change = _per_position(tops + position, positions, s), _per_position(changes + position, positions, s)
            for c in range(0, s.classes, s.step):
                simd.keep_rolled()
                at, count = start + c * s.inner, _filled(c, positions, s)
                if simd.is_narrow(y):
                    simd.prefetch_ahead(y + at)
                value = load(x + at, count) - top - change if logarithm else load(powers + at, count) * change
                store(y + at, value, count)


@kernel
def differentiate_lines(part: int, parts: int, g: Pointer, y: Pointer, dx: Pointer, s: Lines, logarithm: bool) -> None:
    """The gradient of `normalize_lines`."""
    first, stop = share(s.lines, part, parts)
    for line in range(first, stop):
        start, _, positions = _locate(line, y, s)
        sums = widen(splat(y, 0))
        for c in range(0, s.classes, s.step):
            simd.keep_rolled()
            at, count = start + c * s.inner, _filled(c, positions, s)
            if s.by_lane is None:
                simd.prefetch_ahead(g + at)
                simd.prefetch_ahead(y + at)
                simd.prefetch_ahead(dx + at)
            sums += widen(load(g + at, count) if logarithm else load(g + at, count) * load(y + at, count))
        whole = _line_total(sums, y, s)
        for c in range(0, s.classes, s.step):
            simd.keep_rolled()
            at, count = start + c * s.inner, _filled(c, positions, s)
            gradient, value = load(g + at, count), load(y + at, count)
            store(dx + at, gradient - simd.exp(value) * whole if logarithm else (gradient - whole) * value, count)


@kernel
def measure_losses(part: int, parts: int, x: Pointer, labels: Labels, results: tuple, sums: Pointer, s: Lines) -> None:
    """Write each position's (loss, largest logit, log Σ exp(x - largest)), and this part's total loss and weight."""
    losses, tops, logs = results
    all_losses = all_weights = 0.0
    first, stop = share(s.lines, part, parts)
    for block in range(first, stop, s.block):
        _exponentiate(x, simd.null(x), tops, logs, block, min(block + s.block, stop), s)
    for line in range(first, stop if labels.smoothing else first):
        (start, position, positions), surprises = _locate(line, x, s), widen(splat(x, 0))
        top, logarithm = _per_position(tops + position, positions, s), _per_position(logs + position, positions, s)
        for c in range(0, s.classes, s.step):
            surprise = top - load(x + start + c * s.inner, _filled(c, positions, s)) + logarithm
            surprises += widen(surprise * _per_class(labels.weight, c, s))
        _put(losses + position, _line_total(surprises, x, s) * (labels.smoothing / s.classes), positions, s)
    for line in range(first, stop):
        start, position, positions = _locate(line, x, s)
        for at in range(position, position + positions):
            label, loss = labels.classes[at], 0.0
            if label != labels.ignore_index:
                weight, logit = labels.weight[label], x[start + at - position + label * s.inner]
                loss = (1 - labels.smoothing) * weight * (tops[at] - logit + logs[at])
                loss += losses[at] if labels.smoothing else 0.0
                all_losses, all_weights = all_losses + loss, all_weights + weight
            losses[at] = loss
    sums[2 * part], sums[2 * part + 1] = all_losses, all_weights


@kernel
def finish_loss(part: int, parts: int, sums: Pointer, count: int, loss: Pointer, scale: Pointer, mean: bool) -> None:
    """Add up `count` pairs of loss and weight. `scale` is what the reduction multiplies each loss by."""
    losses = weights = 0.0
    for i in range(count):
        losses, weights = losses + sums[2 * i], weights + sums[2 * i + 1]
    factor = 1.0 if not mean else 1 / weights if weights else 0.0
    loss[0], scale[0] = losses * factor, factor


@kernel
def differentiate_losses(
    part: int, parts: int, given: tuple, g_step: int, labels: Labels, dx: Pointer, scratch: tuple, s: Lines
) -> None:
    """dx from (g, x, largest logits, logarithms, scale). `scratch` has two arrays with a value per position."""
    (g, x, tops, logs, scale), (gains, evens) = given, scratch
    sharp, even, all_even = 1 - labels.smoothing, labels.smoothing / s.classes, 0.0
    for c in range(s.classes if labels.smoothing else 0):
        all_even += even * labels.weight[c]
    first, stop = share(s.lines, part, parts)
    for at in range(_locate(first, x, s)[1], _locate(stop, x, s)[1]):
        gains[at] = evens[at] = 0
        if labels.classes[at] != labels.ignore_index:
            factor = g[at * g_step] * scale[0]
            gains[at], evens[at] = factor * (sharp * labels.weight[labels.classes[at]] + all_even), factor * even
    for line in range(first, stop):
        start, position, positions = _locate(line, x, s)
        top, logarithm = _per_position(tops + position, positions, s), _per_position(logs + position, positions, s)
        gain, spread = _per_position(gains + position, positions, s), _per_position(evens + position, positions, s)
        for c in range(0, s.classes, s.step):
            at, count = start + c * s.inner, _filled(c, positions, s)
            # An ignored position has no gradient, even if its logits are NaN.
            gradient = where(gain == 0, 0, simd.exp(load(x + at, count) - top - logarithm) * gain)
            if labels.smoothing:
                gradient -= spread * _per_class(labels.weight, c, s)
            store(dx + at, gradient, count)
    for line in range(first, stop):
        start, position, positions = _locate(line, x, s)
        for at in range(position, position + positions):
            label = labels.classes[at]
            if label != labels.ignore_index:
                place = start + at - position + label * s.inner
                found = dx[place]
                if simd.is_narrow(dx):
                    # For a confident prediction the difference below is small, and rounding would have swamped it.
                    chance = simd.first_lane(simd.exp(splat(x, x[place] - tops[at] - logs[at])))
                    found = (chance * gains[at] if gains[at] else gains[at]) - evens[at] * labels.weight[label]
                dx[place] = found - g[at * g_step] * scale[0] * sharp * labels.weight[label]


def _arrange(plan: Plan, x: Buffer, axis: int) -> tuple[tuple[int, ...], Lines, int]:
    """The physical order to work in, its lines, and the parts for them. It is x's own unless that wastes lanes."""
    classes, step, order = x.shape[axis], simd.lanes_of(x.dtype), x.order
    positions = math.prod(x.shape[other] for other in order if other != axis)
    inner = math.prod(x.shape[other] for other in order[order.index(axis) + 1 :])
    if 2 * inner <= step:
        others = [other for other in order if other != axis]
        order, inner = ((axis, *others), positions) if 2 * classes <= step < positions else ((*others, axis), 1)
    across = -(-inner // step)
    block = max(1, blocking.SOFTMAX_BLOCK // max(1, classes * min(inner, step)))
    lines = Lines(
        positions // inner * across, across, block, classes, inner, *((step, None) if inner == 1 else (1, True))
    )
    return order, lines, plan.parts(4 * x.size, most=lines.lines)


def add_softmax(plan: Plan, x: Buffer, axis: int, log: bool, allocate: Callable[..., Buffer]) -> Buffer:
    """Add to a plan `softmax`, into a buffer from `allocate`, which is the plan's `output` or `scratch`."""
    order, lines, parts = _arrange(plan, x, axis)
    y = allocate(x.shape, x.dtype, order)
    if y.size:
        wide, terms, room = FALLBACK[x.dtype], y, 0
        # In y, 16-bit terms would be rounded twice.
        if x.dtype in NARROW_FLOATS:
            # Twice a block, so that a part's prefetches stay out of its neighbour's.
            room = 0 if lines.by_lane else 2 * lines.block * lines.classes
            terms = plan.scratch((x.size if lines.by_lane else parts * room,), wide)
        scratch = *(plan.scratch((x.size // lines.classes,), wide) for _ in range(2)), terms, room
        plan.launch(normalize_lines, parts, dense(plan, x, order), y, scratch, lines, log)
    return y


@planner
def softmax(plan: Plan, x: Buffer, *, axis: int, log: bool) -> Buffer:
    """Softmax along a non-negative `axis`, or its logarithm. Where every value is -inf, every weight is 0."""
    return add_softmax(plan, x, axis, log, plan.output)


@planner
def softmax_backward(plan: Plan, g: Buffer, y: Buffer, *, axis: int, log: bool) -> Buffer:
    """The gradient of `softmax`, whose result was `y`."""
    order, lines, parts = _arrange(plan, y, axis)
    dx = plan.output(y.shape, y.dtype, order)
    plan.launch(differentiate_lines, parts, dense(plan, g, order), dense(plan, y, order), dx, lines, log)
    return dx


def _without_classes(order: tuple[int, ...]) -> list[int]:
    """The order of (N, *) that matches one of (N, C, *)."""
    return [max(axis - 1, 0) for axis in order if axis != 1]


@planner
def cross_entropy(
    plan: Plan,
    logits: Buffer,
    labels: Buffer,
    weight: Buffer | None,
    *,
    ignore_index: int,
    smoothing: float,
    reduction: str,
) -> tuple:
    """(loss, *residuals) for logits (N, C, *), int64 labels (N, *) and weight (C,). A mean of no weight is 0."""
    dtype, (order, lines, parts) = FALLBACK[logits.dtype], _arrange(plan, logits, 1)
    places = _without_classes(order)
    each, whole = (plan.output, plan.scratch) if reduction == "none" else (plan.scratch, plan.output)
    losses, loss = each(labels.shape, dtype, places), whole((), dtype)
    tops, logs = (plan.output(labels.shape, dtype, places) for _ in range(2))
    scale, sums = plan.output((), dtype), plan.scratch((parts, 2), FLOAT64)
    weight = parameter(plan, weight, 1, lines.classes, dtype)
    known = Labels(dense(plan, labels, places), weight, ignore_index, float(smoothing))
    plan.launch(measure_losses, parts, dense(plan, logits, order), known, (losses, tops, logs), sums, lines)
    plan.launch(finish_loss, 1, sums, parts, loss, scale, reduction == "mean")
    return losses if reduction == "none" else loss, tops, logs, scale


@planner
def cross_entropy_backward(
    plan: Plan,
    g: Buffer,
    logits: Buffer,
    labels: Buffer,
    weight: Buffer | None,
    *residuals: Buffer,
    ignore_index: int,
    smoothing: float,
    reduction: str,
) -> Buffer:
    """The gradient of `cross_entropy`'s loss for the logits. `g` has the shape of the loss."""
    dtype, (order, lines, parts) = FALLBACK[logits.dtype], _arrange(plan, logits, 1)
    places, dx = _without_classes(order), plan.output(logits.shape, logits.dtype, order)
    if dx.size:
        g = dense(plan, g, places) if reduction == "none" else g
        tops, logs = (dense(plan, residual, places) for residual in residuals[:2])
        weight = parameter(plan, weight, 1, lines.classes, dtype)
        known = Labels(dense(plan, labels, places), weight, ignore_index, float(smoothing))
        given = (g, dense(plan, logits, order), tops, logs, residuals[2])
        scratch = plan.scratch(labels.shape, dtype), plan.scratch(labels.shape, dtype)
        plan.launch(differentiate_losses, parts, given, reduction == "none", known, dx, scratch, lines)
    return dx
