"""A schedule as something to run on the CPU: one native call for each stage, on blocks that share one arena."""

import ctypes
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from autodiff.kernels import buffers, tuning
from autodiff.kernels.cpu.loops.elementwise import add_formula, add_short_loop
from autodiff.kernels.cpu.runtime import Buffer, Plan
from autodiff.kernels.cpu.runtime.driver import shared_driver
from autodiff.kernels.draft import Call, Launch, Loop, Schedule, Stage, Step, map_buffers, moved
from autodiff.kernels.strided import describe


def _loose(schedule: Schedule) -> set[int]:
    """The large blocks that begin as a result of one of the library's calls, and so can keep the memory of that."""
    loose, seen = set(), {*schedule.given}
    for step in schedule.steps:
        if isinstance(step, Call) and step.is_pure and len(step.outputs) == 1 and step.writes.isdisjoint(step.reads):
            (x,) = step.outputs
            if (
                x.slot not in seen
                and x.nbytes >= tuning.POOLED_BYTES
                and x == describe(x.slot, schedule.blocks[x.slot])
            ):
                loose.add(x.slot)
        seen |= step.writes
    return loose


def in_arena(schedule: Schedule) -> dict[int, int]:
    """The blocks that lie in the arena, each with the bytes that it takes there."""
    inside = schedule.used - {*schedule.given, *schedule.results} - schedule.constants - _loose(schedule)
    return {block: -(-schedule.blocks[block].nbytes // buffers.ALIGNMENT) * buffers.ALIGNMENT for block in inside}


class Program:
    """`run(arrays)` takes the blocks in `given`, which it may write, and returns fresh ones for `results`.

    An exception from a call has `progress`: the call's function, and the arrays of `given` and `results` at that point.
    """

    def __init__(self, schedule: Schedule, offsets: dict[int, int], arena_bytes: int) -> None:
        blocks, results, constants = schedule.blocks, schedule.results, sorted(schedule.constants)
        self.description, self.arena_bytes = schedule.describe(), arena_bytes
        loose = _loose(schedule)
        inner = sorted(loose.difference(results))
        slots = {block: slot for slot, block in enumerate([*schedule.given, *results, *constants, *inner], 1)}
        last = {block: step for step in schedule.steps for block in loose & (step.reads | step.writes)}
        # The slots of the loose blocks that each step is the last to need.
        dying: dict[Step, list[int]] = defaultdict(list)
        for block in inner:
            dying[last[block]].append(slots[block])
        self._loose = {slots[block] for block in loose}

        def located(buffer: Buffer) -> Buffer:
            return buffer.placed(slots.get(buffer.slot, 0), offsets.get(buffer.slot, 0))

        self._constants = [blocks[block].values for block in constants] + [None] * len(inner)
        self._results = [
            type(None) if block in loose else buffers.allocator((b := blocks[block]).shape, b.dtype, b.strides)
            for block in results
        ]
        self._tables, self._helpers = [schedule.tables], 0
        self._segments = [self._segment(stage, located, dying) for stage in schedule.stages]

    def _segment(self, stage: Stage, located: Callable[[Buffer], Buffer], dying: dict) -> Callable[[list], None]:
        plan, driver, ends = Plan(0), shared_driver(), [0]
        # A loop may ask for scratch space, which lies in the arena too, after the blocks.
        plan.scratch_bytes = self.arena_bytes
        for step in stage.kernels:
            if isinstance(step, Launch):
                plan.launch(step.kernel, step.parts, *map_buffers(located, step.args))
            elif isinstance(step, Loop):
                loop: tuple = (
                    plan,
                    step.formula,
                    step.dtype,
                    *map_buffers(located, (tuple(step.inputs), tuple(step.outputs))),
                )
                if not (add_short_loop(*loop) or add_formula(*loop)):
                    raise AssertionError(f"{step.names} no longer fit a loop")
            ends.append(len(plan.words))
        self.arena_bytes = plan.scratch_bytes
        calls = [
            (moved(call, located).runner(self._loose), call.function, ends[n], dying.get(call, ()))
            for call, n in stage.calls
        ]
        freed = [slot for step in stage.kernels for slot in dying.get(step, ())]
        words = np.array([*plan.words, 0])
        self._tables += plan.tables, [words]
        self._helpers = max(self._helpers, min(plan.most_parts, plan.threads) - 1)
        address, drive = ctypes.c_void_p(words.ctypes.data), driver.parallel if plan.most_parts > 1 else driver.serial

        def run(operands: list) -> None:
            for call, function, end, dead in calls:
                try:
                    call(operands.__getitem__, operands.__setitem__)
                except Exception as error:
                    # Uncompiled, the kernels that the call has passed would have run.
                    passed = np.append(words[:end], 0)
                    drive(driver.board, passed.ctypes.data, tuple(operands))
                    vars(error)["progress"] = function, operands[1:]
                    raise
                for slot in dead:
                    operands[slot] = None
            if ends[-1]:
                drive(driver.board, address, tuple(operands))
            for slot in freed:
                operands[slot] = None

        return run

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run every step."""
        if self._helpers and self._helpers > len(shared_driver().workers):
            shared_driver().start_workers(self._helpers + 1)
        arena = buffers.pool.take(self.arena_bytes + 1)
        operands: list = [arena, *arrays, *map(operator.call, self._results), *self._constants]
        for segment in self._segments:
            segment(operands)
        return operands[1 + len(arrays) : 1 + len(arrays) + len(self._results)]
