"""Work on a list of arrays of one float dtype, such as all of a model's gradients, in a single call."""

from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.loops.elementwise import add_formula
from autodiff.kernels.cpu.loops.reductions import FLOAT64, add_sum
from autodiff.kernels.cpu.runtime.jit import kernel, share
from autodiff.kernels.cpu.runtime.plans import Buffer, Plan, planner
from autodiff.kernels.cpu.simd.pointers import Pointer
from autodiff.kernels.cpu.simd.vectors import lanes, load, splat, total, widen
from autodiff.kernels.formula import Formula

_TIMES = Formula(lambda x, factor: x * factor, 2)


@kernel
def sum_squares(part: int, parts: int, x: Pointer, sums: Pointer, size: int) -> None:
    """Write to sums[part] the sum of the squares in that part of x."""
    step, result = lanes(x), widen(splat(x, 0.0))
    first, stop = share(size, part, parts)
    whole = stop - (stop - first) % (2 * step)
    for at in range(first, whole, 2 * step):
        a, b = widen(load(x + at)), widen(load(x + at + step))
        result += a * a + b * b
    for at in range(whole, stop, step):
        a = widen(load(x + at, stop - at))
        result += a * a
    sums[part] = total(result)


@planner
def sum_of_squares(plan: Plan, *arrays: Buffer) -> Buffer:
    """The sum of the squares of all elements, in float64 and without axes."""
    counts = [plan.parts(x.size) for x in arrays]
    sums, start = plan.scratch((sum(counts),), FLOAT64), 0
    for x, parts in zip(arrays, counts, strict=True):
        plan.launch(sum_squares, parts, dense(plan, x, x.order), sums.view((parts,), start=start), x.size)
        start += parts
    result = plan.output((), FLOAT64)
    add_sum(plan, result, sums)
    return result


@planner
def scale_each(plan: Plan, factor: Buffer, *arrays: Buffer) -> tuple:
    """Each array times `factor`, which has their dtype and no axes."""
    results = tuple(plan.output(x.shape, x.dtype, x.order) for x in arrays)
    for x, result in zip(arrays, results, strict=True):
        add_formula(plan, _TIMES, x.dtype, [dense(plan, x, x.order), factor], [result])
    return results
