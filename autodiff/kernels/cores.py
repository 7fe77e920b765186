"""How many threads the CPU kernels use, and guards against other threads, forks and Ctrl-C."""

import contextlib
import logging  # noqa: F401
import numbers
import os
import signal
import threading
from collections.abc import Callable, Iterator


def _default() -> int:
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(asked), available) if asked.isdecimal() and int(asked) else available


MOST_THREADS = 1024
_count = min(_default(), MOST_THREADS)
on_change: list[Callable[[], None]] = []


def get_num_threads() -> int:
    """The number of threads that kernels run on: by default the CPUs open to this process, or OMP_NUM_THREADS."""
    return _count


def set_num_threads(count: int) -> None:
    """Run kernels on `count` threads. Sums are split by thread, so the last bits of a result depend on it."""
    global _count
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 1 <= count <= MOST_THREADS:
        raise ValueError(f"set_num_threads: expected a whole number from 1 to {MOST_THREADS}, got {count!r}")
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
