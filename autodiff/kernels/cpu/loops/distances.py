"""Euclidean distances from differences, which suits short rows, and cancels no digits."""

import math

import numpy as np

from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.runtime import Buffer, Plan, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer, Vector, lanes, lanewise, load, splat, sqrt, store
from autodiff.kernels.strided import broadcast_shapes


@lanewise
def _add_squares(sums: tuple, own: tuple, others: Vector) -> tuple:
    return tuple(old + (x - others) * (x - others) for old, x in zip(sums, own, strict=True))


@kernel
def measure_pairs(part: int, parts: int, a: Pointer, b: Pointer, out: Pointer, sizes: tuple) -> None:
    """Four rows of a at a time meet the columns of b. Rows past the last repeat it."""
    (matrices, m, n, depth), zero = sizes, splat(b, 0)
    down = (m + 3) // 4
    first, stop = share(matrices * down, part, parts)
    for piece in range(first, stop):
        matrix, top = piece // down, piece % down * 4
        rows, last = a + (matrix * m + top) * depth, min(3, m - 1 - top)
        second, third, fourth = rows + min(1, last) * depth, rows + min(2, last) * depth, rows + last * depth
        for j in range(0, n, lanes(b)):
            sums = zero, zero, zero, zero
            for d in range(depth):
                others = load(b + (matrix * depth + d) * n + j, n - j)
                sums = _add_squares(sums, (rows[d], second[d], third[d], fourth[d]), others)
            for i in range(last + 1):
                store(out + (matrix * m + top + i) * n + j, sqrt(sums[i]), n - j)


@planner
def distances(plan: Plan, a: Buffer, b: Buffer, *, dtype: np.dtype) -> Buffer:
    """The distances (..., m, n), in `dtype`, between the rows of the float64 stacks (..., m, d) and (..., n, d)."""
    stack, (m, depth), n = broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-2]
    out = plan.output((*stack, m, n), dtype)
    a, b = dense(plan, a.broadcast((*stack, m, depth))), dense(plan, b.broadcast((*stack, n, depth)).transposed())
    plan.launch(measure_pairs, plan.parts(out.size * depth), a, b, out, (math.prod(stack), m, n, depth))
    return out
