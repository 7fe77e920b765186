"""Plans for the GPU. As on the CPU, a planner describes an op's launches once for each layout of its operands.

A launch is a function of addresses. The same planner serves `compile`, whose draft then keeps the launches.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from autodiff.kernels import buffers
from autodiff.kernels.arrays import is_one_number, mixed_devices
from autodiff.kernels.cuda import runtime, source, tuning
from autodiff.kernels.cuda.array import CudaArray, Layout, dense_layout
from autodiff.kernels.cuda.runtime import alloc, allocate
from autodiff.kernels.draft import Draft
from autodiff.kernels.planned import Planned, drafting
from autodiff.kernels.strided import ABSOLUTE, Buffer, describe

# Blocks of memory start at multiples of this.
BLOCK_ALIGNMENT = 256


def rounded_up(nbytes: int) -> int:
    """The room that a block takes."""
    return -(-nbytes // BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT


class Plan:
    """The launches of one op, and the outputs and scratch space that they need."""

    # The draft that takes elementwise loops, to fuse them, if they are not to be launched.
    draft: Draft | None = None

    def __init__(self, inputs: int) -> None:
        # The operands of a run are the scratch space, the inputs, and then the outputs.
        self.first_output = 1 + inputs
        self.outputs: list[Layout] = []
        self.scratch_bytes = 0
        self.tables: list[Any] = []
        self.launches: list[tuple[Callable, Sequence[Buffer]]] = []
        self.overwritten: set[int] = set()

    def output(self, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> Buffer:
        """An array that each run allocates afresh, uninitialised, for the planner to return."""
        self.outputs.append(dense_layout(shape, dtype, order))
        return describe(self.first_output + len(self.outputs) - 1, self.outputs[-1])

    def scratch(self, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> Buffer:
        """Aligned, uninitialised space that lasts for one run."""
        result = Buffer(0, self.scratch_bytes, tuple(shape), buffers.dense_strides(shape, order), dtype)
        self.scratch_bytes += rounded_up(result.size * dtype.itemsize)
        return result

    def table(self, values: Any, dtype: Any = np.int64) -> Buffer:
        """Constants that the plan keeps on the GPU."""
        self.tables.append(array := runtime.constant(np.array(values, dtype, order="C")))
        return describe(ABSOLUTE, array, array.address)

    def overwrites(self, *operands: Buffer) -> None:
        """Declare the inputs that the launches write."""
        self.overwritten |= {operand.slot for operand in operands}

    def call(self, function: Callable, *operands: Buffer) -> None:
        """Run `function(*addresses)`, which launches work."""
        self.launches.append((function, operands))

    def launch(
        self, name: str, body: str, blocks: int | tuple[int, int], threads: int = tuning.THREADS, /, **values: Any
    ) -> None:
        """Run the statements `body` on a grid of blocks. `source.whole_kernel` says how they see `values`."""
        grid = blocks if isinstance(blocks, tuple) else (blocks, 1)
        if min(grid):
            text, operands, rest = source.whole_kernel(name, body, threads, values)
            self.call(runtime.kernel(name, text, grid, threads, len(operands), rest), *operands)

    def finish(self, result: Any) -> Callable[[Sequence], Any]:
        """The function that runs the plan on input arrays, whose buffers count from aligned addresses."""
        layouts, scratch_bytes, tables = self.outputs, self.scratch_bytes, self.tables
        launches = [(function, [(x.slot, x.offset) for x in operands]) for function, operands in self.launches]
        overwritten = [slot - 1 for slot in self.overwritten]
        single = isinstance(result, Buffer)
        places = [item and item.slot - self.first_output for item in ([result] if single else result)]

        def run(inputs: Sequence, keep: Any = tables) -> Any:
            outputs = [*map(allocate, layouts)]
            scratch = scratch_bytes and alloc(scratch_bytes)
            starts = [0 if x is None else x.address - x.layout.skew for x in (None, *inputs, *outputs, None)]
            starts[0] = scratch and scratch.ptr
            for at in overwritten:
                inputs[at].owner.bounds = None
            for function, words in launches:
                function(*[starts[slot] + offset for slot, offset in words])
            return outputs[places[0]] if single else tuple([None if at is None else outputs[at] for at in places])

        return run


def blocks_for(count: int, threads: int = tuning.THREADS) -> int:
    """How many blocks give `count` threads."""
    return -(-count // threads)


class _Drafted(Plan):
    """A plan whose memory and launches join a draft."""

    draft: Draft

    def __init__(self, draft: Draft) -> None:
        super().__init__(0)
        self.draft, self.tables = draft, draft.tables

    def output(self, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> Buffer:
        return self.draft.output(shape, dtype, order, gpu=True)

    scratch = output

    def call(self, function: Callable, *operands: Buffer) -> None:
        self.draft.launch(function, 1, operands, self.overwritten)


def planner(function: Callable, from_host: Collection[int] = ()) -> Callable:
    """Turn `function(plan, *buffers, **options)` into a function of `(*arrays, **options)`.

    An array may be None, and options are hashable. The planner returns an output, a tuple of outputs and Nones, or
    None to decline the work. NumPy values are copied to the GPU if they are single numbers, or at a position in
    `from_host`; any other is an error.
    """
    plans: dict[tuple, Callable] = {}

    def make(inputs: tuple, options: dict) -> Callable:
        plan = Plan(len(inputs))
        given = (x if x is None else describe(slot, x, x.layout.skew) for slot, x in enumerate(inputs, 1))
        result = function(plan, *given, **options)
        if len(plans) >= tuning.PLANS_PER_KERNEL:
            plans.clear()
        return (lambda inputs: None) if result is None else plan.finish(result)

    def moved(position: int, x: Any) -> Any:
        if x is None or type(x) is CudaArray:
            return x
        if position not in from_host and not is_one_number(x):
            raise mixed_devices(function.__name__.strip("_"), x)
        return runtime.constant(x)

    @functools.wraps(function)
    def planned(*arrays: Any, **options: Any) -> Any:
        try:
            key = *[None if x is None else x.layout for x in arrays], *options.items()
        except AttributeError:
            key = None
        if key is not None:
            if (run := plans.get(key)) is None:
                run = plans[key] = make(arrays, options)
            return run(arrays)
        if Planned in map(type, arrays):
            return drafting.draft.add_plan(_Drafted, function, planned, arrays, options)
        return planned(*map(moved, range(len(arrays)), arrays), **options)

    return planned


def taking_from_host(*positions: int) -> Callable[[Callable], Callable]:
    """`planner`, for one whose operands at these positions may be in main memory, as indices may."""
    return functools.partial(planner, from_host=positions)
