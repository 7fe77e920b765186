"""The GPU itself: memory, copies, compiling and launching kernels, the libraries' handles, and graphs."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib
from cupy.cuda import get_current_stream, runtime

from autodiff import dtypes
from autodiff.kernels.buffers import physical_order
from autodiff.kernels.cuda import tuning
from autodiff.kernels.cuda.array import CudaArray, Layout, dense_layout
from autodiff.kernels.planned import drafting

# CuPy's own launch converts each argument, which takes longer than the launch does.
_launch = ctypes.CDLL("libcuda.so.1").cuLaunchKernel


def alloc(nbytes: int) -> Any:
    """Memory from CuPy's pool for the default stream. What it keeps for another is reused without waiting for ours."""
    if not get_current_stream().ptr:
        return cupy.cuda.alloc(nbytes)
    with cupy.cuda.Stream.null:
        return cupy.cuda.alloc(nbytes)


def allocate(layout: Layout) -> CudaArray:
    """An uninitialised array, for a layout without gaps."""
    memory = alloc(layout.nbytes)
    return CudaArray(layout, memory.ptr, memory)


def empty(shape: tuple[int, ...], dtype: np.dtype, order: Sequence[int] | None = None) -> Any:
    """`kernels.empty`, on the GPU."""
    array = allocate(dense_layout(shape, dtype, order))
    return array if drafting.draft is None else drafting.draft.adopt(array)


def send(address: int, values: np.ndarray) -> None:
    """Copy an array in C order to the GPU. It may be changed as soon as this returns."""
    if values.nbytes > tuning.IMMEDIATE_BYTES:
        runtime.memcpy(address, values.ctypes.data, values.nbytes, runtime.memcpyHostToDevice)
    elif values.nbytes:
        # The driver would read pinned memory later.
        pageable = values.copy()
        runtime.memcpyAsync(address, pageable.ctypes.data, values.nbytes, runtime.memcpyHostToDevice, 0)


def upload(values: Any, order: Sequence[int] | None = None) -> CudaArray:
    """A copy of a NumPy value on the GPU, laid out in `order` (default: as it is)."""
    values = np.asarray(values)
    order = physical_order(values.shape, values.strides) if order is None else order
    array = allocate(dense_layout(values.shape, values.dtype, order))
    send(array.address, np.asarray(values.transpose(order), order="C"))
    if values.dtype in dtypes.INTEGER and values.size:
        array.bounds = int(values.min()), int(values.max())
    return array


def download(array: CudaArray) -> np.ndarray:
    """A copy in main memory of an array in C order."""
    values = np.empty(array.shape, array.dtype)
    if values.size:
        runtime.memcpy(values.ctypes.data, array.address, values.nbytes, runtime.memcpyDeviceToHost)
    return values


@functools.lru_cache(maxsize=tuning.KEPT_CONSTANTS)
def _constant(data: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> CudaArray:
    array = upload(np.frombuffer(data, dtype).reshape(shape))
    array.writeable = False
    return array


def constant(values: Any) -> CudaArray:
    """A NumPy value on the GPU, to be read only. Small ones are kept, and repeats stay repeats."""
    if values.ndim and 0 in values.strides and values.size > 1:
        distinct = values[tuple(slice(None) if step else slice(1) for step in values.strides)]
        if distinct.size < values.size:
            return np.broadcast_to(constant(distinct), values.shape)  # type: ignore[return-value]
    small = values.nbytes <= tuning.KEPT_CONSTANTS
    return _constant(values.tobytes(), values.dtype, values.shape) if small else upload(values)


def check(status: int, name: str) -> None:
    """Raise for the status of a call of the driver or of cuBLAS."""
    if status:
        raise RuntimeError(f"{name} failed on the GPU with status {status}")


@functools.cache
def blas() -> ctypes.CDLL:
    """cuBLAS itself: CuPy's binding refuses to run while a graph is captured."""
    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


class Lane:
    """A stream, and the handles through which the libraries launch on it."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.pointer = stream, ctypes.c_void_p(stream.ptr)

    @functools.cached_property
    def blas(self) -> ctypes.c_void_p:
        handle, size = ctypes.c_void_p(), tuning.BLAS_WORKSPACE_BYTES
        self._workspace = alloc(size)
        check(blas().cublasCreate_v2(ctypes.byref(handle)), "starting cuBLAS")
        check(blas().cublasSetStream_v2(handle, self.pointer), "cuBLAS")
        workspace = ctypes.c_void_p(self._workspace.ptr), ctypes.c_size_t(size)
        check(blas().cublasSetWorkspace_v2(handle, *workspace), "cuBLAS")
        return handle

    @functools.cached_property
    def dnn(self) -> Any:
        import cudnn

        handle = cudnn.create_handle()
        cudnn.set_stream(handle, self.stream.ptr)
        return handle


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # The driver's own calls need a context on each thread.
        runtime.setDevice(0)
        self.lane = Lane(cupy.cuda.Stream.null)
        self.for_graphs = Lane(cupy.cuda.Stream(non_blocking=True))


this_thread = _ThisThread()


@functools.cache
def _compiled(name: str, source: str) -> Any:
    """CuPy keeps the machine code on disk."""
    return cupy.RawKernel(source, name, ("--std=c++17",)).kernel


def kernel(name: str, source: str, grid: tuple[int, int], threads: int, pointers: int, rest: bytes) -> Callable:
    """A function of so many addresses that launches a kernel. Its one argument holds those, and then `rest`."""
    function, pack = ctypes.c_void_p(_compiled(name, source).ptr), struct.Struct(f"{pointers}Q").pack
    shape, byref, text = (*grid, 1, threads, 1, 1, 0), ctypes.byref, ctypes.c_char_p

    def launch(*addresses: int) -> None:
        if status := _launch(function, *shape, this_thread.lane.pointer, byref(text(pack(*addresses) + rest)), None):
            check(status, name)

    launch.__name__ = name
    return launch


def captured(launches: Sequence[tuple[Callable, list[int]]]) -> Callable[[], None]:
    """What replays these launches as one graph. Each is a function and its addresses."""
    usual, lane = this_thread.lane, this_thread.for_graphs
    # A handle cannot be made during a capture.
    for library in {getattr(function, "library", "stream") for function, _ in launches}:
        getattr(lane, library)
    lane.stream.begin_capture()
    try:
        this_thread.lane = lane
        for function, addresses in launches:
            function(*addresses)
    finally:
        this_thread.lane = usual
        graph = lane.stream.end_capture()

    # The graph writes the lane's workspace, which would otherwise end with this thread.
    def replay(keep: Lane = lane) -> None:
        graph.launch(cupy.cuda.Stream.null)

    return replay
