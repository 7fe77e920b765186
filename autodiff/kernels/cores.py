"""How many threads the CPU kernels use, and guards against other threads, forks and Ctrl-C."""

import contextlib
import functools
import logging  # noqa: F401
import numbers
import os
import signal
import threading
from collections.abc import Callable, Iterator

from autodiff.kernels.usable_cores import allowed_cpus, usable_cores

MOST_THREADS = 1024
_count = 0
# What is called before the count of threads changes, and after.
before_change: list[Callable[[], None]] = []
on_change: list[Callable[[], None]] = []
# What is called once LLVM has been loaded, for the sake of a kernel.
on_first_kernel: list[Callable[[], None]] = []


@functools.cache
def default_threads() -> int:
    """The number of threads until `set_num_threads` is called. It is settled when it is first needed."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # a list is for nested loops
    count = min(int(asked), len(allowed_cpus())) if asked.isdecimal() and int(asked) else usable_cores()
    return min(count, MOST_THREADS)


def get_num_threads() -> int:
    """The number of threads that kernels run on: by default OMP_NUM_THREADS, or else the usable physical cores."""
    return _count or default_threads()


def set_num_threads(count: int) -> None:
    """Run kernels on `count` threads. Sums are split by thread, so the last bits of a result depend on it."""
    global _count
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 1 <= count <= MOST_THREADS:
        raise ValueError(f"set_num_threads: expected a whole number from 1 to {MOST_THREADS}, got {count!r}")
    for callback in before_change:
        callback()
    _count = int(count)
    for callback in on_change:
        callback()


def fork_safe_lock() -> "threading.RLock":
    """A lock that a forked child never inherits from a thread that holds it."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


# A fork takes the latest registered lock first. Numba logs while it holds this one, so `logging` is imported before.
_setting_up = fork_safe_lock()


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Other threads that enter, forks and Ctrl-C all wait for the block to end.

    Numba does not recover from an import or a compilation that stops half way.
    """
    on_interrupt = signal.getsignal(signal.SIGINT)
    received: list[tuple] = []
    with contextlib.ExitStack() as afterwards:
        if callable(on_interrupt) and threading.current_thread() is threading.main_thread():
            afterwards.callback(lambda: on_interrupt(*received[0]) if received else None)
            signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
            afterwards.callback(signal.signal, signal.SIGINT, on_interrupt)
        with _setting_up:
            yield
