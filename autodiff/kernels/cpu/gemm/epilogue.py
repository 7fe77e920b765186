"""What follows a product or a convolution: activation((y - center) * slope + offset + skip), written over y.

Kernels call `finish` on each block that they have just computed, while that is in the cache. It rounds just as the
kernels of the separate ops do.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.loops.elementwise import add_formula
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, routine
from autodiff.kernels.cpu.simd import Pointer, address_of, call, keep_rolled, load, store
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, Variable, emitter, for_range
from autodiff.kernels.cpu.simd.vector_math import lanewise_formula
from autodiff.kernels.formula import Activation, Formula


@emitter
def apply_epilogue(
    builder: Builder,
    y: Address,
    rows: Address,
    row_step: Int,
    m: Int,
    n: Int,
    slope: Address,
    offset: Address,
    skip: Address,
    center: Address,
    activation: Callable,
    *present: bool,
) -> None:
    """Apply it to `n` columns of `m` rows of y. It is compiled for those of the four operands that are `present`.

    The rows start at the offsets in the table `rows`, or `row_step` apart if that is null, in y and `skip` alike.
    """

    def start_of(row: Int) -> Int:
        start = Variable(row * row_step)
        with builder.if_then((address_of(builder, rows) != 0).value):
            start.set(rows[row])
        return start.get()

    def apply(start: Int, j: Int, count: Int | None) -> None:
        has_slope, has_offset, has_skip, has_center = present
        keep_rolled(builder)
        value = load(builder, y + start + j, count)
        value = value - load(builder, center + j, count) if has_center else value
        value = value * load(builder, slope + j, count) if has_slope else value
        value = value + load(builder, offset + j, count) if has_offset else value
        value = value + load(builder, skip + start + j, count) if has_skip else value
        store(builder, y + start + j, activation(value), count)

    # First the whole vectors of every row, and then the rest: a load just after a masked store beside it has to wait.
    whole = n - n % y.lanes
    with for_range(0, (whole > 0).pick(m, 0)) as row:
        start = start_of(row)
        with for_range(0, whole, y.lanes) as j:
            apply(start, j, None)
    with for_range(0, (whole < n).pick(m, 0)) as row:
        apply(start_of(row), whole, n - whole)


@helper
def _moved(pointer: Pointer, distance: int) -> Pointer:
    return pointer + (distance if address_of(pointer) else 0)


@helper
def finish(epilogue: tuple, y: Pointer, at: int, column: int, rows: Pointer, row_step: int, m: int, n: int) -> None:
    """Run the epilogue from `epilogue_arguments`, if there is one, on a block that starts at y[at], in `column`."""
    address, slope, offset, skip, center = epilogue
    if address:
        operands = _moved(slope, column), _moved(offset, column), _moved(skip, at), _moved(center, column)
        call(address, y + at, rows, row_step, m, n, *operands)


@functools.cache
def _formula(activation: Activation, skips: int) -> Formula:
    def formula(y: Any, center: Any, slope: Any, offset: Any, *skip: Any) -> Any:
        return activation.value.function(sum(skip, (y - center) * slope + offset))

    return Formula(formula, 4 + skips)


_SLOPE = Formula(lambda gain, variance, eps: gain * (1 / variance.apply("sqrt", np.sqrt, (variance + eps,))), 3)


class Epilogue(NamedTuple):
    """Any operand may be None. `skip` lies as the target does; the others are dense, a number for each column."""

    activation: Activation
    slope: Buffer | None = None
    offset: Buffer | None = None
    skip: Buffer | None = None
    center: Buffer | None = None

    def add_pass(self, plan: Plan, y: Buffer) -> None:
        """Add to a plan a pass of its own over a target whose last axis has the columns."""
        given = (self.center, 0.0), (self.slope, 1.0), (self.offset, -0.0)
        line = [values or plan.table(neutral, y.dtype) for values, neutral in given]
        skip = [self.skip.view(y.shape, y.strides)] if self.skip else []
        add_formula(plan, _formula(self.activation, len(skip)), y.dtype, [y, *line, *skip], [y])

    def with_columns(self, change: Callable[[Buffer], Buffer | None]) -> "Epilogue":
        """With `change` applied to each operand that has an element for each column."""
        slope, offset, center = (values and change(values) for values in (self.slope, self.offset, self.center))
        return Epilogue(self.activation, slope, offset, self.skip, center)

    def starting(self, at: int, column: int) -> "Epilogue":
        """For the piece of the target that starts at element `at`, in `column`."""
        moved = self.with_columns(lambda values: values.view((), start=column))
        return moved._replace(skip=self.skip and self.skip.view((), start=at))


def prepared(
    plan: Plan, order: Sequence[int], columns: int, after: Sequence[Any], eps: float, activation: Activation
) -> Epilogue:
    """The epilogue for a target that lies in `order`. `after` is a `skip`, and maybe (weight, bias, mean, variance)."""
    skip, *norm = after
    if not norm:
        if skip and skip.size == columns:  # a bias
            return Epilogue(activation, offset=dense(plan, skip).view((columns,)))
        return Epilogue(activation, skip=skip and dense(plan, skip, order))
    gain, bias, mean, variance = norm
    slope, float64 = plan.scratch(mean.shape, mean.dtype), np.dtype(np.float64)
    add_formula(plan, _SLOPE, float64, [gain or plan.table(1, mean.dtype), variance, plan.table(eps, float64)], [slope])
    # Even a bias of 0 is added, or else the product would be fused with the sum, and rounded otherwise.
    offset = dense(plan, bias) if bias else plan.table(np.zeros(columns), mean.dtype)
    return Epilogue(activation, slope, offset, skip and dense(plan, skip, order), dense(plan, mean))


def epilogue_arguments(epilogue: Epilogue | None, dtype: np.dtype) -> tuple:
    """For a kernel: the address of `apply_epilogue`, its activation compiled in, or 0; and its last four operands."""
    if epilogue is None:
        return 0, *[Buffer.absent(dtype)] * 4
    parameters = dtype, "int64", int, int, int, dtype, dtype, dtype, dtype
    constants = lanewise_formula(epilogue.activation.value), *(operand is not None for operand in epilogue[1:])
    address = routine(apply_epilogue, *parameters, constants=constants)
    return address, *(operand or Buffer.absent(dtype) for operand in epilogue[1:])
