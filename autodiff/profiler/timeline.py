"""The handler behind `profiler.profile`: `ad.profile`, which also keeps each op as an event. And labelled blocks."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from autodiff.core import Handler, writes
from autodiff.inspection import profiler
from autodiff.inspection.observer import Application
from autodiff.profiler.events import EventList, FunctionEvent
from autodiff.profiler.flops import flops_of

__all__ = ["record_function"]
# The timelines that are recording, with their threads.
running: dict["Timeline", int] = {}


def _now() -> float:
    return time.perf_counter_ns() / 1e3


class Timeline(profiler.profile):
    """Collects `events` for as long as it is entered."""

    def __init__(self, shapes: bool, memory: bool, lines: bool, flops: bool) -> None:
        super().__init__()
        # Beside a second handler no op is deferred, and so each can be counted.
        self._second = Handler() if flops else None
        self.events, self._keeps = EventList(), (shapes, memory, lines)
        self._open: list[FunctionEvent] = []
        self._inputs: Sequence = ()

    def __enter__(self) -> Self:
        super().__enter__()
        if self._second:
            self._second.__enter__()
        running[self] = threading.get_ident()
        return self

    def __exit__(self, *error: object) -> None:
        if self._second:
            self._second.__exit__(*error)
        super().__exit__(*error)
        running.pop(self, None)
        while self._open:
            self.end(self._open[-1])

    def begin(self, name: str) -> FunctionEvent:
        """Open an event inside the latest that is open."""
        event = FunctionEvent(name, thread=threading.get_native_id(), cpu_parent=self._open[-1] if self._open else None)
        if event.cpu_parent:
            event.cpu_parent.cpu_children.append(event)
        self.events.append(event)
        self._open.append(event)
        event.start = _now()
        return event

    def end(self, event: FunctionEvent) -> None:
        """Close an event, and any that are still open inside it."""
        while event in self._open:
            last = self._open.pop()
            last.cpu_time_total = _now() - last.start
            last.self_cpu_time_total = last.cpu_time_total - sum(x.cpu_time_total for x in last.cpu_children)
            last.cpu_memory_usage = last.self_cpu_memory_usage + sum(x.cpu_memory_usage for x in last.cpu_children)

    def _timed(self, action: Callable[[], Any], op: str, module: str, backward: bool) -> tuple[Any, list]:
        (shapes, memory, lines), inputs, self._inputs = self._keeps, self._inputs, ()
        origin = self.origin() if lines else None
        event = self.begin(f"{op} backward" if backward and op != "leaf gradients" else op)
        try:
            result, costs = super()._timed(action, op, module, backward)
            event.input_shapes = [list(getattr(x, "shape", ())) for x in inputs] if shapes else []
            event.stack = [f"{origin.file}({origin.line})"] if origin else []
            event.self_cpu_memory_usage = profiler.bytes_made(result, inputs) if memory else 0
            return result, costs
        finally:
            self.end(event)

    def on_op(self, application: Application, proceed: Callable[[], Any]) -> Any:
        self._inputs, place = application.arrays, len(self.events)
        result = super().on_op(application, proceed)
        self.events[place].flops = flops_of(application, result) if self._second else 0
        return result

    def _timed_work(self, name: str, module: str, arrays: Sequence, proceed: Callable[[], Any]) -> Any:
        self._inputs = arrays
        return super()._timed_work(name, module, arrays, proceed)


class record_function(contextlib.ContextDecorator):
    """A block or a decorated function that shows in a profile under `name`. Outside a profile it does nothing."""

    def __init__(self, name: str, args: str | None = None) -> None:
        self.name, self.args = name, args
        self._events: list[tuple[Timeline, FunctionEvent]] = []

    def _recreate_cm(self) -> "record_function":
        return record_function(self.name, self.args)  # a decorated function may call itself

    def __enter__(self) -> Self:
        if running:
            writes.finish_readers()  # deferred work belongs to the block that asked for it
            self._events = [
                (x, x.begin(self.name)) for x, thread in [*running.items()] if thread == threading.get_ident()
            ]
        return self

    def __exit__(self, *error: object) -> None:
        if self._events:
            writes.finish_readers()
            for timeline, event in self._events:
                timeline.end(event)
            self._events = []
