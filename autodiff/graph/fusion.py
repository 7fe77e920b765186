"""Improving a draft's steps: drop dead work and needless copies, and join loops so that values stay in registers."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from autodiff.dtypes import FALLBACK
from autodiff.graph.nodes import OpNode
from autodiff.kernels import COPY, Buffer, Call, Formula, Loop, Step, Symbol, moved, tuning
from autodiff.kernels.buffers import ALIGNMENT, may_overlap
from autodiff.kernels.draft import Block
from autodiff.kernels.strided import LOOP_RANK

_Work = TypeVar("_Work", Step, OpNode)


def without_dead_work(steps: Sequence[_Work], wanted: Collection[int]) -> list[_Work]:
    """The steps or nodes that the blocks in `wanted` depend on, and those that act."""
    live, kept = set(wanted), []
    for step in reversed(steps):
        if step.acts or not live.isdisjoint(step.writes):
            live |= step.reads
            kept.append(step)
    return kept[::-1]


def _is_run(buffer: Buffer) -> bool:
    """Whether a buffer is adjacent elements of a block, from an aligned place on."""
    return buffer.slot >= 0 and buffer.strides == (1,) and buffer.offset % ALIGNMENT == 0


def _written_once(writes: list[Buffer | None]) -> bool:
    """Whether loops write a block in runs that do not overlap. None stands for a step that is no loop."""
    if not all(buffer is not None and buffer.strides == (1,) for buffer in writes):
        return False
    spans = sorted((buffer.offset, buffer.offset + buffer.nbytes) for buffer in filter(None, writes))
    return all(stop <= start for (_, stop), (start, _) in itertools.pairwise(spans))


def without_copies(
    steps: Sequence[Step], blocks: Sequence[Block], given: Collection[int], results: Collection[int]
) -> list[Step]:
    """Let a block lie within the other side of its plain copy, where neither changes later.

    The pieces of a concatenation are then made in their places.
    """
    fixed = {*given, *results}
    writes: dict[int, list[Buffer | None]] = defaultdict(list)
    last_write: dict[int, int] = {}
    for at, step in enumerate(steps):
        for buffer in step.outputs:
            writes[buffer.slot].append(buffer if isinstance(step, Loop) else None)
            last_write[buffer.slot] = at
    settled = {
        block for block in writes.keys() - given if blocks[block].values is None and _written_once(writes[block])
    }
    homes: dict[int, Buffer] = {}

    def current(buffer: Buffer) -> Buffer:
        while home := homes.get(buffer.slot):
            buffer = replace(buffer, slot=home.slot, offset=home.offset + buffer.offset)
        return buffer

    def is_movable(buffer: Buffer) -> bool:
        block = blocks[buffer.slot]
        return buffer.slot not in fixed and block.values is None and buffer.nbytes == block.nbytes

    kept = []
    for at, step in enumerate(steps):
        if isinstance(step, Loop) and step.formula is COPY:
            source, target = current(step.inputs[0]), step.outputs[0]
            plain = source.dtype == target.dtype and _is_run(source) and _is_run(target)
            if plain and target.slot in settled and last_write.get(source.slot, -1) < at:
                if is_movable(target):
                    homes[target.slot] = source
                    continue
                if is_movable(source) and source.slot in writes:
                    homes[source.slot] = target
                    continue
        kept.append(step)
    return [moved(step, current) for step in kept]


def _may_overlap(first: Buffer, second: Buffer) -> bool:
    """Whether two buffers in one block may have an element in common."""
    memory = np.empty(1, np.uint8)
    pair = (
        as_strided(as_strided(memory, (2,), (x.offset,))[1:], (*x.shape, x.dtype.itemsize), (*x.byte_strides, 1))
        for x in (first, second)
    )
    return may_overlap(*pair)


def _common_shape(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    """The coarsest shape whose axes split those of both."""
    if first == second:
        return first
    spans = sorted(
        {1, *itertools.accumulate(first[::-1], operator.mul), *itertools.accumulate(second[::-1], operator.mul)}
    )
    if (
        math.prod(first) != math.prod(second)
        or len(spans) > LOOP_RANK + 1
        or any(b % a for a, b in itertools.pairwise(spans))
    ):
        return None
    return tuple(b // a for a, b in itertools.pairwise(spans))[::-1]


def _split(buffer: Buffer, shape: tuple[int, ...]) -> Buffer:
    if buffer.shape == shape:
        return buffer
    strides, axis, covered = [], buffer.ndim - 1, 1
    for size in reversed(shape):
        strides.append(buffer.strides[axis] * covered)
        covered *= size
        if covered == buffer.shape[axis]:
            axis, covered = axis - 1, 1
    return buffer.view(shape, strides[::-1])


def _as_tuple(result: Any) -> tuple:
    return result if isinstance(result, tuple) else (result,)


def _as_stored(symbol: Symbol, buffer: Buffer) -> Symbol:
    """A value in its buffer's dtype. A register keeps the type of its operands: bools, or narrower floats."""
    return symbol if buffer.dtype == bool else symbol.apply(buffer.dtype.name, buffer.dtype.type, (symbol,))


def _is_uniform(loop: Loop) -> bool:
    """Whether each value that the loop stores is a truth value, or of a dtype that computes in that of the loop."""
    stored = zip(loop.outputs, _as_tuple(loop.formula.result), strict=True)
    return all(
        FALLBACK[buffer.dtype] == (np.dtype(bool) if symbol.is_bool else loop.dtype) for buffer, symbol in stored
    )


class _Group:
    """Loops that run as one, in order."""

    def __init__(self, loops: list[Loop], readers: dict[int, set[Step]], kept: Collection[int]) -> None:
        self.loops, self.readers, self.kept = loops, readers, kept
        self.reads = set().union(*(loop.reads for loop in loops))
        self.writes = set().union(*(loop.writes for loop in loops))
        self.shape = loops[0].outputs[0].shape

    def _wiring(self) -> tuple[list[Buffer], list[Buffer], list[tuple[Formula, list, list]]]:
        """The buffers to load, those to store, and each formula with its own."""
        loaded: dict[Buffer, None] = {}
        made: dict[Buffer, None] = {}
        calls, members = [], set(self.loops)
        for loop in self.loops:
            inputs, outputs = ([_split(buffer, self.shape) for buffer in side] for side in (loop.inputs, loop.outputs))
            loaded |= {buffer: None for buffer in inputs if buffer not in made}
            made |= dict.fromkeys(outputs)
            calls.append((loop.formula, inputs, outputs))
        stored = [buffer for buffer in made if buffer.slot in self.kept or not self.readers[buffer.slot] <= members]
        return list(loaded), stored, calls

    def joined(self, later: "_Group") -> "_Group | str":
        """The group with the loops of a later one, or why there is none."""
        group, loop = _Group(self.loops + later.loops, self.readers, self.kept), later.loops[0]
        shape = _common_shape(self.shape, later.shape)
        if shape is None:
            return "the next loop has another shape or layout"
        if loop.dtype != self.loops[0].dtype or not (_is_uniform(loop) and _is_uniform(self.loops[0])):
            return "the dtype changes"
        group.shape = shape
        loaded, stored, calls = group._wiring()
        if len(group.loops) > tuning.MOST_FUSED or len(loaded) + len(stored) > tuning.MOST_FUSED_OPERANDS:
            return "the loop is full"
        touched = {
            buffer for _, inputs, outputs in calls for buffer in (*inputs, *outputs) if buffer.slot in group.writes
        }
        pairs = [pair for pair in itertools.combinations(touched, 2) if pair[0].slot == pair[1].slot]
        if pairs and (self.writes.isdisjoint(later.reads) or any(itertools.starmap(_may_overlap, pairs))):
            return "the next loop uses other elements of the same memory"
        return group

    def as_loop(self) -> Loop:
        if len(self.loops) == 1:
            return self.loops[0]
        loaded, stored, calls = self._wiring()

        def chained(*symbols: Symbol) -> tuple:
            values = dict(zip(loaded, symbols, strict=True))
            for formula, inputs, outputs in calls:
                results = _as_tuple(formula.function(*map(values.get, inputs)))
                values.update(zip(outputs, map(_as_stored, results, outputs), strict=True))
            return tuple(values[buffer] for buffer in stored)

        names = [name for loop in self.loops for name in loop.names]
        loop = Loop(names, loaded, stored, Formula(chained, len(loaded)), self.loops[0].dtype)
        loop.apart = self.loops[-1].apart
        return loop


def fused(steps: Sequence[Step], kept: Collection[int]) -> list[Step]:
    """Move each loop up into the one that it depends on. Only blocks in `kept`, or read elsewhere, are still stored."""
    readers: dict[int, set[Step]] = defaultdict(set)
    for step in steps:
        for block in step.reads:
            readers[block].add(step)
    done: list[Any] = []

    def absorbed(later: _Group) -> bool:
        reads, writes = later.reads, later.writes
        for at in range(len(done) - 1, max(len(done) - tuning.FUSION_REACH, 0) - 1, -1):
            earlier = done[at]
            depends = not (earlier.writes.isdisjoint(reads | writes) and earlier.reads.isdisjoint(writes))
            if isinstance(earlier, _Group) and (
                depends or any(b.slot in earlier.reads and b.strides[-1] for loop in later.loops for b in loop.inputs)
            ):
                group = earlier.joined(later)
                if isinstance(group, _Group):
                    done[at] = group
                    return True
                earlier.loops[-1].apart = group if depends else earlier.loops[-1].apart
            # A call may raise, and then what comes after it must not have been written.
            if depends or (isinstance(earlier, Call) and not writes.isdisjoint(kept)):
                break
        return False

    done += [_Group([step], readers, kept) if isinstance(step, Loop) else step for step in steps]
    # The second pass joins groups: one that began with independent work may since have come to depend on another.
    for _ in range(2):
        waiting, done[:] = done[:], []
        for step in waiting:
            if not (isinstance(step, _Group) and absorbed(step)):
                done.append(step)
    return [step.as_loop() if isinstance(step, _Group) else step for step in done]
