"""Elements and rows by index. The kernels for elements check each index, and count the bad ones of each part."""

import numpy as np

from autodiff.kernels.cpu.compiler import kernel, share
from autodiff.kernels.cpu.copying import dense
from autodiff.kernels.cpu.plans import Buffer, Plan, planner
from autodiff.kernels.cpu.pointers import Pointer
from autodiff.kernels.cpu.vectors import lanes, load, store

_INT64 = np.dtype(np.int64)


@kernel
def _take(part: int, parts: int, out: Pointer, bad: Pointer, x: Pointer, index: Pointer, n: int, length: int) -> None:
    first, last = share(n, part, parts)
    bad[part] = 0
    for i in range(first, last):
        at = index[i] + length if index[i] < 0 else index[i]
        if 0 <= at < length:
            out[i] = x[at]
        else:
            bad[part] += 1


@planner
def take(plan: Plan, x: Buffer, index: Buffer) -> tuple:
    """x[index] for a vector x, and the counts of indices out of range."""
    parts = plan.parts(index.size)
    out, bad = plan.output(index.shape, x.dtype), plan.output((parts,), _INT64)
    plan.launch(_take, parts, out, bad, dense(plan, x), dense(plan, index), index.size, x.size)
    return out, bad


@kernel
def _take_rows(part: int, parts: int, out: Pointer, x: Pointer, index: Pointer, n: int, width: int) -> None:
    first, last = share(n, part, parts)
    for i in range(first, last):
        for j in range(0, width, lanes(x)):
            store(out + i * width + j, load(x + index[i] * width + j, width - j), width - j)


@planner
def take_rows(plan: Plan, x: Buffer, index: Buffer) -> Buffer:
    """x[index] for a matrix x and a vector of indices that are already checked, and not negative."""
    out = plan.output((index.size, x.shape[1]), x.dtype)
    plan.launch(_take_rows, plan.parts(out.size), out, dense(plan, x), dense(plan, index), *out.shape)
    return out


@kernel
def _locate(
    part: int, parts: int, out: Pointer, bad: Pointer, index: Pointer, starts: Pointer, shape: tuple, steps: tuple
) -> None:
    (rows, columns, length), (step, column_step) = shape, steps
    first, last = share(rows, part, parts)
    count = 0
    for row in range(first, last):
        into, line, start = out + row * columns, index + row * columns, starts[row]
        for j in range(columns):
            count += (line[j] < 0) | (line[j] >= length)
            into[j] = start + j * column_step + line[j] * step
    bad[part] = count


@planner
def locate(plan: Plan, index: Buffer, starts: Buffer, *, length: int, step: int, column_step: int) -> tuple:
    """starts[..., None] + column * column_step + index * step, and the counts of indices outside [0, length)."""
    parts = plan.parts(index.size, most=starts.size)
    out, bad = plan.output(index.shape, _INT64), plan.output((parts,), _INT64)
    shape = starts.size, index.shape[-1], length
    plan.launch(_locate, parts, out, bad, dense(plan, index), dense(plan, starts), shape, (step, column_step))
    return out, bad
