"""Plans: what an op launches for given shapes, strides and dtypes, worked out once and then replayed.

A planner is a Python function of `Buffer`s, which describe arrays without holding any. It asks the plan for outputs
and scratch space, and adds launches. `planner` turns it into a function of arrays.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from operator import call, itemgetter
from typing import Any

import numpy as np
from numpy import ndarray

from autodiff.kernels import buffers, cores, tuning
from autodiff.kernels.cpu.jit import launcher
from autodiff.kernels.cpu.runtime.driver import HEADER, shared_driver
from autodiff.kernels.cpu.runtime.layouts import layout_reader
from autodiff.kernels.draft import Draft
from autodiff.kernels.planned import Planned, drafting
from autodiff.kernels.registry import launch_listeners
from autodiff.kernels.strided import ABSOLUTE, Buffer, describe


def _encode(value: Any, words: list[int]) -> Any:
    """Append an argument to `words`, and return its kind, which says how to read it back."""
    if isinstance(value, Buffer):
        words += value.slot, value.offset
        return value.dtype.str
    if isinstance(value, tuple):
        return type(value), *[_encode(item, words) for item in value]
    if isinstance(value, float):
        words += struct.unpack("q", struct.pack("d", value))
        return "float"
    if value is None or callable(value):
        return value
    words.append(value.__index__())
    return "int"


class _ThisThread(threading.local):
    arena = np.empty(0, np.uint8)


_this_thread = _ThisThread()


class Plan:
    """The launches of one op, and the outputs and scratch space that they need."""

    # The draft that takes elementwise loops, to fuse them, if they are not to be launched.
    draft: Draft | None = None

    def __init__(self, inputs: int) -> None:
        self.threads = cores.get_num_threads()
        # The operands of a run are the scratch arena, the inputs, and then the outputs.
        self.first_output = 1 + inputs
        self.outputs: list[Callable[[], np.ndarray]] = []
        self.scratch_bytes = 0
        self.tables: list[np.ndarray] = []
        self.words: list[int] = []
        self.most_parts = 1
        self.kernels: list = []

    def output(self, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> Buffer:
        """An array that each run allocates afresh, uninitialised, for the planner to return."""
        shape, strides = tuple(shape), buffers.dense_strides(shape, order)
        in_bytes = tuple(stride * dtype.itemsize for stride in strides)
        self.outputs.append(buffers.allocator(shape, dtype, in_bytes))
        return Buffer(self.first_output + len(self.outputs) - 1, 0, shape, strides, dtype)

    def scratch(self, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> Buffer:
        """Aligned, uninitialised space that lasts for one run."""
        result = Buffer(0, self.scratch_bytes, tuple(shape), buffers.dense_strides(shape, order), dtype)
        self.scratch_bytes += -(-result.nbytes // buffers.ALIGNMENT) * buffers.ALIGNMENT
        return result

    def table(self, values: Any, dtype: Any = np.int64) -> Buffer:
        """Constants, such as offsets, that the plan keeps."""
        array = np.array(values, dtype, order="C")
        self.tables.append(array)
        return Buffer(ABSOLUTE, array.ctypes.data, array.shape, buffers.dense_strides(array.shape), array.dtype)

    def parts(self, work: int, per_part: int = tuning.ELEMENTS_PER_PART, most: int | None = None) -> int:
        """How many threads `work` pays for, given that it divides into at most `most` pieces."""
        # The second thread costs the most, since it brings the barrier. Each further one needs half as much work.
        return max(1, min(self.threads, 2 * work // per_part - 2, self.threads if most is None else most))

    def launch(self, kernel: Any, parts: int, *args: Any) -> None:
        """Run `kernel(part, parts, *args)` for each part, in parallel, after every earlier launch has ended.

        Buffers arrive as pointers, ints and bools as int64, floats as float64, and tuples, named or not, as such.
        None stays None, and Numba drops the branches that test for it. A lanewise function is compiled in. Of the
        other arguments, only the types affect compilation.
        """
        words: list[int] = []
        kinds = tuple([_encode(arg, words) for arg in args])
        self.words += launcher(kernel, kinds), parts, HEADER + len(words), *words
        self.most_parts = max(self.most_parts, parts)
        self.kernels.append(kernel)

    def finish(self, result: Any) -> Callable[[tuple], Any]:
        """The function that runs the plan on a tuple of input arrays."""
        outputs, scratch_bytes, helpers = self.outputs, self.scratch_bytes, min(self.most_parts, self.threads) - 1
        driver, program = shared_driver(), ctypes.c_void_p(self.table([*self.words, 0]).offset)
        drive, board = driver.parallel if helpers else driver.serial, driver.board
        pick = _picker(result)

        def run(inputs: tuple, keep: Any = self.tables, kernels: list = self.kernels) -> Any:
            if launch_listeners:
                launch_listeners[-1](kernels)
            if helpers and helpers > len(driver.workers):
                driver.start_workers(helpers + 1)
            arena = _this_thread.arena
            if arena.size < scratch_bytes:
                arena = _new_arena(scratch_bytes)
            operands = (arena, *inputs, *map(call, outputs), None)
            drive(board, program, operands)
            return pick(operands)

        return run


class _Drafted(Plan):
    """A plan whose memory and launches join a draft."""

    draft: Draft

    def __init__(self, draft: Draft) -> None:
        super().__init__(0)
        self.draft, self.tables = draft, draft.tables

    def output(self, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> Buffer:
        return self.draft.output(shape, dtype, order)

    scratch = output

    def launch(self, kernel: Any, parts: int, *args: Any) -> None:
        self.draft.launch(kernel, parts, args)


def _picker(result: Any) -> Callable[[tuple], Any]:
    """What takes a planner's result from the operands of a run, of which the last is None."""
    if not isinstance(result, tuple):
        return itemgetter(result.slot)
    slots = [-1 if item is None else item.slot for item in result]
    return itemgetter(*slots) if len(slots) > 1 else lambda operands: tuple(map(operands.__getitem__, slots))


def _new_arena(nbytes: int) -> np.ndarray:
    """Scratch space. A thread keeps a small one, which stays in its cache; a large one goes back to the pool."""
    arena = buffers.pool.take(max(nbytes, tuning.POOLED_BYTES))
    if nbytes <= tuning.KEPT_SCRATCH_BYTES:
        _this_thread.arena = arena
    return arena


def _as_arrays(values: tuple) -> tuple:
    return tuple([x if x is None or type(x) is ndarray else np.asarray(x) for x in values])


def _taking_scalars(run: Callable[[tuple], Any]) -> Callable[[tuple], Any]:
    return lambda values: run(_as_arrays(values))


def planner(function: Callable) -> Callable:
    """Turn `function(plan, *buffers, **options)` into a function of `(*arrays, **options)`.

    An array may be None, and options are hashable. The planner returns an output, a tuple of outputs and Nones, or
    None to decline the work.
    """
    plans: dict[tuple, Callable] = {}
    cores.on_change.append(plans.clear)

    def make(inputs: tuple, options: dict) -> Callable:
        plan = Plan(len(inputs))
        result = function(plan, *(x if x is None else describe(slot, x) for slot, x in enumerate(inputs, 1)), **options)
        # The registry makes the key of a plan and looks it up by itself, to save a call.
        vars(planned)["read_layouts"] = layout_reader()
        if len(plans) >= tuning.PLANS_PER_KERNEL:
            plans.clear()
        return (lambda inputs: None) if result is None else plan.finish(result)

    @functools.wraps(function)
    def planned(*arrays: Any, **options: Any) -> Any:
        key = layout_reader()(arrays), *options.items()
        if (run := plans.get(key)) is None:
            kinds = set(map(type, arrays))
            if Planned in kinds:
                return drafting.draft.add_plan(_Drafted, function, planned, arrays, options)
            if kinds <= {ndarray, type(None)}:
                run = plans[key] = make(arrays, options)
            elif all(issubclass(kind, np.generic) for kind in kinds - {ndarray, type(None)}):
                run = plans[key] = _taking_scalars(make(_as_arrays(arrays), options))
            else:
                return planned(*_as_arrays(arrays), **options)
        return run(arrays)

    vars(planned)["plans"] = plans
    return planned
