"""Python's objects and NumPy's arrays, as kernels that hold the GIL see them: by address, with 0 for an error.

The fields read here are CPython's and NumPy's ABI.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from autodiff.kernels.cpu.jit import helper
from autodiff.kernels.cpu.simd.codegen import INT64
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, Variable, cell, emitter, for_range
from autodiff.kernels.cpu.simd.pointers import Pointer, address_of, c_function, keep_rolled

_OBJECT_HEADER, _TUPLE_HEADER, _BYTES_HEADER = object.__basicsize__, tuple.__basicsize__, bytes.__basicsize__ - 1
# Among the `fields` of any object; of a tuple, a list or bytes; of an array; and of a dtype, of which one
# word holds the kind, the byte order and the number.
TYPE = -1
LENGTH = 0
DATA, SHAPE, STRIDES, BASE, DTYPE, FLAGS = 0, 2, 3, 4, 5, 6
DTYPE_CODE = 1
# One of an array's flags.
WRITEABLE = 0x400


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


def with_stack(*counts: int) -> Callable[[Any], Any]:
    """Make a kernel, for `routine`, whose last arguments point to so many words each on the stack.

    They must stay under a page in all, or Windows would want the stack probed.
    """

    def decorate(function: Any) -> Any:
        def enter(builder: Builder, *args: Any) -> Any:
            rooms = [Address(builder, cell(builder, ir.ArrayType(INT64, count)), np.int64) for count in counts]
            return function.emit(builder, *args, *rooms)

        enter.__name__ = function.__name__
        return emitter(enter)

    return decorate


@emitter
def hash_of(builder: Builder, words: Address, count: Int) -> Int:
    """A hash of some words, of which every bit depends on them all. Its arithmetic wraps round."""
    code = Variable(count)
    with for_range(0, count) as i:
        mixed = builder.mul(builder.xor(code.get().value, words[i].value), INT64(0x2545F4914F6CDD1D))
        code.set(Int(builder, builder.xor(mixed, builder.lshr(mixed, INT64(32)))))
    return code.get()


keep = c_function("Py_NewRef", "int64", "int64")
# It passes over 0.
drop = c_function("Py_DecRef", "void", "int64")
new_bytes = c_function("PyBytes_FromStringAndSize", "int64", "int64", "int64")
dict_size = c_function("PyDict_Size", "int64", "int64")
look_up = c_function("PyDict_GetItemWithError", "int64", "int64", "int64")
new_int = c_function("PyLong_FromLongLong", "int64", "int64")
new_tuple = c_function("PyTuple_New", "int64", "int64")
new_instance = c_function("PyType_GenericAlloc", "int64", "int64", "int64")
dict_next = c_function("PyDict_Next", "int32", "int64", "int64", "int64", "int64")
store_item = c_function("PyDict_SetItem", "int32", "int64", "int64", "int64")
attribute = c_function("PyObject_GetAttr", "int64", "int64", "int64")
is_subclass = c_function("PyType_IsSubtype", "int32", "int64", "int64")
has_raised = c_function("PyErr_Occurred", "int64")
_vectorcall = c_function("PyObject_Vectorcall", "int64", "int64", "int64", "int64", "int64")


@helper
def call_object(function: int, arguments: Pointer, count: int, keywords: int) -> int:
    """The result of a call, whose last arguments have the names in the tuple `keywords`, unless that is 0."""
    named = fields(keywords)[LENGTH] if keywords else 0
    return _vectorcall(function, address_of(arguments), count - named, keywords if named else 0)


@helper
def members_of(sequence: int, tuple_type: int) -> Pointer:
    """The items of a tuple or a list."""
    return items(sequence) if fields(sequence)[TYPE] == tuple_type else list_items(sequence)


@helper
def tuple_of(members: Pointer, count: int) -> int:
    """A new tuple of these objects."""
    made = new_tuple(count)
    for i in range(count if made else 0):
        keep_rolled()
        items(made)[i] = keep(members[i])
    return made


@functools.cache
def slots_of(kind: type) -> list[str]:
    """The names of a class's slots, in the order in which its instances have them as their first `fields`."""
    names = [name for name in vars(kind)["__slots__"] if not name.startswith("__")]
    probe: Any = object.__new__(kind)
    for name in names:
        setattr(probe, name, name)
    by_address = {id(name): name for name in names}
    return [by_address[word] for word in (ctypes.c_int64 * len(names)).from_address(id(probe) + _OBJECT_HEADER)]


@functools.cache
def array_makers() -> tuple[int, ...]:
    """The addresses of `PyArray_NewFromDescr` and `PyArray_SetBaseObject`, in the table of NumPy's C API."""
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = vars(np)["_core"].multiarray._ARRAY_API
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return tuple(ctypes.c_int64.from_address(table + 8 * number).value for number in (94, 282))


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
