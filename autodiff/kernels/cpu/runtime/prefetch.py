"""Bring images into the cache in the order in which they lie, just before a kernel needs them.

Tiles visit memory in an order that the processor cannot foresee, and then wait for every line. So a kernel puts what it
will need next in a queue, and the tile prefetches a little of that at a time, between its multiplications.
"""

import numpy as np

from autodiff.kernels import buffers, tuning
from autodiff.kernels.cpu.jit import helper
from autodiff.kernels.cpu.runtime.plans import Plan
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, emitter, for_range
from autodiff.kernels.cpu.simd.pointers import Pointer, address_of, at_address, keep_rolled
from autodiff.kernels.cpu.simd.vectors import prefetch_each
from autodiff.kernels.strided import Buffer
from autodiff.kernels.tuning import FETCHED_BYTES

# A queue is these words, and then ranges of addresses as (start, stop): where the ranges that are left begin and end,
# how many bytes were asked for, and how many to fetch at a time.
_HEAD, _TAIL, _BYTES, _PACE, _RANGES = range(5)


@emitter
def read_ahead(builder: Builder, pointer: Address, start: Int, stop: Int) -> None:
    """Read, and ignore, one byte of each cache line of pointer[start:stop].

    That sets off the processor's own prefetcher, which over a long stretch is faster than prefetch instructions.
    """
    with for_range(start, stop, buffers.ALIGNMENT // pointer.dtype.itemsize) as index:
        # LLVM keeps an unused load only if it is atomic.
        builder.load_atomic(Address(builder, (pointer + index).value, np.uint8).value, "monotonic", 1)


def queues(plan: Plan, parts: int, ranges: int, are_needed: bool = True) -> tuple[Buffer, int]:
    """Space for each part's queue of at most so many ranges, and the words from one to the next; or else absent."""
    words = (_RANGES + 2 * ranges + tuning.GROUP_GAP) * are_needed
    return plan.scratch((parts * words,), np.dtype(np.int64)).only_if(are_needed), words


@helper
def clear(queue: Pointer) -> None:
    """Empty a queue."""
    queue[_HEAD], queue[_TAIL], queue[_BYTES] = _RANGES, _RANGES, 0


@helper
def want(queue: Pointer, pointer: Pointer, start: int, stop: int) -> None:
    """Have the next product prefetch pointer[start:stop]. Any address is harmless."""
    if start < stop:
        at, first, last = queue[_TAIL], address_of(pointer + start) & -buffers.ALIGNMENT, address_of(pointer + stop)
        queue[at], queue[at + 1], queue[_TAIL] = first, last, at + 2
        queue[_BYTES] += last - first


@helper
def want_matrix(queue: Pointer, pointer: Pointer, m: int, row: int, n: int, column: int, turn: tuple) -> None:
    """Queue a share of an (m, n) matrix with these strides, in at most max(m, n) ranges.

    `turn` is (start, stop, whole): the share runs from start / whole to stop / whole.
    """
    lines, pitch, run = (m, row, n) if column == 1 else (n, column, m if row == 1 else 0)
    first, stop = lines * turn[0] // turn[2], lines * turn[1] // turn[2] if run > 0 else 0
    joined = max(stop - first, 1) if pitch == run else 1
    for line in range(first, stop, joined):
        keep_rolled()
        want(queue, pointer + line * pitch, 0, joined * run)


@helper
def set_pace(queue: Pointer, tiles: int, k: int) -> int:
    """Divide the queue among tiles of depth k. Returns how deep they should go between calls of `fetch_some`."""
    # Loops that the processor predicts: a small product would wait for divisions.
    stops, pace = tiles, buffers.ALIGNMENT
    while stops * FETCHED_BYTES < queue[_BYTES] and k > 2:
        keep_rolled()
        stops, k = 2 * stops, (k + 1) >> 1
    while stops * pace < queue[_BYTES]:
        keep_rolled()
        pace += (pace // 4 + buffers.ALIGNMENT) & -buffers.ALIGNMENT
    queue[_PACE] = pace
    return k


@helper
def fetch_some(queue: Pointer) -> None:
    """Ask for the next few lines, without waiting for them."""
    at, left = queue[_HEAD], queue[_PACE]
    while at < queue[_TAIL]:
        start = queue[at]
        stop = min(start + left, queue[at + 1])
        for address in range(start, stop, buffers.ALIGNMENT):
            keep_rolled()
            prefetch_each(at_address(address, np.uint8), (0,))
        if stop < queue[at + 1]:
            queue[at] = stop
            return
        at, left = at + 2, (left - (stop - start)) & -buffers.ALIGNMENT
        queue[_HEAD] = at


def extent(images: Buffer) -> int:
    """How many elements to prefetch from the start of (N, C, *spatial) images: none if it would not help."""
    steps = [images.strides[axis] for axis in buffers.channels_last(images.ndim) if images.shape[axis] > 1]
    in_order = images.is_dense() or (steps == sorted(steps, reverse=True) and min(steps, default=0) > 0)
    return images.span if in_order and images.span <= tuning.READ_AHEAD_GAPS * images.size else 0
