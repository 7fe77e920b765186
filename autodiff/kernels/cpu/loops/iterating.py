"""Conjugate gradients for a sparse matrix. An iteration is three launches, in which each part keeps to its own rows.

Parts leave their shares of a dot product side by side, and the next launch adds those up. `squares` has such a row for
the residual before each iteration. Once that is small enough, the remaining launches change nothing.
"""

from typing import NamedTuple

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.cpu.loops.copying import add_copy, dense
from autodiff.kernels.cpu.loops.sparse import row_times
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer, keep_rolled, lanes, load, splat, store, total

_FLOAT64 = np.dtype(np.float64)


class State(NamedTuple):
    """The solution x, the residual r, the direction p, and the matrix times that; all of length n."""

    x: Pointer
    r: Pointer
    p: Pointer
    product: Pointer
    n: int
    # The squared norms of the latest two residuals when the plan began, and the one that is small enough.
    given: Pointer
    squares: Pointer
    curvatures: Pointer


@helper
def _sum(shares: Pointer, parts: int) -> float:
    found = 0.0
    for part in range(parts):
        keep_rolled()
        found += shares[part]
    return found


@helper
def _square(s: State, turn: int, parts: int) -> float:
    """The residual's squared norm before an iteration, which may be the one before this plan's first."""
    return s.given[turn + 1] if turn < 1 else _sum(s.squares + (turn - 1) * parts, parts)


@kernel
def _turn_direction(part: int, parts: int, s: State, turn: int) -> None:
    first, stop = share(s.n, part, parts)
    if not _square(s, turn, parts) <= s.given[2]:
        kept = splat(s.p, _square(s, turn, parts) / _square(s, turn - 1, parts))
        for i in range(first, stop, lanes(s.p)):
            store(s.p + i, load(s.r + i, stop - i) + kept * load(s.p + i, stop - i), stop - i)


@kernel
def _multiply_direction(part: int, parts: int, s: State, turn: int, matrix: tuple) -> None:
    (values, starts, columns), (first, stop), curvature = matrix, share(s.n, part, parts), 0.0
    if not _square(s, turn, parts) <= s.given[2]:
        for row in range(first, stop):
            found = row_times(s.p, values, columns, int(starts[row]), starts[row + 1])
            s.product[row] = found
            curvature += found * s.p[row]
    s.curvatures[part] = curvature


@kernel
def _take_step(part: int, parts: int, s: State, turn: int) -> None:
    (first, stop), square = share(s.n, part, parts), _square(s, turn, parts)
    if square <= s.given[2]:
        s.squares[turn * parts + part] = square if part == 0 else 0.0
        return
    step, sums = splat(s.p, square / _sum(s.curvatures, parts)), splat(s.p, 0.0)
    for i in range(first, stop, lanes(s.p)):
        store(s.x + i, load(s.x + i, stop - i) + step * load(s.p + i, stop - i), stop - i)
        r = load(s.r + i, stop - i) - step * load(s.product + i, stop - i)
        store(s.r + i, r, stop - i)
        sums += r * r
    s.squares[turn * parts + part] = total(sums)


@planner
def conjugate_gradients(
    plan: Plan, vectors: Buffer, given: Buffer, values: Buffer, starts: Buffer, columns: Buffer, *, count: int
) -> tuple:
    """Up to `count` iterations for a matrix in compressed rows, from the rows x, r and p of `vectors` (3, n).

    Gives the new `vectors`, and the (count, parts) shares of the residual's squared norm after each iteration.
    """
    n = vectors.shape[1]
    parts = plan.parts((values.size + n) * tuning.SPARSE_ENTRY_ELEMENTS // 2)
    new, squares = plan.output(vectors.shape, vectors.dtype), plan.output((count, parts), _FLOAT64)
    add_copy(plan, new, vectors)
    x, r, p = (new.select(0, i) for i in range(3))
    product, curvatures = plan.scratch((n,), new.dtype), plan.scratch((parts,), _FLOAT64)
    state = State(x, r, p, product, n, dense(plan, given), squares, curvatures)
    matrix = tuple(dense(plan, array) for array in (values, starts, columns))
    for turn in range(count):
        plan.launch(_turn_direction, parts, state, turn)
        plan.launch(_multiply_direction, parts, state, turn, matrix)
        plan.launch(_take_step, parts, state, turn)
    return new, squares
