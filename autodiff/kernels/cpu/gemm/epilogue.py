"""What follows a product or a convolution: activation((y - center) * slope + offset + skip), written over y.

Kernels call `finish` on each block that they have just computed, while that is in the cache. It rounds just as the
kernels of the separate ops do. A y of 16-bit floats is rounded only once: its sums lie apart, in float32, and
`finish_from` reads them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.dtypes import FALLBACK, float64
from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.loops.elementwise import add_formula
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, routine
from autodiff.kernels.cpu.simd import Pointer, address_of, call, keep_rolled, load, store
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, Variable, emitter, for_range
from autodiff.kernels.cpu.simd.vector_math import lanewise_formula
from autodiff.kernels.formula import IDENTITY, Activation, Formula


@emitter
def apply_epilogue(
    builder: Builder,
    sums: Address,
    sums_row: Int,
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
    apart: bool,
    *present: bool,
) -> None:
    """Apply it to `n` columns of `m` rows of y. It is compiled for those of the four operands that are `present`.

    The rows start at the offsets in the table `rows`, or `row_step` apart if that is null, in y and `skip` alike.
    If the sums lie `apart`, it reads those in place of y.
    """

    def start_of(row: Int) -> Int:
        start = Variable(row * row_step)
        with builder.if_then((address_of(builder, rows) != 0).value):
            start.set(rows[row])
        return start.get()

    def apply(row: Int, start: Int, j: Int, count: Int | None) -> None:
        has_slope, has_offset, has_skip, has_center = present
        keep_rolled(builder)
        value = load(builder, (sums + row * sums_row if apart else y + start) + j, count)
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
            apply(row, start, j, None)
    with for_range(0, (whole < n).pick(m, 0)) as row:
        apply(row, start_of(row), whole, n - whole)


@helper
def _moved(pointer: Pointer, distance: int) -> Pointer:
    return pointer + (distance if address_of(pointer) else 0)


@helper
def finish_from(
    epilogue: tuple, sums: tuple, y: Pointer, at: int, column: int, rows: Pointer, row_step: int, m: int, n: int
) -> None:
    """`finish`, where the block's sums may lie apart: `sums` is their start, and the distance between their rows."""
    address, slope, offset, skip, center = epilogue
    if address:
        operands = _moved(slope, column), _moved(offset, column), _moved(skip, at), _moved(center, column)
        call(address, sums[0], sums[1], y + at, rows, row_step, m, n, *operands)


@helper
def finish(epilogue: tuple, y: Pointer, at: int, column: int, rows: Pointer, row_step: int, m: int, n: int) -> None:
    """Run the epilogue from `epilogue_arguments`, if there is one, on a block that starts at y[at], in `column`."""
    finish_from(epilogue, (y, 0), y, at, column, rows, row_step, m, n)


@functools.cache
def _formula(activation: Activation, skips: int) -> Formula:
    def formula(y: Any, center: Any, slope: Any, offset: Any, *skip: Any) -> Any:
        return activation.value.function(sum(skip, (y - center) * slope + offset))

    return Formula(formula, 4 + skips)


_SLOPE = Formula(lambda gain, variance, eps: gain * (1 / variance.apply("sqrt", np.sqrt, (variance + eps,))), 3)


class Epilogue(NamedTuple):
    """Any operand may be None. `skip` lies as the target does; the others are dense, a number for each column.

    `skip` has the target's dtype, and the others that of its sums.
    """

    activation: Activation
    slope: Buffer | None = None
    offset: Buffer | None = None
    skip: Buffer | None = None
    center: Buffer | None = None

    def add_pass(self, plan: Plan, y: Buffer, sums: Buffer | None = None) -> None:
        """Add to a plan a pass of its own over a target whose last axis has the columns. Its `sums` may lie apart."""
        given, dtype = ((self.center, 0.0), (self.slope, 1.0), (self.offset, -0.0)), FALLBACK[y.dtype]
        line = [values or plan.table(neutral, dtype) for values, neutral in given]
        skip = [self.skip.view(y.shape, y.strides)] if self.skip else []
        add_formula(plan, _formula(self.activation, len(skip)), dtype, [sums or y, *line, *skip], [y])

    def with_columns(self, change: Callable[[Buffer], Buffer | None]) -> "Epilogue":
        """With `change` applied to each operand that has an element for each column."""
        slope, offset, center = (values and change(values) for values in (self.slope, self.offset, self.center))
        return Epilogue(self.activation, slope, offset, self.skip, center)

    def starting(self, at: int, column: int) -> "Epilogue":
        """For the piece of the target that starts at element `at`, in `column`."""
        moved = self.with_columns(lambda values: values.view((), start=column))
        return moved._replace(skip=self.skip and self.skip.view((), start=at))


def for_sums(plan: Plan, values: Buffer) -> Buffer:
    """A bias, or other numbers for the columns, dense and in the dtype of the sums."""
    return dense(plan, values, dtype=FALLBACK[values.dtype])


def prepared(
    plan: Plan, order: Sequence[int], columns: int, after: Sequence[Any], eps: float, activation: Activation
) -> Epilogue:
    """The epilogue for a target that lies in `order`. `after` is a `skip`, and maybe (weight, bias, mean, variance)."""
    skip, *norm = after
    if not norm:
        if skip and skip.size == columns:  # a bias
            return Epilogue(activation, offset=for_sums(plan, skip).view((columns,)))
        return Epilogue(activation, skip=skip and dense(plan, skip, order))
    gain, bias, mean, variance = norm
    dtype, variance = FALLBACK[mean.dtype], for_sums(plan, variance)
    slope, gain = plan.scratch(mean.shape, dtype), for_sums(plan, gain) if gain else plan.table(1, dtype)
    add_formula(plan, _SLOPE, float64, [gain, variance, plan.table(eps, float64)], [slope])
    # Even a bias of 0 is added, or else the product would be fused with the sum, and rounded otherwise.
    offset = for_sums(plan, bias) if bias else plan.table(np.zeros(columns), dtype)
    return Epilogue(activation, slope, offset, skip and dense(plan, skip, order), for_sums(plan, mean))


def epilogue_arguments(epilogue: Epilogue | None, dtype: np.dtype, apart: bool = False) -> tuple:
    """For a kernel: the address of `apply_epilogue`, its activation compiled in, or 0; and its last four operands.

    `dtype` is the target's. Sums that lie `apart` are moved there even without an epilogue.
    """
    sums = FALLBACK[dtype]
    dtypes = sums, sums, dtype, sums
    if epilogue is None and not apart:
        return 0, *map(Buffer.absent, dtypes)
    activation, *operands = epilogue or Epilogue(IDENTITY)
    constants = lanewise_formula(activation.value), apart, *(operand is not None for operand in operands)
    address = routine(apply_epilogue, sums, int, dtype, "int64", int, int, int, *dtypes, constants=constants)
    return address, *(operand or Buffer.absent(kind) for operand, kind in zip(operands, dtypes, strict=True))
