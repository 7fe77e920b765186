"""From users' data to the arrays that tensors hold."""

import functools
import math
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.conventions import pytorch
from autodiff.trees import leaves, map_leaves

# The dtypes that Python's numbers get unless another is asked for. None is the default float dtype.
_PLAIN_NUMBERS = {bool: dtypes.bool, int: dtypes.int64, float: None}
# Up to this size, a number of a type becomes one of a dtype with no check and no warning.
_LARGEST: dict[tuple, float] = {
    (kind, dtype): 1 for kind in (bool, int) for dtype in dtypes.SIGNED_INTEGER | dtypes.BOOLEAN
}
_LARGEST[int, dtypes.int64] = 2**62
_LARGEST |= {
    (kind, dtype): float(np.finfo(np.float32).max) for kind in _PLAIN_NUMBERS for dtype in dtypes.KERNEL_FLOATS
}


def _has_dtype(data: Any) -> bool:
    """Whether nested lists begin with an array or a tensor, whose dtype then holds."""
    while isinstance(data, (list, tuple)) and data:
        data = data[0]
    return hasattr(data, "__array__")


def check_unmasked(data: Any) -> None:
    """Raise if an array, or one in nested lists, has masked entries, whose hidden values would count as data."""
    if isinstance(data, (list, tuple)):
        for item in data if _has_dtype(data) else ():
            check_unmasked(item)
    elif type(data) is not np.ndarray and isinstance(data, np.ndarray) and np.ma.is_masked(data):
        raise TypeError(
            "a tensor has no mask, so a masked array's hidden values would count as data: "
            "pass its compressed() or filled(value), and leave entries out with ad.where"
        )


def canonical(array: Any) -> Any:
    """The array, or a view of it, with the very dtype object that `dtypes` has. Hot paths compare dtypes by `is`."""
    own = dtypes.CANONICAL.get(array.dtype, array.dtype)
    return array if array.dtype is own else array.view(own)


def to_array(data: Any, dtype: Any = None) -> Any:
    """A copy of numbers, nested lists or an array, in C order; a NumPy scalar if it has no axes."""
    if (kind := type(data)) in _PLAIN_NUMBERS:
        wanted = dtypes.as_dtype(_PLAIN_NUMBERS[kind] if dtype is None else dtype)
        if abs(data) <= _LARGEST.get((kind, wanted), -1) or (wanted in dtypes.KERNEL_FLOATS and abs(data) == math.inf):
            return wanted.type(data)
    check_unmasked(data)
    try:
        array = np.asarray(data)
    except TypeError:  # in a list, NumPy cannot read a bfloat16 tensor without axes as a number
        array = np.asarray(map_leaves(np.asarray, data))
    except ValueError as error:
        raise ValueError(f"cannot make a tensor: {error}") from None
    found = dtypes.as_dtype(array.dtype)
    if dtype is None:
        dtype = found if _has_dtype(data) else dtypes.default_for(found)
    dtype = dtypes.as_dtype(dtype)
    if found in dtypes.COMPLEX and dtype not in dtypes.COMPLEX:
        raise TypeError(f"cannot make a {dtype} tensor of complex numbers")
    if dtype in dtypes.INTEGER and not _has_dtype(data):
        array = np.asarray(data, dtype)  # raises for Python numbers that do not fit
    if array.dtype is dtype:
        array = np.array(array, order="C")
    else:
        with np.errstate(all="ignore"):
            array = canonical(np.array(array, dtype, order="C"))
    return array if array.ndim else array[()]


def _is_plain(data: Any) -> bool:
    """Whether the first row of nested lists holds Python's numbers alone."""
    while isinstance(data, (list, tuple)) and data and isinstance(data[0], (list, tuple)):
        data = data[0]
    return set(map(type, data if isinstance(data, (list, tuple)) else [data])) <= {bool, int, float, complex}


def given_data(data: Any, dtype: Any) -> tuple[Any, Any]:
    """What a constructor is to copy, and in which dtype. Only PyTorch's meaning changes them."""
    if type(data) in _PLAIN_NUMBERS or _is_plain(data):
        return data, dtype
    if pytorch.numbers_leave_the_tape:
        data = map_leaves(lambda x: x.detach() if getattr(x, "_trace", 0) is None and x.requires_grad else x, data)
    if pytorch.tensors_in_lists_are_numbers and isinstance(data, (list, tuple)):
        if dtype is None:
            examples = {getattr(x, "dtype", type(x)): x for x in leaves(data)}.values()
            found = [dtypes.as_dtype(x.dtype) if hasattr(x, "dtype") else to_array(x).dtype for x in examples]
            dtype = functools.reduce(dtypes.promote_types, found)
        data = map_leaves(
            lambda x: x.item() if hasattr(x, "_trace") and x._trace is None and x.numel() == 1 else x, data
        )
    return data, dtype


def operand_array(data: Any) -> Any:
    """`to_array` for an argument of an op, which must not be one that means to take the op over."""
    if hasattr(data, "__torch_function__"):
        raise TypeError(
            f"this function has not asked the __torch_function__ of {type(data).__name__}: "
            "call overrides.enable() at the start of the program, or pass a tensor"
        )
    return to_array(data)


def constructed(data: tuple, dtype: np.dtype) -> Any:
    """The values of `Tensor(*data)`: whole numbers or a `Size` are a shape to fill with zeros; the rest is copied."""
    if len(data) == 1 and isinstance(data[0], tuple) and hasattr(data[0], "numel"):  # a `Size`
        return to_array(np.zeros(data[0], dtype), dtype)
    if all(isinstance(item, int | np.integer) for item in data):
        return to_array(np.zeros(data or 0, dtype), dtype)
    return to_array(*given_data(data[0] if len(data) == 1 else data, dtype))


def is_borrowable(array: np.ndarray) -> bool:
    """Whether kernels can read an array where it lies."""
    whole_steps = all(stride % array.itemsize == 0 for stride in array.strides)
    return array.dtype in dtypes.NUMERIC and array.dtype.isnative and array.flags.aligned and whole_steps
