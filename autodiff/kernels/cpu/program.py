"""A schedule as something to run on the CPU: one native call for each stage, on blocks that share one arena."""

import ctypes
import operator
from collections.abc import Callable, Sequence

import numpy as np

from autodiff.kernels import buffers
from autodiff.kernels.cpu.loops.elementwise import add_formula, add_short_loop
from autodiff.kernels.cpu.runtime import Buffer, Plan
from autodiff.kernels.cpu.runtime.driver import shared_driver
from autodiff.kernels.draft import Launch, Loop, Schedule, Stage, map_buffers, moved


def in_arena(schedule: Schedule) -> dict[int, int]:
    """The blocks that lie in the arena, each with the bytes that it takes there."""
    inside = schedule.used - {*schedule.given, *schedule.results} - schedule.constants
    return {block: -(-schedule.blocks[block].nbytes // buffers.ALIGNMENT) * buffers.ALIGNMENT for block in inside}


class Program:
    """`run(arrays)` takes the blocks in `given`, which it may write, and returns fresh ones for `results`.

    An exception from a call has `progress`: the call's function, and the arrays of `given` and `results` at that point.
    """

    def __init__(self, schedule: Schedule, offsets: dict[int, int], arena_bytes: int) -> None:
        blocks, results, constants = schedule.blocks, schedule.results, sorted(schedule.constants)
        self.description, self.arena_bytes = schedule.describe(), arena_bytes
        slots = {block: slot for slot, block in enumerate([*schedule.given, *results, *constants], 1)}

        def located(buffer: Buffer) -> Buffer:
            return buffer.placed(slots.get(buffer.slot, 0), offsets.get(buffer.slot, 0))

        self._constants = [blocks[block].values for block in constants]
        self._results = [buffers.allocator(b.shape, b.dtype, b.strides) for b in (blocks[block] for block in results)]
        self._tables, self._helpers = [schedule.tables], 0
        self._segments = [self._segment(stage, located) for stage in schedule.stages]

    def _segment(self, stage: Stage, located: Callable[[Buffer], Buffer]) -> Callable[[tuple], None]:
        plan, driver, ends = Plan(0), shared_driver(), [0]
        # A loop may ask for scratch space, which lies in the arena too, after the blocks.
        plan.scratch_bytes = self.arena_bytes
        for step in stage.kernels:
            if isinstance(step, Launch):
                plan.launch(step.kernel, step.parts, *map_buffers(located, step.args))
            elif isinstance(step, Loop):
                loop = plan, step.formula, step.dtype, *map_buffers(located, (tuple(step.inputs), tuple(step.outputs)))
                if not (add_short_loop(*loop) or add_formula(*loop)):
                    raise AssertionError(f"{step.names} no longer fit a loop")
            ends.append(len(plan.words))
        self.arena_bytes = plan.scratch_bytes
        calls = [(moved(call, located).runner(), call.function, ends[n]) for call, n in stage.calls]
        words = np.array([*plan.words, 0])
        self._tables += plan.tables, [words]
        self._helpers = max(self._helpers, min(plan.most_parts, plan.threads) - 1)
        address, drive = ctypes.c_void_p(words.ctypes.data), driver.parallel if plan.most_parts > 1 else driver.serial

        def run(operands: tuple) -> None:
            for call, function, end in calls:
                try:
                    call(operands.__getitem__)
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
            shared_driver().start_workers(self._helpers + 1)
        results = [*map(operator.call, self._results)]
        operands = (buffers.pool.take(self.arena_bytes + 1), *arrays, *results, *self._constants)
        for segment in self._segments:
            segment(operands)
        return results
