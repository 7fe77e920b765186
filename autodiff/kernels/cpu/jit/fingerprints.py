"""A hash of what a function does: its bytecode, and that of every function, class and constant that it can reach.

Comments, docstrings, line numbers and unrelated code in the same file do not count, so an edit or an upgrade changes
the fingerprints of just the kernels that it affects. A value that cannot be described is an error, never passed over.
"""

import dataclasses
import functools
import hashlib
import sys
from collections.abc import Iterator
from numbers import Number
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from llvmlite import ir

_PLAIN = (Number, str, bytes, range, slice, np.generic, np.dtype, ir.Type, type(None), type(...))
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "llvmlite"}


def fingerprint(value: Any) -> str:
    """The hash of a function, a class, a constant, or a tuple of those."""
    reached: list = []
    numbers: dict[Any, int] = {}
    digest = hashlib.sha256(_spell(value, (), reached).encode())
    # Functions may call each other in circles, so each is described once, and refers to others by their numbers.
    for item in reached:
        if item not in numbers:
            numbers[item], (text, more) = len(numbers), _describe(item)
            digest.update(text)
            reached += more
        digest.update(b"%d," % numbers[item])
    return digest.hexdigest()


def _in_library(module: str | None) -> bool:
    return (module or "builtins").partition(".")[0] in _LIBRARIES


def _spell(value: Any, names: tuple[str, ...], reached: list) -> str:
    """A value as text, for code that mentions `names`. Functions and classes are left for later, in `reached`."""
    if isinstance(value, _PLAIN):
        return str(value) if isinstance(value, ir.Type) else repr(value)
    if isinstance(value, tuple | list):
        return f"({','.join([_spell(item, names, reached) for item in value])})"
    if isinstance(value, set | frozenset):
        return _spell(sorted(value, key=repr), names, reached)
    if isinstance(value, dict):
        return _spell([*value.items()], names, reached)
    if isinstance(value, CodeType):
        shape = value.co_argcount, value.co_kwonlyargcount, value.co_varnames, value.co_freevars
        return _spell((value.co_code, value.co_names, value.co_consts, *shape), names, reached)
    if isinstance(value, functools.partial):
        return _spell((value.func, value.args, value.keywords), names, reached)
    if isinstance(value, property):
        return _spell(value.fget, names, reached)
    if isinstance(value, ModuleType) and _in_library(value.__name__):
        return value.__name__
    if isinstance(value, ModuleType) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        # Only the attributes that the code can read. A package may hold its own modules, in a circle.
        found = [(name, getattr(value, name)) for name in names if hasattr(value, name)]
        return _spell(found, tuple(name for name in names if getattr(value, name, None) is not value), reached)
    if (
        isinstance(value, FunctionType | type)
        and not _in_library(value.__module__)
        and not hasattr(value, "__wrapped__")
    ):
        reached.append(value)
        return "*"
    if hasattr(value, "__wrapped__"):
        return _spell(value.__wrapped__, names, reached)
    if callable(value) and hasattr(value, "__name__") and _in_library(getattr(value, "__module__", None)):
        return value.__name__
    raise TypeError(f"a kernel reads {value!r}, whose changes the cache could not notice")


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@functools.cache
def _describe(item: Any) -> tuple[bytes, list]:
    """The hash of one function or class, and the others that it refers to."""
    reached: list = []
    if isinstance(item, type):
        methods = {name: x for name, x in vars(item).items() if isinstance(x, FunctionType | property | staticmethod)}
        methods.pop("__annotate_func__", None)  # where Python 3.14 and later keep a class's annotations
        parts: Any = item._fields if issubclass(item, tuple) else (item.__bases__, methods)  # type: ignore[attr-defined]
        names: tuple[str, ...] = ()
    else:
        code, names = item.__code__, tuple(dict.fromkeys(_names(item.__code__)))
        code = code.replace(co_consts=tuple(None if x is item.__doc__ else x for x in code.co_consts))
        used = {name: item.__globals__[name] for name in names if name in item.__globals__}
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        constants = [name for name, note in item.__annotations__.items() if note is int]
        parts = code, used, cells, item.__defaults__, item.__kwdefaults__, constants, vars(item).get("emit")
    return hashlib.sha256(_spell(parts, names, reached).encode()).digest(), reached
