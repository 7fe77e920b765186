"""What a profile has recorded, as a list, a table or a trace. All times are in microseconds."""

import dataclasses
import gzip
import json
import os
from typing import Any

from autodiff.inspection.text import Table

__all__ = ["EventList", "FunctionEvent"]
_SUMMED = "count", "cpu_time_total", "self_cpu_time_total", "cpu_memory_usage", "self_cpu_memory_usage", "flops"


@dataclasses.dataclass(eq=False)
class FunctionEvent:
    """One op or labelled block, or the sum of `count` of them. "self" leaves out the events inside it.

    The memory is the bytes of the outputs that were made. An op on the GPU is waited for, so that time counts as CPU's.
    """

    name: str
    start: float = 0.0
    count: int = 1
    cpu_time_total: float = 0.0
    self_cpu_time_total: float = 0.0
    cpu_memory_usage: int = 0
    self_cpu_memory_usage: int = 0
    flops: int = 0
    input_shapes: list = dataclasses.field(default_factory=list)
    stack: list[str] = dataclasses.field(default_factory=list)
    thread: int = 0
    cpu_parent: "FunctionEvent | None" = dataclasses.field(default=None, repr=False)
    cpu_children: list["FunctionEvent"] = dataclasses.field(default_factory=list, repr=False)
    device_time = device_time_total = self_device_time_total = cuda_time = cuda_time_total = self_cuda_time_total = 0.0
    device_memory_usage = self_device_memory_usage = cuda_memory_usage = self_cuda_memory_usage = 0

    @property
    def key(self) -> str:
        """The name."""
        return self.name

    @property
    def cpu_time(self) -> float:
        """The mean time of a call."""
        return self.cpu_time_total / max(self.count, 1)

    def add(self, other: "FunctionEvent") -> None:
        """Count another event in this sum."""
        for field in _SUMMED:
            setattr(self, field, getattr(self, field) + getattr(other, field))


def _duration(microseconds: float) -> str:
    scale, unit = (1e6, "s") if microseconds >= 1e6 else (1e3, "ms") if microseconds >= 1e3 else (1, "us")
    return f"{microseconds / scale:.3f}{unit}"


class EventList(list[FunctionEvent]):
    """Events, in the order in which they began."""

    @property
    def self_cpu_time_total(self) -> float:
        """The time that the events cover."""
        return sum(event.self_cpu_time_total for event in self)

    def key_averages(self, group_by_input_shapes: bool = False, group_by_stack_n: int = 0) -> "EventList":
        """One sum for each name; and for each set of shapes, or each line of the program, if asked."""
        sums: dict[tuple, FunctionEvent] = {}
        for event in self:
            shapes, stack = event.input_shapes if group_by_input_shapes else [], event.stack[:group_by_stack_n]
            empty = FunctionEvent(event.name, event.start, count=0, input_shapes=shapes, stack=stack)
            sums.setdefault((event.name, repr(shapes), *stack), empty).add(event)
        return EventList(sums.values())

    def total_average(self) -> FunctionEvent:
        """The sum of all events."""
        total = FunctionEvent("Total", count=0)
        for event in self:
            total.add(event)
        return total

    def table(
        self,
        sort_by: str | None = None,
        row_limit: int = 100,
        max_src_column_width: int = 75,
        max_name_column_width: int = 55,
        max_shapes_column_width: int = 80,
        header: str | None = None,
        top_level_events_only: bool = False,
    ) -> str:
        """The events as text, the largest in the attribute `sort_by` first. A `row_limit` of -1 shows all."""
        events = [event for event in self if not (top_level_events_only and event.cpu_parent)]
        if sort_by is not None:
            if not isinstance(getattr(FunctionEvent(""), sort_by, None), int | float):
                raise ValueError(f"table: sort_by must be one of {', '.join(_SUMMED)}, got {sort_by!r}")
            events.sort(key=lambda event: -getattr(event, sort_by))
        whole = self.self_cpu_time_total or 1
        rows = [
            [
                x.name[:max_name_column_width],
                f"{x.self_cpu_time_total / whole:.2%}",
                _duration(x.self_cpu_time_total),
                f"{x.cpu_time_total / whole:.2%}",
                *map(_duration, (x.cpu_time_total, x.cpu_time)),
                x.cpu_memory_usage or None,
                x.self_cpu_memory_usage or None,
                x.count,
                x.flops or None,
                str(x.input_shapes or "")[:max_shapes_column_width],
                " ".join(x.stack)[-(max_src_column_width or 0) :],
            ]
            for x in (events if row_limit < 0 else events[:row_limit])
        ]
        columns = ["Name", "Self CPU %", "Self CPU", "CPU total %", "CPU total", "CPU time avg"]
        columns += ["CPU Mem, bytes", "Self CPU Mem, bytes", "# of Calls", "FLOPs", "Input Shapes", "Source Location"]
        table = Table(columns, rows, f"Self CPU time total: {_duration(self.self_cpu_time_total)}").text()
        return f"{header}\n{table}" if header else table

    def __str__(self) -> str:
        return self.table()

    def export_chrome_trace(self, path: str | os.PathLike, metadata: dict[str, Any] | None = None) -> None:
        """Write the events as JSON that Perfetto and chrome://tracing open. A name that ends in .gz is compressed."""
        events = [
            {"name": x.name, "ph": "X", "cat": "cpu_op", "ts": x.start, "dur": x.cpu_time_total, "pid": os.getpid()}
            | {"tid": x.thread, "args": {"Input Dims": x.input_shapes} if x.input_shapes else {}}
            for x in self
        ]
        with (gzip.open if os.fspath(path).endswith(".gz") else open)(path, "wt", encoding="utf-8") as file:
            json.dump({**(metadata or {}), "traceEvents": events}, file)
