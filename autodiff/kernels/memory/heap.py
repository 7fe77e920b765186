"""The pool's memory: a few large mappings, cut into pieces of any size.

A page that has been written once costs no further fault, whichever piece it is part of next. So a step on new shapes
runs in the memory of the steps before it.
"""

import bisect
import itertools
import mmap
import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

# Memory is counted, and given back, in huge pages.
PAGE = 2 << 20
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE") and os.path.isdir("/sys/kernel/mm/transparent_hugepage")
# Elsewhere only whole mappings go back to the system, so none is larger than it has to be.
_RETURNS_PAGES = sys.platform == "linux"
_LEAST_MAPPING = 64 << 20


class Mapping:
    """Addresses from the system, and for each of their pages whether it has been handed out, and so takes memory."""

    _numbers = itertools.count()

    def __init__(self, size: int) -> None:
        self.number, self.pages = next(self._numbers), -(-size // PAGE)
        self.memory = mmap.mmap(-1, self.pages * PAGE, access=mmap.ACCESS_COPY)
        if sys.platform == "linux" and _HAS_HUGE_PAGES:
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.written = bytearray(self.pages)

    def __lt__(self, other: "Mapping") -> bool:
        return self.number < other.number


class Piece(NamedTuple):
    """Bytes of a mapping. Pieces sort by size."""

    size: int
    mapping: Mapping
    start: int

    def array(self) -> np.ndarray:
        """A new array of these bytes, which its views will have as their base."""
        return np.frombuffer(self.mapping.memory, np.uint8, self.size, self.start)


def _pages(start: int, size: int) -> tuple[int, int]:
    return start // PAGE, -(-(start + size) // PAGE)


class Heap:
    """Cuts pieces from its `gaps`. They come back all at once, in `keep_only`. `held` counts the memory taken."""

    def __init__(self) -> None:
        self.mappings: list[Mapping] = []
        self.gaps: list[Piece] = []
        self.held = 0

    def find(self, size: int) -> tuple[int, int]:
        """How many bytes a piece would add to `held` at least, and the number of the smallest gap where it would."""
        best = size + 2 * PAGE, len(self.gaps)
        for number in range(bisect.bisect_left(self.gaps, (size,)), len(self.gaps)):
            _, mapping, start = self.gaps[number]
            if not (unwritten := mapping.written.count(0, *_pages(start, size))):
                return 0, number
            best = min(best, (unwritten * PAGE, number))
        return best

    def cut(self, size: int, number: int) -> Piece:
        """A piece from the gap that `find` gave."""
        room, mapping, start = self.gaps.pop(number) if number < len(self.gaps) else self._map(size)
        if room > size:
            bisect.insort(self.gaps, Piece(room - size, mapping, start + size))
        first, stop = _pages(start, size)
        if unwritten := mapping.written.count(0, first, stop):
            mapping.written[first:stop] = b"\1" * (stop - first)
            self.held += unwritten * PAGE
        return Piece(size, mapping, start)

    def _map(self, size: int) -> Piece:
        try:
            mapping = Mapping(size + max(self.held, _LEAST_MAPPING) * _RETURNS_PAGES)
        except OSError:
            mapping = Mapping(size)
        self.mappings.append(mapping)
        return Piece(mapping.pages * PAGE, mapping, 0)

    def keep_only(self, pieces: Iterable[Piece]) -> None:
        """Make gaps of all that lies between these pieces."""
        spans = {mapping: [(mapping.pages * PAGE, 0)] for mapping in self.mappings}
        for size, mapping, start in pieces:
            spans[mapping].append((start, size))
        gaps = []
        for mapping, taken in spans.items():
            end = 0
            for start, size in sorted(taken):
                if start > end:
                    gaps.append(Piece(start - end, mapping, end))
                end = start + size
        self.gaps = sorted(gaps)

    def give_back(self) -> None:
        """Return the pages that lie in gaps to the system."""
        unused = {mapping for size, mapping, _ in self.gaps if size == mapping.pages * PAGE}
        self.gaps = [gap for gap in self.gaps if gap.mapping not in unused]
        self.mappings = [mapping for mapping in self.mappings if mapping not in unused]
        for size, mapping, start in self.gaps:
            first, stop = -(-start // PAGE), (start + size) // PAGE
            if sys.platform == "linux" and mapping.written.count(1, first, stop):
                mapping.memory.madvise(mmap.MADV_DONTNEED, first * PAGE, (stop - first) * PAGE)
                mapping.written[first:stop] = bytes(stop - first)
        self.held = sum(mapping.written.count(1) for mapping in self.mappings) * PAGE
