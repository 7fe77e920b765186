"""Sharing memory with other libraries, by DLPack."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from autodiff import devices, dtypes
from autodiff.core import Storage, Tensor, storage_of, wrap, writes
from autodiff.devices import Device
from autodiff.errors import InputError
from autodiff.kernels import load
from autodiff.ops.declare import method
from autodiff.ops.memory import put_in_order
from autodiff.ops.tensors.creation import from_numpy

__all__ = ["from_dlpack", "to_dlpack"]
# DLPack's numbers for kinds of device.
_CPU, _CUDA = 1, 2
# And for two kinds of number. NumPy knows no bfloat16, which therefore passes through it labelled as uint16.
_UNSIGNED, _BFLOAT = 1, 4
# By a capsule's name, where its `DLDataType` lies: after a pointer, a device and a rank, and in the newer form also
# after a version, two more pointers and flags.
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_TYPE_OFFSETS = {b"dltensor": _POINTER + 12, b"dltensor_versioned": 3 * _POINTER + 28}
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_contents_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabel(capsule: Any, old: int, new: int) -> bool:
    """Change the kind of a fresh capsule's numbers if they have 16 bits and are of the `old` one, and say if so."""
    if (name := _name_of(capsule)) not in _TYPE_OFFSETS:
        return False
    kind_and_bits = (ctypes.c_uint8 * 2).from_address(_contents_of(capsule, name) + _TYPE_OFFSETS[name])
    if matches := [*kind_and_bits] == [old, 16]:
        kind_and_bits[0] = new
    return matches


class _ForNumpy:
    """Another library's array in main memory, which gives its bfloat16 as uint16."""

    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat16 = source, False
        self.__dlpack_device__ = source.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        self.is_bfloat16 = _relabel(capsule, _BFLOAT, _UNSIGNED)
        return capsule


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
    if tensor.dtype != dtypes.bfloat16:
        return tensor._array.__dlpack__(**options)
    capsule = tensor._array.view(np.uint16).__dlpack__(**options)
    _relabel(capsule, _UNSIGNED, _BFLOAT)
    return capsule


def to_dlpack(tensor: Tensor) -> Any:
    """A capsule on a tensor's memory, which one `from_dlpack` of any library may take. It carries no gradient."""
    return __dlpack__(tensor.detach())


class _Capsule:
    """A bare capsule as an array that supports DLPack."""

    def __init__(self, capsule: Any) -> None:
        if (name := _name_of(capsule)) not in _TYPE_OFFSETS:
            raise InputError("from_dlpack: this capsule holds no array, or has been used already")
        # The device lies just before the rank, and that before the type.
        device = (ctypes.c_int32 * 2).from_address(_contents_of(capsule, name) + _TYPE_OFFSETS[name] - 12)
        self.capsule, self.device, self.is_old = capsule, tuple(device), name == b"dltensor"

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple:
        return self.device


def _shared(ext_tensor: Any) -> Tensor:
    if type(ext_tensor).__name__ == "PyCapsule":
        ext_tensor = _Capsule(ext_tensor)
    if not hasattr(ext_tensor, "__dlpack_device__"):
        raise TypeError(f"from_dlpack: expected an array that supports DLPack, got {type(ext_tensor).__name__}")
    if isinstance(ext_tensor, Tensor) and not ext_tensor.requires_grad:
        return ext_tensor.detach()
    kind, index = ext_tensor.__dlpack_device__()
    if kind != _CUDA:
        array = np.from_dlpack(source := _ForNumpy(ext_tensor))
        if isinstance(ext_tensor, _Capsule) and ext_tensor.is_old:
            # NumPy takes the old form for read-only, but only memory that may be written is exported in it.
            layout = array.__array_interface__ | {"data": (array.ctypes.data, False)}
            array = np.asarray(SimpleNamespace(__array_interface__=layout, source=array))
        return from_numpy(array.view(dtypes.bfloat16) if source.is_bfloat16 else array)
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
        raise InputError(f"from_dlpack: an array on {shared.device} cannot move to {device} without a copy")
    return result
