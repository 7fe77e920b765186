"""Reading a pickle without running code from it.

A pickle is a program that imports names and calls them. Here it may name only what is in an allow-list, and calling
such a name runs a function of ours that checks the arguments. It may change only objects that it has made, and its work
is limited by its size.
"""

import _compat_pickle
import collections
import io
import pickle
import re
import struct
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy._core import multiarray, numeric

from autodiff.serialization import allowed
from autodiff.serialization.sources import LoadError

# Hashing a tuple recurses in C, with no check of the stack.
_MAX_TUPLE_DEPTH = 100
_TUPLE_CODES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
# What goes wrong in a pickle that has been altered.
DAMAGE: tuple[type[Exception], ...] = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)
DAMAGE += (pickle.UnpicklingError, struct.error)


def require(condition: Any, what: str) -> None:
    """Raise a LoadError that says `what` is wrong, unless the condition holds."""
    if not condition:
        raise LoadError(f"is damaged: {what}")


def _as_bytes(content: Any = b"", encoding: str = "latin1") -> bytes:
    """Protocol 2 and Python 2 write bytes as text, with a character for each."""
    require(type(content) in (str, bytes, bytearray) and encoding in ("latin1", "latin-1"), "it has unreadable bytes")
    return content.encode("latin1") if type(content) is str else bytes(content)


def _from_items(kind: type) -> Callable:
    def make(items: Any = ()) -> Any:
        require(type(items) in (list, tuple, dict), f"it makes a {kind.__name__} of a {type(items).__name__}")
        if kind is collections.OrderedDict and type(items) is not dict:
            require(all(type(pair) in (list, tuple) for pair in items), "the items of a dict are no pairs")
        return kind(items)

    return make


def _numpy_dtype(code: Any, align: Any = False, copy: Any = True) -> np.dtype:
    if not (isinstance(code, str) and re.fullmatch(r"[biufcSU]\d{1,6}", code)):
        raise LoadError(
            "holds a NumPy array of objects, records or dates, which is refused. If you trust the file, pass "
            "weights_only=False"
        )
    return np.dtype(code, copy=True)


def _numpy_array(content: Any, dtype: Any, shape: Any = (), order: Any = "C") -> np.ndarray:
    require(isinstance(dtype, np.dtype) and dtype.itemsize and not dtype.hasobject, "an array has no dtype")
    require(type(shape) is tuple and all(type(n) is int and n >= 0 for n in shape), "an array has no shape")
    return np.frombuffer(_as_bytes(content), dtype.str).reshape(shape, order=order).copy(order)


# Each allowed name, with what it stands for, and what runs when the pickle calls it.
_PLAIN: dict[str, tuple[Any, Callable | None]] = {
    "_codecs.encode": (_as_bytes, _as_bytes),
    "builtins.bytes": (bytes, _as_bytes),
    "builtins.bytearray": (bytearray, lambda *content: bytearray(_as_bytes(*content))),
    "builtins.complex": (complex, complex),
    "numpy.dtype": (np.dtype, _numpy_dtype),
    "numpy.ndarray": (np.ndarray, None),
}
for _kind in (set, frozenset, collections.OrderedDict, collections.Counter):
    _PLAIN[f"{_kind.__module__}.{_kind.__name__}"] = _kind, _from_items(_kind)
for _core in ("numpy.core", "numpy._core"):
    _PLAIN[f"{_core}.multiarray._reconstruct"] = multiarray._reconstruct, lambda *_: np.empty(0, np.int8)
    _PLAIN[f"{_core}.multiarray.scalar"] = multiarray.scalar, lambda dtype, content: _numpy_array(content, dtype)[()]
    _PLAIN[f"{_core}.numeric._frombuffer"] = numeric._frombuffer, _numpy_array  # type: ignore[attr-defined]


def modern_name(module: str, name: str) -> tuple[str, str]:
    """Protocol 2 uses Python 2's names, such as `__builtin__`."""
    return _compat_pickle.NAME_MAPPING.get((module, name), (_compat_pickle.IMPORT_MAPPING.get(module, module), name))


def add_attributes(target: Any, state: Any) -> None:
    """Give an object the attributes in `state`, but none that would hide one of its class."""
    for attributes in state if type(state) is tuple else [state]:
        for name, value in (attributes or {}).items():
            require(type(name) is str, "an attribute has no name")
            if not hasattr(type(target), name):
                vars(target)[name] = value


class _Steps(dict):
    def __missing__(self, code: int) -> Any:
        raise LoadError(f"is damaged: its pickle has the instruction {code:#04x}, which is unknown or refused")


class Unpickler(pickle._Unpickler):
    """Builds plain Python values and NumPy arrays, and what `add_safe_globals` allows. `size` is that of the file.

    It extends the unpickler that is written in Python, since the one in C lets no instruction be checked.
    """

    dispatch: ClassVar[Any] = _Steps(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, file: Any, size: float, encoding: str = "utf-8", errors: str = "strict") -> None:
        super().__init__(file, encoding=encoding, errors=errors)
        self._file, self.names, self.users_names = file, dict(_PLAIN), allowed.by_name()
        # By the id of each global that the pickle has been given: what runs when it is called.
        self._calls: dict[int, Callable | None] = {}
        # By id, the objects that may yet get a state.
        self._unbuilt: dict[int, Any] = {}
        # By id, each tuple, how many items hashing it would visit, and its depth.
        self._tuples: dict[int, tuple[tuple, int, int]] = {}
        self._budget = 2**22 + 8 * size

    def load(self) -> Any:
        """The value of the file's next pickle. Frames only tell how far to read ahead, and ignoring them is faster."""
        self.read, self.readline = self._file.read, self._file.readline
        self.metastack, self.stack, self.proto = [], [], 0  # type: ignore[var-annotated]
        self.append, read, steps = self.stack.append, self.read, self.dispatch
        while (code := read(1)) != pickle.STOP:
            if not code:
                raise LoadError("is damaged or cut short")
            steps[code[0]](self)
        return self.stack.pop()

    def spend(self, amount: int) -> None:
        """Count bytes or items that are about to be made. A pickle can use one large value any number of times."""
        self._budget -= amount
        require(self._budget >= 0, "it would take far more memory or time than a file of its size")

    def _spend_on(self, values: Any) -> None:
        """Count what copying or hashing these values takes."""
        for value in values:
            if type(value) in (tuple, list, dict, set):
                self.spend(self._measure(value)[0])
            elif type(value) in (str, bytes, bytearray):
                self.spend(len(value))

    def _measure(self, items: Any) -> tuple[int, int]:
        count, depth = 1 + len(items), 0
        for item in items:
            if type(item) is tuple and item:
                _, inner_count, inner_depth = self._tuples.get(id(item), (item, len(item), 1))
                count, depth = count + inner_count, max(depth, inner_depth)
        return count, depth + 1

    def users_global(self, module: str, name: str) -> Any:
        """What `add_safe_globals` allows under this name, or None."""
        return self.users_names.get(f"{module}.{name}")

    def find_class(self, module: str, name: str) -> Any:
        """The allowed value of this name. Nothing is imported."""
        path = ".".join(modern_name(module, name))
        if path in self.names:
            value, call = self.names[path]
        else:
            value = call = self.users_global(*modern_name(module, name))
        if value is None:
            raise LoadError(
                f"names {path[:200]}, which is refused, since opening a pickle can run any code. If you trust the "
                "file, pass weights_only=False, or allow that name with serialization.add_safe_globals"
            )
        self._calls.setdefault(id(value), call)
        return value

    def call(self, function: Any, arguments: Any) -> Any:
        """What the pickle gets for `function(*arguments)`."""
        call = self._calls.get(id(function))
        require(call is not None and type(arguments) is tuple, "its pickle calls what may not be called")
        self._spend_on(arguments)
        return self.made(call(*arguments))  # type: ignore[misc]

    def new(self, kind: Any, arguments: Any, keywords: Any) -> Any:
        """What the pickle gets for `kind.__new__`."""
        if not (isinstance(kind, type) and self._calls.get(id(kind)) is kind):
            return self.call(kind, arguments)
        require(type(arguments) is tuple, "its pickle calls what may not be called")
        return self.made(kind.__new__(kind, *arguments, **keywords))

    def made(self, value: Any) -> Any:
        """Note a new object, which the pickle may then give a state, once."""
        if id(value) not in self._calls and not isinstance(value, type):
            self._unbuilt[id(value)] = value
        return value

    def build(self, target: Any, state: Any) -> None:
        """Give an object that the pickle has made its state."""
        if isinstance(target, np.dtype):
            # The rest of the state holds flags and sizes, which NumPy would believe.
            require(state[1] in ("<", ">", "|", "=") and not target.isbuiltin, "a dtype has no byte order")
            target.__setstate__(target.newbyteorder(state[1]).__reduce__()[2])  # type: ignore[attr-defined]
        elif type(target) is np.ndarray:
            *_, shape, dtype, is_fortran, content = state
            self._spend_on([content])
            array = _numpy_array(content, dtype, shape, "F" if is_fortran else "C")
            target.__setstate__(array.__reduce__()[2])  # type: ignore[arg-type]
        elif type(target) in (collections.OrderedDict, collections.Counter):
            add_attributes(target, state)
        else:
            is_users = any(type(target) is kind for kind in self.users_names.values())
            require(is_users, f"its pickle changes a {type(target).__name__}")
            self.stack.append(state)
            pickle._Unpickler.load_build(self)  # type: ignore[attr-defined]

    def check_container(self, target: Any, kind: type) -> None:
        """Raise unless the pickle may add items to `target`, which it takes for a `kind`."""
        require(isinstance(target, kind), f"its pickle adds items to a {type(target).__name__}")

    def _reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self.call(self.stack[-1], arguments)

    def _new(self, keywords: Any = None) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self.new(self.stack[-1], arguments, keywords or {})

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        require(self._unbuilt.pop(id(target), None) is not None, "its pickle changes what it has not made")
        self._spend_on(state if type(state) is tuple else [state])
        self.build(target, state)

    def _bytearray(self) -> None:
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    dispatch[pickle.REDUCE[0]], dispatch[pickle.NEWOBJ[0]], dispatch[pickle.BUILD[0]] = _reduce, _new, _build
    dispatch[pickle.NEWOBJ_EX[0]] = lambda self: self._new(self.stack.pop())
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray
    dispatch[pickle.FRAME[0]] = lambda self: self.read(8)


def _making_tuple(step: Callable) -> Callable:
    def checked(self: Unpickler) -> None:
        step(self)
        count, depth = self._measure(made := self.stack[-1])
        require(depth <= _MAX_TUPLE_DEPTH, f"it has tuples nested more than {_MAX_TUPLE_DEPTH} deep")
        self.spend(count)
        self._tuples[id(made)] = made, count, depth

    return checked


def _adding_items(step: Callable, kind: type | None, count: int | None) -> Callable:
    """`step` takes `count` items, or else all since the last mark, for a `kind` of container, or for a new one."""

    def checked(self: Any) -> None:
        if kind is not None:
            self.check_container(self.metastack[-1][-1] if count is None else self.stack[-1 - count], kind)
        if kind is not list:
            self.spend(self._measure(self.stack if count is None else self.stack[-count:])[0])
        step(self)

    return checked


_steps = Unpickler.dispatch
_steps |= {code: _making_tuple(_steps[code]) for code in _TUPLE_CODES}
for _code, _container, _count in [
    (pickle.APPEND, list, 1), (pickle.APPENDS, list, None), (pickle.SETITEM, dict, 2), (pickle.SETITEMS, dict, None),
    (pickle.ADDITEMS, set, None), (pickle.DICT, None, None), (pickle.FROZENSET, None, None),
]:  # fmt: skip
    _steps[_code[0]] = _adding_items(_steps[_code[0]], _container, _count)
# Python 2's classes, the registry of `copyreg`, and buffers from outside the file.
for _refused in ("INST", "OBJ", "EXT1", "EXT2", "EXT4", "NEXT_BUFFER", "READONLY_BUFFER"):
    del _steps[getattr(pickle, _refused)[0]]


def loads(content: bytes, encoding: str = "utf-8") -> Any:
    """The value of a pickle of plain values and arrays. The message of a LoadError is to follow the file's name."""
    try:
        return Unpickler(io.BytesIO(content), len(content), encoding).load()
    except LoadError:
        raise
    except DAMAGE as error:
        raise LoadError(f"is damaged or cut short: {type(error).__name__}: {error}") from None
