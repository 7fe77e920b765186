"""From steps to a program: loop fusion, the order of Python's calls, placement, and then the device's own part."""

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from autodiff.dtypes import KERNEL_FLOATS
from autodiff.graph import constants, fusion
from autodiff.graph.placement import place
from autodiff.kernels import COPY, Call, Draft, Loop, Step, load, tuning
from autodiff.kernels.draft import Schedule, Stage
from autodiff.kernels.strided import ABSOLUTE, describe


def _stages(steps: Sequence[Step]) -> list[Stage]:
    """Move each call ahead of the kernels that it does not depend on. The calls keep their order."""
    stages = [Stage([], [])]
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
            stages.append(Stage([], []))
            read, written = set(), set()
        stages[-1].calls.append((step, len(stages[-1].kernels)))
    return stages


def _initialising(draft: Draft, block: int) -> Step:
    """The step that gives a constant block, which something writes, its first values."""
    values: Any = draft.blocks[block].values
    if values.dtype not in KERNEL_FLOATS or not values.size:
        return Call(["constant"], [], [draft.whole(block)], lambda: values, [])
    flat = values.ravel("K")
    draft.tables.append(table := np.array(flat if flat.view(np.uint8).any() else flat[:1]))
    source = describe(ABSOLUTE, table, table.ctypes.data).broadcast(flat.shape)
    return Loop(["constant"], [source], [draft.whole(block).view(flat.shape)], COPY, values.dtype)


def _as_call(draft: Draft, steps: list[Step]) -> Call:
    """Steps of the CPU's kernels, as one call on the blocks that they touch."""
    touched = sorted({block for step in steps for block in step.reads | step.writes if block >= 0})
    written = [draft.whole(block) for block in touched if any(block in step.writes for step in steps)]
    run = program(draft, steps, touched, [], on_host=True).run
    names, present = [name for step in steps for name in step.names], [True] * len(touched)
    return Call(names, [*map(draft.whole, touched)], written, lambda *arrays: run(arrays), present)


def _with_host_work_as_calls(draft: Draft, steps: Sequence[Step]) -> list[Step]:
    """The steps, with each run of the CPU's kernels made one call."""

    def is_on_host(step: Step) -> bool:
        return not isinstance(step, Call) and not any(draft.blocks[block].on_gpu for block in step.writes)

    runs = itertools.groupby(steps, is_on_host)
    return [step for on_host, run in runs for step in ([_as_call(draft, list(run))] if on_host else run)]


def _scheduled(device: Any, draft: Draft, steps: Sequence[Step], given: Sequence[int], results: Sequence[int]) -> Any:
    schedule = Schedule(draft, _stages(steps), given, results)
    return device.Program(schedule, *place(schedule.steps, device.in_arena(schedule), results))


def program(
    draft: Draft,
    steps: Sequence[Step],
    given: Sequence[int],
    results: Sequence[int],
    on_host: bool = False,
    steady: Collection[int] | None = None,
) -> Any:
    """Steps as something to run: on the GPU if any block is there, unless they are known to be `on_host`.

    Its `run(arrays)` takes the blocks in `given`, which it may write, and returns fresh arrays for those in `results`.
    Unless `steady` is None, it folds the work on constants, and on those of these blocks that keep their values.
    """
    blocks, outer = draft.blocks, {*given, *results}
    gpu = not on_host and any(block.on_gpu for block in blocks)
    steps = fusion.without_dead_work(steps, outer)
    if gpu:
        steps = _with_host_work_as_calls(draft, steps)
    else:
        changed = {block for step in steps for block in step.writes}.union(results).difference(given)
        steps = [_initialising(draft, block) for block in sorted(changed) if blocks[block].values is not None] + steps
    steps = fusion.fused(fusion.without_copies(steps, blocks, given, results), outer)
    scheduled = functools.partial(_scheduled, load("cuda.program" if gpu else "cpu.program"))
    if steady is not None and not gpu:
        steady = set(steady).difference(*(step.writes for step in steps))
        if constants.may_fold(draft, steps, steady, outer):
            return constants.Folding(scheduled, draft, steps, given, results, steady)
    return scheduled(draft, steps, given, results)
