"""A pool of aligned memory: writing a fresh megabyte costs many times more than a reused one, in page faults."""

import bisect
import functools
import math
import mmap
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from sys import getrefcount
from typing import Any

import numpy as np
from numpy import ndarray

from autodiff.kernels import tuning
from autodiff.kernels.cores import fork_safe_lock

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20


class _Block:
    """Memory that is free when no array has `owner` as its base."""

    __slots__ = ("last_used", "owner", "size")

    def __init__(self, size: int) -> None:
        # A mapping of its own goes back to the system when dropped, which malloc does not promise.
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        if sys.platform == "linux" and size >= _HUGE_PAGE and _HAS_HUGE_PAGES:
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.owner, self.size, self.last_used = np.frombuffer(memory, np.uint8), size, 0

    def references(self) -> int:
        return getrefcount(self.owner)


_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE") and os.path.isdir("/sys/kernel/mm/transparent_hugepage")
_UNUSED = _Block(1).references()


class Pool:
    """Blocks by size class. The latest used is tried first, since it may still be in the cache."""

    # A program that keeps thousands of arrays must not pay for all of them at each request.
    _PROBES = 48
    _REMEMBERED_SIZES = 4096

    def __init__(self) -> None:
        self.lock = fork_safe_lock()
        self.blocks: dict[int, deque[_Block]] = {}
        self.sizes: list[int] = []
        # The classes that can serve each size of request, smallest first.
        self.fitting: dict[int, list[deque[_Block]]] = {}
        self.requests = self.next_sweep = self.held = self.peak = self.limit = 0
        # The sizes lately dropped to make room, and how many bytes of them were then needed after all.
        self.evicted: set[int] = set()
        self.regretted = 0

    def take(self, nbytes: int) -> np.ndarray:
        """A page-aligned byte array of at least `nbytes`, lent until the last view of it is dropped."""
        with self.lock:
            now = self.requests = self.requests + 1
            if now > self.next_sweep:
                self._release_idle()
            for blocks in self.fitting.get(nbytes) or self._fitting(nbytes):
                probes = 0
                for block in blocks:
                    if getrefcount(block.owner) == _UNUSED:
                        if probes:
                            del blocks[probes]
                            blocks.appendleft(block)
                        block.last_used = now
                        return block.owner
                    if (probes := probes + 1) == self._PROBES:
                        # The next search sees other blocks.
                        blocks.rotate(-probes)
                        break
            return self._grow(nbytes).owner

    def _fitting(self, nbytes: int) -> list[deque[_Block]]:
        if len(self.fitting) >= self._REMEMBERED_SIZES:
            self.fitting.clear()
        sizes = self.sizes[bisect.bisect_left(self.sizes, nbytes) : bisect.bisect(self.sizes, nbytes * 3 // 2)]
        found = self.fitting[nbytes] = [self.blocks[size] for size in sizes]
        return found

    def _grow(self, nbytes: int) -> _Block:
        step = 1 << max(nbytes.bit_length() - 4, 0)
        size = -(-nbytes // step) * step
        if size in self.evicted:
            self.regretted += size
        if self.held + size > self.limit:
            self._make_room(size)
        try:
            block = _Block(size)
        except (OSError, OverflowError):
            # The peak counted this request, and would now allow any amount.
            self.release()
            raise MemoryError(f"cannot allocate {nbytes / 2**30:,.1f} GiB") from None
        if size not in self.blocks:
            self.blocks[size] = deque()
            bisect.insort(self.sizes, size)
            self.fitting.clear()
        block.last_used = self.requests
        self.blocks[size].appendleft(block)
        self.held += size
        return block

    def _free_blocks(self) -> list[_Block]:
        return [block for blocks in self.blocks.values() for block in blocks if block.references() == _UNUSED]

    def _allowance(self) -> int:
        most = self.peak * tuning.POOL_MOST_SLACK + min(self.peak, tuning.POOL_MOST_SPARE_BYTES)
        share = min(self.peak * tuning.POOL_SLACK + self.regretted, most)
        return max(int(share), self.peak + tuning.POOL_SPARE_BYTES)

    def _make_room(self, size: int) -> None:
        free = sorted(self._free_blocks(), key=lambda block: block.last_used)
        self.peak = max(self.peak, self.held - sum(block.size for block in free) + size)
        self.limit = self._allowance()
        if self.held + size > self.limit:
            # More than is needed, so that the next pass over every block is many requests away.
            self.evicted |= self._drop(free, down_to=(self.peak + self.limit) // 2 - size)

    def _release_idle(self) -> None:
        patience = tuning.POOL_PATIENCE + 4 * sum(map(len, self.blocks.values()))
        self._drop([block for block in self._free_blocks() if self.requests - block.last_used > patience])
        self.peak = min(self.peak, self.held)
        self.next_sweep, self.evicted, self.regretted = self.requests + patience, set(), 0
        self.limit = self._allowance()

    def _drop(self, free: list[_Block], down_to: int = 0) -> set[int]:
        """Unmap blocks until at most `down_to` bytes are held, and return their sizes."""
        dropped = set()
        for block in free:
            if self.held > down_to:
                dropped.add(block)
                self.held -= block.size
        sizes = {block.size for block in dropped}
        for size in sizes:
            self.blocks[size] = deque(block for block in self.blocks[size] if block not in dropped)
            self.fitting.clear()
        return sizes

    def release(self) -> None:
        """Return every free block to the system."""
        with self.lock:
            self._drop(self._free_blocks())
            self.peak = self.limit = self.held


pool = Pool()


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None, itemsize: int = 1) -> tuple[int, ...]:
    """Strides without gaps, with the axes laid out from slowest to fastest in `order` (default: C order)."""
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= shape[axis] or 1
    return tuple(strides)


def physical_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """The axes from slowest to fastest. Those of length 1 and broadcast ones keep their place."""
    slower = None
    for axis, stride in enumerate(strides):
        if stride and shape[axis] > 1:
            if stride < 0 or (slower is not None and stride > slower):
                break
            slower = stride
    else:
        return tuple(range(len(shape)))
    moving = [axis for axis, stride in enumerate(strides) if stride and shape[axis] > 1]
    order = list(range(len(shape)))
    for place, axis in enumerate(sorted(moving, key=lambda axis: -abs(strides[axis]))):
        order[moving[place]] = axis
    return tuple(order)


def extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """Where an array's memory starts and ends, counted from its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + itemsize


def channels_last(ndim: int) -> tuple[int, ...]:
    """The physical order of (N, C, *spatial) images."""
    return (0, *range(2, ndim), 1)


def allocator(shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]) -> Callable[[], np.ndarray]:
    """What makes uninitialised arrays with these strides in bytes, which leave no gaps."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes >= tuning.POOLED_BYTES:
        return lambda: ndarray(shape, dtype, pool.take(nbytes), 0, strides)
    if nbytes and strides == dense_strides(shape, None, dtype.itemsize):
        return functools.partial(np.empty, shape, dtype)
    return functools.partial(ndarray, shape, dtype, None, 0, strides)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _allocator(shape: tuple[int, ...], dtype: np.dtype, order: Sequence[int] | None) -> Callable[[], np.ndarray]:
    return allocator(shape, dtype, dense_strides(shape, order, dtype.itemsize))


def empty(shape: tuple[int, ...], dtype: np.dtype, order: Sequence[int] | None = None) -> np.ndarray:
    """An uninitialised array, with its axes laid out in `order` (default: C order)."""
    return _allocator(tuple(shape), dtype, None if order is None else tuple(order))()


def may_overlap(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays may have an element in common. Those that merely interleave do not."""
    return np.may_share_memory(first, second, tuning.OVERLAP_WORK)  # type: ignore[arg-type]


def owner(array: Any) -> Any:
    """The array that stands for the memory of `array` and of all its aliases."""
    base = array.base
    if base is None:
        return array
    memory = base if type(base) is ndarray or type(base) is type(array) else array
    # NumPy's sliding windows refer to their source through a stand-in object.
    source = getattr(memory.base, "base", None)
    return owner(source) if type(source) is ndarray else memory
