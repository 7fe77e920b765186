"""A draft's steps as something to run: fused, with the blocks that stay inside it sharing one arena."""

import bisect
import ctypes
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from autodiff.kernels import buffers, tuning
from autodiff.kernels.cpu.loops.elementwise import add_formula
from autodiff.kernels.cpu.runtime import fusion
from autodiff.kernels.cpu.runtime.draft import Block, Call, Draft, Launch, Loop, Step, results_of
from autodiff.kernels.cpu.runtime.driver import shared_driver
from autodiff.kernels.cpu.runtime.plans import Buffer, Plan
from autodiff.kernels.general import COPY, FLOATS, quietly


class _Arena:
    """Offsets for blocks that come and go: the smallest gap that fits, or else the end."""

    def __init__(self) -> None:
        self.size = 0
        self.gaps: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> tuple[int, int]:
        nbytes = -(-nbytes // buffers.ALIGNMENT) * buffers.ALIGNMENT
        fitting = [gap for gap in self.gaps if gap[1] - gap[0] >= nbytes]
        gap = min(fitting, key=lambda gap: gap[1] - gap[0], default=None)
        if gap is None:
            start = self.gaps.pop()[0] if self.gaps and self.gaps[-1][1] == self.size else self.size
            self.size = start + nbytes
        else:
            start, at = gap[0], self.gaps.index(gap)
            self.gaps[at : at + 1] = [(start + nbytes, gap[1])] if start + nbytes < gap[1] else []
        return start, start + nbytes

    def release(self, span: tuple[int, int]) -> None:
        (start, stop), at = span, bisect.bisect(self.gaps, span)
        if at < len(self.gaps) and self.gaps[at][0] == stop:
            stop = self.gaps.pop(at)[1]
        if at and self.gaps[at - 1][1] == start:
            at -= 1
            start = self.gaps.pop(at)[0]
        self.gaps.insert(at, (start, stop))


def _overwritable(loop: Loop, output: Buffer, dying: set[int], blocks: Sequence[Block]) -> int | None:
    """A block that ends at this loop, and whose every element the loop reads just before it would write `output`'s."""
    for block in sorted(dying - loop.writes):
        same = all(replace(buffer, slot=output.slot) == output for buffer in loop.inputs if buffer.slot == block)
        if same and blocks[block].nbytes == blocks[output.slot].nbytes:
            return block
    return None


def _place(steps: Sequence[Step], blocks: Sequence[Block], inside: set[int]) -> tuple[dict[int, int], int]:
    """The offset of each block in `inside`, and the size of the arena."""
    last = {block: step for step in steps for block in step.reads | step.writes}
    arena = _Arena()
    offsets: dict[int, int] = {}
    spans: dict[int, tuple[int, int]] = {}
    for step in steps:
        used = (step.reads | step.writes) & inside
        dying = {block for block in used if last[block] is step}
        for output in step.outputs if isinstance(step, Loop) else ():
            if output.slot in used and output.slot not in spans:
                old = _overwritable(step, output, dying & spans.keys(), blocks)  # type: ignore[arg-type]
                if old is not None:
                    spans[output.slot] = spans.pop(old)
                    offsets[output.slot] = offsets[old]
        for block in sorted(used):
            if block not in offsets:
                spans[block] = arena.take(blocks[block].nbytes)
                offsets[block] = spans[block][0]
        for block in dying & spans.keys():
            arena.release(spans.pop(block))
    return offsets, arena.size


def _array_at(operand: np.ndarray, buffer: Buffer, strides: tuple[int, ...]) -> np.ndarray:
    if operand.flags.c_contiguous:
        return np.ndarray(buffer.shape, buffer.dtype, operand, 0 if 0 in buffer.shape else buffer.offset, strides)
    start = operand.__array_interface__["data"][0] + buffer.offset
    layout = {
        "version": 3,
        "shape": buffer.shape,
        "strides": strides,
        "typestr": buffer.dtype.str,
        "data": (start, False),
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout, keep=operand))


def _python_call(call: Call) -> Callable[[tuple], None]:
    inputs, outputs = (
        [(buffer.slot, buffer, buffer.byte_strides) for buffer in side] for side in (call.inputs, call.outputs)
    )
    absent = [i for i, present in enumerate(call.present) if not present]

    def run(operands: tuple) -> None:
        arrays: list = []
        for slot, buffer, strides in inputs:
            arrays.append(_array_at(operands[slot], buffer, strides))
        for i in absent:
            arrays.insert(i, None)
        result = quietly(call.function, *arrays)
        for (slot, buffer, strides), value in zip(outputs, results_of(result)):  # noqa: B905 (a keyword slows zip)
            if value.shape != buffer.shape:
                raise RuntimeError(f"compile: the shape of {call.names[0]}'s result depends on values, and has changed")
            _array_at(operands[slot], buffer, strides)[...] = value

    return run


class _Stage(NamedTuple):
    """Calls, and then kernels with no Python between them. Each call has the count of kernels that it has passed."""

    calls: list[tuple[Call, int]]
    kernels: list[Step]


def _stages(steps: Sequence[Step]) -> list[_Stage]:
    """Move each call ahead of the kernels that it does not depend on. The calls keep their order."""
    stages = [_Stage([], [])]
    read: set[int] = set()
    written: set[int] = set()
    for step in steps:
        if not isinstance(step, Call):
            stages[-1].kernels.append(step)
            read |= step.reads
            written |= step.writes
            continue
        large = sum(buffer.nbytes for buffer in step.outputs) > tuning.HOISTED_BYTES
        apart = written.isdisjoint(step.reads | step.writes) and read.isdisjoint(step.writes)
        if ((large or step.waits) and written) or not apart:
            stages.append(_Stage([], []))
            read, written = set(), set()
        stages[-1].calls.append((step, len(stages[-1].kernels)))
    return stages


def _initialising(draft: Draft, block: int) -> Step:
    """The step that gives a constant block, which something writes, its first values."""
    values: Any = draft.blocks[block].values
    if values.dtype not in FLOATS or not values.size:
        return Call(["constant"], [], [draft.whole(block)], lambda: values, [], False)
    flat = values.ravel("K")
    source = (
        draft.table(flat[:1], flat.dtype).broadcast(flat.shape)
        if not flat.view(np.uint8).any()
        else draft.table(flat, flat.dtype)
    )
    return Loop(["constant"], [source], [draft.whole(block).view(flat.shape)], COPY, values.dtype)


class Program:
    """`run(arrays)` takes the blocks in `given`, which it may write, and returns fresh ones for `results`.

    An exception from a call has `progress`: the call's function, and the arrays of `given` and `results` at that point.
    """

    def __init__(self, draft: Draft, steps: Sequence[Step], given: Sequence[int], results: Sequence[int]) -> None:
        blocks, outer = draft.blocks, {*given, *results}
        steps = fusion.without_dead_work(steps, outer)
        changed = {block for step in steps for block in step.writes} | set(results)
        starts = sorted(block for block in changed - set(given) if blocks[block].values is not None)
        steps = [*(_initialising(draft, block) for block in starts), *steps]
        self._stages = _stages(fusion.fused(fusion.without_copies(steps, blocks, given, results), outer))
        self.steps = [step for calls, kernels in self._stages for step in (*(call for call, _ in calls), *kernels)]

        used = {block for step in self.steps for block in step.reads | step.writes if block >= 0} - outer
        constants = sorted(block for block in used - set(starts) if blocks[block].values is not None)
        offsets, self.arena_bytes = _place(self.steps, blocks, used - set(constants))
        slots = {block: slot for slot, block in enumerate([*given, *results, *constants], 1)}

        def located(buffer: Buffer) -> Buffer:
            return replace(buffer, slot=slots.get(buffer.slot, 0), offset=buffer.offset + offsets.get(buffer.slot, 0))

        self._constants = [blocks[block].values for block in constants]
        self._results = [buffers.allocator(b.shape, b.dtype, b.strides) for b in (blocks[block] for block in results)]
        self._tables, self._helpers = [draft.tables], 0
        self._segments = [self._segment(stage, located) for stage in self._stages]

    def _segment(self, stage: _Stage, located: Callable[[Buffer], Buffer]) -> Callable[[tuple], None]:
        plan, driver, ends = Plan(0), shared_driver(), [0]
        # A loop may ask for scratch space, which lies in the arena too, after the blocks.
        plan.scratch_bytes = self.arena_bytes
        for step in (fusion.moved(step, located) for step in stage.kernels):
            if isinstance(step, Launch):
                plan.launch(step.kernel, step.parts, *step.args)
            elif isinstance(step, Loop) and not add_formula(plan, step.formula, step.dtype, step.inputs, step.outputs):
                raise AssertionError(f"{step.names} no longer fit a loop")
            ends.append(len(plan.words))
        self.arena_bytes = plan.scratch_bytes
        calls = [(_python_call(fusion.moved(call, located)), call.function, ends[n]) for call, n in stage.calls]
        words = np.array([*plan.words, 0])
        self._tables += plan.tables, [words]
        self._helpers = max(self._helpers, min(plan.most_parts, plan.threads) - 1)
        address, drive = ctypes.c_void_p(words.ctypes.data), driver.parallel if plan.most_parts > 1 else driver.serial

        def run(operands: tuple) -> None:
            for call, function, end in calls:
                try:
                    call(operands)
                except Exception as error:
                    # Uncompiled, the kernels that the call has passed would have run.
                    passed = np.append(words[:end], 0)
                    drive(driver.board, passed.ctypes.data, operands)
                    vars(error)["progress"] = function, operands[1:]
                    raise
            if ends[-1]:
                drive(driver.board, address, operands)

        return run

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run every step."""
        if self._helpers and self._helpers > len(shared_driver().workers):
            shared_driver().hire(self._helpers + 1)
        results = [*map(operator.call, self._results)]
        operands = (buffers.pool.take(self.arena_bytes + 1), *arrays, *results, *self._constants)
        for segment in self._segments:
            segment(operands)
        return results

    def describe(self) -> list[str]:
        """A line for each step: how it runs, and for which ops."""
        lines, first = [], {call for call, _ in self._stages[0].calls}
        for step in self.steps:
            names = " + ".join(name for name, _ in itertools.groupby(step.names))
            if isinstance(step, Loop):
                shape = "×".join(map(str, step.outputs[0].shape))
                lines.append(f"loop    {names}  [{shape}]" + (step.apart and f"; ends because {step.apart}"))
            elif isinstance(step, Launch):
                lines.append(f"kernel  {names}: {getattr(step.kernel, '__name__', 'generated')}")
            elif step in first:
                lines.append(f"first   {names}: in Python, before any kernel")
            elif isinstance(step, Call) and step.waits:
                lines.append(f"python  {names}: it may read any tensor, so it waits for the steps before it")
            else:
                lines.append(f"python  {names}: it has no native kernel for these dtypes and layouts")
        return lines
