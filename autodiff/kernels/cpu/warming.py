"""Bring images into the cache in the order in which they lie, just before a kernel needs them.

Tiles visit memory in an order that the processor cannot foresee, and then wait for every line.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from autodiff.kernels import buffers, tuning
from autodiff.kernels.cpu.compiler import helper
from autodiff.kernels.cpu.lanes import INT64
from autodiff.kernels.cpu.plans import Buffer
from autodiff.kernels.cpu.pointers import Pointer, address_of, at_address
from autodiff.kernels.cpu.vectors import prefetch_each


@intrinsic
def warm(typing: Any, pointer: Any, start: Any, stop: Any) -> Any:
    """Read, and ignore, one byte of each cache line of pointer[start:stop].

    That sets off the processor's own prefetcher, which over a long stretch is faster than prefetch instructions.
    """
    line = INT64(8 * buffers.ALIGNMENT // pointer.dtype.bitwidth)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        with cgutils.for_range_slice(builder, args[1], args[2], line) as (index, _):
            # LLVM keeps an unused load only if it is atomic.
            builder.load_atomic(builder.bitcast(builder.gep(args[0], [index]), cgutils.voidptr_t), "monotonic", 1)

    return types.void(pointer, types.int64, types.int64), emit


@helper
def prefetch(pointer: Pointer, start: int, stop: int) -> None:
    """Ask for pointer[start:stop] without waiting for it. This beats `warm` for a few lines between other work."""
    for address in range(address_of(pointer + start), address_of(pointer + stop), buffers.ALIGNMENT):
        prefetch_each(at_address(address, np.uint8), (0,))


def extent(images: Buffer) -> int:
    """How many elements `warm` may read from the start of (N, C, *spatial) images: none if it would not help."""
    span = 1 + int(np.dot(np.subtract(images.shape, 1), images.strides))
    steps = [images.strides[axis] for axis in buffers.channels_last(images.ndim) if images.shape[axis] > 1]
    in_order = steps == sorted(steps, reverse=True) and min(steps, default=0) > 0
    return span if in_order and span <= tuning.WARMED_GAPS * images.size else 0
