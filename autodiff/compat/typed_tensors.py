"""PyTorch's older way to name a dtype: `LongTensor([1, 2])`, `x.type(FloatTensor)`, `isinstance(x, BoolTensor)`."""

from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.core import Tensor, wrap
from autodiff.ops.declare import method
from autodiff.ops.shape.storages import UntypedStorage
from autodiff.ops.tensors.creation import from_constructor

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor", "HalfTensor",
    "IntTensor", "LongTensor", "ShortTensor", "is_storage", "set_default_tensor_type",
]  # fmt: skip
_BY_NAME: dict[str, np.dtype] = {}


class _TensorType(type):
    dtype: np.dtype
    is_cuda = False

    def __call__(cls, *data: Any, device: Any = None) -> Tensor:
        return from_constructor(data, cls.dtype, "cuda" if cls.is_cuda else device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.dtype == cls.dtype and (value.is_cuda or not cls.is_cuda)


def _tensor_type(name: str, dtype: np.dtype) -> Any:
    _BY_NAME[name] = dtype
    return _TensorType(name, (), {"dtype": dtype, "__doc__": f"A {dtype} tensor of given data, or of zeros by shape."})


BoolTensor = _tensor_type("BoolTensor", dtypes.bool)
ByteTensor = _tensor_type("ByteTensor", dtypes.uint8)
CharTensor = _tensor_type("CharTensor", dtypes.int8)
ShortTensor = _tensor_type("ShortTensor", dtypes.int16)
IntTensor = _tensor_type("IntTensor", dtypes.int32)
LongTensor = _tensor_type("LongTensor", dtypes.int64)
BFloat16Tensor = _tensor_type("BFloat16Tensor", dtypes.bfloat16)
HalfTensor = _tensor_type("HalfTensor", dtypes.float16)
FloatTensor = _tensor_type("FloatTensor", dtypes.float32)
DoubleTensor = _tensor_type("DoubleTensor", dtypes.float64)
# `torch.cuda.FloatTensor` and its kin.
ON_GPU = {name: _TensorType(name, (), {"dtype": dtype, "is_cuda": True}) for name, dtype in _BY_NAME.items()}
_BY_NAME |= {"ComplexFloatTensor": dtypes.complex64, "ComplexDoubleTensor": dtypes.complex128}


def _type(tensor: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The tensor in a dtype, given as such, as a tensor type or as its name. Without one, that name."""
    names = {f"torch.{name}": named for name, named in _BY_NAME.items()}
    if dtype is None:
        return next((name for name, named in names.items() if named == tensor.dtype), str(tensor.dtype))
    if getattr(dtype, "is_cuda", False) or (isinstance(dtype, str) and dtype.startswith("torch.cuda.")):
        tensor, dtype = tensor.cuda(), dtype.replace(".cuda", "") if isinstance(dtype, str) else dtype
    if isinstance(dtype, str) and dtype not in names:
        raise ValueError(f"type: expected a dtype or one of {', '.join(names)}; got {dtype!r}")
    return tensor.to(names[dtype] if isinstance(dtype, str) else dtype.dtype if type(dtype) is _TensorType else dtype)


@method
def new(tensor: Tensor, *data: Any) -> Tensor:
    """A tensor in this one's dtype, of given data, on a storage, or of zeros by shape."""
    if len(data) == 1 and is_storage(data[0]):
        return tensor.new_zeros(0).set_(data[0])
    return from_constructor(data, tensor._array.dtype, tensor.device)


def is_storage(value: object) -> bool:
    """Whether `value` is a storage, typed or not."""
    return isinstance(value, UntypedStorage)


def set_default_tensor_type(t: Any) -> None:
    """`set_default_dtype`, given a tensor type such as `DoubleTensor`, or its name."""
    dtypes.set_default_dtype(_type(wrap(np.zeros(0)), t).dtype)


method(_type, "type")
