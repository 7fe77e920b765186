"""A schedule as CUDA graphs, one for each stage.

A graph has fixed addresses. An input is read where it lies until its address changes, as that of a batch does; from
then on it is copied to a place of its own. Results are copied out, so that a later call leaves them alone.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.kernels.cuda import runtime
from autodiff.kernels.cuda.array import ALIGNMENT, CudaArray, Layout, dense_layout, layout_of
from autodiff.kernels.cuda.loops import add_move, add_rows, launch_loop
from autodiff.kernels.cuda.plans import Plan, rounded_up
from autodiff.kernels.draft import Block, Call, Launch, Loop, Schedule, Step
from autodiff.kernels.formula import COPY
from autodiff.kernels.strided import Buffer

_BYTE = np.dtype(np.uint8)


def _layout(block: Block) -> Layout:
    return layout_of(block.shape, block.strides, block.dtype, 0)


def _elements(slot: int, layout: Layout) -> Buffer:
    """The memory of an array's elements, as unsigned integers, without repeats or reversals."""
    unit = np.dtype(f"u{min(layout.itemsize, 4)}")
    shape = [size if step else 1 for size, step in zip(layout.shape, layout.strides, strict=True)]
    strides = [abs(step) // unit.itemsize for step in layout.strides]
    return Buffer(slot, layout.low, (*shape, layout.itemsize // unit.itemsize), (*strides, 1), unit)


def _copier(layouts: Sequence[Layout]) -> Callable[[list[int]], None]:
    """What copies arrays of these layouts in few launches, given the addresses of the sources and then the targets."""
    plan, rows = Plan(0), {}  # type: ignore[var-annotated]
    for at, layout in enumerate(layouts):
        if not layout.size:
            continue
        source, target = (_elements(slot, layout) for slot in (at, at + len(layouts)))
        if source.is_dense(source.order):
            rows.setdefault(source.dtype, []).append([x.view((x.size,)) for x in (source, target)])
        else:
            # The gaps may be large, and may belong to other tensors.
            add_move(plan, target, source)
    for alike in rows.values():
        add_rows(plan, COPY, alike, [], range(1, 2))
    launches = [(function, [(x.slot, x.offset) for x in operands]) for function, operands in plan.launches]

    def copy(addresses: list[int]) -> None:
        for function, words in launches:
            function(*[addresses[slot] + offset for slot, offset in words])

    return copy


def room_for(model: Any) -> CudaArray:
    """An uninitialised array laid out as a block or another array is, with its first element aligned."""
    layout = _layout(model)
    before = rounded_up(-layout.low)
    memory = runtime.allocate(dense_layout((before + layout.high,), _BYTE))
    return memory.at(before, layout.shape, layout.strides, layout.dtype)


def same_layout_copy(array: CudaArray) -> CudaArray:
    """A copy with the very same strides."""
    copy = room_for(array)
    _copier([array.layout])([array.address, copy.address])
    return copy


class _Graph:
    """Consecutive steps on the GPU, and the blocks in main memory that they read, which go there in one copy."""

    def __init__(self, steps: Sequence[Step], blocks: Sequence[Block], fixed: set[int]) -> None:
        # With how many launches the first so many steps end.
        self.plan, self.ends = Plan(0), [0]
        for step in steps:
            if isinstance(step, Launch):
                self.plan.call(step.kernel, *step.args)
            elif isinstance(step, Loop):
                launch_loop(self.plan, step.formula, step.dtype, step.inputs, step.outputs)
            self.ends.append(len(self.plan.launches))
        read = {block for step in steps for block in step.reads if block >= 0 and not blocks[block].on_gpu} - fixed
        offsets, size = {}, 0
        for block in sorted(read):
            layout = _layout(blocks[block])
            offsets[block] = size + -(layout.low // ALIGNMENT) * ALIGNMENT
            size = -(-(offsets[block] + layout.high) // ALIGNMENT) * ALIGNMENT
        self.parcel, self.twin = np.zeros(size, _BYTE), runtime.allocate(dense_layout((size,), _BYTE))
        self.addresses = {block: self.twin.address + offset for block, offset in offsets.items()}
        self.sent = {
            block: np.ndarray(blocks[block].shape, blocks[block].dtype, self.parcel, offset, blocks[block].strides)
            for block, offset in offsets.items()
        }

    def capture(self, addresses: dict[int, int]) -> None:
        starts = addresses | self.addresses | {-1: 0}
        self.launches = [(run, [starts[x.slot] + x.offset for x in used]) for run, used in self.plan.launches]
        self.replay = runtime.captured(self.launches)

    def _send(self, array_of: Callable[[int], Any]) -> None:
        for block, place in self.sent.items():
            place[...] = array_of(block)
        runtime.send(self.twin.address, self.parcel)

    def __call__(self, array_of: Callable[[int], Any]) -> None:
        self._send(array_of)
        self.replay()

    def run_first(self, count: int, array_of: Callable[[int], Any]) -> None:
        """Run only the first `count` steps."""
        self._send(array_of)
        for launch, addresses in self.launches[: self.ends[count]]:
            launch(*addresses)


def _python_step(call: Call, graph: _Graph, passed: int, outer: list[int]) -> Callable[[Callable], None]:
    """What runs a call that has been moved ahead of the first `passed` steps of `graph`."""
    make_call = call.runner()

    def run(array_of: Callable[[int], Any]) -> None:
        try:
            make_call(array_of)
        except Exception as error:
            # Uncompiled, the steps that the call has passed would have run.
            if passed:
                graph.run_first(passed, array_of)
            vars(error)["progress"] = call.function, [*map(array_of, outer)]
            raise

    return run


def in_arena(schedule: Schedule) -> dict[int, int]:
    """The blocks that lie in the arena, results too, each with the bytes that it takes there."""
    made = ((number, schedule.blocks[number]) for number in schedule.used - {*schedule.given})
    return {number: rounded_up(block.nbytes) for number, block in made if block.on_gpu and block.values is None}


class Program:
    """`run(arrays)` takes the blocks in `given`, which it may write, and returns fresh ones for `results`."""

    def __init__(self, schedule: Schedule, offsets: dict[int, int], arena_bytes: int) -> None:
        blocks, given, results, constants = schedule.blocks, schedule.given, schedule.results, schedule.constants
        self.description, used, written = schedule.describe(), schedule.used, schedule.written
        # Not the whole draft, whose other blocks may hold large constants.
        self._blocks = {block: blocks[block] for block in used | {*given}}
        self._tables, self._lock = schedule.tables, threading.Lock()
        self._places = {block: at for at, block in enumerate(given)}
        self._written = {at for at, block in enumerate(given) if block in written and blocks[block].on_gpu}
        self._counts = [at for at in self._written if blocks[given[at]].dtype in dtypes.INTEGER]

        changed = used - {*given} - constants
        self._restored = sorted(block for block in changed if blocks[block].on_gpu and blocks[block].values is not None)
        self._arrays: dict[int, Any] = {block: blocks[block].values for block in constants}
        self._arrays |= {block: room_for(blocks[block]) for block in self._restored}
        arena = runtime.allocate(dense_layout((arena_bytes,), _BYTE))
        self._arrays |= {
            b: arena.at(at, blocks[b].shape, blocks[b].strides, blocks[b].dtype) for b, at in offsets.items()
        }
        # What the GPU reads of constants in main memory is sent once.
        read = {block for step in schedule.steps if not isinstance(step, Call) for block in step.reads}
        self._twins = {b: runtime.upload(blocks[b].values) for b in constants & read if not blocks[b].on_gpu}

        self._segments: list[Callable] = []
        for calls, kernels in schedule.stages:
            graph = _Graph(kernels, blocks, constants)
            self._segments += [_python_step(call, graph, passed, [*given, *results]) for call, passed in calls]
            self._segments += [graph] if kernels else []
        self._given, self._results = list(given), list(results)
        self._in_place = [at for at, block in enumerate(given) if blocks[block].on_gpu and block in used]
        self._addresses: list[int] | None = None
        self._staged: dict[int, CudaArray] = {}
        self._result_layouts = [_layout(blocks[block]) for block in results if blocks[block].on_gpu]
        self._result_addresses = [self._arrays[block].address for block in results if blocks[block].on_gpu]
        self._copy_results = _copier(self._result_layouts)

    def _bind(self, arrays: Sequence[Any]) -> None:
        """Capture the graphs for inputs at these addresses, giving those that have moved a place of their own."""
        former = self._addresses or [arrays[at].address for at in self._in_place]
        pairs = zip(self._in_place, former, strict=True)
        moved = [at for at, address in pairs if arrays[at].address != address or address % ALIGNMENT]
        self._staged |= {at: room_for(arrays[at]) for at in moved}
        self._in_place, self._addresses = [at for at in self._in_place if at not in self._staged], None
        staged = {self._given[at]: array for at, array in self._staged.items()}
        self._copied_back = [at for at in self._staged if at in self._written]
        self._arrays |= {self._given[at]: self._staged[at] for at in self._copied_back}
        targets = [*staged.values(), *(self._arrays[block] for block in self._restored)]
        self._copy_in = _copier([array.layout for array in targets])
        self._copy_back = _copier([self._staged[at].layout for at in self._copied_back])
        self._copy_in_tail = [self._blocks[block].values.address for block in self._restored]
        self._copy_in_tail += [array.address for array in targets]
        placed = self._arrays | self._twins | staged | {self._given[at]: arrays[at] for at in self._in_place}
        addresses = {block: array.address for block, array in placed.items() if type(array) is CudaArray}
        for segment in self._segments:
            if isinstance(segment, _Graph):
                segment.capture(addresses)
        self._addresses = [arrays[at].address for at in self._in_place]

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        """Run every step."""
        on_host: dict[int, np.ndarray] = {}

        def array_of(number: int) -> Any:
            if number in self._arrays:
                return self._arrays[number]
            if number in self._places:
                return arrays[self._places[number]]
            if number not in on_host:
                block = self._blocks[number]
                on_host[number] = np.ndarray(block.shape, block.dtype, None, 0, block.strides)
                if block.values is not None:
                    on_host[number][...] = block.values
            return on_host[number]

        with self._lock:
            if [arrays[at].address for at in self._in_place] != self._addresses:
                self._bind(arrays)
            for at in self._counts:
                arrays[at].owner.bounds = None
            self._copy_in([arrays[at].address for at in self._staged] + self._copy_in_tail)
            for segment in self._segments:
                try:
                    segment(array_of)
                finally:
                    # At once, since the next call may read the tensors themselves.
                    if back := self._copied_back:
                        self._copy_back([self._staged[at].address for at in back] + [arrays[at].address for at in back])
            made = [*map(runtime.allocate, self._result_layouts)]
            self._copy_results(self._result_addresses + [array.address for array in made])
        fresh = iter(made)
        return [next(fresh) if self._blocks[block].on_gpu else array_of(block) for block in self._results]
