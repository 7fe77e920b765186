"""What follows a product or a convolution: activation(y * slope + offset + skip), written over y.

Kernels call `finish` on each block that they have just computed, while that is in the cache.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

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
    activation: Callable,
) -> None:
    """Apply it to `n` columns of `m` rows of y. Any of the last three operands may be null.

    The rows start at the offsets in the table `rows`, or `row_step` apart if that is null, in y and `skip` alike.
    """
    # Down the columns: a load just after a masked store beside it would have to wait for that.
    for top in range(0, m, STRIP_ROWS):
        for j in range(0, n, lanes(y)):
            gain = load(slope + j, n - j) if address_of(slope) else splat(y, 1.0)
            shift = load(offset + j, n - j) if address_of(offset) else splat(y, -0.0)
            for i in range(top, min(top + STRIP_ROWS, m)):
                keep_rolled()
                at = (rows[i] if address_of(rows) else i * row_step) + j
                value = load(y + at, n - j) * gain + shift
                if address_of(skip):
                    value += load(skip + at, n - j)
                store(y + at, activation(value), n - j)


@helper
def _moved(pointer: Pointer, distance: int) -> Pointer:
    return pointer + (distance if address_of(pointer) else 0)


@helper
def finish(epilogue: tuple, y: Pointer, at: int, column: int, rows: Pointer, row_step: int, m: int, n: int) -> None:
    """Run the epilogue from `epilogue_arguments`, if there is one, on a block that starts at y[at], in `column`."""
    address, slope, offset, skip = epilogue
    if address:
        call(address, y + at, rows, row_step, m, n, _moved(slope, column), _moved(offset, column), _moved(skip, at))


@functools.cache
def _formula(activation: Activation, skips: int) -> Formula:
    def formula(y: Any, slope: Any, offset: Any, *skip: Any) -> Any:
        return activation.value.function(sum(skip, y * slope + offset))

    return Formula(formula, 3 + skips)


class Epilogue(NamedTuple):
    """Maybe a dense slope and offset, with an element for each column, and a `skip` that lies as the target does."""

    activation: Activation
    slope: Buffer | None = None
    offset: Buffer | None = None
    skip: Buffer | None = None

    def add_pass(self, plan: Plan, y: Buffer) -> None:
        """Add to a plan a pass of its own over a target whose last axis has the columns."""
        factors = self.slope or plan.table(1, y.dtype), self.offset or plan.table(-0.0, y.dtype)
        skip = [self.skip.view(y.shape, y.strides)] if self.skip else []
        add_formula(plan, _formula(self.activation, len(skip)), y.dtype, [y, *factors, *skip], [y])

    def starting(self, at: int, column: int) -> "Epilogue":
        """For the piece of the target that starts at element `at`, in `column`."""
        places = (self.slope, column), (self.offset, column), (self.skip, at)
        return Epilogue(self.activation, *(x and x.view((), start=start) for x, start in places))


def epilogue_arguments(epilogue: Epilogue | None, dtype: np.dtype) -> tuple:
    """For a kernel: the address of `apply_epilogue`, its activation compiled in, or 0; and its last three operands."""
    if epilogue is None:
        return 0, *[Buffer.absent(dtype)] * 3
    parameters = dtype, "int64", int, int, int, dtype, dtype, dtype
    address = routine(apply_epilogue, *parameters, constants=(lanewise_formula(epilogue.activation.value),))
    return address, *(operand or Buffer.absent(dtype) for operand in epilogue[1:])
