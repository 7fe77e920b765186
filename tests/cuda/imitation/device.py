"""Memory, streams and kernels. Work waits in its stream until something needs it, as on a GPU."""

import collections
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import threading
import weakref
from ctypes import c_bool, c_char_p, c_size_t, c_uint, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import numpy as np

from autodiff.kernels.buffers import extent

_HERE = Path(__file__).parent
_CACHE = Path(os.environ.get("TAPEGRAD_CACHE") or _HERE.parents[2] / "build", "imitation").resolve()
_BUILTINS = (_HERE / "builtins.h").read_text()
_CHECKED = "-nostdlib -fno-exceptions -fsanitize=kernel-address --param=asan-instrumentation-with-call-threshold=0"
_CAPACITY = 8 << 30


class CUDARuntimeError(RuntimeError):
    pass


def _library(source, flags, *linked):
    """C++ as a loaded library. Calls into it keep the interpreter's lock, which so guards the device's state."""
    source = _BUILTINS + source
    path = _CACHE / f"{hashlib.sha256(repr((source, flags, linked)).encode()).hexdigest()}.so"
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            command = f"g++ -std=c++17 -shared -fPIC -pipe -fwrapv -w {flags} -o built -xc++ - -xnone".split()
            subprocess.run([*command, *linked], input=source.encode(), cwd=folder, check=True)
            os.replace(Path(folder, "built"), path)
    return ctypes.PyDLL(path)


_device = _library((_HERE / "device.cpp").read_text(), "-O1 -U_FORTIFY_SOURCE")
for _function, _result, *_arguments in (
    (_device.allocate, c_void_p, c_size_t),
    (_device.release, None, c_void_p),
    (_device.is_allocated, c_bool, c_void_p, c_size_t),
    (_device.launch, c_char_p, c_void_p, c_uint, c_uint, c_uint, c_char_p),
):
    _function.restype, _function.argtypes = _result, _arguments


class Stream:
    """A queue of functions. No stream waits for another unasked, like those that CuPy makes with `non_blocking`."""

    by_pointer: ClassVar = weakref.WeakValueDictionary()

    def __init__(self, non_blocking=True, ptr=None):
        self.ptr = id(self) if ptr is None else ptr
        self.work, self._lock, self.capturing = collections.deque(), threading.RLock(), False
        Stream.by_pointer[self.ptr] = self

    def synchronize(self):
        if self.capturing:
            raise CUDARuntimeError("cudaErrorStreamCaptureUnsupported")
        with self._lock:
            while self.work:
                self.work.popleft()()

    def begin_capture(self):
        self.synchronize()
        self.capturing = True

    def end_capture(self):
        # As on a GPU, a graph holds addresses, and does not keep their memory alive.
        work, self.work, self.capturing = self.work, collections.deque(), False
        return SimpleNamespace(launch=lambda stream: stream.work.extend(work))

    def __enter__(self):
        _this_thread.streams.append(self)
        return self

    def __exit__(self, *error):
        _this_thread.streams.pop()


Stream.null = Stream(ptr=0)


class _ThisThread(threading.local):
    def __init__(self):
        self.streams = [Stream.null]


_this_thread = _ThisThread()


def current_stream():
    return _this_thread.streams[-1]


class Memory:
    """An allocation. As in CuPy's pool, it is free for other uses once its own stream has done what is queued."""

    def __init__(self, size):
        if size > _CAPACITY:
            raise MemoryError(f"Out of memory allocating {size:,} bytes")
        stream = current_stream()
        stream.synchronize()
        self.ptr = _device.allocate(size) if size else 0
        weakref.finalize(self, stream.work.append, functools.partial(_device.release, self.ptr))


class MemoryPointer:
    def __init__(self, mem, offset=0):
        self.mem, self.ptr = mem, mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


def alloc(size):
    return MemoryPointer(Memory(size))


def array_at(address, shape, dtype, strides=None):
    """NumPy's array on the device's memory, or an error if that is not all allocated."""
    dtype = np.dtype(dtype)
    if 0 in shape:
        return np.empty(shape, dtype)
    layout = {"version": 3, "shape": tuple(shape), "strides": strides, "typestr": dtype.str, "data": (address, False)}
    array = np.asarray(SimpleNamespace(__array_interface__=layout))
    low, high = extent(array.shape, array.strides, dtype.itemsize)
    if not _device.is_allocated(address + low, high - low):
        raise CUDARuntimeError("a library met an illegal memory access")
    return array


def compile_kernel(source, name):
    """The address of a `Kernel`, as builtins.h has it, for CUDA source."""
    return ctypes.addressof(c_void_p.in_dll(_library(f"{source}\nEXPORT({name})", _CHECKED, _device._name), "exported"))


def launch_kernel(kernel, across, down, deep, threads, rows, layers, shared_bytes, stream, parameters, extra):
    """cuLaunchKernel. The driver copies the kernel's argument before it returns."""
    assert (deep, rows, layers, shared_bytes, extra) == (1, 1, 1, 0, None)
    size = c_size_t.from_address(kernel.value + ctypes.sizeof(c_void_p)).value
    argument = ctypes.string_at(ctypes.cast(parameters, ctypes.POINTER(c_void_p))[0], size)

    def run():
        if fault := _device.launch(kernel, across, down, threads, argument):
            raise CUDARuntimeError(f"a kernel met {fault.decode()}")

    Stream.by_pointer[stream.value or 0].work.append(run)
    return 0
