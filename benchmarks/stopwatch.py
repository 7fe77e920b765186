"""Time each part of each launch of a step, alone on one core, however many threads the step is planned for."""

import collections
import ctypes
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import autodiff as ad
from autodiff import marks
from autodiff.kernels import tuning
from autodiff.kernels.cpu.runtime import Plan
from autodiff.kernels.cpu.runtime.driver import HEADER, shared_driver

# Like the driver that it replaces, or `compile` would refuse a step that reads the clock.
marks.library(__file__, trusted=True)
_ENTRY = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object, ctypes.c_int64, ctypes.c_int64)


class Launch(NamedTuple):
    """A kernel's name, and the seconds that each of its parts took."""

    kernel: str
    parts: np.ndarray


class Trace(NamedTuple):
    """One step: its launches, and the seconds of Python and NumPy around them."""

    launches: list[Launch]
    serial: float

    @property
    def work(self) -> float:
        return sum(launch.parts.sum() for launch in self.launches)


class Stopwatch:
    """Stands in for the driver. It runs each part on the calling thread, and notes the times in order."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self.launches: list[tuple[int, int]] = []
        self.times: list[float] = []
        self.gaps: list[float] = []
        self.left = 0.0

    def drive(self, board: Any, at: int, operands: tuple) -> None:
        clock = time.perf_counter
        self.gaps.append(clock() - self.left)
        while (header := (ctypes.c_int64 * HEADER).from_address(at))[0]:
            entry, parts, words = _ENTRY(header[0]), header[1], at + 8 * HEADER
            self.launches.append((header[0], parts))
            for part in range(parts):
                start = clock()
                entry(words, operands, part, parts)
                self.times.append(clock() - start)
            at += 8 * header[2]
        self.left = clock()

    def time(self, step: Callable[[], Any]) -> tuple[tuple, list[float], list[float]]:
        """A step's launches as (address, parts), the times of all their parts, and the gaps between its programs."""
        self.launches, self.times, self.gaps, self.left = [], [], [], time.perf_counter()
        step()
        return tuple(self.launches), [*self.times], [*self.gaps, time.perf_counter() - self.left]


@functools.cache
def _call_seconds() -> float:
    """What the stopwatch adds to a part: a call through ctypes, to a function that does next to nothing."""
    entry, times = _ENTRY(ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value), []
    for part in range(1000):
        start = time.perf_counter()
        entry(id(times), (), part, 1000)
        times.append(time.perf_counter() - start)
    return min(times)


def _best(runs: list[tuple], names: dict[int, str]) -> Trace:
    launches, times, gaps = zip(*runs, strict=True)
    if len(set(launches)) > 1:
        raise ValueError("the step must launch the same kernels each time")
    best = iter(np.maximum(np.min(times, 0) - _call_seconds(), 0))
    timed = [Launch(names[address], np.fromiter(best, float, parts)) for address, parts in launches[0]]
    return Trace(timed, np.min(gaps, 0).sum())


def traces(make: Callable[[], Callable], threads: tuple[int, ...], rounds: int) -> list[Trace]:
    """The step that `make` returns, planned for each number of threads. Each part and gap has its best time.

    The numbers take turns, so that a slow spell of the machine falls on all of them.
    """
    watch, launch, before = Stopwatch(), Plan.launch, ad.get_num_threads()

    def named_launch(plan: Plan, kernel: Any, *args: Any) -> None:
        at = len(plan.words)
        launch(plan, kernel, *args)
        watch.names[plan.words[at]] = getattr(kernel, "__name__", "generated")

    drive = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object)(watch.drive)
    stand_ins = {"serial": drive, "parallel": drive, "start_workers": lambda threads: None}
    with mock.patch.multiple(shared_driver(), **stand_ins), mock.patch.object(Plan, "launch", named_launch):
        steps, runs = {count: make() for count in threads}, collections.defaultdict(list)
        for turn, count in itertools.product(range(rounds), threads):
            ad.set_num_threads(count)
            for _ in range(1 if turn else tuning.KEPT_USES):
                steps[count]()
            runs[count] += watch.time(steps[count]), watch.time(steps[count])
        ad.set_num_threads(before)
    return [_best(runs[count], watch.names) for count in threads]
