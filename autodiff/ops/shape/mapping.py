"""Mapping a large file into memory, in a way that survives the file being overwritten.

The mapping is private, so writes to it never reach the file, and it keeps a file alive that is deleted or replaced. But
if a program opens the file itself for writing, as `cp` and `open(path, "wb")` do, the pages vanish, and touching them
kills the process. So a file is mapped only under a lease, with which Linux holds such a writer back while a thread of
ours moves the pages to ordinary memory. Where there is no lease to be had, the file is read.
"""

# Only Linux gets past `_lease`, which mypy cannot see when it checks for Windows.
# mypy: disable-error-code="attr-defined"

import ctypes
import io
import itertools
import mmap
import operator
import os
import signal
import sys
import threading
import time
import weakref
from typing import Any, BinaryIO

LEAST_MAPPED_BYTES = 2**24
# Each takes a thread and two of the process's descriptors, of which there may be only 1,024.
_MOST_LEASES = 128
_POLL_SECONDS = 0.1
_MREMAP_TO_FIXED_ADDRESS = 3
# The descriptor that holds each mapping's lease.
_leases: dict[weakref.ref[mmap.mmap], int] = {}


def _lease(descriptor: int) -> int | None:
    """A new descriptor of the same file, which keeps writers waiting until it is closed."""
    if sys.platform != "linux":
        return None
    import fcntl

    lease = None
    try:
        lease = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        fcntl.fcntl(lease, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored, whereas the usual SIGIO ends the process
        fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        if lease is not None:
            os.close(lease)
        return None
    return lease


def _move_to_memory(mapping: mmap.mmap) -> None:
    """Put a copy of a mapping's pages in their place, so that arrays on them notice nothing."""
    libc, size = ctypes.PyDLL(None), ctypes.c_size_t(len(mapping))
    libc.mmap.restype = ctypes.c_void_p
    access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    copy = ctypes.c_void_p(libc.mmap(None, size, access, kind, -1, ctypes.c_long(0)))
    if copy.value == ctypes.c_void_p(-1).value:
        raise MemoryError("a loaded file is being overwritten, and there is no memory for a copy of its tensors")
    pages = ctypes.byref(ctypes.c_char.from_buffer(mapping))
    # No other thread may write meanwhile. These calls keep the GIL, with no Python between them, and the pause lets a
    # running kernel end.
    steps: Any = [
        (libc.usleep, 100_000),
        (libc.memcpy, copy, pages, size),
        (libc.mremap, copy, size, size, _MREMAP_TO_FIXED_ADDRESS, pages),
    ]
    list(itertools.starmap(operator.call, steps))


def _watch(reference: weakref.ref[mmap.mmap], lease: int) -> None:
    import fcntl

    try:
        while reference() is not None and fcntl.fcntl(lease, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
            time.sleep(_POLL_SECONDS)
        if (mapping := reference()) is not None:
            _move_to_memory(mapping)
    finally:
        os.close(_leases.pop(reference))


def _guard(mapping: mmap.mmap, lease: int) -> None:
    _leases[reference := weakref.ref(mapping)] = lease
    threading.Thread(target=_watch, args=(reference, lease), name="tapegrad file lease", daemon=True).start()


def _guard_in_child() -> None:
    """A forked process has the mappings without the threads, and needs leases of its own."""
    inherited = [(reference(), lease) for reference, lease in _leases.items()]
    _leases.clear()
    for mapping, parents in inherited:
        if mapping is not None and (lease := _lease(parents)) is not None:
            _guard(mapping, lease)
        elif mapping is not None:
            _move_to_memory(mapping)
        os.close(parents)


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_guard_in_child)


def _has_real_pytorch() -> bool:
    """Its `save` opens a file without releasing the GIL, so that our thread could not let it in."""
    return str(getattr(sys.modules.get("torch._C"), "__file__", "")).endswith(".so")


def mapped(file: BinaryIO, wanted: bool | None) -> mmap.mmap | None:
    """A private mapping of the whole of a file, or None if it is to be read.

    `wanted` is `load`'s `mmap`. None maps large files where that is safe, and True maps any file on disk.
    """
    raw = file.raw if type(file) is io.BufferedReader else file
    if wanted is False or type(raw) is not io.FileIO or not raw.seekable():
        return None
    size = os.fstat(raw.fileno()).st_size
    if size < (1 if wanted else LEAST_MAPPED_BYTES):
        return None
    lease = None if _has_real_pytorch() or len(_leases) >= _MOST_LEASES else _lease(raw.fileno())
    if lease is None and not wanted:
        return None
    try:
        mapping = mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError:  # not every file system can map
        if lease is not None:
            os.close(lease)
        return None
    if lease is not None:
        _guard(mapping, lease)
    return mapping
