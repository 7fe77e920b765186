"""Which objects a recorded function may use: those whose state can be watched, and native code known to have none."""

import builtins
import collections
import contextvars
import dataclasses
import enum
import functools
import importlib
import operator
import re
import sys
import threading
import types
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from autodiff import dtypes, marks


class Unreplayable(RuntimeError):
    """A function does something that a replay would not repeat."""


# Values that never change, and compare by value.
PLAIN: tuple = (
    int,
    float,
    complex,
    str,
    bytes,
    range,
    types.NoneType,
    types.EllipsisType,
    np.generic,
    np.dtype,
    PurePath,
)
PLAIN += (dtypes.StandIn,)
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)

# Other people's modules. The library's own carry marks.
_TRUSTED_MODULES = re.compile(r"((numpy|cupy)(?!.*random)|numba|importlib|_frozen_importlib\w*)(\.|$)")
_PURE_MODULES = re.compile(
    r"(builtins|_?(abc|bisect|collections|functools|heapq|itertools|operator|typing)|c?math|types|enum)(\.|$)"
)
_IMPURE_BUILTINS = {"print", "input", "open", "eval", "exec", "breakpoint", "globals", "__import__"}
_NUMPY_FILES = re.compile(r"load|loadtxt|save.*|fromfile|fromregex|genfromtxt|memmap")
_FIELD = type(vars(collections.namedtuple("Single", "field"))["field"])
_WATCHABLE = (
    *(object, types.FunctionType, types.MethodType, types.ModuleType, types.SimpleNamespace, types.GenericAlias),
    *(types.UnionType, types.CellType, types.CodeType, types.NotImplementedType, functools.partial, slice, super),
    *(property, staticmethod, classmethod, types.MemberDescriptorType, types.GetSetDescriptorType, _FIELD),
    *(np.ndarray, np.ufunc, np.finfo, np.iinfo, re.Pattern, operator.itemgetter),
    *(collections.OrderedDict, collections.defaultdict, contextvars.ContextVar, *CONTAINERS),
)
CACHED: Any = type(functools.cache(len))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_native(cls: type) -> bool:
    """Whether a class is written in C."""
    fixed = not cls.__flags__ & _HEAP_TYPE or bool(cls.__flags__ & _IMMUTABLE_TYPE)
    return fixed or getattr(vars(cls).get("__new__"), "__self__", None) is cls


def is_native_function(value: object) -> bool:
    """Whether `value` is a module's function that is written in C, and not a bound method."""
    return isinstance(value, types.BuiltinFunctionType) and isinstance(value.__self__, types.ModuleType)


def is_record(value: object) -> bool:
    """Whether `value` is a bundle of fields, such as a batch, or a method of one: another like it serves as well."""
    value = value.__self__ if isinstance(value, types.MethodType) else value
    return type(value) is types.SimpleNamespace or (dataclasses.is_dataclass(type(value)) and not callable(value))


def is_packages_state(value: object) -> bool:
    """Whether `value` is a plain object of an installed package, such as a transformer's cache.

    As an argument it counts as a record, since a library may make a new one for each prompt.
    """
    files = [marks.namespace_of(base).get("__file__") or "" for base in type(value).__mro__[:-1]]
    is_plain = not (callable(value) or isinstance(value, enum.Enum) or any(map(is_native, type(value).__mro__[:-1])))
    return is_plain and any(map(marks.is_third_party, files)) and all(marks.trust_in(x) is None for x in files)


def is_trusted(namespace: Mapping[str, Any]) -> bool:
    """Whether a module's functions need no watching: they depend on their arguments alone, or tell the recorder."""
    return bool(marks.trust_in(namespace.get("__file__")) or _TRUSTED_MODULES.match(namespace.get("__name__") or ""))


def _is_pure_code(value: object) -> bool:
    owner = getattr(value, "__self__", None)
    if owner is not None and not isinstance(value, type) and not isinstance(owner, types.ModuleType):
        return why_unreplayable(owner) is None
    module = getattr(value, "__module__", None) or getattr(getattr(value, "__objclass__", None), "__module__", "")
    name = getattr(value, "__name__", "")
    if name in _IMPURE_BUILTINS and value is getattr(builtins, name):
        return False
    if module.partition(".")[0] == "numpy" and _NUMPY_FILES.fullmatch(name):
        return False
    is_known = _TRUSTED_MODULES.match(module) or _PURE_MODULES.match(module)
    return (
        bool(is_known) or value in (threading.get_ident, sys.getrecursionlimit) or is_trusted(marks.namespace_of(value))
    )


def why_unreplayable(value: object) -> str | None:
    """Why a function that uses `value`, which was made outside it, cannot be replayed; None if it can."""
    if isinstance(value, (*PLAIN, enum.Enum)):
        return None
    if isinstance(value, type):
        pure = all(base in _WATCHABLE or _is_pure_code(base) for base in filter(is_native, value.__mro__))
    elif isinstance(value, types.FunctionType):
        is_numpys = (value.__module__ or "").partition(".")[0] == "numpy"
        pure = value is not importlib.import_module and (not is_numpys or _is_pure_code(value))
    elif all(base in _WATCHABLE for base in filter(is_native, type(value).__mro__)):
        return None
    elif isinstance(value, CACHED) and marks.is_third_party(marks.namespace_of(value).get("__file__") or ""):
        return None  # an installed package's cache, such as einops keeps of its patterns, is taken never to be cleared
    elif callable(value):
        pure = _is_pure_code(value)
    else:
        return f"it uses a {type(value).__name__}, whose state cannot be watched"
    return None if pure else f"it uses {getattr(value, '__qualname__', value)}, which may have effects or vary"
