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
from autodiff.kernels.cpu.runtime import Buffer, Plan, helper, kernel, routine
from autodiff.kernels.cpu.simd import Pointer, address_of, call, keep_rolled, lanes, load, splat, store
from autodiff.kernels.cpu.simd.vector_math import lanewise_formula
from autodiff.kernels.formula import Activation, Formula
from autodiff.kernels.tuning import STRIP_ROWS


@kernel
def apply_epilogue(
    y: Pointer,
    rows: Pointer,
    row_step: int,
    m: int,
    n: int,
    slope: Pointer,
    offset: Pointer,
    skip: Pointer,
    center: Pointer,
    activation: Callable,
) -> None:
    """Apply it to `n` columns of `m` rows of y. Any of the last four operands may be null.

    The rows start at the offsets in the table `rows`, or `row_step` apart if that is null, in y and `skip` alike.
    """
    # Down the columns: a load just after a masked store beside it would have to wait for that.
    for top in range(0, m, STRIP_ROWS):
        for j in range(0, n, lanes(y)):
            gain = load(slope + j, n - j) if address_of(slope) else splat(y, 1.0)
            shift = load(offset + j, n - j) if address_of(offset) else splat(y, -0.0)
            mean = load(center + j, n - j) if address_of(center) else splat(y, 0.0)
            for i in range(top, min(top + STRIP_ROWS, m)):
                keep_rolled()
                at = (rows[i] if address_of(rows) else i * row_step) + j
                value = (load(y + at, n - j) - mean) * gain + shift
                if address_of(skip):
                    value += load(skip + at, n - j)
                store(y + at, activation(value), n - j)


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
    return Epilogue(activation, slope, bias and dense(plan, bias), skip and dense(plan, skip, order), dense(plan, mean))


def epilogue_arguments(epilogue: Epilogue | None, dtype: np.dtype) -> tuple:
    """For a kernel: the address of `apply_epilogue`, its activation compiled in, or 0; and its last four operands."""
    if epilogue is None:
        return 0, *[Buffer.absent(dtype)] * 4
    parameters = dtype, "int64", int, int, int, dtype, dtype, dtype, dtype
    address = routine(apply_epilogue, *parameters, constants=(lanewise_formula(epilogue.activation.value),))
    return address, *(operand or Buffer.absent(dtype) for operand in epilogue[1:])
