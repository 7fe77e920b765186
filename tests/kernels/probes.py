"""Launches that show what the pool's threads do. Unlike real kernels, their parts may wait for each other."""

import time

import numpy as np

from autodiff.kernels import cores
from autodiff.kernels.cpu.runtime import kernel, planner
from autodiff.kernels.cpu.runtime.driver import _add, _offer_core, _peek
from autodiff.kernels.cpu.simd.pointers import c_function

_thread_id = c_function("PyThread_get_thread_ident", "int32")
WIDTH, PRIME = 200, 1_000_003


@kernel
def probe(part, parts, before, sums, runners, begun, first_waiting, stop_waiting):
    """Add up what the launch before has written. Parts in the given range first wait until all have begun."""
    _add(begun, 1)
    while first_waiting <= part < stop_waiting and _peek(begun) < parts:
        _offer_core()
    total = part + 1
    for i in range(WIDTH):
        total += before[i]
    sums[part] += total % PRIME
    runners[part] = _thread_id()


@planner
def chain(plan, *rows, launches, waiting):
    for n, parts in enumerate(launches, 1):
        plan.launch(probe, parts, rows[3 * n - 3], *rows[3 * n : 3 * n + 3], *waiting)
    return ()


def check(threads, launches, waiting=(0, 0), seconds=0):
    """Run launches of so many parts each, and check that every part ran once, after the whole launch before it.

    It repeats that for `seconds`, as a busy machine is slow to bring parts together, and says how many threads came.
    """
    cores.set_num_threads(threads)
    rows = np.zeros((len(launches) + 1, 3, WIDTH), np.int64)
    wanted, runners = np.zeros_like(rows[:, 0]), set()
    for n, parts in enumerate(launches, 1):
        wanted[n, :parts] = (wanted[n - 1].sum() + np.arange(parts) + 1) % PRIME
    end = time.monotonic() + seconds
    while not runners or time.monotonic() < end:
        rows[:] = 0
        chain(*rows.reshape(-1, WIDTH), launches=tuple(launches), waiting=tuple(waiting))
        assert np.array_equal(rows[:, 0], wanted) and rows[1:, 2, 0].tolist() == list(launches)
        runners.update(rows[:, 1, : max(launches)].ravel().tolist())
    return len(runners - {0})
