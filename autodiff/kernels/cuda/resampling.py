"""Stencils and shuffles, as lookups along one axis, with tables from the host."""

import math

from autodiff.kernels.buffers import channels_last
from autodiff.kernels.cuda.loops import add_copy, add_walk, counting, dense
from autodiff.kernels.cuda.plans import Plan, planner
from autodiff.kernels.stencils import Shuffle, Stencil, sparse_rows
from autodiff.kernels.strided import Buffer

_APPLY = """
T total = 0;
for (Index tap = starts[target_i]; tap < starts[target_i + 1]; tap++)
    total += weights[tap] * x[x_i + sources[tap] * step];
y[y_i] = total;
"""


@planner
def resample(plan: Plan, x: Buffer, *, stencils: tuple[Stencil, ...], transposed: bool) -> Buffer:
    order = channels_last(x.ndim)
    for dim, stencil in enumerate(stencils, 2):
        shape = (*x.shape[:dim], stencil.size if transposed else stencil.length, *x.shape[dim + 1 :])
        y = (plan.output if dim == x.ndim - 1 else plan.scratch)(shape, x.dtype, order)
        lines = x.view(shape, [step * (axis != dim) for axis, step in enumerate(x.strides)])
        operands = {"y": y, "x": lines, "target": counting(shape, [int(axis == dim) for axis in range(x.ndim)])}
        _, starts, sources, weights = sparse_rows((stencil,), transposed)
        tables = {"starts": plan.table(starts), "sources": plan.table(sources), "weights": plan.table(weights, x.dtype)}
        add_walk(plan, "resample", _APPLY, order, operands, T=x.dtype, step=x.strides[dim], **tables)
        x = y
    return x


@planner
def shuffle(plan: Plan, x: Buffer, *, moves: Shuffle) -> Buffer:
    order, width = channels_last(x.ndim), math.prod(moves.block)
    y = plan.output((x.shape[0], *moves.after), x.dtype, order)
    if y.size:
        runs = dense(plan, x, order).view((x.size // width, *moves.block))
        moved = runs.permute(0, *(axis + 1 for axis in moves.order))
        add_copy(plan, y.view(moved.shape), moved)
    return y
