"""Work on boxes: weighted sums and maxima over their bins, and non-maximum suppression.

Pixels are the rows of a table (P, C). A bin's pixels are the sums of a place from `rows` and one from `columns`.
"""

import numpy as np

from autodiff.kernels.cpu.layers.resampling import _SPARE, _pull, mix
from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer, keep_rolled

_INT64 = np.dtype(np.int64)


@kernel
def _sum_bins(part: int, parts: int, y: Pointer, inputs: tuple, shape: tuple, lists: tuple, room: int) -> None:
    (x, downs, acrosses, rows, columns), (boxes, height, row_taps, width, column_taps, _, channels) = inputs, shape
    places, weights = lists[0] + part * room, lists[1] + part * room
    first, stop = share(boxes * height, part, parts)
    for i in range(first, stop):
        for j in range(width):
            taps, start = 0, (i // height * width + j) * column_taps
            for a in range(i * row_taps, (i + 1) * row_taps):
                keep_rolled()
                for b in range(start, start + (column_taps if rows[a] >= 0 else 0)):
                    keep_rolled()
                    places[taps], weights[taps] = rows[a] + columns[b], downs[a] * acrosses[b]
                    taps += columns[b] >= 0
            mix(y + (i * width + j) * channels, x, channels, places, weights, taps)


def _bin_arguments(plan: Plan, x: Buffer, *taps: Buffer) -> tuple[tuple, tuple]:
    """The inputs in C order, and the numbers of boxes, bins and taps down, the same across, pixels and channels."""
    return tuple(dense(plan, buffer) for buffer in (x, *taps)), (*taps[-2].shape, *taps[-1].shape[1:], *x.shape)


@planner
def sum_bins(plan: Plan, x: Buffer, downs: Buffer, acrosses: Buffer, rows: Buffer, columns: Buffer) -> Buffer:
    """(K, H, W, C) sums of x (P, C) over `rows` (K, H, A) by `columns` (K, W, B), weighted by `downs` by `acrosses`.

    A negative place is left out.
    """
    y = plan.output((*rows.shape[:2], columns.shape[1], x.shape[1]), x.dtype)
    if y.size:
        taps = rows.shape[2] * columns.shape[2]
        parts, room = plan.parts(y.size * taps, most=rows.shape[0] * rows.shape[1]), taps + _SPARE
        lists = tuple(plan.scratch((parts, room), dtype) for dtype in (_INT64, x.dtype))
        plan.launch(_sum_bins, parts, y, *_bin_arguments(plan, x, downs, acrosses, rows, columns), lists, room)
    return y


@helper
def _clear(x: Pointer, count: int) -> None:
    for at in range(count):
        x[at] = 0


@kernel
def _sum_bins_backward(part: int, parts: int, outputs: tuple, g: Pointer, inputs: tuple, shape: tuple) -> None:
    (dx, ddowns, dacrosses), (x, downs, acrosses, rows, columns) = outputs, inputs
    boxes, height, row_taps, width, column_taps, pixels, channels = shape
    _clear(dx, pixels * channels)
    _clear(ddowns, boxes * height * row_taps)
    _clear(dacrosses, boxes * width * column_taps)
    for i in range(boxes * height):
        for a in range(i * row_taps, (i + 1) * row_taps):
            for j in range(width if rows[a] >= 0 else 0):
                start, slopes = (i // height * width + j) * column_taps, g + (i * width + j) * channels
                for b in range(start, start + column_taps):
                    keep_rolled()
                    if columns[b] >= 0:
                        at = (rows[a] + columns[b]) * channels
                        slope = _pull(dx + at, x + at, slopes, channels, downs[a] * acrosses[b])
                        ddowns[a] += slope * acrosses[b]
                        dacrosses[b] += slope * downs[a]


@planner
def sum_bins_backward(plan: Plan, g: Buffer, x: Buffer, downs: Buffer, acrosses: Buffer, *places: Buffer) -> tuple:
    """The gradients of `sum_bins` for x and both weights. Boxes overlap, so one thread adds them up."""
    outputs = tuple(plan.output(like.shape, x.dtype) for like in (x, downs, acrosses))
    plan.launch(_sum_bins_backward, 1, outputs, dense(plan, g), *_bin_arguments(plan, x, downs, acrosses, *places))
    return outputs


@kernel
def _best_in_bins(part: int, parts: int, y: Pointer, inputs: tuple, shape: tuple, bests: Pointer, room: int) -> None:
    (x, rows, columns), (boxes, height, row_taps, width, column_taps, _, channels) = inputs, shape
    first, stop = share(boxes * height, part, parts)
    best = bests + part * room
    for i in range(first, stop):
        for j in range(width):
            out, start = y + (i * width + j) * channels, (i // height * width + j) * column_taps
            for c in range(channels):
                out[c], best[c] = -1, -np.inf
            for a in range(i * row_taps, (i + 1) * row_taps):
                for b in range(start, start + (column_taps if rows[a] >= 0 else 0)):
                    place = rows[a] + columns[b]
                    for c in range(channels if columns[b] >= 0 else 0):
                        value = x[place * channels + c]
                        wins = (value > best[c]) | np.isnan(value) | (out[c] < 0)
                        out[c], best[c] = place if wins else out[c], value if wins else best[c]


@planner
def best_in_bins(plan: Plan, x: Buffer, rows: Buffer, columns: Buffer) -> Buffer:
    """(K, H, W, C) places of the first largest value in each bin of `sum_bins`, or -1 if the bin is empty."""
    y = plan.output((*rows.shape[:2], columns.shape[1], x.shape[1]), _INT64)
    if y.size:
        parts, room = plan.parts(y.size * rows.shape[2] * columns.shape[2], most=rows.shape[0]), x.shape[1] + _SPARE
        bests = plan.scratch((parts, room), x.dtype)
        plan.launch(_best_in_bins, parts, y, *_bin_arguments(plan, x, rows, columns), bests, room)
    return y


@helper
def _iou(a: Pointer, b: Pointer) -> float:
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    shared = width * height
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    return shared / union if (width > 0) & (height > 0) else 0


@kernel
def _suppress(part: int, parts: int, y: Pointer, inputs: tuple, shape: tuple, threshold: float) -> None:
    (all_boxes, all_groups, counts), (images, count, limit) = inputs, shape
    first, stop = share(images, part, parts)
    for image in range(first, stop):
        boxes, groups, kept, found = all_boxes + image * count * 4, all_groups + image * count, y + image * limit, 0
        for i in range(min(counts[image], count)):
            if found == limit:
                break
            for k in range(found):
                if groups[kept[k]] == groups[i] and _iou(boxes + 4 * kept[k], boxes + 4 * i) > threshold:
                    break
            else:
                kept[found] = i
                found += 1
        for k in range(found, limit):
            kept[k] = -1


@planner
def nms(plan: Plan, boxes: Buffer, groups: Buffer, counts: Buffer, *, threshold: float, limit: int) -> Buffer:
    """(N, limit) positions, then -1s, of the first `counts` (N,) boxes (N, M, 4) that no earlier survivor overlaps.

    Boxes compete only with those of the same number in `groups` (N, M).
    """
    y = plan.output((boxes.shape[0], limit), _INT64)
    if y.size:
        inputs = tuple(dense(plan, buffer) for buffer in (boxes, groups, counts))
        parts = plan.parts(groups.size * limit, most=boxes.shape[0])
        plan.launch(_suppress, parts, y, inputs, (*groups.shape, limit), threshold)
    return y
