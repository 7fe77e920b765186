"""What the library declares about its own code, for the parts that look at running Python, such as the compiler.

Marks belong to files and to code, never to the names of modules: a user's module may be called `optim`, and ours may be
loaded under another name. A file takes the mark of the nearest package around it, unless it has one of its own.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import PurePath
from types import CodeType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable)
# For each marked file or folder, whether it is trusted.
_places: dict[PurePath, bool] = {}
# Where one of the standard library's modules says that its file and its code are. The two differ in a zip archive.
# `sysconfig` may name the folder by another route than imports take, as it does under Homebrew's symbolic links.
_STANDARD_FOLDERS = {PurePath(file).parent for file in (dataclasses.__file__, dataclasses.field.__code__.co_filename)}
_STANDARD_NAMES = sys.stdlib_module_names | {"lib-dynload"}
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
# The module that defines each class whose `__module__` may name another, by the class's id.
_homes: dict[int, str] = {}
# The code of each method through which a layer is called, by id. Its `self` is that layer.
module_calls: dict[int, CodeType] = {}


def library(file: str, *, trusted: bool) -> None:
    """Mark a module as the library's, given its `__file__`; or a whole package, given that of its `__init__`.

    The compiler does not watch `trusted` code, so that must depend on its arguments alone, or tell the recorder.
    """
    path = PurePath(file)
    _places[path.parent if path.stem == "__init__" else path] = trusted
    trust_in.cache_clear()
    is_third_party.cache_clear()


@functools.cache
def trust_in(file: str | None) -> bool | None:
    """Whether a file is marked as trusted; None if it is not the library's."""
    path = PurePath(file or "")
    return next((_places[place] for place in (path, *path.parents) if place in _places), None)


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of one of the library's modules."""
    return trust_in(namespace.get("__file__")) is not None


@functools.cache
def is_standard_library(file: str) -> bool:
    """Whether the file of a module, or of a code object, belongs to Python's standard library."""
    path = PurePath(file)
    entries = (place for place in (path, *path.parents) if place.parent in _STANDARD_FOLDERS)
    return file.startswith("<frozen") or any(entry.name.partition(".")[0] in _STANDARD_NAMES for entry in entries)


@functools.cache
def is_third_party(file: str) -> bool:
    """Whether a file belongs to an installed package other than this library, which may be installed beside it."""
    return not _PACKAGE_FOLDERS.isdisjoint(PurePath(file).parts) and trust_in(file) is None


def namespace_of(definition: Any) -> Mapping[str, Any]:
    """The globals of the module that defines a class or a callable."""
    module = _homes.get(id(definition)) or getattr(definition, "__module__", "")
    return getattr(sys.modules.get(module), "__dict__", {})


def keep_home(cls: type) -> None:
    """Note where a class is defined, before it is given the `__module__` that PyTorch's class has."""
    _homes[id(cls)] = cls.__module__


def transform(function: _Function) -> _Function:
    """Mark what a transform returns: it hands what it closes over to a user's function, and takes NumPy values too."""
    # Not a flag, which `functools.wraps` would copy to a user's wrapper.
    vars(function)["_transform"] = function.__code__
    return function


def is_transform(function: Any) -> bool:
    """Whether `transform` has marked a function."""
    return getattr(function, "_transform", False) is getattr(function, "__code__", None)


def module_call(method: _Function) -> _Function:
    """Mark the method through which a layer is called, so that a walk up the stack finds the running layers."""
    module_calls[id(method.__code__)] = method.__code__
    return method
