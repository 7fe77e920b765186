"""An imitation of CuPy, cuBLAS, cuDNN and the GPU itself, on which the back end runs unchanged. It needs g++.

| File | Imitates |
|---|---|
| `device.py`, `device.cpp`, `builtins.h` | Memory, streams, graphs, and the generated kernels, which run on the CPU |
| `arrays.py` | CuPy's arrays and functions |
| `libraries.py` | cuBLAS and cuDNN |

It finds a kernel that is wrong, reaches outside an allocation or loads from a misaligned address; memory that is used
after it was freed; and a stream that fails to wait. It cannot find a race that one order of threads hides, or any way
in which the real libraries differ from NumPy, beyond those that `arrays.py` lists.
"""

import ctypes
import functools
import importlib.machinery
import sys
import types
from types import SimpleNamespace

import numpy as np
import scipy.fft
import scipy.special

from tests.cuda.imitation import arrays, device, libraries, nvrtc
from tests.cuda.imitation.device import Stream


def _copy(target, source, size, kind):
    Stream.null.synchronize()
    device.array_at(target if kind == "to device" else source, (size,), np.uint8)
    ctypes.memmove(target, source, size)


def _synchronize():
    for stream in list(Stream.by_pointer.values()):
        if not stream.capturing:
            stream.synchronize()


_RUNTIME = SimpleNamespace(
    CUDARuntimeError=device.CUDARuntimeError,
    deviceSynchronize=_synchronize,
    getDevice=lambda: 0,
    getDeviceCount=lambda: 1,
    getDeviceProperties=lambda index: {"name": b"An imitation"},
    setDevice=lambda index: None,
    memcpy=_copy,
    memcpyAsync=lambda target, source, size, kind, stream: _copy(target, source, size, kind),
    memcpyHostToDevice="to device",
    memcpyDeviceToHost="to host",
)


def _add_module(name, like=None, **members):
    """Make a module importable. Its other functions are CuPy's forms of those in the module `like`."""
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None))
    if like:
        module.__getattr__ = functools.partial(arrays.function_of, like)
    return module


def install(with_nvrtc=False):
    """Stand in for the real libraries, for the rest of the process. `with_nvrtc`, NVRTC must accept each kernel too."""

    def raw_kernel(source, name, options):
        if with_nvrtc:
            nvrtc.check(source, options)
        return SimpleNamespace(kernel=SimpleNamespace(ptr=device.compile_kernel(source, name)))

    streams = {"Stream": Stream, "get_current_stream": device.current_stream}
    cuda = _add_module("cupy.cuda", alloc=device.alloc, runtime=_RUNTIME, **streams)
    _add_module("cupy", np, cuda=cuda, ndarray=arrays.ndarray, from_dlpack=arrays.from_dlpack, RawKernel=raw_kernel)
    _add_module("cupyx.scipy.special", scipy.special)
    _add_module("cupyx.scipy.fft", scipy.fft)
    _add_module("cudnn", **libraries.CUDNN)
    _add_module("cuda.pathfinder", load_nvidia_dynamic_lib=lambda name: SimpleNamespace(abs_path=name))
    imitated = {"libcuda.so.1": SimpleNamespace(cuLaunchKernel=device.launch_kernel), "cublas": libraries.Blas()}

    class Library(ctypes.CDLL):
        def __new__(cls, name, *args, **options):
            return imitated.get(name) or super().__new__(cls)

    ctypes.CDLL = Library
    # `compile` watches all Python code but CuPy's and that of a few other libraries.
    for module in (sys.modules[__name__], arrays, device, libraries, nvrtc):
        module.__name__ = f"cupy.{module.__name__}"
