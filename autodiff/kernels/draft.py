"""A draft: the steps of many ops, on numbered blocks of memory that have no addresses yet."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from autodiff.kernels import buffers, tuning
from autodiff.kernels.arrays import DeviceArray, is_on_gpu
from autodiff.kernels.formula import Formula
from autodiff.kernels.planned import NeedsValues, Planned, drafting
from autodiff.kernels.quiet import quiet, quietly
from autodiff.kernels.registry import load
from autodiff.kernels.strided import Buffer, array_at, describe

_slot_of = attrgetter("slot")
# Arguments that hold no buffer, and are the commonest.
_NUMBERS = {int, bool, float}


@dataclass
class Block:
    """Memory laid out as one array: made by a step, given by the caller, or holding constant `values` at first."""

    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]
    values: Any = None
    on_gpu: bool = False
    device = property(lambda self: "cuda" if self.on_gpu else "cpu")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(eq=False)
class Step:
    """Work for the ops in `names`. In its buffers, `slot` is the number of a block."""

    names: list[str]
    inputs: list[Buffer]
    outputs: list[Buffer]
    # Whether it must run even if nothing uses its outputs.
    acts: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        self.reads, self.writes = {*map(_slot_of, self.inputs)}, {*map(_slot_of, self.outputs)}

    def also_writes(self, block: int) -> None:
        """Count its inputs in a block among its outputs."""
        self.outputs = self.outputs + [buffer for buffer in self.inputs if buffer.slot == block]
        self.__post_init__()


class Packing(NamedTuple):
    """A planner's offer to replace the launches that fill `target`, given a packed copy of a weight.

    `add(plan, copy, *operands)` makes the same sums in the same order. The copy is `in_panels`, in the precision of
    the target.
    """

    weight: Buffer
    target: Buffer
    add: Callable
    operands: tuple


def gains_from_panels(rows: int, taps: int) -> bool:
    """Whether a packed copy of a weight serves. Fewer rows are dot products, which sum in another order."""
    return rows * taps > tuning.DOT_ROWS and rows <= tuning.KEPT_ROWS


@dataclass(eq=False)
class Launch(Step):
    """A kernel, which may read any of its buffers, and write those that its planner made."""

    kernel: Any
    parts: int
    args: tuple
    packing: Packing | None = None


@dataclass(eq=False)
class Loop(Step):
    """`outputs = formula(*inputs)` in `dtype`. All the buffers have one shape, with its axes in physical order."""

    formula: Formula
    dtype: np.dtype
    # Why the loop after it, if that uses its result, is no part of it.
    apart: str = field(default="", init=False)


@dataclass(eq=False)
class Call(Step):
    """`outputs = function(*arrays)` in Python, where `present` says which arrays are not None."""

    function: Callable
    present: list[bool]
    # Whether it may read tensors besides its inputs, as users' code can, and so must wait for every earlier step.
    waits: bool = False
    # Whether it is the library's own, and does nothing but compute or check.
    is_pure: bool = False

    def runner(self, loose: Collection[int] = ()) -> Callable[..., None]:
        """What makes the call, given a function from a buffer's `slot` to its block's array.

        The `loose` slots have no memory yet. Their results are given to a second function, after the slot.
        """
        inputs, outputs = ([(x.slot, x, x.byte_strides) for x in side] for side in (self.inputs, self.outputs))
        absent, name = [i for i, present in enumerate(self.present) if not present], self.names[0]

        def run(array_of: Callable, keep: Any = None) -> None:
            arrays: list = []
            for slot, buffer, strides in inputs:
                arrays.append(array_at(array_of(slot), buffer, strides))
            for i in absent:
                arrays.insert(i, None)
            result = quietly(self.function, *arrays)
            for (slot, buffer, strides), value in zip(outputs, results_of(result)):  # noqa: B905 (a keyword slows zip)
                if value.shape != buffer.shape:
                    raise RuntimeError(f"compile: the shape of {name}'s result depends on values, and has changed")
                if slot in loose:
                    keep(slot, value if _is_fresh(value, buffer, strides, arrays) else _copy_as(buffer, value))
                else:
                    array_at(array_of(slot), buffer, strides)[...] = value

        return run


def _is_fresh(value: Any, buffer: Buffer, strides: tuple[int, ...], inputs: Sequence[Any]) -> bool:
    """Whether a call's result lies as its buffer does, in memory of its own."""
    is_alike = type(value) is np.ndarray and (value.strides, value.dtype) == (strides, buffer.dtype)
    return is_alike and value.flags.writeable and not any(np.may_share_memory(value, x) for x in inputs)


def _copy_as(buffer: Buffer, value: Any) -> np.ndarray:
    copy = buffers.allocator(buffer.shape, buffer.dtype, buffer.byte_strides)()
    copy[...] = value
    return copy


AnyStep = TypeVar("AnyStep", bound=Step)


class Stage(NamedTuple):
    """Calls, and then kernels with no Python between them. Each call has the count of kernels that it has passed."""

    calls: list[tuple[Call, int]]
    kernels: list[Step]


class Schedule:
    """What a device's `Program` runs: stages that may read and write the blocks in `given`, and fill `results`."""

    def __init__(self, draft: "Draft", stages: list[Stage], given: Sequence[int], results: Sequence[int]) -> None:
        self.blocks, self.tables = draft.blocks, draft.tables
        self.stages, self.given, self.results = stages, list(given), list(results)
        self.steps = [step for calls, kernels in stages for step in (*(call for call, _ in calls), *kernels)]
        self.written = {block for step in self.steps for block in step.writes}
        self.used = {block for step in self.steps for block in step.reads if block >= 0} | self.written | {*results}
        unchanged = self.used - self.written - {*given, *results}
        self.constants = {block for block in unchanged if self.blocks[block].values is not None}

    def describe(self) -> list[str]:
        """A line for each step: how it runs, and for which ops. On the GPU, one more where each CUDA graph starts."""
        lines, first, gpu = [], dict(self.stages[0].calls), any(self.blocks[block].on_gpu for block in self.used)
        starts = {kernels[0]: n for n, kernels in enumerate(filter(None, (s.kernels for s in self.stages)), 1) if gpu}
        for step in self.steps:
            names = " + ".join(name for name, _ in itertools.groupby(step.names))
            lines += [f"graph {starts[step]}"] if step in starts else []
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


def map_buffers(change: Callable[[Buffer], Any], value: Any) -> Any:
    """A launch's arguments, with `change` applied to each buffer that is in a block."""
    if type(value) is Buffer:
        return change(value) if value.slot >= 0 else value
    if not isinstance(value, tuple):
        return value
    return tuple.__new__(type(value), [x if type(x) in _NUMBERS else map_buffers(change, x) for x in value])


def moved(step: AnyStep, change: Callable[[Buffer], Buffer]) -> AnyStep:
    """A step on other buffers."""
    new = object.__new__(type(step))
    vars(new).update(vars(step))
    new.inputs, new.outputs = [x if x.slot < 0 else change(x) for x in step.inputs], [*map(change, step.outputs)]
    new.__post_init__()
    if isinstance(new, Launch):
        new.args, new.packing = map_buffers(change, (new.args, new.packing))
    return new


def results_of(value: Any) -> list[Any]:
    """The arrays in what a function returned: one, or a sequence with Nones."""
    if isinstance(value, (tuple, list)):
        return [item for item in value if item is not None]
    return [] if value is None else [value]


def room_for(model: Any) -> Any:
    """An uninitialised array with the very strides of a block or of another array, and on its device."""
    if is_on_gpu(model):
        return load(f"{model.device}.program").room_for(model)
    low, high = buffers.extent(model.shape, model.strides, model.dtype.itemsize)
    return np.ndarray(model.shape, model.dtype, np.empty(high - low, np.uint8), -low, model.strides)


def map_results(change: Callable, value: Any) -> Any:
    """What a function returned, with `change` applied to each array."""
    if isinstance(value, tuple | list):
        return tuple([None if item is None else change(item) for item in value])
    return None if value is None else change(value)


class Draft:
    """What planners would launch, kept as steps, to be fused and given memory later."""

    def __init__(self) -> None:
        # The constants that buffers point to by address.
        self.tables: list[Any] = []
        self.blocks: list[Block] = []
        # The blocks that any op has written.
        self.written: set[int] = set()
        # The steps of the op that was added last.
        self.steps: list[Step] = []
        # The op that is being added, and the first block that its running planner has made.
        self.name, self._first_block = "", 0
        # What planners have raised in the op that is being added. The op's own code may have caught it.
        self._planner_errors: list[Exception] = []
        # For each planner, layouts and options: the blocks, steps and result, on operands numbered from 0.
        self._plans: dict[tuple, tuple] = {}
        # Whether only the steps of ops are wanted, so that the CPU's kernels need not run.
        self.is_dry = False

    def output(self, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None, gpu: bool = False) -> Buffer:
        """A new block, for a step to fill."""
        self.blocks.append(Block(tuple(shape), dtype, buffers.dense_strides(shape, order, dtype.itemsize), None, gpu))
        return self.whole(len(self.blocks) - 1)

    def whole(self, number: int) -> Buffer:
        """All of a block."""
        return describe(number, self.blocks[number])

    def launch(self, kernel: Any, parts: int, args: tuple, overwritten: Collection[int] = ()) -> None:
        """Note a launch, which may write its planner's own blocks and those in `overwritten`."""
        used: list[Buffer] = []
        map_buffers(used.append, args)
        written = [buffer for buffer in used if buffer.slot >= self._first_block or buffer.slot in overwritten]
        self.steps.append(Launch([self.name], used, written, kernel, parts, args))

    def with_packing(self, packing: Packing, copy: Buffer, name: str) -> list[Step]:
        """The steps that a packing has offered, for the op of this name."""
        self.name, self.steps, self._first_block = name, [], len(self.blocks)
        packing.add(load("cpu.runtime.plans").DraftedPlan(self), copy, *packing.operands)
        for step in self.steps:
            step.also_writes(packing.target.slot)
        return self.steps

    def only_for(self, steps: Sequence[Step]) -> "Draft":
        """A copy without the constants that these steps do not read."""
        draft, used = Draft(), {block for step in steps for block in step.reads}
        draft.tables = self.tables.copy()
        draft.blocks = [
            block if block.values is None or number in used else replace(block, values=None)
            for number, block in enumerate(self.blocks)
        ]
        return draft

    def defer(self, formula: Formula, dtype: np.dtype, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        """Note a loop."""
        self.steps.append(Loop([self.name], inputs, outputs, formula, dtype))

    def adopt(self, array: Any, values: Any = None) -> Planned:
        """A new block, laid out as `array` is."""
        self.blocks.append(Block(array.shape, array.dtype, array.strides, values, isinstance(array, DeviceArray)))
        return Planned(array, len(self.blocks) - 1)

    def constant(self, values: Any) -> Planned:
        """A block that holds these values whenever the draft runs."""
        if isinstance(values, DeviceArray):
            return self.adopt(values, values.same_layout_copy())
        values = np.asarray(values)
        if 0 in values.strides or values.flags.c_contiguous:
            # A copy of the distinct elements, repeated as they were.
            distinct = np.array(
                values[(..., *(slice(None) if step else slice(1) for step in values.strides))], order="C"
            )
            if distinct.shape != values.shape:
                return self.adopt(distinct, distinct).viewed(np.broadcast_to(distinct, values.shape))
        copy = np.array(values)
        return self.adopt(values if copy.strides == values.strides else copy, copy)

    def buffer(self, planned: Planned) -> Buffer:
        """Where a planned array lies."""
        return planned.buffer

    def stand_in(self, buffer: Buffer) -> Planned:
        """A planned array that lies where `buffer` does. Its values mean nothing."""
        array = room_for(Block(buffer.shape, buffer.dtype, buffer.byte_strides, None, self.blocks[buffer.slot].on_gpu))
        if is_on_gpu(array):
            array.fill(0)
        return Planned(array, buffer.slot, buffer.offset)

    def add_plan(self, kind: type, planner: Callable, run: Callable, arrays: Sequence[Any], options: dict) -> Any:
        """Note what `planner` launches for these arrays, in a plan `kind(self)`, and `run` it on their real values."""
        planned = [x if x is None or type(x) is Planned else self.constant(x) for x in arrays]
        given: list[Any] = [None if x is None else x.buffer for x in planned]
        on_gpu = any(x is not None and self.blocks[x.slot].on_gpu for x in given)
        try:
            result = (self._plan if on_gpu else self._plan_once)(kind, planner, given, options)
        except Exception as error:
            self._planner_errors.append(error)
            raise
        if result is None:
            raise NeedsValues(planner.__name__)
        if self.is_dry and not on_gpu:
            return map_results(self.stand_in, result)
        slots = iter([buffer.slot for buffer in results_of(result)])
        real = run(*[None if x is None else x.array for x in planned], **options)
        return map_results(lambda array: Planned(array, next(slots)), real)

    def _plan(self, kind: type, planner: Callable, given: list, options: dict) -> Any:
        self._first_block = len(self.blocks)
        return planner(kind(self), *given, **options)

    def _plan_once(self, kind: type, planner: Callable, given: list, options: dict) -> Any:
        """`_plan` on the CPU, where operands of the same layouts get a copy of the same steps."""
        key = planner, *[x and (x.shape, x.strides, x.dtype) for x in given], *options.items()
        if (known := self._plans.get(key)) is None:
            model = Draft()
            model.tables, model.blocks = self.tables, [*given]
            operands = [x and Buffer(slot, 0, x.shape, x.strides, x.dtype) for slot, x in enumerate(given)]
            result = model._plan(kind, planner, operands, options)
            # A planner without outputs writes its first operand. Those of the GPU say what they write.
            for step in model.steps if result == () else ():
                if isinstance(step, Launch):
                    step.also_writes(0)
            known = self._plans[key] = model.blocks[len(given) :], model.steps, result
        (blocks, steps, result), count, shift = known, len(given), len(self.blocks) - len(given)

        def located(x: Buffer) -> Buffer:
            return x.placed(given[x.slot].slot, given[x.slot].offset) if x.slot < count else x.placed(x.slot + shift)

        self.blocks += blocks
        for step in steps:
            self.steps.append(step := moved(step, located))
            step.names = [self.name]
        return map_buffers(located, result)

    def add(self, name: str, function: Callable, arrays: Sequence[Any], native: bool = True, acts: bool = False) -> Any:
        """Run `function` on planned arrays (or None), and make `steps` its launches, or else a call of it."""
        self.name, self.steps = name, []
        if native:
            drafting.draft = self
            # NumPy code fails on planned arrays in many ways, all of which mean that it needs the values.
            try:
                with contextlib.suppress(Exception):
                    result = quiet().run(function, *arrays)
                    if all(type(item) is Planned for item in results_of(result)) and not self._planner_errors:
                        return result
            finally:
                drafting.draft = None
            self.steps = []
        try:
            # Bad input raises here, as it does uncompiled. A planner that has failed on good input is broken.
            result = self.add_call(name, function, arrays, acts, is_pure=native and not acts)
            if self._planner_errors:
                raise self._planner_errors[0]
            return result
        finally:
            self._planner_errors.clear()

    def add_call(
        self, name: str, function: Callable, arrays: Sequence[Any], acts: bool = False, is_pure: bool = True
    ) -> Any:
        """Run `function` on the values of planned arrays, and note a call of it."""
        real = quietly(function, *(None if x is None else x.array for x in arrays))
        result = map_results(
            lambda array: self.adopt(array.copy() if isinstance(array, DeviceArray) else np.array(array)), real
        )
        inputs = [self.buffer(x) for x in arrays if x is not None]
        # A function without results writes its arrays.
        outputs = [self.buffer(x) for x in results_of(result)] if real is not None else list(inputs)
        present = [x is not None for x in arrays]
        acts = acts or not results_of(real)
        self.steps.append(Call([name], inputs, outputs, function, present, is_pure=is_pure, acts=acts))
        return result
