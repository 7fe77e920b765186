"""The memory behind a tensor as bytes, and tensors that are laid over given memory.

A tensor that is no view counts as being in C order, so whatever shows its memory first moves it to that order.
"""

import bisect
import math
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.lib import stride_tricks

from autodiff import devices, dtypes, kernels
from autodiff.core import Storage, Tensor, refresh, storage_of, wrap, writes
from autodiff.devices import Device, MemoryFormat
from autodiff.dtypes import DType
from autodiff.errors import DtypeError, InputError
from autodiff.kernels import DeviceArray
from autodiff.kernels.buffers import dense_strides, extent
from autodiff.ops.declare import Sizes, method, sizes
from autodiff.ops.memory import before_unnoted_write, put_in_order
from autodiff.ops.shape import views
from autodiff.ops.shape.mapping import mapped
from autodiff.ops.shape.stride_tricks import as_strided
from autodiff.ops.tensors.creation import as_tensor, from_numpy, new_shape, tensor, zeros

__all__ = ["TypedStorage", "UntypedStorage", "asarray", "empty_permuted", "empty_strided", "from_file", "frombuffer"]


def _address(array: Any) -> int:
    return array.address if isinstance(array, DeviceArray) else array.ctypes.data


def settled(x: Tensor, asker: str) -> Storage:
    """A tensor's storage, whose memory stays where it is from now on."""
    refresh(x)
    if x._trace is not None:
        raise RuntimeError(f"{asker}: a tensor that a transform is tracing has no memory of its own")
    x._values(asker)
    put_in_order(x)
    return storage_of(x)


def _twin(array: Any, external: bool = False) -> Tensor:
    """A tensor on memory that others share. Writes are noted by the memory, so the tape hears of them all."""
    twin = wrap(array)
    twin._storage = Storage(twin, plain=not external, external=external)
    twin._storage.has_twin = True
    return twin


def _reread(flat: Any, dtype: np.dtype) -> Any:
    """A contiguous vector as one of another dtype, without the bytes that fill no element."""
    count = flat.nbytes // dtype.itemsize
    if isinstance(flat, DeviceArray):
        return flat.at(0, (count,), (dtype.itemsize,), dtype)
    values = flat.view(np.uint8)[: count * dtype.itemsize].view(dtype)
    if not values.flags.aligned:  # no kernel could read it, and a write to a copy would be lost
        values = values.copy()
        values.flags.writeable = False
    return values


class UntypedStorage:
    """A run of bytes that tensors lie on. Make one of a given number of zeros, or of a sequence of bytes."""

    def __init__(self, size: int | Sequence[int] = 0, *, device: Device = None) -> None:
        self._own = (tensor if isinstance(size, Sequence) else zeros)(size, dtype=dtypes.uint8, device=device)

    @staticmethod
    def _on(flat: Tensor) -> "UntypedStorage":
        storage = object.__new__(UntypedStorage)
        storage._own = flat
        return storage

    @property
    def _bytes(self) -> Tensor:
        return self._own

    @staticmethod
    def from_file(filename: str | os.PathLike, shared: bool = False, nbytes: int = 0) -> "UntypedStorage":
        """The first `nbytes` of a file, mapped into memory. Writes reach the file, which may grow, only if `shared`."""
        with open(filename, "a+b" if shared else "rb") as file:
            if (length := os.fstat(file.fileno()).st_size) < nbytes:
                if not shared:
                    raise InputError(f"from_file: {filename} has {length} bytes, and {nbytes} were asked for")
                file.truncate(nbytes)
            if not nbytes:
                return UntypedStorage()
            guarded = None if shared else mapped(file, wanted=True)
            access = mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY
            memory = guarded or mmap.mmap(file.fileno(), nbytes, access=access)
        if shared:
            return UntypedStorage._on(frombuffer(memory, dtype=dtypes.uint8))
        return _PrivateFile(_Pieces(memory), range(nbytes))

    def nbytes(self) -> int:
        """The number of bytes."""
        return len(self._bytes)

    size = __len__ = nbytes
    device = property(lambda self: self._bytes.device, doc="Where the bytes are.")
    # Storages on the same memory have the same number here.
    _cdata = property(lambda self: id(kernels.owner(self._bytes._array)))

    def element_size(self) -> int:
        """1."""
        return 1

    def data_ptr(self) -> int:
        """The address of the first byte."""
        return data_ptr(self._bytes)

    def is_shared(self) -> bool:
        """Whether other processes can share the memory."""
        return self._bytes.is_shared()

    def untyped(self) -> "UntypedStorage":
        """The bytes: this storage itself."""
        return self

    def __getitem__(self, key: int | slice) -> Any:
        return UntypedStorage._on(self._bytes[_unstepped(key)]) if isinstance(key, slice) else self._bytes[key].item()

    def __setitem__(self, key: int | slice, value: int) -> None:
        self._bytes[key] = value

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def tolist(self) -> list:
        """The elements, as numbers."""
        return self._bytes.tolist()

    def fill_(self, value: Any) -> Self:
        """Set every element."""
        self._bytes.fill_(value)
        return self

    def copy_(self, source: "UntypedStorage", non_blocking: bool = False) -> Self:
        """Overwrite the elements with those of another storage of this size."""
        self._bytes.copy_(source._bytes.view(self._bytes.shape))
        return self

    def clone(self) -> "UntypedStorage":
        """A copy."""
        return self._on(self._bytes.clone())

    def _new_shared(self, size: int, *, device: Device = None) -> "UntypedStorage":
        """Room for a batch. Data loaders move a batch between processes wherever it lies."""
        return self._on(self._bytes.new_zeros(size, device=device))


def _unstepped(key: slice) -> slice:
    if key.step not in (None, 1):
        raise InputError(f"a slice of a storage cannot have a step, got {key.step}")
    return key


class TypedStorage(UntypedStorage):
    """What `storage()` gives: a storage whose elements are numbers of one dtype."""

    @staticmethod
    def _on(flat: Tensor) -> "TypedStorage":
        storage = object.__new__(TypedStorage)
        storage._own = flat
        return storage

    dtype = property(lambda self: self._bytes.dtype, doc="The type of the elements.")

    def nbytes(self) -> int:
        return self._bytes.nbytes

    def element_size(self) -> int:
        """The bytes that one element takes."""
        return self._bytes.element_size()

    def untyped(self) -> UntypedStorage:
        """The same memory as bytes."""
        return UntypedStorage._on(vector_on(self, dtypes.uint8))


class _Pieces:
    """Gives each tensor that is cut from a mapped file an array of its own, since writes are noted by array.

    Otherwise an update of one weight would count as a write to all. Pieces that overlap could then change each other
    unnoticed, so they count as memory that outside code can write.
    """

    def __init__(self, memory: mmap.mmap) -> None:
        self.memory = memory
        self.spans: list[tuple[int, int]] = []
        self.arrays: weakref.WeakValueDictionary[tuple[int, int], np.ndarray] = weakref.WeakValueDictionary()
        self.overlap = False

    def take(self, start: int, stop: int) -> Tensor:
        if (array := self.arrays.get((start, stop))) is None:
            array = self.arrays[start, stop] = np.frombuffer(memoryview(self.memory)[start:stop], np.uint8)
            place = bisect.bisect_left(self.spans, (start, stop))
            neighbours = self.spans[max(place - 1, 0) : place + 1]
            if (start, stop) not in neighbours and start < stop:
                self.spans.insert(place, (start, stop))
                if not self.overlap and any(first < stop and start < end for first, end in neighbours):
                    self.overlap = True
                    writes.finish_readers()
                    for earlier in list(self.arrays.values()):
                        writes.expose(earlier)
        return from_numpy(array) if self.overlap else _twin(array)


class _PrivateFile(UntypedStorage):
    """Part of a mapped file that no write reaches. Tensors on it are as fast as any other."""

    def __init__(self, pieces: _Pieces, span: range) -> None:
        self._pieces, self._span = pieces, span

    @property
    def _bytes(self) -> Tensor:
        return self._pieces.take(self._span.start, self._span.start + len(self._span))

    def nbytes(self) -> int:
        return len(self._span)

    size = __len__ = nbytes
    device = devices.CPU

    def __getitem__(self, key: int | slice) -> Any:
        if isinstance(key, slice):
            return _PrivateFile(self._pieces, self._span[_unstepped(key)])
        return self._pieces.memory[self._span[key]]


def vector_on(storage: UntypedStorage, dtype: np.dtype) -> Tensor:
    """A vector of `dtype` on the whole of a storage."""
    flat = storage._bytes
    return _twin(_reread(flat._array, dtype), settled(flat, "a storage").external)


@method
def untyped_storage(tensor: Tensor) -> UntypedStorage:
    """The bytes that this tensor, and every view of the same memory, lies on."""
    storage = settled(tensor, "untyped_storage")
    whole, storage.has_twin = storage.array, True
    if whole.flags.c_contiguous:
        flat = whole.reshape(-1)
    elif min(whole.strides) < 0:
        raise NotImplementedError("untyped_storage: this tensor is on an array with negative strides; use a clone()")
    else:
        count = extent(whole.shape, whole.strides, whole.itemsize)[1] // whole.itemsize
        is_host = type(whole) is np.ndarray
        run = (count,), (whole.itemsize,)
        flat = stride_tricks.as_strided(whole, *run) if is_host else whole.at(0, *run, whole.dtype)
    return UntypedStorage._on(_twin(_reread(flat, dtypes.uint8), storage.external))


@method
def storage(tensor: Tensor) -> TypedStorage:
    """`untyped_storage`, with elements of this tensor's dtype."""
    return TypedStorage._on(vector_on(untyped_storage(tensor), tensor._array.dtype))


method(storage, "_typed_storage")


@method
def storage_offset(tensor: Tensor) -> int:
    """How many elements of the storage come before this tensor's first."""
    if tensor._recipe is None:
        return 0
    whole = settled(tensor, "storage_offset").array
    return (_address(tensor._array) - _address(whole)) // whole.itemsize


@method
def data_ptr(tensor: Tensor) -> int:
    """The first element's address, or 0 if there is none. Write through it only before the tensor's next use."""
    settled(tensor, "data_ptr")
    if tensor.is_meta or not tensor._array.size:
        return 0
    before_unnoted_write([tensor._array])
    return _address(tensor._array)


@method
def is_set_to(tensor: Tensor, other: Tensor) -> bool:
    """Whether two tensors lie on the same elements in the same way."""
    first, second = ((x.shape, x.stride(), x.device, untyped_storage(x)._cdata, data_ptr(x)) for x in (tensor, other))
    return first == second


def _laid_over(flat: Tensor, offset: int, size: Sequence[int], stride: Sequence[int] | None) -> Tensor:
    if stride and tuple(stride) != dense_strides(size):
        return as_strided(flat, size, stride, offset).detach()
    if not 0 <= offset <= offset + math.prod(size) <= len(flat):
        raise InputError(f"a storage of {len(flat)} elements cannot hold shape {tuple(size)} at offset {offset}")
    if len(flat) == math.prod(size):
        return _twin(flat._array.reshape(size), storage_of(flat).external)
    return flat[offset : offset + math.prod(size)].view(size).detach()


@method
def _view_as_dtype(tensor: Tensor, dtype: DType) -> Tensor:
    """The same bytes as numbers of another dtype. If those have another size, the last axis changes its length."""
    dtype, old = dtypes.as_dtype(dtype), tensor._array.dtype
    if dtype == old:
        return tensor.view(tensor.shape)
    memory, array = settled(tensor, "view"), tensor._array
    if tensor._recipe is None and array.ndim == 1 and array.flags.c_contiguous and array.nbytes % dtype.itemsize == 0:
        memory.has_twin = True  # this is how each weight comes from a file
        return _twin(_reread(array, dtype), memory.external)
    flat = vector_on(untyped_storage(tensor), dtype)
    shape, steps, offset = [*tensor.shape], [*tensor.stride()], storage_offset(tensor)
    if dtype.itemsize != old.itemsize:
        in_bytes = [n * old.itemsize for n in (*shape[-1:], offset, *steps[:-1])]
        if not shape or (steps[-1] != 1 and shape[-1] > 1) or any(n % dtype.itemsize for n in in_bytes):
            raise InputError(
                f"view: {old} of shape {tuple(shape)} and strides {tuple(steps)} cannot be read as {dtype}: the last "
                "axis must be contiguous, and its length, the offset and the other strides must fill whole elements"
            )
        shape[-1], offset, *steps[:-1] = (n // dtype.itemsize for n in in_bytes)
        steps[-1] = 1
    return _laid_over(flat, offset, shape, None if tensor.is_contiguous() else steps)


def _check_untracked(tensor: Tensor, name: str) -> None:
    if not tensor.is_leaf:
        raise RuntimeError(f"{name}: this tensor has a history, which would no longer fit it; use a detach() of it")


@method
def set_(
    tensor: Tensor,
    source: UntypedStorage | Tensor | None = None,
    storage_offset: int = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> Tensor:
    """Make this tensor an alias of another tensor, or lay it over a storage; without a source, make it empty."""
    _check_untracked(tensor, "set_")
    if source is None:
        source = tensor.new_zeros(0)
    if getattr(source, "dtype", tensor.dtype) != tensor.dtype:
        raise DtypeError(f"set_: expected a source of {tensor.dtype}, got {source.dtype}")  # type: ignore[union-attr]
    if isinstance(source, Tensor) and size is not None:
        storage_offset, source = storage_offset + source.storage_offset(), untyped_storage(source)
    if not isinstance(source, Tensor):
        flat = vector_on(source, tensor._array.dtype)
        source = flat if size is None else _laid_over(flat, storage_offset, sizes((size,), "set_"), stride)
    tensor.data = source
    return tensor


@method
def as_strided_(
    tensor: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """Make this tensor its own `as_strided`, and return it."""
    return views.change_view(tensor, as_strided, "as_strided_", size, stride, storage_offset)


@method
def resize_(tensor: Tensor, *lengths: Sizes, memory_format: MemoryFormat = None) -> Tensor:
    """Give this tensor any shape, on the elements of its storage from its first on, and return it.

    If those are too few, it moves to new memory that goes on with zeros, and its aliases stay behind.
    """
    shape = new_shape(lengths, None, "resize_")
    if shape == tensor.shape:
        return tensor
    if tensor.requires_grad:
        raise RuntimeError("resize_: a tensor that requires grad cannot be resized; use reshape")
    flat, offset = storage(tensor)._bytes, storage_offset(tensor)
    if (missing := offset + math.prod(shape) - len(flat)) > 0:
        flat, old = flat.new_zeros(len(flat) + missing), flat
        flat[: len(old)] = old
    tensor.data = _laid_over(flat, offset, shape, None)
    return tensor


@method
def resize_as_(tensor: Tensor, the_template: Tensor, memory_format: MemoryFormat = None) -> Tensor:
    """`resize_` to the shape of another tensor."""
    return resize_(tensor, the_template.shape)


def empty_strided(size: Sequence[int], stride: Sequence[int], *, requires_grad: bool = False, **options: Any) -> Tensor:
    """`empty`, with `stride` elements between neighbours on each axis."""
    size, stride = new_shape((), size, "empty_strided"), sizes((stride,), "empty_strided")
    if len(size) != len(stride) or min(stride, default=0) < 0:
        raise InputError(f"empty_strided: expected a stride of at least 0 for each axis of {size}, got {stride}")
    flat = zeros(extent(size, stride, 1)[1], **options)
    return _laid_over(flat, 0, size, stride).requires_grad_(requires_grad)


@method
def new_empty_strided(tensor: Tensor, size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    """`empty_strided`, by default in this tensor's dtype and on its device."""
    given = {name: value for name, value in options.items() if value is not None}
    own: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    return empty_strided(size, stride, **own | given)


def empty_permuted(size: Sequence[int], physical_layout: Sequence[int], **options: Any) -> Tensor:
    """`empty`, with its axes laid out from slowest to fastest in the order `physical_layout`."""
    if sorted(physical_layout) != list(range(len(size))):
        raise InputError(f"empty_permuted: {physical_layout} is no ordering of the axes of shape {size}")
    return empty_strided(size, dense_strides(size, physical_layout), **options)


@method
def dim_order(tensor: Tensor, *, ambiguity_check: bool = False) -> tuple[int, ...]:
    """The axes from slowest to fastest, by `stride()`."""
    if ambiguity_check and tensor.ndim > 1 and (1 in tensor.shape or 0 in tensor.stride()):
        raise RuntimeError(f"dim_order: several orders fit a tensor of shape {tensor.shape}")
    return kernels.physical_order(tensor._array.shape, tensor.stride())


def frombuffer(buffer: Any, *, dtype: DType, count: int = -1, offset: int = 0, requires_grad: bool = False) -> Tensor:
    """A vector of `count` elements (default: all) on the memory of a buffer, from byte `offset` on.

    A write to either shows in both. The tensor is read-only if the buffer is, or if its elements are not aligned.
    """
    dtype, memory = dtypes.as_dtype(dtype), np.frombuffer(buffer, np.uint8)
    room = len(memory) - offset
    wanted = room if count < 0 else count * dtype.itemsize
    if not 0 < wanted <= room <= len(memory) or wanted % dtype.itemsize:
        amount = "whole elements" if count < 0 else f"{count} elements"
        raise InputError(f"frombuffer: {len(memory)} bytes do not hold {amount} of {dtype} from offset {offset} on")
    return from_numpy(_reread(memory[offset : offset + wanted], dtype)).requires_grad_(requires_grad)


def from_file(
    filename: str | os.PathLike,
    shared: bool | None = None,
    size: int = 0,
    *,
    dtype: DType = None,
    device: Device = None,
) -> Tensor:
    """A vector of `size` elements on a mapped file. Writes reach the file only if `shared`."""
    if devices.resolved(device) is not devices.CPU:
        raise InputError(f"from_file: a file is mapped to main memory, not to {device}")
    dtype = dtypes.as_dtype(dtype)
    return vector_on(UntypedStorage.from_file(filename, bool(shared), size * dtype.itemsize), dtype)


def _is_buffer(value: Any) -> bool:
    try:
        return not isinstance(value, np.generic) and memoryview(value) is not None
    except TypeError:
        return False


def asarray(
    obj: Any,
    *,
    dtype: DType = None,
    device: Device = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """A tensor on the memory of a tensor, an array, a storage or a buffer, if that can be; else a copy.

    The bytes of a storage or a buffer are read as `dtype`. `copy` forces a copy if true, and forbids one if false.
    """
    if isinstance(obj, Tensor | np.ndarray):
        shared = as_tensor(obj, device=obj.device if isinstance(obj, Tensor) else "cpu")
    elif isinstance(obj, UntypedStorage):
        shared = vector_on(obj, dtypes.as_dtype(getattr(obj, "dtype", dtype)))
    elif _is_buffer(obj):
        shared = frombuffer(obj, dtype=dtype)
    elif copy is False:
        raise InputError(f"asarray: a {type(obj).__name__} cannot become a tensor without a copy")
    else:
        return tensor(obj, dtype, device, bool(requires_grad))
    result = as_tensor(shared, dtype, device)
    if copy is False and result is not shared:
        raise InputError(
            f"asarray: {shared.dtype} on {shared.device} needs a copy to be {result.dtype} on {result.device}"
        )
    result = result.clone() if copy and result is shared else result
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.requires_grad_() if requires_grad else result.detach()
