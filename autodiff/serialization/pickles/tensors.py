"""The tensors in PyTorch's pickles.

A pickle refers to each storage by a persistent id, and makes each tensor by calling a function such as
`torch._utils._rebuild_tensor_v2` with a storage, an offset, a shape and strides. `Rebuilder` has our forms of these.
"""

import math
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from autodiff import devices, dtypes
from autodiff.core import Tensor, wrap
from autodiff.ops.namespace import Size, TypedStorage, as_strided
from autodiff.ops.reduce.sorting import ValuesIndices
from autodiff.overrides.subclasses import retyped
from autodiff.parameter import Parameter
from autodiff.serialization.pickles import names
from autodiff.serialization.pickles.unpickler import Unpickler, add_attributes, modern_name, require
from autodiff.serialization.sources import LoadError, placed_tensor, typed
from autodiff.sparse.construction import from_parts

_FLOAT8 = {
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e8m0fnu": "F8_E8M0",
}  # fmt: skip
_DTYPES = [*names.STORAGES, "uint16", "uint32", "uint64"]
# Kinds of tensors that we lack, by a part of the names that make them, and what to do in PyTorch before saving.
_LACKING = {"sparse": "to_dense()", "qtensor": "dequantize()", "QInt": "dequantize()"}
_LACKING |= {"QUInt": "dequantize()", "nested": "unbind()", "complex32": "to(torch.complex64)"}


class StorageType(NamedTuple):
    """What a name such as `torch.FloatStorage` stands for."""

    dtype: np.dtype


class Stored(TypedStorage):
    """One storage of a file: its bytes, the dtype that the file gives it, and the tensors on it, by their dtype."""

    def __init__(self, content: np.ndarray, element: np.dtype, location: str, byte_order: Any = "<") -> None:
        self.content, self.element, self.location, self.byte_order = content, element, location, byte_order
        self.bases: dict[np.dtype, Tensor] = {}

    def base(self, dtype: np.dtype, shape: tuple[int, ...] | None, map_location: Any) -> Tensor:
        """The tensor that holds all of the storage. If it is new, it takes `shape`, or is a vector."""
        if dtype not in self.bases:
            array = typed(self.content, _FLOAT8.get(dtype.name) or dtype.newbyteorder(self.byte_order))
            array = array if shape is None else array.reshape(shape)
            self.bases[dtype] = placed_tensor(array, self.location, map_location)
        return self.bases[dtype]

    @property
    def _bytes(self) -> Tensor:
        return self.base(self.element, None, None).detach().view(-1)


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _counts(values: Any) -> tuple[int, ...]:
    is_valid = isinstance(values, tuple | list) and len(values) <= 64 and all(map(_is_count, values))
    require(is_valid, "a tensor has a shape or strides that are negative, or no whole numbers")
    return tuple(values)


def _is_c_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    step = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != step:
            return False
        step *= length
    return True


class Rebuilder:
    """Makes the tensors of one file. `names` is the allow-list that it adds."""

    def __init__(self, map_location: Any) -> None:
        self.map_location = map_location
        self.spend: Callable[[int], None] = lambda amount: None
        self.call: Callable[[Any, Any], Any] = lambda function, arguments: function(*arguments)
        calls: dict[str, Callable] = {
            "_utils._rebuild_tensor": self.tensor,
            "_utils._rebuild_tensor_v2": self.tensor,
            "_utils._rebuild_tensor_v3": self._tensor_of_dtype,
            "_utils._rebuild_parameter": self._parameter,
            "_utils._rebuild_parameter_with_state": self._parameter,
            "_utils._rebuild_meta_tensor_no_storage": self._meta_tensor,
            "_utils._rebuild_device_tensor_from_cpu_tensor": self._from_other_device,
            "_utils._rebuild_device_tensor_from_numpy": self._from_other_device,
            "_utils._rebuild_sparse_tensor": self._sparse_tensor,
            "serialization._get_layout": self._layout,
            "_tensor._rebuild_from_type_v2": self._with_class,
            "_tensor._rebuild_from_type": self._with_class,
        }
        self.names: dict[str, tuple[Any, Callable | None]] = {f"torch.{key}": (f, f) for key, f in calls.items()}
        self.names |= {
            "torch.Tensor": (Tensor, None),
            "torch.nn.parameter.Parameter": (Parameter, self._parameter),
            "torch.Size": (Size, lambda lengths: Size(_counts(lengths))),
            "torch.device": (devices.device, self._device),
            "torch.storage.UntypedStorage": (StorageType(dtypes.uint8), None),
        }
        public = vars(sys.modules["autodiff"])  # whose dtypes are other objects under the alias
        self.names |= {f"torch.{name}": (public.get(name, np.dtype(name)), None) for name in [*_DTYPES, *_FLOAT8]}
        for name, storage in names.STORAGES.items():
            self.names[f"torch.{storage}"] = self.names[f"torch.cuda.{storage}"] = StorageType(np.dtype(name)), None

    def tensor(
        self,
        stored: Any,
        offset: Any,
        shape: Any,
        strides: Any,
        requires_grad: Any = False,
        hooks: Any = None,
        flags: Any = None,
        dtype: Any = None,
    ) -> Tensor:
        """A tensor on a storage, once it is sure to lie inside it."""
        shape, strides = _counts(shape), _counts(strides)
        require(type(stored) is Stored and _is_count(offset) and len(shape) == len(strides), "a tensor is malformed")
        dtype = stored.element if dtype is None else dtype
        count, available = math.prod(shape), len(stored.content) // dtype.itemsize
        require(math.prod(filter(None, shape)) < 2**58, "a tensor has more elements than can be counted")
        end = offset + 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        require(not count or end <= available, f"a tensor of shape {shape} reaches beyond its {available} values")
        is_whole = count == available and _is_c_order(shape, strides)
        if (is_new := dtype not in stored.bases) and stored.bases:
            self.spend(4 * len(stored.content))
        base = stored.base(dtype, shape if is_whole else None, self.map_location)
        if not count:
            tensor = base.detach().new_empty(shape)
        elif is_whole and base.shape == shape:
            tensor = base if is_new else base.detach()
        else:
            strides = tuple(stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True))
            tensor = as_strided(base.detach(), shape, strides, offset).detach()
        # PyTorch can leave the values as they are, and mark a tensor as their conjugate or their negative.
        for flag, apply in (("conj", Tensor.conj), ("neg", Tensor.neg)):
            if flags and flags.get(flag):
                self.spend(count * dtype.itemsize)
                tensor = apply(tensor)
        return tensor.requires_grad_(requires_grad is True)

    def _dtype(self, named: Any) -> np.dtype:
        require(isinstance(named, np.dtype | dtypes.StandIn), "a tensor has no dtype")
        require(named.name in _DTYPES or named.name in _FLOAT8, "a tensor has no dtype")
        return np.dtype(named.name)

    def _tensor_of_dtype(self, *arguments: Any) -> Tensor:
        stored, offset, shape, strides, requires_grad, hooks, dtype, flags = (*arguments, None)[:8]
        return self.tensor(stored, offset, shape, strides, requires_grad, hooks, flags, self._dtype(dtype))

    def _parameter(self, data: Any = None, requires_grad: Any = True, hooks: Any = None, state: Any = None) -> Tensor:
        require(data is None or isinstance(data, Tensor), "a parameter holds no tensor")
        if data is not None and not data._array.flags.writeable and not getattr(data, "is_meta", False):
            self.spend(data.nbytes)  # it is expanded, and a parameter copies that
        parameter = Parameter(data, bool(requires_grad))
        add_attributes(parameter, state)
        return parameter

    def _meta_tensor(self, dtype: Any, shape: Any, strides: Any, requires_grad: Any) -> Tensor:
        empty = wrap(np.empty(0, self._dtype(dtype))).to("meta")
        return empty.new_empty(_counts(shape)).requires_grad_(requires_grad is True)

    def _layout(self, name: Any) -> devices.layout:
        known = {str(layout): layout for layout in devices.layout}
        require(type(name) is str and name in known, "a tensor has an unknown layout")
        return known[name]

    def _sparse_tensor(self, layout: Any, data: Any) -> Tensor:
        """`data` has the tensors of indices, the values, the shape, and in newer files whether COO is coalesced."""
        count = 2 if layout is devices.sparse_coo else 3
        is_valid = type(data) is tuple and len(data) > count and all(type(x) is Tensor for x in data[:count])
        require(is_valid and isinstance(layout, devices.layout), "a sparse tensor is malformed")
        self.spend(16 * sum(x.numel() for x in data[:count]))  # expanded indices are copied in full
        try:
            return from_parts(layout, data[:count], _counts(data[count]), data[-1] is True)
        except NotImplementedError as error:
            raise LoadError(f"holds a sparse tensor that tapegrad lacks ({error}); save its to_sparse()") from error

    def _from_other_device(self, data: Any, dtype: Any, location: Any, requires_grad: Any) -> Tensor:
        """A tensor from a device whose memory PyTorch cannot reach, such as a TPU."""
        require(isinstance(data, Tensor | np.ndarray), "a tensor has no values")
        self.spend(2 * data.nbytes)
        array = np.asarray(data.detach().cpu() if isinstance(data, Tensor) else data).astype(self._dtype(dtype))
        tensor = placed_tensor(array, location if type(location) is str else "cpu", self.map_location)
        return tensor.requires_grad_(requires_grad is True)

    def _with_class(self, function: Any, kind: Any, arguments: Any, state: Any) -> Tensor:
        """A tensor that has attributes, or is of a subclass."""
        tensor = self.call(function, arguments)
        require(isinstance(tensor, Tensor) and isinstance(kind, type) and issubclass(kind, Tensor), "it has no tensor")
        retyped(tensor, kind)
        if hasattr(kind, "__setstate__"):
            tensor.__setstate__(state)
        else:
            add_attributes(tensor, state)
        return tensor

    def _device(self, kind: Any, index: Any = None) -> devices.device:
        require(type(kind) is str and (index is None or _is_count(index)), "a device has no name")
        return devices.device(kind, index)

    def set_old_state(self, parameter: Any, state: Any) -> None:
        """Before version 0.4, an empty parameter was given (data, grad, hooks, requires_grad, volatile)."""
        require(type(state) is tuple and len(state) == 5, "a parameter has an unknown state")
        parameter.requires_grad = False
        parameter.data = self._parameter(state[0], False)
        parameter.requires_grad = bool(state[3])


def _check_not_lacking(module: str, name: str) -> None:
    for part, advice in _LACKING.items():
        if names.is_pytorchs(module) and part in f"{module}.{name}" and not module.startswith("torch.nn"):
            raise LoadError(
                f"names {module[:99]}.{name[:99]}, for a kind of tensor that tapegrad lacks. In PyTorch, call "
                f"{advice} on such tensors, and save them again"
            )


class TensorUnpickler(Unpickler):
    """The unpickler with an allow-list, to which PyTorch's tensors, dtypes, sizes and devices are added."""

    def __init__(self, file: Any, size: float, rebuilder: Rebuilder, **options: Any) -> None:
        super().__init__(file, size, **options)
        self.names |= rebuilder.names
        self._rebuilder, rebuilder.spend, rebuilder.call = rebuilder, self.spend, self.call

    def users_global(self, module: str, name: str) -> Any:
        """A user allows our `nn.Linear`, and the file names PyTorch's."""
        _check_not_lacking(module, name)
        if (found := super().users_global(module, name)) is None and self.users_names and names.is_pytorchs(module):
            counterpart = names.ours(module, name)
            return next((value for value in self.users_names.values() if value is counterpart), None)
        return found

    def build(self, target: Any, state: Any) -> None:
        """As the base class does, and also for the oldest parameters."""
        if type(target) is Parameter:
            self._rebuilder.set_old_state(target, state)
        else:
            require(not isinstance(target, Tensor), "its pickle changes a tensor")
            super().build(target, state)


def trusting_unpickler(file: Any, rebuilder: Rebuilder, pickle_module: Any, **options: Any) -> Any:
    """An unpickler that imports and runs whatever the file names, with our classes in the place of PyTorch's."""

    class Trusting(pickle._Unpickler if pickle_module is pickle else pickle_module.Unpickler):  # type: ignore[misc]
        def find_class(self, module: str, name: str) -> Any:
            if not names.is_pytorchs(module):
                names.check_not_on_pytorch(value := super().find_class(module, name))
                return value
            if f"{module}.{name}" in rebuilder.names:
                return rebuilder.names[f"{module}.{name}"][0]
            if module == "torch.return_types":
                return _named_results
            _check_not_lacking(module, name)
            if (value := names.ours(module, name)) is None:
                raise LoadError(f"names {module}.{name}, which tapegrad lacks. In PyTorch, save a state_dict() instead")
            return value

        def _build(self) -> None:
            if type(self.stack[-2]) is Parameter and type(self.stack[-1]) is tuple and len(self.stack[-1]) == 5:
                rebuilder.set_old_state(self.stack[-2], self.stack.pop())
            else:
                self.load_build()

        dispatch = pickle._Unpickler.dispatch | {pickle.BUILD[0]: _build}

    return Trusting(file, **options)


def _named_results(results: tuple, hidden: Any = None) -> tuple:
    """What `max` or `svd` returned. Only a pair of values and their indices keeps its names."""
    is_pair = len(results) == 2 and results[1].dtype == dtypes.int64 and results[0].shape == results[1].shape
    return ValuesIndices(*results) if is_pair else tuple(results)


class _Anything(dict):
    """Stands for whatever a pickle makes, and takes whatever it adds."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def extend(self, items: Any) -> None:
        pass

    append = add = extend


class Survey(Unpickler):
    """Goes through a pickle, but imports and calls nothing. It lists its `globals` and `persistent_ids`."""

    def __init__(self, file: Any, size: float) -> None:
        super().__init__(file, size, encoding="latin1")
        self.names |= Rebuilder(None).names
        self.globals: dict[str, None] = {}
        self.persistent_ids: list[Any] = []

    def find_class(self, module: str, name: str) -> Any:
        """A storage type for the name of one, and a stand-in for all else."""
        self.globals[path := ".".join(modern_name(module, name))] = None
        value, _ = self.names.get(path, (None, None))
        if type(value) is StorageType:
            return value
        if path.endswith("Storage"):
            _check_not_lacking(module, name)
        return _Anything()

    def persistent_load(self, pid: Any) -> Any:
        """A stand-in."""
        self.persistent_ids.append(pid)
        return _Anything()

    def call(self, function: Any, arguments: Any) -> Any:
        """A stand-in."""
        return self.made(_Anything())

    def build(self, target: Any, state: Any) -> None:
        """Nothing is built."""

    def check_container(self, target: Any, kind: type) -> None:
        """Stand-ins take any items."""
