"""Writing the files that `torch.load` opens. `reading.py` describes the formats."""

import collections
import io
import math
import pickle
import struct
import zipfile
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from autodiff import devices
from autodiff.core import Tensor
from autodiff.core.tensor import own_attributes
from autodiff.ops.memory import put_in_order
from autodiff.ops.namespace import UntypedStorage
from autodiff.parameter import Buffer, Parameter
from autodiff.serialization import tensor_files
from autodiff.serialization.pickles import layers, names
from autodiff.sparse.tensor import SparseTensor

# Each storage starts at a multiple of this, so that it can be mapped.
_ALIGNMENT = 64


class _Global:
    """One of PyTorch's names, to be written without importing it."""

    def __init__(self, path: str) -> None:
        self.module, _, self.name = path.rpartition(".")

    def __call__(self) -> None:
        """A pickler insists that what it is to call can be called."""


class _Storage(NamedTuple):
    key: str
    array: Any
    location: str


def _c_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(length or 1 for length in shape[axis + 1 :]) for axis in range(len(shape)))


def _layout(tensor: Tensor) -> tuple[Any, int, tuple[int, ...]]:
    """The array to store in C order for a tensor, and the tensor's offset and strides in that, in elements."""
    array = tensor._values("save")
    if tensor._recipe is not None and type(array) is np.ndarray:
        put_in_order(tensor)
        array, whole = tensor._array, tensor._storage.array  # type: ignore[union-attr]
        is_plain_view = whole.dtype == array.dtype and whole.flags.c_contiguous and min(array.strides, default=0) >= 0
        if is_plain_view and np.may_share_memory(array, whole):
            offset = (array.ctypes.data - whole.ctypes.data) // array.itemsize
            strides = tuple(stride // array.itemsize for stride in array.strides)
            return whole, offset, _c_strides(array.shape) if array.flags.c_contiguous else strides
    return np.asarray(array) if isinstance(array, np.generic) else array, 0, _c_strides(array.shape)


class _Pickling:
    """What a pickler needs, in order to write our tensors and classes as PyTorch's. `storages` is filled as it goes."""

    def __init__(self, file: BinaryIO, protocol: int, is_legacy: bool) -> None:
        super().__init__(file, protocol)  # type: ignore[call-arg]
        self.storages: dict[Any, _Storage] = {}
        self._is_legacy, self._globals, self._in_numpy_value = is_legacy, {}, False  # type: ignore[var-annotated]

    def _global(self, path: str) -> _Global:
        return self._globals.setdefault(path, _Global(path))

    def save(self: Any, value: Any, *args: Any, **kwargs: Any) -> None:
        kind = type(value)
        if kind in (str, int, float, tuple, list, dict):
            pass
        elif isinstance(value, np.ndarray | np.generic) and not self._in_numpy_value:
            self._in_numpy_value = True  # so its dtype stays NumPy's
            try:
                return super().save(value, *args, **kwargs)  # type: ignore[misc]
            finally:
                self._in_numpy_value = False
        elif isinstance(value, np.dtype) and not self._in_numpy_value and value.name in names.STORAGES:
            return self.save(self._global(f"torch.{value.name}"))
        elif value is Parameter:
            return self.save(self._global("torch.nn.parameter.Parameter"))
        elif kind is _Global and id(value) not in self.memo:
            self.write(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
            return self.memoize(value)
        elif callable(value) and (path := names.pytorchs(value)):
            return self.save(self._global(".".join(path)))
        return super().save(value, *args, **kwargs)  # type: ignore[misc]

    def _stored(self, array: Any, device: Any) -> _Storage:
        """Arrays that are all of one piece of memory, in whatever shape, are stored once."""
        is_run = type(array) is np.ndarray and array.flags.c_contiguous and array.size
        identity = (array.ctypes.data, array.size, array.dtype) if is_run else id(array)
        return self.storages.setdefault(identity, _Storage(str(len(self.storages)), array, str(device)))

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, UntypedStorage):
            value = self._stored(value._bytes._values("save"), value.device)
        if type(value) is not _Storage:
            return None
        name = names.STORAGES.get(value.array.dtype.name)
        kind = self._global(f"torch.{name or 'storage.UntypedStorage'}")
        count = value.array.size if name else value.array.nbytes
        return ("storage", kind, value.key, value.location, count, None)[: 5 + self._is_legacy]

    def _plain_tensor(self, tensor: Tensor, requires_grad: bool) -> tuple[_Global, tuple]:
        dtype, shape = tensor._array.dtype, tuple(tensor.shape)
        if dtype.name not in (*names.STORAGES, "uint16", "uint32", "uint64"):
            raise TypeError(f"save: PyTorch has no tensors of {dtype}; convert them to float64")
        named = self._global(f"torch.{dtype.name}")
        if tensor.device.type == "meta":
            arguments: tuple = named, shape, _c_strides(shape), requires_grad
            return self._global("torch._utils._rebuild_meta_tensor_no_storage"), arguments
        array, offset, strides = _layout(tensor)
        storage = self._stored(array, tensor.device)
        arguments = storage, offset, shape, strides, requires_grad, collections.OrderedDict()
        if dtype.name in names.STORAGES:
            return self._global("torch._utils._rebuild_tensor_v2"), arguments
        return self._global("torch._utils._rebuild_tensor_v3"), (*arguments, named)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, devices.device):
            return devices.device, (value.type,) if value.index is None else (value.type, value.index)
        if isinstance(value, devices.layout):
            return self._global("torch.serialization._get_layout"), (str(value),)
        if isinstance(value, SparseTensor):
            parts = *value._parts().values(), value._values(), value.size()
            parts += (value.is_coalesced(),) if value.is_sparse else ()
            return self._global("torch._utils._rebuild_sparse_tensor"), (value.layout, parts)
        if extra := layers.extra_attributes(value):
            function, arguments, state, *rest = value.__reduce_ex__(2)
            return function, arguments, extra | state if type(state) is dict else state, *rest
        if not isinstance(value, Tensor) or _has_own_reduction(type(value)):
            return NotImplemented
        state = own_attributes(value)
        if type(value) is Parameter:
            arguments = value.detach(), value.requires_grad, collections.OrderedDict(), *([state] if state else [])
            return self._global("torch._utils._rebuild_parameter" + "_with_state" * bool(state)), arguments
        function, arguments = self._plain_tensor(value, value.requires_grad)
        kind = Tensor if type(value) is Buffer else type(value)
        if kind is Tensor and not state:
            return function, arguments
        state = state if kind.__getstate__ is Tensor.__getstate__ else value.__getstate__()
        return self._global("torch._tensor._rebuild_from_type_v2"), (function, kind, arguments, state)


def _has_own_reduction(kind: type) -> bool:
    return kind.__reduce__ is not Tensor.__reduce__ or kind.__reduce_ex__ is not Tensor.__reduce_ex__


class _Stream:
    """A file as `zipfile` is to see it: one that starts here, and in which it never goes back."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.written = file, 0

    def write(self, content: Any) -> int:
        tensor_files.write_all(self._file, content)
        self.written += len(content)
        return len(content)

    def flush(self) -> None:
        pass


def _write_record(archive: zipfile.ZipFile, stream: _Stream, name: str, array: Any) -> None:
    entry = zipfile.ZipInfo(f"archive/{name}")
    entry.file_size, is_large = array.nbytes, array.nbytes > 2**30
    # The header has 30 bytes, the name, a field of 20 for large sizes, and a field that is there to align what follows.
    padding = -(stream.written + 30 + len(entry.filename) + 20 * is_large + 4) % _ALIGNMENT
    entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
    with archive.open(entry, "w", force_zip64=is_large) as record:
        for chunk in tensor_files.chunks(array):
            record.write(chunk.view(np.uint8).data)


def write(file: BinaryIO, obj: Any, pickle_module: Any, protocol: int, is_legacy: bool) -> None:
    """Write any object that can be pickled, with its tensors from where they lie."""
    # Only the pickler that is written in Python can write a name that it cannot import. dill's derives from it.
    base = pickle._Pickler if pickle_module is pickle else pickle_module.Pickler
    if not issubclass(base, pickle._Pickler):
        raise TypeError(f"save: pickle_module must be pickle or dill, not {pickle_module.__name__}")
    pickler = type("Pickler", (_Pickling, base), {})(pickled := io.BytesIO(), protocol, is_legacy)
    pickler.dump(obj)
    storages, stream = list(pickler.storages.values()), _Stream(file)
    if is_legacy:
        machine = {"protocol_version": names.LEGACY_VERSION, "little_endian": True}
        for value in (names.MAGIC_NUMBER, names.LEGACY_VERSION, machine):
            stream.write(pickle.dumps(value, protocol))
        stream.write(pickled.getvalue() + pickle.dumps([storage.key for storage in storages], protocol))
        for storage in storages:
            stream.write(pickler.persistent_id(storage)[4].to_bytes(8, "little"))
            for chunk in tensor_files.chunks(storage.array):
                stream.write(chunk.tobytes())
        return
    records = {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}
    with zipfile.ZipFile(stream, "w") as archive:  # type: ignore[call-overload]
        for name, content in records.items():
            _write_record(archive, stream, name, np.frombuffer(content, np.uint8))
        for storage in storages:
            _write_record(archive, stream, f"data/{storage.key}", storage.array)
