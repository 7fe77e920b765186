"""The usual way through `Pool.take`, for planned calls. In Python it would cost more than all the rest of a call."""

import numpy as np

from autodiff.kernels.cpu.jit import helper
from autodiff.kernels.cpu.runtime.objects import (
    DATA,
    LENGTH,
    drop,
    fields,
    items,
    keep,
    list_items,
    look_up,
    new_int,
    references,
)
from autodiff.kernels.cpu.simd.pointers import Pointer, at_address, keep_rolled
from autodiff.kernels.memory import pool
from autodiff.kernels.memory.pool import OPEN_UNTIL, PROBES, REQUESTS

_OWNER, _LAST_USED = map(pool.Block._fields.index, ("owner", "last_used"))
_size_class = helper(pool.size_class)


@helper
def free_block(fitting: int, clock: Pointer, nbytes: int) -> int:
    """The array that `Pool.take` would lend, if that is a free block's and the pool has nothing else to do; else 0."""
    size = new_int(_size_class(nbytes)) if clock[REQUESTS] < clock[OPEN_UNTIL] and nbytes < 1 << 60 else 0
    classes = look_up(fitting, size) if size else 0
    drop(size)
    for number in range(fields(classes)[LENGTH] if classes else 0):
        blocks = list_items(classes)[number]
        for place in range(min(fields(blocks)[LENGTH], PROBES)):
            keep_rolled()
            block = items(list_items(blocks)[place])
            if references(block[_OWNER]) == 1:
                clock[REQUESTS] += 1
                at_address(fields(block[_LAST_USED])[DATA], np.int64)[0] = clock[REQUESTS]
                return keep(block[_OWNER])
    return 0
