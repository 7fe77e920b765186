"""Sharing memory with other libraries, by DLPack."""

from typing import Any

import numpy as np

from autodiff import devices
from autodiff.core import Storage, Tensor, put_in_order, storage_of, wrap, writes
from autodiff.devices import Device
from autodiff.kernels import load
from autodiff.ops.declare import method
from autodiff.ops.tensors.creation import from_numpy

__all__ = ["from_dlpack"]
# DLPack's numbers for kinds of device.
_CPU, _CUDA = 1, 2


@method
def __dlpack_device__(tensor: Tensor) -> tuple[int, int]:
    return _CUDA if tensor.is_cuda else _CPU, 0


@method
def __dlpack__(tensor: Tensor, **options: Any) -> Any:
    if tensor.requires_grad or tensor._trace is not None:
        raise BufferError("exporting this tensor by DLPack would drop its gradient: export its detach()")
    tensor._values("DLPack")
    put_in_order(tensor)
    if tensor.is_cuda and not tensor._array.writeable:
        raise BufferError("a read-only tensor on the GPU cannot be exported by DLPack: export its clone()")
    # From now on outside code can write it, so the tape saves copies, and no work may wait to read it.
    writes.finish_readers()
    storage = storage_of(tensor)
    storage.plain, storage.external, storage.has_twin = False, True, True
    writes.expose(tensor._array)
    return tensor._array.__dlpack__(**options)


def _shared(ext_tensor: Any) -> Tensor:
    if not hasattr(ext_tensor, "__dlpack_device__"):
        raise TypeError(f"from_dlpack: expected an array that supports DLPack, got {type(ext_tensor).__name__}")
    if isinstance(ext_tensor, Tensor) and not ext_tensor.requires_grad:
        return ext_tensor.detach()
    kind, index = ext_tensor.__dlpack_device__()
    if kind != _CUDA:
        return from_numpy(np.from_dlpack(ext_tensor))
    devices.resolved(int(index))
    shared = wrap(load("cuda.numpy_functions").imported(ext_tensor))
    shared._storage = Storage(shared, plain=False, external=True)
    shared._storage.has_twin = True
    return shared


def from_dlpack(ext_tensor: Any, *, device: Device = None, copy: bool | None = None) -> Tensor:
    """A tensor on the memory of another library's array, on the CPU or the GPU: a write to either shows in both.

    It is a copy if `copy` is true, or if it moves to `device`, which `copy=False` forbids.
    """
    shared = _shared(ext_tensor)
    result = shared.to(device, copy=bool(copy))
    if copy is False and result is not shared:
        raise ValueError(f"from_dlpack: an array on {shared.device} cannot move to {device} without a copy")
    return result
