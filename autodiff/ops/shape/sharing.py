"""Memory that several processes share."""

import gc
import mmap
import os
import sys
import tempfile
import weakref
from typing import Any

import numpy as np

from autodiff.conventions import pytorch
from autodiff.core import Storage, Tensor, replay, writes
from autodiff.core.storage import steps_of
from autodiff.ops.declare import method
from autodiff.ops.shape.storages import settled
from autodiff.ops.tensors.creation import from_numpy


class _SharedFile(mmap.mmap):
    """A mapped file without a name. A forked child inherits it, and any other process is sent its `descriptor`."""

    descriptor: int


def _mapped(descriptor: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    memory = _SharedFile(descriptor, 0)
    memory.descriptor = descriptor
    weakref.finalize(memory, os.close, descriptor)
    return np.ndarray(shape, dtype, memory)


def _new_file(nbytes: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("tapegrad")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, max(nbytes, 1))
    return descriptor


def _file_of(tensor: Tensor) -> _SharedFile | None:
    memory: Any = tensor._array
    while isinstance(memory, np.ndarray):
        memory = memory.base
    return memory if isinstance(memory, _SharedFile) else None


@method
def is_shared(tensor: Tensor) -> bool:
    """Whether `share_memory_` has moved this tensor's memory. As in PyTorch, true of any tensor on the GPU."""
    return tensor.is_cuda or _file_of(tensor) is not None


def _aliases(tensor: Tensor) -> list[Tensor]:
    """Every tensor on this one's storage. Nothing lists them, and the heap is searched only if there are others."""
    if sys.getrefcount(tensor._storage) <= 2:  # the tensor's reference, and the argument
        return [tensor]
    return [x for x in gc.get_referrers(tensor._storage) if isinstance(x, Tensor) and x._storage is tensor._storage]


@method
def share_memory_(tensor: Tensor) -> Tensor:
    """Move this tensor and its views to memory that child processes share, and return it.

    A write then shows in every process that inherits the tensor, or is sent it by `multiprocessing`.
    """
    if not tensor.is_cpu or is_shared(tensor):
        return tensor
    old = settled(tensor, "share_memory_").array
    writes.finish_readers()
    array = _mapped(_new_file(old.nbytes), old.shape, old.dtype)
    array[...] = old
    writes.expose(array)
    for alias in _aliases(tensor):
        alias._array = replay(array, steps_of(alias._recipe))
        send_by_descriptor(type(alias))
    storage: Storage = tensor._storage  # type: ignore[assignment]
    storage.array, storage.plain, storage.external, storage.has_twin = array, False, True, True
    return tensor


def send_by_descriptor(cls: type) -> None:
    """Let `multiprocessing` send tensors of this class without a copy, if they are shared."""
    from multiprocessing.reduction import ForkingPickler

    for sent in (cls, Tensor):
        ForkingPickler.register(sent, _reduce)
    ForkingPickler.register(_SharedFile, _reduce_file)


def _reduce_file(memory: _SharedFile) -> tuple:
    """A pickle holds each object once, so the views of a tensor share one descriptor, as a new process needs."""
    if sys.platform == "win32":
        raise NotImplementedError("on Windows, a shared tensor cannot be sent to another process: send a clone() of it")
    from multiprocessing import reduction

    return _received_file, (reduction.DupFd(memory.descriptor),)


def _received_file(sent: Any) -> Any:
    return _mapped(sent.detach(), (0,), np.dtype(np.uint8)).base


def _reduce(tensor: Tensor) -> Any:
    """How `multiprocessing` pickles a tensor: a shared one as its file and its place there."""
    from multiprocessing import context, reduction

    if pytorch.shares_arguments and context.get_spawning_popen() and hasattr(reduction, "DupFd"):
        share_memory_(tensor)
    if (memory := _file_of(tensor)) is None:
        return tensor.__reduce_ex__(4)
    if not hasattr(reduction, "DupFd"):
        raise NotImplementedError("on Windows, a tensor in shared memory cannot be sent to another process")
    array = tensor._array
    offset = array.ctypes.data - np.frombuffer(memory, np.uint8).ctypes.data
    place = array.shape, array.dtype, offset, array.strides, array.flags.writeable
    requires_grad = tensor.requires_grad and tensor.is_leaf
    return _received, (type(tensor), memory, place, requires_grad), dict(vars(tensor))


def _received(cls: type, memory: _SharedFile, place: tuple, requires_grad: bool) -> Tensor:
    shape, dtype, offset, strides, is_writable = place
    array = np.ndarray(shape, dtype, memory, offset, strides)
    array.flags.writeable = is_writable
    tensor = from_numpy(array)
    tensor.__class__ = cls
    send_by_descriptor(cls)
    return tensor.requires_grad_(requires_grad)
