"""A profile of a block, or of the steps of a loop that a schedule picks."""

import enum
import json
import os
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any, Self

from autodiff import devices
from autodiff.profiler.events import EventList
from autodiff.profiler.timeline import Timeline, record_function

__all__ = [
    "ProfilerAction", "ProfilerActivity", "kineto_available", "profile", "schedule", "supported_activities",
    "tensorboard_trace_handler",
]  # fmt: skip

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU XPU MTIA CUDA HPU PrivateUse1", start=0)
ProfilerActivity.__doc__ = "The devices that a program may ask about. The ops of every device are recorded alike."


class ProfilerAction(enum.Enum):
    """What a schedule asks for in a step. RECORD_AND_SAVE is the last step of a cycle."""

    NONE, WARMUP, RECORD, RECORD_AND_SAVE = range(4)


def supported_activities() -> set[ProfilerActivity]:
    """The devices whose ops can be recorded."""
    return {ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * devices.has_gpu()}


def kineto_available() -> bool:
    """True. Programs ask this to learn whether `profile` takes a schedule."""
    return True


def schedule(
    *, wait: int, warmup: int, active: int, repeat: int = 0, skip_first: int = 0, skip_first_wait: int = 0
) -> Callable[[int], ProfilerAction]:
    """After `skip_first` steps, `repeat` cycles, or with 0 any number, of which each records its `active` last steps.

    With `skip_first_wait`, the first cycle has no steps of `wait`.
    """
    if min(wait, warmup, repeat, skip_first) < 0 or active < 1:
        raise ValueError(f"schedule: no count may be negative, and active must be above 0, got {active}")

    def action(step: int) -> ProfilerAction:
        cycle, place = divmod(step - skip_first + wait * bool(skip_first_wait), wait + warmup + active)
        if step < skip_first or 0 < repeat <= cycle or place < wait:
            return ProfilerAction.NONE
        if place < wait + warmup:
            return ProfilerAction.WARMUP
        return ProfilerAction.RECORD if place < wait + warmup + active - 1 else ProfilerAction.RECORD_AND_SAVE

    return action


def _default_schedule_fn(step: int) -> ProfilerAction:
    return ProfilerAction.RECORD


def tensorboard_trace_handler(dir_name: str, worker_name: str | None = None, use_gzip: bool = False) -> Callable:
    """An `on_trace_ready` that writes each cycle's trace to a new file in a folder."""

    def write(profiled: profile) -> None:
        os.makedirs(dir_name, exist_ok=True)
        name = f"{worker_name or f'{socket.gethostname()}_{os.getpid()}'}.{time.time_ns()}.pt.trace.json"
        profiled.export_chrome_trace(os.path.join(dir_name, name + ".gz" * use_gzip))

    return write


class profile:
    """Record each op of this thread, forward and backward: `with profile() as p: ...`, then `p.key_averages().table()`.

    With a `schedule`, call `step()` after each step of the loop; `on_trace_ready(p)` is then called after each cycle.
    The events are those of the latest cycle, or with `acc_events` of all.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[["profile"], Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: Any = None,
        acc_events: bool = False,
        use_cuda: bool | None = None,
    ) -> None:
        self.with_flops = with_flops
        self.activities = set(activities or supported_activities())
        self.schedule, self.on_trace_ready, self.step_num = schedule or _default_schedule_fn, on_trace_ready, 0
        self.record_shapes, self.profile_memory, self.with_stack = record_shapes, profile_memory, with_stack
        self.acc_events, self.record_steps, self.current_action = acc_events, bool(schedule), ProfilerAction.NONE
        self._timeline: Timeline | None = None
        self._events, self._metadata, self._step = EventList(), dict[str, Any](), record_function("")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def start(self) -> None:
        """Begin, as entering the block does."""
        self._take(self.schedule(self.step_num))

    def _take(self, action: ProfilerAction) -> None:
        self.current_action = action
        if self._is_to_record(action):
            if self._timeline is None:
                self._timeline = Timeline(self.record_shapes, self.profile_memory, self.with_stack, self.with_flops)
                self._timeline.events = self._events = self._events if self.acc_events else EventList()
                self._timeline.__enter__()
            if self.record_steps:
                self._step = record_function("ProfilerStep*").__enter__()

    @staticmethod
    def _is_to_record(action: ProfilerAction) -> bool:
        return action in (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)

    def stop(self) -> None:
        """End, as leaving the block does."""
        self._step.__exit__()
        if self._timeline is not None:
            timeline, self._timeline = self._timeline, None
            timeline.__exit__()
            if self.on_trace_ready:
                self.on_trace_ready(self)

    def step(self) -> None:
        """Go on to the next step of the schedule."""
        self._step.__exit__()
        self.step_num += 1
        action = self.schedule(self.step_num)
        if self.current_action is ProfilerAction.RECORD_AND_SAVE or not self._is_to_record(action):
            self.stop()
        self._take(action)

    def events(self) -> EventList:
        """Each op and labelled block."""
        return self._events

    def key_averages(self, group_by_input_shape: bool = False, group_by_stack_n: int = 0) -> EventList:
        """One sum for each name; and for each set of shapes, or each line of the program, if asked."""
        return self._events.key_averages(group_by_input_shape, group_by_stack_n)

    def export_chrome_trace(self, path: str | os.PathLike) -> None:
        """Write the events as JSON that Perfetto and chrome://tracing open."""
        self._events.export_chrome_trace(path, self._metadata)

    def add_metadata(self, key: str, value: str) -> None:
        """Add an entry to the trace."""
        self._metadata[key] = value

    def add_metadata_json(self, key: str, value: str) -> None:
        """Add an entry to the trace, whose value is given as JSON."""
        self._metadata[key] = json.loads(value)
