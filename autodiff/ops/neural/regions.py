"""What all pooling of regions comes down to: sums and maxima over bins whose rows and columns are listed apart.

Pixels are the rows of a table (P, C). Along each axis, K boxes have bins with taps, (K, bins, taps): a tap has a place
and a weight. A row's place plus a column's is a pixel, and a negative place marks a tap that is left out.
"""

import math

from autodiff import kernels
from autodiff.core import Array, Tensor, primitive
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.shape.joining import stack


def _read(x: Tensor, rows: Tensor, columns: Tensor, outside: float) -> tuple[Tensor, Tensor]:
    """The values (K, H, W, B, C) and places, -1 if left out, of one tap of `rows` (K, H) by `columns` (K, W, B)."""
    rows, columns = rows[:, :, None, None], columns[:, None]
    places = where((rows >= 0) & (columns >= 0), rows + columns, -1)
    return where(places[..., None] >= 0, x[places], outside), places


def _sum_composite(x: Tensor, downs: Tensor, acrosses: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    lines = (
        (_read(x, row, columns, 0)[0] * acrosses[:, None, :, :, None]).sum(3) * down[:, :, None, None]
        for row, down in zip(rows.unbind(2), downs.unbind(2), strict=True)
    )
    return sum(lines, next(lines))


def _sum_gradients(g: Array, x: Array, downs: Array, acrosses: Array, rows: Array, columns: Array) -> tuple:
    return *kernels.sum_bins_backward(g, x, downs, acrosses, rows, columns), None, None


@primitive(first_order=_sum_gradients, composite=_sum_composite, cpu_only=True)
def sum_bins(x: Array, downs: Array, acrosses: Array, rows: Array, columns: Array) -> Array:
    """(K, H, W, C) weighted sums over the bins."""
    return kernels.sum_bins(x, downs, acrosses, rows, columns)


def _best_composite(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    bests, winners = [], []
    for row in rows.unbind(2):
        values, places = _read(x, row, columns, -math.inf)
        best, taps = values.max(3)
        bests.append(best)
        winners.append(places.gather(3, taps))
    return stack(winners).gather(0, stack(bests).argmax(0, True))[0]


@primitive(composite=_best_composite, cpu_only=True)
def best_in_bins(x: Array, rows: Array, columns: Array) -> Array:
    """(K, H, W, C) places of the largest value in each bin, or -1 for an empty one."""
    return kernels.best_in_bins(x, rows, columns)
