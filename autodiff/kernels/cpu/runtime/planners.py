"""Planners as functions of arrays, which plan as seldom as they can.

Calls are of one class if they differ only in their arrays' sizes and strides. The first few shapes of a class each get
a plan. After that the planner runs on symbolic sizes, and its trace joins the class's template, which then serves every
shape that takes the same branches. Either way, a call has the very same launches.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from autodiff.kernels import cores, tuning
from autodiff.kernels.cpu.runtime.calls import runner
from autodiff.kernels.cpu.runtime.layouts import first_sizes, key_of
from autodiff.kernels.cpu.runtime.plans import DraftedPlan, Plan, TracedPlan
from autodiff.kernels.cpu.runtime.templates import Template, pack
from autodiff.kernels.planned import Planned, drafting
from autodiff.kernels.sizes import Trace
from autodiff.kernels.strided import Buffer, describe


def _described(slot: int, operand: Any) -> Buffer | None:
    return None if operand is None else describe(slot, operand)


def _symbolic(trace: Trace, slot: int, array: ndarray, first: int) -> Buffer:
    """The buffer for an array whose sizes and strides the trace is given, from register `first` on."""
    shape = [trace.start(first + 2 * axis, size) for axis, size in enumerate(array.shape)]
    strides = [trace.start(first + 2 * axis + 1, step) // array.itemsize for axis, step in enumerate(array.strides)]
    return Buffer(slot, 0, tuple(shape), tuple(strides), array.dtype)


class Memory:
    """What one planner has worked out. `run(arrays, options)` makes a call if that covers it."""

    def __init__(self, function: Callable) -> None:
        self.function = function
        # What `run` reads, by keys with sizes and by keys without.
        self.plans: dict[tuple, tuple] = {}
        self.packed: dict[tuple, tuple] = {}
        # For each class: how often it was planned, and its template, or None if it cannot be traced.
        self.counts: collections.Counter[tuple] = collections.Counter()
        self.templates: dict[tuple, Template | None] = {}
        self.table_bytes = 0
        self.run: Callable[[tuple, dict], Any] = self._first_run
        cores.on_change.append(self.clear)

    def _first_run(self, arrays: tuple, options: dict) -> Any:
        # No `cached_property`, whose lock a forked child could inherit from a thread that is compiling.
        self.run = runner(self.plans, self.packed)
        return self.run(arrays, options)

    def clear(self) -> None:
        for cache in (self.plans, self.packed, self.counts, self.templates):
            cache.clear()
        self.table_bytes = 0

    def learn(self, arrays: tuple, options: dict) -> Any:
        """Plan a call that `run` has declined, and make it."""
        is_full = max(len(self.plans), len(self.counts)) >= tuning.PLANS_PER_KERNEL
        if is_full or self.table_bytes > tuning.TABLE_BYTES_PER_KERNEL:
            self.clear()
        key, class_key = key_of(arrays, options), key_of(arrays, options, with_sizes=False)
        self.counts[class_key] += 1
        is_traced = 0 < self.counts[class_key] - tuning.PLANS_BEFORE_TRACING <= tuning.TRACES_PER_CLASS
        if is_traced and self.templates.get(class_key, True):
            with cores.undisturbed():
                self._trace(class_key, key[0], arrays, options)
            if (result := self.run(arrays, options)) is not NotImplemented:
                return result
        plan = Plan(len(arrays))
        words, kept = plan.sheet(self.function(plan, *map(_described, range(1, len(arrays) + 1), arrays), **options))
        self.table_bytes += sum([table.nbytes for table in plan.tables])
        self.plans[key] = pack(words), kept
        result = self.run(arrays, options)
        # Another thread may have emptied the cache.
        return runner({key: (pack(words), kept)}, {})(arrays, options) if result is NotImplemented else result

    def _trace(self, class_key: tuple, layouts: bytes, arrays: tuple, options: dict) -> None:
        template = self.templates.get(class_key) or Template()
        trace, *addresses = template.begin(layouts)
        given = [
            _symbolic(trace, slot, x, first) if type(x) is ndarray else _described(slot, x)
            for slot, (x, first) in enumerate(zip(arrays, first_sizes(arrays), strict=True), 1)
        ]
        try:
            with trace:
                plan = TracedPlan(len(arrays), *addresses)
                template.add(trace, *plan.sheet(self.function(plan, *given, **options)), plan.blank_words)
        except Exception:
            # Planning on plain numbers comes next, and raises whatever is not the fault of symbolic ones.
            self.templates[class_key] = None
        else:
            self.templates[class_key], self.packed[class_key] = template, template.packed()


def planner(function: Callable) -> Callable:
    """Turn `function(plan, *buffers, **options)` into a function of `(*arrays, **options)`.

    An array may be None, and options are hashable. The planner returns an output, a tuple of outputs and Nones, or
    None to decline the work. Its sizes may be symbolic: see `kernels.sizes`.
    """
    memory = Memory(function)

    @functools.wraps(function)
    def planned(*arrays: Any, **options: Any) -> Any:
        if (result := memory.run(arrays, options)) is not NotImplemented:
            return result
        kinds = set(map(type, arrays))
        if Planned in kinds:
            return drafting.draft.add_plan(DraftedPlan, function, planned, arrays, options)
        if all(issubclass(kind, np.generic) for kind in kinds - {ndarray, type(None)}):
            return memory.learn(arrays, options)
        return planned(*[x if x is None else np.asarray(x) for x in arrays], **options)

    # The registry calls `memory.run` by itself, to save a call.
    vars(planned)["memory"] = memory
    return planned
