"""The transforms of Winograd's F(4×4, 3×3), between small grids of channel vectors.

A correlation is the transpose of a product of polynomials, which takes six multiplications at the points
0, ±near, ±far and ∞. Each transform applies a function of one line to the columns of a grid, and then to its rows.

A grid is (pointer, row step, column step). A window on an image adds (top, height, left, width, outside): cells
beyond the image's edges are read from, or written to, `outside`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from autodiff.kernels.cpu.simd.codegen import Lanes
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, emitter, for_range
from autodiff.kernels.cpu.simd.vectors import load, store

TILE, SPAN = 4, 6
PLANES = SPAN * SPAN
# Close to 1/√2 and √2, with exact powers: they round a quarter as much as 1 and 2 do.
_NEAR, _FAR = 11 / 16, 23 / 16
_SUM, _PRODUCT = _NEAR**2 + _FAR**2, (_NEAR * _FAR) ** 2
_DENOMINATORS = (_PRODUCT, *[2 * _NEAR**2 * (_NEAR**2 - _FAR**2)] * 2, *[2 * _FAR**2 * (_FAR**2 - _NEAR**2)] * 2, 1.0)


def _numerators(line: Sequence[Lanes]) -> list[Lanes]:
    """Six inputs, weighted by the coefficients of each point's Lagrange numerator."""
    first, last = (line[i + 4] - _SUM * line[i + 2] + _PRODUCT * line[i] for i in (0, 1))
    pairs = []
    for point, other in (_NEAR, _FAR), (_FAR, _NEAR):
        even, odd = line[4] - other**2 * line[2], line[3] - other**2 * line[1]
        pairs += [even + point * odd, even + -point * odd]
    return [first, *pairs, last]


def _evaluate(line: Sequence[Lanes]) -> list[Lanes]:
    """The polynomial with three or four coefficients, at the six points."""
    pairs = []
    for point in _NEAR, _FAR:
        even, odd = line[0] + point**2 * line[2], line[1] + point**2 * line[3] if len(line) > 3 else line[1]
        pairs += [even + point * odd, even + -point * odd]
    return [line[0], *pairs, line[-1]]


def _moments(line: Sequence[Lanes], count: int) -> list[Lanes]:
    """The transpose of `_evaluate` for `count` coefficients."""
    near, far = ((line[i] + line[i + 1], line[i] - line[i + 1]) for i in (1, 3))
    first, *middle, last = (_NEAR**power * near[power % 2] + _FAR**power * far[power % 2] for power in range(count))
    return [first + line[0], *middle, last + line[5]]


def _divided(line: Sequence[Lanes]) -> list[Lanes]:
    return [value * (1 / denominator) for value, denominator in zip(line, _DENOMINATORS, strict=True)]


def _cell(builder: Builder, grid: tuple, i: int, j: int, channel: Int) -> Address:
    pointer, row_step, column_step, *window = grid
    offset = row_step * i + column_step * j
    if not window:
        return pointer + channel + offset
    top, height, left, width, outside = window
    outside = Address(builder, outside.value, pointer.dtype).value
    # Without a sign, a negative index is too large as well.
    row_inside = builder.icmp_unsigned("<", (top + i).value, height.value)
    column_inside = builder.icmp_unsigned("<", (left + j).value, width.value)
    cell = builder.select(builder.and_(row_inside, column_inside), (pointer + offset).value, outside)
    return Address(builder, cell, pointer.dtype) + channel


def _transform(size: int, along: Callable) -> Any:
    """transform(source, target, channels[, bias]), from a grid of `size` by `size`. Channels fill a vector or more."""

    @emitter
    def transform(builder: Builder, source: tuple, target: tuple, channels: Int, bias: Address | None = None) -> None:
        with for_range(0, channels, source[0].lanes) as start:
            # The last vector overlaps the one before it, and so needs no mask.
            at = start.at_most(channels - source[0].lanes)
            columns = [
                along([load(builder, _cell(builder, source, i, j, at)) for i in range(size)]) for j in range(size)
            ]
            addend = load(builder, bias + at) if bias else None
            for i, row in enumerate(zip(*columns, strict=True)):
                for j, value in enumerate(along(row)):
                    store(builder, _cell(builder, target, i, j, at), value + addend if bias else value)

    return transform


spread_input = _transform(SPAN, _numerators)
spread_filter = _transform(3, lambda line: _divided(_evaluate(line)))
spread_gradient = _transform(TILE, _evaluate)
gather_output = _transform(SPAN, lambda line: _moments(line, TILE))
gather_filter = _transform(SPAN, lambda line: _moments(_divided(line), 3))
copy_span, copy_tile = _transform(SPAN, list), _transform(TILE, list)
