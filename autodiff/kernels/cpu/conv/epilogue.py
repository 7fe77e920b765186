"""What follows a convolution at inference: activation(y * slope + offset + skip), written over y.

The direct method runs it on each block that it has just computed, while that is in the cache.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from autodiff.kernels.buffers import channels_last
from autodiff.kernels.cpu.loops.elementwise import add_formula
from autodiff.kernels.cpu.runtime import Buffer, Plan, kernel, routine
from autodiff.kernels.cpu.simd import Pointer, address_of, keep_rolled, lanes, load, store
from autodiff.kernels.cpu.simd.vector_math import lanewise_formula
from autodiff.kernels.formula import Activation, Formula
from autodiff.kernels.tuning import STRIP_ROWS


@kernel
def apply_epilogue(
    y: Pointer, rows: Pointer, m: int, n: int, slope: Pointer, offset: Pointer, skip: Pointer, activation: Callable
) -> None:
    """Apply it to `n` columns of the `m` rows that start at these offsets in y, and in `skip` unless that is null."""
    # Down the columns: a load just after a masked store beside it would have to wait for that.
    for top in range(0, m, STRIP_ROWS):
        for j in range(0, n, lanes(y)):
            gain, shift = load(slope + j, n - j), load(offset + j, n - j)
            for i in range(top, min(top + STRIP_ROWS, m)):
                keep_rolled()
                value = load(y + rows[i] + j, n - j) * gain + shift
                if address_of(skip):
                    value += load(skip + rows[i] + j, n - j)
                store(y + rows[i] + j, activation(value), n - j)


@functools.cache
def _formula(activation: Activation, skips: int) -> Formula:
    def formula(y: Any, slope: Any, offset: Any, *skip: Any) -> Any:
        return activation.value.function(sum(skip, y * slope + offset))

    return Formula(formula, 3 + skips)


class Epilogue(NamedTuple):
    """A slope and an offset for each channel, and maybe a `skip` that is laid out as the target is."""

    activation: Activation
    slope: Buffer
    offset: Buffer
    skip: Buffer | None

    def add_pass(self, plan: Plan, target: Buffer) -> None:
        """Add to a plan a pass of its own over a channels-last target."""
        y, *skip = (images.permute(*channels_last(target.ndim)) for images in (target, self.skip) if images)
        add_formula(plan, _formula(self.activation, len(skip)), y.dtype, [y, self.slope, self.offset, *skip], [y])


def epilogue_arguments(epilogue: Epilogue | None, dtype: np.dtype) -> tuple:
    """For a kernel: the address of `apply_epilogue`, its activation compiled in, or 0; and its last three operands."""
    if epilogue is None:
        return 0, *[Buffer.absent(dtype)] * 3
    parameters, activation = (
        (dtype, "int64", int, int, dtype, dtype, dtype),
        lanewise_formula(epilogue.activation.value),
    )
    address = routine(apply_epilogue, *parameters, constants=(activation,))
    return address, epilogue.slope, epilogue.offset, epilogue.skip or Buffer.absent(dtype)
