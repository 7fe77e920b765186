"""How many cores this process may use, as the operating system reports them.

psutil counts only the whole machine's cores. joblib counts logical CPUs once there is an affinity or a quota, and
cannot be imported after the main thread has ended. Neither tells performance cores from efficiency cores.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def allowed_cpus() -> list[int]:
    """The numbers of the logical CPUs that this process may run on."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _quotas() -> Iterator[int]:
    """The whole CPUs that this process's control group allows, and each group above it."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":/")
        # Version 2 has one hierarchy, which names no controllers.
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may see its own group at the mount, though the path is the host's.
        for folder in (Path(group), *Path(group).parents):
            # No limit is spelled "max" or -1.
            with contextlib.suppress(ValueError):
                quota, period = map(int, " ".join(_read(_ROOT / mount / folder / name) for name in files).split())
                if quota > 0:
                    yield quota // period


def _on_linux() -> int:
    folder = _ROOT / "sys/devices/system/cpu"
    cores = {_read(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed_cpus()}
    return min([len(cores), *_quotas()])


def of_performance_cores(name: str) -> int:
    """A figure that macOS gives for its fastest kind of core, or 0."""
    value, size = ctypes.c_uint64(0), ctypes.c_size_t(8)
    query = f"hw.perflevel0.{name}".encode()
    ctypes.CDLL(None).sysctlbyname(query, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def _on_macos() -> int:
    return of_performance_cores("physicalcpu") or len(allowed_cpus())


def _on_windows() -> int:
    import psutil

    # The affinity is empty for a process whose threads lie in several groups of 64 CPUs.
    counts = psutil.cpu_count(logical=False), len(psutil.Process().cpu_affinity()), len(allowed_cpus())
    return min(filter(None, counts))


def usable_cores() -> int:
    """The physical cores open to this process, within its CPU quota. On Apple silicon, the performance cores."""
    return max(1, {"darwin": _on_macos, "win32": _on_windows}.get(sys.platform, _on_linux)())
