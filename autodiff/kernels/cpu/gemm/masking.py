"""Matrix products over the pairs that a mask leaves visible, which are those where it is not -inf.

A hidden pair has the weight 0, which hides any finite value. So each product runs on the matrix tile, and only what
then is not finite gets a second look.
"""

import math
from typing import NamedTuple

import numpy as np

from autodiff.kernels.cpu.gemm.matmul import add_product
from autodiff.kernels.cpu.loops.copying import axes_table, locate, rows_adjacent
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer, keep_rolled, lanes, load, splat, store, total


class Matrix(NamedTuple):
    """A matrix's first element, and its strides."""

    start: Pointer
    row: int
    column: int


@helper
def is_finite(x: Pointer, n: int) -> bool:
    """Whether n adjacent elements have a finite sum, and so hold no NaN and no infinity."""
    sums = splat(x, 0)
    for j in range(0, n, lanes(x)):
        keep_rolled()
        sums += load(x + j, n - j)
    return abs(total(sums)) < np.inf


@helper
def clear(y: Matrix, m: int, n: int) -> None:
    """Fill (m, n) with zeros."""
    for i in range(m):
        for j in range(n):
            keep_rolled()
            y.start[i * y.row + j * y.column] = 0


@helper
def hide(pairs: Matrix, mask: Matrix, m: int, n: int, value: float) -> None:
    """Write `value` at the hidden ones of (m, n) pairs."""
    for i in range(m):
        for j in range(n):
            keep_rolled()
            if mask.start[i * mask.row + j * mask.column] == -np.inf:
                pairs.start[i * pairs.row + j * pairs.column] = value


@helper
def add_visible(y: Matrix, weights: Matrix, mask: Matrix, x: Matrix, shape: tuple) -> None:
    """y += weights @ x, for the (m, n, k) in `shape`, without the hidden weights. Rows of x and y are contiguous."""
    m, n, k = shape
    for i in range(m):
        for j in range(0, n, lanes(y.start)):
            sums = load(y.start + i * y.row + j, n - j)
            for d in range(k):
                keep_rolled()
                if mask.start[i * mask.row + d * mask.column] != -np.inf:
                    sums += load(x.start + d * x.row + j, n - j) * weights.start[i * weights.row + d * weights.column]
            store(y.start + i * y.row + j, sums, n - j)


@helper
def _at(x: Matrix, number: int, matrix: int, row: int, axes: Pointer) -> Matrix:
    return Matrix(x.start + locate(matrix, axes, number, 4) + row * x.row, x.row, x.column)


@kernel
def mend(part: int, parts: int, operands: tuple, axes: Pointer, sizes: tuple, hides_results: bool) -> None:
    """Take the hidden pairs out of each row of c = a @ b that is not finite. The mask is on c, or else on a."""
    matrices, m, n, k = sizes
    first, stop = share(matrices * m, part, parts)
    for line in range(first, stop):
        matrix, i = line // m, line % m
        c = _at(operands[0], 0, matrix, i, axes)
        if is_finite(c.start, n):
            continue
        mask = _at(operands[3], 3, matrix, i, axes)
        if hides_results:
            hide(c, mask, 1, n, 0.0)
        else:
            clear(c, 1, n)
            add_visible(c, _at(operands[1], 1, matrix, i, axes), mask, _at(operands[2], 2, matrix, 0, axes), (1, n, k))


def add_masked_product(plan: Plan, c: Buffer, a: Buffer, b: Buffer, mask: Buffer, hides_results: bool) -> None:
    """Add to a plan `masked_matmul`, into a c whose rows are contiguous."""
    (*stack, m, k), n, b = a.shape, b.shape[-1], b if hides_results else rows_adjacent(plan, b)
    add_product(plan, c, a, b)
    operands = c, a, b, mask.broadcast((c if hides_results else a).shape)
    matrices, axes = tuple(Matrix(x, *x.strides[-2:]) for x in operands), axes_table(plan, operands, range(len(stack)))
    plan.launch(mend, plan.parts(c.size), matrices, axes, (math.prod(stack), m, n, k), hides_results)


@planner
def masked_matmul(plan: Plan, a: Buffer, b: Buffer, mask: Buffer, *, hides_results: bool) -> Buffer:
    """(..., m, k) @ (..., k, n), alike in leading axes and not empty.

    If `hides_results`, the mask broadcasts to the result, which is finite where it is hidden. Otherwise it broadcasts
    to a, whose hidden elements are 0 or NaN, and count for nothing even beside a NaN in b.
    """
    c = plan.output((*a.shape[:-1], b.shape[-1]), a.dtype)
    add_masked_product(plan, c, a, b, mask, hides_results)
    return c
