"""Improving a draft's steps: drop dead work and needless copies, and join loops so that values stay in registers."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from autodiff.kernels import tuning
from autodiff.kernels.cpu.draft import Block, Call, Launch, Loop, Step, map_buffers
from autodiff.kernels.cpu.elementwise import RANK
from autodiff.kernels.cpu.plans import Buffer
from autodiff.kernels.formula import Formula, Symbol
from autodiff.kernels.general import COPY


def without_dead_work(steps: Sequence[Step], wanted: Collection[int]) -> list[Step]:
    """The steps that the blocks in `wanted` depend on, and the calls that act."""
    live, kept = set(wanted), []
    for step in reversed(steps):
        if (isinstance(step, Call) and step.acts) or not live.isdisjoint(step.writes):
            live |= step.reads
            kept.append(step)
    return kept[::-1]


def moved(step: Step, change: Callable[[Buffer], Buffer]) -> Step:
    """A step on other buffers."""
    step = replace(step, inputs=list(map_buffers(change, tuple(step.inputs))), outputs=list(map(change, step.outputs)))
    if isinstance(step, Launch):
        step.args = map_buffers(change, step.args)
    return step


def without_copies(
    steps: Sequence[Step], blocks: Sequence[Block], given: Collection[int], results: Collection[int]
) -> list[Step]:
    """Let the two sides of a plain copy be one block, where neither changes later."""
    fixed = {*given, *results}
    writers: dict[int, list[int]] = defaultdict(list)
    for at, step in enumerate(steps):
        for block in step.writes:
            writers[block].append(at)
    renamed: dict[int, int] = {}

    def current(block: int) -> int:
        while block in renamed:
            block = renamed[block]
        return block

    def is_whole(buffer: Buffer) -> bool:
        flat = buffer.slot >= 0 and not buffer.offset and buffer.strides == (1,)
        return flat and buffer.size * buffer.dtype.itemsize == blocks[buffer.slot].nbytes

    kept = []
    for at, step in enumerate(steps):
        if isinstance(step, Loop) and step.formula is COPY and all(map(is_whole, (*step.inputs, *step.outputs))):
            source, target = current(step.inputs[0].slot), step.outputs[0].slot
            settled = writers[target] == [at] and max(writers[source], default=-1) < at
            if settled and step.inputs[0].dtype == step.outputs[0].dtype and blocks[target].values is None:
                if target not in fixed:
                    renamed[target] = source
                    continue
                if source not in fixed and writers[source] and blocks[source].values is None and target in results:
                    renamed[source] = target
                    continue
        kept.append(step)
    return [moved(step, lambda buffer: replace(buffer, slot=current(buffer.slot))) for step in kept]


def _common_shape(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    """The coarsest shape whose axes split those of both."""
    if first == second:
        return first
    spans = sorted(
        {1, *itertools.accumulate(first[::-1], operator.mul), *itertools.accumulate(second[::-1], operator.mul)}
    )
    if (
        math.prod(first) != math.prod(second)
        or len(spans) > RANK + 1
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


def _is_uniform(loop: Loop) -> bool:
    """Whether each value that the loop stores reads back as it was in its register."""
    stored = zip(loop.outputs, _as_tuple(loop.formula.result), strict=True)
    return all(buffer.dtype == (np.dtype(bool) if symbol.is_bool else loop.dtype) for buffer, symbol in stored)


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

    def joined(self, loop: Loop) -> "_Group | str":
        """The group with one more loop, or why there is none."""
        group = _Group([*self.loops, loop], self.readers, self.kept)
        shape = _common_shape(self.shape, loop.outputs[0].shape)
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
        return group if len(touched) == len(group.writes) else "the next loop uses other elements of the same memory"

    def as_loop(self) -> Loop:
        if len(self.loops) == 1:
            return self.loops[0]
        loaded, stored, calls = self._wiring()

        def chained(*symbols: Symbol) -> tuple:
            values = dict(zip(loaded, symbols, strict=True))
            for formula, inputs, outputs in calls:
                values.update(zip(outputs, _as_tuple(formula.function(*map(values.get, inputs))), strict=True))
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

    def absorbed(loop: Loop) -> bool:
        reads, writes = loop.reads, loop.writes
        for at in range(len(done) - 1, max(len(done) - tuning.FUSION_REACH, 0) - 1, -1):
            earlier = done[at]
            depends = not (earlier.writes.isdisjoint(reads | writes) and earlier.reads.isdisjoint(writes))
            if isinstance(earlier, _Group) and (
                depends or any(b.slot in earlier.reads and b.strides[-1] for b in loop.inputs)
            ):
                group = earlier.joined(loop)
                if isinstance(group, _Group):
                    done[at] = group
                    return True
                earlier.loops[-1].apart = group if depends else earlier.loops[-1].apart
            # A call may raise, and then what comes after it must not have been written.
            if depends or (isinstance(earlier, Call) and not writes.isdisjoint(kept)):
                break
        return False

    for step in steps:
        if not isinstance(step, Loop):
            done.append(step)
        elif not absorbed(step):
            done.append(_Group([step], readers, kept))
    return [step.as_loop() if isinstance(step, _Group) else step for step in done]
