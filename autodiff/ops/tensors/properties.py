"""What a tensor tells of its shape, its dtype and its device."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from autodiff import devices, dtypes
from autodiff.conventions import pytorch
from autodiff.core import Operand, Tensor
from autodiff.kernels import DeviceArray
from autodiff.ops.declare import attribute, axis, method, op
from autodiff.ops.elementwise import promoted

__all__ = ["Size", "is_complex", "is_floating_point", "is_signed", "is_tensor", "numel", "result_type"]


class _AnyTuple(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, tuple) and not pytorch.own_types


class Size(tuple, metaclass=_AnyTuple):
    """What `size()` gives. `shape` is a plain tuple, for speed, and counts as a Size for `isinstance`."""

    __slots__ = ()

    def __new__(cls, lengths: Iterable[Any] = ()) -> "Size":
        # What only passes for an int is a size that an export to ONNX is following.
        return size_of(tuple([n if n.__class__ is int else operator.index(n) for n in lengths]))

    def numel(self) -> int:
        """The number of elements of a tensor of this shape."""
        return math.prod(self)

    def __getitem__(self, key: Any) -> Any:
        return size_of(_item(self, key)) if type(key) is slice else _item(self, key)

    def __add__(self, other: Any) -> Any:
        return _size_if_whole((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return _size_if_whole((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __mul__(self, count: Any) -> "Size":
        return size_of(tuple(self) * count)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})" if pytorch.own_types else super().__repr__()

    def __reduce__(self) -> tuple:
        return Size, (tuple(self),)


_item = tuple.__getitem__
# The Size for a tuple of ints. Equal ones are one object, since the key of a call's record holds a Size by identity.
size_of = functools.lru_cache(maxsize=4096)(functools.partial(tuple.__new__, Size))


def _size_if_whole(items: tuple) -> tuple:
    return size_of(items) if {int}.issuperset(map(type, items)) else items


@attribute
def _cdata(tensor: Tensor) -> int:
    """A number that no other living tensor has. Pyro compares these."""
    return id(tensor)


@method
def size(tensor: Tensor, dim: int | None = None) -> Any:
    """The shape, or the length of one axis."""
    shape = tensor._array.shape
    return size_of(shape) if dim is None else shape[axis(dim, len(shape), "size")]


@method
def __len__(tensor: Tensor) -> int:
    if not tensor.ndim:
        raise TypeError("a tensor of shape () has no length")
    return tensor._array.shape[0]


@method
def dim(tensor: Tensor) -> int:
    """The number of axes."""
    return tensor.ndim


@op
def numel(input: Tensor) -> int:
    """The number of elements."""
    return input._array.size


method(dim, "ndimension")
method(numel, "nelement")


@method
def element_size(tensor: Tensor) -> int:
    """The bytes that one element takes."""
    return tensor.dtype.itemsize


@attribute
def itemsize(tensor: Tensor) -> int:
    """The bytes that one element takes."""
    return tensor._array.dtype.itemsize


@attribute
def nbytes(tensor: Tensor) -> int:
    """The bytes that the elements take."""
    return tensor._array.nbytes


def result_type(tensor: Operand, other: Operand) -> np.dtype:
    """The dtype of `tensor + other`, for tensors and numbers."""
    return promoted([tensor, other])[0].dtype


@op
def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is a real floating one."""
    return input._array.dtype in dtypes.FLOATING


@op
def is_complex(input: Tensor) -> bool:
    """Whether the dtype is complex."""
    return input._array.dtype in dtypes.COMPLEX


@op
def is_signed(input: Tensor) -> bool:
    """Whether the dtype has negative numbers."""
    return input._array.dtype in dtypes.SIGNED_INTEGER | dtypes.INEXACT


def is_tensor(value: object) -> bool:
    """Whether `value` is a Tensor."""
    return isinstance(value, Tensor)


@attribute
def is_sparse(tensor: Tensor) -> bool:
    """Whether this is a sparse tensor of the COO layout."""
    return False


@attribute
def is_sparse_csr(tensor: Tensor) -> bool:
    """Whether this is a sparse tensor of the CSR layout."""
    return False


@attribute
def device(tensor: Tensor) -> devices.device:
    """Where the values are."""
    data = tensor._array if tensor._trace is None else tensor._innermost()._array
    return devices.BY_TYPE[data.device] if isinstance(data, DeviceArray) else devices.CPU


@attribute
def is_cpu(tensor: Tensor) -> bool:
    """Whether the values are in main memory."""
    return not isinstance(tensor._array if tensor._trace is None else tensor._innermost()._array, DeviceArray)


@attribute
def is_cuda(tensor: Tensor) -> bool:
    """Whether the values are on a GPU."""
    data = tensor._array if tensor._trace is None else tensor._innermost()._array
    return isinstance(data, DeviceArray) and data.device == "cuda"


@attribute
def is_meta(tensor: Tensor) -> bool:
    """Whether the tensor is on the meta device, and so has no values."""
    return device(tensor) is devices.META


@op
def get_device(input: Tensor) -> int:
    """The number of the GPU that holds the values, or else -1."""
    return 0 if input.is_cuda else -1


@attribute
def layout(tensor: Tensor) -> devices.layout:
    """`strided`, unless the tensor is sparse."""
    return devices.strided


@method
def is_pinned(tensor: Tensor) -> bool:
    """False: no memory is page-locked."""
    return False


def _define_never(kind: str) -> None:
    def never(tensor: Tensor) -> bool:
        return False

    never.__name__, never.__doc__ = f"is_{kind}", f"False: there are no {kind} tensors here."
    attribute(never)


for _kind in ("ipu", "maia", "mkldnn", "mps", "mtia", "nested", "quantized", "vulkan", "xla", "xpu"):
    _define_never(_kind)


Tensor.grad = Tensor.grad.deleter(lambda tensor: setattr(tensor, "grad", None))  # type: ignore[method-assign, attr-defined]
