"""Looking at an object's attributes without running its code, and the native code that reads them by name."""

import inspect
import operator
import types
from typing import cast

import numpy as np

from autodiff import marks
from autodiff.compiler.purity import CONTAINERS, is_native
from autodiff.core import Tensor

MISSING = object()
EMPTY_CELL = types.CellType()
# Functions of an object and the name of an attribute.
READERS = (getattr, object.__getattribute__)
WRITERS = (setattr, delattr, object.__setattr__, object.__delattr__)
GETTERS = (operator.attrgetter, operator.methodcaller)
_REFLECTIVE = {*map(id, (*READERS, *WRITERS, *GETTERS, hasattr, vars, dir))}


def is_reflective(value: object) -> bool:
    """Whether `value` is native code that uses whichever attributes its arguments name."""
    return id(value) in _REFLECTIVE


def names_read_by(getter: operator.attrgetter | operator.methodcaller) -> list[str]:
    """The attributes that one of `GETTERS` was made to read."""
    maker, arguments = cast(tuple, getter.__reduce__())
    names = arguments if maker is operator.attrgetter else getattr(maker, "args", arguments)[:1]
    return ".".join(names).split(".")


def users_bases(holder: object) -> list[type]:
    """The classes that supply attributes to an object or a class, apart from native ones and the library's."""
    bases = (holder if isinstance(holder, type) else type(holder)).__mro__
    return [base for base in bases if not is_native(base) and not marks.is_library(marks.namespace_of(base))]


def members(holder: type | types.ModuleType) -> dict[str, object]:
    """What a class or a module defines, apart from what Python puts there."""
    return {name: value for name, value in vars(holder).items() if not name.startswith(("__", "_abc_"))}


def code_of(member: object) -> types.CodeType | None:
    """The code of a method or a property that is written in Python."""
    function = member.fget if isinstance(member, property) else member
    function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
    return function.__code__ if isinstance(function, types.FunctionType) else None


def own_table(holder: object) -> dict | None:
    """The dict that holds an object's attributes, if it has one."""
    try:
        table = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return None
    return table if type(table) is dict else None


def has_plain_attribute(holder: object, name: str) -> bool:
    """Whether assigning an attribute runs none of the user's code."""
    is_managed = inspect.isdatadescriptor(inspect.getattr_static(type(holder), name, None))
    return not is_managed and not any("__setattr__" in vars(base) for base in users_bases(holder))


def static_attribute(holder: object, name: str) -> object:
    """`holder.name` if reading it runs no code of the holder's, else MISSING."""
    found = inspect.getattr_static(holder, name, MISSING)
    own = own_table(holder) or {}
    if isinstance(holder, types.ModuleType) and found is MISSING:
        return getattr(holder, name, MISSING)  # a module that loads on first access
    if name in own and own[name] is found:
        return found
    if isinstance(holder, Tensor) and hasattr(Tensor, name):
        return MISSING
    binds = (types.FunctionType, staticmethod, classmethod, types.MemberDescriptorType, types.GetSetDescriptorType)
    # A method that is bound to a tensor or a container would tie the guard to that very object.
    if isinstance(found, binds) and not isinstance(holder, (Tensor, np.ndarray, *CONTAINERS)):
        return getattr(holder, name, MISSING)
    if isinstance(found, types.WrapperDescriptorType) and getattr(holder, name, None) is found:
        return found
    return MISSING if hasattr(type(found), "__get__") else found
