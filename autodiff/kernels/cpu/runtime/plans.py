"""Plans: what an op launches for given shapes, strides and dtypes, worked out once and then replayed.

A planner is a Python function of `Buffer`s, which describe arrays without holding any. It asks the plan for outputs
and scratch space, and adds launches. `planner` turns it into a function of arrays.
"""

import ctypes
import functools
import struct
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from autodiff.kernels import buffers, cores, tuning
from autodiff.kernels.cpu.jit import launcher
from autodiff.kernels.cpu.runtime.calls import SHEET_HEADER
from autodiff.kernels.cpu.runtime.driver import HEADER, shared_driver
from autodiff.kernels.draft import Draft, Launch, Packing
from autodiff.kernels.sizes import Size, greatest, least
from autodiff.kernels.strided import ABSOLUTE, Buffer

_pointer_kind = functools.cache(attrgetter("name"))


def _encode(values: tuple, words: list) -> list:
    """Append arguments to `words`, and return their kinds, which say how to read them back."""
    kinds: list = []
    for value in values:
        if type(value) is int or (type(value) is Size and not isinstance(value.value, float)):
            words.append(value)
            kinds.append("int")
        elif type(value) is Buffer:
            words += value.slot, value.offset
            kinds.append(_pointer_kind(value.dtype))
        elif isinstance(value, tuple):
            kinds.append((type(value), *_encode(value, words)))
        elif isinstance(value, float | Size):
            words += struct.unpack("q", struct.pack("d", value))
            kinds.append("float")
        elif value is None or callable(value):
            kinds.append(value)
        else:
            words.append(value.__index__())
            kinds.append("int")
    return kinds


def _launch_words(kernel: Any, parts: int, args: tuple) -> list[int]:
    words: list[int] = []
    kinds = tuple(_encode(args, words))
    return [launcher(kernel, kinds), parts, HEADER + len(words), *words]


class Plan:
    """The launches of one op, and the outputs and scratch space that they need."""

    # The draft that takes elementwise loops, to fuse them, if they are not to be launched.
    draft: Draft | None = None

    def __init__(self, inputs: int) -> None:
        self.threads = cores.get_num_threads()
        # The operands of a run are the scratch arena, the inputs, and then the outputs.
        self.first_output = 1 + inputs
        self.outputs: list[Buffer] = []
        self.scratch_bytes = 0
        self.tables: list[np.ndarray] = []
        # The tables that lie in the sheet itself.
        self.table_words: list[int] = []
        # The launches that are yet to fill tables.
        self.filling: list[int] = []
        self.words: list[int] = []
        self.most_parts = 1
        self.kernels: list = []

    @property
    def drafted_steps(self) -> int:
        """How many steps the draft has for the current op, if there is a draft."""
        return 0 if self.draft is None else len(self.draft.steps)

    def offer(self, since: int, packing: Packing) -> None:
        """Offer a packing in place of the drafted steps from `since` on, unless one is a loop, which may fuse."""
        steps = self.draft.steps[since:] if self.draft else []
        launches = [step for step in steps if isinstance(step, Launch)]
        if launches == steps and packing.weight.nbytes >= tuning.COPY_LEAST_BYTES:
            for launch in launches:
                launch.packing = packing

    def output(self, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> Buffer:
        """An array that each run allocates afresh, uninitialised, for the planner to return."""
        slot = self.first_output + len(self.outputs)
        self.outputs.append(Buffer(slot, 0, tuple(shape), buffers.dense_strides(shape, order), dtype))
        return self.outputs[-1]

    def scratch(self, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> Buffer:
        """Aligned, uninitialised space that lasts for one run."""
        result = Buffer(0, self.scratch_bytes, tuple(shape), buffers.dense_strides(shape, order), dtype)
        self.scratch_bytes += (result.nbytes + (buffers.ALIGNMENT - 1)) // buffers.ALIGNMENT * buffers.ALIGNMENT
        return result

    def table(self, values: Any, dtype: Any = np.int64) -> Buffer:
        """Constants, such as offsets, that the plan keeps."""
        array = np.array(values, dtype, order="C")
        self.tables.append(array)
        return Buffer(ABSOLUTE, array.ctypes.data, array.shape, buffers.dense_strides(array.shape), array.dtype)

    def blank_table(self, size: int) -> Buffer:
        """A table of so many words, for `fill_tables` to write."""
        return self.table(np.zeros(size, np.int64))

    def fill_tables(self, kernel: Any, *args: Any) -> None:
        """Run `kernel(0, 1, *args)` once for this plan, and not in each run. Its only buffers are tables.

        A template can then serve a planner whose tables grow with its sizes.
        """
        words, driver = np.array([*_launch_words(kernel, 1, args), 0]), shared_driver()
        # Even a launch without operands looks at the first.
        driver.serial(driver.board, words.ctypes.data, (words,))

    def parts(self, work: int, per_part: int = tuning.ELEMENTS_PER_PART, most: int | None = None) -> int:
        """How many threads `work` pays for, given that it divides into at most `most` pieces."""
        # The second thread costs the most, since it brings the barrier. Each further one needs half as much work.
        return greatest(1, least(2 * work // per_part - 2, self.threads if most is None else least(most, self.threads)))

    def launch(self, kernel: Any, parts: int, *args: Any) -> None:
        """Run `kernel(part, parts, *args)` for each part, in parallel, after every earlier launch has ended.

        Buffers arrive as pointers, ints and bools as int64, floats as float64, and tuples, named or not, as such.
        None stays None, and Numba drops the branches that test for it. A lanewise function is compiled in. Of the
        other arguments, only the types affect compilation.
        """
        self.words += _launch_words(kernel, parts, args)
        self.most_parts = greatest(self.most_parts, parts)
        self.kernels.append(kernel)

    def sheet(self, result: Any) -> tuple[list[int], tuple]:
        """The words from which `calls.py` makes a call that gives `result`, and the objects that they point to."""
        if result is None and (self.outputs or self.words):
            return Plan(self.first_output - 1).sheet(None)
        outputs: list[int] = []
        for x in self.outputs:
            nbytes = x.nbytes
            outputs += id(x.dtype), nbytes * (nbytes >= tuning.POOLED_BYTES), x.ndim, *x.shape, *x.byte_strides
        # The last operand is None.
        results = result if isinstance(result, tuple) else [result]
        slots = [self.first_output + len(self.outputs) if x is None else x.slot for x in results]
        driver = shared_driver()
        objects = driver.start_workers, buffers.pool.take, buffers.pool.fitting, buffers.pool.clock, self.kernels
        header: list = [ctypes.cast(driver.serial, ctypes.c_void_p).value, driver.board.value, *map(id, objects)]
        header += least(self.most_parts, self.threads), self.scratch_bytes
        header += len(self.outputs), len(slots) if isinstance(result, tuple) else -1
        prelude = *self.table_words, *self.filling, 0
        header += SHEET_HEADER + len(prelude), SHEET_HEADER + len(self.table_words)
        words = [*header, *prelude, *outputs, *slots, *self.words, 0]
        return words, (driver.serial, objects, self.tables, [x.dtype for x in self.outputs])


class TracedPlan(Plan):
    """A plan on symbolic sizes, whose sheet will lie at the symbolic `address`, and blank tables at `blanks`."""

    def __init__(self, inputs: int, address: int, blanks: int) -> None:
        super().__init__(inputs)
        self.address, self.blanks, self.blank_words = address, blanks, 0

    def blank_table(self, size: int) -> Buffer:
        table = Buffer(ABSOLUTE, self.blanks + 8 * self.blank_words, (size,), (1,), np.dtype(np.int64))
        self.blank_words += size
        return table

    def fill_tables(self, kernel: Any, *args: Any) -> None:
        self.filling += _launch_words(kernel, 1, args)

    def table(self, values: Any, dtype: Any = np.int64) -> Buffer:
        words: list = [values]
        shape: list[int] = []
        while words and all(isinstance(row, list | tuple) for row in words):
            words, shape = [word for row in words for word in row], [*shape, len(words[0])]
        if np.dtype(dtype) != np.int64 or Size not in map(type, words):
            return super().table(values, dtype)
        address = self.address + 8 * (SHEET_HEADER + len(self.table_words))
        self.table_words += words
        return Buffer(ABSOLUTE, address, tuple(shape), buffers.dense_strides(shape), np.dtype(dtype))


class DraftedPlan(Plan):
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
