"""A pool of aligned memory: writing a fresh megabyte costs many times more than a reused one, in page faults."""

import bisect
from collections.abc import Callable
from itertools import chain
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.cores import fork_safe_lock
from autodiff.kernels.memory.heap import Heap, Mapping, Piece

# A program that keeps thousands of arrays must not pay for all of them at each request.
PROBES = 48
# The pool's clock: how many requests there were, and up to which a free block may be lent without the pool's own code.
REQUESTS, OPEN_UNTIL = range(2)


class Block(NamedTuple):
    """Memory that is free when no array has `owner` as its base. `last_used` holds the number of a request."""

    owner: np.ndarray
    last_used: np.ndarray
    piece: Piece

    @staticmethod
    def of(piece: Piece, now: int = 0) -> "Block":
        return Block(piece.array(), np.array([now]), piece)

    def references(self) -> int:
        return getrefcount(self.owner)


def _lone_block(size: int) -> Block:
    return Block.of(Piece(size, Mapping(size), 0))


def _references(holder: tuple) -> int:
    return getrefcount(holder[0])


_UNUSED, _HELD_ONCE = _lone_block(1).references(), _references((object(),))


def size_class(nbytes: int) -> int:
    """A request, rounded up to whole pages, and to one of eight sizes for each power of two."""
    step = 4096
    while step <= nbytes >> 4:
        step *= 2
    return (nbytes + step - 1) & -step


class Pool:
    """Blocks by size class. The first free one is lent, so that few are used, and those stay in the cache.

    When no block fits and the pool holds enough, all free blocks go back to the heap, to be cut to other sizes.
    The CPU's planned calls take a free block by themselves if they find one, from `fitting` and by the `clock`.
    """

    def __init__(self) -> None:
        self.lock, self.heap, self.clock = fork_safe_lock(), Heap(), np.zeros(2, np.int64)
        self.blocks: dict[int, list[Block]] = {}
        self.sizes: list[int] = []
        # The classes that can serve a request of each class, smallest first.
        self.fitting: dict[int, list[list[Block]]] = {}
        # For a class with more blocks than a search sees: where those start that the next one will.
        self.turns: dict[int, int] = {}
        self.next_sweep = self.limit = 0
        # The most that was seen in use at once: lately, and since the last sweep. And whether a block was made since.
        self.peak = self.latest_peak = 0
        self.has_grown = self.is_changing = False

    @property
    def requests(self) -> int:
        return self.clock.item(REQUESTS)

    @property
    def held(self) -> int:
        """The bytes that the pool has of the system."""
        return self.heap.held

    def take(self, nbytes: int) -> np.ndarray:
        """A page-aligned byte array of at least `nbytes`, lent until the last view of it is dropped."""
        size = size_class(nbytes)
        with self.lock:
            if self.is_changing:  # a finaliser or a signal's handler has interrupted this very thread
                return _lone_block(size).owner
            now = self.clock[REQUESTS] = self.requests + 1
            if now > self.next_sweep:
                self._change(self._release_idle)
            owner = self._search(size, now)
            return self._change(self._grow, size) if owner is None else owner

    def is_spare(self, holder: tuple) -> bool:
        """Whether `holder[0]` is an array in the pool to which, or to whose memory, nothing but that tuple refers."""
        if _references(holder) > _HELD_ONCE or type(getattr(holder[0], "base", None)) is not np.ndarray:
            return False
        for block in self.blocks.get(holder[0].base.nbytes, ()):
            if block.owner is holder[0].base:
                return block.references() == _UNUSED + 1 and holder[0].flags.writeable
        return False

    def _search(self, size: int, now: int) -> np.ndarray | None:
        for blocks in self.fitting.get(size) or self._fitting(size):
            for block in blocks[:PROBES]:
                # Held before it is counted, since planned calls take no lock.
                owner = block.owner
                if getrefcount(block.owner) == _UNUSED + 1:
                    block.last_used[0] = now
                    return owner
            if len(blocks) > PROBES:
                self._change(self._turn, blocks)
        return None

    def _change(self, action: Callable, *args: Any) -> Any:
        try:
            self.is_changing, self.clock[OPEN_UNTIL] = True, 0
            return action(*args)
        finally:
            self.is_changing, self.clock[OPEN_UNTIL] = False, self.next_sweep

    def _turn(self, blocks: list[Block]) -> None:
        """Have the next search see other blocks."""
        size = blocks[0].piece.size
        start = self.turns[size] = self.turns.get(size, 0) % (len(blocks) - PROBES) + PROBES
        count = min(PROBES, len(blocks) - start)
        blocks[:count], blocks[start : start + count] = blocks[start : start + count], blocks[:count]

    def _fitting(self, size: int) -> list[list[Block]]:
        first, stop = bisect.bisect_left(self.sizes, size), bisect.bisect(self.sizes, size * tuning.POOL_OVERSIZE)
        found = self.fitting[size] = [self.blocks[larger] for larger in self.sizes[first:stop]]
        return found

    def _grow(self, size: int) -> np.ndarray:
        heap = self.heap
        added, gap = heap.find(size)
        if added and heap.held + added > self.limit:
            gap = self._make_room(size)
        try:
            block = Block.of(heap.cut(size, gap), self.requests)
        except (OSError, OverflowError):
            # The peak counted this request, and would now allow any amount.
            self._release()
            raise MemoryError(f"cannot allocate {size / 2**30:,.1f} GiB") from None
        if size not in self.blocks:
            self.fitting.clear()
            self.blocks[size] = []
            bisect.insort(self.sizes, size)
        self.blocks[size].insert(0, block)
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

    def _kept(self, since: int) -> list[Block]:
        """The blocks that are in use, or were lent after that request."""
        every = chain.from_iterable(self.blocks.values())
        return [block for block in every if block.references() != _UNUSED or block.last_used.item() > since]

    def _keep_only(self, kept: list[Block]) -> None:
        # Should Ctrl-C come between these steps, the heap must not have a gap where a block still is.
        blocks: dict[int, list[Block]] = {size: [] for size in self.sizes}
        for block in kept:
            blocks[block.piece.size].append(block)
        for size, own in blocks.items():
            self.blocks[size][:] = own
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
