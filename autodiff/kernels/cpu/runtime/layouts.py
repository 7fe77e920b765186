"""The layouts of some arrays as one key. Asking from Python costs more than a small kernel does.

The fields read here are NumPy's and CPython's ABI.
"""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from autodiff.kernels.cpu.jit import kernel, routine
from autodiff.kernels.cpu.simd.pointers import at_address, c_function

_OBJECT_HEADER, _TUPLE_HEADER, _BYTES_HEADER = object.__basicsize__, tuple.__basicsize__, bytes.__basicsize__ - 1
# In words from the end of an object's header. One word of a dtype holds its kind, byte order and number.
_TYPE, _LENGTH = -1, 0
_RANK, _SHAPE, _STRIDES, _DTYPE = 1, 2, 3, 5
_DTYPE_CODE = 1

_new_bytes = c_function("PyBytes_FromStringAndSize", "int64", "int64", "int64")


@kernel
def read_layouts(array_type: int, operands: int) -> int:
    """New bytes with the type of each item of a tuple and, for an array, its dtype, rank, shape and strides."""
    items = at_address(operands + _TUPLE_HEADER, np.int64)
    count = at_address(operands + _OBJECT_HEADER, np.int64)[_LENGTH]
    length = count
    for i in range(count):
        fields = at_address(items[i] + _OBJECT_HEADER, np.int64)
        if fields[_TYPE] == array_type:
            length += 2 + 2 * at_address(items[i] + _OBJECT_HEADER + 8 * _RANK, np.int32)[0]
    key = _new_bytes(0, 8 * length)
    words = at_address(key + _BYTES_HEADER, np.int64)
    for i in range(count if key else 0):
        fields = at_address(items[i] + _OBJECT_HEADER, np.int64)
        words[0] = fields[_TYPE]
        words += 1
        if fields[_TYPE] == array_type:
            rank = at_address(items[i] + _OBJECT_HEADER + 8 * _RANK, np.int32)[0]
            words[0], words[1] = at_address(fields[_DTYPE] + _OBJECT_HEADER, np.int64)[_DTYPE_CODE], rank
            for axis in range(rank):
                words[2 + axis] = at_address(fields[_SHAPE], np.int64)[axis]
                words[2 + rank + axis] = at_address(fields[_STRIDES], np.int64)[axis]
            words += 2 + 2 * rank
    return key


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_TAKES_ONE_ARGUMENT = 8


@functools.cache
def layout_reader() -> Callable[[tuple], bytes]:
    """`read_layouts` of a tuple, as a built-in function: a call through ctypes takes ten times as long."""
    address = routine(read_layouts, int, int, gives_int=True)
    definition = _MethodDefinition(b"read_layouts", address, _TAKES_ONE_ARGUMENT)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
    # As the function's `__module__`, the definition lives as long as the function does.
    return prototype(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.byref(definition), np.ndarray, definition)
