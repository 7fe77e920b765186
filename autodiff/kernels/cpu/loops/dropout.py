"""Dropout in one pass, in the input's own physical order. The mask is computed in registers and never stored."""

import numpy as np

from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.runtime import Plan, kernel, planner
from autodiff.kernels.cpu.runtime.shares import share_elements
from autodiff.kernels.cpu.simd import Pointer, lanes, lanes_of, lanewise, load, load_like, splat, store, where
from autodiff.kernels.reference.dropout import cut_for, survives
from autodiff.kernels.strided import Buffer, merge_axes

_RANK = 3
lanewise(survives)


@kernel
def drop(part: int, parts: int, x: Pointer, y: Pointer, key: Pointer, walk: tuple, cut: int, scale: float) -> None:
    """`walk` has the physical shape, each axis's step in C-order positions, and the position of each lane."""
    (blocks, rows, width), steps, lane_positions = walk
    left, _, block, row, start = share_elements((1, blocks, rows, width), part, parts)
    offsets, first_key, second_key = load_like(lane_positions, x), key[0], key[1]
    while left > 0:
        stop, at = min(width, start + left), (block * rows + row) * width
        for j in range(start, stop, lanes(x)):
            stays = survives(offsets + (block * steps[0] + row * steps[1] + j * steps[2]), first_key, second_key, cut)
            store(y + at + j, load(x + at + j, stop - j) * where(stays, splat(x, scale), 0), stop - j)
        left, start, row = left - (stop - start), 0, row + 1
        if row == rows:
            block, row = block + 1, 0


@planner
def dropout(plan: Plan, x: Buffer, key: Buffer, *, p: float) -> Buffer:
    """x times 0 with probability p < 1, and else times 1 / (1 - p). The key is int32 of (2,)."""
    positions = x.view(x.shape)
    order = x.order if merge_axes([positions], x.order)[0].ndim <= _RANK else tuple(range(x.ndim))
    y = plan.output(x.shape, x.dtype, order)
    if x.size:
        (walked,) = merge_axes([positions], order)
        shape, steps = ((1,) * (_RANK - walked.ndim) + values for values in (walked.shape, walked.strides))
        lane_positions = plan.table((np.arange(lanes_of(x.dtype)) * steps[-1]).astype(np.int32), np.int32)
        arrays = dense(plan, x, order), y, dense(plan, key)
        plan.launch(drop, plan.parts(2 * x.size), *arrays, (shape, steps, lane_positions), cut_for(p), 1 / (1 - p))
    return y
