"""The sizes of a core's data caches, as the operating system reports them."""

import contextlib
import ctypes
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from autodiff.kernels.usable_cores import of_performance_cores

# For systems that report nothing, which are mostly ARM servers. These are the sizes of a Neoverse N1, N2 or V1.
_USUAL_L1_BYTES, _USUAL_L2_BYTES = 64 << 10, 1 << 20
# Always the first CPU, not the current one: where cores differ, blocks and so roundings must not vary between runs.
_LINUX_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")

# A data cache: its level, its bytes, and how many logical CPUs share it.
Cache = tuple[int, int, int]


def _on_linux() -> Iterator[Cache]:
    for folder in sorted(_LINUX_CACHES.glob("index*")):
        # Linux leaves out the files for which the firmware gave no value.
        with contextlib.suppress(OSError):
            kind, level, size, cpus = (
                (folder / name).read_text().strip() for name in ("type", "level", "size", "shared_cpu_map")
            )
            if kind != "Instruction":
                yield int(level), int(size.removesuffix("K")) << 10, int(cpus.replace(",", ""), 16).bit_count()


def _on_macos() -> Iterator[Cache]:
    yield 1, of_performance_cores("l1dcachesize"), 1
    yield 2, of_performance_cores("l2cachesize"), of_performance_cores("cpusperl2")


def _on_windows() -> Iterator[Cache]:
    query, size = ctypes.CDLL("kernel32").GetLogicalProcessorInformation, ctypes.c_uint32(0)
    query(None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    query(records, ctypes.byref(size))
    # SYSTEM_LOGICAL_PROCESSOR_INFORMATION with a CACHE_DESCRIPTOR. Relation 2 is a cache; kind 1 holds instructions.
    for cpus, relation, level, nbytes, kind in struct.iter_unpack("<QI4xB3xII4x", records.raw):
        if relation == 2 and kind != 1:
            yield level, nbytes, cpus.bit_count()


def cache_sizes() -> tuple[int, int]:
    """The bytes of L1 and of L2 data cache that fall to one core."""
    reported: dict[int, tuple[int, int]] = {}
    for level, nbytes, cpus in {"darwin": _on_macos, "win32": _on_windows}.get(sys.platform, _on_linux)():
        if nbytes and cpus:
            reported.setdefault(level, (nbytes, cpus))
    # The logical CPUs that share an L1 cache are the threads of one core.
    l1_bytes, threads = reported.get(1, (_USUAL_L1_BYTES, 1))
    l2_bytes, cpus = reported.get(2, (_USUAL_L2_BYTES, threads))
    return l1_bytes, l2_bytes // max(cpus // threads, 1)
