"""Improving a draft's steps: drop dead work and needless copies, and join loops so that values stay in registers."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from autodiff.dtypes import FALLBACK
from autodiff.graph.nodes import OpNode
from autodiff.kernels import COPY, Buffer, Call, Formula, Loop, Step, Symbol, copy, moved, tuning
from autodiff.kernels.buffers import ALIGNMENT, may_overlap
from autodiff.kernels.draft import Block
from autodiff.kernels.strided import LOOP_RANK, identity

_Work = TypeVar("_Work", Step, OpNode)
# The dtype in the `identity` of a buffer.
_DTYPE = operator.itemgetter(-1)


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


def _copied(step: Step) -> tuple[Buffer, Buffer] | None:
    """The source and the target of a step that only copies. It is a call if no loop takes their dtype."""
    if isinstance(step, Loop):
        return (step.inputs[0], step.outputs[0]) if step.formula is COPY else None
    if isinstance(step, Call) and getattr(step.function, "func", None) is copy and not step.function.keywords:  # type: ignore[attr-defined]
        (source,), (target,) = step.inputs, step.outputs
        if source.size and source.is_like(target):
            return source.view((source.size,)), target.view((target.size,))
    return None


def without_copies(
    steps: Sequence[Step], blocks: Sequence[Block], given: Collection[int], results: Collection[int]
) -> list[Step]:
    """Let a block lie within the other side of its plain copy, where neither changes later.

    The pieces of a concatenation are then made in their places.
    """
    fixed, copies = {*given, *results}, {step: sides for step in steps if (sides := _copied(step))}
    writes: dict[int, list[Buffer | None]] = defaultdict(list)
    last_write: dict[int, int] = {}
    for at, step in enumerate(steps):
        for buffer in step.outputs:
            run = copies[step][1] if step in copies else buffer if isinstance(step, Loop) else None
            writes[buffer.slot].append(run)
            last_write[buffer.slot] = at
    settled = {
        block for block in writes.keys() - given if blocks[block].values is None and _written_once(writes[block])
    }
    homes: dict[int, Buffer] = {}

    def current(buffer: Buffer) -> Buffer:
        while home := homes.get(buffer.slot):
            buffer = buffer.placed(home.slot, home.offset)
        return buffer

    def is_movable(buffer: Buffer) -> bool:
        block = blocks[buffer.slot]
        return buffer.slot not in fixed and block.values is None and buffer.nbytes == block.nbytes

    kept = []
    for at, step in enumerate(steps):
        if step in copies:
            source, target = current(copies[step][0]), copies[step][1]
            plain = source.dtype == target.dtype and _is_run(source) and _is_run(target)
            if plain and target.slot in settled and last_write.get(source.slot, -1) < at:
                if is_movable(target):
                    homes[target.slot] = source
                    continue
                if is_movable(source) and source.slot in writes:
                    homes[source.slot] = target
                    continue
        kept.append(step)
    return [step if homes.keys().isdisjoint(step.reads | step.writes) else moved(step, current) for step in kept]


@functools.lru_cache(maxsize=4096)
def _may_overlap(first: tuple, second: tuple) -> bool:
    """Whether two buffers in one block may have an element in common. Each is an `identity` without its slot."""
    memory = np.empty(1, np.uint8)
    pair = (
        as_strided(as_strided(memory, (2,), (x.offset,))[1:], (*x.shape, x.dtype.itemsize), (*x.byte_strides, 1))
        for x in (Buffer(0, *first), Buffer(0, *second))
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


def _as_stored(symbol: Symbol, dtype: np.dtype) -> Symbol:
    """A value in its buffer's dtype. A register keeps the type of its operands: bools, or narrower floats."""
    return symbol if dtype == np.dtype(bool) else symbol.apply(dtype.name, dtype.type, (symbol,))


@functools.lru_cache(tuning.PLANS_PER_KERNEL)
def _is_uniform(formula: Formula, dtype: np.dtype, stored: tuple[np.dtype, ...]) -> bool:
    """Whether each value that a loop stores is a truth value, or of a dtype that computes in that of the loop."""
    pairs = zip(stored, formula.results, strict=True)
    return all(FALLBACK[kind] == (np.dtype(bool) if symbol.is_bool else dtype) for kind, symbol in pairs)


@functools.lru_cache(tuning.PLANS_PER_KERNEL)
def chained(calls: tuple, loaded: int, stored: tuple[int, ...]) -> Formula:
    """One formula of several. Values are numbered from the loaded ones on; each call has its inputs and its outputs."""

    def formula_of(*symbols: Symbol) -> tuple:
        values = dict(enumerate(symbols))
        for formula, inputs, outputs, dtypes in calls:
            results = _as_tuple(formula.function(*map(values.get, inputs)))
            values.update(zip(outputs, map(_as_stored, results, dtypes), strict=True))
        return tuple(values[number] for number in stored)

    return Formula(formula_of, loaded)


def _stored(loops: list[Loop], made: Collection[tuple], readers: dict[int, set]) -> list[tuple]:
    """Those of the buffers that the loops make which are read elsewhere."""
    members = set(loops)
    return [key for key in made if not readers[key[0]] <= members]


class _Group:
    """Loops that run as one, in order. Their buffers are split to one `shape`, and known by their `identity`."""

    __slots__ = ("calls", "is_uniform", "loaded", "loops", "made", "reads", "shape", "writes")

    def __init__(self, loops: list[Loop], shape: tuple[int, ...]) -> None:
        self.loops, self.shape, self.is_uniform = loops, shape, True
        self.reads: set[int] = set()
        self.writes: set[int] = set()
        self.loaded: dict[tuple, None] = {}
        self.made: dict[tuple, None] = {}
        self.calls: list[tuple[Formula, list, list]] = []
        for loop in loops:
            is_split = loop.outputs[0].shape != shape
            inputs = [*map(identity, [_split(x, shape) for x in loop.inputs] if is_split else loop.inputs)]
            outputs = [*map(identity, [_split(x, shape) for x in loop.outputs] if is_split else loop.outputs)]
            self.loaded |= dict.fromkeys(itertools.filterfalse(self.made.__contains__, inputs))
            self.made |= dict.fromkeys(outputs)
            self.calls.append((loop.formula, inputs, outputs))
            self.reads |= loop.reads
            self.writes |= loop.writes
            self.is_uniform &= _is_uniform(loop.formula, loop.dtype, tuple(map(_DTYPE, outputs)))

    def take(self, later: "_Group", readers: dict[int, set]) -> str:
        """Add the loops of a later group; or else say why not."""
        if (shape := _common_shape(self.shape, later.shape)) is None:
            return "the next loop has another shape or layout"
        if later.loops[0].dtype != self.loops[0].dtype or not (self.is_uniform and later.is_uniform):
            return "the dtype changes"
        if len(loops := self.loops + later.loops) > tuning.MOST_FUSED:
            return "the loop is full"
        first = self if self.shape == shape else _Group(self.loops, shape)
        later = later if later.shape == shape else _Group(later.loops, shape)
        loaded = first.loaded | dict.fromkeys(itertools.filterfalse(first.made.__contains__, later.loaded))
        made, writes, most = first.made | later.made, first.writes | later.writes, tuning.MOST_FUSED_OPERANDS
        if len(loaded) + len(made) > most and len(loaded) + len(_stored(loops, made, readers)) > most:
            return "the loop is full"
        touched = made.keys() | [key for key in loaded if key[0] in writes]
        if len(touched) > len(writes):
            pairs = ((x[1:], y[1:]) for x in (*later.loaded, *later.made) for y in touched if x[0] == y[0] and x != y)
            if first.writes.isdisjoint(later.reads) or any(itertools.starmap(_may_overlap, pairs)):
                return "the next loop uses other elements of the same memory"
        self.loops, self.shape, self.calls = loops, shape, first.calls + later.calls
        self.loaded, self.made, self.reads, self.writes = loaded, made, first.reads | later.reads, writes
        return ""

    def as_loop(self, readers: dict[int, set]) -> Loop:
        if len(self.loops) == 1:
            return self.loops[0]
        numbers = {key: number for number, key in enumerate(self.loaded | self.made)}
        calls = tuple(
            (formula, tuple(map(numbers.get, inputs)), tuple(map(numbers.get, outputs)), tuple(map(_DTYPE, outputs)))
            for formula, inputs, outputs in self.calls
        )
        stored = _stored(self.loops, self.made, readers)
        formula = chained(calls, len(self.loaded), tuple(map(numbers.get, stored)))
        inputs, outputs = [*itertools.starmap(Buffer, self.loaded)], [*itertools.starmap(Buffer, stored)]
        loop = Loop([name for loop in self.loops for name in loop.names], inputs, outputs, formula, self.loops[0].dtype)
        loop.apart = self.loops[-1].apart
        return loop


def fused(steps: Sequence[Step], kept: Collection[int]) -> list[Step]:
    """Move each loop up into the one that it depends on. Only blocks in `kept`, or read elsewhere, are still stored."""
    # None stands for the caller.
    readers: dict[int, set[Step | None]] = defaultdict(set, {block: {None} for block in kept})
    for step in steps:
        for block in step.reads:
            readers[block].add(step)
    done: list[Any] = []

    def absorbed(later: _Group) -> bool:
        reads, writes = later.reads, later.writes
        used, streams = reads | writes, {x.slot for loop in later.loops for x in loop.inputs if x.strides[-1]}
        for earlier in done[: -tuning.FUSION_REACH - 1 : -1]:
            depends = not (earlier.writes.isdisjoint(used) and earlier.reads.isdisjoint(writes))
            if type(earlier) is _Group and (depends or not streams.isdisjoint(earlier.reads)):
                if not (reason := earlier.take(later, readers)):
                    return True
                if depends:
                    earlier.loops[-1].apart = reason
            # A call may raise, and then what comes after it must not have been written.
            if depends or (isinstance(earlier, Call) and not writes.isdisjoint(kept)):
                break
        return False

    done += [_Group([step], step.outputs[0].shape) if isinstance(step, Loop) else step for step in steps]
    # The second pass joins groups: one that began with independent work may since have come to depend on another.
    for _ in range(2):
        waiting, done[:] = done[:], []
        for step in waiting:
            if not (isinstance(step, _Group) and absorbed(step)):
                done.append(step)
    return [step.as_loop(readers) if isinstance(step, _Group) else step for step in done]
