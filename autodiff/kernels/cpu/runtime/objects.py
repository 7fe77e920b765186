"""Python's objects and NumPy's arrays, as kernels that hold the GIL see them: by address, with 0 for an error.

The fields read here are CPython's and NumPy's ABI.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, emitter
from autodiff.kernels.cpu.simd.pointers import c_function

_OBJECT_HEADER, _TUPLE_HEADER, _BYTES_HEADER = object.__basicsize__, tuple.__basicsize__, bytes.__basicsize__ - 1
# Among the `fields` of any object; of a tuple, a list or bytes; of an array; and of a dtype, of which one
# word holds the kind, the byte order and the number.
TYPE = -1
LENGTH = 0
DATA, SHAPE, STRIDES, DTYPE = 0, 2, 3, 5
DTYPE_CODE = 1


@emitter
def fields(builder: Builder, thing: Int) -> Address:
    """The words after an object's header."""
    return Address(builder, (thing + _OBJECT_HEADER).value, np.int64)


@emitter
def items(builder: Builder, sequence: Int) -> Address:
    """The items of a tuple."""
    return Address(builder, (sequence + _TUPLE_HEADER).value, np.int64)


@emitter
def list_items(builder: Builder, sequence: Int) -> Address:
    """The items of a list."""
    return Address(builder, fields(builder, sequence)[1].value, np.int64)


@emitter
def contents(builder: Builder, text: Int) -> Address:
    """Bytes, as words."""
    return Address(builder, (text + _BYTES_HEADER).value, np.int64)


def _int32(builder: Builder, address: Int) -> Int:
    return Int(builder, builder.sext(Address(builder, address.value, np.int32)[0].value, address.value.type))


@emitter
def rank_of(builder: Builder, array: Int) -> Int:
    """The number of an array's axes."""
    return _int32(builder, array + (_OBJECT_HEADER + 8))


@emitter
def references(builder: Builder, thing: Int) -> Int:
    """An object's reference count."""
    return _int32(builder, thing)


keep = c_function("Py_NewRef", "int64", "int64")
# It passes over 0.
drop = c_function("Py_DecRef", "void", "int64")
new_bytes = c_function("PyBytes_FromStringAndSize", "int64", "int64", "int64")
dict_size = c_function("PyDict_Size", "int64", "int64")
look_up = c_function("PyDict_GetItemWithError", "int64", "int64", "int64")
new_int = c_function("PyLong_FromLongLong", "int64", "int64")
new_tuple = c_function("PyTuple_New", "int64", "int64")


def numpy_function(number: int) -> int:
    """The address of a function in NumPy's C API."""
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = vars(np)["_core"].multiarray._ARRAY_API
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return ctypes.c_int64.from_address(table + 8 * number).value


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_FASTCALL = 0x80


def builtin(name: str, address: int, bound: Any, kept: Any) -> Callable:
    """The routine `(bound, arguments, count)` as a built-in function: a call through ctypes takes ten times as long."""
    definition = _MethodDefinition(name.encode(), address, _FASTCALL)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
    # As the function's `__module__`, the definition and `kept` live as long as the function does.
    create = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return create(ctypes.byref(definition), ctypes.py_object(bound), (definition, kept))
