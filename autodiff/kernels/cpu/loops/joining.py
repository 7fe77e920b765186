"""Joining, padding and reversing float arrays, each in one plan."""

from autodiff.kernels.cpu.loops.copying import add_copy
from autodiff.kernels.cpu.runtime import Buffer, Plan, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer
from autodiff.kernels.strided import padded_shape


@planner
def join(plan: Plan, *pieces: Buffer, dim: int) -> Buffer:
    """The pieces one after another along `dim`, laid out as the largest is."""
    largest = max(pieces, key=lambda piece: piece.size)
    shape, start = list(largest.shape), 0
    shape[dim] = sum(piece.shape[dim] for piece in pieces)
    result = plan.output(shape, largest.dtype, largest.order)
    for piece in pieces:
        add_copy(plan, result.narrow(dim, start, piece.shape[dim]), piece)
        start += piece.shape[dim]
    return result


@planner
def pad(plan: Plan, x: Buffer, value: Buffer, *, widths: tuple[tuple[int, int], ...]) -> Buffer:
    """x between margins of `value`, whose widths are (before, after) for each of the last axes."""
    shape = padded_shape(x, widths)
    inside = result = plan.output(shape, x.dtype, x.order)
    for dim, (before, after) in enumerate(widths, -len(widths)):
        add_copy(plan, inside.narrow(dim, 0, before), value)
        add_copy(plan, inside.narrow(dim, shape[dim] - after, after), value)
        inside = inside.narrow(dim, before, x.shape[dim])
    add_copy(plan, inside, x)
    return result


@kernel
def _reverse_rows(part: int, parts: int, y: Pointer, x: Pointer, rows: int, width: int) -> None:
    first, stop = share(rows, part, parts)
    for row in range(first, stop):
        out, end = y + row * width, x + (row * width + width - 1)
        for i in range(width):
            out[i] = end[-i]


@planner
def flip(plan: Plan, x: Buffer, *, dims: tuple[int, ...]) -> Buffer:
    """A copy of x, which is not empty, with the axes `dims` reversed. They count from the end."""
    order = x.order
    result = plan.output(x.shape, x.dtype, order)
    if dims == (order[-1] - x.ndim,) and x.is_dense(order):
        rows = x.size // x.shape[order[-1]]
        plan.launch(_reverse_rows, plan.parts(x.size, most=rows), result, x, rows, x.size // rows)
    else:
        strides = [-step if dim in dims else step for dim, step in enumerate(x.strides, -x.ndim)]
        add_copy(plan, result, x.view(x.shape, strides, sum((x.shape[dim] - 1) * x.strides[dim] for dim in dims)))
    return result
