"""A tensor's values as Python numbers and NumPy arrays, and in a pickle."""

import sys
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.conventions import pytorch
from autodiff.core import Tensor, mode, writes
from autodiff.dtypes import DType
from autodiff.errors import InputError
from autodiff.kernels import DeviceArray
from autodiff.ops.declare import method
from autodiff.ops.memory import put_in_order
from autodiff.ops.tensors.numpy_tensor import NumpyTensor
from autodiff.ops.tensors.ways_out import lost_gradient, package_call, replacement_of


@method
def numpy(tensor: Tensor, *, force: bool = False) -> np.ndarray:
    """The values, as a read-only array on the same memory. Copy it to write, or to keep it past later writes."""
    if isinstance(values := tensor._values("numpy()"), DeviceArray):
        if not force and not tensor.is_meta:
            raise TypeError("a tensor on the GPU is no NumPy array: move it to main memory with .cpu() first")
        return values.to_host()
    tensor = tensor._innermost()
    put_in_order(tensor)
    array = tensor._array.view()
    writes.expose(array)
    if pytorch.writable_numpy:
        # No write through it will be announced, so no work may wait to read this memory, however small it is.
        writes.entry(array).exposed = True
        if writes.readers:
            writes.finish_readers([writes.entry(array)])
    else:
        array.flags.writeable = False
    return array


def _is_sparse_product(caller: Any) -> bool:
    """Whether SciPy is converting the tensor in `matrix @ tensor`.

    Its sparse matrices honour none of NumPy's protocols. They leave the product to `__rmatmul__` only if the other
    factor turns into an array that holds one object.
    """
    while caller is not None and caller.f_code.co_name in ("overridable", "_dispatch"):  # see `ops/overriding.py`
        caller = caller.f_back
    if caller is None or caller.f_code.co_name != "_matmul_dispatch":
        return False
    while caller is not None and caller.f_globals.get("__package__") == "scipy.sparse":
        if caller.f_code.co_name == "__matmul__":
            return True
        caller = caller.f_back
    return False


def _converted(tensor: Tensor, asker: str, to_array: bool) -> Any:
    """The values, for a conversion that other code makes. If they are tracked, the error names that code."""
    try:
        return tensor._untracked_values(asker)
    except TypeError:
        raise TypeError(lost_gradient(asker, to_array)) from None
    except RuntimeError as error:
        if (call := package_call()) is not None:
            error.add_note(f"{call} has asked for them: {replacement_of(call)}")
        raise


@method
def __array__(tensor: Tensor, dtype: DType = None, copy: bool | None = None) -> np.ndarray:
    if _is_sparse_product(sys._getframe().f_back):
        return np.empty((), object)
    if dtype is None or np.dtype(dtype) not in dtypes.EXACT:  # whole numbers have no gradient to drop
        _converted(tensor, "converting to a NumPy array", to_array=True)
    return np.array(numpy(tensor), dtype, copy=copy)


def _single(values: Any, asker: str) -> Any:
    if values.size != 1:
        raise InputError(f"{asker} needs a tensor with one element, not one of shape {values.shape}")
    return values.item()


@method
def item(tensor: Tensor) -> Any:
    """The one element, as a Python number."""
    return _single(tensor._values("item()"), "item()")


@method
def tolist(tensor: Tensor) -> Any:
    """The values, as nested lists of Python numbers."""
    return tensor._values("tolist()").tolist()


@method
def __bool__(tensor: Tensor) -> bool:
    return bool(_single(tensor._values("a truth test"), "a truth test"))


@method
def __int__(tensor: Tensor) -> int:
    return int(_single(tensor._values("int()"), "int()"))


def _number(tensor: Tensor, kind: str) -> Any:
    asker = f"converting to a Python {kind}"
    # What stands for an array inside `grad` is in NumPy code, where `math.exp(x)` or `y[0] = x` is a mistake.
    is_argument = mode.differentiating and type(tensor) is NumpyTensor
    may_leave = pytorch.numbers_leave_the_tape and tensor._trace is None and not is_argument
    return _single(tensor._values(asker) if may_leave else _converted(tensor, asker, to_array=False), f"{kind}()")


@method
def __float__(tensor: Tensor) -> float:
    return float(_number(tensor, "float"))


@method
def __complex__(tensor: Tensor) -> complex:
    return complex(_number(tensor, "complex"))


@method
def __index__(tensor: Tensor) -> int:
    # A NumPy array tries this first on its index, and must not take a mask of one element for a position.
    is_mask = tensor.ndim and tensor.dtype in dtypes.BOOLEAN
    if tensor.dtype not in dtypes.EXACT or tensor._array.size != 1 or is_mask:
        raise TypeError(f"only a tensor of one integer can stand for one, not {tensor.dtype} of shape {tensor.shape}")
    return __int__(tensor)
