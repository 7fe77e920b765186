"""How many threads the CPU kernels use, and a lock that threads and forks can share."""

import os
import threading
from collections.abc import Callable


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
    if not isinstance(count, int) or not 1 <= count <= MOST_THREADS:
        raise ValueError(f"set_num_threads: expected a whole number from 1 to {MOST_THREADS}, got {count!r}")
    _count = count
    for callback in on_change:
        callback()


def fork_safe_lock() -> "threading.RLock":
    """A lock that a forked child never inherits from a thread that holds it."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
