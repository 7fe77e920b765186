"""A pool of aligned memory: writing a fresh megabyte costs many times more than a reused one, in page faults."""

import bisect
import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain
from sys import getrefcount
from typing import Any

import numpy as np
from numpy import ndarray

from autodiff.kernels import tuning
from autodiff.kernels.cores import fork_safe_lock
from autodiff.kernels.heap import Heap, Mapping, Piece

ALIGNMENT = 64


class _Block:
    """Memory that is free when no array has `owner` as its base."""

    __slots__ = ("last_used", "owner", "piece")

    def __init__(self, piece: Piece, now: int) -> None:
        self.owner, self.piece, self.last_used = piece.array(), piece, now

    def references(self) -> int:
        return getrefcount(self.owner)


def _lone_block(size: int) -> _Block:
    return _Block(Piece(size, Mapping(size), 0), 0)


_UNUSED = _lone_block(1).references()


class Pool:
    """Blocks by size class. The latest used is tried first, since it may still be in the cache.

    When no block fits and the pool holds enough, all free blocks go back to the heap, to be cut to other sizes.
    """

    # A program that keeps thousands of arrays must not pay for all of them at each request.
    _PROBES = 48

    def __init__(self) -> None:
        self.lock, self.heap = fork_safe_lock(), Heap()
        self.blocks: dict[int, deque[_Block]] = {}
        self.sizes: list[int] = []
        # The classes that can serve a request of each class, smallest first.
        self.fitting: dict[int, list[deque[_Block]]] = {}
        self.requests = self.next_sweep = self.limit = 0
        # The most that was seen in use at once: lately, and since the last sweep. And whether a block was made since.
        self.peak = self.latest_peak = 0
        self.has_grown = self.is_changing = False

    @property
    def held(self) -> int:
        """The bytes that the pool has of the system."""
        return self.heap.held

    def take(self, nbytes: int) -> np.ndarray:
        """A page-aligned byte array of at least `nbytes`, lent until the last view of it is dropped."""
        # Eight classes for each power of two, in whole pages.
        size = ((nbytes - 1) | (((1 << nbytes.bit_length()) - 1) >> 4) | 4095) + 1
        with self.lock:
            if self.is_changing:  # a finaliser or a signal's handler has interrupted this very thread
                return _lone_block(nbytes).owner
            now = self.requests = self.requests + 1
            if now > self.next_sweep:
                self._change(self._release_idle)
            for blocks in self.fitting.get(size) or self._fitting(size):
                probes = 0
                for block in blocks:
                    if getrefcount(block.owner) == _UNUSED:
                        owner, block.last_used = block.owner, now
                        if probes:
                            del blocks[probes]
                            blocks.appendleft(block)
                        return owner
                    if (probes := probes + 1) == self._PROBES:
                        # The next search sees other blocks.
                        blocks.rotate(-probes)
                        break
            return self._change(self._grow, size)

    def _change(self, action: Callable, *args: int) -> Any:
        try:
            self.is_changing = True
            return action(*args)
        finally:
            self.is_changing = False

    def _fitting(self, size: int) -> list[deque[_Block]]:
        first, stop = bisect.bisect_left(self.sizes, size), bisect.bisect(self.sizes, size * tuning.POOL_OVERSIZE)
        found = self.fitting[size] = [self.blocks[larger] for larger in self.sizes[first:stop]]
        return found

    def _grow(self, size: int) -> np.ndarray:
        heap = self.heap
        added, gap = heap.find(size)
        if added and heap.held + added > self.limit:
            gap = self._make_room(size)
        try:
            block = _Block(heap.cut(size, gap), self.requests)
        except (OSError, OverflowError):
            # The peak counted this request, and would now allow any amount.
            self._release()
            raise MemoryError(f"cannot allocate {size / 2**30:,.1f} GiB") from None
        if size not in self.blocks:
            self.fitting.clear()
            self.blocks[size] = deque()
            bisect.insort(self.sizes, size)
        self.blocks[size].appendleft(block)
        self.has_grown = True
        return block.owner

    def _allowance(self, slack: float) -> int:
        return max(int(self.peak * slack), self.peak + tuning.POOL_SPARE_BYTES)

    def _make_room(self, size: int) -> int:
        """The gap for a new block, once the free ones have gone, unless the pool may simply grow."""
        heap, used = self.heap, self._kept(since=self.requests)
        self.latest_peak = max(self.latest_peak, sum([block.piece.size for block in used]) + size)
        self.peak = max(self.peak, self.latest_peak)
        self.limit = self._allowance(tuning.POOL_SLACK)
        added, gap = heap.find(size)
        if heap.held + added > self.limit:
            self._keep_only(used)
            added, gap = heap.find(size)
        if added and heap.held + added > self._allowance(tuning.POOL_MOST_SLACK):
            heap.give_back()
            added, gap = heap.find(size)
        return gap

    def _kept(self, since: int) -> list[_Block]:
        """The blocks that are in use, or were lent after that request."""
        every = chain.from_iterable(self.blocks.values())
        return [block for block in every if block.references() != _UNUSED or block.last_used > since]

    def _keep_only(self, kept: list[_Block]) -> None:
        # Should Ctrl-C come between these steps, the heap must not have a gap where a block still is.
        blocks: dict[int, deque[_Block]] = {size: deque() for size in self.sizes}
        for block in kept:
            blocks[block.piece.size].append(block)
        self.fitting, self.blocks = {}, blocks
        self.heap.keep_only([block.piece for block in kept])

    def _release_idle(self) -> None:
        patience = tuning.POOL_PATIENCE + 4 * sum(map(len, self.blocks.values()))
        kept = self._kept(since=self.requests - patience)
        self._keep_only(kept)
        self.peak = min(self.peak, max(self.latest_peak, sum([block.piece.size for block in kept])))
        if not self.has_grown or self.held > self._allowance(tuning.POOL_MOST_SLACK):
            self.heap.give_back()
        self.next_sweep, self.latest_peak, self.has_grown = self.requests + patience, 0, False
        self.limit = self._allowance(tuning.POOL_SLACK)

    def _release(self) -> None:
        self._keep_only(self._kept(since=self.requests))
        self.heap.give_back()
        self.peak = self.latest_peak = self.limit = self.held

    def release(self) -> None:
        """Return every free block to the system."""
        with self.lock:
            if not self.is_changing:
                self._change(self._release)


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


def empty(shape: tuple[int, ...], dtype: np.dtype, order: Sequence[int] | None = None) -> np.ndarray:
    """An uninitialised array, with its axes laid out in `order` (default: C order)."""
    nbytes = int(math.prod(shape)) * dtype.itemsize
    memory = pool.take(nbytes) if nbytes >= tuning.POOLED_BYTES else None
    strides = None if order is None and nbytes else dense_strides(shape, order, dtype.itemsize)
    return ndarray(shape, dtype, memory, 0, strides)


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
